import gzip
import importlib.util
import io
import json
import logging
import os
import random
import subprocess
import sys
from collections import Counter

import pytest

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import LOCK
from mlx_mlm.data import corpus
from mlx_mlm.data.corpus import load_corpus, load_documents
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.sources import check_sources
from tests.data.helpers import sentences, texts_of, write

AUTO = ReadOptions()


@pytest.fixture
def read(tokenizer):
    return lambda *sources: texts_of(load_documents(list(map(str, sources)), tokenizer, AUTO), tokenizer)


@pytest.fixture
def sides(tokenizer):
    def load(*sources, **settings):
        found = load_corpus(list(map(str, sources)), tokenizer, AUTO, **settings)
        return texts_of(found.train, tokenizer), found.valid and texts_of(found.valid, tokenizer)

    return load


@pytest.mark.parametrize("fraction", [None, 0.2])
def test_the_split_keeps_every_document_and_puts_copies_on_one_side(tmp_path, sides, fraction):
    lines = sentences(600)
    paths = write(tmp_path / "a.txt", lines), write(tmp_path / "b.txt", lines[:300])
    train, valid = sides(*paths, valid_fraction=fraction, deduplicate=False)
    assert Counter(train + valid) == Counter(lines + lines[:300])
    assert not set(train) & set(valid)
    assert len(valid) / 900 == pytest.approx(fraction or 0.05, rel=0.2)


def test_the_split_does_not_depend_on_the_order_of_documents(tmp_path, sides):
    lines = sentences(300)
    shuffled = random.Random(0).sample(lines, 300)
    assert set(sides(write(tmp_path / "a.txt", lines))[1]) == set(sides(write(tmp_path / "b.txt", shuffled))[1])


def test_the_automatic_split_is_capped_and_passes_over_huge_documents(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_VALID_TOKENS", 200)
    path = write(tmp_path / "a.txt", sentences(100) + [f"{n}" + " cat" * 500 for n in range(100)])
    assert 200 <= load_corpus([path], tokenizer, AUTO).valid.tokens < 230


@pytest.mark.parametrize("lines", [["hi"], ["the cat sat"] * 100, sentences(3)])
def test_a_tiny_corpus_is_all_for_training_and_says_so(tmp_path, sides, caplog, lines):
    assert sides(write(tmp_path / "a.txt", lines)) == (lines, None)
    assert "no validation" in caplog.text


def test_validation_files_win_their_duplicates(tmp_path, sides, caplog):
    lines = sentences(30)
    train, valid = write(tmp_path / "a.txt", lines[:20]), write(tmp_path / "b.txt", lines[15:])
    assert sides(train, valid_sources=[valid]) == (lines[:15], lines[15:])
    assert "has them too: 5" in caplog.text
    with pytest.raises(MlxMlmError, match="nothing is left to train on"):
        sides(train, valid_sources=[train])


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("x-en-train.txt", "x-en-dev.txt", "x-en-test.txt"),
        ("train/0.txt", "validation/0.txt", "test/0.txt"),
    ],
)
def test_a_folder_with_splits_is_used_as_it_is_divided(tmp_path, sides, read, caplog, names):
    folder, parts = tmp_path / "d", [sentences(50, tag) for tag in "abc"]
    for name, lines in zip(names, parts, strict=True):
        write(folder / name, lines)
    assert sides(folder) == (parts[0], parts[1])
    assert sides(folder, valid_fraction=0) == (parts[0], None)
    with caplog.at_level(logging.INFO):
        assert read(folder) == parts[2]
    assert "its test split" in caplog.text
    (folder / names[2]).unlink()
    assert read(folder) == parts[1]


def test_notes_that_mention_trains_and_tests_are_not_splits(tmp_path, read):
    for name in ("blood-test", "night-train", "other"):
        write(tmp_path / "d" / f"{name}.txt", [name])
    assert read(tmp_path / "d") == ["blood-test", "night-train", "other"]


@pytest.mark.parametrize("weights", [(4, 1), (0.1, 0.9)])
def test_weights_are_shares_of_training_tokens(tmp_path, tokenizer, sides, weights):
    paths = write(tmp_path / "a.txt", sentences(200, "a")), write(tmp_path / "b.txt", sentences(400, "b"))
    train, valid = sides(*paths, weights=weights)
    first = [text for text in train if text[0] == "a"]
    tokens = [sum(len(tokenizer.backend.encode(text).ids) - 2 for text in texts) for texts in (first, train)]
    assert tokens[0] / tokens[1] == pytest.approx(weights[0] / sum(weights), abs=0.001)
    assert sorted(first + [text for text in valid if text[0] == "a"]) == sorted(sentences(200, "a"))
    assert not set(train) & set(valid) and {text[0] for text in valid} == {"a", "b"}


