import json
import math

import mlx.core as mx
import numpy as np
import pytest

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.objectives.mlm import MaskedLanguageModelling
from mlx_mlm.training.loop import Loop
from mlx_mlm.training.step import Stepper
from tests.support.checkpoints import copy, our_logits, read_tensors, their_logits, write_tensors
from tests.support.runs import Job, assert_same_weights, checkpoints, column, contents, history, metrics, weights


@pytest.fixture
def job(tiny_bert, corpus, tmp_path):
    return Job(tiny_bert, corpus, tmp_path)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_a_run_learns_and_transformers_loads_the_result(job, tiny_of, corpus, family):
    heard = []
    result = job(model=tiny_of(family), steps=40, learning_rate=1e-2, eval_every=20, callback=heard.append)
    assert result.after["loss"] < result.before["loss"] - 1
    np.testing.assert_allclose(our_logits(mlx_mlm.load(result.output)), their_logits(result.output), atol=1e-4)
    assert heard == metrics(result.output)
    assert [step for step, evaluation in history(result.output) if evaluation] == [0, 20, 40]
    last = heard[-2]
    assert (last["step"], last["tokens"], last["seconds"]) == (40, result.tokens, result.seconds)
    assert f"{result.after['loss']:.4f}" in (result.output / "README.md").read_text()
    assert json.loads((result.output / "run.json").read_text())["result"]["after"] == result.after


@pytest.mark.usefixtures("in_float32")
def test_held_out_figures_are_those_of_eval(job, tiny_bert, tmp_path):
    valid = tmp_path / "valid.txt"
    valid.write_text("".join(f"The cat sat on the mat for {hours} hours.\n" for hours in range(30)))
    result = job(valid_data=valid)
    for model, reported in ((tiny_bert, result.before), (result.output, result.after)):
        assert mlx_mlm.evaluate(valid, model=model, max_seq_length=32).loss == pytest.approx(reported["loss"], 1e-5)


@pytest.mark.parametrize("ramp", [0, 0.5])
def test_an_epoch_sees_each_token_once_and_its_short_last_step_is_saved(job, tmp_path, ramp):
    data = tmp_path / "lines.txt"
    data.write_text("".join(f"the cat {letter} sat\n" for letter in "abcdefghijklmnopqrstuvw"))
    options = {"steps": None, "epochs": 2, "packing": "none", "valid_fraction": 0, "micro_batch_size": 3}
    result = job(data=data, batch_size=5, batch_ramp=ramp, **options)
    assert result.tokens == 2 * 23 * 6
    assert column(result.output, "rows") == ([1, 2, 3, 4, 5, 5, 5, 5, 5, 5, 5, 1] if ramp else [5] * 9 + [1])
    assert checkpoints(result.output) == [result.steps]
    assert (result.before, result.after, result.stopped_early) == (None, None, False)


@pytest.mark.usefixtures("in_float32")
def test_the_ramp_does_not_depend_on_the_micro_batch_size(job):
    whole, split = (job(str(size), batch_size=6, batch_ramp=0.5, micro_batch_size=size).output for size in (6, 2))
    assert column(whole, "rows") == column(split, "rows") == [2, 4, 6, 6, 6, 6]
    assert column(whole, "loss") == pytest.approx(column(split, "loss"), abs=1e-4)


def test_the_objective_is_told_how_far_the_run_has_come(job, monkeypatch):
    seen, real = [], MaskedLanguageModelling.batch
    monkeypatch.setattr(MaskedLanguageModelling, "batch", lambda *args: (seen.append(args[2].progress), real(*args))[1])
    job(steps=5, valid_fraction=0)
    assert seen[-5:] == [0, 0.25, 0.5, 0.75, 1]


def test_neither_evaluation_nor_global_generators_change_what_is_learned(job):
    def disturb(entry):
        mx.random.seed(entry["step"])
        np.random.seed(entry["step"])

    plain, disturbed = job("plain"), job("disturbed", eval_every=1, callback=disturb)
    assert_same_weights(plain.output, disturbed.output)
    assert job("seeded", seed=1).after != plain.after


def test_a_corpus_of_one_word_trains_with_finite_losses(job, tmp_path):
    (tmp_path / "hi.txt").write_text("cat\n")
    result = job(data=tmp_path / "hi.txt", batch_size=1)
    assert all(map(math.isfinite, column(result.output, "loss")))
    assert not column(result.output, "skipped")


def test_a_row_of_unknown_words_is_passed_over_but_a_corpus_of_them_is_refused(job, tmp_path):
    data = tmp_path / "mixed.txt"
    data.write_text("日本\n語\n字字字\nthe cat sat\n", encoding="utf-8")
    result = job(data=data, steps=4, batch_size=1, packing="none", valid_fraction=0)
    assert (result.steps, len(column(result.output, "skipped"))) == (4, 3)
    data.write_text("日本\n語\n", encoding="utf-8")
    with pytest.raises(MlxMlmError, match="No word of this text is in the vocabulary"):
        job("other", data=data)


