"""The description of a model as a Core ML program in float16, laid out for the Neural Engine.

Values are (1, channels, 1, length), linear layers are 1 × 1 convolutions, and attention is split by head. No op reads
a shape, so Core ML can work out every size in advance, for each length. Positions, padding and token types all come
from the ids, because before iOS 18 only one input may have several lengths.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.exporting.graph import Attention, Output
from mlx_mlm.exporting.source import Source, Weights

# What is added to the score of a hidden key. With -inf, a padded query that sees no key would give NaN.
HIDDEN = -1e4
# A norm's input is first divided down to this size. Its squares, and their sum over 1,024 channels, then fit float16.
NORM_LIMIT = 8
_CHANNELS, _LENGTH = 1, 3  # axes
_TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_PRODUCT = "nchw,nwhu->nchu"  # the only equation that Core ML has


def _half(x: Var) -> Var:
    return mb.cast(x=x, dtype="fp16")


def _single(x: Var) -> Var:
    return mb.cast(x=x, dtype="fp32")


class CoreMlBuilder:
    """Use it inside a MIL function whose input is ``ids``, (1, length). They are padded on the right."""

    def __init__(self, ids: Var, source: Source, longest: int) -> None:
        self.source, self.longest = source, longest
        self.ids = mb.expand_dims(x=ids, axes=[1])
        self._constants: dict[str, Var] = {}
        self._biases: dict[tuple[int | None, str | None], list[Var]] = {}
        self._rotations: dict[float, tuple[Var, Var]] = {}
        # These two are float32, (1, 1, length). float16 holds whole numbers only up to 2,048.
        self.is_text = _single(mb.not_equal(x=self.ids, y=source.tokenizer.pad_id))
        self.places = _count_before(mb.greater_equal(x=self.ids, y=0))

    def _in_float16(self, array: np.ndarray, name: str) -> np.ndarray:
        if np.abs(array).max() > np.finfo(np.float16).max:
            raise MlxMlmError(f"{name} of {self.source.name} has weights too large for float16. Use --to onnx.")
        return array.astype(np.float16)

    def _matrix(self, name: str, array: np.ndarray) -> Var:
        if name not in self._constants:
            self._constants[name] = mb.const(val=self._in_float16(array, name), name=name.replace(".", "_"))
        return self._constants[name]

    def _bias(self, layer: Weights) -> np.ndarray | None:
        return None if layer.bias is None else self._in_float16(layer.bias, layer.name)

    def _rows(self, table: Weights, indices: Var) -> Var:
        rows = mb.gather(x=self._matrix(table.name, table.weight), indices=indices, axis=0)
        return mb.transpose(x=rows, perm=_TO_CHANNELS_FIRST)

    def tokens(self, table: Weights) -> Var:
        return self._rows(table, self.ids)

    def types(self, table: Weights) -> Var:
        """What follows the first separator is the second text."""
        tokenizer = self.source.tokenizer
        before = _count_before(mb.equal(x=self.ids, y=tokenizer.suffix[-1]))
        is_second = mb.cast(x=mb.greater(x=before, y=0.0), dtype="int32")
        return self._rows(table._replace(weight=table.weight[[0, tokenizer.pair_types[-1]]]), is_second)

    def positions(self, table: Weights) -> Var:
        return self._rows(table._replace(weight=table.weight[: self.longest]), mb.cast(x=self.places, dtype="int32"))

    def add(self, a: Var, b: Var) -> Var:
        return mb.add(x=a, y=b)

    def multiply(self, a: Var, b: Var) -> Var:
        return mb.mul(x=a, y=b)

    def linear(self, x: Var, layer: Weights) -> Var:
        table = self._constants.get(layer.name)
        if table is not None and table.rank == 2:  # A tied decoder reads the table of tokens, which is stored once.
            product = mb.linear(x=mb.transpose(x=x, perm=_TO_CHANNELS_LAST), weight=table, bias=self._bias(layer))
            return mb.transpose(x=product, perm=_TO_CHANNELS_FIRST)
        return mb.conv(x=x, weight=self._matrix(layer.name, layer.weight[:, :, None, None]), bias=self._bias(layer))

    def norm(self, x: Var, layer: Weights, eps: float) -> Var:
        """Dividing a vector does not change its norm, apart from ``eps``, which is nothing beside a large vector."""
        largest = mb.reduce_max(x=mb.abs(x=x), axes=[_CHANNELS], keep_dims=True)
        divisor = mb.maximum(x=mb.mul(x=largest, y=np.float16(1 / NORM_LIMIT)), y=np.float16(1))
        return mb.layer_norm(
            x=mb.real_div(x=x, y=divisor),
            axes=[_CHANNELS],
            gamma=self._in_float16(layer.weight, layer.name),
            beta=self._bias(layer),
            epsilon=np.float16(max(eps, float(np.finfo(np.float16).smallest_subnormal))),
        )

    def activation(self, x: Var, name: str) -> Var:
        if name in ("gelu", "gelu_new"):
            return mb.gelu(x=x, mode="EXACT" if name == "gelu" else "TANH_APPROXIMATION")
        return {"relu": mb.relu, "silu": mb.silu, "tanh": mb.tanh, "sigmoid": mb.sigmoid}[name](x=x)

    def split(self, x: Var, sizes: Sequence[int], axis: int = _CHANNELS) -> Sequence[Var]:
        return mb.split(x=x, split_sizes=list(sizes), axis=axis) if len(sizes) > 1 else [x]

    def concatenate(self, parts: Sequence[Var]) -> Var:
        return mb.concat(values=list(parts), axis=_CHANNELS) if len(parts) > 1 else parts[0]

    def attention(self, query: Var, key: Var, value: Var, attention: Attention) -> Var:
        """A head's scores are (1, keys, 1, queries)."""
        query = mb.mul(x=query, y=np.float16(attention.scale))  # first, since unscaled scores could overflow
        if attention.theta is not None:
            query, key = (self._rotated(x, attention) for x in (query, key))
        sizes = [attention.size] * attention.heads
        queries, values = self.split(query, sizes), self.split(value, sizes)
        keys = self.split(mb.transpose(x=key, perm=(0, 3, 2, 1)), sizes, axis=3)
        heads = []
        for head, bias in enumerate(self._score_biases(attention)):
            scores = mb.add(x=mb.einsum(values=(keys[head], queries[head]), equation=_PRODUCT), y=bias)
            heads.append(mb.einsum(values=(values[head], mb.softmax(x=scores, axis=1)), equation=_PRODUCT))
        return self.concatenate(heads)

    def _score_biases(self, attention: Attention) -> list[Var]:
        """For each head: the mask, plus any bias for distances. Layers share them."""
        radius, table = attention.radius, attention.distances.bias if attention.distances else None
        key = (radius, table.name if table else None)
        if key in self._biases:
            return self._biases[key]
        seen, distances = _as_keys(self.is_text), mb.sub(x=_as_keys(self.places), y=_as_queries(self.places))
        if radius is not None:
            seen = mb.mul(x=seen, y=_single(mb.less_equal(x=mb.abs(x=distances), y=float(radius))))
        mask = _half(mb.mul(x=mb.sub(x=1.0, y=seen), y=HIDDEN))
        self._biases[key] = [mask] * attention.heads
        if attention.distances and table:
            reach = float(len(attention.distances.rows) // 2)
            rows = mb.cast(x=mb.add(x=mb.clip(x=distances, alpha=-reach, beta=reach), y=reach), dtype="int32")
            columns = self._in_float16(table.weight[attention.distances.rows], table.name).T
            self._biases[key] = [mb.add(x=mb.gather(x=column.copy(), indices=rows), y=mask) for column in columns]
        return self._biases[key]

    def _rotated(self, x: Var, attention: Attention) -> Var:
        """Rotary positions, for all heads at once."""
        assert attention.theta is not None
        theta, half = attention.theta, attention.size // 2
        if theta not in self._rotations:
            angles = np.arange(self.longest)[:, None] * theta ** (-np.arange(half) / half) / attention.rope_factor
            tables = np.hstack([np.cos(angles), np.cos(angles)]), np.hstack([-np.sin(angles), np.sin(angles)])
            names = (f"rotary_{kind}_{len(self._rotations)}" for kind in ("cosines", "sines"))
            rows = (self.positions(Weights(name, table)) for name, table in zip(names, tables, strict=True))
            cosines, sines = (mb.tile(x=each, reps=[1, attention.heads, 1, 1]) for each in rows)
            self._rotations[theta] = cosines, sines
        cosines, sines = self._rotations[theta]
        halves = self.split(x, [half] * (2 * attention.heads))
        swapped = self.concatenate([halves[index ^ 1] for index in range(len(halves))])
        return mb.add(x=mb.mul(x=x, y=cosines), y=mb.mul(x=swapped, y=sines))

    def shifted(self, x: Var, distance: int) -> Var:
        raise NotImplementedError("Only DeBERTa and MobileBERT need this, and they are refused.")

    def rescaled(self, x: Var, layer: Weights) -> Var:
        raise NotImplementedError("Only MobileBERT needs this, and it is refused.")

    def pool(self, x: Var, mode: str) -> Var:
        """In float32, since a sum over a long text could overflow."""
        total = functools.partial(mb.reduce_sum, axes=[_LENGTH], keep_dims=True)
        is_text, places, x = _as_queries(self.is_text), _as_queries(self.places), _single(x)
        if mode == "max":
            hidden = mb.mul(x=mb.sub(x=1.0, y=is_text), y=1e9)
            return _half(mb.reduce_max(x=mb.sub(x=x, y=hidden), axes=[_LENGTH], keep_dims=True))
        if mode in ("cls", "lasttoken"):
            place = 0.0 if mode == "cls" else mb.sub(x=total(x=is_text), y=1.0)
            return _half(total(x=mb.mul(x=x, y=_single(mb.equal(x=places, y=place)))))
        weights = mb.mul(x=is_text, y=mb.add(x=places, y=1.0)) if mode == "weightedmean" else is_text
        divisor = mb.sqrt(x=total(x=weights)) if mode == "mean_sqrt_len_tokens" else total(x=weights)
        return _half(mb.real_div(x=total(x=mb.mul(x=x, y=weights)), y=divisor))

    def unit(self, x: Var) -> Var:
        x = _single(x)
        length = mb.reduce_l2_norm(x=x, axes=[_CHANNELS], keep_dims=True)
        return _half(mb.real_div(x=x, y=mb.maximum(x=length, y=1e-12)))

    def finish(self, outputs: Mapping[str, Output]) -> list[Var]:
        """The outputs in float32, with the shapes that transformers gives them."""
        finished = []
        for name, (x, per_token, width) in outputs.items():
            # The logits of a masked LM are large, and were transposed only to be like other values.
            x = x.op.x if x.op.op_type == "transpose" else mb.transpose(x=x, perm=_TO_CHANNELS_LAST)
            axes = [1, *([] if per_token else [2]), *([] if width else [3])]
            finished.append(mb.cast(x=mb.squeeze(x=x, axes=axes), dtype="fp32", name=name))
        return finished


def _count_before(marks: Var) -> Var:
    """For each token, how many of those before it are marked."""
    ones = _single(marks)
    return mb.sub(x=mb.cumsum(x=ones, axis=2), y=ones)


def _as_queries(row: Var) -> Var:
    """From (1, 1, length) to (1, 1, 1, length)."""
    return mb.expand_dims(x=row, axes=[1])


def _as_keys(row: Var) -> Var:
    """From (1, 1, length) to (1, length, 1, 1)."""
    return mb.transpose(x=_as_queries(row), perm=(0, 3, 2, 1))
