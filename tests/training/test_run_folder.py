import errno
import json
import os
import shutil
import zlib

import pytest
from safetensors.numpy import load_file

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.training import checkpoints as checkpoint_files
from tests.support.checkpoints import copy, edit_json, read_json
from tests.support.runs import Job, assert_same_weights, checkpoints, contents, history


@pytest.fixture
def job(tiny_bert, corpus, tmp_path):
    return Job(tiny_bert, corpus, tmp_path)


@pytest.fixture(scope="module")
def runs(tiny_bert, corpus, tmp_path_factory):
    """A finished run, and the same run lost at step 5 with checkpoints of steps 2 and 4."""
    job = Job(tiny_bert, corpus, tmp_path_factory.mktemp("runs"), save_every=2)
    return job("whole").output, job.halted(5)


@pytest.fixture
def finished(runs, tmp_path):
    return copy(runs[0], tmp_path / "run")


@pytest.fixture
def unfinished(runs, tmp_path):
    return copy(runs[1], tmp_path / "run")


def test_only_the_latest_checkpoints_are_kept_and_each_is_a_model(finished):
    assert checkpoints(finished) == [4, 6]
    assert mlx_mlm.fill_mask(["The [MASK] sat."], model=finished / "checkpoints/step-0000004")[0].masks[0]


def test_a_folder_with_files_is_refused_unless_told(job, finished, tmp_path):
    before = contents(finished)
    with pytest.raises(MlxMlmError, match=r"not empty.*--resume.*--overwrite"):
        job()
    assert contents(finished) == before
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/thesis.partial.txt").write_text("mine")
    with pytest.raises(MlxMlmError, match="holds no run to resume"):
        job("papers", resume=True)
    assert [path.name for path in (tmp_path / "papers").iterdir()] == ["thesis.partial.txt"]
    with pytest.raises(MlxMlmError, match="is a file"):
        job("papers/thesis.partial.txt")


def test_two_runs_cannot_share_a_folder(job):
    refusals = []

    def intrude(entry):
        for way in ("resume", "overwrite"):
            with pytest.raises(MlxMlmError, match="Another run is using") as refusal:
                job(**{way: True})
            refusals.append(refusal)

    assert job(steps=1, valid_fraction=0, callback=intrude).steps == 1
    assert len(refusals) == 2


def test_overwrite_removes_only_what_a_run_writes(job, finished, corpus):
    mine = [finished / name for name in ("notes.txt", "checkpoints/step-5/mine", "checkpoints/step-0000009.txt")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        shutil.copy(corpus, path)
    job(data=mine[0], steps=1, overwrite=True)
    assert all(path.read_text() == corpus.read_text() for path in mine)
    assert {path.name for path in (finished / "checkpoints").iterdir()} == {"step-0000001", "step-5", mine[2].name}
    assert history(finished) == [(0, True), (1, False), (1, True)]


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ("model", "run"),
        ("model", "run/checkpoints/step-0000004"),
        ("model", "link"),
        ("data", "run/README.md"),
        ("data", "run/*.jsonl"),
        ("data", "run"),
        ("valid_data", "link/README.md"),
    ],
)
def test_overwrite_never_removes_what_is_being_read(job, finished, tmp_path, setting, name):
    (tmp_path / "link").symlink_to(finished)
    before = contents(finished)
    with pytest.raises(MlxMlmError, match=r"would replace it|is part of the data"):
        job(overwrite=True, **{setting: tmp_path / name})
    assert contents(finished) == before


