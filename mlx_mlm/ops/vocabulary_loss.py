"""What the losses over a vocabulary share: logits that exist a chunk of rows at a time.

A loss is linear in its cotangent, so the forward pass can finish the gradients while a chunk's logits are at hand.
That makes three matrix products, where computing the logits again would make four.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import mlx.core as mx

from mlx_mlm.ops.gradients import after, custom_function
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


def summed(
    compute: Callable[..., list[mx.array]], arrays: Sequence[mx.array], weights: mx.array, gradients: Gradients
) -> tuple[mx.array, mx.array]:
    """The weighted loss, differentiable in ``arrays``: hidden, vocabulary and bias. And the rows' other findings.

    ``compute(count, *arrays)`` gives each row's loss, those findings, and the first ``count`` weighted gradients.
    """
    prepared = GRADIENT_COUNTS[gradients]

    @custom_function
    def forward(*arrays: mx.array) -> list[mx.array]:
        losses, findings, *ready = compute(prepared, *arrays)
        return [mx.inner(losses, weights), findings, *ready]

    @forward.vjp
    def _(primals: Any, cotangents: Any, outputs: Any) -> list[mx.array]:
        late = compute(3, *primals)[2 + prepared :] if prepared < 3 else []  # Lazy: free unless it is used.
        return [(g * cotangents[0]).astype(p.dtype) for g, p in zip([*outputs[2:], *late], primals, strict=True)]

    loss, findings, *_ready = forward(*arrays)
    return loss, mx.stop_gradient(findings)


def in_chunks(
    by_rows: Callable[[mx.array, slice], tuple[mx.array, mx.array, Any]],
    hidden: mx.array,
    vocabulary: mx.array,
    gradients: int,
    chunk_rows: int | None,
) -> list[mx.array]:
    """Losses, findings and the first ``gradients`` gradients. MLX does the products, and ``by_rows`` the rest.

    That is given some rows' logits, without the bias, and which rows they are. Its third result is their gradient.
    """
    rows, matrix = hidden.shape[0], vocabulary.astype(hidden.dtype)
    chunk_rows = chunk_rows or chunk_size(rows, *matrix.shape, native=False)
    pieces: list[list[mx.array]] = []
    sums: list[mx.array] = []
    for first in range(0, rows, chunk_rows):
        cut = slice(first, first + chunk_rows)
        # A chunk starts only when the one before has let go of its logits.
        (states,) = after([hidden[cut]], [*pieces[-1], *sums] if pieces else [])
        losses, findings, slopes = by_rows(matmul(states, matrix.T), cut)
        pieces.append([losses, findings, *([matmul(slopes, matrix).astype(mx.float32)] if gradients else [])])
        if gradients > 1:
            ones = mx.ones_like(slopes[:, 0])
            own = [matmul(slopes.T, states).astype(mx.float32), matmul(ones, slopes).astype(mx.float32)]
            sums = [a + b for a, b in zip(sums, own, strict=True)] if sums else own
    return [*(mx.concatenate(list(column)) for column in zip(*pieces, strict=True)), *sums]
