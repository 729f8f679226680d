import errno
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data import store, tokenizing
from mlx_mlm.data.corpus import load_documents
from mlx_mlm.data.options import ReadOptions
from tests.data.helpers import WORDS, make_tokenizer, seeded, sentences, texts_of, write

LINES = ReadOptions(split_by="line")


def load(path, tokenizer):
    return load_documents([str(path)], tokenizer, LINES)


@pytest.fixture
def builds(monkeypatch):
    """One entry for each time the tokenizer is run."""
    calls = []
    monkeypatch.setattr(store, "tokenize", lambda *args: calls.append(1) or tokenizing.tokenize(*args))
    return calls


@seeded
@given(lines=st.lists(st.lists(st.sampled_from([*WORDS, "x,y", "né", "42."]), min_size=1).map(" ".join), min_size=1))
def test_ids_are_the_librarys_however_texts_are_cut_and_batched(tmp_path, monkeypatch, any_tokenizer, lines):
    monkeypatch.setattr(tokenizing, "PART_CHARACTERS", 64)
    monkeypatch.setattr(tokenizing, "BATCH_CHARACTERS", 100)
    lines = [*lines, " and the ".join(lines * 3), *lines]
    documents = load(write(tmp_path / "a.txt", lines), any_tokenizer)
    expected = [any_tokenizer.backend.encode(line, add_special_tokens=False).ids for line in lines]
    assert [documents[i].tolist() for i in range(len(documents))] == expected
    assert documents.unknown == sum(ids.count(any_tokenizer.unk_id) for ids in expected)
    hashes = documents.hashes.tolist()
    assert [hashes.index(value) for value in hashes] == [expected.index(ids) for ids in expected]


def test_a_long_line_with_no_spaces_is_kept_whole(tmp_path, tokenizer):
    line = "漢字" * 20_000
    assert texts_of(load(write(tmp_path / "a.txt", [line]), tokenizer), tokenizer) == [line]


def test_a_typed_control_token_is_text(tmp_path, any_tokenizer):
    documents = load(write(tmp_path / "a.txt", ["a [SEP] cat[MASK] [PAD][CLS]", "dog"]), any_tokenizer)
    spelt = "".join(map(any_tokenizer.backend.id_to_token, documents[0].tolist()))
    assert not set(documents[0].tolist()) & any_tokenizer.special_ids
    assert spelt.translate(dict.fromkeys(map(ord, "#▁Ġ"))).lower() == "a[sep]cat[mask][pad][cls]"
    assert documents[1].tolist() == any_tokenizer.backend.encode("dog", add_special_tokens=False).ids
    assert any_tokenizer.mask_id in any_tokenizer.backend.encode("[MASK]").ids


def test_a_document_without_tokens_is_counted(tmp_path, caplog):
    assert len(load(write(tmp_path / "a.txt", ["cat", "\u200b", "dog"]), make_tokenizer("wordpiece"))) == 2
    assert "finds no token: 1" in caplog.text


def test_the_same_content_is_tokenized_once_and_its_notes_are_shown_again(tmp_path, tokenizer, builds, caplog):
    load(write(tmp_path / "a.jsonl", ['{"text": "cat"}', '{"text": null}']), tokenizer)
    with caplog.at_level(logging.INFO):
        again = load(shutil.copy(tmp_path / "a.jsonl", tmp_path / "b.jsonl"), tokenizer)
    assert len(builds) == 1 and texts_of(again, tokenizer) == ["cat"]
    assert "b.jsonl: skipped rows with no text: 1 (line 2)" in caplog.text


def test_another_tokenizer_or_option_gets_its_own_store(tmp_path, tokenizer):
    path = write(tmp_path / "a.txt", ["cat", "dog"])
    assert len(load(path, tokenizer)) == 2
    assert len(load_documents([path], tokenizer, ReadOptions(split_by="file"))) == 1
    assert load(path, make_tokenizer("wordpiece"))[0].tolist() == [6]


