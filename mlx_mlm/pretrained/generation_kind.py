"""How a saved encoder writes text. Its training objective decides that, and its config.json records it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.config import Ability, EncoderConfig
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import MASKED_LM, class_named

GENERATION_KEY = "mlx_mlm_generation"
FORMAT_VERSION = 1
CAUSAL, UNILM, DIFFUSION = KINDS = ("causal", "unilm", "diffusion")
DECODER = "decoder"  # the kind of a T5 or a BART
# By model type: transformers' class that reads from left to right. Its tensors are those of the masked LM.
CAUSAL_CLASSES = {
    "bert": "BertLMHeadModel",
    "roberta": "RobertaForCausalLM",
    "xlm-roberta": "XLMRobertaForCausalLM",
    "camembert": "CamembertForCausalLM",
    "electra": "ElectraForCausalLM",
}


class GenerationKind(NamedTuple):
    kind: str  # one of KINDS, or DECODER
    pairs: bool = False  # It was fine-tuned on pairs of a source and a target.


def generation_kind(keys: Mapping[str, Any], name: str) -> GenerationKind | None:
    """What the config ``keys`` of the model ``name`` record. None if it was not trained to write."""
    match keys.get(GENERATION_KEY):
        case None:
            return None
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise MlxMlmError(
                f'"{GENERATION_KEY}" has format version {version} in the config.json of {name}, '
                f"and this mlx-mlm reads up to {FORMAT_VERSION}. Upgrade mlx-mlm."
            )
        case {"format_version": int(), "kind": str(kind), **rest} if kind in (*KINDS, DECODER):
            if isinstance(pairs := rest.get("pairs", False), bool):
                return GenerationKind(kind, pairs)
    raise MlxMlmError(f'"{GENERATION_KEY}" is damaged in the config.json of {name}. Get the model again.')


def writes_text(config: EncoderConfig, keys: Mapping[str, Any]) -> bool:
    """Whether the model has a decoder, or is an encoder that was trained to write."""
    return Ability.DECODES in config.abilities or _recorded(keys, "kind") is not None


def _recorded(keys: Mapping[str, Any], name: str) -> Any:
    record = keys.get(GENERATION_KEY)
    return record.get(name) if isinstance(record, dict) else None


def is_causal(keys: Mapping[str, Any]) -> bool:
    """Whether the model was trained to see no later token, and to predict the next one."""
    return _recorded(keys, "kind") == CAUSAL


def knows_pairs(keys: Mapping[str, Any]) -> bool:
    """Whether `finetune generate` made the model. A T5 or a BART then has a record too, of the kind DECODER."""
    return _recorded(keys, "pairs") is True


def refuse_causal(keys: Mapping[str, Any], name: str, wanted: str) -> None:
    """Refuse a causal model for work that reads a text both ways. ``wanted`` follows "cannot"."""
    if is_causal(keys):
        raise MlxMlmError(
            f"{name} is a causal model, which reads only from left to right, so it cannot {wanted}. Use it with "
            "`generate`, `eval` or `finetune`; or make a masked LM of it with `mlx-mlm train`."
        )


def with_generation_kind(keys: Mapping[str, Any], kind: GenerationKind | None) -> dict[str, Any]:
    """The keys of a config.json, with ``kind`` in place of any that they record."""
    kept = {key: value for key, value in keys.items() if key != GENERATION_KEY}
    if kind is None:
        return kept
    pairs = {"pairs": True} if kind.pairs else {}
    return kept | {GENERATION_KEY: {"format_version": FORMAT_VERSION, "kind": kind.kind, **pairs}}


def from_causal_bert(keys: dict[str, Any]) -> dict[str, Any]:
    """The keys as they are read. transformers' causal BERT becomes a masked LM of the causal kind."""
    model_type = next((name for name, causal in CAUSAL_CLASSES.items() if causal == class_named(keys)), None)
    if model_type is None or keys.get("is_decoder") is not True:
        return keys
    masked = keys | {"architectures": [FAMILIES[model_type].head(MASKED_LM).architecture], "is_decoder": False}
    # transformers keeps the record of a model that it trains further, so one of another kind is out of date.
    return masked if is_causal(keys) else with_generation_kind(masked, GenerationKind(CAUSAL))


def with_valid_kind(keys: dict[str, Any], name: str) -> dict[str, Any]:
    """Refuse a record that cannot be read. Leave out one that transformers kept when it gave the model another head."""
    if generation_kind(keys, name) is None:
        return keys
    family = FAMILIES.get(keys.get("model_type", ""))
    has_other_head = family and family.task_named(keys) not in (None, MASKED_LM)
    return with_generation_kind(keys, None) if has_other_head else keys


def for_saving(keys: dict[str, Any], task: str) -> dict[str, Any]:
    """The keys as they are written for the head of ``task``. A causal BERT is named as transformers names it."""
    if task != MASKED_LM:
        return with_generation_kind(keys, None)
    if is_causal(keys) and (causal := CAUSAL_CLASSES.get(keys["model_type"])):
        return keys | {"architectures": [causal], "is_decoder": True}
    return keys
