"""The families of the post-norm encoder."""

from dataclasses import replace
from typing import TYPE_CHECKING

from mlx_mlm.models.config import BertConfig, ClassifierConfig, MPNetConfig
from mlx_mlm.pretrained.families.base import (
    BASE_SIZES,
    BRACKETS,
    DISCRIMINATOR,
    ENCODER,
    MASKED_LM,
    SENTENCES,
    SEQUENCE,
    TOKEN,
    BadValue,
    Family,
    Head,
    Keys,
    classifier_names,
    layer_names,
    rate,
)

if TYPE_CHECKING:
    from mlx_mlm.models.layers import MaskedLM

ROBERTA_TOKENS = {f"{role}_token": f"<{role}>" for role in ("pad", "unk", "mask")}
ROBERTA_TOKENS |= {"bos_token": "<s>", "cls_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"}
WITH_TYPES = ("input_ids", "token_type_ids", "attention_mask")
EMBEDDINGS = {
    "embeddings.tokens": "embeddings.word_embeddings",
    "embeddings.positions": "embeddings.position_embeddings",
    "embeddings.types": "embeddings.token_type_embeddings",
    "embeddings.norm": "embeddings.LayerNorm",
}
_ENCODER = EMBEDDINGS | layer_names(
    "encoder.layer.{}",
    query="attention.self.query",
    key="attention.self.key",
    value="attention.self.value",
    attention_out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    mlp_in="intermediate.dense",
    mlp_out="output.dense",
    mlp_norm="output.LayerNorm",
)
_LINEAR = classifier_names(out="classifier")
_TWO_LAYERS = classifier_names(dense="classifier.dense", out="classifier.out_proj")


def _build(config: BertConfig) -> "MaskedLM":
    from mlx_mlm.models.bert import Bert

    return Bert(config)


def _build_mpnet(config: MPNetConfig) -> "MaskedLM":
    from mlx_mlm.models.mpnet import MPNet

    return MPNet(config)


def fixed_fields(*free: str, **changes: object) -> Keys:
    """Values for the fields of BertConfig that a family's config.json lacks. It does have the ``free`` ones."""
    names = ("head_act", "positions_follow_padding", "drop_attention_output", "drop_mlp_output", "always_project")
    names += ("embedding_size", "num_hidden_groups")  # type: ignore[assignment]
    return {name: getattr(BertConfig, name) for name in names if name not in free} | changes


def _read(source: Keys) -> Keys:
    for key, only in (("position_embedding_type", "absolute"), ("inner_group_num", 1)):
        if source.get(key) not in (None, only):
            raise BadValue(key, source[key], f'"{only}"' if isinstance(only, str) else str(only))
    return {}


def _check_sizes(config: BertConfig) -> BertConfig:
    if not config.type_vocab_size:
        raise BadValue("type_vocab_size", 0, "at least 1")
    if config.num_hidden_groups > config.num_hidden_layers:
        raise BadValue("num_hidden_groups", config.num_hidden_groups, "at most num_hidden_layers")
    return config


def _check_buckets(config: MPNetConfig) -> MPNetConfig:
    if config.relative_attention_num_buckets < config.buckets:
        raise BadValue("relative_attention_num_buckets", config.relative_attention_num_buckets, "at least 32")
    return config


def _same_activation(config: BertConfig) -> BertConfig:
    return replace(config, head_act=config.hidden_act)


def _linear_classifier(config: BertConfig, keys: Keys) -> ClassifierConfig:
    key = "classifier_dropout_prob" if config.model_type == "albert" else "classifier_dropout"
    default = 0.1 if config.model_type == "albert" and key not in keys else config.hidden_dropout_prob
    return ClassifierConfig(dropout=rate(keys, key, default))


def pooled_classifier(config: BertConfig, keys: Keys) -> ClassifierConfig:
    return replace(_linear_classifier(config, keys), activation="tanh")


