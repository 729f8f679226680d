"""Match a checkpoint's tensors to a model's parameters, and read them. Every mismatch is reported by name."""

import logging
import math
import re
from collections.abc import Collection, Mapping

import mlx.core as mx

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.arrays import read_arrays
from mlx_mlm.pretrained.families.base import ENCODER, MASKED_LM
from mlx_mlm.pretrained.stored_model import StoredModel
from mlx_mlm.pretrained.stored_task import CLASSIFIERS
from mlx_mlm.pretrained.tensor_names import BIAS, DECODER, EMBEDDING, first_names
from mlx_mlm.pretrained.weight_files import FLOATS, ITEM_SIZES, Stored, damaged

log = logging.getLogger(__name__)

_POOLER = re.compile(r"(^|\.)pooler\.")  # which many checkpoints have, whatever their task


def _equal(first: Stored, second: Stored) -> bool:
    if first == second:
        return True
    if first.shape != second.shape:
        return False
    return bool(mx.array_equal(*read_arrays({"first": first, "second": second}).values(), equal_nan=True))


class Matching:
    """The tensors of a checkpoint under transformers' names, with tied weights merged."""

    def __init__(self, stored: StoredModel) -> None:
        self.stored, self.family, self.path = stored, stored.family, stored.listing.files[0]
        self.tensors = dict(stored.named.tensors)
        family, tied = stored.family, stored.config.tie_word_embeddings
        shared = {family.bias_alias, *map(family.hf_name, (EMBEDDING, DECODER, BIAS))}
        for name, tensor in self.tensors.items():
            if name in shared:
                self._check_dtype(name)
            if tensor.span < math.prod(tensor.shape) * ITEM_SIZES[tensor.dtype]:
                raise damaged(tensor.path, f"{name!r} has more elements than are stored for it")
        self.tied = tied and self._tie()
        # Whether transformers is sure to build the same model from this file.
        self.portable = stored.named.portable and self.tied == tied
        if family.bias_alias and not tied:
            self.portable &= {family.bias_alias, family.hf_name(BIAS)} <= self.tensors.keys()
        if family.bias_alias in self.tensors:
            self._choose_bias(family.bias_alias)

    def _in_file(self, name: str) -> str:
        """What the file calls a tensor."""
        return self.tensors[name].key or name

    def _check_dtype(self, name: str) -> None:
        tensor = self.tensors[name]
        if self.stored.listing.mlx_layout and name.endswith(".weight") and f"{name[:-7]}.scales" in self.tensors:
            if tensor.dtype != "U32":
                raise damaged(tensor.path, f"{self._in_file(name)!r} has scales, but is not quantised")
        elif tensor.dtype not in FLOATS:
            raise MlxMlmError(
                f"{tensor.path}: {self._in_file(name)!r} has the dtype {tensor.dtype}, where weights must be float32, "
                "float16, bfloat16 or float64. Use a checkpoint that is not quantised, or one that mlx-mlm quantised."
            )

    def _tie(self) -> bool:
        """Keep the tied matrix under the embedding's name. False if the file holds two that differ."""
        embedding, decoder = self.family.hf_name(EMBEDDING), self.family.hf_name(DECODER)
        if decoder not in self.tensors:
            return True
        if not _equal(self.tensors.setdefault(embedding, self.tensors[decoder]), self.tensors[decoder]):
            log.warning("config.json ties %s to %s, but they differ. Both are kept, untied.", decoder, embedding)
            return False
        del self.tensors[decoder]
        return True

    def _choose_bias(self, alias: str) -> None:
        """If there are two output biases, use the decoder's, as transformers does, unless it is all zeros."""
        name, second = self.family.hf_name(BIAS), self.tensors.pop(alias)
        first = self.tensors.setdefault(name, second)
        if not _equal(first, second):
            whole = second.shape == (self.stored.config.vocab_size,)
            trained = not whole or bool(mx.any(read_arrays({alias: second})[alias]))
            self.tensors[name], self.portable = second if trained else first, False
            log.warning("%s and %s should be one tensor but differ. Using %s.", name, alias, alias if trained else name)

    def parameters(self, shapes: Mapping[str, tuple[int, ...]], task: str, *, same_classes: bool) -> dict[str, str]:
        """The name of the tensor for each parameter in ``shapes``. A missing head or classifier layer is left out.

        ``same_classes`` says that a classifier's last layer, if there is one, scores the classes that are wanted.
        """
        wanted = {self.family.hf_name(name, MASKED_LM if task == ENCODER else task): name for name in shapes}
        head = {theirs for theirs, ours in wanted.items() if ours.startswith("head.")}
        present = head & self.tensors.keys()
        # ModernBERT's classifiers keep part of a head under the same names, trained for their own task.
        has_head = bool(present) and (present == head or not any(name.startswith(CLASSIFIERS) for name in self.tensors))
        expected = set(wanted) if has_head else wanted.keys() - head
        for theirs, ours in wanted.items():
            absent = theirs not in self.tensors and not (same_classes and task == self.stored.task)
            if ours.startswith("classifier.") and (absent or (ours.startswith("classifier.out.") and not same_classes)):
                expected.remove(theirs)
        expected -= {name for name in expected - self.tensors.keys() if wanted[name] in self.family.zeros_if_absent}
        for name in sorted(expected & self.tensors.keys()):
            self._check_dtype(name)
        self._check_fit({name: wanted[name] for name in expected}, shapes)
        return {ours: theirs for theirs, ours in wanted.items() if theirs in expected}

    def _check_fit(self, expected: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]]) -> None:
        """A tensor that the encoder has no place for is refused, since the encoder would compute something else."""
        problems = []
        if missing := expected.keys() - self.tensors.keys():
            names = map(expected.__getitem__, missing) if self.stored.listing.mlx_layout else missing
            problems.append(f"it lacks {first_names(names)}")
        if extra := list(filter(self.family.is_in_encoder, self.unknown(expected))):
            problems.append(f"the model has no place for {first_names(map(self._in_file, extra))}")
        wrong_shape = [n for n in sorted(expected.keys() - missing) if self.tensors[n].shape != shapes[expected[n]]]
        for name in wrong_shape[:2]:
            shape = self.tensors[name].shape
            problems.append(f"{self._in_file(name)!r} has the shape {shape}, not {shapes[expected[name]]}")
        if len(wrong_shape) > 2:
            problems.append(f"{len(wrong_shape) - 2} more have the wrong shape")
        if problems and self.stored.adapter:
            raise MlxMlmError(
                f"{self.path} with the adapter in {self.stored.name} is no whole model: {'; '.join(problems)}. "
                "Check that this is the adapter's base, and that every new layer was in its modules_to_save."
            )
        if problems:
            raise MlxMlmError(
                f"{self.path} does not fit its config.json: {'; '.join(problems)}. "
                "Check that both files come from the same model."
            )

    def unknown(self, used: Collection[str]) -> list[str]:
        """The tensors beyond the ``used`` ones that belong to no head of the family."""
        heads = list(self.family.heads.values())
        if self.family.has_head(self.stored.task):
            heads.append(self.family.head(self.stored.task))
        known = (*CLASSIFIERS, *(name for head in heads for name in head.names.values()))
        names = self.tensors.keys() - used - self.stored.named.unread
        return [name for name in names if not (name.startswith(known) or _POOLER.search(name))]

    def report_left_out(self, used: Collection[str], task: str, *, training: bool) -> None:
        """Say which heads the model of ``task`` leaves behind. A classifier is not run without layers of its own."""
        family, name = self.family, self.stored.name
        unknown = self.unknown(used)
        if unknown and family.head(task).classifier and not training:
            raise MlxMlmError(
                f"{name} has layers that mlx-mlm cannot run: {first_names(unknown)}. Without them, its results would "
                "be wrong. Run it with the code that trained it, or give it a new head with `mlx-mlm finetune`."
            )
        if unknown:
            log.warning("Leaving out layers of %s that mlx-mlm does not know: %s.", name, first_names(unknown))
        rest = {tensor for tensor in self.tensors.keys() - used - set(unknown) if not family.is_pooler(tensor)}
        if not training:
            rest = {tensor for tensor in rest if tensor.startswith(CLASSIFIERS)}
        elif self.stored.has_head and not family.head(task).predicts_tokens:
            log.info("The result will not have the masked-LM head of %s.", name)
            head = tuple(family.heads[MASKED_LM].names.values())
            rest = {tensor for tensor in rest if not tensor.startswith(head)}
        if rest and training and task == self.stored.task and family.head(task).classifier:
            log.info("%s was trained for other labels, so these layers are left out: %s.", name, first_names(rest))
        elif rest:
            log.info("Leaving out the layers of another task: %s.", first_names(rest))

    def read(self, names: Mapping[str, str], *, mapped: bool = False, to_run: bool = False) -> dict[str, mx.array]:
        """:func:`read_arrays` for the tensors that the values of ``names`` name, with a PEFT adapter merged in."""
        arrays = read_arrays({key: self.tensors[name] for key, name in names.items()}, mapped=mapped, to_run=to_run)
        updates = self.stored.adapter.updates if self.stored.adapter else {}
        for key, name in names.items():
            if name in updates:
                arrays[key] = updates[name].added_to(arrays[key])
        return arrays
