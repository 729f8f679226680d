"""XLNet."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlx_mlm.models.config import ClassifierConfig, XLNetConfig
from mlx_mlm.pretrained.families.base import (
    ANSWERS,
    ENCODER,
    MASKED_LM,
    SEQUENCE,
    TOKEN,
    BadValue,
    Bare,
    Family,
    Head,
    Keys,
    checked,
    classifier_names,
    layer_names,
    rate,
)
from mlx_mlm.pretrained.families.bert import WITH_TYPES, fixed_fields

if TYPE_CHECKING:
    from mlx_mlm.models.layers import MaskedLM

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
    "max_position_embeddings": 512,
    "pad_token_id": 5,
}
_POOLINGS = {"last": "last", "cls_index": "last", "first": "cls", "mean": "mean"}  # by summary_type
_ATTENTION = "layer.{}.rel_attn"


def _build(config: XLNetConfig) -> "MaskedLM":
    from mlx_mlm.models.xlnet import XLNet

    return XLNet(config)


def _read(source: Keys) -> Keys:
    if source.get("attn_type") not in (None, "bi"):
        raise BadValue("attn_type", source["attn_type"], '"bi", since no other is supported')
    if source.get("bi_data"):
        raise BadValue("bi_data", source["bi_data"], "false, since that option is not supported")
    width, heads = (
        checked(key, source.get(name) or source.get(key) or _DEFAULTS[name], int)
        for name, key in (("hidden_size", "d_model"), ("num_attention_heads", "n_head"))
    )
    if width % 2:
        raise BadValue("d_model", width, "even")
    if source.get("d_head") not in (None, width // heads):
        raise BadValue("d_head", source["d_head"], f"{width // heads}, which is d_model divided by n_head")
    clamp = source.get("clamp_len")
    return {"clamp_len": -1 if clamp in (None, 0, -1) else checked("clamp_len", clamp, int)}


def _write(config: XLNetConfig, keys: dict[str, Any]) -> None:
    keys["d_head"] = config.hidden_size // config.num_attention_heads
    if "n_token" in keys:  # an older name, which transformers would read in place of vocab_size
        keys["n_token"] = config.vocab_size


def _summary(config: XLNetConfig, keys: Keys) -> ClassifierConfig:
    kind, activation = keys.get("summary_type", "last"), keys.get("summary_activation", "tanh")
    if not isinstance(kind, str) or kind not in _POOLINGS:
        raise BadValue("summary_type", kind, f"one of {', '.join(_POOLINGS)}")
    if not keys.get("summary_use_proj", True):
        raise BadValue("summary_use_proj", keys["summary_use_proj"], "true, since nothing else is supported")
    if keys.get("summary_proj_to_labels"):
        raise BadValue("summary_proj_to_labels", keys["summary_proj_to_labels"], "absent, since it is not supported")
    return ClassifierConfig(
        pooling=_POOLINGS[kind],
        input_dropout=rate(keys, "summary_first_dropout", 0.0),
        activation=activation if activation == "tanh" else checked("summary_activation", activation, str),
        dropout=rate(keys, "summary_last_dropout", 0.1),
    )


def _linear(config: XLNetConfig, keys: Keys) -> ClassifierConfig:
    """The encoder ends with dropout, so this layer has none."""
    return ClassifierConfig()


XLNET = Family(
    model=_build,
    config=XLNetConfig,
    prefix="transformer.",
    encoder={
        "embeddings.tokens": "word_embedding",
        "embeddings.query_start": "mask_emb",
        "layers.{}": _ATTENTION,
    }
    | layer_names(
        _ATTENTION,
        query="q",
        key="k",
        value="v",
        attention_out="o",
        distance_key="r",
        segment_keys="seg_embed",
        attention_norm="layer_norm",
    )
    | layer_names("layer.{}.ff", mlp_in="layer_1", mlp_out="layer_2", mlp_norm="layer_norm"),
    bare={
        "mask_emb": Bare(by_head=False),
        **{f"{_ATTENTION}.{name}": Bare(transposed=True) for name in ("q", "k", "v", "r")},
        **{f"{_ATTENTION}.{name}": Bare() for name in ("o", "seg_embed")},
        **{f"{_ATTENTION}.r_{name}_bias": Bare(suffix="") for name in ("w", "r", "s")},
    },
    heads={
        MASKED_LM: Head("XLNetLMHeadModel", {"head.decoder": "lm_loss", "head.bias": "lm_loss.bias"}),
        SEQUENCE: Head(
            "XLNetForSequenceClassification",
            classifier_names(dense="sequence_summary.summary", out="logits_proj"),
            _summary,
        ),
        TOKEN: Head("XLNetForTokenClassification", classifier_names(out="classifier"), _linear),
        ANSWERS: Head("XLNetForQuestionAnsweringSimple", classifier_names(out="qa_outputs"), _linear, outputs=2),
        ENCODER: Head("XLNetModel"),
    },
    defaults=_DEFAULTS,
    keys={
        "hidden_size": "d_model",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "intermediate_size": "d_inner",
        "hidden_act": "ff_activation",
        "hidden_dropout_prob": "dropout",
        "max_position_embeddings": "n_positions",  # T5's key. transformers refuses an XLNet that has the usual one.
    },
    fixed=fixed_fields(type_vocab_size=3, attention_probs_dropout_prob=XLNetConfig.hidden_dropout_prob),
    read=_read,
    resolve=lambda config: replace(config, attention_probs_dropout_prob=config.hidden_dropout_prob),
    write=_write,
    special_tokens={f"{role}_token": f"<{role}>" for role in ("cls", "sep", "pad", "unk", "mask")},
    cls_last=True,
    input_names=WITH_TYPES,
)
