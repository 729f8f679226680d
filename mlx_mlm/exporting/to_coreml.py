"""Core ML: a package for iPhones and Macs, with the tokenizer's files beside it."""

import importlib.util
import logging
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.exporting import ExportSettings, swift
from mlx_mlm.exporting.base import Format, NotChecked, Outputs, Sample, Written
from mlx_mlm.exporting.graph import Output, describe
from mlx_mlm.exporting.source import Source
from mlx_mlm.exporting.swift import INPUT
from mlx_mlm.models.config import Ability, BertConfig, EncoderConfig, ModernBertConfig, MPNetConfig, RotaryBertConfig
from mlx_mlm.pretrained.tokenizer_files import TOKENIZER_CONFIG

# On import it warns about each framework that it could convert from, and on Linux about each part that needs a Mac.
logging.getLogger("coremltools").setLevel(logging.ERROR)

import coremltools as ct  # noqa: E402
from coremltools.converters.mil import Builder as mb  # noqa: E402
from coremltools.converters.mil.mil import Program, Var, get_new_symbol, types  # noqa: E402

from mlx_mlm.exporting.coreml_graph import CoreMlBuilder  # noqa: E402

TOLERANCE = 0.1  # for vectors, a cosine of 0.995
PACKAGE = "model.mlpackage"
SHORTEST, DEFAULT_LONGEST = 32, 512  # The Neural Engine pads the last axis to 32 numbers anyway.
# ModernBERT-base's residual stream reaches 41,000, and float16 ends at 65,504. A power of two adds no rounding.
RESIDUAL_SCALE = 1 / 8
_CONFIGS = (BertConfig, ModernBertConfig, MPNetConfig, RotaryBertConfig)  # exact classes
_TARGET = ct.target.iOS16


class CoreMl(Format):
    def __init__(self, source: Source, settings: ExportSettings) -> None:
        super().__init__(source, settings)
        if reason := _inexpressible(source):
            raise _refusal(source.name, reason)
        limit = source.config.max_length
        longest = settings.max_seq_length or min(DEFAULT_LONGEST, source.tokenizer.conventions.max_length or limit)
        if longest > limit:
            raise MlxMlmError(f"{source.name} reads at most {limit:,} tokens. Lower --max-seq-length.")
        self.lengths = [*(2**power for power in range(SHORTEST.bit_length() - 1, (longest - 1).bit_length())), longest]
        self.max_length = min(self.max_length, longest)
        self.outputs: dict[str, Output] = {}
        self.package = PACKAGE  # its path within DEST

    @staticmethod
    def require_family(config: EncoderConfig, name: str) -> None:
        if importlib.util.find_spec("coremltools.libmilstoragepython") is None:
            raise MlxMlmError(
                "coremltools has no wheel for this Python or this processor, and without one it cannot write weights. "
                "Use Python 3.13 or older, on a Mac or on x86-64 Linux."
            )
        if Ability.FITS_FLOAT16 not in config.abilities:
            raise _refusal(name, f"the package would compute in float16, which a {config.model_type} model overflows")
        if type(config) not in _CONFIGS:
            raise _refusal(name, f"mlx-mlm cannot write the attention of a {config.model_type} model for it")

    def write(self, place: Path) -> list[Written]:
        swift.warn_of_other_tokens(self.source)
        if place.parent.suffix == ".mlpackage":  # That is DEST, so DEST itself is to be the package.
            self.package = "."
        shapes = [(1, length) for length in self.lengths]
        shape = ct.EnumeratedShapes(shapes) if len(shapes) > 1 else shapes[0]
        with _scratch_package() as built, _scratch_package() as saved, redirect_stderr(StringIO()):  # progress bars
            model = ct.convert(
                self._program(),
                inputs=[ct.TensorType(INPUT, shape, np.int32)],
                minimum_deployment_target=_TARGET,
                # The program has its types and its layout already. Apple's usual passes would change both.
                compute_precision=ct.precision.FLOAT32,
                pass_pipeline=ct.PassPipeline(["common::dead_code_elimination"]),
                package_dir=str(built),
                skip_model_load=True,
            )
            model.short_description = f"A {self.source.config.model_type} {self.source.kind.value}, from mlx-mlm."
            model.input_description[INPUT] = f"Token ids, padded on the right with {self.source.tokenizer.pad_id}."
            model.save(str(saved))
            shutil.copytree(saved, place / self.package, dirs_exist_ok=True, copy_function=shutil.copyfile)
        self.source.write_side_files(place, {TOKENIZER_CONFIG: swift.tokenizer_keys(self.source)})
        return [Written(place / self.package, TOLERANCE)]

    def _program(self) -> Program:
        length = get_new_symbol() if len(self.lengths) > 1 else self.lengths[0]

        def main(input_ids: Var) -> list[Var]:
            builder = CoreMlBuilder(input_ids, self.source, self.lengths[-1])
            self.outputs = describe(builder, self.source, residual_scale=RESIDUAL_SCALE)
            return builder.finish(self.outputs)

        return mb.program([mb.TensorSpec((1, length), types.int32)], opset_version=_TARGET)(main)

    def run(self, path: Path, samples: Sequence[Sample]) -> Iterator[Outputs]:
        with in_core_ml(path) as model:
            for sample in samples:
                count = len(sample.ids)
                ids = np.full((1, next(n for n in self.lengths if n >= count)), self.source.tokenizer.pad_id, np.int32)
                ids[0, :count] = sample.ids
                try:
                    arrays = model.predict({INPUT: ids})
                except Exception as error:  # coremltools raises nothing narrower
                    raise MlxMlmError(f"Core ML cannot run the export ({error}). Report this as a bug.") from None
                yield {
                    name: arrays[name][0][:count] if output.per_token else arrays[name][0]
                    for name, output in self.outputs.items()
                }

    def usage(self, dest: Path) -> str:
        shown = ["sentence_embedding"] if self.source.pools else list(self.outputs)
        return swift.usage(self.source, dest, self.package, self.lengths, shown)


@contextmanager
def in_core_ml(path: Path) -> Iterator[ct.models.MLModel]:
    """The package, compiled for every processor of this Mac."""
    if sys.platform != "darwin":
        raise NotChecked("It was not checked, since Core ML runs only on a Mac. To check it, export it on one.")
    with _scratch_package() as copy:  # Core ML needs the suffix, and coremltools would expand a $ in a path.
        shutil.copytree(path, copy)
        with warnings.catch_warnings(record=True):  # If it cannot be loaded, predict raises the cause again.
            model = ct.models.MLModel(str(copy))
        yield model


def _refusal(name: str, reason: str) -> MlxMlmError:
    return MlxMlmError(f"{name} cannot be exported to Core ML: {reason}. Use --to onnx.")


def _inexpressible(source: Source) -> str | None:
    tokenizer = source.tokenizer
    if tokenizer.pad_id in (*tokenizer.pair_ids, tokenizer.unk_id):
        return "the package finds padding by its id, and this tokenizer uses that id in texts too"
    if source.takes_types:
        first = len(tokenizer.prefix) + 2  # the first text, of one token, and its separator
        expected = [0] * first + tokenizer.pair_types[-1:] * (len(tokenizer.pair_ids) - first)
        if (
            len(tokenizer.suffix) != 1
            or tokenizer.pair_ids[first - 1] != tokenizer.suffix[0]
            or tokenizer.pair_types != expected
        ):
            return "the package starts the second token type after the first separator, and this tokenizer does not"
    return None


@contextmanager
def _scratch_package() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / PACKAGE
