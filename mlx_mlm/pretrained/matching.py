"""Match a checkpoint's tensors to a model's parameters, and read them. Every mismatch is reported by name."""

import logging
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.ops.cpu import native
from mlx_mlm.pretrained.families.base import ENCODER, MASKED_LM, Family, Keys
from mlx_mlm.pretrained.weight_files import ITEM_SIZES, Listing, Stored, damaged

DTYPES = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16, "U32": mx.uint32}
FLOATS = ("F32", "F16", "BF16", "F64")
log = logging.getLogger(__name__)

EMBEDDING, DECODER, BIAS = "embeddings.tokens.weight", "head.decoder.weight", "head.bias"
_BUFFERS = re.compile(r"\.(position_ids|token_type_ids|inv_freq)$")
_POOLER = re.compile(r"(^|\.)pooler\.")  # which many checkpoints have, whatever their task
_OTHER_TASKS = ("classifier.", "pre_classifier.", "qa_outputs.")
_OLD_NORMS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def _bytes(tensor: Stored) -> bytes:
    if tensor.member is None:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset)
            return file.read(tensor.span)
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(tensor.path) as archive, archive.open(tensor.member) as member:
            member.seek(tensor.offset)
            return member.read(tensor.span)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise damaged(tensor.path, error) from None


def _read_with_numpy(tensor: Stored) -> mx.array:
    """Read any tensor through NumPy. NumPy has no bfloat16, so 16-bit floats are read as integers."""
    data, size = _bytes(tensor), ITEM_SIZES[tensor.dtype]
    if len(data) != tensor.span:
        raise damaged(tensor.path, "it ended while it was being read")
    strides = tensor.strides and [stride * size for stride in tensor.strides]
    values = np.ndarray(tensor.shape, "<f8" if size == 8 else f"<u{size}", data, strides=strides)
    if size == 8:
        return mx.array(values.astype(np.float32, order="C"))
    array = mx.array(np.ascontiguousarray(values)).view(DTYPES[tensor.dtype])
    mx.eval(array)
    return array


def _lazy_arrays(path: Path) -> Any:
    """The arrays of a safetensors file, which MLX will read in parallel and straight into its own buffers."""
    try:
        return mx.load(str(path), format="safetensors")
    except (RuntimeError, ValueError, TypeError):  # MLX refuses a whole file for one float64 tensor
        return {}


