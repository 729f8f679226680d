"""BART, for generation and as a classifier."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.config import BartConfig, ClassifierConfig
from mlx_mlm.pretrained.families.base import (
    MASKED_LM,
    SEQUENCE,
    BadValue,
    Family,
    Head,
    Keys,
    classifier_names,
    layer_names,
    rate,
)
from mlx_mlm.pretrained.families.bert import ROBERTA_TOKENS

if TYPE_CHECKING:
    from mlx_mlm.models.layers import MaskedLM

_DEFAULTS = {
    "vocab_size": 50265,
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_decoder_layers": 12,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
    "max_position_embeddings": 1024,
    "pad_token_id": 1,
}
# Sizes that config.json gives for both halves, and that must be equal: our field -> the end of both keys.
_IN_BOTH_HALVES = {"num_attention_heads": "attention_heads", "intermediate_size": "ffn_dim"}
_TABLE_ALIASES = ("encoder.embed_tokens.", "decoder.embed_tokens.")


def _build(config: BartConfig) -> "MaskedLM":
    from mlx_mlm.models.bart import Bart

    if not config.tie_word_embeddings:
        raise MlxMlmError("A BART whose output matrix is not its table of embeddings is not supported. Choose another.")
    return Bart(config)


def _read(source: Keys) -> Keys:
    if source.get("tie_word_embeddings") is False:
        raise BadValue("tie_word_embeddings", False, "true, since a BART with several tables is not supported")
    for field, ending in _IN_BOTH_HALVES.items():
        encoder, decoder = (source.get(f"{half}_{ending}") or _DEFAULTS[field] for half in ("encoder", "decoder"))
        if encoder != decoder:
            raise BadValue(f"decoder_{ending}", decoder, f"equal to encoder_{ending}")
    start = source.get("decoder_start_token_id")
    if start is not None and (type(start) is not int or start < 0):
        raise BadValue("decoder_start_token_id", start, "a token's id")
    return {"decoder_start_token_id": BartConfig.decoder_start_token_id if start is None else start}


def _resolve(config: BartConfig) -> BartConfig:
    if config.start_id >= config.vocab_size:
        raise BadValue("decoder_start_token_id", config.start_id, f"below vocab_size, {config.vocab_size}")
    return config


def _write(config: BartConfig, keys: dict[str, Any]) -> None:
    keys |= {f"decoder_{ending}": getattr(config, field) for field, ending in _IN_BOTH_HALVES.items()}
    keys["is_encoder_decoder"] = True
    if "eos_token_id" in keys:  # transformers would otherwise force the id 2, whatever the vocabulary.
        keys.setdefault("forced_eos_token_id", keys["eos_token_id"])


def _renamed_tensors(source: Keys, names: Collection[str]) -> dict[str, str | None]:
    """The table of embeddings has three names, and a file may hold it under any of them."""
    bare = {name.removeprefix("model.") for name in names}
    found = [alias for alias in _TABLE_ALIASES if f"{alias}weight" in bare]
    return {f"model.{found[0]}": "model.shared."} if found and "shared.weight" not in bare else {}


def _classifier(config: BartConfig, keys: Keys) -> ClassifierConfig:
    dropout = rate(keys, "classifier_dropout", 0.0)
    return ClassifierConfig(pooling="decoder", input_dropout=dropout, activation="tanh", dropout=dropout)


_LAYER = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention_out": "self_attn.out_proj",
    "attention_norm": "self_attn_layer_norm",
    "mlp_in": "fc1",
    "mlp_out": "fc2",
    "mlp_norm": "final_layer_norm",
}
_DECODER = layer_names(
    "decoder.layers.{}",
    **_LAYER,
    cross_query="encoder_attn.q_proj",
    cross_key="encoder_attn.k_proj",
    cross_value="encoder_attn.v_proj",
    cross_out="encoder_attn.out_proj",
    cross_norm="encoder_attn_layer_norm",
)
_CLASSIFIER = classifier_names(dense="classification_head.dense", out="classification_head.out_proj")

BART = Family(
    model=_build,
    config=BartConfig,
    prefix="model.",
    encoder={
        "embeddings.tokens": "shared",
        "embeddings.positions": "encoder.embed_positions",
        "embeddings.norm": "encoder.layernorm_embedding",
        "embeddings.decoder_positions": "decoder.embed_positions",
        "embeddings.decoder_norm": "decoder.layernorm_embedding",
    }
    | layer_names("encoder.layers.{}", **_LAYER)
    | {f"decoder_{ours}": theirs for ours, theirs in _DECODER.items()},
    heads={
        MASKED_LM: Head("BartForConditionalGeneration", {"head.decoder": "lm_head", "head.bias": "final_logits_bias"}),
        SEQUENCE: Head("BartForSequenceClassification", _CLASSIFIER, _classifier),
    },
    # The versions are left from fairseq.
    unused=tuple(f"model.{name}" for name in (*_TABLE_ALIASES, "encoder.version", "decoder.version")),
    renamed_tensors=_renamed_tensors,
    zeros_if_absent=("head.bias",),
    implied_head=True,
    defaults=_DEFAULTS,
    keys={
        "hidden_size": "d_model",
        "num_hidden_layers": "encoder_layers",
        "num_decoder_layers": "decoder_layers",
        "num_attention_heads": "encoder_attention_heads",
        "intermediate_size": "encoder_ffn_dim",
        "initializer_range": "init_std",
    },
    read=_read,
    resolve=_resolve,
    write=_write,
    scratch_fields=lambda fields: {"num_decoder_layers": fields["num_hidden_layers"]},
    special_tokens=ROBERTA_TOKENS,
)
