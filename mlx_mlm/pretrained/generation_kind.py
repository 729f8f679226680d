"""How a saved encoder writes text. Its training objective decides that, and its config.json records it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.families.base import MASKED_LM, class_named

GENERATION_KEY = "mlx_mlm_generation"
FORMAT_VERSION = 1
CAUSAL, UNILM, DIFFUSION = KINDS = ("causal", "unilm", "diffusion")
_CAUSAL_BERT = "BertLMHeadModel"  # transformers' class for a BERT that reads from left to right


class GenerationKind(NamedTuple):
    kind: str  # one of KINDS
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
        case {"format_version": int(), "kind": str(kind), **rest} if kind in KINDS:
            if isinstance(pairs := rest.get("pairs", False), bool):
                return GenerationKind(kind, pairs)
    raise MlxMlmError(f'"{GENERATION_KEY}" is damaged in the config.json of {name}. Get the model again.')


def with_generation_kind(keys: Mapping[str, Any], kind: GenerationKind | None) -> dict[str, Any]:
    """The keys of a config.json, with ``kind`` in place of any that they record."""
    kept = {key: value for key, value in keys.items() if key != GENERATION_KEY}
    if kind is None:
        return kept
    pairs = {"pairs": True} if kind.pairs else {}
    return kept | {GENERATION_KEY: {"format_version": FORMAT_VERSION, "kind": kind.kind, **pairs}}


def from_causal_bert(keys: dict[str, Any]) -> dict[str, Any]:
    """The keys as they are read. transformers' causal BERT becomes a masked LM of the causal kind."""
    if class_named(keys) != _CAUSAL_BERT or keys.get("is_decoder") is not True:
        return keys
    masked = keys | {"architectures": ["BertForMaskedLM"], "is_decoder": False}
    return masked if GENERATION_KEY in keys else with_generation_kind(masked, GenerationKind(CAUSAL))


def for_saving(keys: dict[str, Any], task: str) -> dict[str, Any]:
    """The keys as they are written for the head of ``task``. A causal BERT is named as transformers names it."""
    if task != MASKED_LM:
        return with_generation_kind(keys, None)
    recorded = keys.get(GENERATION_KEY)
    if keys.get("model_type") == "bert" and isinstance(recorded, dict) and recorded.get("kind") == CAUSAL:
        return keys | {"architectures": [_CAUSAL_BERT], "is_decoder": True}
    return keys
