"""Users' text and names never reach a terminal as commands."""

import json
import logging
import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm.cli import main

HOSTILE = "a\x1b]0;title\x07\x9b2J\r\u202e"
SPELLED = r"a\x1b]0;title\x07\x9b2J\r\u202e"


def printed(*arguments):
    """Both streams, with our own styles removed. ``color`` stops click from removing escapes as for a file."""
    done = CliRunner().invoke(main, list(map(str, arguments)), color=True)
    assert done.exception is None or isinstance(done.exception, SystemExit)
    return re.sub(r"\x1b\[\d+m", "", done.output)


def test_names_texts_and_labels_are_spelled_out(tiny_bert, corpus, tmp_path):
    model = shutil.copytree(tiny_bert, tmp_path / f"model{HOSTILE}")
    data = shutil.copy(corpus, tmp_path / f"{HOSTILE}.txt")
    labelled, run = tmp_path / "labelled.jsonl", tmp_path / f"run{HOSTILE}"
    texts = corpus.read_text().splitlines()[:20]
    labelled.write_text(
        "".join(json.dumps({"text": t, "label": f"{HOSTILE}{n % 2}"}) + "\n" for n, t in enumerate(texts))
    )
    for arguments in [
        ["finetune", "classify", "--model", model, "--data", labelled, "--output", run, "--steps", 1],
        ["predict", "--model", run, "The cat sat."],
        ["eval", "--model", run, "--data", labelled],
        ["fill-mask", "--model", model, f"{HOSTILE} [MASK]"],
        ["score", "--model", model, HOSTILE],
        ["convert", model, tmp_path / HOSTILE],
        ["convert", model, tmp_path / HOSTILE],
        ["convert", model, Path(data) / "inside"],
        ["train", "--config", data],
        ["doctor", HOSTILE],
    ]:
        output = printed(*arguments)
        assert not re.search("[\x1b\x07\x9b\r\u202e]", output), arguments
        assert SPELLED[:16] in output, arguments
    assert json.loads(printed("predict", "--model", run, "--json", "a"))["label"].startswith(HOSTILE[:14])


def test_so_are_those_in_errors_and_logs_from_python(tmp_path, monkeypatch, capsys):
    (tmp_path / HOSTILE).mkdir()
    with pytest.raises(mlx_mlm.MlxMlmError, match=re.escape(SPELLED)):
        mlx_mlm.load(tmp_path / HOSTILE)
    monkeypatch.setattr(logging.root, "handlers", [])
    logging.getLogger("mlx_mlm.data").warning("%s is odd.", HOSTILE)
    assert capsys.readouterr().err == f"{SPELLED} is odd.\n"
