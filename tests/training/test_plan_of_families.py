"""The memory plan of models and objectives with passes of their own, against what a step allocates."""

import mlx.core as mx
import pytest

from mlx_mlm.ops import device
from mlx_mlm.training.plan import MARGIN
from tests.support.bart import make_bart
from tests.support.runs import Job
from tests.support.steps import gradients, ready
from tests.support.xlnet import make_xlnet

_HELD_BEFORE_A_STEP = ("program", "weights", "teacher", "optimizer", "cache")


@pytest.mark.skipif(device.on_gpu(), reason="On a GPU, the peak depends on how much work is queued.")
@pytest.mark.parametrize(
    ("family", "objective"),
    [("bart", "infilling"), ("xlnet", "permutation"), ("mobilebert", "mlm"), ("bert", "tinybert"), ("bert", "minilm")],
)
def test_a_step_allocates_no_more_than_was_planned(family, objective, tiny_of, corpus, tmp_path):
    makers = {"bart": make_bart, "xlnet": make_xlnet}
    model = makers[family](tmp_path / "model") if family in makers else tiny_of(family)
    teacher = model if objective in ("tinybert", "minilm") else None
    run, _, batch = ready(Job(model, corpus, tmp_path), objective=objective, teacher=teacher, max_seq_length=128)
    gradients(run, batch)  # The first step also checks each fast path against its reference.
    device.release_memory()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(gradients(run, batch)[1])
    planned = sum(size for part, size in run.plan.memory.items() if part not in _HELD_BEFORE_A_STEP)
    assert 0 < mx.get_peak_memory() - before <= MARGIN * planned