def _two_layers(activation: str) -> Head:
    def classifier(config: BertConfig, keys: Keys) -> ClassifierConfig:
        dropout = _linear_classifier(config, keys).dropout
        return ClassifierConfig(activation=activation, input_dropout=dropout, dropout=dropout)

    return Head("", _TWO_LAYERS, classifier)


def heads_named(stem: str, masked_lm: dict[str, str], sequence: Head) -> dict[str, Head]:
    return {
        MASKED_LM: Head(f"{stem}ForMaskedLM", {f"head.{ours}": theirs for ours, theirs in masked_lm.items()}),
        SEQUENCE: replace(sequence, architecture=f"{stem}ForSequenceClassification"),
        TOKEN: Head(f"{stem}ForTokenClassification", _LINEAR, _linear_classifier),
        ENCODER: Head(f"{stem}Model"),
    }


def _with_sentences(heads: dict[str, Head], sentences: Head) -> dict[str, Head]:
    return heads | {SENTENCES: replace(sentences, names={**heads[MASKED_LM].names, **sentences.names}, outputs=2)}


BERT = Family(
    model=_build,
    config=BertConfig,
    prefix="bert.",
    encoder=_ENCODER,
    heads=_with_sentences(
        heads_named(
            "Bert",
            {
                "dense": "cls.predictions.transform.dense",
                "norm": "cls.predictions.transform.LayerNorm",
                "decoder": "cls.predictions.decoder",
                "bias": "cls.predictions.bias",
            },
            Head("", classifier_names(dense="bert.pooler.dense", out="classifier"), pooled_classifier),
        ),
        Head(
            "BertForPreTraining",
            classifier_names(dense="bert.pooler.dense", out="cls.seq_relationship"),
            lambda config, keys: ClassifierConfig(activation="tanh"),
        ),
    ),
    bias_alias="cls.predictions.decoder.bias",
    has_pooler=True,
    defaults=BASE_SIZES,
    fixed=fixed_fields(),
    read=_read,
    resolve=lambda config: _same_activation(_check_sizes(config)),
    special_tokens=BRACKETS,
    input_names=WITH_TYPES,
)


def _roberta(stem: str, **defaults: int) -> Family:
    names = {"dense": "dense", "norm": "layer_norm", "decoder": "decoder", "bias": "bias"}
    return Family(
        model=_build,
        config=BertConfig,
        prefix="roberta.",
        encoder=_ENCODER,
        heads=heads_named(stem, {ours: f"lm_head.{theirs}" for ours, theirs in names.items()}, _two_layers("tanh")),
        bias_alias="lm_head.decoder.bias",
        has_pooler=True,
        defaults=BASE_SIZES | {"pad_token_id": 1} | defaults,
        fixed=fixed_fields(positions_follow_padding=True),
        read=_read,
        resolve=_check_sizes,
        special_tokens=ROBERTA_TOKENS,
    )


