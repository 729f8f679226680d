"""What a T5 is built from. No MLX, so that configs can be read early."""

from dataclasses import dataclass, replace

from mlx_mlm.models.config import Ability, EncoderConfig


@dataclass(frozen=True, kw_only=True)
class T5Config(EncoderConfig):
    """``num_hidden_layers`` are the encoder's. The defaults are those of version 1.0."""

    # Not FITS_FLOAT16: T5 was trained in bfloat16, and the outputs of its MLPs are known to overflow float16.
    abilities = frozenset({Ability.FILLS_SPANS})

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
