import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm.cli import COMMANDS, main
from mlx_mlm.ops import dispatch


def broken(x):
    raise RuntimeError("it does not build")


@pytest.fixture
def doubling(monkeypatch):
    monkeypatch.setattr(dispatch, "OPS", {})
    monkeypatch.setattr(dispatch, "_logged", set())
    monkeypatch.setattr(dispatch, "backend", lambda: "native")
    self_check = lambda function: [function(dispatch.sample(5))]  # noqa: E731
    return lambda fast: dispatch.Op("doubling", lambda x: 2 * x, self_check, native=fast)


@pytest.mark.parametrize("fast", [lambda x: 2.1 * x, lambda x: x * mx.nan, lambda x: 2 * x[:-1], broken])
def test_a_fast_path_that_fails_its_check_is_named_once_and_never_used(doubling, fast, caplog):
    op = doubling(fast)
    assert [op(mx.ones(2)).tolist() for _ in range(2)] == [[2, 2]] * 2
    assert len(caplog.records) == 1 and "doubling" in caplog.text and op.choice().path == "reference"


def test_a_fast_path_that_agrees_is_used_unless_it_is_switched_off(doubling, caplog):
    op = doubling(lambda x: x + x)
    with dispatch.reference_path("doubling"):
        assert op.choice().function is op.reference
    assert op.choice().function is not op.reference and not caplog.records


def test_a_check_that_begins_in_training_covers_the_path_of_inference(doubling):
    op = doubling(lambda x: (3 if dispatch.is_forward_only() else 2) * x)
    op.self_check = dispatch.forward_only()(op.self_check)
    with dispatch.with_backward():
        assert op.choice().path == "reference"


def test_threads_that_start_together_check_an_op_once(doubling):
    """The first check loads the kernels, and a second copy of them would lack their classes."""
    calls = []
    op = doubling(lambda x: calls.append(time.sleep(0.02)) or x + x)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: op.choice(), range(4)))
    assert len(calls) == 1 and op.choice().path == "native"


def test_doctor_shows_each_op_on_this_machines_fast_path(winning_kernels):
    found = json.loads(CliRunner().invoke(main, ["doctor", "--json"]).stdout)
    assert found["versions"]["mlx"] == mx.__version__
    listed = {name: op for name, op in dispatch.OPS.items() if op.native or dispatch.backend() == "metal"}
    assert set(found["ops"]) == set(listed)
    for name, op in listed.items():
        assert found["ops"][name]["path"] == (
            dispatch.backend() if getattr(op, dispatch.backend(), None) else "reference"
        )
    assert "masked_loss" in CliRunner().invoke(main, ["doctor"]).stdout


def test_help_imports_no_mlx():
    program = """
import sys
from mlx_mlm.cli import COMMANDS, main
for command in ([], *([name] for name in COMMANDS)):
    main([*command, "--help"], standalone_mode=False)
sys.exit(", ".join({"mlx", "numpy", "tokenizers", "huggingface_hub"} & set(sys.modules)) or None)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and done.stdout.count("Usage:") == 1 + len(COMMANDS)


def test_use_after_a_fork_is_an_error_and_not_a_hang(monkeypatch, tiny_bert):
    model = mlx_mlm.load(tiny_bert)
    monkeypatch.setattr(dispatch, "_first_process", lambda: -1)
    for source in (tiny_bert, model):
        with pytest.raises(mlx_mlm.MlxMlmError, match="spawn"):
            mlx_mlm.fill_mask("A [MASK].", model=source)