DISTILBERT = Family(
    model=_build,
    config=BertConfig,
    prefix="distilbert.",
    encoder=EMBEDDINGS
    | layer_names(
        "transformer.layer.{}",
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        mlp_in="ffn.lin1",
        mlp_out="ffn.lin2",
        mlp_norm="output_layer_norm",
    ),
    heads=heads_named(
        "DistilBert",
        {
            "dense": "vocab_transform",
            "norm": "vocab_layer_norm",
            "decoder": "vocab_projector",
            "bias": "vocab_projector.bias",
        },
        Head(
            "",
            classifier_names(dense="pre_classifier", out="classifier"),
            lambda config, keys: ClassifierConfig(activation="relu", dropout=rate(keys, "seq_classif_dropout", 0.2)),
        ),
    ),
    defaults=BASE_SIZES | {"num_hidden_layers": 6},
    keys={
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    },
    fixed=fixed_fields(drop_attention_output=False, type_vocab_size=0, layer_norm_eps=1e-12),
    read=_read,
    resolve=_same_activation,
    special_tokens=BRACKETS,
)
ALBERT = Family(
    model=_build,
    config=BertConfig,
    prefix="albert.",
    encoder=EMBEDDINGS
    | {"embeddings.projection": "encoder.embedding_hidden_mapping_in"}
    | layer_names(
        "encoder.albert_layer_groups.{}.albert_layers.0",
        query="attention.query",
        key="attention.key",
        value="attention.value",
        attention_out="attention.dense",
        attention_norm="attention.LayerNorm",
        mlp_in="ffn",
        mlp_out="ffn_output",
        mlp_norm="full_layer_layer_norm",
    ),
    heads=_with_sentences(
        heads_named(
            "Albert",
            {
                "dense": "predictions.dense",
                "norm": "predictions.LayerNorm",
                "decoder": "predictions.decoder",
                "bias": "predictions.bias",
            },
            Head("", classifier_names(dense="albert.pooler", out="classifier"), pooled_classifier),
        ),
        Head(
            "AlbertForPreTraining",
            classifier_names(dense="albert.pooler", out="sop_classifier.classifier"),
            pooled_classifier,
        ),
    ),
    bias_alias="predictions.decoder.bias",
    has_pooler=True,
    defaults=BASE_SIZES
    | {"vocab_size": 30000, "hidden_size": 4096, "num_attention_heads": 64, "intermediate_size": 16384}
    | {"embedding_size": 128, "num_hidden_groups": 1, "hidden_act": "gelu_new"}
    | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    fixed=fixed_fields("embedding_size", "num_hidden_groups", drop_mlp_output=False, always_project=True),
    read=_read,
    resolve=lambda config: _same_activation(_check_sizes(config)),
    scratch_fields=lambda fields: {"embedding_size": min(128, fields["hidden_size"]), "num_hidden_groups": 1},
    special_tokens=BRACKETS | {"pad_token": "<pad>", "unk_token": "<unk>"},
    input_names=WITH_TYPES,
)
ELECTRA = Family(
    model=_build,
    config=BertConfig,
    prefix="electra.",
    encoder=_ENCODER | {"embeddings.projection": "embeddings_project"},
    heads=heads_named(
        "Electra",
        {
            "dense": "generator_predictions.dense",
            "norm": "generator_predictions.LayerNorm",
            "decoder": "generator_lm_head",
            "bias": "generator_lm_head.bias",
        },
        _two_layers("gelu"),
    )
    | {
        DISCRIMINATOR: Head(
            "ElectraForPreTraining",
            classifier_names(dense="discriminator_predictions.dense", out="discriminator_predictions.dense_prediction"),
            lambda config, keys: ClassifierConfig(activation=config.hidden_act),
            outputs=1,
        )
    },
    defaults=BASE_SIZES
    | {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024, "embedding_size": 128},
    fixed=fixed_fields("embedding_size"),
    read=_read,
    resolve=_check_sizes,
    scratch_fields=lambda fields: {"embedding_size": 128 if fields["hidden_size"] < 768 else fields["hidden_size"]},
    special_tokens=BRACKETS,
    input_names=WITH_TYPES,
)

ROBERTA = _roberta("Roberta", vocab_size=50265)
XLM_ROBERTA = _roberta("XLMRoberta")
CAMEMBERT = _roberta("Camembert")
MPNET = replace(
    _roberta("MPNet", vocab_size=30527),
    model=_build_mpnet,
    config=MPNetConfig,
    prefix="mpnet.",
    encoder=_ENCODER
    | {"embeddings.distances": "encoder.relative_attention_bias"}
    | layer_names(
        "encoder.layer.{}.attention",
        query="attn.q",
        key="attn.k",
        value="attn.v",
        attention_out="attn.o",
        attention_norm="LayerNorm",
    ),
    # transformers takes the id 1 for padding whatever the config says.
    fixed=fixed_fields(positions_follow_padding=True, type_vocab_size=0, pad_token_id=1),
    read=lambda source: {},
    resolve=_check_buckets,
    special_tokens=ROBERTA_TOKENS | {"unk_token": "[UNK]"},
)
