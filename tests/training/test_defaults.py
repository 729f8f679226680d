"""The defaults that a run chooses, against the table in docs/training.md."""

import json
import logging
from types import SimpleNamespace

import pytest

from mlx_mlm.models.config import BertConfig
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training.defaults import defaults_for
from tests.support.runs import Job, assert_same_weights, column

CHOSEN = ("batch_size", "learning_rate", "mask_rate", "dropout", "warmup")
UNSET = {"steps": None, "batch_size": None, "learning_rate": None, "epochs": 0.3}


class Rows(SimpleNamespace):
    def __len__(self):
        return self.count


def chosen(model_type="bert", width=768, rows=10_000, **options):
    sizes = {"num_hidden_layers": 12, "num_attention_heads": 2, "intermediate_size": 4 * width}
    config = BertConfig(
        model_type=model_type, vocab_size=30_000, hidden_size=width, max_position_embeddings=512, **sizes
    )
    return defaults_for(TrainSettings(data="unread", **options), config, Rows(count=rows, length=512, fill=1.0), 1)


def settings_of(folder):
    return json.loads((folder / "run.json").read_text())["settings"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (16, 2e-4, 0)),
        ({"model_type": "modernbert"}, (16, 5e-5, 0)),
        ({"width": 128}, (16, 1.2e-3, 0)),
        ({"rows": 512, "epochs": 1}, (4, 1e-4, 0)),
        ({"rows": 10}, (1, 5e-5, 0)),
        ({"rows": 10, "steps": 100}, (16, 1.6e-4, None)),
        ({"width": 128, "steps": 4}, (16, 3e-4, 0)),
        ({"steps": 1}, (16, 5e-5, 0)),
        ({"batch_size": 256}, (256, 2e-4, 0)),
        ({"epochs": 20}, (16, 2e-4, None)),
        ({"lora_rank": 8}, (16, 2e-3, 0)),
        ({"objective": "spanbert", "masking": "span"}, (16, 5e-5, None)),
    ],
)
def test_the_batch_rate_and_dropout_follow_the_model_and_the_length(given, expected):
    assert chosen(**given)[:3] == expected


def test_a_short_run_warms_up_for_ten_steps_or_a_share_of_them():
    assert [chosen(steps=steps).warmup for steps in (10, 100, 1000)] == [0.3, 0.1, 0.05]


def test_more_time_gives_larger_steps():
    assert chosen(time="1s").batch_size < chosen(time="100h").batch_size == 16


def test_a_run_prints_its_choices_and_those_flags_give_the_same_weights(tiny_bert, corpus, tmp_path, caplog):
    job = Job(tiny_bert, corpus, tmp_path, **UNSET)
    with caplog.at_level(logging.INFO, "mlx_mlm"):
        job("chosen")
        (line,) = [message for message in caplog.messages if message.startswith("Chosen")]
        words = line.partition(": ")[2].split()
        flags = {
            flag[2:].replace("-", "_"): json.loads(value) for flag, value in zip(words[::2], words[1::2], strict=True)
        }
        assert flags == {name: settings_of(tmp_path / "chosen")[name] for name in CHOSEN}
        assert (flags["dropout"], flags["mask_rate"]) == (0, 0.3)
        caplog.clear()
        job("given", **flags)
    assert not [message for message in caplog.messages if message.startswith("Chosen")]
    assert_same_weights(tmp_path / "chosen", tmp_path / "given")


def test_a_run_that_is_made_longer_keeps_its_choices(tiny_bert, corpus, tmp_path):
    job = Job(tiny_bert, corpus, tmp_path, **UNSET)
    job()
    first = settings_of(tmp_path / "run")
    job.halted(len(column(tmp_path / "run", "loss")) + 1, resume=True, epochs=500)
    assert settings_of(tmp_path / "run") == first | {"epochs": 500}
