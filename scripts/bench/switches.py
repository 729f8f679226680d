"""Ways to turn one saving off. Each changes the process that calls it, or the run's options."""

import mlx.core as mx

from mlx_mlm.models.layers import MaskedLM, selected
from mlx_mlm.objectives import mlm
from mlx_mlm.ops import dispatch
from mlx_mlm.ops.masked_loss import LossSums


def unfused_loss(hidden, vocabulary, bias, targets, **_):
    """The best that MLX offers ready-made, once the targets' rows are gathered."""
    logits = mx.addmm(bias, hidden, vocabulary.T)
    losses, right = mx.fast.cross_entropy(logits, targets.ids), mx.stop_gradient(logits).argmax(axis=1) == targets.ids
    return LossSums((losses * targets.weights).sum(), (right * targets.weights).sum(), targets.weights.sum())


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


def _whole_last_layer(_options):
    call = MaskedLM.__call__
    MaskedLM.__call__ = lambda model, inputs: selected(call(model, inputs.whole()), inputs)


def _use(op, function):
    op = dispatch.OPS[op]
    op.reference, op.native, op.metal = function, None, None


def _no_native_kernels(_options):
    if dispatch.backend() == "native":
        for name, op in dispatch.OPS.items():
            _use(name, op.reference)


SWITCHES = {
    "packing": lambda options: options.update(packing="none"),
    "targets-only last layer": _whole_last_layer,
    "fused loss": lambda _: setattr(mlm, "masked_loss", unfused_loss),
    "native kernels": _no_native_kernels,
    "block attention": lambda _: _use("attention", dense_attention),
}
