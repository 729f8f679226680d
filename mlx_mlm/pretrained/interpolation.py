"""Weighted means of two models that have the same shape. Whatever must agree between them is checked first."""

import dataclasses
import json
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_unflatten

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.dense import Dense
from mlx_mlm.pretrained.arrays import read_arrays, read_bits
from mlx_mlm.pretrained.carried import Carried
from mlx_mlm.pretrained.config_files import CONFIG
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import ENCODER, MASKED_LM
from mlx_mlm.pretrained.generation_kind import CAUSAL, GenerationKind, generation_kind, with_generation_kind
from mlx_mlm.pretrained.loading import Pretrained, named_parameters
from mlx_mlm.pretrained.saving import write_tensors
from mlx_mlm.pretrained.sentence_files import MODULES, SentenceFiles
from mlx_mlm.pretrained.tasks import build
from mlx_mlm.pretrained.tensor_names import first_names
from mlx_mlm.pretrained.weight_files import FLOATS, WEIGHTS, Stored, list_file

log = logging.getLogger(__name__)

# Models that were trained from different starts have matrices with a cosine near 0. Adapted copies are near 1.
MIN_COSINE = 0.5
_ADVICE = "Merge a model with one that was trained from it, or two that were trained from the same one."

Tensors = Mapping[str, mx.array | Stored]


def mean_of(first: mx.array, second: mx.array, weight: float) -> mx.array:
    """In float32, unless both have one dtype. Equal values stay exactly as they are."""
    a, b = first.astype(mx.float32), second.astype(mx.float32)
    mean = mx.where(a == b, a, (1 - weight) * a + weight * b) if 0 < weight < 1 else b if weight else a
    mean = mean.astype(first.dtype if first.dtype == second.dtype else mx.float32)
    mx.eval(mean)
    return mean


