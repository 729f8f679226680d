"""Rows of logits, and what PyTorch makes of them in float64."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np
import torch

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
