"""The config of each architecture, with Hugging Face's field names. It imports no MLX."""

import enum
from dataclasses import dataclass, replace
from typing import Any, ClassVar


class Ability(enum.Enum):
    """What an architecture can do. Code asks for an ability, never for a model type. The values go in messages."""

    SCORES_MASKS = "score a masked token"
    FILLS_SPANS = "generate the text of masked spans"  # Each span is marked by a sentinel token.
    RESTORES_TEXT = "write out the whole of a corrupted text"  # with a decoder; one mask token marks every gap
    DECODES = "write text with a decoder"  # It is an EncoderDecoder.
    HAS_QUERY_STREAM = "predict tokens with a query stream of its own"
    TAKES_HEADS = "be used as an encoder for another task"  # alone, or under a classifier
    PLAIN_SCORES = "give attention scores that are only products of queries and keys"  # with no term for positions
    FITS_FLOAT16 = "compute in float16"  # Its published models keep their activations below 65,504.


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """The fields that all architectures share."""

    abilities: ClassVar[frozenset[Ability]] = frozenset(
        {Ability.SCORES_MASKS, Ability.TAKES_HEADS, Ability.FITS_FLOAT16}
    )

    model_type: str
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int
    pad_token_id: int = 0
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True

    @property
    def embedding_width(self) -> int:
        return self.hidden_size

    @property
    def output_width(self) -> int:
        """Of the output matrix."""
        return self.embedding_width

    @property
    def attention_width(self) -> int:
        """Of the queries of all heads together."""
        return self.hidden_size

    @property
    def max_length(self) -> int:
        """The longest document, special tokens included."""
        return self.max_position_embeddings

    def with_vocabulary(self, size: int, pad_token_id: int) -> "EncoderConfig":
        """The config for another tokenizer."""
        return replace(self, vocab_size=size, pad_token_id=pad_token_id)

    def with_end_token(self, token: int) -> "EncoderConfig":
        """The config for a tokenizer that ends each text with ``token``."""
        return self

    def with_sizes(self, **sizes: Any) -> "EncoderConfig":
        """The config with these fields replaced, and any sizes that must follow them."""
        return replace(self, **sizes)


@dataclass(frozen=True, kw_only=True)
class BertConfig(EncoderConfig):
    """The post-norm encoder: BERT, DistilBERT, RoBERTa, XLM-R, CamemBERT, ALBERT and ELECTRA."""

    abilities = EncoderConfig.abilities | {Ability.PLAIN_SCORES}

    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    type_vocab_size: int = 2  # 0: no table of token types
    embedding_size: int = 0  # 0: hidden_size
    num_hidden_groups: int = 0  # distinct layers, each applied several times in succession; 0: no sharing
    # Differences between families that config.json does not record.
    head_act: str = "gelu"
    positions_follow_padding: bool = False  # the first position is pad_token_id + 1
    drop_attention_output: bool = True
    drop_mlp_output: bool = True
    always_project: bool = False  # project the embeddings even if they are as wide as the layers

    @property
    def embedding_width(self) -> int:
        return self.embedding_size or self.hidden_size

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1 if self.positions_follow_padding else 0

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - self.first_position


@dataclass(frozen=True, kw_only=True)
class MPNetConfig(BertConfig):
    abilities = BertConfig.abilities - {Ability.PLAIN_SCORES}

    # transformers uses these whatever the config says.
    buckets: ClassVar[int] = 32
    max_distance: ClassVar[int] = 128

    relative_attention_num_buckets: int = 32  # rows of the table


@dataclass(frozen=True, kw_only=True)
class RotaryBertConfig(BertConfig):
    """Nomic BERT and GTE."""

    abilities = BertConfig.abilities - {Ability.PLAIN_SCORES}

    rope_theta: float
    rope_factor: float = 1.0  # Every angle is divided by it.
    layer_bias: bool  # attention's projections and the MLP's output have biases
    drop_gate: bool  # dropout after the MLP's gate


@dataclass(frozen=True, kw_only=True)
class DebertaConfig(BertConfig):
    """DeBERTa-v2 and v3."""

    abilities = BertConfig.abilities - {Ability.PLAIN_SCORES}

    layer_norm_eps: float = 1e-7
    type_vocab_size: int = 0
    position_biased_input: bool = True  # absolute positions are added to the embeddings
    relative_attention: bool = False
    pos_att_type: tuple[str, ...] = ()  # "c2p": distances have keys; "p2c": they have queries
    share_att_key: bool = False  # distances use the same key and query layers as tokens
    max_relative_positions: int = -1  # -1: max_position_embeddings
    position_buckets: int = -1  # -1: a row for each distance
    norm_rel_ebd: str = "none"  # or "layer_norm"
    conv_kernel_size: int = 0  # 0: no convolution
    conv_act: str = "tanh"

    @property
    def max_distance(self) -> int:
        """The model treats all longer distances as equal to this one."""
        return self.max_relative_positions if self.max_relative_positions > 0 else self.max_position_embeddings

    @property
    def distance_span(self) -> int:
        """Rows of the table of distances, for each direction."""
        return self.position_buckets if self.position_buckets > 0 else self.max_distance


