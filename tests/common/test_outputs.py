"""Every command replaces only what it wrote, and never a run or the only copy of better weights."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import mlx_mlm
from mlx_mlm import MlxMlmError, convert
from tests.support.checkpoints import assert_same_parameters, copy, read_json
from tests.support.runs import Job, checkpoints, contents

RELEASED = Path(__file__).parent.parent / "released"


@pytest.fixture
def writers(tiny_bert, corpus, tmp_path):
    """Each command that writes a folder, as a function of the folder."""
    job = Job(tiny_bert, corpus, tmp_path, steps=1, valid_fraction=0, overwrite=True)
    words = tmp_path / "words.txt"
    words.write_text("The catdogcat sat. The dogcatdog ran.\n" * 3)
    return {
        "train": lambda folder: job(output=folder),
        "convert": lambda folder: convert(tiny_bert, folder, to="hf", overwrite=True),
        "tokenizer": lambda folder: mlx_mlm.train_tokenizer(words, output=folder, overwrite=True),
        "extend": lambda folder: mlx_mlm.extend_tokenizer(words, model=tiny_bert, output=folder, overwrite=True),
    }


@pytest.fixture(scope="module")
def finished(tiny_bert, corpus, tmp_path_factory):
    return Job(tiny_bert, corpus, tmp_path_factory.mktemp("finished"), steps=1, valid_fraction=0, lora_rank=2)().output


def assert_refused(folder, write, message):
    def files():
        return {path: content for path, content in contents(folder).items() if path.name != ".mlx-mlm.lock"}

    before = files()
    with pytest.raises(MlxMlmError, match=message):
        write()
    assert files() == before


def test_no_command_writes_into_a_folder_of_the_users(writers, tiny_modernbert, tmp_path):
    folders = [copy(tiny_modernbert, tmp_path / "model")]
    for name in ("config.json", "tokenizer.json", "model.safetensors", "run.json", "notes.txt"):
        folders.append(tmp_path / f"only-{name}")
        folders[-1].mkdir()
        (folders[-1] / name).write_text('{"settings": {}, "mine": true}')
    for folder in folders:
        for write in writers.values():
            assert_refused(folder, lambda: write(folder), "mlx-mlm did not write it")  # noqa: B023
        assert not list(folder.glob(".*"))


@pytest.mark.parametrize("manifest", [True, False], ids=["with a manifest", "as the first release wrote it"])
@pytest.mark.parametrize("command", ["train", "convert", "tokenizer", "extend"])
def test_each_command_replaces_its_own_result_and_keeps_the_users_additions(writers, tmp_path, command, manifest):
    folder = tmp_path / "out"
    writers[command](folder)
    if not manifest:
        (folder / ".mlx-mlm.json").unlink()
    mine = [folder / name for name in ("notes.txt", "generator/config.json", "1_Pooling/config.json")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    earlier = (folder / "tokenizer.json").stat().st_ino
    writers[command](folder)
    assert (folder / "tokenizer.json").stat().st_ino != earlier
    assert [path.read_text() for path in mine] == ["mine"] * 3


@pytest.mark.parametrize("name", ["model.safetensors", "special_tokens_map.json", "modules.json"])
def test_a_file_that_the_user_changed_or_added_is_never_replaced(writers, finished, tmp_path, name):
    run, model = copy(finished, tmp_path / "run"), tmp_path / "model"
    writers["convert"](model)
    for folder in (run, model):
        with (folder / name).open("ab") as file:
            file.write(b" ")
    assert_refused(run, lambda: writers["train"](run), f"{name} (has changed|was not written)")
    assert_refused(model, lambda: writers["convert"](model), f"{name} (has changed|was not written)")


def test_an_edited_model_card_is_kept_and_stops_no_command(writers, finished, tmp_path, caplog):
    run = copy(finished, tmp_path / "run")
    model = convert(run, tmp_path / "model")
    for folder in (run, model):
        (folder / "README.md").write_text(f"My {folder.name}")
        (folder / "LICENSE").write_text("MIT")
    assert mlx_mlm.train(output=run, resume=True, steps=2).steps == 2
    assert checkpoints(writers["train"](run).output) == [1]
    assert read_json(convert(run, model, dtype="float16", overwrite=True) / "config.json")["dtype"] == "float16"
    assert [(folder / "README.md").read_text() for folder in (run, model)] == ["My run", "My model"]
    assert caplog.text.count("README.md is your own") == 3
    (run / "README.md").unlink()
    assert "tags: [mlx-mlm]" in (mlx_mlm.train(output=run, resume=True).output / "README.md").read_text()


def test_a_users_file_in_a_checkpoint_outlives_the_checkpoint(writers, finished, tmp_path):
    run = copy(finished, tmp_path / "run")
    (run / "checkpoints/step-0000001/tests").mkdir()
    for name in ("scores.csv", "tests/scores.csv"):
        (run / "checkpoints/step-0000001" / name).write_text("mine")
    writers["train"](run)
    assert [path.read_text() for path in run.rglob("scores.csv")] == ["mine"] * 2
    assert not (run / "adapter").exists()


def test_folders_of_earlier_releases_are_still_ours(writers, tmp_path):
    old = shutil.copytree(RELEASED / "0.1.0", tmp_path / "old")
    (old / "lora/run.json").write_text("{")
    for run in ("plain", "lora"):
        assert_refused(old / run, lambda: writers["convert"](old / run), "holds a training run")  # noqa: B023
        assert checkpoints(writers["train"](old / run).output) == [1]
    assert "quantization" not in read_json(writers["convert"](old / "quantised") / "config.json")


def test_nothing_else_writes_into_a_run_however_it_is_spelled(writers, finished, tmp_path):
    run = copy(finished, tmp_path / "run")
    (tmp_path / "link").symlink_to(run)
    for name in ("run", "link", "absent/../run", "run/checkpoints/step-0000001", "link/adapter", "run/checkpoints/new"):
        for command in ("convert", "tokenizer", "extend"):
            assert_refused(run, lambda: writers[command](tmp_path / name), "training run")  # noqa: B023
    assert_refused(run, lambda: convert(run, tmp_path / "link", overwrite=True), "training run")
    assert_refused(run, lambda: mlx_mlm.embed("a", model=run, output=run / "metrics.jsonl"), "training run")
    assert convert(run, run / "small", quantize=8) == run / "small"


def test_a_live_run_is_refused_even_before_it_has_written_anything(writers, tiny_bert, corpus, tmp_path, monkeypatch):
    from mlx_mlm.training import train

    def intrude(*arguments, real=train.prepare):
        for write in (writers["convert"], writers["tokenizer"]):
            with pytest.raises(MlxMlmError, match="Another run is using"):
                write(tmp_path / "run")
        return real(*arguments)

    monkeypatch.setattr(train, "prepare", intrude)
    assert writers["train"](tmp_path / "run").steps == 1


def test_the_hubs_cache_is_never_written(writers, tiny_bert, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    (tmp_path / "hub").mkdir()
    snapshot = copy(tiny_bert, tmp_path / "elsewhere/models--a--b/snapshots/1")
    for write in writers.values():
        assert_refused(tmp_path / "hub", lambda: write(tmp_path / "hub/new"), "Hugging Face cache")  # noqa: B023
    assert_refused(snapshot, lambda: convert(snapshot, snapshot, overwrite=True), "Hugging Face cache")


def test_the_only_copy_of_weights_is_never_replaced_by_a_poorer_one(tiny_bert, finished, tmp_path):
    full, half = convert(tiny_bert, tmp_path / "full"), convert(tiny_bert, tmp_path / "half", dtype="float16")
    small, users = convert(full, tmp_path / "small", quantize=8), copy(tiny_bert, tmp_path / "users")
    lora = copy(finished / "checkpoints/step-0000001", tmp_path / "lora")
    (tmp_path / "link").symlink_to(users)
    links = shutil.copytree(full, tmp_path / "links", copy_function=os.symlink)
    for source, dest, dtype, message in [
        (users, tmp_path / "link", "bfloat16", "only copy of its float32"),
        (half, half, "bfloat16", "only copy of its float16"),
        (half, full, None, "only copy of its float32"),
        (half, full, "float32", "only copy of its float32"),
        (small, full, None, "only copy of its unquantised"),
        (lora, lora, None, "only copy of its separate LoRA"),
        (links, full, "float16", "would replace it"),
    ]:
        assert_refused(dest, lambda: convert(source, dest, dtype=dtype, overwrite=True), message)  # noqa: B023
    for _ in range(2):
        convert(small, tmp_path / "widened", to="hf", overwrite=True)
    convert(half, half, dtype="float32", overwrite=True)
    convert(tiny_bert, full, dtype="bfloat16", overwrite=True)  # The source stays.
    assert [read_json(folder / "config.json")["dtype"] for folder in (half, full)] == ["float32", "bfloat16"]


@pytest.mark.parametrize("poorer", [{"quantize": 8}, {"dtype": "float16"}])
def test_a_widened_model_is_replaced_by_another_that_is_as_precise(tiny_bert, finished, tmp_path, poorer):
    small, plain = tmp_path / "small", tmp_path / "plain"
    for model in (tiny_bert, finished):
        convert(model, small, overwrite=True, **poorer)
        convert(small, plain, to="hf", dtype="float32", overwrite=True)
    expected = convert(small, tmp_path / "new", to="hf", dtype="float32")
    assert_same_parameters(mlx_mlm.load(plain), mlx_mlm.load(expected))
    smaller = convert(tiny_bert, tmp_path / "smaller", quantize=4)
    assert_refused(plain, lambda: convert(smaller, plain, overwrite=True), "only copy")


def test_a_users_model_that_was_converted_in_place_is_still_the_users(writers, tiny_modernbert, tmp_path):
    model = copy(tiny_modernbert, tmp_path / "model")
    convert(model, model, overwrite=True)
    assert (model / "tokenizer_config.json").read_bytes() == (tiny_modernbert / "tokenizer_config.json").read_bytes()
    assert_refused(model, lambda: writers["convert"](model), "mlx-mlm did not write it")
    assert_same_parameters(mlx_mlm.load(model), mlx_mlm.load(tiny_modernbert))


@pytest.mark.parametrize("name", ["out.npy", "out.jsonl", "x" * 250 + ".npy"])
def test_two_commands_with_one_output_leave_wholly_one_result(tiny_bert, tmp_path, name):
    path = tmp_path / name
    first, second = (
        mlx_mlm.stream_vectors([text] * n, model=tiny_bert, output=path) for text, n in [("a", 3), ("b", 2)]
    )
    (_, vectors), _ = next(first), next(second)
    list(second), list(first)
    lines = () if path.suffix == ".npy" else path.read_text().splitlines()
    written = np.float32([json.loads(line)["embedding"] for line in lines]) if lines else np.load(path)
    np.testing.assert_array_equal(written, vectors)
    assert list(tmp_path.iterdir()) == [path]


def test_embed_replaces_only_vectors_and_what_a_killed_command_left(tiny_bert, tmp_path):
    (tmp_path / "labels.jsonl").write_text('{"text": "a", "label": "b"}\n')
    np.save(tmp_path / "labels.npy", np.arange(3))
    for name in ("labels.jsonl", "labels.npy"):
        with pytest.raises(MlxMlmError, match="not a result of this command"):
            mlx_mlm.embed("a", model=tiny_bert, output=tmp_path / name)
    left = tmp_path / ".out.partial-0123456789ab.npy"
    left.write_text("half")
    os.utime(left, (0, 0))
    for name in ("out.npy", "out.jsonl") * 2:
        mlx_mlm.embed('a "b"', model=tiny_bert, output=tmp_path / name)
    assert not left.exists()
