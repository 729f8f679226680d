"""Walking a graph, and listing the kernels that Metal would launch for it."""

from collections import Counter
from collections.abc import Sequence

import mlx.core as mx

from .graph import identity, nodes_of
from .kernels import Kernel, encode
from .views import View, views_of


def kernels_of(outputs: Sequence[mx.array]) -> list[Kernel]:
    """For ``mx.eval(outputs)``. Arrays that have values already are taken to be row-contiguous."""
    nodes = nodes_of(outputs)
    readers = Counter(identity(array) for arrays in (outputs, *(node.inputs for node in nodes)) for array in arrays)
    views: dict[int, View] = {}
    private: set[int] = set()  # arrays of this graph that share their memory with no other array that is read
    kernels: list[Kernel] = []
    for node in nodes:
        sources, results = [*map(identity, node.inputs)], [*map(identity, node.outputs)]
        inputs = [views.get(source) or View.fresh(array) for source, array in zip(sources, node.inputs, strict=True)]
        reusable = [source in private and readers[source] == 1 for source in sources]
        if shared := views_of(node, inputs):
            for result, (index, view) in zip(results, shared, strict=True):
                views[result] = view
                if reusable[index] and node.primitive != "Split":
                    private.add(result)
        else:
            own, written = encode(node, inputs, reusable=any(reusable[:1]))
            kernels += own
            views.update(zip(results, written, strict=True))
            if own:
                private.update(results)
    return kernels
