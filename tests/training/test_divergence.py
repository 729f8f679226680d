"""A run that diverges goes back to its best weights, and a result that is worse than the start is announced."""

import pytest

import mlx_mlm
from mlx_mlm.training.step import Stepper
from tests.support.checkpoints import copy
from tests.support.runs import Job, assert_same_weights, column, metrics

RATE = 3e-3


@pytest.fixture
def job(tiny_bert, corpus, tmp_path):
    return Job(tiny_bert, corpus, tmp_path, steps=12, eval_every=3, schedule="constant", warmup=0, learning_rate=RATE)


@pytest.fixture
def ruin(monkeypatch):
    """Take one step at a huge rate."""

    def at(number, real=Stepper.__call__):
        def step(self, batch, rate, state):
            return real(self, batch, 3.0 if state.step + 1 == number else rate, state)

        monkeypatch.setattr(Stepper, "__call__", step)

    return at


def held_out(folder):
    return {entry["step"]: entry["eval_loss"] for entry in metrics(folder) if "eval_loss" in entry}


@pytest.mark.parametrize("options", [{}, {"objective": "electra"}, {"eval_every": None}])
def test_a_rate_that_is_far_too_high_is_lowered_and_the_model_still_learns(job, options, caplog):
    result = job(learning_rate=3, **options)
    assert caplog.text.count("Training diverged") == 1
    assert "before training" in caplog.text and "worse than" not in caplog.text
    assert result.steps == 12 and result.after["loss"] < result.before["loss"]
    last_rate = column(result.output, "learning_rate")[-1]
    assert last_rate <= 5e-3 and f"3, then {last_rate:.2g} after" in (result.output / "README.md").read_text()


def test_the_run_goes_on_from_the_best_checkpoint_and_resumes_exactly(job, ruin, caplog, tmp_path):
    ruin(7)
    result = job(save_every=1)
    losses = held_out(result.output)
    assert "at step 6" in caplog.text
    assert losses[12] < losses[6] < losses[0] < losses[9]
    rates = column(result.output, "learning_rate")
    assert rates[:9] == [RATE] * 9 and 0 < max(rates[9:]) <= RATE / 4
    for step in (9, 11):
        job.halted(step, f"lost-{step}", save_every=1)
        job(f"lost-{step}", save_every=1, resume=True)
        assert_same_weights(result.output, tmp_path / f"lost-{step}")


def test_after_a_divergence_in_the_last_steps_the_best_model_is_the_result(job, ruin, caplog):
    ruin(10)
    result = job()
    assert "the result is the model of step 9" in caplog.text
    assert (result.result_step, result.after["loss"]) == (9, held_out(result.output)[9])


@pytest.mark.parametrize("options", [{"recover": False}, {"eval_every": 0}])
def test_a_model_that_is_worse_than_the_start_comes_with_a_warning(job, options, caplog):
    result = job(learning_rate=3, **options)
    assert result.after["loss"] > result.before["loss"]
    assert "worse than the one that the run began with" in caplog.text
    assert set(column(result.output, "learning_rate")) == {3}


@pytest.mark.parametrize("rate", [RATE, 3])
def test_without_held_out_text_the_training_loss_decides_the_warning(job, rate, caplog):
    job(learning_rate=rate, valid_fraction=0)
    assert ("may be worse than" in caplog.text) == (rate == 3)


def test_patience_counts_only_the_usual_evaluations(job, ruin):
    usual = held_out(job("usual", eval_every=None, patience=20).output)
    ruin(1)
    assert held_out(job(eval_every=None, patience=20).output).keys() == usual.keys()


def test_a_run_that_cannot_go_back_to_a_moved_model_says_how_to_go_on(job, tiny_bert, tmp_path):
    base = copy(tiny_bert, tmp_path / "base")
    output = job.halted(2, model=base, learning_rate=3, save_every=1)
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(mlx_mlm.MlxMlmError, match=r"diverged.*--resume --model"):
        mlx_mlm.train(output=output, resume=True)
    result = mlx_mlm.train(output=output, resume=True, model=moved)
    assert result.after["loss"] < result.before["loss"]


def test_overfitting_is_not_taken_for_divergence(tiny_bert, tmp_path, caplog):
    rows = [f"{word} the river,{label}" for word, label in (("near", "a"), ("far from", "b"))]
    (tmp_path / "train.csv").write_text("\n".join(["text,label", *rows * 4]))
    (tmp_path / "valid.csv").write_text("text,label\nnear the river .,b\nfar from the river .,a\n")
    data = {"data": tmp_path / "train.csv", "valid_data": tmp_path / "valid.csv", "output": tmp_path / "run"}
    result = mlx_mlm.finetune("classify", model=tiny_bert, steps=40, eval_every=10, learning_rate=5e-3, **data)
    assert result.after["loss"] > 2 * result.before["loss"]
    assert "diverged" not in caplog.text
