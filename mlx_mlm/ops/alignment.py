"""The likelihood of a sequence under a directed acyclic graph, summed over all its alignments to the nodes.

Everything is in log space: an alignment that is very unlikely halfway may still be the most likely at the end.
"""

from typing import Any, NamedTuple

import mlx.core as mx

from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, sample, with_gradients
from mlx_mlm.ops.gradients import custom_function, delay_until

_LOG_ZERO = -1e30  # in place of log 0, whose differences are NaN


class Graphs(NamedTuple):
    """The graph of each of a row's nodes, (rows, nodes), and of each of its targets, (rows, targets), as int32.

    A run of equal numbers is one graph. It has at least as many nodes as targets. If it has one target, it must have
    one node. Padding comes last, and is -1.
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


def _first_and_last(numbers: mx.array) -> tuple[mx.array, mx.array]:
    """Boolean masks of each graph's first element and of its last."""
    padded = mx.pad(numbers, [(0, 0), (1, 1)], constant_values=-1)
    return (numbers >= 0) & (numbers != padded[:, :-2]), (numbers >= 0) & (numbers != padded[:, 2:])


def _reference(scores: mx.array, emissions: mx.array, graphs: Graphs) -> mx.array:
    """One step for each target of a row, graph after graph. The backward pass recomputes each step's matrix."""
    nodes, order = graphs.nodes, mx.arange(graphs.nodes.shape[1])
    later = (nodes[:, :, None] == nodes[:, None]) & (order[:, None] < order)
    scores = mx.where(later, scores, _LOG_ZERO)
    incoming = mx.where(later, scores - mx.logsumexp(scores, axis=2, keepdims=True), _LOG_ZERO).swapaxes(1, 2)
    (first_node, last_node), (first_target, last_target) = _first_and_last(nodes), _first_and_last(graphs.targets)
    same_graph, first_target = graphs.targets[:, :, None] == nodes[:, None], first_target[:, :, None]
    starts = mx.where(same_graph & first_node[:, None], 0.0, _LOG_ZERO)
    ends = same_graph & last_node[:, None] & last_target[:, :, None]
    steps = range(1, emissions.shape[1])

    @custom_function
    def forward(incoming: mx.array, emissions: mx.array) -> list[mx.array]:
        """The losses, and the log-probability of arriving at each node for each target."""
        arrivals = [starts[:, 0]]
        for t in steps:
            onward = mx.logsumexp((arrivals[-1] + emissions[:, t - 1])[:, None] + incoming, axis=2)
            arrivals.append(mx.where(first_target[:, t], starts[:, t], onward))
        stacked = mx.stack(arrivals, axis=1)
        return [-mx.where(ends, stacked + emissions, 0).sum(axis=2), stacked]

    @forward.vjp
    def _(primals: Any, cotangents: Any, outputs: Any) -> list[mx.array]:
        (incoming, emissions), arrivals = primals, outputs[1]
        final, reached = mx.where(ends, -cotangents[0][:, :, None], 0), arrivals + emissions
        gradients, dincoming = [final[:, -1]], mx.zeros_like(incoming)
        for t in reversed(steps):
            (previous,) = delay_until([reached[:, t - 1]], [dincoming, gradients[-1]])  # One step's matrix at a time.
            posterior = mx.exp(mx.minimum(previous[:, None] + incoming - arrivals[:, t, :, None], 0))
            flow = posterior * mx.where(first_target[:, t], 0, gradients[-1])[:, :, None]
            dincoming = dincoming + flow
            gradients.append(flow.sum(axis=1) + final[:, t - 1])
        return [dincoming, mx.stack(gradients[::-1], axis=1)]

    return forward(mx.contiguous(incoming), emissions)[0]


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


def _self_check(function: Any) -> list[mx.array]:
    nodes, targets = [[0] * 5 + [1] * 2, [0] * 6 + [-1]], [[0, 0, 0, 1, 1], [0, 0, 0, 0, -1]]
    graphs = Graphs(mx.array(nodes), mx.array(targets))
    return with_gradients(lambda *arrays: function(*arrays, graphs), sample(2, 7, 7), sample(2, 5, 7))


_op = Op("alignment", _reference, _self_check, native=_native)
