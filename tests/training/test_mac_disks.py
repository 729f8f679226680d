"""What macOS does to files: ``._NAME`` beside each on exFAT and SMB, and content that is moved to iCloud."""

import errno
import json
import logging
import os
import platform
import shutil
from pathlib import Path

import pytest

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.common.macos import SF_DATALESS
from mlx_mlm.data import store
from mlx_mlm.training import checkpoints as checkpoint_files
from mlx_mlm.training import preparing
from tests.support.checkpoints import read_json
from tests.support.runs import Job, checkpoints


@pytest.fixture
def job(tiny_bert, corpus, tmp_path, monkeypatch):
    """With a text of its own, which no store holds yet."""
    monkeypatch.setattr(store, "cache_folder", lambda name: tmp_path / name)
    return Job(tiny_bert, Path(shutil.copy(corpus, tmp_path)), tmp_path, steps=2, valid_fraction=0)


def test_a_run_on_a_disk_with_attribute_files_starts_and_removes_its_old_checkpoints(job, monkeypatch):
    save, unlink = checkpoint_files.save_snapshot, os.unlink

    def save_with_attributes(pretrained, folder):
        save(pretrained, folder)
        for path in list(folder.iterdir()):
            path.with_name(f"._{path.name}").write_bytes(b"attributes")

    def unlink_with_attributes(path, **options):
        unlink(path, **options)
        if str(path).startswith("._"):  # as if it had gone already, with its file
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")

    monkeypatch.setattr(checkpoint_files, "save_snapshot", save_with_attributes)
    monkeypatch.setattr(os, "unlink", unlink_with_attributes)
    (job.root / "run").mkdir()
    (job.root / "run" / "._.mlx-mlm.lock").write_bytes(b"attributes")
    folder = job(save_every=1, keep_checkpoints=1).output
    assert checkpoints(folder) == [2]
    listed = read_json(folder / "checkpoints/step-0000002/state.json")["files_crc32"]
    assert "config.json" in listed and "._config.json" not in listed


def test_a_checkpoint_that_lists_attribute_files_opens_without_them(job):
    folder = job().output
    path = folder / "checkpoints/step-0000002/state.json"
    manifest = read_json(path)
    manifest["files_crc32"]["._model.safetensors"] = 1
    path.write_text(json.dumps(manifest))
    assert mlx_mlm.train(output=folder, resume=True, steps=3).steps == 3


@pytest.fixture
def evict(monkeypatch):
    """Mark a file as evicted. Opening it then downloads it, which changes its ctime; or fails, when offline."""
    evicted, stat, opened = {}, Path.stat, Path.open

    class Dataless:
        st_flags = SF_DATALESS

        def __init__(self, status):
            self.status = status

        def __getattr__(self, name):
            return getattr(self.status, name)

    def flagged(path, **options):
        return Dataless(stat(path, **options)) if path in evicted else stat(path, **options)

    def downloading(path, *arguments, **options):
        if evicted.get(path) == "offline":
            raise OSError(errno.EDEADLK, "Resource deadlock avoided")
        if evicted.pop(path, None):
            path.chmod(0o640)
        return opened(path, *arguments, **options)

    monkeypatch.setattr(Path, "stat", flagged)
    monkeypatch.setattr(Path, "open", downloading)
    return evicted.__setitem__


def test_evicted_text_is_downloaded_with_one_notice(job, evict, caplog):
    caplog.set_level(logging.INFO, "mlx_mlm")
    evict(job.options["data"], "online")
    assert job().steps == 2
    assert caplog.text.count("corpus.txt: downloading 1 file") == 1


def test_a_download_that_fails_names_the_file(job, evict):
    folder, labelled = job().output, job.root / "labelled.csv"
    labelled.write_text("text,label\nThe cat sat.,a\nThe dog ran.,b\n")
    for path, command in [
        (labelled, lambda: Job(job.options["model"], labelled, job.root, "classify")("classifier")),
        (job.options["data"], lambda: job("other")),
        (folder / "checkpoints/step-0000002/model.safetensors", lambda: job(resume=True, steps=3)),
    ]:
        evict(path, "offline")
        with pytest.raises(MlxMlmError, match=f"{path.name} is in iCloud.*Download Now"):
            command()


def test_any_other_file_that_macos_will_not_download_is_explained(job, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EDEADLK, "Resource deadlock avoided", "model.safetensors")

    monkeypatch.setattr(preparing, "adapted", refuse)
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setenv("PATH", "")  # no caffeinate
    with pytest.raises(MlxMlmError, match=r"model\.safetensors is in iCloud"):
        job()


@pytest.mark.parametrize("rewritten", [False, True])
def test_a_file_that_is_touched_while_it_is_read_is_judged_by_its_bytes(job, monkeypatch, rewritten):
    path, real = job.options["data"], store.tokenize

    def syncing(*arguments):
        yield from real(*arguments)
        before = path.stat()
        path.write_bytes(path.read_bytes()[:: -1 if rewritten else 1])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    monkeypatch.setattr(store, "tokenize", syncing)
    if rewritten:
        with pytest.raises(MlxMlmError, match="changed while it was being read"):
            job()
    else:
        assert job().steps == 2
