"""How each family of models appears in Hugging Face's files. Every table serves reading and writing alike."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlx_mlm.models.config import BertConfig, EncoderConfig, ModernBertConfig


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str  # the class that transformers builds
    config: type[EncoderConfig]
    prefix: str  # of the encoder's tensors; checkpoints of an encoder alone leave it out
    encoder: Mapping[str, str]  # our module -> theirs, with {} for a layer's number
    head: Mapping[str, str]  # our module or parameter -> theirs
    bias_alias: str | None = None  # a second name for the output bias
    defaults: Mapping[str, Any]  # for fields that config.json leaves out
    keys: Mapping[str, str] = field(default_factory=dict)  # field -> its key in config.json, where they differ
    fixed: Mapping[str, Any] = field(default_factory=dict)  # fields that config.json has no say in
    head_follows_activation: bool = False
    special_tokens: Mapping[str, str]
    input_names: tuple[str, ...] = ("input_ids", "attention_mask")

    def hf_name(self, name: str) -> str:
        """What transformers calls one of our parameters."""
        module, leaf = name.rsplit(".", 1)
        if name.startswith("head."):
            return self.head.get(name) or f"{self.head[module]}.{leaf}"
        theirs = self.encoder[re.sub(r"\d+", "{}", module)].format(*re.findall(r"\d+", module))
        return f"{self.prefix}{theirs}.{leaf}"


_BRACKETS = {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "pad", "unk", "mask")}
_ANGLES = {f"{role}_token": f"<{role}>" for role in ("pad", "unk", "mask")}
_ANGLES |= {"bos_token": "<s>", "cls_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"}
_BASE = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "max_position_embeddings": 512,
}
_EMBEDDINGS = {
    "embeddings.tokens": "embeddings.word_embeddings",
    "embeddings.positions": "embeddings.position_embeddings",
    "embeddings.types": "embeddings.token_type_embeddings",
    "embeddings.norm": "embeddings.LayerNorm",
}


def _layers(place: str, **modules: str) -> dict[str, str]:
    return {f"layers.{{}}.{ours}": f"{place}.{{}}.{theirs}" for ours, theirs in modules.items()}


_BERT = Family(
    architecture="BertForMaskedLM",
    config=BertConfig,
    prefix="bert.",
    encoder=_EMBEDDINGS
    | _layers(
        "encoder.layer",
        query="attention.self.query",
        key="attention.self.key",
        value="attention.self.value",
        attention_out="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        mlp_in="intermediate.dense",
        mlp_out="output.dense",
        mlp_norm="output.LayerNorm",
    ),
    head={
        "head.dense": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
        "head.decoder": "cls.predictions.decoder",
        "head.bias": "cls.predictions.bias",
    },
    bias_alias="cls.predictions.decoder.bias",
    defaults=_BASE,
    fixed={"head_act": "gelu", "positions_follow_padding": False, "drop_attention_output": True},
    head_follows_activation=True,
    special_tokens=_BRACKETS,
    input_names=("input_ids", "token_type_ids", "attention_mask"),
)
_ROBERTA = Family(
    architecture="RobertaForMaskedLM",
    config=BertConfig,
    prefix="roberta.",
    encoder=_BERT.encoder,
    head={
        "head.dense": "lm_head.dense",
        "head.norm": "lm_head.layer_norm",
        "head.decoder": "lm_head.decoder",
        "head.bias": "lm_head.bias",
    },
    bias_alias="lm_head.decoder.bias",
    defaults=_BASE | {"vocab_size": 50265, "pad_token_id": 1},
    fixed={**_BERT.fixed, "positions_follow_padding": True},
    special_tokens=_ANGLES,
)
_DISTILBERT = Family(
    architecture="DistilBertForMaskedLM",
    config=BertConfig,
    prefix="distilbert.",
    encoder=_EMBEDDINGS
    | _layers(
        "transformer.layer",
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        mlp_in="ffn.lin1",
        mlp_out="ffn.lin2",
        mlp_norm="output_layer_norm",
    ),
    head={
        "head.dense": "vocab_transform",
        "head.norm": "vocab_layer_norm",
        "head.decoder": "vocab_projector",
        "head.bias": "vocab_projector.bias",
    },
    defaults=_BASE | {"num_hidden_layers": 6},
    keys={
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    },
    fixed={**_BERT.fixed, "drop_attention_output": False, "type_vocab_size": 0, "layer_norm_eps": 1e-12},
    head_follows_activation=True,
    special_tokens=_BRACKETS,
)
_MODERNBERT = Family(
    architecture="ModernBertForMaskedLM",
    config=ModernBertConfig,
    prefix="model.",
    encoder={
        "embeddings.tokens": "embeddings.tok_embeddings",
        "embeddings.norm": "embeddings.norm",
        "final_norm": "final_norm",
    }
    | _layers(
        "layers",
        attention_norm="attn_norm",
        qkv="attn.Wqkv",
        attention_out="attn.Wo",
        mlp_norm="mlp_norm",
        mlp_in="mlp.Wi",
        mlp_out="mlp.Wo",
    ),
    head={"head.dense": "head.dense", "head.norm": "head.norm", "head.decoder": "decoder", "head.bias": "decoder.bias"},
    defaults=_BASE
    | {
        "vocab_size": 50368,
        "num_hidden_layers": 22,
        "intermediate_size": 1152,
        "max_position_embeddings": 8192,
        "pad_token_id": 50283,
    },
    special_tokens=_BRACKETS,
)

# By the ``model_type`` of config.json.
FAMILIES = {
    "modernbert": _MODERNBERT,
    "bert": _BERT,
    "distilbert": _DISTILBERT,
    "roberta": _ROBERTA,
    "xlm-roberta": replace(_ROBERTA, architecture="XLMRobertaForMaskedLM", defaults=_BASE | {"pad_token_id": 1}),
    "camembert": replace(_ROBERTA, architecture="CamembertForMaskedLM", defaults=_BASE | {"pad_token_id": 1}),
}
