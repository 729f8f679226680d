"""The builder of an ONNX graph whose matrices are stored in 8 bits, with a scale for each row.

The graph says only that: each matrix is dequantised, then multiplied. Any runtime can do so. A recent ONNX Runtime
fuses the two into an integer product, with a scale for each 32 inputs. Its older ``quantize_dynamic`` has one scale
for a whole batch's inputs, which a few large activations ruin.
"""

import numpy as np

from mlx_mlm.exporting.onnx_graph import OnnxBuilder
from mlx_mlm.exporting.source import Weights

# Other layers and tables are small, so 8 bits would add error and save little.
QUANTIZED = ("layers.", "embeddings.tokens", "head.decoder")


class Int8Builder(OnnxBuilder):
    def _quantized(self, matrix: Weights, *, transposed: bool) -> tuple[str, str]:
        """The integers, and each row's scale."""
        scales = np.maximum(np.abs(matrix.weight).max(axis=1), 1e-30) / np.float32(127)
        integers = np.rint(matrix.weight / scales[:, None]).astype(np.int8)
        # ONNX Runtime fuses a product only if nothing else reads its scales, so a tied table has them twice.
        name = f"{matrix.name}.{'column' if transposed else 'row'}_scales"
        return self.stored_matrix(matrix.name, integers, transposed=transposed), self.stored(name, scales)

    def matrix(self, layer: Weights, *, transposed: bool = False) -> str:
        if not layer.name.startswith(QUANTIZED):
            return super().matrix(layer, transposed=transposed)
        return self.op("DequantizeLinear", *self._quantized(layer, transposed=transposed), axis=int(transposed))

    def rows(self, table: Weights, index: str) -> str:
        """Only the rows that are looked up are dequantised."""
        if not table.name.startswith(QUANTIZED):
            return super().rows(table, index)
        integers, scales = (self.op("Gather", each, index) for each in self._quantized(table, transposed=False))
        return self.multiply(self.as_float(integers), self.op("Unsqueeze", scales, [-1]))
