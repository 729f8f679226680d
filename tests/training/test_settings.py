import pytest

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.common.settings import declarations
from mlx_mlm.tasks.mlm import MaskedLMTask
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training.optimizers import OPTIMIZERS
from mlx_mlm.training.timeline import SCHEDULES
from tests.support.checkpoints import read_json


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rte": 1e-4}, "Did you mean learning_rate"),
        ({"learning_rate": float("nan")}, "--learning-rate must be a finite number"),
        ({"batch_size": 0}, "--batch-size must be at least 1"),
        ({"batch_ramp": 2}, "--batch-ramp must be at most 1"),
        ({"epochs": 1e30}, "--epochs must be at most"),
        ({"steps": 5, "time": "1m"}, "--steps and --time each say how long"),
        ({"time": "45"}, "write a duration with its unit"),
        ({"save_every": "often"}, "--save-every cannot be 'often'"),
        ({"schedule": "step"}, "one of linear, cosine, wsd, wsd-sqrt, constant"),
        ({"dtype": "int8"}, "--dtype must be one of"),
        ({"resume": True, "overwrite": True}, "Choose one"),
        ({"resume": True, "data_weight": [1, 2]}, "got 2 for 1"),
        ({"resume": True, "data": None}, "There is no run to resume"),
        ({"patience": 2, "valid_fraction": 0}, "need evaluation"),
        ({"patience": 2, "eval_every": 0}, "needs evaluations"),
        ({"data": None}, "--data PATH"),
        ({"data": "absent.txt"}, "There is no file or folder absent.txt"),
        ({"valid_data": "absent.txt"}, "There is no file or folder absent.txt"),
        ({"output": " "}, "output folder is empty"),
        ({"config": "absent.toml"}, "absent.toml"),
    ],
)
def test_a_mistake_is_named_before_anything_is_fetched_or_written(corpus, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(MaskedLMTask, "starting_model", lambda _: pytest.fail("The model was looked for."))
    with pytest.raises(MlxMlmError, match=message):
        mlx_mlm.train(**{"data": corpus} | options)
    assert not list(tmp_path.iterdir())


def test_arguments_override_a_config_file_and_its_way_of_giving_the_length(tiny_bert, corpus, tmp_path):
    config = tmp_path / "run.toml"
    config.write_text(f"model = '{tiny_bert}'\ndata = '{corpus}'\nepochs = 9\nmax-seq-length = 32\nseed = 3\n")
    result = mlx_mlm.train(config=config, output_dir=tmp_path / "run", max_steps=1, seed=4)
    recorded = read_json(result.output / "run.json")["settings"]
    assert [recorded[name] for name in ("steps", "epochs", "max_seq_length", "seed")] == [1, None, 32, 4]


def test_each_optimizer_has_its_own_default_decay():
    assert set(declarations(TrainSettings)["optimizer"].choices) == set(OPTIMIZERS)
    assert [TrainSettings(data=("text",), optimizer=name).weight_decay for name in OPTIMIZERS] == [0.01, 1e-5]
    assert TrainSettings(data=("text",), weight_decay=0).weight_decay == 0


def test_every_schedule_can_be_chosen():
    assert set(declarations(TrainSettings)["schedule"].choices) == set(SCHEDULES)
