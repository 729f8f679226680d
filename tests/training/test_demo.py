import os
import socket
import subprocess
import sys

import pytest

from mlx_mlm import MlxMlmError, fill_mask
from mlx_mlm.training import demo
from tests.support.checkpoints import read_json


def test_without_the_hub_the_demo_trains_from_scratch(tmp_path):
    with socket.socket() as closed:  # bound but not listening, so connections are refused
        closed.bind(("127.0.0.1", 0))
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_HOME": str(tmp_path / "home"), "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-m", "mlx_mlm", "demo", "--steps", "2"]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "cannot be reached" in done.stderr and "from scratch instead" in done.stderr
    assert all(sentence in done.stdout for sentence in demo.SENTENCES) and "Trained 2 steps" in done.stdout
    assert read_json(tmp_path / "weights" / "demo" / "run.json")["settings"]["from_scratch"] == "tiny"


def test_the_demo_adapts_its_model_and_replaces_only_an_earlier_demo(tiny_bert, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "MODEL", str(tiny_bert))
    monkeypatch.setattr(demo, "_paragraphs", lambda: corpus.read_text().split("\n"))
    demo.demo(str(tmp_path / "demo"), 1)
    result, before, after = demo.demo(str(tmp_path / "demo"), 2)
    assert result.steps == 2
    assert before == fill_mask(demo.SENTENCES, model=tiny_bert, top_k=3) != after
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(MlxMlmError, match="not empty"):
        demo.demo(str(tmp_path), 1)
