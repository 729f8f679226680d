import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training.checkpoints import State
from mlx_mlm.training.timeline import SCHEDULES, Timeline


def walk(state=None, rows=1000, **options):
    """The rate, as a share of the peak, and the pace of each step that is left."""
    state, chosen = state or State(), TrainSettings(data=("text",), learning_rate=1, **options)
    sizes = {"batch_size": chosen.batch_size or 16, "model_bytes": 0, "trained_bytes": 0}
    timeline, steps = Timeline(chosen, state, rows=rows, began=0, **sizes), []
    paces = timeline.paces()
    while state.progress < 1:
        pace = next(paces)
        steps.append((timeline.learning_rate(), pace._replace(rows=min(pace.rows, timeline.total_rows - state.rows))))
        state.step, state.rows = state.step + 1, state.rows + steps[-1][1].rows
        timeline.advance(1)
    return steps


def their_rates(schedule, total, warm):
    import torch
    import transformers

    name, extra = {
        "constant": ("constant_with_warmup", {}),
        "wsd": ("warmup_stable_decay", {"num_decay_steps": 30, "decay_type": "linear"}),
        "wsd-sqrt": ("warmup_stable_decay", {"num_decay_steps": 30, "decay_type": "1-sqrt"}),
    }.get(schedule, (schedule, {}))
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler = transformers.get_scheduler(name, optimizer, warm, total, scheduler_specific_kwargs=extra)
    return [scheduler.lr_lambdas[0](step) for step in range(total)]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("warmup", "warm"), [(0, 0), (1, 1), (12, 12), (0.07, 7), (0.055, 6)])
def test_rates_are_those_of_transformers_with_the_warm_up_one_step_ahead(schedule, warmup, warm):
    theirs = their_rates(schedule, 100, warm)
    if schedule == "wsd-sqrt":
        theirs[warm:] = [0.001 + 0.999 * rate for rate in theirs[warm:]]
    ours = [rate for rate, _ in walk(steps=100, schedule=schedule, warmup=warmup, decay=0.3)]
    assert ours == pytest.approx(theirs[1 : warm + 1] + theirs[warm:], abs=1e-7)


def test_the_square_root_decay_starts_at_the_peak_and_ends_at_a_thousandth_of_it():
    rates = [rate for rate, _ in walk(steps=2000, schedule="wsd-sqrt", warmup=0, decay=1)]
    assert (rates[0], rates[-1]) == (1, pytest.approx(0.001, abs=3e-4))


@given(st.sampled_from(list(SCHEDULES)), st.integers(1, 30), st.floats(0, 50), st.floats(0.01, 1))
@settings(derandomize=True, deadline=None)
def test_no_step_has_a_rate_of_zero_or_above_the_peak(schedule, steps, warmup, decay):
    rates = [rate for rate, _ in walk(steps=steps, schedule=schedule, warmup=warmup, decay=decay)]
    assert len(rates) == steps
    assert all(0 < rate <= 1 for rate in rates)


@given(st.integers(1, 200), st.integers(1, 20), st.floats(0, 1), st.floats(0.1, 3), st.floats(0, 1))
@settings(derandomize=True, deadline=None)
def test_a_ramp_covers_the_epochs_exactly_and_continues_from_any_step(rows, batch_size, ramp, epochs, place):
    options = {"rows": rows, "batch_size": batch_size, "batch_ramp": ramp, "epochs": epochs}
    steps = walk(**options)
    sizes = [pace.rows for _, pace in steps]
    assert sum(sizes) == max(1, math.ceil(epochs * rows - 5e-8))
    assert min(sizes) >= 1
    assert sizes[:-1] == sorted(sizes[:-1])
    assert set(sizes[math.ceil(ramp * len(sizes)) : -1]) <= {batch_size}
    assert (steps[0][1].progress, steps[-1][1].progress) == (0, len(steps) > 1)
    done = round(place * len(steps))
    assert walk(State(step=done, rows=sum(sizes[:done])), **options) == steps[done:]


@pytest.mark.parametrize("resumed_at", [0, 4])
def test_the_time_left_leaves_out_the_step_that_compiles(resumed_at, monkeypatch):
    monkeypatch.setattr("mlx_mlm.training.timeline.clock", lambda: 0)
    state, chosen = State(step=resumed_at), TrainSettings(data=("text",), steps=resumed_at + 4)
    timeline, left = Timeline(chosen, state, rows=1000, batch_size=4, model_bytes=0, trained_bytes=0, began=0), []
    for seconds in (60, 2, 2, 2):
        state.step += 1
        timeline.advance(seconds)
        left.append(timeline.seconds_left())
    assert left == [None, 4, 2, 0]
