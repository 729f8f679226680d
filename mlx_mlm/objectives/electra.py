"""Replaced-token detection: a generator fills the masks, and the encoder tells which tokens are not the original."""

from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.data.rows import PADDING, Rows
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Batch, Draw, Pass
from mlx_mlm.objectives.mlm import EVALUATION_SEED, MaskedLanguageModelling
from mlx_mlm.objectives.sharing import Pairing
from mlx_mlm.ops.masked_loss import LossSums, Targets, sampled_loss
from mlx_mlm.pretrained.tokenizer import Tokenizer

DISCRIMINATOR_WEIGHT = 50.0
# Streams of noise, beyond those of the generator's dropout.
_DISCRIMINATOR, _SAMPLING = 1 << 16, 2 << 16


class Arrays(NamedTuple):
    masked: Inputs  # for the generator
    targets: Targets
    seeds: mx.array  # of each slot's sample
    original: Inputs  # for the discriminator, once the samples are in
    slots: mx.array  # each token's, or -1 if it is not a target
    real: mx.array  # 1 for each token, and 0 for padding


class ReplacedTokenDetection(MaskedLanguageModelling):
    """``discriminator`` has a classifier of one output. The options in ``masking`` are for the ``generator``."""

    def __init__(
        self,
        discriminator: MaskedLM,
        generator: MaskedLM,
        tokenizer: Tokenizer,
        *,
        sharing: str,
        weight: float = DISCRIMINATOR_WEIGHT,
        **masking: Any,
    ) -> None:
        self.generator, self.pairing = generator, Pairing(discriminator, generator, sharing)
        super().__init__(discriminator, tokenizer, extras=self.pairing, **masking)
        self.weights = {"generator": 1.0, "discriminator": weight}

    def batch(self, rows: Rows, draw: Draw | None) -> Batch:
        masked = self.mask(rows, draw)
        inputs, targets = self.in_slots(rows, masked, draw)
        copies = len(masked.ids) // len(rows)
        streams, chosen = np.arange(copies).reshape(-1, 1, 1), masked.targets.reshape(-1)
        noise = (draw or Draw(EVALUATION_SEED, np.zeros((len(rows), 1), int))).noise
        seeds = noise(rows.keys, _SAMPLING + streams).reshape(-1)[chosen]
        real = np.tile(rows.documents.reshape(-1) != PADDING, copies)
        original = Inputs(
            mx.array(np.tile(rows.ids.reshape(-1), copies).astype(np.int32)),
            inputs.layout,
            noise=None if draw is None else mx.array(noise(rows.keys, _DISCRIMINATOR + streams).reshape(-1)),
        )
        arrays = Arrays(
            masked=inputs,
            targets=targets,
            seeds=mx.array(np.pad(seeds, (0, targets.ids.size - len(seeds)))),
            original=original,
            slots=mx.array(np.where(chosen, np.cumsum(chosen) - 1, -1).astype(np.int32)),
            real=mx.array(real.astype(np.float32)),
        )
        tokens = int(real.sum())
        return Batch(arrays, {"generator": len(seeds), "discriminator": tokens}, tokens // copies)

    def generate(self, arrays: Arrays, *, training: bool) -> tuple[LossSums, mx.array]:
        """The generator's loss, and the ids that the discriminator reads."""
        sums, samples = sampled_loss(
            self.generator.features(arrays.masked),
            *self.generator.vocabulary(),
            arrays.targets,
            arrays.seeds,
            smoothing=self.label_smoothing if training else 0.0,
            gradients="all" if training else "none",
        )
        drawn = samples[mx.maximum(arrays.slots, 0)]
        # The generator's table may be padded further than the discriminator's.
        usable = (arrays.slots >= 0) & (drawn < self.encoder.config.vocab_size)
        return sums, mx.where(usable, drawn, arrays.original.ids)

    def discriminate(self, inputs: Inputs) -> mx.array:
        """For each token, the log-odds that it was replaced."""
        with self.pairing.lending(self.encoder):
            return self.encoder.classifier(self.encoder(inputs), inputs.noise).reshape(-1)

    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        generated, ids = self.generate(arrays, training=training)
        logits = self.discriminate(arrays.original._replace(ids=ids))
        replaced, flagged = ids != arrays.original.ids, (logits > 0) * arrays.real
        return {
            "generator": generated.loss,
            "discriminator": (mx.logaddexp(mx.where(replaced, -logits, logits), 0) * arrays.real).sum(),
            "correct": generated.correct,
            "replaced": replaced.astype(mx.float32).sum(),
            "flagged": flagged.sum(),
            "caught": (flagged * replaced).sum(),
        }

    def metrics(self, sums: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        targets, tokens = (max(1, counts.get(name, 0)) for name in ("generator", "discriminator"))
        generator, discriminator = sums["generator"] / targets, sums["discriminator"] / tokens
        return {
            "loss": generator + self.weights["discriminator"] * discriminator,
            "discriminator_loss": discriminator,
            "precision": sums["caught"] / max(1, sums["flagged"]),
            "recall": sums["caught"] / max(1, sums["replaced"]),
            "replaced": sums["replaced"] / tokens,
            "generator_loss": generator,
            "generator_accuracy": sums["correct"] / targets,
        }

    def passes(self, arrays: Any) -> list[Pass]:
        return [Pass.of(self.encoder, arrays.original), Pass.of(self.generator, arrays.masked)]

    def settle(self) -> None:
        self.pairing.write_back(self.encoder)
