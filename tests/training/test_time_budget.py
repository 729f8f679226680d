"""The clock here moves only when the run does something, by what that is said to cost."""

import itertools
import types
from collections.abc import Iterator

import pytest

from mlx_mlm import MlxMlmError
from mlx_mlm.objectives.mlm import MaskedLanguageModelling
from mlx_mlm.training import loop, timeline
from mlx_mlm.training.checkpoints import Checkpoints
from mlx_mlm.training.step import Stepper
from tests.support.runs import Job, checkpoints, column, history


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, steps=itertools.repeat(10.0), evaluation=5.0, save=2.0)

    def charge(owner, name, cost):
        real = getattr(owner, name)

        def charged(*args):
            seconds = cost()
            clock.now += next(seconds) if isinstance(seconds, Iterator) else seconds
            return real(*args)

        monkeypatch.setattr(owner, name, charged)

    monkeypatch.setattr(timeline, "clock", lambda: clock.now)
    charge(Stepper, "__call__", lambda: clock.steps)
    charge(loop, "total_over", lambda: clock.evaluation)
    charge(Checkpoints, "write", lambda: clock.save)
    return clock


@pytest.fixture
def job(tiny_bert, corpus, tmp_path, clock):
    return Job(tiny_bert, corpus, tmp_path, steps=None, time="5m", warmup=0.2, batch_size=2, valid_fraction=0.02)


def assert_warmed_and_annealed(folder):
    rates = [rate / 3e-3 for rate in column(folder, "learning_rate")]
    peak = rates.index(max(rates))
    assert 0 < rates[0] < rates[1] < 0.5 < 0.85 < rates[peak] <= 1
    assert rates[peak:] == sorted(rates[peak:], reverse=True)
    assert 0 < rates[-1] < 0.15


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([10], {}),
        ([80, 5], {"schedule": "wsd-sqrt", "decay": 0.5}),
        ([5] * 15 + [15], {"schedule": "cosine"}),
        ([20] * 4 + [6], {}),
        ([6], {"warmup": 5}),
    ],
    ids=["steady", "slow to compile", "slowing", "quickening", "warm-up in steps"],
)
def test_a_run_fills_its_budget_and_ends_annealed_and_saved(job, clock, steps, options):
    clock.steps = itertools.chain(steps, itertools.repeat(steps[-1]))
    result = job(**options)
    assert 300 - 2 * steps[-1] - 7 < clock.now <= 300
    assert_warmed_and_annealed(result.output)
    assert (checkpoints(result.output)[-1], result.stopped_early) == (result.steps, False)


@pytest.mark.parametrize("budget", [230, 250, 270])
def test_slow_evaluations_and_saves_do_not_overrun_it(job, clock, budget):
    clock.evaluation, clock.save = 30.0, 20.0
    result = job(time=f"{budget}s", eval_every=2, save_every=1)
    assert clock.now <= budget
    assert history(result.output)[-1] == (result.steps, True)


@pytest.mark.parametrize("stall", [150, 36_000])
@pytest.mark.parametrize(
    ("where", "which"),
    [
        *(("steps", which) for which in ([1], [2], [9], [9, 10], [26])),
        *(("evaluation", which) for which in ([1], [2])),
        ("save", [1]),
    ],
)
def test_a_stall_neither_sets_the_pace_nor_cuts_the_schedule_short(job, clock, where, which, stall):
    costs = {"steps": 8.0, "evaluation": 5.0, "save": 2.0}
    for name, cost in costs.items():
        stalled = which if name == where else []
        setattr(clock, name, iter([cost + stall * (number in stalled) for number in range(1, 100)]))
    result = job(eval_every=12, save_every=10, schedule="linear", report_examples=0)
    assert_warmed_and_annealed(result.output)
    assert result.steps >= 19
    assert clock.now <= 300 + stall * len(which)


def test_a_stall_that_leaves_enough_time_does_not_move_the_end(job, clock):
    clock.steps = itertools.chain([4.0] * 5, [150.0], itertools.repeat(4.0))
    result = job()
    assert 285 < clock.now <= 300
    assert 0 < column(result.output, "learning_rate")[-1] < 0.2 * 3e-3


def test_a_resumed_run_gets_what_was_left_however_long_the_pause(job, clock):
    job.halted(11, save_every=10)
    clock.now = 10_000.0
    result = job(resume=True)
    assert 170 < clock.now - 10_000 <= 300 - 105
    assert_warmed_and_annealed(result.output)
    assert job(resume=True).steps == result.steps


def test_a_budget_can_be_extended_even_if_the_extension_is_killed_at_once(job, clock):
    steps = job(time="100s").steps
    with pytest.raises(MlxMlmError, match="past --time 1m already"):
        job(time="1m", resume=True)
    job.halted(steps + 1, time="200s", resume=True)
    assert job(time=None, resume=True).steps >= steps + 8


def test_a_budget_that_leaves_no_time_is_refused(job):
    with pytest.raises(MlxMlmError, match="--time 10s leaves no time to train"):
        job(time="10s")


def test_the_ramp_and_the_objective_follow_the_clock(job, monkeypatch):
    seen, real = [], MaskedLanguageModelling.batch
    monkeypatch.setattr(MaskedLanguageModelling, "batch", lambda *args: (seen.append(args[2].progress), real(*args))[1])
    result = job(batch_size=8, batch_ramp=0.5, valid_fraction=0)
    rows = column(result.output, "rows")
    assert (rows, rows[0], rows[-1]) == (sorted(rows), 1, 8)
    assert 0.4 < rows.index(8) / len(rows) < 0.6
    used = seen[-result.steps - 1 : -1]  # One more batch was made ahead, and never needed.
    assert (used, used[0], used[-1]) == (sorted(used), 0, pytest.approx(1, abs=0.02))


def test_checkpoints_come_every_ten_minutes_by_default(job, clock):
    clock.steps = itertools.repeat(130.0)
    assert checkpoints(job(time=None, steps=12, keep_checkpoints=9).output) == [5, 10, 12]


def test_a_dry_run_leaves_compiling_out_of_its_estimate(job, clock):
    clock.steps = itertools.chain([4.0], itertools.repeat(2.0))
    estimate = job(dry_run=True).estimate
    assert (estimate.step_seconds, estimate.steps) == (2, 148)
