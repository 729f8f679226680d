import pytest

from mlx_mlm import train


@pytest.fixture
def output(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def run(tiny_bert, corpus, output):
    """A function that trains for a few small steps."""

    def trained(**options):
        usual = {"data": corpus, "model": tiny_bert, "output": output, "steps": 6, "learning_rate": 1e-2}
        return train(**usual | {"max_seq_length": 32, "batch_size": 4, "eval_every": 2} | options)

    return trained


@pytest.fixture
def crash_at():
    """Makes a callback that ends a run at a step, abruptly, so that nothing more is saved."""

    def make(step):
        def callback(entry):
            if entry["step"] == step:
                raise SystemExit("crash")

        return callback

    return make
