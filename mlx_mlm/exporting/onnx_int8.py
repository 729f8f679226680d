"""The builder of an ONNX graph whose matrices are stored in 8 bits, with a scale for each block of a row.

The graph says only that: each matrix is dequantised, then multiplied. A recent ONNX Runtime fuses the two into an
integer product, and rounds its inputs in the same blocks. Its ``quantize_dynamic`` has one scale for a whole batch's
inputs, which a few large activations ruin.
"""

import numpy as np

from mlx_mlm.exporting.onnx_graph import OnnxBuilder
from mlx_mlm.exporting.source import Weights

BLOCK = 32
# Other layers and tables are small, so 8 bits would add error and save little.
QUANTIZED = ("layers.", "embeddings.tokens", "head.decoder", "head.rest")


class Int8Builder(OnnxBuilder):
    opset, ir_version = 21, 10  # the first with blocks

    def _quantized(self, layer: Weights, *, transposed: bool) -> tuple[str, str]:
        """The integers, and the blocks' scales."""
        width = layer.weight.shape[1]
        largest = np.maximum.reduceat(np.abs(layer.weight), np.arange(0, width, BLOCK), axis=1)
        scales = np.maximum(largest, 1e-30) / np.float32(127)
        integers = np.rint(layer.weight / scales.repeat(BLOCK, axis=1)[:, :width]).astype(np.int8)
        return (
            self.stored_matrix(layer.name, integers, transposed=transposed),
            self.stored_matrix(f"{layer.name}.scales", scales, transposed=transposed),
        )

    def matrix(self, layer: Weights, *, transposed: bool = False) -> str:
        if not layer.name.startswith(QUANTIZED):
            return super().matrix(layer, transposed=transposed)
        integers, scales = self._quantized(layer, transposed=transposed)
        return self.op("DequantizeLinear", integers, scales, axis=0 if transposed else 1, block_size=BLOCK)

    def rows(self, table: Weights, index: str) -> str:
        """Only the rows that are looked up are dequantised."""
        if not table.name.startswith(QUANTIZED):
            return super().rows(table, index)
        integers, scales = (self.op("Gather", each, index) for each in self._quantized(table, transposed=False))
        return self.op("DequantizeLinear", integers, scales, axis=2, block_size=BLOCK)
