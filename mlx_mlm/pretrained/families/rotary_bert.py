"""Nomic BERT and GTE. Their checkpoints were published with code of their own, which has other keys and names.

Both spellings are read. What is written is what transformers writes: its own config, and the published tensor names.
"""

import json
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlx_mlm.models.config import RotaryBertConfig
from mlx_mlm.pretrained.families.base import (
    BASE_SIZES,
    BRACKETS,
    BadValue,
    Family,
    Head,
    Keys,
    check_even_heads,
    checked,
    classifier_names,
    layer_names,
)
from mlx_mlm.pretrained.families.bert import (
    EMBEDDINGS,
    ROBERTA_TOKENS,
    WITH_TYPES,
    fixed_fields,
    heads_named,
    pooled_classifier,
)

if TYPE_CHECKING:
    from mlx_mlm.models.layers import MaskedLM

_LAYER = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention_out": "self_attn.o_proj",
    "attention_norm": "post_attention_layernorm",
    "mlp_gate": "mlp.gate_proj",
    "mlp_up": "mlp.up_proj",
    "mlp_out": "mlp.down_proj",
    "mlp_norm": "post_mlp_layernorm",
}
_ENCODER = EMBEDDINGS | layer_names("layers.{}", **_LAYER)

# Options of the published code, each with the values that are implemented. A key may also be absent or null.
_NOMIC_OPTIONS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        ("moe_every_n_layers", "prenorm", "causal", "parallel_block", "use_rms_norm", "norm_mlp"), (False,)
    ),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved"), (False,)),
    "rotary_emb_scale_base": (None,),
    "rotary_emb_fraction": (1.0,),
    "activation_function": ("swiglu", "geglu"),
}
_GTE_OPTIONS: dict[str, tuple[Any, ...]] = {
    "position_embedding_type": ("rope",),
    "layer_norm_type": ("layer_norm",),
    "pack_qkv": (True,),
    "logn_attention_scale": (False,),
}
_NOMIC_KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "intermediate_size": "n_inner",
    "layer_norm_eps": "layer_norm_epsilon",
    "hidden_dropout_prob": "resid_pdrop",
    "attention_probs_dropout_prob": "attn_pdrop",
}
_NOMIC_THETA, _GTE_THETA = 1000.0, 160_000.0
_TRAINED_POSITIONS = 2048  # Nomic's default for max_trained_positions
# The defaults of GTE's published code, where they are not those of transformers.
_NEW_DEFAULTS = {"vocab_size": 30528, "max_position_embeddings": 2048, "pad_token_id": 0, "rope_theta": 10_000.0}


def _build(config: RotaryBertConfig) -> "MaskedLM":
    from mlx_mlm.models.rotary_bert import RotaryBert

    return RotaryBert(config)


def _in_files(layer: str, modules: dict[str, str]) -> dict[str, tuple[str, ...]]:
    """``modules`` maps a published name to our names for its parts, in the order of its rows."""
    return {
        f"{layer}.{name}": tuple(f"layers.{{}}.{_LAYER[part]}" for part in parts.split())
        for name, parts in modules.items()
    }


def _size(keys: Keys, key: str, default: int) -> int:
    return default if keys.get(key) is None else checked(key, keys[key], int)


def _class_name(published: str) -> str:
    name = re.sub(r"^New(?=Model$|For[A-Z])", "Gte", published)
    return "NomicBertForMaskedLM" if name == "NomicBertForPreTraining" else name


def _common_keys(source: Keys, options: dict[str, tuple[Any, ...]], theta: float) -> dict[str, Any]:
    """``source`` without the published code's ``auto_map``, and with every rotary setting in ``rope_parameters``."""
    for key, allowed in options.items():
        if source.get(key) is not None and source[key] not in allowed:
            raise BadValue(key, source[key], f"{' or '.join(map(json.dumps, allowed))}, since no other is supported")
    keys = {key: value for key, value in source.items() if key not in ("auto_map", "rope_scaling", "rope_theta")}
    if isinstance(named := keys.get("architectures"), list):
        keys["architectures"] = [_class_name(str(name)) for name in named]
    key = "rope_scaling" if source.get("rope_scaling") else "rope_parameters"  # as in transformers
    given = source.get(key) or {}
    if not isinstance(given, dict):
        raise BadValue(key, given, "an object")
    rotary = {"rope_type": given.get("type", "default"), "rope_theta": source.get("rope_theta") or theta} | given
    rotary.pop("type", None)
    return keys | {"rope_parameters": rotary}


