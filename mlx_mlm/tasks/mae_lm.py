"""MAE-LM (Meng et al. 2023): the encoder reads only unmasked tokens, and a small decoder predicts the masked ones."""

import dataclasses
import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_mlm.data.corpus import Corpus
from mlx_mlm.data.masking import TokenMasker
from mlx_mlm.data.packing import PADDING, Rows
from mlx_mlm.models.config import ModernBertConfig
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import Embedding, LayerNorm, Linear, MaskedLM, MatrixModule
from mlx_mlm.models.modernbert import ModernBert
from mlx_mlm.objectives.base import Batch, Draw, Pass
from mlx_mlm.objectives.mlm import EVALUATION_RATE, MaskedLanguageModelling, coarse, repeat_tokens
from mlx_mlm.ops.gather import gather
from mlx_mlm.pretrained.families.base import ENCODER, MASKED_LM
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.tasks import build
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.tasks.base import encoder_wording
from mlx_mlm.tasks.mlm import MaskedLMTask
from mlx_mlm.tasks.train_settings import TrainSettings


class Gaps(nn.Module):
    """Puts the encoder's states back in their places, with one learned vector in every gap."""

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        self.gap = Embedding(1, config.hidden_size, std=config.initializer_range)
        self.positions = Embedding(config.max_position_embeddings, config.hidden_size, std=config.initializer_range)
        self.norm = LayerNorm(config.hidden_size, eps=config.norm_eps, bias=False)

    def __call__(self, states: mx.array, inputs: Inputs) -> mx.array:
        """``inputs.ids`` are indices into ``states``. The index ``len(states)`` means a gap."""
        x = gather(mx.concatenate([states, self.gap.weight]), inputs.ids)
        return self.norm(x + self.positions(inputs.layout.positions(0)))


class Decoder(ModernBert):
    """Pre-norm layers of the encoder's width, and the encoder's ``head``. Pre-norm suits any learning rate."""

    def __init__(self, encoder: MaskedLM, head: nn.Module, *, layers: int, length: int, seed: int) -> None:
        given, width = encoder.config, encoder.config.hidden_size
        # Rotary embeddings need an even head size.
        heads = max(count for count in range(1, given.num_attention_heads + 1) if width % (2 * count) == 0)
        config = ModernBertConfig(
            model_type="modernbert",
            vocab_size=given.vocab_size,
            hidden_size=width,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            intermediate_size=3 * width // 2,
            max_position_embeddings=length,
            initializer_range=given.initializer_range,
            layer_types=("full_attention",) * layers,
            global_rope_theta=10_000.0,
        )
        super().__init__(config)
        self.embeddings = Gaps(config)
        self.initialize(seed)
        self.head = head
        # Store a function: storing the module would make it a parameter of both the encoder and the decoder.
        self._output = lambda: encoder.embeddings.tokens if given.tie_word_embeddings else self.head.decoder

    @property
    def decoder(self) -> Embedding:
        return self._output()

    def restored(self, states: mx.array, inputs: Inputs) -> mx.array:
        """The features for the output matrix, at the gaps that ``inputs`` select."""
        x = self.embeddings(states, inputs)
        for layer in self.layers:
            x = self.apply_layer(layer, x, inputs if layer is self.layers[-1] else inputs.whole())
        return self.head(self.finish(x)).astype(self.dtype)


def shorter_length(needed: int, length: int, rate: float | tuple[float, float]) -> int:
    """One of at most four lengths. A little less than ``rate`` of a row is deleted, since its special tokens stay."""
    low, high = sorted(rate) if isinstance(rate, tuple) else (rate, rate)
    lengths = (min(length, 4 * math.ceil(length * (1 - share) / 4)) for share in (0.9 * high, 0.9 * low, low / 2, 0))
    return next(each for each in lengths if each >= needed)


