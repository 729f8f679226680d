"""Shared code for losses over a vocabulary. They compute logits for one chunk of rows at a time.

The gradients are linear in the cotangent, so the forward pass can compute them while a chunk's logits are in memory.
That makes three matrix products, where computing the logits again would make four.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import mlx.core as mx

from mlx_mlm.ops.gradients import custom_function, delay_until
from mlx_mlm.ops.matrices import matmul

Gradients = Literal["all", "hidden", "none"]

GRADIENT_COUNTS = {"none": 0, "hidden": 1, "all": 3}  # of hidden, vocabulary and bias, in that order
# Each chunk rewrites the whole gradient of the vocabulary matrix, so a GPU wants few, large ones.
CHUNK_ROWS = 1024
CHUNK_LOGITS = 2**26


def chunk_size(rows: int, size: int, width: int, *, native: bool) -> int:
    # On a CPU: enough rows to pay for a pass over the vocabulary matrix, and no more, so as to stay in cache.
    chunks = -(-rows // max(128, width // 2)) if native else max(1, rows // max(CHUNK_ROWS, CHUNK_LOGITS // size))
    return -(-rows // chunks)


def or_zeros(bias: mx.array | None, vocabulary: mx.array) -> mx.array:
    return mx.zeros(vocabulary.shape[:1]) if bias is None else bias.astype(mx.float32)


def summed_loss(
    compute: Callable[..., list[mx.array]], arrays: Sequence[mx.array], weights: mx.array, gradients: Gradients
) -> tuple[mx.array, mx.array]:
    """The weighted loss, differentiable in ``arrays``: hidden, vocabulary and bias. Also each row's statistics.

    ``compute(count, *arrays)`` gives each row's loss, its statistics, and the first ``count`` weighted gradients.
    """
    prepared = GRADIENT_COUNTS[gradients]

    @custom_function
    def forward(*arrays: mx.array) -> list[mx.array]:
        losses, statistics, *ready = compute(prepared, *arrays)
        return [mx.inner(losses, weights), statistics, *ready]

    @forward.vjp
    def _(primals: Any, cotangents: Any, outputs: Any) -> list[mx.array]:
        late = compute(3, *primals)[2 + prepared :] if prepared < 3 else []  # Lazy: free unless it is used.
        return [(g * cotangents[0]).astype(p.dtype) for g, p in zip([*outputs[2:], *late], primals, strict=True)]

    loss, statistics, *_ready = forward(*arrays)
    return loss, mx.stop_gradient(statistics)


def in_chunks(
    by_rows: Callable[[mx.array, slice], tuple[mx.array, mx.array, Any]],
    hidden: mx.array,
    vocabulary: mx.array,
    gradients: int,
    chunk_rows: int | None,
) -> list[mx.array]:
    """Losses, statistics and the first ``gradients`` gradients. MLX does the products, and ``by_rows`` the rest.

    ``by_rows(logits, rows)`` gets a chunk's logits without the bias. It returns losses, statistics and ``dlogits``.
    """
    rows, matrix = hidden.shape[0], vocabulary.astype(hidden.dtype)
    chunk_rows = chunk_rows or chunk_size(rows, *matrix.shape, native=False)
    pieces: list[list[mx.array]] = []
    sums: list[mx.array] = []
    for first in range(0, rows, chunk_rows):
        part = slice(first, first + chunk_rows)
        # A chunk starts only when the one before has freed its logits.
        (states,) = delay_until([hidden[part]], [*pieces[-1], *sums] if pieces else [])
        losses, statistics, dlogits = by_rows(matmul(states, matrix.T), part)
        pieces.append([losses, statistics, *([matmul(dlogits, matrix).astype(mx.float32)] if gradients else [])])
        if gradients > 1:
            ones = mx.ones_like(dlogits[:, 0])
            own = [matmul(dlogits.T, states).astype(mx.float32), matmul(ones, dlogits).astype(mx.float32)]
            sums = [a + b for a, b in zip(sums, own, strict=True)] if sums else own
    return [*(mx.concatenate(list(column)) for column in zip(*pieces, strict=True)), *sums]