def _nomic_keys(source: Keys) -> dict[str, Any]:
    theta = source.get("rotary_emb_base") or _NOMIC_THETA
    keys = _common_keys(source, _NOMIC_OPTIONS, theta)
    size, multiple = _size(source, "vocab_size", 30528), _size(source, "pad_vocab_size_multiple", 1)
    if "n_embd" not in source:
        return keys
    for key, published in _NOMIC_KEYS.items():
        keys.setdefault(key, source.get(published))
    keys.setdefault("hidden_act", "gelu" if source.get("activation_function") == "geglu" else "silu")
    if "hidden_size" not in source:  # The published code pads the vocabulary, and transformers does not.
        keys["vocab_size"] = size + -size % multiple
    rotary, length = keys["rope_parameters"], _size(source, "max_position_embeddings", 1)
    if source.get("rotary_scaling_factor") and rotary["rope_type"] == "default":
        rotary |= {"rope_type": "dynamic", "factor": source["rotary_scaling_factor"]}
        keys["max_position_embeddings"] = _size(source, "max_trained_positions", _TRAINED_POSITIONS)
    elif rotary["rope_type"] == "default":  # Texts of up to n_positions are read with no scaling.
        keys["max_position_embeddings"] = max(length, _size(source, "n_positions", _TRAINED_POSITIONS))
    return keys


def _gte_keys(source: Keys) -> dict[str, Any]:
    if source.get("model_type") == "new":
        source = {**_NEW_DEFAULTS, **source, "model_type": "gte"}
    keys = _common_keys(source, _GTE_OPTIONS, _GTE_THETA)
    rotary = keys["rope_parameters"]
    if rotary["rope_type"] == "ntk":
        # This scaling holds at every length. It multiplies the base, and slows all rotations a little more.
        if rotary.get("mixed_b") is not None:
            raise BadValue("rope_scaling.mixed_b", rotary["mixed_b"], "null, since no other is supported")
        factor = max(1.0, checked("rope_scaling.factor", rotary.get("factor"), float))
        head_size = _size(keys, "hidden_size", 768) / _size(keys, "num_attention_heads", 12)
        theta = checked("rope_theta", rotary["rope_theta"], float) * factor
        keys["rope_parameters"] = {
            "rope_type": "linear",
            "rope_theta": theta,
            "factor": factor ** (2 / max(2, head_size)),
        }
    return keys


def _read(keys: Keys) -> Keys:
    """Dynamic scaling changes nothing up to ``max_position_embeddings``, and no longer text is read."""
    rotary = keys["rope_parameters"]
    if rotary["rope_type"] not in ("default", "linear", "dynamic"):
        raise BadValue("rope_parameters.rope_type", rotary["rope_type"], '"default", "linear" or "dynamic"')
    share = rotary.get("partial_rotary_factor", keys.get("partial_rotary_factor"))
    if share not in (None, 1):
        raise BadValue("partial_rotary_factor", share, "1")
    head_size = _size(keys, "hidden_size", 768) / _size(keys, "num_attention_heads", 12)
    if keys.get("head_dim") not in (None, head_size):
        raise BadValue("head_dim", keys["head_dim"], "hidden_size divided by num_attention_heads")
    factor = rotary.get("factor") if rotary["rope_type"] == "linear" else 1.0
    return {
        "rope_theta": checked("rope_theta", rotary["rope_theta"], float),
        "rope_factor": checked("rope_parameters.factor", factor, float),
    }


def _resolve_nomic(config: RotaryBertConfig) -> RotaryBertConfig:
    if not config.type_vocab_size:
        raise BadValue("type_vocab_size", 0, "at least 1")
    return replace(check_even_heads(config), head_act=config.hidden_act)