def test_the_fingerprint_follows_documents_weights_and_split_but_not_paths(tmp_path, tokenizer):
    a, b = write(tmp_path / "a.txt", sentences(99, "a")), write(tmp_path / "b.txt", sentences(99, "b"))
    same = write(tmp_path / "c.jsonl", [json.dumps({"text": line}) for line in sentences(99, "a")])

    def of(*sources, **settings):
        return load_corpus(sources, tokenizer, AUTO, **settings).fingerprint

    assert of(a, b) == of(same, b)
    assert len({of(a), of(a, b), of(a, b, weights=(1, 2)), of(a, b, weights=(1, 3)), of(a, b, valid_fraction=0.3)}) == 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": (1,)}, "one weight for each"),
        ({"weights": (1, 0)}, "more than 0"),
        ({"weights": (1, 1e6)}, "would be repeated"),
        ({"valid_fraction": 1}, "less than 1"),
    ],
)
def test_impossible_settings_are_refused(tmp_path, sides, settings, message):
    with pytest.raises(MlxMlmError, match=message):
        sides(write(tmp_path / "a.txt", ["cat"]), write(tmp_path / "b.txt", ["dog"]), **settings)


def test_a_folder_is_read_in_order_and_what_is_skipped_is_shown(tmp_path, read, caplog):
    folder = tmp_path / "d [1]"
    for name in ("b.txt", "a/z.md", "README.md", ".git/config", "._b.txt", "~$b.txt"):
        write(folder / name, [name])
    (folder / "photo.png").write_bytes(bytes(range(256)))
    (folder / "empty.txt").touch()
    (folder / "loop").symlink_to(folder)
    (folder / "gone.txt").symlink_to(folder / "nowhere")
    with caplog.at_level(logging.INFO):
        assert read(folder) == ["a/z.md", "b.txt"]
    for shown in ("system files: 3", "README.md", "photo.png: skipped", "empty.txt: skipped", "gone.txt"):
        assert shown in caplog.text


def test_tables_of_numbers_and_run_folders_are_passed_over_and_markup_is_mentioned(tmp_path, read, caplog):
    write(tmp_path / "d/counts.csv", ["id,n", "1,2", "3,4"])
    write(tmp_path / "d/page.tex", ["<p>cat</p>"])
    write(tmp_path / "d/run/metrics.txt", ["dog"])
    (tmp_path / "d/run" / LOCK).touch()
    with caplog.at_level(logging.INFO):
        assert read(tmp_path / "d") == ["<p>cat</p>"]
    assert all(shown in caplog.text for shown in ("counts.csv: skipped", "markup included", "training runs: 1"))
    with pytest.raises(MlxMlmError, match="hold no words"):
        read(tmp_path / "d/counts.csv")


def test_patterns_reach_into_subfolders(tmp_path, read):
    for name in ("b.txt", "a/z.txt", "c.md"):
        write(tmp_path / name, [name])
    assert read(tmp_path / "**" / "*.txt") == ["a/z.txt", "b.txt"]


@pytest.mark.parametrize(
    "data",
    [b"cat\ndog\n", gzip.compress(b'{"text":"cat"}\n"dog"'), b"id,text\n1,cat\n2,dog"],
    ids=["text", "gzip", "table"],
)
def test_standard_input_and_pipes_are_read_by_their_look(read, monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    out, into = os.pipe()
    os.write(into, data)
    os.close(into)
    assert read("-", f"/dev/fd/{out}") == ["cat", "dog"] * 2
    os.close(out)


@pytest.mark.parametrize("content", ["", " \n\n", "\ufeff"])
def test_an_empty_corpus_is_refused(tmp_path, read, content):
    (tmp_path / "a.txt").write_text(content, encoding="utf-8")
    with pytest.raises(MlxMlmError, match=r"no text in .*a\.txt"):
        read(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([], "--data"),
        (["note.txt"], "Did you mean notes.txt"),
        (["*.csv"], "No file matches"),
        (["owner/name"], "hf:owner/name"),
        (["-", "-"], "only once"),
        (["x" * 5000], "no file or folder"),
    ],
)
def test_a_missing_source_is_refused_with_a_hint(tmp_path, monkeypatch, sources, message):
    write(tmp_path / "notes.txt", ["cat"])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MlxMlmError, match=message):
        check_sources(sources)


def test_hugging_face_data_sets_are_read_with_their_splits(tmp_path, sides, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    parts = {"train": sentences(9, "a"), "validation": sentences(3, "b")}
    tables = datasets.DatasetDict({split: datasets.Dataset.from_dict({"text": parts[split]}) for split in parts})
    tables.save_to_disk(tmp_path / "saved", num_shards={"train": 2, "validation": 1})
    (tmp_path / "repository").mkdir()
    for split in parts:
        tables[split].to_parquet(tmp_path / "repository" / f"{split}.parquet")
    assert sides(tmp_path / "saved") == sides(f"hf:{tmp_path / 'repository'}") == tuple(parts.values())
    with pytest.raises(MlxMlmError, match="Cannot load the data set"):
        sides(f"hf:{tmp_path / 'repository'}:nonsense")


def test_a_missing_extra_names_the_install_command(tmp_path, read, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    for source in (write(tmp_path / "a.parquet", ["PAR1"]), "hf:owner/name"):
        with pytest.raises(MlxMlmError, match=r"pip install 'mlx-mlm\[datasets\]'"):
            read(source)


def test_the_options_import_nothing_heavy():
    code = "import sys, mlx_mlm.data.options; print(sorted({'numpy', 'tokenizers', 'rich'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
