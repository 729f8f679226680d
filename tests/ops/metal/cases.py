"""Inputs for the masked loss and its kernel, and what PyTorch makes of them in float64."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np
import torch

from mlx_mlm import Targets, masked_loss
from mlx_mlm.ops.metal.loss_rows import loss_rows

# Half a unit in the last place for the 16-bit types: the gradient is rounded once, at the end.
ROUNDING = {mx.float32: 0.0, mx.float16: 2.0**-11, mx.bfloat16: 2.0**-8}


def to_numpy(array):
    return np.array(array.astype(mx.float32))


@dataclass
class Rows:
    logits: np.ndarray
    bias: np.ndarray
    ids: np.ndarray
    weights: np.ndarray
    dtype: mx.Dtype

    @classmethod
    def random(cls, rows, size, dtype=mx.float32):
        rng = np.random.default_rng([rows, size])
        logits, bias = 3 * rng.normal(size=(rows, size)), rng.normal(size=size)
        return cls(logits, bias, rng.integers(size, size=rows), rng.uniform(0.25, 2, rows), dtype)

    def arrays(self):
        logits, bias, weights = (mx.array(x.astype(np.float32)) for x in (self.logits, self.bias, self.weights))
        return logits.astype(self.dtype), bias, mx.array(self.ids.astype(np.int32)), weights

    def run(self, smoothing=0.0):
        losses, predictions, gradients = loss_rows(*self.arrays(), smoothing, True)
        assert (losses.dtype, predictions.dtype, gradients.dtype) == (mx.float32, mx.int32, self.dtype)
        return np.array(losses), np.array(predictions), to_numpy(gradients)

    def assert_match_pytorch(self, smoothing=0.0, broken=()):
        """``broken`` lists the rows that must come out as NaN."""
        losses, predictions, gradients = self.run(smoothing)
        broken, idle = np.isin(np.arange(len(self.ids)), broken), self.weights == 0
        assert np.isnan(losses[broken]).all() and np.isnan(gradients[broken]).all()
        assert (losses[idle] == 0).all() and (predictions[idle] == -1).all() and (gradients[idle] == 0).all()

        live = ~broken & ~idle
        logits, bias, _, _ = self.arrays()
        scores = torch.tensor((to_numpy(logits) + to_numpy(bias))[live], dtype=torch.float64, requires_grad=True)
        ids, weights = torch.tensor(self.ids[live]), torch.tensor(self.weights[live])
        wanted = torch.nn.functional.cross_entropy(scores, ids, reduction="none", label_smoothing=smoothing)
        wanted.backward(weights)
        np.testing.assert_allclose(losses[live], wanted.detach(), rtol=5e-6, atol=5e-6)
        np.testing.assert_array_equal(predictions[live], scores.detach().numpy().argmax(axis=1))
        # Where a probability nearly cancels what is wanted of it, the error is that of the larger term.
        error = np.abs(gradients[live] - scores.grad.numpy())
        terms = weights[:, None] * (scores.detach().softmax(1) + smoothing / scores.shape[1])
        smallest = 2.0**-25 if self.dtype == mx.float16 else 1e-30
        allowed = (ROUNDING[self.dtype] + 1e-6) * scores.grad.abs() + 3e-5 * terms + smallest
        np.testing.assert_array_less(error, allowed.numpy())


@dataclass
class Problem:
    """Arguments of the public op. As in training, only the hidden states may be in 16 bits."""

    hidden: mx.array
    vocabulary: mx.array
    bias: mx.array | None
    ids: np.ndarray
    weights: np.ndarray

    # The loss is scaled before it is differentiated, so that a vjp that ignores its cotangent fails.
    SCALE = 0.37

    @classmethod
    def random(cls, rows, size, dtype=mx.float32, width=8):
        rng = np.random.default_rng([rows, size])
        # Small multiples of 1/4 give logits that every dtype holds exactly, so predictions cannot differ by rounding.
        hidden, vocabulary = (rng.integers(-4, 5, (count, width)) / 4 for count in (rows, size))
        bias = rng.normal(size=size)
        best = (hidden @ vocabulary.T + bias).argmax(axis=1)
        ids = np.where(np.arange(rows) % 2, rng.integers(size, size=rows), best)
        arrays = mx.array(hidden, dtype), mx.array(vocabulary, mx.float32), mx.array(bias, mx.float32)
        return cls(*arrays, ids, rng.uniform(0.25, 2, rows))

    def primals(self):
        return [array for array in (self.hidden, self.vocabulary, self.bias) if array is not None]

    def targets(self):
        return Targets(mx.array(self.ids), mx.array(self.weights, mx.float32))

    def run(self, transform=lambda function: function, **options):
        """The sums, then a gradient for each of ``primals``."""

        def scaled(primals, ids, weights):
            hidden, vocabulary, bias = [*primals, None][:3]
            sums = masked_loss(hidden, vocabulary, bias, Targets(ids, weights), **options)
            return self.SCALE * sums.loss, list(sums)

        (_, sums), gradients = transform(mx.value_and_grad(scaled))(self.primals(), *self.targets())
        return sums, gradients

    def pytorch(self, smoothing=0.0):
        """Each row's loss and prediction, and the gradients that ``run`` should give."""
        primals = [torch.tensor(to_numpy(array), dtype=torch.float64, requires_grad=True) for array in self.primals()]
        logits = torch.nn.functional.linear(*primals)
        ids = torch.tensor(np.where(self.weights == 0, -100, self.ids))
        losses = torch.nn.functional.cross_entropy(logits, ids, reduction="none", label_smoothing=smoothing)
        losses.backward(self.SCALE * torch.tensor(self.weights))
        return losses.detach().numpy(), logits.detach().numpy().argmax(axis=1), [p.grad.numpy() for p in primals]

    def assert_match_pytorch(self, **options):
        sums, gradients = self.run(**options)
        losses, predictions, wanted = self.pytorch(options.get("label_smoothing", 0.0))
        assert [(total.shape, total.dtype) for total in sums] == [((), mx.float32)] * 3
        totals = losses @ self.weights, (predictions == self.ids) @ self.weights, self.weights.sum()
        np.testing.assert_allclose([total.item() for total in sums], totals, rtol=1e-5, atol=1e-5)
        for got, expected, primal in zip(gradients, wanted, self.primals(), strict=True):
            assert (got.shape, got.dtype) == (primal.shape, primal.dtype)
            allowed = (2e-5 + 4 * ROUNDING[self.hidden.dtype]) * np.abs(expected).max()
            np.testing.assert_allclose(to_numpy(got), expected, rtol=0, atol=allowed)
