"""A batch of packed documents, and an objective's gradients on it."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_mlm.data.packing import pack
from mlx_mlm.objectives.base import Draw
from tests.data.helpers import documents_of
from tests.support.corpus import lines

DRAW = Draw(3, np.zeros((3, 1), int))


def tokenized(tokenizer, texts):
    return documents_of([e.ids for e in tokenizer.backend.encode_batch(texts, add_special_tokens=False)])


def packed_rows(tokenizer, length=48):
    """Two rows of several documents each, and a row of padding."""
    packed = pack(tokenized(tokenizer, [line for line in lines(40) if len(line) < 90]), tokenizer, length, "documents")
    return packed.take(np.array([0, -1, 1]))


def spans_of(documents):
    """The row and the slice of each document."""
    for row, numbers in enumerate(documents):
        for number in np.unique(numbers[numbers >= 0]):
            places = np.flatnonzero(numbers == number)
            yield row, slice(places[0], places[-1] + 1)


def gradients(objective, batch):
    """The loss of a training step, and its gradient by the name of each parameter."""

    def loss():
        sums = objective.sums(batch.arrays, training=True)
        return sum(sums[name] * weight / batch.counts[name] for name, weight in objective.weights.items())

    value, tree = nn.value_and_grad(objective.model, loss)()
    mx.eval(value, tree)
    return value.item(), {name: np.array(array) for name, array in tree_flatten(tree)}


def assert_same_gradients(ours, model_type, task, reference, prefix=""):
    """Those of our encoder, whose names begin with ``prefix``, against a PyTorch model's."""
    from mlx_mlm.pretrained.families import FAMILIES

    theirs = dict(reference.named_parameters(remove_duplicate=False))
    own = {name.removeprefix(prefix): array for name, array in ours.items() if name.startswith(prefix)}
    assert len(own) == len(list(reference.parameters()))
    for name, array in own.items():
        expected = theirs[FAMILIES[model_type].hf_name(name, task)].grad
        np.testing.assert_allclose(array, expected, atol=2e-5, rtol=1e-3, err_msg=name)
