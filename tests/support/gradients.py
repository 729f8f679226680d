"""A whole masked LM against the same in transformers."""

import mlx.core as mx
import numpy as np
import torch
from mlx.utils import tree_flatten

from mlx_mlm.models.inputs import Inputs
from mlx_mlm.pretrained.families import FAMILIES


def assert_same_logits_and_gradients(pretrained, reference, ids, tolerance=1e-4):
    """We pack the rows of ``ids`` into one and compute every third token. Errors are relative to the largest value."""
    model, chosen = pretrained.model, np.arange(ids.size) % 3 == 1
    inputs = Inputs.of(ids.reshape(1, -1), np.arange(ids.size)[None] // ids.shape[1], chosen[None])
    targets = ids.reshape(-1)[::-1][chosen]
    expected = reference(torch.tensor(ids)).logits.flatten(0, 1)[chosen]
    torch.nn.functional.cross_entropy(expected, torch.tensor(targets)).backward()

    def loss(parameters):
        model.update(parameters)
        logits = model.logits(inputs)
        return (mx.logsumexp(logits, axis=1) - logits[mx.arange(len(targets)), mx.array(targets)]).mean(), logits

    (_, logits), gradients = mx.value_and_grad(loss)(model.trainable_parameters())
    np.testing.assert_allclose(logits, expected.detach(), atol=tolerance * expected.abs().max().item())
    names = FAMILIES[pretrained.config.model_type].hf_name
    theirs = {name: reference.get_parameter(names(name)) for name, _ in tree_flatten(gradients)}
    theirs["head.bias"] = reference.get_output_embeddings().bias  # Of two output biases, the one that it applies.
    assert {*map(id, theirs.values())} == {id(value) for value in reference.parameters() if value.grad is not None}
    for name, gradient in tree_flatten(gradients):
        wanted = theirs[name].grad
        np.testing.assert_allclose(gradient, wanted, atol=1e-6 + tolerance * wanted.abs().max().item(), err_msg=name)
