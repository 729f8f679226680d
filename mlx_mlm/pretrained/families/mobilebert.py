"""The family of MobileBERT."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlx_mlm.models.config import ClassifierConfig, MobileBertConfig
from mlx_mlm.pretrained.families.base import (
    BASE_SIZES,
    BRACKETS,
    MASKED_LM,
    SENTENCES,
    BadValue,
    Family,
    Head,
    Keys,
    classifier_names,
    layer_names,
    rate,
)
from mlx_mlm.pretrained.families.bert import BERT, WITH_TYPES, heads_named

if TYPE_CHECKING:
    from mlx_mlm.models.layers import MaskedLM

_NORMS = ("no_norm", "layer_norm")
# Every published MobileBERT has these values.
_ONLY = {"use_bottleneck": True, "use_bottleneck_attention": False, "key_query_shared_bottleneck": True}
_MAX_MLPS = 64
_POOLER = "mobilebert.pooler.dense"


def _build(config: MobileBertConfig) -> "MaskedLM":
    from mlx_mlm.models.mobilebert import MobileBert

    return MobileBert(config)


def _read(source: Keys) -> Keys:
    for key, only in _ONLY.items():
        if source.get(key, only) != only:
            raise BadValue(key, source[key], f"{str(only).lower()}, since the other kind of layer is not supported")
    norm = source.get("normalization_type", MobileBertConfig.normalization_type)
    if norm not in _NORMS:
        raise BadValue("normalization_type", norm, " or ".join(_NORMS))
    return {"normalization_type": norm}


def _check_sizes(config: MobileBertConfig) -> MobileBertConfig:
    if not config.type_vocab_size:
        raise BadValue("type_vocab_size", 0, "at least 1")
    if config.embedding_size >= config.hidden_size:
        raise BadValue("embedding_size", config.embedding_size, f"less than hidden_size, {config.hidden_size}")
    if config.num_feedforward_networks > _MAX_MLPS:
        raise BadValue("num_feedforward_networks", config.num_feedforward_networks, f"at most {_MAX_MLPS}")
    if config.attention_width % config.num_attention_heads:
        wanted = f"a number that splits intra_bottleneck_size, {config.attention_width}, into equal heads"
        raise BadValue("num_attention_heads", config.num_attention_heads, wanted)
    return config


def _write(config: MobileBertConfig, keys: dict[str, Any]) -> None:
    keys["true_hidden_size"] = config.intra_bottleneck_size  # transformers derives it, but then prefers the file's.


def _pooled(config: MobileBertConfig, _keys: Keys) -> ClassifierConfig:
    """Without ``classifier_activation``, the pooler has no layer."""
    return ClassifierConfig(activation="tanh" if config.classifier_activation else None)


def _pooled_with_dropout(config: MobileBertConfig, keys: Keys) -> ClassifierConfig:
    return replace(_pooled(config, keys), dropout=rate(keys, "classifier_dropout", config.hidden_dropout_prob))


def _published_proportions(fields: Keys) -> Keys:
    narrow = fields["hidden_size"] // 4
    return {"embedding_size": narrow, "intra_bottleneck_size": narrow, "num_attention_heads": narrow // 32}


_HEADS = heads_named(
    "MobileBert",
    {name.removeprefix("head."): theirs for name, theirs in BERT.heads[MASKED_LM].names.items()}
    | {"rest": "cls.predictions.dense"},
    Head("", classifier_names(dense=_POOLER, out="classifier"), _pooled_with_dropout),
)
_SENTENCES = Head(
    "MobileBertForPreTraining",
    {**_HEADS[MASKED_LM].names, **classifier_names(dense=_POOLER, out="cls.seq_relationship")},
    _pooled,
    outputs=2,
)
MOBILEBERT = Family(
    model=_build,
    config=MobileBertConfig,
    prefix="mobilebert.",
    encoder={**BERT.encoder, "embeddings.projection": "embeddings.embedding_transformation"}
    | layer_names(
        "encoder.layer.{}",
        bottleneck_in="bottleneck.input.dense",
        bottleneck_in_norm="bottleneck.input.LayerNorm",
        query_key_in="bottleneck.attention.dense",
        query_key_norm="bottleneck.attention.LayerNorm",
        bottleneck_out="output.bottleneck.dense",
        bottleneck_out_norm="output.bottleneck.LayerNorm",
    )
    | {
        "layers.{}.mlps.{}.mlp_in": "encoder.layer.{}.ffn.{}.intermediate.dense",
        "layers.{}.mlps.{}.mlp_out": "encoder.layer.{}.ffn.{}.output.dense",
        "layers.{}.mlps.{}.mlp_norm": "encoder.layer.{}.ffn.{}.output.LayerNorm",
    },
    heads=_HEADS | {SENTENCES: _SENTENCES},
    bias_alias=BERT.bias_alias,
    has_pooler=True,
    defaults=BASE_SIZES
    | {"hidden_size": 512, "num_hidden_layers": 24, "num_attention_heads": 4, "intermediate_size": 512},
    read=_read,
    resolve=_check_sizes,
    write=_write,
    scratch_fields=_published_proportions,
    splits_width=False,
    special_tokens=BRACKETS,
    input_names=WITH_TYPES,
)