@dataclass(frozen=True, kw_only=True)
class MobileBertConfig(EncoderConfig):
    """``hidden_size`` is the width between layers. Within a layer it is ``intra_bottleneck_size``."""

    # Not FITS_FLOAT16: its layers do not normalise, and the published model's states reach millions.
    abilities = frozenset({Ability.SCORES_MASKS, Ability.TAKES_HEADS, Ability.PLAIN_SCORES})

    embedding_size: int = 128
    intra_bottleneck_size: int = 128
    num_feedforward_networks: int = 4  # MLPs in a layer
    trigram_input: bool = True  # A token's embedding also reads the two tokens next to it.
    normalization_type: str = "no_norm"  # or "layer_norm"
    classifier_activation: bool = True  # The pooler has a dense layer and tanh.
    hidden_act: str = "relu"
    layer_norm_eps: float = 1e-12
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.1
    type_vocab_size: int = 2

    @property
    def embedding_width(self) -> int:
        return self.embedding_size

    @property
    def output_width(self) -> int:
        return self.hidden_size

    @property
    def attention_width(self) -> int:
        return self.intra_bottleneck_size

    def with_sizes(self, **sizes: Any) -> "MobileBertConfig":
        """Heads keep their size. The table of tokens keeps its width, unless the model is no longer wider."""
        config = replace(self, **sizes)
        bottleneck = self.intra_bottleneck_size // self.num_attention_heads * config.num_attention_heads
        table = self.embedding_size if self.embedding_size < config.hidden_size else config.hidden_size // 2
        return replace(config, intra_bottleneck_size=bottleneck, embedding_size=table)


@dataclass(frozen=True, kw_only=True)
class XLNetConfig(BertConfig):
    # Not FITS_FLOAT16, since that was not measured on its published models.
    abilities = frozenset({Ability.HAS_QUERY_STREAM, Ability.TAKES_HEADS})

    clamp_len: int = -1  # Longer distances count as this one. -1: none does.


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig(EncoderConfig):
    """The pre-norm encoder with rotary positions and sliding windows."""

    layer_types: tuple[str, ...]  # "full_attention" or "sliding_attention", one for each layer
    local_attention: int = 128  # the window's full width
    global_rope_theta: float = 160_000.0
    local_rope_theta: float = 10_000.0
    hidden_activation: str = "gelu"
    classifier_activation: str = "gelu"
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    classifier_bias: bool = False
    decoder_bias: bool = True
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    mlp_dropout: float = 0.0
    initializer_cutoff_factor: float = 2.0


@dataclass(frozen=True, kw_only=True)
class ClassifierConfig:
    """Dropout, a dense layer with an activation, a norm, dropout, and the scores. All but the last are optional."""

    # A text's vector is its first token's state, its "last" token's, the "mean" of all, or BART's "decoder"'s last.
    pooling: str = "cls"
    input_dropout: float = 0.0
    activation: str | None = None  # None: no dense layer
    dense_bias: bool = True
    norm_eps: float | None = None  # None: no norm
    norm_bias: bool = True
    dropout: float = 0.0


@dataclass(frozen=True, kw_only=True)
class DenseConfig:
    """A Dense module of sentence-transformers: a linear layer, an activation, and perhaps the input added."""

    in_features: int
    out_features: int
    bias: bool = True
    activation: str = "tanh"  # or identity, sigmoid, relu, gelu or silu
    use_residual: bool = False


# The values that an activation's name may take.
ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "relu", "silu", "swish")


@dataclass(frozen=True, kw_only=True)
class T5Config(EncoderConfig):
    """``num_hidden_layers`` are the encoder's. The defaults are those of version 1.0."""

    # Not FITS_FLOAT16: T5 was trained in bfloat16, and the outputs of its MLPs are known to overflow float16.
    abilities = frozenset({Ability.FILLS_SPANS, Ability.DECODES})

    num_decoder_layers: int
    d_kv: int = 64  # the width of a head
    dense_act_fn: str = "relu"
    is_gated_act: bool = False
    scale_decoder_outputs: bool = True  # by 1 / sqrt(width), before the output matrix
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    layer_norm_epsilon: float = 1e-6
    dropout_rate: float = 0.1
    initializer_factor: float = 1.0
    decoder_start_token_id: int | None = None  # None: the padding token

    def with_vocabulary(self, size: int, pad_token_id: int) -> "T5Config":
        return replace(self, vocab_size=size, pad_token_id=pad_token_id, decoder_start_token_id=None)

    @property
    def start_id(self) -> int:
        """What the decoder reads first."""
        return self.pad_token_id if self.decoder_start_token_id is None else self.decoder_start_token_id

    @property
    def attention_width(self) -> int:
        return self.num_attention_heads * self.d_kv


@dataclass(frozen=True, kw_only=True)
class BartConfig(EncoderConfig):
    """``num_hidden_layers`` are the encoder's. The decoder has the same widths."""

    # Not FITS_FLOAT16: transformers has to clamp the states of its encoder in float16.
    abilities = frozenset({Ability.RESTORES_TEXT, Ability.DECODES})

    num_decoder_layers: int
    activation_function: str = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    scale_embedding: bool = False  # by sqrt(width), before positions are added
    decoder_start_token_id: int = 2

    def with_end_token(self, token: int) -> "BartConfig":
        return replace(self, decoder_start_token_id=token)

    @property
    def start_id(self) -> int:
        """What the decoder reads first."""
        return self.decoder_start_token_id

    @property
    def attention_width(self) -> int:
        return self.hidden_size
