import pytest
from click.testing import CliRunner

from mlx_mlm.cli import main
from tests.support.checkpoints import read_tensors


def run(*arguments):
    return CliRunner().invoke(main, ["convert", *map(str, arguments)])


def test_it_converts_both_ways_and_prints_where(tiny_bert, tmp_path, monkeypatch):
    import torch

    monkeypatch.chdir(tmp_path)
    written = run(tiny_bert).stdout.strip()
    assert written == f"weights/{tiny_bert.name}-mlx"
    assert run(written, "back", "--to", "hf", "--dtype", "float16").stdout == "back\n"
    expected = {name: tensor.half() for name, tensor in read_tensors(tiny_bert).items()}
    torch.testing.assert_close(read_tensors(tmp_path / "back"), expected, rtol=0, atol=0)
    assert "--overwrite" in run(tiny_bert).stderr
    assert run(tiny_bert, "--overwrite").exit_code == 0


@pytest.mark.parametrize(("flag", "choices"), [("--to", "mlx, hf"), ("--dtype", "float32, float16, bfloat16")])
def test_settings_are_checked_before_the_model_is_looked_for(flag, choices, tmp_path):
    result = run(tmp_path / "absent", tmp_path / "out", flag, "onnx")
    assert (result.exit_code, result.stderr) == (1, f"Error: {flag} must be one of {choices}, not 'onnx'.\n")