class MaeLM(MaskedLanguageModelling):
    """``model`` has no head. Evaluation always deletes 15% of the tokens."""

    extras: Decoder

    def __init__(self, model: MaskedLM, tokenizer: Tokenizer, decoder: Decoder, **masking: Any) -> None:
        super().__init__(model, tokenizer, extras=decoder, **masking)
        self.evaluation_masker = TokenMasker(tokenizer, rate=EVALUATION_RATE, mask_share=1, random_share=0)

    def batch(self, rows: Rows, draw: Draw | None) -> Batch:
        masked = self.mask(rows, draw)
        full, targets = self.in_slots(rows, masked, draw)
        real = rows.documents != PADDING
        # A user's own masker may hide tokens that it does not predict.
        visible = np.resize(real, masked.ids.shape) & ~masked.targets & (masked.ids != self.tokenizer.mask_id)
        rate = EVALUATION_RATE if draw is None else self.rate
        length = shorter_length(visible.sum(axis=1).max(), visible.shape[1], rate)
        inputs, sources = repeat_tokens(rows, masked, visible, length, draw)
        if np.ptp(rate):
            encoder_layout, decoder_layout = coarse(inputs.layout, full.layout._replace(whole=False))
            inputs = inputs._replace(layout=encoder_layout)
            full = full._replace(layout=decoder_layout)
        sources_back = np.full(visible.size, sources.size, np.int32)
        sources_back[visible.ravel()] = np.flatnonzero(sources != PADDING)
        arrays = inputs, full._replace(ids=mx.array(sources_back), noise=None), targets
        return Batch(arrays, {"mlm": int(masked.targets.sum())}, int(real.sum()))

    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        inputs, full, targets = arrays
        features = self.extras.restored(self.encoder(inputs), full)
        sums = self.token_loss(self.extras, features, targets, training=training)
        return {"mlm": sums.loss, "correct": sums.correct}

    def passes(self, arrays: Any) -> list[Pass]:
        return [Pass.of(self.encoder, arrays[0]), Pass.of(self.extras, arrays[1])]


MAX_DEFAULT_DECODER_LAYERS = 4


class MaeLMTask(MaskedLMTask):
    fills_masks = False
    wording = encoder_wording(
        name="masked autoencoding (MAE-LM)",
        held_out=", with the same 15% deleted. A decoder restored them, and is not part of this model",
    )
    head: nn.Module | None = None  # the starting model's, for the decoder

    def starting_model(self) -> Pretrained:
        pretrained = super().starting_model()
        self.head = _in_floats(pretrained.model.pop("head"))
        pretrained.task, pretrained.new_head = ENCODER, False
        return pretrained

    def resolved(self, pretrained: Pretrained) -> TrainSettings:
        default = min(MAX_DEFAULT_DECODER_LAYERS, max(1, pretrained.config.num_hidden_layers // 3))
        return dataclasses.replace(super().resolved(pretrained), decoder_layers=self.settings.decoder_layers or default)

    def objective(self, pretrained: Pretrained, data: Corpus) -> MaeLM:
        settings, model = self.settings, pretrained.model
        assert settings.decoder_layers and settings.max_seq_length
        head = self.head or build(pretrained.config, MASKED_LM, {}).head
        shape = {"layers": settings.decoder_layers, "length": settings.max_seq_length}
        decoder = Decoder(model, head, seed=settings.seed + 2, **shape)
        if settings.lora_rank:
            for part in decoder.output_parts:
                part.freeze()
        # The loss computes the gradients of the output matrix and its bias together. Freeze both to save that work.
        if not any(part.trainable_parameters() for part in decoder.output_parts):
            head.freeze(keys="bias", recurse=False)
        return MaeLM(model, pretrained.tokenizer, decoder, **self.masking(pretrained.tokenizer, data))

    def describe(self) -> str:
        return f"{super().describe()} by deletion, for a {self.settings.decoder_layers}-layer decoder to restore"


def _in_floats(head: nn.Module) -> nn.Module:
    """Convert ``head`` to float32, with any adapters merged in and any quantisation removed."""
    for module in head.modules():
        if isinstance(module, MatrixModule):
            module.set_matrix(module.merged().astype(mx.float32))
        if isinstance(module, Linear):
            module.set_adapter(None)
    return head
