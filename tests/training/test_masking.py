"""Masking through ``train``."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from mlx_mlm import MlxMlmError, train
from mlx_mlm.data.masking.masker import Masker
from mlx_mlm.data.masking.strategies import TermMasker, TokenMasker, WordMasker


class Stop(Exception):
    pass


def stop_at_four(entry):
    if entry["step"] == 4:
        raise Stop


def losses(output):
    return [json.loads(line)["loss"] for line in (output / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def run(tiny_bert, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "glossary.txt").write_text("old cat\nunhappily\n")
    # Twelve lines make about six rows, so that six steps go through several epochs.
    (tmp_path / "few.txt").write_text("".join(corpus.read_text().splitlines(keepends=True)[:12]))
    usual = {"model": tiny_bert, "data": "few.txt", "steps": 6, "batch_size": 4, "max_seq_length": 64}
    usual |= {"valid_fraction": 0, "learning_rate": 1e-2, "save_every": 3}
    return lambda output, **options: train(output=tmp_path / output, **usual | options).output


@pytest.mark.parametrize(
    "options",
    [
        {"masking": "span", "mask_rate": "0.3:0.15", "static_masks": 2},
        {"masking": "pmi", "mask_rate": 0.1, "predict_rate": 0.2},
        {"masking": "terms", "terms": "glossary.txt", "mask_rate": 0.3, "predict_rate": 0.2},
    ],
    ids=lambda options: options["masking"],
)
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(run, options, corpus, tmp_path, monkeypatch):
    options = options | ({"data": corpus} if options["masking"] == "pmi" else {})
    unbroken = run("unbroken", **options)
    with pytest.raises(Stop):
        run("broken", callback=stop_at_four, **options)
    monkeypatch.chdir(tmp_path.parent)
    steps = []
    resumed = train(output=tmp_path / "broken", resume=True, callback=lambda entry: steps.append(entry["step"])).output
    assert steps[0] > 3
    assert losses(resumed) == losses(unbroken)
    np.testing.assert_equal(load_file(resumed / "model.safetensors"), load_file(unbroken / "model.safetensors"))


def test_a_changed_glossary_stops_a_resume_but_one_saved_again_does_not(run, tmp_path):
    options = {"masking": "terms", "terms": "glossary.txt"}
    with pytest.raises(Stop):
        run("run", callback=stop_at_four, **options)
    (tmp_path / "glossary.txt").write_text("old cat\nhappily\n")
    with pytest.raises(MlxMlmError, match="has changed"):
        run("run", resume=True, **options)
    (tmp_path / "glossary.txt").write_bytes(b"unhappily\r\n\r\nold cat")
    assert len(losses(run("run", resume=True, **options))) == 6


@pytest.mark.usefixtures("in_float32")
def test_the_micro_batch_size_does_not_change_the_losses(run):
    options = {"masking": "ngram", "mask_rate": 0.1, "predict_rate": 0.2, "steps": 3}
    assert losses(run("1", micro_batch_size=1, **options)) == pytest.approx(losses(run("4", **options)), rel=1e-4)


def test_a_subclass_is_made_from_the_settings_and_follows_their_schedule(run, tmp_path):
    rates = set()

    class Firsts(Masker):
        def choose(self, rows, candidates, noise, rate):
            rates.add(round(rate, 6))
            return np.cumsum(candidates, axis=1) <= rate * candidates.sum(axis=1, keepdims=True)

    (tmp_path / "run.toml").write_text('mask-rate = "0.3:0.15"')
    run("run", masker=Firsts, config="run.toml", steps=4)
    assert rates == {0.3, 0.25, 0.2, 0.15}


def test_ones_own_masker_trains_as_the_strategy_that_it_wraps(run, tiny_bert, tmp_path):
    (tmp_path / "run.toml").write_text("mask-rate = 0.4\nmasking = 'word'")
    masker, expected = WordMasker(tiny_bert, rate=0.4), losses(run("named", config="run.toml", steps=2))
    assert losses(run("made", masker=masker, steps=2)) == expected
    function = run("function", masker=lambda *given: masker(*given), mask_rate=0.4, steps=2)
    assert losses(function) == expected != losses(run("token", mask_rate=0.4, steps=2))


def test_a_masker_that_does_not_fit_the_run_is_refused(run, tiny_bert, tiny_modernbert):
    with pytest.raises(MlxMlmError, match="another vocabulary"):
        run("run", masker=TokenMasker(tiny_modernbert))
    with pytest.raises(MlxMlmError, match="Keep one"):
        run("run", masker=TokenMasker(tiny_bert), masking="span")
    with pytest.raises(MlxMlmError, match="static_masks= has no effect"):
        run("run", masker=TokenMasker(tiny_bert), static_masks=2)


def test_a_class_that_needs_more_than_the_settings_must_come_as_an_instance(run):
    with pytest.raises(MlxMlmError, match=r"cannot make a TermMasker .*terms"):
        run("terms", masker=TermMasker)
