"""The typed keywords of the public functions."""

import inspect
import os
import re
import subprocess
import sys
import typing

import pytest

import mlx_mlm
from scripts import write_keywords

# Each wrong line ends with the code of the error that mypy must give.
PROGRAM = """
from pathlib import Path
import mlx_mlm

model = mlx_mlm.load(Path("model"))
model.fill_mask("[MASK]", top_k=3, targets=["a", "b"])
model.embed(["a"], pooling="cls", output=Path("a.npy"))
mlx_mlm.score("a", model=model, method="aul")
mlx_mlm.train("a.txt", output=Path("out"), steps=5, mask_rate=0.3, save_every=100, valid_data=["b.txt"])
mlx_mlm.finetune("embed", "a.csv", hard_negatives=2, learning_rate=1e-4)

mlx_mlm.train("a.txt", learning_rat=1e-4)  # call-arg
mlx_mlm.train("a.txt", steps="many")  # arg-type
mlx_mlm.finetune("classify", "a.csv", masking="span")  # call-arg
mlx_mlm.predict("a", top_k=0.5)  # arg-type
model.hidden_states("a", max_length=8)  # call-arg
model.score("a", method="best")  # arg-type
mlx_mlm.trian("a.txt")  # attr-defined
"""


def test_the_generated_file_is_current():
    written = write_keywords.TARGET.read_text(encoding="utf-8")
    assert written == write_keywords.source(), "A setting has changed. Run: python scripts/write_keywords.py"


def test_no_public_function_or_method_takes_untyped_keywords():
    members = [getattr(mlx_mlm, name) for name in mlx_mlm.__all__] + list(vars(mlx_mlm.Model).values())
    annotations = {
        function.__qualname__: parameter.annotation
        for function in filter(inspect.isfunction, members)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind is parameter.VAR_KEYWORD
    }
    assert {"train", "Model.embed"} <= annotations.keys()
    assert [
        name for name, hint in annotations.items() if not any(map(typing.is_typeddict, typing.get_args(hint)))
    ] == []


def test_mypy_rejects_misspelled_keywords_and_wrong_types_and_nothing_else(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "use.py").write_text(PROGRAM)
    # Other packages are left unread, which makes it several times quicker.
    flags = ["--python-version=3.10", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *flags, f"--cache-dir={os.devnull}", "use.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(write_keywords.TARGET.parent.parent)},
        capture_output=True,
        text=True,
    )
    found = re.findall(r"^use\.py:(\d+): error: .*\[([a-z-]+)\]$", done.stdout, re.MULTILINE)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == [(str(number), line.rpartition("# ")[2]) for number, line in lines if "#" in line], done.stdout
