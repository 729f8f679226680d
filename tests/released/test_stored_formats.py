"""What a release stored opens in every later one.

Each folder here was written by the release or commit of its name, and is never written again. It has runs that were
lost after step 3, with a checkpoint of step 2, and the losses that the same code went on to reach. 0.1.0 also has a
quantised model. In run.json, ROOT stands for the folder. index-1 is a search index in the first version of its format.
"""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mlx_mlm
from tests.support.runs import column

TASKS = ("classify", "ner", "embed", "rerank")
RUNS = {"0.1.0": ("plain", "lora"), "8cb962a": ("modernbert", "electra", *TASKS)}


def stored(release, tmp_path):
    root = shutil.copytree(Path(__file__).parent / release, tmp_path / "stored")
    for record in root.glob("*/run.json"):
        record.write_text(record.read_text().replace("ROOT", str(root)))
    return root, json.loads((root / "losses.json").read_text())


@pytest.mark.parametrize(("release", "run"), [(release, run) for release, runs in RUNS.items() for run in runs])
def test_an_unfinished_run_goes_on_as_it_would_have(release, run, tmp_path):
    (root, losses), steps = stored(release, tmp_path), []
    resume = functools.partial(mlx_mlm.finetune, run) if run in TASKS else mlx_mlm.train
    resume(output=root / run, resume=True, callback=lambda entry: steps.append(entry["step"]))
    assert min(steps) == 3
    assert column(root / run, "loss") == pytest.approx(losses[run], abs=1e-3)


def test_a_model_in_the_mlx_layout_gives_the_same_loss(tmp_path):
    root, losses = stored("0.1.0", tmp_path)
    found = mlx_mlm.evaluate(root / "corpus.txt", model=root / "quantised")
    assert found.loss == pytest.approx(losses["quantised"], abs=1e-3)


def test_an_index_of_version_1_gives_the_same_hits_and_keeps_its_vectors(tmp_path):
    """It has Faiss's codes, as only a large index would. On macOS, Faiss cannot share a process with PyTorch."""
    root = shutil.copytree(Path(__file__).parent / "index-1", tmp_path / "stored")
    expected = json.loads((root / "hits.json").read_text())
    command = [sys.executable, "-m", "mlx_mlm", "search", "--index", root / "index", "--top-k=3", "--json"]
    printed = subprocess.check_output([*command, *(result["query"] for result in expected)])
    for line, result in zip(printed.splitlines(), expected, strict=True):
        for hit, wanted in zip(json.loads(line)["hits"], result["hits"], strict=True):
            assert {key: hit[key] for key in wanted} == pytest.approx(wanted, abs=1e-3)
    assert mlx_mlm.index(root / "documents", output=root / "index").embedded == 0
