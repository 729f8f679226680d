"""A LoRA adapter that PEFT saved. Each of its settings is followed, or refused by name."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.arrays import read_arrays
from mlx_mlm.pretrained.families.base import BadValue, Family, checked
from mlx_mlm.pretrained.tensor_names import BIAS, DECODER, EMBEDDING, as_loaded, first_names
from mlx_mlm.pretrained.text_files import GET_AGAIN, read_object
from mlx_mlm.pretrained.weight_files import FLOATS, PEFT_CONFIG, PEFT_WEIGHT_FILES, Stored, list_file

MERGE_WITH_PEFT = "Merge it with PEFT's merge_and_unload(), save the result, and give that folder."
# Any setting that is not listed here must be off. Most of these only decide which tensors the file has, or are for
# training. PEFT itself ignores fan_in_fan_out for the layers that these models have.
_FOLLOWED = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "modules_to_save", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "fan_in_fan_out"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    *("inference_mode", "lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
}
_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")  # The others also change the base's weights.
_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<table>[AB]))")


class Update(NamedTuple):
    """What LoRA adds to a matrix: ``scale * b @ a``, transposed for a table of embeddings."""

    a: Stored
    b: Stored
    scale: float
    transposed: bool

    def added_to(self, matrix: mx.array) -> mx.array:
        """In float32, since 16 bits would round much of a small update away."""
        a, b = (factor.astype(mx.float32) for factor in read_arrays({"a": self.a, "b": self.b}).values())
        left, right = (a.T, b.T) if self.transposed else (b, a)
        merged = mx.addmm(matrix.astype(mx.float32), left, right, alpha=self.scale)
        mx.eval(merged)
        return merged


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """The keys of adapter_config.json, having refused those that are not followed."""
    path = folder / PEFT_CONFIG
    keys = read_object(path)
    refused = [key for key, value in keys.items() if value and key not in _FOLLOWED]
    if keys.get("init_lora_weights", True) not in _INITIALISATIONS:
        refused.insert(0, "init_lora_weights")
    if keys.get("peft_type") != "LORA":
        refused.insert(0, "peft_type")
    if refused:
        raise MlxMlmError(
            f"{path} sets {refused[0][:60]!r} to {json.dumps(keys.get(refused[0]))[:80]}, and mlx-mlm reads only "
            f"plain LoRA adapters. {MERGE_WITH_PEFT}"
        )
    return keys


class Adapter:
    """``updates`` and the whole tensors in ``replaced`` are under transformers' names for the base's tensors."""

    def __init__(self, folder: Path, keys: Mapping[str, Any], family: Family) -> None:
        self.keys, self.family = keys, family
        weights = next((folder / name for name in PEFT_WEIGHT_FILES if (folder / name).is_file()), None)
        if weights is None:
            raise MlxMlmError(f"{folder} has {PEFT_CONFIG}, but no {' or '.join(PEFT_WEIGHT_FILES)}. {GET_AGAIN}")
        self.path, self.files = weights, (folder / PEFT_CONFIG, weights)
        self.replaced: dict[str, Stored] = {}
        factors: dict[tuple[str, bool], dict[str, Stored]] = {}
        for key, tensor in list_file(weights, pickled=weights.suffix == ".bin")[0].items():
            name = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if match := _FACTOR.fullmatch(name):
                factors.setdefault((match["module"], bool(match["table"])), {})[match[2] or match[3]] = tensor
            elif re.search(r"\.(lora_|modules_to_save\.|original_module\.|token_adapter\.)", name):
                raise MlxMlmError(f"{weights} has {key[:120]!r}, which plain LoRA does not save. {MERGE_WITH_PEFT}")
            else:
                self.replaced.update(as_loaded(name, tensor, family))
        if not factors:
            raise MlxMlmError(f"{weights} holds no LoRA matrices. Save the adapter again with save_pretrained().")
        try:
            updates = {module: self._update(module, pair, table) for (module, table), pair in factors.items()}
        except BadValue as error:
            raise MlxMlmError(f"{self.files[0]}: {error}. Correct it.") from None
        self.updates = {
            name: update._replace(b=rows)
            for module, update in updates.items()
            for name, rows in as_loaded(f"{module}.weight", update.b, family)
        }

    def _update(self, module: str, pair: Mapping[str, Stored], transposed: bool) -> Update:
        rank = checked("r", self._setting_for(module, "rank_pattern", "r"), int)
        alpha = checked("lora_alpha", self._setting_for(module, "alpha_pattern", "lora_alpha"), float)
        whole = len(pair) == 2 and all(len(factor.shape) == 2 and factor.dtype in FLOATS for factor in pair.values())
        if not whole or not pair["A"].shape[0] == pair["B"].shape[1] == rank:
            raise MlxMlmError(
                f"{self.path} does not have two matrices of rank {rank} for {module[:120]!r}, as {PEFT_CONFIG} says. "
                "Check that both files come from the same adapter."
            )
        scale = alpha / (math.sqrt(rank) if self.keys.get("use_rslora") else rank)
        return Update(pair["A"], pair["B"], scale, transposed)

    def _setting_for(self, module: str, patterns_key: str, key: str) -> Any:
        """The value of the first pattern that matches the end of the module's name, or else that of ``key``."""
        patterns = self.keys.get(patterns_key) or {}
        if not isinstance(patterns, dict):
            raise BadValue(patterns_key, patterns, "an object")
        for pattern, value in patterns.items():
            # Matching takes exponential time for some patterns of these kinds.
            if re.search(r"\)[*+{]", pattern) or sum(map(pattern.count, "*+{")) > 3 or pattern.count("(") > 8:
                raise BadValue(patterns_key, pattern, "a pattern with at most three repeats, none of a group")
            try:
                if re.match(rf"(.*\.)?({pattern})$", module[-200:]):
                    return value
            except re.error:
                raise BadValue(patterns_key, pattern, "a regular expression") from None
        return self.keys.get(key, 8)

    @property
    def architecture(self) -> str | None:
        """The class of the model that the adapter was trained on, if the config says."""
        if suffix := _CLASSES.get(str(self.keys.get("task_type"))):
            own = (head.architecture for head in self.family.heads.values() if suffix in head.architecture)
            return next(own, self.family.architecture.partition("For")[0] + suffix)
        mapping = self.keys.get("auto_mapping")
        named = mapping.get("base_model_class") if isinstance(mapping, dict) else None
        return named if isinstance(named, str) else None

    def _has_own_copy(self, name: str) -> bool:
        """Whether PEFT gives this tensor's module weights of its own, which another module no longer shares."""
        saved = self.keys.get("modules_to_save")
        return any(f"{module}." in name for module in (saved if isinstance(saved, list) else ()))

    def applied_to(self, base: Mapping[str, Stored], *, tied: bool) -> tuple[dict[str, Stored], bool]:
        """The base's tensors with the replaced ones, and whether the output matrix is still tied to the embeddings."""
        family, tensors, replaced = self.family, dict(base), self.replaced
        embedding, decoder = pair = family.hf_name(EMBEDDING), family.hf_name(DECODER)
        separate = {name for name in (*pair, *replaced) if name in self.updates or self._has_own_copy(name)}
        if family.unused and (aliased := [name for name in separate if name.startswith((embedding, *family.unused))]):
            raise MlxMlmError(f"{self.path} changes {first_names(aliased)}, which has other names. {MERGE_WITH_PEFT}")
        replaced = {name: tensor for name, tensor in replaced.items() if not name.startswith(family.unused)}
        if tied:
            saved = [replaced[name] for name in pair if name in replaced and not self._has_own_copy(name)]
            shared = [*saved, *(base[name] for name in pair if name in base)]
            tied = separate.isdisjoint(pair)
            if shared and (saved or not tied):
                tensors |= {embedding: shared[0], decoder: shared[0]}
        biases = {family.hf_name(BIAS), family.bias_alias}
        if not biases.isdisjoint(replaced):
            tensors = {name: tensor for name, tensor in tensors.items() if name not in biases}
        tensors |= replaced
        for name, update in self.updates.items():
            shape = (update.b.shape[0], update.a.shape[1])[:: -1 if update.transposed else 1]
            if name in tensors and tensors[name].dtype not in FLOATS:
                raise MlxMlmError(f"The base of {self.path} is quantised. Give it a base whose weights are floats.")
            if name not in tensors or tensors[name].shape != shape:
                raise MlxMlmError(
                    f"{self.path} adapts {name[:120]!r} of the shape {shape}, and its base has no such tensor. "
                    f"Check base_model_name_or_path in {PEFT_CONFIG}."
                )
        return tensors, tied
