"""``finetune --seeds``, against separate runs and SciPy."""

import json
import os

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import stats

from mlx_mlm import MlxMlmError, Spread
from mlx_mlm.cli import main
from tests.support.corpus import lines
from tests.support.runs import Job, assert_same_weights


@pytest.fixture
def job(tiny_bert, tmp_path):
    records = [{"text": text, "label": "short" if len(text) < 80 else "long"} for text in lines(60, seed=1)]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return Job(tiny_bert, tmp_path / "data.jsonl", tmp_path, "classify", steps=2, seed=5)


def test_the_seeds_score_as_separate_runs_do_and_the_first_is_kept(job, tmp_path):
    losses = [job(f"alone-{seed}", seed=seed).after["loss"] for seed in (5, 6, 7)]
    printed = json.loads(CliRunner().invoke(main, [*job.flags(seeds=2), "--json"]).stdout)
    assert printed["seeds"]["loss"]["values"] == pytest.approx(losses[:2], abs=1e-4)
    assert_same_weights(tmp_path / "run", tmp_path / "alone-5")

    resumed = CliRunner().invoke(main, job.flags(seeds=3, resume=True))
    assert "with seed 7" in resumed.stderr and "with seed 6" not in resumed.stderr
    assert f"Over 3 seeds, loss: mean {np.mean(losses):.4f}" in resumed.stdout
    assert "with seed 6" in CliRunner().invoke(main, job.flags(seeds=2, resume=True, steps=3)).stderr


@pytest.mark.parametrize("count", [2, 3, 5, 100])
def test_the_interval_is_scipys(count):
    values = np.random.default_rng(count).normal(size=count)
    spread = Spread.of(values.tolist())
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert (spread.low, spread.high, spread.std) == pytest.approx((*expected, values.std(ddof=1)), rel=1e-4)


@pytest.mark.parametrize(("options", "cause"), [({"valid_fraction": 0}, "no held-out data"), ({"data": "-"}, "pipe")])
def test_seeds_need_held_out_data_that_can_be_read_again(job, options, cause):
    with pytest.raises(MlxMlmError, match=cause):
        job(seeds=2, **options)


def test_a_named_pipe_is_refused_before_the_first_seed(job, tmp_path):
    os.mkfifo(tmp_path / "pipe.jsonl")
    with pytest.raises(MlxMlmError, match="only once"):
        job(seeds=2, valid_data=tmp_path / "pipe.jsonl")
