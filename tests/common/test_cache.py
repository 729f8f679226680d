import json
import os

import pytest
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm.cli import main
from mlx_mlm.common import cache
from mlx_mlm.common.files import locked
from mlx_mlm.data.corpus import load_documents
from mlx_mlm.data.files import Notes
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import read_texts
from mlx_mlm.data.sources import open_source
from tests.data.helpers import make_tokenizer, sentences, write

KEY = "0123456789abcdef" * 2


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_MLM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def load(root, tmp_path):
    """Tokenize the corpus of this number. All are about the same size."""
    tokenizer = make_tokenizer("bpe")

    def load(number):
        path = write(tmp_path / f"{number}.txt", [*sentences(300), str(number)])
        return load_documents([path], tokenizer, ReadOptions(split_by="line"))

    return load


def put(root, name, size=100):
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    os.utime(path, (0, 0))
    return path


def stores(root):
    return {path.parent for path in root.glob("tokens/*/tokens.bin")}


def test_the_cap_removes_what_was_used_longest_ago(root, load, monkeypatch):
    made = []
    for number in range(3):
        load(number)
        made += stores(root) - set(made)
        for path in made[-1].iterdir():
            os.utime(path, (number + 1, number + 1))
    size = mlx_mlm.cache_usage().bytes
    oldest = put(root, f"documents/{KEY}.jsonl.gz")
    monkeypatch.setenv("MLX_MLM_CACHE_SIZE", f"{1.1 * size / 2**20:.6f}MB")
    load(0)
    load(3)
    assert [folder.exists() for folder in made] == [True, False, True] and not oldest.exists()
    assert mlx_mlm.cache_usage().bytes <= mlx_mlm.cache_usage().cap


def test_what_is_in_use_stays_even_above_the_cap(root, load, monkeypatch):
    monkeypatch.setenv("MLX_MLM_CACHE_SIZE", "0")
    documents = load(0)
    building, extracted = put(root, f"tokens/{KEY}.partial/tokens.bin"), put(root, f"documents/{KEY}.jsonl.gz")
    with locked(root / f"tokens/{KEY}.lock"), cache.using("documents"):
        assert mlx_mlm.clear_cache().removed_bytes <= 32
        assert len(stores(root)) == 2 and building.exists() and extracted.exists()
    del documents
    assert mlx_mlm.clear_cache().bytes == 0 and not list((root / "tokens").iterdir())


def test_extracted_text_is_kept_while_it_is_read_and_then_falls_under_the_cap(root, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_MLM_CACHE_SIZE", "0")
    (tmp_path / "pages").mkdir()
    for name in "ab":
        (tmp_path / f"pages/{name}.html").write_text(
            f"<html><body><p>This is the text of page {name}.</p></body></html>"
        )
    with open_source(str(tmp_path / "pages")) as source:
        texts = read_texts(source.files, ReadOptions(), Notes())
        assert "page a" in next(texts)
        assert mlx_mlm.clear_cache().caches["documents"] > 0
        assert "page b" in list(texts)[-1]
    del source, texts
    assert mlx_mlm.cache_usage().bytes == 0


def test_clearing_leaves_every_file_that_is_not_ours(root, load, tmp_path):
    load(0)
    names = ["notes.txt", "tokens/mine.txt", "tokens/mine/tokens.bin", f"tokens/{KEY}/mine", "native/mine.so"]
    names += ["native/mine.failed", "races/2024.json", "documents/thesis.pdf", f"documents/{KEY}.pdf", f"other/{KEY}"]
    mine = [*(put(root, name) for name in names), put(tmp_path, "elsewhere/tokens.bin")]
    (root / "tokens" / ("f" * 32)).symlink_to(tmp_path / "elsewhere")
    ours = [put(root, name) for name in (f"native/kernels-{KEY[:20]}.so", f"races/{KEY[:20]}.json")]

    shown = json.loads(CliRunner().invoke(main, ["cache", "--json"]).stdout)
    assert (shown["path"], shown["cap"], shown["caches"]["native"]) == (str(root), 10 * 2**30, 100)
    assert str(root) in CliRunner().invoke(main, ["cache"]).stdout
    cleared = json.loads(CliRunner().invoke(main, ["cache", "clear", "--json"]).stdout)
    assert (cleared["bytes"], cleared["removed_bytes"]) == (0, shown["bytes"])
    assert all(path.exists() for path in mine) and not any(path.exists() for path in ours)


def test_a_cap_without_a_unit_is_refused_by_name(root, monkeypatch):
    monkeypatch.setenv("MLX_MLM_CACHE_SIZE", "5")
    with pytest.raises(mlx_mlm.MlxMlmError, match="MLX_MLM_CACHE_SIZE cannot be '5'"):
        mlx_mlm.cache_usage()
