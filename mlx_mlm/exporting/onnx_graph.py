"""The builder of an ONNX graph. Its values are the names of float32 tensors: (batch, length, width), or pooled."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mlx_mlm.exporting.graph import Attention, Distances, Output
from mlx_mlm.exporting.source import Weights

AXES = ("batch_size", "sequence_length")
MASKED = -1e30  # Twice this is still finite, so a query that sees no key gives no NaN.


class OnnxBuilder:
    opset, ir_version = 18, 8  # No newer than needed, since a runtime refuses versions that it does not know.

    def __init__(self) -> None:
        self.model = onnx.ModelProto(ir_version=self.ir_version, producer_name="mlx-mlm")
        self.model.opset_import.add(domain="", version=self.opset)
        self.graph = self.model.graph
        self.graph.name = "encoder"
        self.bytes = 0  # of the weights
        self._stored: set[str] = set()
        self._nodes: dict[str, list[str]] = {}
        self._ids, self._mask = self._input("input_ids"), self._input("attention_mask")

    def _input(self, name: str) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT64, AXES))
        return name

    def stored(self, name: str, values: np.ndarray) -> str:
        if name not in self._stored:
            self._stored.add(name)
            self.graph.initializer.append(numpy_helper.from_array(values, name))
            self.bytes += values.nbytes
        return name

    def _constant(self, value: Any) -> str:
        """Python's floats become float32, and its integers int64."""
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        return self.stored(self._named(f"{array.dtype}{array.shape}{array.tobytes().hex()}", "constant", 1)[0], array)

    def _named(self, key: str, stem: str, count: int) -> list[str]:
        return self._nodes.setdefault(key, [f"{stem}_{len(self._nodes)}_{index}" for index in range(count)])

    def ops(self, kind: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        """A node's ``count`` outputs. A node is added only once, so layers share their masks and rotations."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        key = repr((kind, names, attributes))
        if key not in self._nodes:
            self.graph.node.append(helper.make_node(kind, names, self._named(key, kind, count), **attributes))
        return self._nodes[key]

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def finish(self, outputs: Mapping[str, Output]) -> onnx.ModelProto:
        for name, (value, per_token, width) in outputs.items():
            value = value if width else self.op("Squeeze", value, [-1])
            self.graph.node.append(helper.make_node("Identity", [value], [name]))
            shape: list[str | int] = [*AXES[: 1 + per_token], *([width] if width else [])]
            self.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return self.model

    # Tables and matrices

    def stored_matrix(self, name: str, values: np.ndarray, *, transposed: bool) -> str:
        if not transposed:
            return self.stored(f"{name}.weight", values)
        if f"{name}.weight" in self._stored:  # A tied table. The runtime transposes it once, when it loads the graph.
            return self.op("Transpose", f"{name}.weight")
        return self.stored(f"{name}.transposed", values.T)

    def matrix(self, layer: Weights, *, transposed: bool = False) -> str:
        return self.stored_matrix(layer.name, layer.weight, transposed=transposed)

    def rows(self, table: Weights, index: str) -> str:
        return self.op("Gather", self.matrix(table), index)

    def linear(self, x: str, layer: Weights) -> str:
        y = self.op("MatMul", x, self.matrix(layer, transposed=True))
        return y if layer.bias is None else self.add(y, self.stored(f"{layer.name}.bias", layer.bias))

    def tokens(self, table: Weights) -> str:
        return self.rows(table, self._ids)

    def types(self, table: Weights) -> str:
        return self.rows(table, self._input("token_type_ids"))

    def positions(self, table: Weights) -> str:
        return self.rows(table, self.op("Mul", self.op("Sub", self._counts(), 1), self._mask))

    # Arithmetic

    def add(self, a: str, b: str) -> str:
        return self.op("Add", a, b)

    def multiply(self, a: str, b: str) -> str:
        return self.op("Mul", a, b)

    def norm(self, x: str, layer: Weights, eps: float) -> str:
        bias = [] if layer.bias is None else [self.stored(f"{layer.name}.bias", layer.bias)]
        return self.op("LayerNormalization", x, self.stored(f"{layer.name}.weight", layer.weight), *bias, epsilon=eps)

    def rescaled(self, x: str, layer: Weights) -> str:
        y = self.multiply(x, self.stored(f"{layer.name}.weight", layer.weight))
        return y if layer.bias is None else self.add(y, self.stored(f"{layer.name}.bias", layer.bias))

    def activation(self, x: str, name: str) -> str:
        """The two GELUs have the forms that ONNX Runtime recognises, and replaces with one kernel."""
        op = self.op
        match name:
            case "gelu":
                return op("Mul", op("Mul", x, op("Add", op("Erf", op("Div", x, math.sqrt(2))), 1.0)), 0.5)
            case "gelu_new":
                inner = op("Mul", op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
                return op("Mul", op("Mul", x, 0.5), op("Add", op("Tanh", inner), 1.0))
            case "silu":
                return op("Mul", x, op("Sigmoid", x))
        return op({"relu": "Relu", "tanh": "Tanh", "sigmoid": "Sigmoid"}[name], x)

    def split(self, x: str, sizes: Sequence[int]) -> list[str]:
        return self.ops("Split", len(sizes), x, sizes, axis=-1)

    def concatenate(self, parts: Sequence[str]) -> str:
        return self.op("Concat", *parts, axis=-1)

    def unit(self, x: str) -> str:
        return self.op("Div", x, self.op("Max", self.op("ReduceL2", x, [-1]), 1e-12))

    # Across tokens. Padding may be on either side of a text.

    def _float(self, x: str) -> str:
        return self.op("Cast", x, to=TensorProto.FLOAT)

    def _counts(self) -> str:
        """(batch, length): 1 at a text's first token, 2 at its second, and so on."""
        return self.op("CumSum", self._mask, 1)

    def _present(self) -> str:
        """(batch, length, 1): 1 for a token, and 0 for padding."""
        return self.op("Unsqueeze", self._float(self._mask), [2])

    def _places(self) -> str:
        """(length,), counting from 0."""
        return self.op("Range", 0, self.op("Gather", self.op("Shape", self._ids), 1), 1)

    def _distances(self) -> str:
        """(queries, keys)."""
        return self.op("Sub", self._places(), self.op("Unsqueeze", self._places(), [1]))

    def attention(self, query: str, key: str, value: str, attention: Attention) -> str:
        op, shape = self.op, [0, 0, attention.heads, attention.size]
        query, key, value = (op("Transpose", op("Reshape", x, shape), perm=[0, 2, 1, 3]) for x in (query, key, value))
        if attention.theta:
            query, key = (
                self._rotated(x, attention.size, attention.theta, attention.rope_factor) for x in (query, key)
            )
        scores = op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2]))
        if attention.distances:
            scores = functools.reduce(self.add, self._disentangled(query, key, shape, attention.distances), scores)
        mask = op("Mul", op("Sub", 1.0, op("Unsqueeze", self._float(self._mask), [1, 2])), MASKED)
        if attention.radius is not None:
            far = op("Greater", op("Abs", self._distances()), attention.radius)
            mask = self.add(mask, op("Mul", self._float(far), MASKED))
        if attention.distances and attention.distances.bias:
            bias = self.rows(attention.distances.bias, self._distance_rows(attention.distances))
            mask = self.add(mask, op("Transpose", bias, perm=[2, 0, 1]))
        weights = op("Softmax", self.add(op("Mul", scores, attention.scale), mask), axis=-1)
        attended = op("Transpose", op("MatMul", weights, value), perm=[0, 2, 1, 3])
        return op("Reshape", attended, [0, 0, attention.heads * attention.size])

    def _rotated(self, x: str, size: int, theta: float, factor: float) -> str:
        op = self.op
        frequencies = 1 / np.float32(theta) ** (np.arange(0, size, 2, dtype=np.float32) / np.float32(size))
        angles = op("Mul", op("Unsqueeze", self._float(self._places()), [1]), frequencies / np.float32(factor))
        cosines, sines = op("Cos", angles), op("Sin", angles)
        swapped = self.concatenate(self.split(x, [size // 2] * 2)[::-1])
        same = op("Mul", x, self.concatenate([cosines, cosines]))
        return self.add(same, op("Mul", swapped, self.concatenate([op("Neg", sines), sines])))

    def _distance_rows(self, distances: Distances) -> str:
        """(queries, keys)."""
        reach = len(distances.rows) // 2
        index = self.op("Add", self.op("Clip", self._distances(), -reach, reach), reach)
        return self.op("Gather", distances.rows.astype(np.int64), index)

    def _disentangled(self, query: str, key: str, shape: list[int], distances: Distances) -> list[str]:
        """The further terms of the scores, each (batch, heads, queries, keys)."""
        op, terms = self.op, []
        square = op("Concat", op("Shape", query, end=3), op("Shape", self._places()), axis=0)

        def scores(x: str, table: Weights, rows: str) -> str:
            by_head = op("Transpose", op("Reshape", self.matrix(table), shape[1:]), perm=[1, 2, 0])
            return op("GatherElements", op("MatMul", x, by_head), op("Expand", rows, square), axis=3)

        if distances.keys:
            terms.append(scores(query, distances.keys, self._distance_rows(distances)))
        if distances.queries:
            by_key = scores(key, distances.queries, op("Transpose", self._distance_rows(distances)))
            terms.append(op("Transpose", by_key, perm=[0, 1, 3, 2]))
        return terms

    def shifted(self, x: str, distance: int) -> str:
        before, after = max(0, -distance), max(0, distance)
        padded = self.op("Pad", self.multiply(x, self._present()), [0, before, 0, 0, after, 0])
        return self.op("Gather", padded, self.op("Add", self._places(), after), axis=1)

    def pool(self, x: str, mode: str) -> str:
        op, mask = self.op, self._float(self._mask)
        if mode == "max":
            return op("ReduceMax", self.add(x, op("Mul", op("Sub", 1.0, self._present()), MASKED)), [1], keepdims=0)
        if mode in ("cls", "lasttoken"):
            place = 1 if mode == "cls" else op("ReduceSum", self._mask, [1])
            weights = self.multiply(mask, self._float(op("Equal", self._counts(), place)))
        else:
            weights = self.multiply(mask, self._float(self._counts())) if mode == "weightedmean" else mask
            total = op("Max", op("ReduceSum", weights, [1]), 1.0)
            weights = op("Div", weights, op("Sqrt", total) if mode == "mean_sqrt_len_tokens" else total)
        return op("Squeeze", op("MatMul", op("Unsqueeze", weights, [1]), x), [1])
