"""ModernBERT, whose config transformers 4 and 5 spell differently."""

import json
import logging
from typing import TYPE_CHECKING, Any

from mlx_mlm.models.config import ClassifierConfig, ModernBertConfig
from mlx_mlm.pretrained.families.base import (
    BASE_SIZES,
    BRACKETS,
    ENCODER,
    MASKED_LM,
    SEQUENCE,
    TOKEN,
    BadValue,
    Family,
    Head,
    Keys,
    check_even_heads,
    checked,
    classifier_names,
    layer_names,
    rate,
)

if TYPE_CHECKING:
    from mlx_mlm.models.layers import MaskedLM

log = logging.getLogger(__name__)

_FULL, _SLIDING = "full_attention", "sliding_attention"
_THETAS = {_FULL: "global_rope_theta", _SLIDING: "local_rope_theta"}
_DEFAULTS = BASE_SIZES | {
    "vocab_size": 50368,
    "num_hidden_layers": 22,
    "intermediate_size": 1152,
    "max_position_embeddings": 8192,
    "pad_token_id": 50283,
}


def _build(config: ModernBertConfig) -> "MaskedLM":
    from mlx_mlm.models.modernbert import ModernBert

    return ModernBert(config)


def _thetas(source: Keys) -> dict[str, Any]:
    """The two rotary bases. For each, the key of transformers 5 wins over that of 4."""
    parameters = source.get("rope_parameters") or {}
    if not isinstance(parameters, dict) or not all(
        kind in _THETAS and isinstance(entry, dict | None) for kind, entry in parameters.items()
    ):
        raise BadValue("rope_parameters", parameters, f"an object with an object each for {_FULL} and {_SLIDING}")
    thetas: dict[str, Any] = {}
    for kind, old_key in _THETAS.items():
        entry = parameters.get(kind) or {}
        for key, plain in (("rope_type", "default"), ("type", "default"), ("partial_rotary_factor", 1.0)):
            if entry.get(key) not in (None, plain):
                raise BadValue(f"rope_parameters.{kind}.{key}", entry[key], json.dumps(plain))
        theta = entry.get("rope_theta", source.get(old_key, getattr(ModernBertConfig, old_key)))
        # A null local base means the global one.
        thetas[old_key] = checked(old_key, thetas.get(_THETAS[_FULL]) if theta is None else theta, float)
    return thetas


def _pattern(every: int, layers: int) -> tuple[str, ...]:
    return tuple(_SLIDING if index % every else _FULL for index in range(layers))


def _layer_types(source: Keys) -> tuple[str, ...]:
    key, listed = "num_hidden_layers", source.get("layer_types")
    layers = checked(key, _DEFAULTS[key] if source.get(key) is None else source[key], int)
    if listed is None:
        key = "global_attn_every_n_layers"
        return _pattern(checked(key, source.get(key, 3), int), layers)
    if not isinstance(listed, list) or len(listed) != layers or any(kind not in (_FULL, _SLIDING) for kind in listed):
        raise BadValue("layer_types", listed, f"a list with {_FULL} or {_SLIDING} for each of {layers} layers")
    return tuple(listed)


def _write(config: ModernBertConfig, keys: dict[str, Any]) -> None:
    keys["rope_parameters"] = {
        kind: {"rope_type": "default", "rope_theta": getattr(config, key)} for kind, key in _THETAS.items()
    }
    keys.pop("sliding_window", None)  # transformers derives it from local_attention.
    keys["classifier_dropout"] = keys.get("classifier_dropout") or 0.0  # transformers 5 refuses null
    layers = config.num_hidden_layers
    every = next((n for n in range(1, layers + 1) if _pattern(n, layers) == config.layer_types), None)
    if every is None:
        keys.pop("global_attn_every_n_layers", None)
        log.warning(
            "transformers 4 cannot express this model's layer_types and would compute another model. "
            "Load it with transformers 5."
        )
    else:
        keys["global_attn_every_n_layers"] = every


def _classifier(config: ModernBertConfig, keys: Keys) -> ClassifierConfig:
    if (pooling := keys.get("classifier_pooling", "cls")) not in ("cls", "mean"):
        raise BadValue("classifier_pooling", pooling, '"cls" or "mean"')
    return ClassifierConfig(
        pooling=pooling,
        activation=config.classifier_activation,
        dense_bias=config.classifier_bias,
        norm_eps=config.norm_eps,
        norm_bias=config.norm_bias,
        dropout=rate(keys, "classifier_dropout", 0.0),
    )


_HEAD = {"head.dense": "head.dense", "head.norm": "head.norm", "head.decoder": "decoder", "head.bias": "decoder.bias"}
_CLASSIFIER = classifier_names(dense="head.dense", norm="head.norm", out="classifier")

MODERNBERT = Family(
    model=_build,
    config=ModernBertConfig,
    prefix="model.",
    encoder={
        "embeddings.tokens": "embeddings.tok_embeddings",
        "embeddings.norm": "embeddings.norm",
        "final_norm": "final_norm",
    }
    | layer_names(
        "layers.{}",
        attention_norm="attn_norm",
        qkv="attn.Wqkv",
        attention_out="attn.Wo",
        mlp_norm="mlp_norm",
        mlp_in="mlp.Wi",
        mlp_out="mlp.Wo",
    ),
    heads={
        MASKED_LM: Head("ModernBertForMaskedLM", _HEAD),
        SEQUENCE: Head("ModernBertForSequenceClassification", _CLASSIFIER, _classifier),
        TOKEN: Head("ModernBertForTokenClassification", _CLASSIFIER, _classifier),
        ENCODER: Head("ModernBertModel"),
    },
    defaults=_DEFAULTS,
    read=lambda source: _thetas(source) | {"layer_types": _layer_types(source)},
    resolve=check_even_heads,
    write=_write,
    scratch_fields=lambda fields: {"layer_types": _pattern(3, fields["num_hidden_layers"])},
    special_tokens=BRACKETS,
)
