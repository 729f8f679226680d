"""T5: version 1.0, and version 1.1 with a gated MLP, which Flan-T5 uses."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.config import ACTIVATIONS, T5Config
from mlx_mlm.pretrained.families.base import MASKED_LM, BadValue, Family, Head, Keys, checked, layer_names

if TYPE_CHECKING:
    from mlx_mlm.models.layers import MaskedLM

log = logging.getLogger(__name__)

# T5 has no mask token, so its first sentinel takes that role.
ROLES = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "mask_token": "<extra_id_0>"}
_MAX_SENTINELS = 10_000
_DEFAULTS = {
    "vocab_size": 32128,
    "hidden_size": 512,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "intermediate_size": 2048,
    "max_position_embeddings": 512,
}


def _build(config: T5Config) -> "MaskedLM":
    from mlx_mlm.models.t5 import T5

    return T5(config)


def _read(source: Keys) -> Keys:
    given = {key: value for key, value in source.items() if value is not None}
    kind = given.get("feed_forward_proj", "relu")
    if not isinstance(kind, str) or (activation := kind.removeprefix("gated-")) not in ACTIVATIONS:
        raise BadValue("feed_forward_proj", kind, f'one of {", ".join(ACTIVATIONS)}, with or without "gated-" first')
    implied = {
        "dense_act_fn": "gelu_new" if kind == "gated-gelu" else activation,
        "is_gated_act": kind != activation,
        # transformers 4 scales the output if the embeddings are tied. 5 saves every model as tied, and adds this key.
        "scale_decoder_outputs": given.get("tie_word_embeddings") is not False,
    }
    fields = {key: checked(key, given.get(key, value), type(value)) for key, value in implied.items()}
    layers = checked("num_layers", given.get("num_layers", _DEFAULTS["num_hidden_layers"]), int)
    start = given.get("decoder_start_token_id")
    if start is not None and (type(start) is not int or start < 0):
        raise BadValue("decoder_start_token_id", start, "a token's id")
    return fields | {
        "num_decoder_layers": checked("num_decoder_layers", given.get("num_decoder_layers", layers), int),
        "decoder_start_token_id": start,
    }


def _resolve(config: T5Config) -> T5Config:
    count, max_distance = config.relative_attention_num_buckets, config.relative_attention_max_distance
    if count < 4:
        raise BadValue("relative_attention_num_buckets", count, "at least 4")
    if max_distance <= count // 2:
        raise BadValue("relative_attention_max_distance", max_distance, f"more than half of the {count} buckets")
    if (config.decoder_start_token_id or 0) >= config.vocab_size:
        raise BadValue("decoder_start_token_id", config.start_id, f"below vocab_size, {config.vocab_size}")
    return config


def _write(config: T5Config, keys: dict[str, Any]) -> None:
    gated, activation = config.is_gated_act, config.dense_act_fn
    keys["feed_forward_proj"] = f"gated-{'gelu' if activation == 'gelu_new' else activation}" if gated else activation
    keys |= {"decoder_start_token_id": config.start_id, "is_encoder_decoder": True}
    if config.scale_decoder_outputs != config.tie_word_embeddings:
        log.warning(
            "transformers 4 scales a T5's output exactly when its embeddings are tied, and so would compute another "
            "model than this. Load it with transformers 5."
        )


def _scratch_fields(fields: Keys) -> Keys:
    """Version 1.1, which was pre-trained without dropout."""
    version = {"dense_act_fn": "gelu_new", "is_gated_act": True, "dropout_rate": 0.0}
    output = {"tie_word_embeddings": False, "scale_decoder_outputs": False}
    return {"num_decoder_layers": fields["num_hidden_layers"], **version, **output}


def _sentinels(options: Keys, folder: Path) -> list[str]:
    from mlx_mlm.pretrained.tokenizer import SENTINELS, sentinel  # --help must not import tokenizers.

    count = options.get("extra_ids", SENTINELS)
    if type(count) is not int or not 0 <= count <= _MAX_SENTINELS:
        raise MlxMlmError(f"The tokenizer in {folder} has extra_ids {count!r}. Make it a number, such as 100.")
    return [sentinel(number) for number in reversed(range(count))]


def _attention(prefix: str, norm: str, query: str, key: str, value: str, out: str) -> dict[str, str]:
    number = prefix.partition(".")[0]
    return {norm: f"{number}.layer_norm"} | {
        ours: f"{prefix}.{theirs}" for ours, theirs in zip((query, key, value, out), "qkvo", strict=True)
    }


def _mlp(number: int) -> dict[str, str]:
    layers = {"mlp_in": "wi", "mlp_gate": "wi_0", "mlp_up": "wi_1", "mlp_out": "wo"}
    return {"mlp_norm": f"{number}.layer_norm"} | {ours: f"{number}.DenseReluDense.{w}" for ours, w in layers.items()}


_SELF = _attention("0.SelfAttention", "attention_norm", "query", "key", "value", "attention_out")
_CROSS = _attention("1.EncDecAttention", "cross_norm", "cross_query", "cross_key", "cross_value", "cross_out")
_DECODER = layer_names("decoder.block.{}.layer", **_SELF, **_CROSS, **_mlp(2))
_DISTANCES = "block.0.layer.0.SelfAttention.relative_attention_bias"
_HEAD = {"head.norm": "decoder.final_layer_norm", "head.decoder": "lm_head", "head.bias": "lm_head.bias"}

T5 = Family(
    model=_build,
    config=T5Config,
    prefix="",
    encoder={
        "embeddings.tokens": "shared",
        "embeddings.distances": f"encoder.{_DISTANCES}",
        "embeddings.decoder_distances": f"decoder.{_DISTANCES}",
        "final_norm": "encoder.final_layer_norm",
    }
    | layer_names("encoder.block.{}.layer", **_SELF, **_mlp(1))
    | {f"decoder_{ours}": theirs for ours, theirs in _DECODER.items()},
    heads={MASKED_LM: Head("T5ForConditionalGeneration", _HEAD)},
    # Two aliases of the shared table, and a bias that the first checkpoints hold and never apply.
    unused=(
        "encoder.embed_tokens.",
        "decoder.embed_tokens.",
        "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.",
    ),
    defaults=_DEFAULTS,
    keys={
        "hidden_size": "d_model",
        "num_hidden_layers": "num_layers",
        "num_attention_heads": "num_heads",
        "intermediate_size": "d_ff",
        "max_position_embeddings": "n_positions",
    },
    fixed={"initializer_range": T5Config.initializer_range},
    read=_read,
    resolve=_resolve,
    write=_write,
    scratch_fields=_scratch_fields,
    splits_width=False,
    special_tokens=ROLES,
    extra_pieces=_sentinels,
)
