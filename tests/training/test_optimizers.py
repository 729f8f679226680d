from contextlib import nullcontext

import mlx.core as mx
import numpy as np
import pytest

from mlx_mlm.ops.dispatch import OPS, backend, reference_path
from mlx_mlm.training.optimizers import OPTIMIZERS

BETAS, EPS, PEAK = (0.9, 0.98), 1e-6, 0.02
RNG = np.random.default_rng(0)
START = {"matrix": RNG.normal(size=(300, 130)), "vector": RNG.normal(size=7)}
# The spikes are what StableAdamW is for. Most of the matrix has no gradient at first, like an embedding table.
GRADIENTS = [{name: size * RNG.normal(size=x.shape) for name, x in START.items()} for size in (1, 1, 0.1, 1, 1, 30, 1)]
GRADIENTS[0]["matrix"][50:] = 0
RATES = [PEAK * (1 - step / 8) for step in range(len(GRADIENTS))]


@pytest.fixture(params=[nullcontext, reference_path], ids=["fast", "reference"], autouse=True)
def _either_path(request):
    with request.param():
        yield


def ours(name, decay, steps=None):
    def arrays(values, factor=1):
        return {key: mx.array((factor * value).astype(np.float32)) for key, value in values.items()}

    parameters = arrays(START)
    optimizer = OPTIMIZERS[name](parameters, betas=BETAS, eps=EPS, weight_decay=decay, peak_rate=PEAK)
    for step, (gradients, rate) in enumerate(zip(GRADIENTS[:steps], RATES, strict=False), 1):
        parameters = optimizer.update(parameters, arrays(gradients, 4), step=step, learning_rate=rate, scale=0.25)
    return {key: np.array(value) for key, value in parameters.items()}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_first_step_moves_a_weight_by_the_learning_rate(name):
    optimizer = OPTIMIZERS[name]({"w": mx.zeros(1)}, betas=(0.9, 0.999), eps=1e-8, weight_decay=0)
    moved = optimizer.update({"w": mx.zeros(1)}, {"w": mx.ones(1)}, step=1, learning_rate=1, scale=1)
    assert moved["w"].item() == pytest.approx(-1, abs=1e-5)


def test_adamw_is_pytorchs_with_no_decay_of_vectors():
    import torch

    tensors = {name: torch.tensor(value) for name, value in START.items()}
    groups = [{"params": [tensor], "weight_decay": 0.3 * (tensor.ndim > 1)} for tensor in tensors.values()]
    optimizer = torch.optim.AdamW(groups, betas=BETAS, eps=EPS)
    for gradients, rate in zip(GRADIENTS, RATES, strict=True):
        for group, name in zip(optimizer.param_groups, tensors, strict=True):
            group["lr"], tensors[name].grad = rate, torch.tensor(gradients[name])
        optimizer.step()
    for name, value in ours("adamw", 0.3).items():
        np.testing.assert_allclose(value, tensors[name].numpy(), atol=5e-6)


def test_stable_adamw_follows_its_definition():
    cuts = []
    for name, value in ours("stable-adamw", 1e-3).items():
        weight, mean, square = START[name], 0, 0
        for step, (gradients, rate) in enumerate(zip(GRADIENTS, RATES, strict=True), 1):
            g = gradients[name]
            mean, square = BETAS[0] * mean + (1 - BETAS[0]) * g, BETAS[1] * square + (1 - BETAS[1]) * g**2
            m, v = mean / (1 - BETAS[0] ** step), square / (1 - BETAS[1] ** step)
            cuts.append(max(1, np.sqrt(np.mean(g**2 / np.maximum(v, EPS**2)))))
            own = rate / cuts[-1]
            weight = weight * (1 - 1e-3 * (g.ndim > 1) * own / PEAK) - own * m / (np.sqrt(v) + EPS)
        np.testing.assert_allclose(value, weight, atol=5e-6)
    assert min(cuts) == 1 < 2 < max(cuts)
    if backend() == "native":
        assert OPS["stable_adamw"].choices["native"].path == "native"


def test_without_decay_its_first_step_is_adams():
    for name, value in ours("stable-adamw", 0, steps=1).items():
        np.testing.assert_allclose(value, ours("adamw", 0, steps=1)[name], atol=1e-6)


def test_adamws_usual_decay_draws_a_warning_from_stable_adamw(caplog):
    ours("stable-adamw", 0.01, steps=1)
    assert "soon erases a model" in caplog.text
