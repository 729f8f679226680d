"""DeBERTa-v2, which is the model_type of v3 too."""

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlx_mlm.models.config import ClassifierConfig, DebertaConfig
from mlx_mlm.pretrained.families.base import (
    BRACKETS,
    ENCODER,
    MASKED_LM,
    SEQUENCE,
    TOKEN,
    BadValue,
    Family,
    Head,
    Keys,
    checked,
    classifier_names,
    layer_names,
    rate,
)
from mlx_mlm.pretrained.families.bert import BERT, fixed_fields

if TYPE_CHECKING:
    from mlx_mlm.models.layers import MaskedLM

MAX_KERNEL = 15
_TERMS = ("p2c", "c2p")
_HEAD = BERT.heads[MASKED_LM].names
_V3 = {
    "relative_attention": True,
    "position_buckets": 256,
    "share_att_key": True,
    "pos_att_type": _TERMS,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}


def _build(config: DebertaConfig) -> "MaskedLM":
    from mlx_mlm.models.deberta import Deberta

    return Deberta(config)


def _words(source: Keys, key: str, allowed: tuple[str, ...]) -> tuple[str, ...]:
    """A value that is a list of words, or one string of words separated by "|"."""
    value = source.get(key) or []
    words = [word.strip() for word in value.lower().split("|")] if isinstance(value, str) else value
    if not isinstance(words, list | tuple) or any(word not in (*allowed, "none") for word in words):
        raise BadValue(key, value, f"made of {' and '.join(allowed)}, since nothing else is supported")
    return tuple(word for word in dict.fromkeys(words) if word != "none")


def _size(source: Keys, key: str, off: int) -> int:
    value = source.get(key)
    return off if value in (None, 0, -1) else checked(key, value, int)


def _activation(source: Keys, key: str, default: str) -> str:
    value = source.get(key) or default
    return value if value == "tanh" else checked(key, value, str)


def _legacy(source: Keys) -> bool:
    return source.get("legacy") is None or checked("legacy", source["legacy"], bool)


def _read(source: Keys) -> Keys:
    fields = {
        "pos_att_type": _words(source, "pos_att_type", _TERMS),
        "norm_rel_ebd": "layer_norm" if _words(source, "norm_rel_ebd", ("layer_norm",)) else "none",
        "conv_act": _activation(source, "conv_act", "tanh"),
        **{key: _size(source, key, -1) for key in ("max_relative_positions", "position_buckets")},
        **{key: _size(source, key, 0) for key in ("embedding_size", "conv_kernel_size")},
    }
    if fields["conv_kernel_size"] and source.get("conv_groups") not in (None, 1):
        raise BadValue("conv_groups", source["conv_groups"], "1, since groups are not supported")
    width, heads = (source.get(key) or _DEFAULTS[key] for key in ("hidden_size", "num_attention_heads"))
    size = checked("hidden_size", width, int) // checked("num_attention_heads", heads, int)
    for key, only in (("attention_head_size", size), ("pooler_hidden_size", width)):
        if source.get(key) not in (None, only):
            raise BadValue(key, source[key], f"{only}, as follows from hidden_size")
    if fields["embedding_size"] == width:  # 0 keeps it equal to the width, even if that is changed.
        fields["embedding_size"] = 0
    return fields if _legacy(source) else fields | {"tie_word_embeddings": True}


def _resolve(config: DebertaConfig) -> DebertaConfig:
    kernel, buckets = config.conv_kernel_size, config.position_buckets
    if kernel and (kernel % 2 == 0 or kernel > MAX_KERNEL):
        raise BadValue("conv_kernel_size", kernel, f"an odd number up to {MAX_KERNEL}, or 0")
    if config.relative_attention and buckets > 0 and not 1 <= buckets // 2 < config.max_distance - 1:
        raise BadValue("position_buckets", buckets, f"-1, or from 2 to {2 * config.max_distance - 3}")
    return replace(config, head_act=config.hidden_act)


def _write(config: DebertaConfig, keys: dict[str, Any]) -> None:
    # The head is written under its older names, which every release of transformers reads.
    keys |= {"legacy": True, "embedding_size": config.embedding_width, "pos_att_type": config.pos_att_type or None}
    keys["pooler_hidden_size"] = config.hidden_size
    keys.pop("attention_head_size", None)


def _renamed_tensors(source: Keys, names: Collection[str]) -> dict[str, str | None]:
    """Microsoft's checkpoints keep parts of their pre-training, which transformers leaves unread too.

    Their lm_predictions do not fit the encoder's output. In v2 they follow a decoder that is not in the checkpoint.
    In v3, which also has mask_predictions, the encoder was trained to detect replaced tokens.
    """
    spellings: dict[str, str | None] = {}
    if not _legacy(source) and not any(name.startswith("mask_predictions.") for name in names):
        parts = {"dense": "head.dense", "LayerNorm": "head.norm", "bias": "head.bias"}
        spellings = {f"lm_predictions.lm_head.{theirs}": _HEAD[ours] for theirs, ours in parts.items()}
    unread = ["lm_predictions.", "mask_predictions."]
    unread += [f"deberta.embeddings.{table}_embeddings._weight" for table in ("word", "position")]
    if source.get("position_biased_input") is False:
        unread.append("deberta.embeddings.position_embeddings.")
    return spellings | dict.fromkeys(unread)


def _pooler(config: DebertaConfig, keys: Keys) -> ClassifierConfig:
    return ClassifierConfig(
        input_dropout=rate(keys, "pooler_dropout", 0.0),
        activation=_activation(keys, "pooler_hidden_act", "gelu"),
        dropout=rate(keys, "cls_dropout", config.hidden_dropout_prob),
    )


_DEFAULTS = {
    "vocab_size": 128100,
    "hidden_size": 1536,
    "num_hidden_layers": 24,
    "num_attention_heads": 24,
    "intermediate_size": 6144,
    "max_position_embeddings": 512,
}

DEBERTA = Family(
    model=_build,
    config=DebertaConfig,
    prefix="deberta.",
    encoder={
        **BERT.encoder,
        "embeddings.projection": "embeddings.embed_proj",
        "embeddings.distances": "encoder.rel_embeddings",
        "embeddings.distance_norm": "encoder.LayerNorm",
        "embeddings.convolution": "encoder.conv.conv",
        "embeddings.convolution.norm": "encoder.conv.LayerNorm",
    }
    | layer_names(
        "encoder.layer.{}",
        query="attention.self.query_proj",
        key="attention.self.key_proj",
        value="attention.self.value_proj",
        distance_key="attention.self.pos_key_proj",
        distance_query="attention.self.pos_query_proj",
    ),
    heads={
        MASKED_LM: Head("DebertaV2ForMaskedLM", _HEAD),
        SEQUENCE: Head(
            "DebertaV2ForSequenceClassification", classifier_names(dense="pooler.dense", out="classifier"), _pooler
        ),
        TOKEN: Head(
            "DebertaV2ForTokenClassification",
            classifier_names(out="classifier"),
            lambda config, keys: ClassifierConfig(dropout=config.hidden_dropout_prob),
        ),
        ENCODER: Head("DebertaV2Model"),
    },
    bias_alias="cls.predictions.decoder.bias",
    renamed_tensors=_renamed_tensors,
    defaults=_DEFAULTS,
    fixed=fixed_fields("embedding_size"),
    read=_read,
    resolve=_resolve,
    write=_write,
    scratch_fields=lambda fields: _V3,
    special_tokens=BRACKETS,
    input_names=BERT.input_names,
)
