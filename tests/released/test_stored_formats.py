"""What a release stored opens in every later one.

Each folder here was written by the release of its name: two runs that were lost after step 3 of 4, a quantised model,
and the losses that the same release went on to reach. In run.json, ROOT stands for the folder.
"""

import json
import shutil
from pathlib import Path

import pytest

import mlx_mlm
from tests.support.runs import column


@pytest.fixture(params=["0.1.0"])
def stored(request, tmp_path):
    root = shutil.copytree(Path(__file__).parent / request.param, tmp_path / "stored")
    for record in root.glob("*/run.json"):
        record.write_text(record.read_text().replace("ROOT", str(root)))
    return root, json.loads((root / "losses.json").read_text())


@pytest.mark.parametrize("run", ["plain", "lora"])
def test_an_unfinished_run_goes_on_as_it_would_have(stored, run):
    (root, losses), steps = stored, []
    mlx_mlm.train(output=root / run, resume=True, callback=lambda entry: steps.append(entry["step"]))
    assert min(steps) == 3
    assert column(root / run, "loss") == pytest.approx(losses[run], abs=1e-3)


def test_a_model_in_the_mlx_layout_gives_the_same_loss(stored):
    root, losses = stored
    found = mlx_mlm.evaluate(root / "corpus.txt", model=root / "quantised")
    assert found.loss == pytest.approx(losses["quantised"], abs=1e-3)
