"""How much memory a training step takes, worked out from the model's sizes."""

import math
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_mlm.data.packing import PackedRows
from mlx_mlm.models.config import BertConfig, EncoderConfig, ModernBertConfig
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Draw, Objective
from mlx_mlm.ops import device
from mlx_mlm.ops.layout import BLOCK
from mlx_mlm.ops.masked_loss import logit_bytes

# What a layer keeps for its backward pass, for each token: vectors of the residual stream, which is float32; other
# vectors of that width; and vectors of the MLP's width.
KEPT: dict[type[EncoderConfig], tuple[int, int, int]] = {BertConfig: (4, 4, 1), ModernBertConfig: (2, 4, 2)}
PROGRAM = 250 * 2**20  # Python, the libraries and the tokenizer, where the process cannot be measured
GRAPHS = 20 * 2**20  # compiled graphs, threads and their scratch


def _bytes(tree: dict) -> int:
    return sum(array.nbytes for array in dict(tree_flatten(tree)).values())


def _trained(module: nn.Module) -> int:
    return _bytes(module.trainable_parameters())


@dataclass(frozen=True)
class Footprint:
    """Sizes in bytes. ``copies`` is how many rows the objective makes of one, and ``target_share`` is of tokens."""

    config: EncoderConfig
    length: int
    copies: int
    target_share: float
    program: int
    weights: int
    trained: int
    trained_vocabulary: int
    layers_with_gradients: int
    dtype: mx.Dtype
    native: bool
    machines: int

    @classmethod
    def of(cls, objective: Objective, rows: PackedRows, machines: int) -> "Footprint":
        model = objective.model
        assert isinstance(model, MaskedLM)
        native = device.is_native()
        inputs, _ = objective.batch(rows.take(np.zeros(4, int)), Draw(0, np.zeros((4, 1), int))).arrays
        weights, present = _bytes(model.parameters()), device.present_memory()
        trained = [bool(_trained(module)) for module in (model.embeddings, *model.layers, model)]
        return cls(
            config=model.config,
            length=rows.length,
            copies=inputs.ids.size // (4 * rows.length),
            target_share=inputs.selection.index.size / inputs.ids.size,
            program=GRAPHS + (PROGRAM if present is None else max(0, present - weights)),
            # The loss needs a quantised output matrix in floats.
            weights=weights + (4 * math.prod(model.decoder.matrix.shape) if model.decoder.bits else 0),
            trained=_trained(model),
            trained_vocabulary=_trained(model.decoder),
            layers_with_gradients=len(model.layers) - max(0, trained.index(True) - 1),
            dtype=model.dtype,
            native=native,
            machines=machines,
        )

    def parts(self, rows: int, *, checkpointing: bool, accumulating: bool) -> dict[str, int]:
        """Bytes by purpose at the moment of the peak, when ``rows`` are computed at once."""
        config, tokens = self.config, rows * self.copies * self.length
        width, inner = config.hidden_size, config.intermediate_size
        residual, narrow, wide = KEPT[type(config)]
        size = 4 if self.native else self.dtype.size
        kept = 4 * residual * width + size * (narrow * width + wide * inner)
        passing = size * (3 * width + 2 * wide * inner)  # what one layer's backward pass adds for a moment
        cast = 0
        if not self.native:  # Turned and narrowed copies are kept too, and a block of attention's scores passes.
            kept += size * 3 * width
            passing += 4 * (4 * wide * inner + 6 * config.num_attention_heads * min(BLOCK, self.length))
            cast = self.weights * size // 4 if size < 4 else 0
        # The last layer keeps its input, keys and values for every token, and the rest only for the targets.
        layers = self.layers_with_gradients
        last = 12 * width + round(self.target_share * (kept + 16 * width))
        if checkpointing:
            activations = tokens * (4 * width * (layers + 1) + kept + passing)
        else:
            activations = tokens * (max(0, layers - 1) * kept + last + 4 * width)
        logits = logit_bytes(round(tokens * self.target_share), config.vocab_size, width, self.dtype)

        # Activations go as gradients come, so the peak is at one end of the backward pass or the other.
        table = self.trained_vocabulary
        at_loss = (table, activations + max(logits, 0 if checkpointing else tokens * passing))
        at_end = (self.trained * min(2, self.machines) + table, tokens * (kept + passing))
        gradients, activations = max(at_loss, at_end, key=sum)
        return {
            "program": self.program,
            "weights": self.weights + cast,
            "optimizer": 2 * self.trained,
            "gradients": gradients + accumulating * self.trained,
            "activations": activations,
        }