@pytest.mark.parametrize("settled", [False, True])
def test_a_change_that_keeps_size_and_date_is_noticed(tmp_path, tokenizer, monkeypatch, settled):
    monkeypatch.setattr(store, "_SETTLED_SECONDS", -1 if settled else 1000)
    path = Path(write(tmp_path / "a.txt", ["cat"]))
    before = path.stat()
    load(path, tokenizer)
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        write(path, ["dog"])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts_of(load(path, tokenizer), tokenizer) == ["dog"]


def test_an_untouched_file_is_not_read_again(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(store, "_SETTLED_SECONDS", -1)
    path = write(tmp_path / "a.txt", ["cat"])
    load(path, tokenizer)
    monkeypatch.delattr(store.File, "open")
    assert texts_of(load(path, tokenizer), tokenizer) == ["cat"]


@pytest.mark.parametrize("name", ["tokens.bin", "documents.bin", "store.json"])
@pytest.mark.parametrize("size", [0, 24, None])
def test_a_damaged_store_is_made_again(tmp_path, tokenizer, stores, name, size):
    path = write(tmp_path / "a.txt", sentences(20))
    load(path, tokenizer)
    (victim,) = stores.glob(f"*/{name}")
    victim.unlink() if size is None else os.truncate(victim, size)
    assert texts_of(load(path, tokenizer), tokenizer) == sentences(20)


@pytest.mark.parametrize("name", ["tokens.bin", "documents.bin", "store.json"])
def test_so_is_one_in_which_any_byte_has_changed(tmp_path, tokenizer, stores, builds, name):
    path = write(tmp_path / "a.txt", sentences(20))
    load(path, tokenizer)
    (victim,) = stores.glob(f"*/{name}")
    sound = victim.read_bytes()
    places = [0, 12, 25, len(sound) // 2, len(sound) - 2]
    for place in places:
        victim.write_bytes(sound[:place] + bytes([sound[place] ^ 4]) + sound[place + 1 :])
        assert texts_of(load(path, tokenizer), tokenizer) == sentences(20)
    assert len(builds) == 1 + len(places)


def test_a_newer_store_is_refused_by_name(tmp_path, tokenizer, stores):
    path = write(tmp_path / "a.txt", ["cat"])
    load(path, tokenizer)
    next(stores.glob("*/store.json")).write_text(json.dumps({"version": 99}))
    with pytest.raises(MlxMlmError, match="version 99"):
        load(path, tokenizer)


@pytest.mark.parametrize("trouble", ["No space left.*MLX_MLM_CACHE", "changed while"])
def test_a_failed_build_leaves_no_store(tmp_path, tokenizer, stores, monkeypatch, trouble):
    path = tmp_path / "a.txt"

    def troubled(*args):
        yield from tokenizing.tokenize(*args)
        if trouble != "changed while":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, ["a longer file"])

    monkeypatch.setattr(store, "tokenize", troubled)
    with pytest.raises(MlxMlmError, match=trouble):
        load(write(path, ["cat"]), tokenizer)
    assert not [entry for entry in stores.iterdir() if entry.is_dir()]


CHILD = """
import os, sys, time
from mlx_mlm.data import corpus, options, store, tokenizing
from tests.data.helpers import make_tokenizer

def tokenize(*args):
    print("built", flush=True)
    yield from tokenizing.tokenize(*args)
    os.kill(os.getpid(), 9) if sys.argv[2] == "die" else time.sleep(0.5)

store.tokenize = tokenize
print(corpus.load_documents([sys.argv[1]], make_tokenizer("wordpiece"), options.ReadOptions()).fingerprint)
"""


def test_after_a_kill_processes_that_start_together_build_one_whole_store(tmp_path, stores):
    path = write(tmp_path / "a.txt", sentences(2000))

    def start(fate):
        command = [sys.executable, "-c", CHILD, path, fate]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2])

    assert start("die").communicate()[0] == "built\n" and list(stores.glob("*.partial/tokens.bin"))
    printed = [word for child in [start("live") for _ in range(3)] for word in child.communicate()[0].split()]
    assert sorted(printed) == sorted(["built", *[load(path, make_tokenizer("wordpiece")).fingerprint] * 3])
