import json
import os
import sys

import pytest

from mlx_mlm import MlxMlmError
from mlx_mlm.training.reporters import TensorBoard


def entries(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_the_callback_gets_every_line_of_the_metrics_and_cannot_change_them(run, output):
    heard = []

    def callback(entry):
        heard.append(dict(entry))
        entry.clear()

    run(callback=callback)
    assert heard == entries(output)
    assert [entry["step"] for entry in heard] == [0, 1, 2, 2, 3, 4, 4, 5, 6, 6]


def assert_tensorboard_has_the_metrics(output):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(output / "tensorboard")).Reload()
    for tag, name in (("train/loss", "loss"), ("train/learning_rate", "learning_rate"), ("eval/loss", "eval_loss")):
        expected = [(entry["step"], pytest.approx(entry[name])) for entry in entries(output) if name in entry]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == expected


def test_tensorboard_holds_one_run_across_a_resume_and_after_an_overwrite(run, output, crash_at):
    with pytest.raises(SystemExit, match="crash"):
        run(report_to="tensorboard", save_every=2, callback=crash_at(4))
    run(resume=True)
    assert_tensorboard_has_the_metrics(output)
    run(report_to="tensorboard", overwrite=True, steps=2, seed=1)
    assert_tensorboard_has_the_metrics(output)
    assert len(list((output / "tensorboard").iterdir())) == 1


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    values = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}
    values |= {f"X_DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO")}
    values |= {f"{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in values.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    yield
    wandb.teardown()


def wandb_records(path):
    """The file is a 7-byte header and then LevelDB's log format. These are too short to cross its 32 KB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()[7:]
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        yield Record.FromString(data[7:end])
        data = data[end:]


def test_wandb_gets_the_metrics_of_a_resumed_run_under_one_id(run, output, offline_wandb):
    import wandb

    run(report_to="wandb", steps=2)
    # Offline folders are named to the second, which the two halves could share.
    first = next(output.glob("wandb/offline-run-*"))
    first.rename(first.with_name("offline-run-0"))
    run(resume=True, steps=4)
    wandb.teardown()
    records = [record for path in sorted(output.glob("wandb/offline-*/*.wandb")) for record in wandb_records(path)]
    ids = [record.run.run_id for record in records if record.HasField("run")]
    assert len(ids) >= 2
    assert set(ids) == {json.loads((output / "run.json").read_text())["wandb"]["id"]}
    logged = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [(row["step"], row.get("train/loss"), row.get("eval/loss")) for row in logged] == [
        (entry["step"], entry.get("loss"), entry.get("eval_loss")) for entry in entries(output)
    ]


@pytest.mark.parametrize("tracker", ["tensorboard", "wandb"])
def test_a_missing_tracker_names_its_extra_before_the_model_is_looked_for(run, output, monkeypatch, tracker):
    monkeypatch.setitem(sys.modules, tracker, None)
    with pytest.raises(MlxMlmError, match=rf"pip install 'mlx-mlm\[{tracker}\]'"):
        run(report_to=tracker, model=output / "absent")
    assert not output.exists()


def test_a_failing_tracker_is_dropped_with_one_warning(run, output, monkeypatch, caplog):
    def failing(self, run, entry):
        if entry["step"] >= 2:
            raise ConnectionError("gone")

    monkeypatch.setattr(TensorBoard, "report", failing)
    assert run(report_to="tensorboard").steps == 6
    assert (output / "model.safetensors").exists()
    assert caplog.text.count("Reporting to tensorboard failed") == 1


def test_none_turns_the_tracker_of_a_resumed_run_off(run, output):
    run(report_to="tensorboard", steps=1)
    run(resume=True, report_to="none", steps=2)
    assert len(list((output / "tensorboard").iterdir())) == 1
