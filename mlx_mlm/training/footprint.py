"""How much memory a training step takes, worked out from the model's sizes."""

import math
from dataclasses import dataclass, field

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_mlm.data.rows import RowSource
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Draw, Objective, Pass
from mlx_mlm.ops import device
from mlx_mlm.ops.layout import BLOCK
from mlx_mlm.ops.masked_loss import logit_bytes

SAMPLE = 4  # rows that are made into a batch, to see what the objective does with them
PROGRAM = 250 * 2**20  # Python, the libraries and the tokenizer, where the process cannot be measured
GRAPHS = 20 * 2**20  # compiled graphs, threads and their scratch
# On a GPU, MLX runs up to eleven command buffers ahead, and each keeps its kernels' inputs until it has finished. A
# buffer ends after so many kernels or so many elements, so what they hold grows with a layer's arrays up to a cap.
# Both numbers are fitted to a model of Metal's scheduler, given what the other parts of the plan allow.
QUEUED_LAYERS = 8
MOST_QUEUED = 450 * 2**20


def _bytes(tree: dict) -> int:
    return sum(array.nbytes for array in dict(tree_flatten(tree)).values())


def _trained(module: nn.Module) -> int:
    return _bytes(module.trainable_parameters())


@dataclass(frozen=True)
class Footprint:
    """Sizes in bytes. ``passes`` are those of a batch of ``sampled`` tokens; any other is taken to be in proportion."""

    passes: tuple[Pass, ...]
    sampled: int
    length: int
    program: int
    weights: int
    trained: int
    trained_vocabulary: int
    dtype: mx.Dtype
    native: bool
    machines: int
    usual: float = 1.0  # see RowSource
    held: dict[str, int] = field(default_factory=dict)
    on_gpu: bool = False

    @classmethod
    def of(cls, objective: Objective, rows: RowSource, machines: int) -> "Footprint":
        native = device.is_native()
        batch = objective.batch(rows.take(rows.heaviest(SAMPLE)), Draw(0, np.zeros((SAMPLE, 1), int)))
        weights, present = _bytes(objective.model.parameters()), device.present_memory()
        decoders = [part.decoder for part in objective.model.modules() if isinstance(part, MaskedLM) and "head" in part]
        return cls(
            passes=tuple(objective.passes(batch.arrays)),
            sampled=SAMPLE * rows.length,
            length=rows.length,
            usual=rows.usual,
            program=GRAPHS + (PROGRAM if present is None else max(0, present - weights - sum(objective.held.values()))),
            # The loss needs a quantised output matrix in floats.
            weights=weights + sum(4 * math.prod(decoder.matrix.shape) for decoder in decoders if decoder.bits),
            trained=_trained(objective.model),
            trained_vocabulary=sum(map(_trained, decoders)),
            dtype=objective.encoder.dtype,
            native=native,
            machines=machines,
            held=objective.held,
            on_gpu=device.on_gpu(),
        )

    @property
    def copies(self) -> float:
        """How many tokens the longest pass makes of one."""
        return max(each.tokens for each in self.passes) / self.sampled

    def _activations(self, each: Pass, scale: float, checkpointing: bool) -> tuple[float, float, float]:
        """What a pass holds when the loss is reached; what passes then; and what one layer's backward pass holds."""
        config, tokens = each.config, scale * each.tokens
        width, inner = config.hidden_size, config.intermediate_size
        residual, narrow, wide = each.kept
        size = 4 if self.native else self.dtype.size
        kept = 4 * residual * width + size * (narrow * width + wide * inner)
        passing = size * (3 * width + 2 * wide * inner)  # what one layer's backward pass adds for a moment
        if not self.native:  # Turned and narrowed copies are kept too, and a block of attention's scores passes.
            kept += size * 3 * width
            passing += 4 * (4 * wide * inner + 6 * config.num_attention_heads * min(BLOCK, self.length))
        # The last layer keeps its input, keys and values for every token, and the rest only for those selected.
        last = 12 * width + each.selected / each.tokens * (kept + 16 * width)
        if checkpointing:
            held = tokens * (4 * width * (each.layers + 1) + kept + passing)
        else:
            held = tokens * (max(0, each.layers - 1) * kept + last + 4 * width)
        predicted = round(scale * each.predicted)
        logits = predicted and logit_bytes(predicted, config.vocab_size, config.embedding_width, self.dtype)
        return (
            held + scale * each.extra,
            max(logits, 0 if checkpointing else tokens * passing),
            tokens * (kept + passing),
        )

    def parts(self, rows: int, *, checkpointing: bool, accumulating: bool) -> dict[str, int]:
        """Bytes by purpose at the moment of the peak, when ``rows`` are computed at once."""
        scale = rows * self.length / self.sampled
        held, passing, one_layer = zip(
            *(self._activations(each, scale, checkpointing) for each in self.passes), strict=True
        )
        cast = 0 if self.native or self.dtype.size == 4 else self.weights * self.dtype.size // 4
        # Activations go as gradients come, so the peak is at one end of the backward pass or the other.
        table = self.trained_vocabulary
        at_loss = (table * max(each.tables for each in self.passes), round(sum(held) + max(passing)))
        at_end = (self.trained * min(2, self.machines) + table, round(max(one_layer)))
        gradients, activations = max(at_loss, at_end, key=sum)
        parts = {
            "program": self.program,
            "weights": self.weights + cast,
            **self.held,
            "optimizer": 2 * self.trained,
            "gradients": gradients + accumulating * self.trained,
            "activations": activations,
        }
        if self.on_gpu:
            parts["queued"] = min(MOST_QUEUED, round(QUEUED_LAYERS * max(one_layer)))
        return parts