def _write(config: RotaryBertConfig, keys: dict[str, Any]) -> None:
    del keys["rope_theta"], keys["rope_factor"]
    if "head_dim" in keys:
        keys["head_dim"] = config.hidden_size // config.num_attention_heads
    rotary = keys.get("rope_parameters") or {"rope_type": "default"}
    scaling = {} if config.rope_factor == 1 else {"rope_type": "linear", "factor": config.rope_factor}
    keys["rope_parameters"] = rotary | {"rope_theta": config.rope_theta} | scaling


def _write_nomic(config: RotaryBertConfig, keys: dict[str, Any]) -> None:
    """If the source had the published keys, they stay true. Other programs read only those."""
    _write(config, keys)
    if "n_embd" in keys:
        keys |= {published: keys[key] for key, published in _NOMIC_KEYS.items()}
        keys["rotary_emb_base"] = config.rope_theta
    if config.vocab_size % _size(keys, "pad_vocab_size_multiple", 1):
        del keys["pad_vocab_size_multiple"]


def _sequence(prefix: str) -> Head:
    return Head("", classifier_names(dense=f"{prefix}pooler.dense", out="classifier"), pooled_classifier)


NOMIC_BERT = Family(
    model=_build,
    config=RotaryBertConfig,
    prefix="nomic_bert.",
    encoder=_ENCODER,
    heads=heads_named(
        "NomicBert",
        {
            "dense": "cls.predictions.transform.dense",
            "norm": "cls.predictions.transform.layer_norm",
            "decoder": "cls.predictions.decoder",
            "bias": "cls.predictions.bias",
        },
        _sequence("nomic_bert."),
    ),
    bias_alias="cls.predictions.decoder.bias",
    has_pooler=True,
    published_prefix="bert.",
    in_files={"emb_ln": ("embeddings.LayerNorm",)}
    | _in_files(
        "encoder.layers.{}",
        {
            "attn.Wqkv": "query key value",
            "attn.out_proj": "attention_out",
            "norm1": "attention_norm",
            "mlp.fc11": "mlp_up",
            "mlp.fc12": "mlp_gate",
            "mlp.fc2": "mlp_out",
            "norm2": "mlp_norm",
        },
    ),
    zeros_if_absent=("head.dense.bias", "head.bias"),  # The published head has neither.
    defaults=BASE_SIZES
    | {"vocab_size": 30528, "max_position_embeddings": _TRAINED_POSITIONS, "hidden_act": "silu"}
    | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    fixed=fixed_fields(layer_bias=False, drop_gate=False),
    respell=_nomic_keys,
    read=_read,
    resolve=_resolve_nomic,
    write=_write_nomic,
    scratch_fields=lambda fields: {"rope_theta": _NOMIC_THETA, "hidden_act": "silu", "head_act": "silu"},
    special_tokens=BRACKETS,
    input_names=WITH_TYPES,
)
GTE = Family(
    model=_build,
    config=RotaryBertConfig,
    prefix="gte.",
    encoder=_ENCODER,
    heads=heads_named(
        "Gte",
        {
            "dense": "lm_head.dense",
            "norm": "lm_head.layer_norm",
            "decoder": "lm_head.decoder",
            "bias": "lm_head.decoder.bias",
        },
        _sequence("gte."),
    ),
    has_pooler=True,
    published_prefix="new.",
    published_type="new",
    in_files={"lm_head.norm": ("lm_head.layer_norm",)}
    | _in_files(
        "encoder.layer.{}",
        {
            "attention.qkv_proj": "query key value",
            "attention.o_proj": "attention_out",
            "attn_ln": "attention_norm",
            "mlp.up_gate_proj": "mlp_up mlp_gate",
            "mlp.down_proj": "mlp_out",
            "mlp_ln": "mlp_norm",
        },
    ),
    defaults=BASE_SIZES
    | {"vocab_size": 250048, "max_position_embeddings": 8192, "type_vocab_size": 1, "pad_token_id": 1}
    | {"attention_probs_dropout_prob": 0.0},
    fixed=fixed_fields(layer_bias=True, drop_gate=True),
    respell=_gte_keys,
    read=_read,
    resolve=check_even_heads,
    write=_write,
    scratch_fields=lambda fields: {"rope_theta": _GTE_THETA, "type_vocab_size": 1},
    special_tokens=ROBERTA_TOKENS,
)
