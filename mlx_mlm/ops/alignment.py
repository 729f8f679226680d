"""The likelihood of a sequence under a directed acyclic graph, summed over all its alignments to the nodes.

All of it is in log space: an alignment that is far behind halfway may still be the one that counts in the end.
"""

from typing import Any, NamedTuple

import mlx.core as mx

from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, sample, with_gradients
from mlx_mlm.ops.gradients import after, custom_function

_NEVER = -1e30  # in place of log 0, whose differences are NaN


class Graphs(NamedTuple):
    """The graph of each of a row's nodes, (rows, nodes), and of each of its targets, (rows, targets), as int32.

    A graph is a run of one number in both, with at least as many nodes as targets, and one target only if it has one
    node. Spare places come last, and have -1.
    """

    nodes: mx.array
    targets: mx.array


def alignment_losses(scores: mx.array, emissions: mx.array, graphs: Graphs) -> mx.array:
    """(rows, targets): at each graph's last target, its negative log-likelihood, and zero elsewhere.

    A path goes from a graph's first node to its last, through one node for each target. From node u it goes on to a
    later one v by the softmax of ``scores[row, u, v]``. ``emissions[row, t, v]`` is the log-probability of target t at
    node v. Both must be finite everywhere.
    """
    return _op(scores.astype(mx.float32), emissions.astype(mx.float32), graphs)


def _edges(numbers: mx.array) -> tuple[mx.array, mx.array]:
    """Where a graph opens, and where it closes."""
    padded = mx.pad(numbers, [(0, 0), (1, 1)], constant_values=-1)
    return (numbers >= 0) & (numbers != padded[:, :-2]), (numbers >= 0) & (numbers != padded[:, 2:])


def _reference(scores: mx.array, emissions: mx.array, graphs: Graphs) -> mx.array:
    """The graphs of a row take turns, so there is one step for each target; and no step's matrix is kept."""
    nodes, order = graphs.nodes, mx.arange(graphs.nodes.shape[1])
    later = (nodes[:, :, None] == nodes[:, None]) & (order[:, None] < order)
    scores = mx.where(later, scores, _NEVER)
    into = mx.where(later, scores - mx.logsumexp(scores, axis=2, keepdims=True), _NEVER).swapaxes(1, 2)
    (first_node, last_node), (opens, closes) = _edges(nodes), _edges(graphs.targets)
    own, opens = graphs.targets[:, :, None] == nodes[:, None], opens[:, :, None]
    starts, ends = mx.where(own & first_node[:, None], 0.0, _NEVER), own & last_node[:, None] & closes[:, :, None]
    steps = range(1, emissions.shape[1])

    @custom_function
    def forward(into: mx.array, emissions: mx.array) -> list[mx.array]:
        """The losses, and the log-probability of arriving at each node for each target."""
        arrivals = [starts[:, 0]]
        for t in steps:
            onward = mx.logsumexp((arrivals[-1] + emissions[:, t - 1])[:, None] + into, axis=2)
            arrivals.append(mx.where(opens[:, t], starts[:, t], onward))
        stacked = mx.stack(arrivals, axis=1)
        return [-mx.where(ends, stacked + emissions, 0).sum(axis=2), stacked]

    @forward.vjp
    def _(primals: Any, cotangents: Any, outputs: Any) -> list[mx.array]:
        (into, emissions), arrivals = primals, outputs[1]
        final, reached = mx.where(ends, -cotangents[0][:, :, None], 0), arrivals + emissions
        slopes, moves = [final[:, -1]], mx.zeros_like(into)
        for t in reversed(steps):
            (previous,) = after([reached[:, t - 1]], [moves, slopes[-1]])  # One step's matrix at a time.
            shares = mx.exp(mx.minimum(previous[:, None] + into - arrivals[:, t, :, None], 0))
            flow = shares * mx.where(opens[:, t], 0, slopes[-1])[:, :, None]
            moves = moves + flow
            slopes.append(flow.sum(axis=1) + final[:, t - 1])
        return [moves, mx.stack(slopes[::-1], axis=1)]

    return forward(mx.contiguous(into), emissions)[0]


def _native(scores: mx.array, emissions: mx.array, graphs: Graphs) -> mx.array:
    (rows, count, width), numbers = emissions.shape, [array.reshape(-1) for array in graphs]

    @custom_function
    def forward(scores: mx.array, emissions: mx.array) -> list[mx.array]:
        return native.run("alignment", [scores, emissions, *numbers], [(rows, count), emissions.shape])

    @forward.vjp
    def _(primals: Any, cotangents: Any, outputs: Any) -> list[mx.array]:
        inputs = [*primals, *numbers, outputs[1], cotangents[0]]
        return native.run("alignment_backward", inputs, [array.shape for array in primals])

    return forward(scores.reshape(-1, width), emissions.reshape(-1, width))[0]


def _exercise(function: Any) -> list[mx.array]:
    nodes, targets = [[0] * 5 + [1] * 2, [0] * 6 + [-1]], [[0, 0, 0, 1, 1], [0, 0, 0, 0, -1]]
    graphs = Graphs(mx.array(nodes), mx.array(targets))
    return with_gradients(lambda *arrays: function(*arrays, graphs), sample(2, 7, 7), sample(2, 5, 7))


_op = Op("alignment", _reference, _exercise, native=_native)