def read_arrays(tensors: Mapping[str, Stored], *, mapped: bool = False) -> dict[str, mx.array]:
    """Evaluated arrays in their stored dtypes, except float64, which becomes float32.

    They own their memory, unless ``mapped``: then they may be views of the files, which must not change meanwhile.
    """
    files = {path: _lazy_arrays(path) for path in {tensor.path for tensor in tensors.values() if tensor.key}}
    views = {path: native.map_file(path) for path in files} if mapped else {}
    arrays = {}
    for name, tensor in tensors.items():
        direct = tensor.dtype in DTYPES and tensor.key in files.get(tensor.path, ())
        if direct and tensor.offset % 4 == tensor.span % 4 == 0 and (view := views.get(tensor.path)) is not None:
            first = tensor.offset // 4 - 2
            arrays[name] = view[first : first + tensor.span // 4].view(DTYPES[tensor.dtype]).reshape(tensor.shape)
        else:
            arrays[name] = files[tensor.path][tensor.key] if direct else _read_with_numpy(tensor)
    mx.eval(arrays)
    return arrays


def _first_names(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - 4} more" if len(ordered) > 4 else ""
    return ", ".join(repr(name[:120]) for name in ordered[:4]) + more


def _equal(first: Stored, second: Stored) -> bool:
    if first == second:
        return True
    if first.shape != second.shape:
        return False
    return bool(mx.array_equal(*read_arrays({"first": first, "second": second}).values(), equal_nan=True))


class Matching:
    """The tensors of a checkpoint, with old names updated and tied weights merged."""

    def __init__(self, listing: Listing, family: Family, keys: Keys, *, tied: bool, vocab_size: int) -> None:
        self.path, self.family, self.mlx_layout = listing.files[0], family, listing.mlx_layout
        self.name = str if listing.mlx_layout else family.hf_name
        spellings = family.renamed_tensors(keys, listing.tensors)
        self.tensors = dict(listing.tensors) if listing.mlx_layout else self._renamed(listing.tensors, spellings)
        self.other_task = [name for name in self.tensors if name.startswith(_OTHER_TASKS)]
        for name, tensor in self.tensors.items():
            if listing.mlx_layout and name.endswith(".weight") and f"{name[:-7]}.scales" in self.tensors:
                if tensor.dtype != "U32":
                    raise damaged(tensor.path, f"{name!r} has scales, but is not quantised")
            elif tensor.dtype not in FLOATS:
                raise MlxMlmError(
                    f"{self.path}: {name!r} has the dtype {tensor.dtype}, where weights must be float32, float16, "
                    "bfloat16 or float64. Use a checkpoint that is not quantised, or one that mlx-mlm quantised."
                )
            if tensor.span < math.prod(tensor.shape) * ITEM_SIZES[tensor.dtype]:
                raise damaged(tensor.path, f"{name!r} has more elements than are stored for it")
        self.vocab_size = vocab_size
        self.tied = tied and self._tie()
        # Whether transformers is sure to build the same model from this file.
        self.portable = not listing.mlx_layout and self.tied == tied and not any(spellings.values())
        if family.bias_alias and not tied:
            self.portable &= {family.bias_alias, self.name(BIAS)} <= self.tensors.keys()
        if family.bias_alias in self.tensors:
            self._choose_bias(family.bias_alias)

    def _renamed(self, tensors: Mapping[str, Stored], spellings: Mapping[str, str | None]) -> dict[str, Stored]:
        family = self.family
        roots = tuple({f"{name.split('.')[0]}." for name in family.encoder.values()})
        renamed: dict[str, Stored] = {}
        if any(f"{family.prefix}pooler" in name for head in family.heads.values() for name in head.names.values()):
            roots += ("pooler.",)
        for original, tensor in tensors.items():
            if _BUFFERS.search(original) or original.startswith(family.unused):
                continue
            name = family.prefix + original if original.startswith(roots) else original
            if start := next((start for start in spellings if name.startswith(start)), None):
                if (replacement := spellings[start]) is None:
                    continue
                name = replacement + name.removeprefix(start)
            for old, new in _OLD_NORMS.items():
                if name.endswith(old):
                    name = name.removesuffix(old) + new
            if renamed.setdefault(name, tensor) != tensor:
                raise MlxMlmError(f"{self.path} holds {name!r} twice, under two spellings. Remove one.")
        return renamed

    def _tie(self) -> bool:
        """Keep the tied matrix under the embedding's name. False if the file holds two that differ."""
        embedding, decoder = self.name(EMBEDDING), self.name(DECODER)
        if decoder not in self.tensors:
            return True
        if not _equal(self.tensors.setdefault(embedding, self.tensors[decoder]), self.tensors[decoder]):
            log.warning("config.json ties %s to %s, but they differ. Both are kept, untied.", decoder, embedding)
            return False
        del self.tensors[decoder]
        return True

    def _choose_bias(self, alias: str) -> None:
        """If there are two output biases, use the decoder's, as transformers does, unless it is all zeros."""
        name, second = self.name(BIAS), self.tensors.pop(alias)
        first = self.tensors.setdefault(name, second)
        if not _equal(first, second):
            trained = second.shape != (self.vocab_size,) or bool(mx.any(read_arrays({alias: second})[alias]))
            self.tensors[name], self.portable = second if trained else first, False
            log.warning("%s and %s should be one tensor but differ. Using %s.", name, alias, alias if trained else name)

    def has_head(self) -> bool:
        """Whether there is a masked-LM head. A partial head counts, so that its missing tensors are reported."""
        theirs = self.family.heads[MASKED_LM].names
        if self.other_task:
            return self.name(BIAS) in self.tensors
        return any(name.startswith(tuple(theirs if self.mlx_layout else theirs.values())) for name in self.tensors)

    def _stored_name(self, name: str, task: str, stored_task: str) -> str:
        if not self.mlx_layout:
            return self.family.hf_name(name, MASKED_LM if task == ENCODER else task)
        if not name.startswith("classifier.") or task == stored_task:
            return name
        # A layer is reused for another task if transformers gives it the same name in both.
        module, leaf = name.rsplit(".", 1)
        theirs, stored = self.family.head(task).names[module], self.family.head(stored_task).names
        return next((f"{ours}.{leaf}" for ours in stored if stored[ours] == theirs), f"new.{name}")

    def _other_prefixes(self, task: str, stored_task: str) -> tuple[str, ...]:
        """The name prefixes of other tasks' tensors."""
        if self.mlx_layout:
            return ("classifier.",) if self.family.head(task).predicts_tokens else ("classifier.", "head.")
        heads = (*self.family.heads.values(), self.family.head(stored_task))
        others = {name for head in heads for name in head.names.values()}
        return (*_OTHER_TASKS, *others - set(self.family.head(task).names.values()))

    def parameters(
        self, shapes: Mapping[str, tuple[int, ...]], task: str, stored_task: str, *, same_classes: bool
    ) -> dict[str, Stored]:
        """The stored tensor for each parameter in ``shapes``. A missing head or classifier layer is left out.

        ``same_classes`` says that a classifier's last layer, if there is one, scores the classes that are wanted.
        """
        wanted = {self._stored_name(name, task, stored_task): name for name in shapes}
        head = {theirs for theirs, ours in wanted.items() if ours.startswith("head.")}
        present = head & self.tensors.keys()
        # ModernBERT's classifiers keep part of a head under the same names, trained for their own task.
        has_head = bool(present) and (present == head or not self.other_task)
        expected = set(wanted) if has_head else wanted.keys() - head
        for theirs, ours in wanted.items():
            absent = theirs not in self.tensors and not (same_classes and task == stored_task)
            if ours.startswith("classifier.") and (absent or (ours.startswith("classifier.out.") and not same_classes)):
                expected.remove(theirs)
        ignored = self._other_prefixes(task, stored_task)
        problems = []
        if missing := expected - self.tensors.keys():
            problems.append(f"it lacks {_first_names(missing)}")
        unwanted = self.tensors.keys() - wanted.keys()
        if extra := {name for name in unwanted if not (name.startswith(ignored) or _POOLER.search(name))}:
            problems.append(f"the model has no place for {_first_names(extra)}")
        wrong_shape = [n for n in sorted(expected - missing) if self.tensors[n].shape != shapes[wanted[n]]]
        for name in wrong_shape[:2]:
            problems.append(f"{name!r} has the shape {self.tensors[name].shape}, not {shapes[wanted[name]]}")
        if len(wrong_shape) > 2:
            problems.append(f"{len(wrong_shape) - 2} more have the wrong shape")
        if problems:
            raise MlxMlmError(
                f"{self.path} does not fit its config.json: {'; '.join(problems)}. "
                "Check that both files come from the same model."
            )
        if left_out := set(self.other_task) - expected:
            log.info("Leaving out the layers of another task: %s.", _first_names(left_out))
        return {ours: self.tensors[theirs] for theirs, ours in wanted.items() if theirs in expected}