class Interpolation:
    """Both models must be plain floats, loaded whole. The result has the config and the tokenizer of ``main``."""

    def __init__(self, first: Pretrained, second: Pretrained) -> None:
        self.first, self.second = first, second
        self.family = FAMILIES[second.config.model_type]
        self._check_configs(first.config, second.config)
        if first.task != second.task and {first.task, second.task} != {MASKED_LM, ENCODER}:
            raise self.error(f"have different heads: {first.task} and {second.task}")
        self.main = first if first.task == ENCODER != second.task else second
        if first.task != second.task:
            log.info("%s has no masked-LM head, so the result has none.", self.main.name)
        self.generation_kind = self._generation_kind() if self.main.task == MASKED_LM else None
        self.files, self.module_weights = self._sentence_files()  # first, since it loads any Dense modules
        self.parameters = [named_parameters(model.model) for model in (first, second)]
        if "classifier" in second.model:
            self._check_configs(first.model.classifier.config, second.model.classifier.config)
            self._align_labels()
        self.carried = self._carried_pairs()
        self._warn_if_unrelated()

    def error(self, difference: str) -> MlxMlmError:
        return MlxMlmError(f"{self.first.name} and {self.second.name} {difference}. {_ADVICE}")

    def at(self, weight: float) -> Pretrained:
        """A new model, in which the second has the share ``weight``."""
        main, (ours, theirs) = self.main, self.parameters
        model = build(main.config, main.task, main.config_keys)
        if "dense" in self.first.model and "dense" in self.second.model:
            model.dense = [Dense(module.config) for module in self.second.model.dense]
        means = [(name, mean_of(ours[name], theirs[name], weight)) for name in named_parameters(model)]
        model.update(tree_unflatten(means))
        files = dict(self.files)
        for place, pair in self.module_weights.items():
            files[f"{place}/{WEIGHTS}"] = _safetensors(_means(*pair, weight))
        tensors = _means(*self.carried, weight)
        carried = dataclasses.replace(main.carried, tensors=tensors, files=files)
        if main.carried.tensors.keys() - tensors.keys():  # Its class had other layers.
            carried = Carried(tensors=tensors, files=files, prefixed=carried.prefixed)
        keys = with_generation_kind(main.config_keys, self.generation_kind)
        merged = dataclasses.replace(main, model=model, carried=carried, config_keys=keys)
        if self.generation_kind and generation_kind(main.config_keys, main.name) != self.generation_kind:
            merged.generation_config = self.first.generation_config
        if "dense" in model:
            merged.recipe = self.second.recipe
        return merged

    def _check_configs(self, first: Any, second: Any) -> None:
        """Settings that only affect training may differ."""
        ours, theirs = dataclasses.asdict(first), dataclasses.asdict(second)
        for name, value in ours.items():
            if value != theirs.get(name) and "dropout" not in name and "initializer" not in name:
                key = self.family.keys.get(name, name)
                raise self.error(f"differ in {key}: {json.dumps(value)[:80]} and {json.dumps(theirs.get(name))[:80]}")

    def _generation_kind(self) -> GenerationKind | None:
        """If only one model writes text, or only one was fine-tuned on pairs, the result follows that one."""
        recorded = [generation_kind(model.config_keys, model.name) for model in (self.first, self.second)]
        ours, theirs = (each.kind if each else "masked" for each in recorded)
        if ours != theirs and (all(recorded) or CAUSAL in (ours, theirs)):
            raise MlxMlmError(
                f"{self.first.name} is a {ours} model and {self.second.name} a {theirs} one, so their mean would be "
                "neither. Merge models that were trained with the same --objective."
            )
        return max(filter(None, recorded), key=lambda each: each.pairs, default=None)

    def _align_labels(self) -> None:
        """Put the first model's outputs in the order of the second's labels."""
        if self.family.head(self.second.task).outputs:
            return
        ours, theirs = self.first.labels, self.second.labels
        problems = {model.config_keys.get("problem_type") or "" for model in (self.first, self.second)} - {""}
        if len(problems) > 1:
            raise self.error(f"differ in problem_type: {first_names(problems)}")
        if ours == theirs or len(ours) == len(theirs) == 1:
            return
        if sorted(ours) != sorted(theirs) or len(set(ours)) < len(ours):
            raise self.error(f"have different labels: {first_names(set(ours) ^ set(theirs) or ours)}")
        if any(not self.family.is_pooler(name) for name in self.second.carried.tensors):
            raise self.error("have their labels in different orders, and layers that mlx-mlm cannot reorder")
        places = {label: index for index, label in enumerate(ours)}
        order = mx.array([places[label] for label in theirs])
        for name in ("classifier.out.weight", "classifier.out.bias"):
            self.parameters[0][name] = self.parameters[0][name][order]

    def _carried_pairs(self) -> tuple[Tensors, Tensors]:
        """A pooler that only one model has is kept as it is. Any other head needs both."""
        ours, theirs = self.first.carried.tensors, self.second.carried.tensors
        unpaired = ours.keys() ^ theirs.keys()
        pooler = {name: {**ours, **theirs}[name] for name in unpaired if self.family.is_pooler(name)}
        if left_out := unpaired - pooler.keys():
            if "classifier" in self.second.model:
                raise self.error(f"do not both have {first_names(left_out)}")
            log.info("Leaving out the layers that only one of the models has: %s.", first_names(left_out))
        shared = ours.keys() & theirs.keys()
        labels = [model.config_keys.get("id2label") for model in (self.first, self.second)]
        has_other_head = self.main.task == ENCODER and not all(map(self.family.is_pooler, shared))
        if has_other_head and labels[0] != labels[1]:
            raise self.error("have different labels")
        first, second = ({name: tensors[name] for name in shared} | pooler for tensors in (ours, theirs))
        self._check_tensors(first, second)
        return first, second

    def _check_tensors(self, ours: Tensors, theirs: Tensors) -> None:
        for name in sorted(ours.keys() | theirs.keys()):
            a, b = ours.get(name), theirs.get(name)
            if a is None or b is None or a.shape != b.shape or type(a) is not type(b):
                raise self.error(f"do not have {name[:120]!r} in one shape")
            if isinstance(a, Stored) and isinstance(b, Stored) and not np.array_equal(read_bits(a), read_bits(b)):
                raise self.error(f"differ in {name[:120]!r}, which holds no floats")

    def _sentence_files(self) -> tuple[Mapping[str, bytes], dict[str, tuple[Tensors, Tensors]]]:
        """The files for sentence-transformers, and the two models' weights for each module that has any."""
        first, second = self.first, self.second
        if not (first.carried.files and second.carried.files):
            return second.carried.files or first.carried.files, {}
        try:
            recipes = first.recipe, second.recipe
        except MlxMlmError:  # They have modules that we do not run, so those are compared file by file.
            return self._other_modules()
        ours, theirs = (dataclasses.asdict(recipe) if recipe else {} for recipe in recipes)
        if ours.get("pooling") != theirs.get("pooling"):
            raise self.error(f"pool differently: {ours.get('pooling')} and {theirs.get('pooling')}")
        if ours.get("dense") != theirs.get("dense"):
            raise self.error("have different Dense modules")
        if different := [name for name in ours if ours[name] != theirs[name]]:
            log.info("The models differ in %s. The result follows %s.", ", ".join(different), second.name)
        return {} if theirs.get("dense") else second.carried.files, {}  # With Dense modules, `save` writes all.

    def _other_modules(self) -> tuple[Mapping[str, bytes], dict[str, tuple[Tensors, Tensors]]]:
        first, second = self.first, self.second
        ours, theirs = (SentenceFiles(model.name, model.folder).modules for model in (first, second))
        if ours != theirs:
            raise self.error(f"list different modules in {MODULES}")
        files: dict[str, bytes] = {}
        weights: dict[str, tuple[Tensors, Tensors]] = {}
        for name, content in second.carried.files.items():
            place, _, file = name.rpartition("/")
            if file in (WEIGHTS, "pytorch_model.bin"):
                weights[place] = _module_tensors(first.folder / place), _module_tensors(second.folder / place)
                self._check_tensors(*weights[place])
            elif place and file == CONFIG and content.split() != first.carried.files.get(name, b"").split():
                raise self.error(f"differ in {name}")
            else:
                files[name] = content
        return files, weights

    def _warn_if_unrelated(self) -> None:
        ours, theirs = self.parameters
        name = max((name for name in ours if name.startswith("layers.0.")), key=lambda name: ours[name].size)
        a, b = ours[name].astype(mx.float32), theirs[name].astype(mx.float32)
        if (a * b).sum() < MIN_COSINE * mx.sqrt(a.square().sum() * b.square().sum()):
            log.warning(
                "%s and %s seem to have been trained from different starts, so their mean is unlikely to work. %s",
                *(self.first.name, self.second.name, _ADVICE),
            )


def _means(first: Tensors, second: Tensors, weight: float) -> dict[str, mx.array | Stored]:
    return {
        name: mean_of(a, b, weight) if isinstance(a := first[name], mx.array) and isinstance(b, mx.array) else b
        for name, b in second.items()
    }


def _module_tensors(folder: Path) -> Tensors:
    path = next((folder / name for name in (WEIGHTS, "pytorch_model.bin") if (folder / name).is_file()), None)
    stored = list_file(path, pickled=path.name != WEIGHTS)[0] if path else {}
    return {**stored, **read_arrays({name: tensor for name, tensor in stored.items() if tensor.dtype in FLOATS})}


def _safetensors(tensors: Tensors) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        write_tensors(Path(folder, WEIGHTS), tensors, {"format": "pt"}, None)
        return Path(folder, WEIGHTS).read_bytes()