@pytest.mark.parametrize(("fraction", "named"), [(0, "loss was not finite from step 1 to step 3"), (0.1, "at step 0")])
@pytest.mark.usefixtures("in_float32")
def test_damaged_weights_stop_the_run(job, tiny_bert, tmp_path, fraction, named):
    model = copy(tiny_bert, tmp_path / "model")
    tensors = read_tensors(model)
    tensors["bert.encoder.layer.0.output.dense.weight"][0, 0] = math.nan
    write_tensors(model, tensors)
    with pytest.raises(MlxMlmError, match=f"{named}.*weights are damaged"):
        job(model=model, valid_fraction=fraction)
    assert not (tmp_path / "run" / "model.safetensors").exists()


def spoil(monkeypatch, calls):
    """Put a NaN in the gradient of those steps."""
    real, count = Stepper.__init__, iter(range(1, 1000))

    def init(self, *args):
        real(self, *args)
        average = self.cluster.average
        self.cluster.average = lambda arrays: average(
            arrays | ({name: arrays[name] * math.nan for name in list(arrays)[:1]} if next(count) in calls else {})
        )

    monkeypatch.setattr(Stepper, "__init__", init)


def test_a_non_finite_gradient_is_skipped_and_never_reaches_the_weights(job, monkeypatch, caplog):
    spoil(monkeypatch, {3, 4, 6})
    folder = job(steps=6, save_every=1, keep_checkpoints=9).output
    assert [entry["step"] for entry in metrics(folder) if entry.get("skipped")] == [3, 4, 6]
    assert column(folder, "grad_norm")[2] is None
    assert "The gradient of step 3 is not finite" in caplog.text
    assert_same_weights(folder, folder / "checkpoints" / "step-0000005")


def test_a_lasting_one_stops_the_run_and_keeps_the_last_good_checkpoint(job, monkeypatch, tmp_path):
    spoil(monkeypatch, {3, 4, 5})
    with pytest.raises(MlxMlmError, match=r"gradient was not finite from step 3 to step 5.*lower --learning-rate"):
        job(save_every=1, keep_checkpoints=1)
    assert checkpoints(tmp_path / "run") == [2]
    assert all(np.isfinite(array).all() for array in weights(tmp_path / "run/checkpoints/step-0000002").values())


@pytest.fixture
def valley(monkeypatch):
    """Held-out loss is lowest at step 2, and dips again at step 4."""
    losses, real = [9, 5, 1, 4, 3, 6, 7, 8, 8, 8], Loop.evaluate

    def evaluate(self):
        with monkeypatch.context() as patch:
            patch.setattr(self.run.objective, "metrics", lambda *_: {"loss": losses[self.state.step], "accuracy": 0.5})
            real(self)

    monkeypatch.setattr(Loop, "evaluate", evaluate)


def test_patience_stops_a_run_and_the_best_checkpoint_can_be_the_result(job, valley):
    options = {"steps": 9, "eval_every": 1, "patience": 3, "keep_checkpoints": 1, "resume": True}
    job.halted(4, save_every=1, **options)
    result = job(keep_best=True, **options)
    assert (result.steps, result.result_step, result.stopped_early, result.after["loss"]) == (5, 2, True, 1)
    assert checkpoints(result.output) == [2, 5]
    assert_same_weights(result.output, result.output / "checkpoints/step-0000002")

    last = job(keep_best=False, **options)
    assert (last.steps, last.result_step, last.after["loss"]) == (5, 5, 6)
    assert_same_weights(last.output, last.output / "checkpoints/step-0000005")

    (result.output / "checkpoints/step-0000002/model.safetensors").unlink()
    with pytest.raises(MlxMlmError, match=r"best checkpoint is lost.*--resume --no-keep-best"):
        job(keep_best=True, **options)


def test_a_dry_run_predicts_the_steps_and_writes_nothing(job, tmp_path):
    options = {"steps": None, "epochs": 0.1, "batch_ramp": 0.3}
    estimate = job("new/run", dry_run=True, **options).estimate
    assert not (tmp_path / "new").exists()
    result = job(**options)
    assert (estimate.steps, result.estimate) == (result.steps, None)
    assert estimate.seconds == estimate.steps * estimate.step_seconds > 0
    assert "dry_run" not in json.loads((result.output / "run.json").read_text())["settings"]

    before = contents(result.output)
    assert job(dry_run=True).estimate.steps == job(dry_run=True, overwrite=True).estimate.steps == 6
    assert job(dry_run=True, resume=True, steps=100, batch_ramp=0.3).estimate.steps == 100 - result.steps
    assert contents(result.output) == before
