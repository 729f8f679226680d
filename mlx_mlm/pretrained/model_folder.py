"""Writing a model's folder without losing the model that is there. ``common/outputs.py`` has the general rules."""

import filecmp
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import check_version, remove_folder, write_text
from mlx_mlm.common.outputs import check_kind, expanded, locked_folder, staging_folder, writing_folder
from mlx_mlm.common.ownership import MODEL, OwnFiles
from mlx_mlm.common.settings import PathLike
from mlx_mlm.pretrained.config_files import CONFIG, read_keys
from mlx_mlm.pretrained.sentence_files import ENCODER_FILE, MODEL_FILE, MODULES
from mlx_mlm.pretrained.text_files import read_object, to_json
from mlx_mlm.pretrained.tokenizer_files import OLD_SIDE_FILES
from mlx_mlm.pretrained.weight_files import PEFT_CONFIG, WEIGHTS, list_weights

# transformers and sentence-transformers apply these to whatever model they lie beside.
_SIDE_FILES = (*OLD_SIDE_FILES, PEFT_CONFIG, MODULES, ENCODER_FILE, MODEL_FILE)
# A dtype, its name, and the dtypes that hold all its values. The widest is first.
_FLOATS = (
    ("F64", "float64", {"F64"}),
    ("F32", "float32", {"F32", "F64"}),
    ("F16", "float16", {"F16", "F32", "F64"}),
    ("BF16", "bfloat16", {"BF16", "F32", "F64"}),
)
_WIDENED, _WIDENED_VERSION = ".mlx-mlm-widened.json", 1
_SHAPE_KEYS = ("model_type", "vocab_size", "hidden_size", "dim", "d_model", "num_hidden_layers", "n_layers")


def refuse_side_files(own: OwnFiles) -> None:
    own.refuse_others(_SIDE_FILES, "other libraries would apply it to the new model")


@contextmanager
def writing_model(
    folder: Path, *, overwrite: bool, models: Sequence[PathLike], data: Sequence[PathLike] = ()
) -> Iterator[Path]:
    """As ``writing_folder``, for a model that is made from ``models`` (folders or Hub ids) and from ``data``."""
    with writing_folder(folder, MODEL, overwrite=overwrite, reads=[*models, *data]) as staging:
        refuse_side_files(OwnFiles(folder))
        yield staging
        sources = [expanded(model) for model in models]
        if all(source.is_dir() for source in sources):  # A model of the Hub is never the only copy.
            _check_sources(folder, staging, [weights for source in sources if (weights := _Weights.of(source))])


def _check_sources(folder: Path, staging: Path, sources: Sequence["_Weights"]) -> None:
    """Refuse to replace a model with one that is made from poorer ``sources``.

    The sources decide, and not the result: widening a poorer copy restores nothing, and a better source stays.
    For the same reason, a widened model records how precise its source was, and is later judged by that.
    """
    old, new = _Weights.of(folder), _Weights.of(staging)
    if new is None or not sources:
        return
    if all(map(new.lost_in, sources)):
        precision = {"format_version": _WIDENED_VERSION, "values": sources[0].values, "bits": sources[0].bits}
        write_text(staging / _WIDENED, to_json(precision))
    if old is None or old.shape != new.shape:
        return
    if OwnFiles(folder).has(_WIDENED):
        recorded = read_object(folder / _WIDENED)
        check_version(folder / _WIDENED, recorded, _WIDENED_VERSION)
        old = old._replace(values=Counter(recorded["values"]), bits=recorded["bits"])
    if all(map(old.lost_in, sources)):
        is_repeat = (folder / WEIGHTS).is_file() and filecmp.cmp(folder / WEIGHTS, staging / WEIGHTS, shallow=False)
        if not is_repeat:
            _refuse_loss(folder, old, sources[0])


@contextmanager
def rewriting_model(folder: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a folder in which to save the model of ``folder`` in another form, which must lose nothing.

    Only the weights and their config are then replaced. The user has named them, so they need not be ours.
    """
    with locked_folder(folder):
        own = OwnFiles(folder)
        if own.kind is not None:
            check_kind(own, MODEL)
        if not overwrite:
            raise MlxMlmError(f"{folder} is the model to convert. Choose another folder, or add --overwrite.")
        with staging_folder(folder) as staging:
            yield staging
            if (old := _Weights.of(folder)) and (new := _Weights.of(staging)):
                _refuse_loss(folder, old, new)
            for path in staging.iterdir():
                if path.is_dir():
                    remove_folder(path)
                elif path.name not in (WEIGHTS, CONFIG):
                    path.unlink(missing_ok=True)
            own.update_with(staging)


class _Weights(NamedTuple):
    """How a folder stores its weights. ``bits`` is None unless they are quantised."""

    shape: list[object]
    values: Counter[str]  # of each dtype
    bits: int | None
    has_adapters: bool

    @classmethod
    def of(cls, folder: Path) -> "_Weights | None":
        """None if the folder holds no model that can be read."""
        try:
            listing, keys = list_weights(folder), read_keys(folder / CONFIG)
        except (MlxMlmError, FileNotFoundError):
            return None
        values = Counter[str]()
        for tensor in listing.tensors.values():
            values[tensor.dtype] += math.prod(tensor.shape)
        quantization = keys.get("quantization")
        return cls(
            shape=[keys.get(key) for key in _SHAPE_KEYS],
            values=values,
            bits=quantization.get("bits") if isinstance(quantization, dict) else None,
            has_adapters=listing.lora_scale is not None,
        )

    def lost_in(self, other: "_Weights") -> str | None:
        """What these weights have and ``other`` lacks, as words for a message."""
        if self.has_adapters and not other.has_adapters:
            return "separate LoRA adapters"
        if other.bits is not None and (self.bits is None or other.bits < self.bits):
            return f"{self.bits}-bit weights" if self.bits else "unquantised weights"
        grown = {dtype for dtype, _, _ in _FLOATS if other.values[dtype] > self.values[dtype]}
        for dtype, name, holders in _FLOATS:
            if other.values[dtype] < self.values[dtype] and grown - holders:
                return f"{name} weights"
        return None


def _refuse_loss(folder: Path, old: _Weights, new: _Weights) -> None:
    if lost := old.lost_in(new):
        raise MlxMlmError(
            f"{folder} may hold the only copy of its {lost}, and they cannot be got back from the result. "
            "Write to another folder."
        )
