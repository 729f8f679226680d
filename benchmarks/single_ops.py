"""The fused loss and block attention alone, and the obvious implementations that they are compared with."""

import functools

import mlx_mlm

# isort: split
import click
import mlx.core as mx
import numpy as np
from measuring import COUNT, MB, benchmark, interleaved, ratios, rounds_option, seconds_of

from mlx_mlm.ops.block_attention import block_attention
from mlx_mlm.ops.dispatch import backend, reference_path
from mlx_mlm.ops.layout import Layout

# The length of a document (None for the whole row), and the radius of the window.
ATTENTION_CASES = {"window of 128": (None, 64), "one document": (None, None), "documents of 200": (200, None)}


def unfused_loss(hidden, vocabulary, bias, targets, **_):
    """The best that MLX offers ready-made, once the targets' rows are gathered."""
    logits = mx.addmm(bias, hidden, vocabulary.T)
    losses = mx.fast.cross_entropy(logits, targets.ids)
    right = mx.stop_gradient(logits).argmax(axis=1) == targets.ids
    return mlx_mlm.LossSums((losses * targets.weights).sum(), (right * targets.weights).sum(), targets.weights.sum())


def dense_attention(projections, layout, heads, selection, radius, theta, dropout):
    """One call of MLX's attention, with a length x length mask."""
    assert dropout is None
    if selection is not None:
        queries = mx.zeros((layout.starts.size, projections[0].shape[1])).at[selection.index].add(projections[0])
        return dense_attention([queries, *projections[1:]], layout, heads, None, radius, theta, None)[selection.index]
    rows, length = layout.rows, layout.length
    parts = mx.split(mx.concatenate(projections, axis=1), 3, axis=1)
    q, k, v = (part.reshape(rows, length, heads, -1).swapaxes(1, 2) for part in parts)
    q, k = (mx.fast.rope(x, x.shape[-1], traditional=False, base=theta, scale=1.0, offset=0) for x in (q, k))
    starts, places = layout.starts.reshape(rows, 1, length), mx.arange(length)
    mask = (starts[..., None] == starts[:, :, None]) & (mx.abs(places[:, None] - places) <= (radius or length))
    mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask=mask)
    return mixed.swapaxes(1, 2).reshape(rows * length, -1)


def _measure(function, arrays, _round):
    """Seconds, and MLX's own peak less the inputs."""
    mx.synchronize()
    mx.reset_peak_memory()
    resting = mx.get_active_memory()
    # A CPU stream would otherwise allocate dozens of ops ahead of its work.
    limit = mx.set_memory_limit(resting) if backend() == "native" else None
    seconds = seconds_of(lambda: mx.eval(function(*arrays)))
    if limit:
        mx.set_memory_limit(limit)
    return seconds, (mx.get_peak_memory() - resting) / MB


def _compare(case, functions, arrays, rounds):
    mx.eval(arrays)
    compiled = [mx.compile(mx.value_and_grad(function, tuple(range(len(arrays))))) for function in functions]
    jobs = {place: functools.partial(_measure, function, arrays) for place, function in enumerate(compiled)}
    ours, obvious = interleaved(jobs, rounds).values()
    return {
        "case": case,
        "times_as_fast": ratios([seconds for seconds, _ in obvious], [seconds for seconds, _ in ours]),
        "seconds": ours[-1][0],
        "peak_mb": ours[-1][1],
        "other_peak_mb": obvious[-1][1],
    }


def _summed(attend, layout, radius, qkv):
    return attend([qkv], layout, 1, None, radius, 10_000.0, None).sum()


@benchmark
@click.option("--targets", "count", type=COUNT, default=4096, help="Of the loss.")
@click.option("--lengths", type=COUNT, multiple=True, default=[2048, 8192], help="Of the row, for attention.")
@rounds_option(3)
def ops(count, lengths, rounds):
    """The loss and attention in plain MLX against the obvious way, forward and backward."""
    size, width = 30522, 128
    targets = mlx_mlm.Targets(mx.random.randint(0, size, (count,)), mx.ones(count))
    arrays = [mx.random.normal(shape) * 0.1 for shape in [(count, width), (size, width), (size,)]]
    losses = [
        lambda *arrays: mlx_mlm.masked_loss(*arrays, targets, chunk_rows=1024).loss,
        lambda *arrays: unfused_loss(*arrays, targets).loss,
    ]
    with reference_path("masked_loss" if backend() == "native" else "none"):
        result = _compare(f"loss, {count:,} targets", losses, arrays, rounds)
    yield result
    for kind, (document, radius) in ATTENTION_CASES.items():
        for length in lengths:
            layout = Layout.of(np.arange(length)[None] // (document or length))
            sides = [functools.partial(_summed, each, layout, radius) for each in (block_attention, dense_attention)]
            yield _compare(f"one head, {length:,} tokens, {kind}", sides, [mx.random.normal((length, 192))], rounds)