def test_overwrite_spares_a_readme_that_no_run_wrote(job, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/README.md").write_text("My project")
    with pytest.raises(MlxMlmError, match="mlx-mlm did not write it"):
        job(overwrite=True)
    assert (tmp_path / "run/README.md").read_text() == "My project"


def test_overwrite_refuses_to_leave_another_tokenizers_files_beside_the_result(job, finished):
    (finished / "special_tokens_map.json").write_text('{"mask_token": "<mask>"}')
    before = contents(finished)
    with pytest.raises(MlxMlmError, match=r"special_tokens_map\.json was not written by mlx-mlm.*would apply it"):
        job(overwrite=True)
    assert contents(finished) == before


def test_overwrite_keeps_the_earlier_run_until_the_new_one_can_start(job, finished, tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    before = contents(finished)
    for mistake in ({"data": tmp_path / "empty.txt"}, {"max_seq_length": 9999}, {"steps": None, "time": "0.1s"}):
        with pytest.raises(MlxMlmError):
            job(overwrite=True, **mistake)
    assert contents(finished) == before


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "model.safetensors has changed": lambda folder: flip_a_bit(folder / "model.safetensors"),
    "optimizer.safetensors has changed": lambda folder: os.truncate(folder / "optimizer.safetensors", 1000),
    "tokenizer.json is missing": lambda folder: (folder / "tokenizer.json").unlink(),
    "state.json cannot be read": lambda folder: (folder / "state.json").write_bytes(bytes(100)),
    "state.json has changed": lambda folder: edit_json(folder / "state.json", state={"step": 4}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(job, runs, unfinished, caplog, cause):
    DAMAGE[cause](unfinished / "checkpoints/step-0000004")
    with (unfinished / "metrics.jsonl").open("a") as lines:
        lines.write('{"step": 6, "lo')
    job(resume=True)
    assert f"step-0000004 is damaged: {cause}." in caplog.text
    assert_same_weights(unfinished, runs[0])
    assert history(unfinished) == history(runs[0])


def test_a_run_with_no_sound_checkpoint_is_not_restarted_in_silence(job, finished):
    for folder in (finished / "checkpoints").iterdir():
        flip_a_bit(folder / "model.safetensors")
    with pytest.raises(MlxMlmError, match=r"Every checkpoint .* is damaged"):
        job(resume=True)
    shutil.rmtree(finished / "checkpoints")
    with pytest.raises(MlxMlmError, match="is finished, and its checkpoints are gone"):
        job(resume=True)
    (finished / "run.json").write_text("[")
    with pytest.raises(MlxMlmError, match=r"run\.json is damaged"):
        job(resume=True)
    assert job(overwrite=True).steps == 6


def test_a_full_disk_leaves_the_previous_checkpoint(job, runs, unfinished, monkeypatch):
    def fill(path, *_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(MlxMlmError, match=r"No space left.*step 4 is kept.*--resume"):
        patch.setattr(checkpoint_files, "write_tensors", fill)
        job(resume=True, keep_checkpoints=1)
    assert sorted(path.name for path in (unfinished / "checkpoints").iterdir()) == ["step-0000002", "step-0000004"]
    assert_same_weights(job(resume=True).output, runs[0])


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step-0000004/state.json"])
def test_a_newer_format_is_refused_by_name(job, unfinished, name):
    edit_json(unfinished / name, format_version=2)
    with pytest.raises(MlxMlmError, match=f"{name} has format version 2"):
        job(resume=True)


def test_so_is_a_setting_of_a_later_release(job, unfinished):
    edit_json(unfinished / "run.json", settings=read_json(unfinished / "run.json")["settings"] | {"novelty": 1})
    with pytest.raises(MlxMlmError, match=r"does not have: novelty\. Upgrade"):
        job(resume=True)


# Format version 1. People's run folders must open in every later release, so never take a name out of these.
STATE_1 = """step updates failures rows tokens seconds elapsed progress stride length loss_scale steady_steps before
latest latest_step latest_tokens latest_progress best best_step stale evaluation_seconds save_seconds"""
SETTINGS_1 = """model data split_by text_field encoding max_seq_length mask_rate mask_share random_share output
data_weight valid_data valid_fraction steps epochs time batch_size batch_ramp packing objective label_smoothing
learning_rate schedule warmup decay optimizer weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm dropout
dtype seed eval_every save_every keep_checkpoints patience keep_best micro_batch_size grad_checkpoint log_every"""
RESULT_1 = "output steps result_step tokens seconds before after stopped_early"


def only(names, values):
    return {name: values[name] for name in names.split()}


def test_a_folder_with_just_the_fields_of_format_1_resumes(runs, unfinished):
    record = only("format_version mlx_mlm settings fingerprints", read_json(unfinished / "run.json"))
    record |= {"format_version": 1, "settings": only(SETTINGS_1, record["settings"])}
    (unfinished / "run.json").write_text(
        json.dumps(record | {"fingerprints": only("data model", record["fingerprints"])})
    )
    folder = unfinished / "checkpoints/step-0000004"
    state = only(STATE_1, read_json(folder / "state.json")["state"])
    files = ("config.json", "model.safetensors", "optimizer.safetensors", "tokenizer.json", "tokenizer_config.json")
    manifest = {
        "format_version": 1,
        "state": state,
        "state_crc32": zlib.crc32(json.dumps(state, sort_keys=True).encode()),
        "files_crc32": {name: zlib.crc32((folder / name).read_bytes()) for name in files},
    }
    (folder / "state.json").write_text(json.dumps(manifest))
    assert {name.partition(".")[0] for name in load_file(folder / "optimizer.safetensors")} == {"mean", "square"}

    steps = []
    mlx_mlm.train(output=unfinished, resume=True, callback=lambda entry: steps.append(entry["step"]))
    assert steps == [5, 6, 6]
    assert_same_weights(unfinished, runs[0])
    assert only(RESULT_1, read_json(unfinished / "run.json")["result"])["steps"] == 6
