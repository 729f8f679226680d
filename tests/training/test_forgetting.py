import dataclasses
import json
import logging

import pytest
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm.cli import main
from mlx_mlm.data import general as sample
from mlx_mlm.training import forgetting, timeline
from mlx_mlm.training.step import Stepper
from tests.support.runs import Job, assert_same_weights


@pytest.fixture(scope="module")
def general(tmp_path_factory):
    path = tmp_path_factory.mktemp("general") / "general.txt"
    path.write_text("\n".join(f"quizzing {number} jumpy oxbow" for number in range(20)))
    return path


@pytest.fixture
def job(tiny_bert, corpus, tmp_path, general):
    return Job(tiny_bert, corpus, tmp_path, general_data=general, valid_fraction=0.01, dtype="float32")


@pytest.fixture
def covered(monkeypatch):
    """The tiny vocabularies spell most words in letters."""
    monkeypatch.setattr(sample, "MAX_TOKENS_PER_WORD", 100)


def figures(change):
    parts = (change.before, change.after, change.loss_change, change.accuracy_change)
    return [value for part in parts for value in dataclasses.astuple(part)]


def test_a_run_gives_the_figures_of_compare_across_a_resume_and_learns_the_same(job, tiny_bert, general):
    job.halted(5, save_every=2)
    result = job(resume=True, save_every=2)
    expected = mlx_mlm.compare(tiny_bert, result.output, general, max_seq_length=32, general=False)
    assert figures(result.general) == pytest.approx(figures(expected), rel=1e-4, abs=1e-4)
    assert f"{result.general.after.loss:.3f}" in (result.output / "report.html").read_text("utf-8")

    without = job("without", general=False)
    assert without.general is None
    assert_same_weights(result.output, without.output)


def test_the_command_prints_the_change_and_points_to_merge(job, monkeypatch):
    flags = job.flags(learning_rate=3e-2)
    printed = json.loads(CliRunner().invoke(main, [*flags, "--json"]).stdout)["general"]
    rise = printed["loss_change"]["value"]
    assert rise == pytest.approx(printed["after"]["loss"] - printed["before"]["loss"])
    assert printed["loss_change"]["low"] > 0
    for limit, is_much in ((rise / 2, True), (2 * rise, False)):
        monkeypatch.setattr(forgetting, "MUCH_FORGOTTEN", limit)
        text = CliRunner().invoke(main, [*flags, "--resume"]).stdout
        assert f"{printed['before']['loss']:.4f} before, {printed['after']['loss']:.4f} after" in text
        assert ("mlx-mlm merge" in text) == is_much


@pytest.mark.parametrize("content", ["other words\nand more", None], ids=["changed", "gone"])
def test_a_run_resumes_without_its_general_text(job, tmp_path, caplog, content):
    text = tmp_path / "mine.txt"
    text.write_text("quizzing jumpy oxbow\nvexing wry fjords")
    job.halted(3, save_every=2, general_data=text)
    text.write_text(content) if content else text.unlink()
    result = job(resume=True, general_data=text)
    assert (result.steps, result.general) == (6, None)
    assert "general text is not" in caplog.text


def test_missing_general_text_is_refused_before_anything_is_written(job, tmp_path):
    with pytest.raises(mlx_mlm.MlxMlmError, match="no file or folder"):
        job(general_data=tmp_path / "gone.txt")
    assert not (tmp_path / "run" / "run.json").exists()


def test_the_sample_is_cut_to_a_share_of_the_run_or_skipped(job, covered, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    assert job("short", general_data=None, steps=1).general is None
    assert "too short" in caplog.text
    monkeypatch.setattr(forgetting, "SHORTEST_RUN", 0)
    monkeypatch.setattr(forgetting, "SHARE_OF_TOKENS", 4)
    result = job(general_data=None, steps=2)
    assert abs(result.general.before.tokens - 4 * result.tokens) < 2 * forgetting.MAX_DOCUMENT_TOKENS


def test_both_measurements_fit_in_the_time(job, covered, monkeypatch):
    clock, spent = [0.0], []
    real_step, real_sums = Stepper.__call__, forgetting.sums_by_document

    def step(*arguments):
        clock[0] += 100
        return real_step(*arguments)

    def sums(documents, *arguments):
        spent.append(documents.tokens * seconds_per_token)
        clock[0] += spent[-1]
        return real_sums(documents, *arguments)

    monkeypatch.setattr(timeline, "clock", lambda: clock[0])
    monkeypatch.setattr(Stepper, "__call__", step)
    monkeypatch.setattr(forgetting, "sums_by_document", sums)
    seconds_per_token = 0.005
    assert job(general_data=None, steps=None, time="10m").general.before.tokens > 1500
    assert sum(spent) < 0.04 * 600
    seconds_per_token, clock[0] = 0.25, 0.0
    assert job("slow", general_data=None, steps=None, time="10m").general.before.tokens < 700
    assert clock[0] <= 600


def test_compare_uses_the_sample_if_the_vocabulary_covers_it(tiny_modernbert, general, request, caplog):
    caplog.set_level(logging.INFO)
    pair = [mlx_mlm.load(tiny_modernbert)] * 2
    assert mlx_mlm.compare(*pair, general).general is None
    assert "does not cover the built-in English sample" in caplog.text
    request.getfixturevalue("covered")
    assert mlx_mlm.compare(*pair, general, general=False).general is None
    measured = mlx_mlm.compare(*pair, general, words=0, max_seq_length=64).general.before
    assert measured.documents == len(sample.SAMPLE.read_text("utf-8").splitlines())
