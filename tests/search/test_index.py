"""``index`` and ``search``."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.common.outputs import locked_folder
from mlx_mlm.indexing import build
from mlx_mlm.indexing.search import SearchIndex
from mlx_mlm.retrieval.embedder import Embedder
from tests.support import documents as write
from tests.support.checkpoints import edit_json, read_tensors, write_tensors
from tests.support.corpus import lines
from tests.support.finetuned import untrained, write_jsonl
from tests.support.search import bm25, json_of, mixed, run, their_cosines
from tests.support.sentences import make_embedder

TEXTS = [line for line in lines(80) if len(line.split()) < 25][:40]
QUERIES = ["old cat on a mat", "doctor in Paris"]


def rows(path, texts=TEXTS):
    return write_jsonl(path, [{"_id": f"d{number}", "text": text} for number, text in enumerate(texts)])


def hits(index, query=QUERIES[0], **options):
    return mlx_mlm.search(query, index=index, **options)[0].hits


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def built(embedder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    mlx_mlm.index(rows(folder / "rows.jsonl"), model=embedder, output=folder / "index", language="none")
    return folder


@pytest.fixture
def index(built, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(built / "index", tmp_path / "index")


@pytest.fixture
def embedded(monkeypatch):
    """The passages that the model is given."""
    texts, real = [], Embedder.stream_documents
    monkeypatch.setattr(Embedder, "stream_documents", lambda self, batch: texts.extend(batch) or real(self, batch))
    return texts


@pytest.mark.pretend_gpu
def test_scores_are_those_of_sentence_transformers_with_its_prompts_of_bm25_and_of_their_mix(built, embedder):
    cosines, lexical = their_cosines(embedder, QUERIES, TEXTS), bm25(QUERIES, TEXTS)
    for mode, scores in [("dense", cosines), ("lexical", lexical), (None, mixed(cosines, lexical))]:
        results = json_of("search", "--index", built / "index", "--top-k", 5, *QUERIES, *["--mode", mode] * bool(mode))
        assert [result["query"] for result in results] == QUERIES
        for result, expected in zip(results, scores, strict=True):
            numbers = [int(hit["id"][1:]) for hit in result["hits"]]
            found = [hit["score"] for hit in result["hits"]]
            assert found == pytest.approx(expected[numbers], abs=3e-3)
            assert found == pytest.approx(np.sort(expected)[::-1][:5], abs=3e-3)
            assert [hit["text"] for hit in result["hits"]] == [TEXTS[number] for number in numbers]


def test_queries_come_from_standard_input_a_file_or_an_open_index(built, tmp_path):
    expected = json_of("search", "--index", built / "index", *QUERIES)
    assert json_of("search", "--index", built / "index", input="\n".join(QUERIES)) == expected
    table = write_jsonl(tmp_path / "q.jsonl", [{"query": query, "note": "not this one"} for query in QUERIES])
    assert json_of("search", "--index", built / "index", "--data", table) == expected
    found, empty = mlx_mlm.SearchIndex(built / "index").search([QUERIES[0], " "], top_k=10**12)
    assert [hit.id for hit in found.hits[:10]] == [hit["id"] for hit in expected[0]["hits"]]
    assert len(found.hits) == len(TEXTS) and empty.hits == []


def test_a_hit_names_its_document_file_and_place_in_every_format(embedder, tmp_path, monkeypatch):
    import pyarrow.parquet

    monkeypatch.chdir(tmp_path)
    (docs := tmp_path / "docs" / "inner").mkdir(parents=True)
    long = " ".join(TEXTS[:12])
    mails = [b"From a@example.org Mon Jan  1 00:00:00 2024\n" + write.mail("Hi", text) for text in ("No.", "A heron.")]
    files = {
        "a.pdf": write.pdf([write.lines([TEXTS[0]]), write.lines(["The otter swam."])]),
        "b.docx": write.docx("".join(map(write.paragraph, [*TEXTS[:9], "It ran " * 19 + "badger."]))),
        "c.md": b"# One\n\nIt sat.\n\n# Two\n\nThe weasel\nran.\x1b]0;x\n",
        "d.txt": b"It sat.\nIt ran.\nThe stoat hid.\n",
        "e.csv": b'id,title,text\nA7,Ferret,"It sat\nthere."\nA8,,The marten ran away.\n',
        "f.jsonl": json.dumps({"text": f"The mink sat. {long} The mink and the vole ran."}).encode(),
        "g.mbox": b"\n".join(mails),
    }
    for name, content in files.items():
        (docs / name).write_bytes(content)
    pyarrow.parquet.write_table(pyarrow.table({"id": [41], "text": ["The shrew slept."]}), docs / "h.parquet")
    for data in ("docs", "docs", "docs/**/*"):  # An index among its documents is not one of them.
        [result] = json_of("index", "--model", embedder, "--data", data, "--output", "docs/index")
        assert result["documents"] == 12 < result["passages"]
    opened = SearchIndex("docs/index")
    for word, name, source in [
        ("otter", "a.pdf", "a.pdf, page 2"),
        ("badger", "b.docx", "b.docx, paragraph 10"),
        ("weasel", "c.md", "c.md, line 5"),
        ("stoat", "d.txt:3", "d.txt, line 3"),
        ("ferret", "A7", "e.csv, line 2"),
        ("marten", "A8", "e.csv, line 4"),
        ("mink vole", "f.jsonl:1", "f.jsonl, line 1, part"),
        ("heron", "g.mbox:2", "g.mbox, message 2"),
        ("shrew", "41", "h.parquet, line 1"),
    ]:
        [hit] = opened.search(word, mode="lexical")[0].hits
        assert hit.id == (f"inner/{name}" if "." in name else name) and hit.source.startswith(f"docs/inner/{source}")
        assert word.split()[-1] in f"{hit.title} {hit.text}".lower()
    printed = run("search", "--index", "docs/index", "--top-k", 1, "--mode", "lexical", "weasel", color=True).stdout
    assert "docs/inner/c.md, line 5" in printed and "The weasel ran." in printed and "\x1b]" not in printed
    assert not any("docs/index" in report.name and report.examples for report in mlx_mlm.inspect("docs").files)


def test_a_reranker_sorts_the_best_hits_by_its_own_scores(built, tiny_bert, embedder, tmp_path):
    from sentence_transformers import CrossEncoder

    reranker = untrained(tiny_bert, tmp_path / "reranker", ["score"])
    candidates = [hit.text for hit in hits(built / "index", top_k=12)]
    theirs = CrossEncoder(str(reranker), device="cpu").rank(QUERIES[0], candidates, top_k=3)
    found = hits(built / "index", top_k=3, rerank=reranker, rerank_depth=12)
    assert [hit.text for hit in found] == [candidates[each["corpus_id"]] for each in theirs] != candidates[:3]
    assert [hit.score for hit in found] == pytest.approx([each["score"] for each in theirs], abs=1e-3)
    for precision in ({"quantize": 8}, {"dtype": "bfloat16"}):
        rounded = hits(built / "index", rerank=reranker, **precision)
        expected = mlx_mlm.predict([hit.text for hit in rounded], model=reranker, query=QUERIES[0], **precision)
        assert [hit.score for hit in rounded] == pytest.approx([each.score for each in expected], abs=1e-6)
    with pytest.raises(MlxMlmError, match="is no reranker"):
        hits(built / "index", rerank=embedder)


def test_indexing_again_embeds_only_what_changed_and_equals_a_new_index(index, embedder, embedded, tmp_path):
    (index / "notes.txt").write_text("mine")
    texts = ["The pizza is ok.", *TEXTS[:0:-1], "I eat it."]
    data = rows(tmp_path / "renamed.jsonl", texts)
    result = mlx_mlm.index(data, output=index)
    assert embedded == [texts[0], texts[-1]]
    assert (result.documents, result.embedded, result.language) == (41, 2, "none")
    assert len(list(index.glob("data-*"))) == 1 and (index / "notes.txt").read_text() == "mine"
    mlx_mlm.index(data, model=embedder, output=tmp_path / "new", language="none")
    updated, new = ({hit.text: hit.score for hit in hits(each, top_k=99)} for each in (index, tmp_path / "new"))
    assert updated == pytest.approx(new, abs=3e-3) and updated.keys() == set(texts)


def test_prompts_and_shorter_vectors_are_kept_for_searches_and_updates(built, index, embedder):
    data = built / "rows.jsonl"
    assert mlx_mlm.index(data, output=index, query_prompt="ok ", document_prompt="it ", truncate_dim=9).embedded == 40
    assert mlx_mlm.index(data, output=index).embedded == 0
    [hit] = hits(index, mode="dense", top_k=1)
    query, passage = mlx_mlm.embed([f"ok {QUERIES[0]}", f"it {hit.text}"], model=embedder)[:, :9]
    assert hit.score == pytest.approx(query @ passage / np.linalg.norm(query) / np.linalg.norm(passage), abs=1e-3)


def test_a_model_that_scores_by_dot_product_is_not_normalised(built, index, embedder, tmp_path):
    model = shutil.copytree(embedder, tmp_path / "dot")
    edit_json(model / "config_sentence_transformers.json", similarity_fn_name="dot")
    assert mlx_mlm.index(built / "rows.jsonl", model=model, output=index).embedded == 40
    assert hits(index, mode="dense")[0].score == pytest.approx(their_cosines(model, QUERIES, TEXTS)[0].max(), rel=1e-3)
    edit_json(model / "config_sentence_transformers.json", similarity_fn_name="manhattan")
    with pytest.raises(MlxMlmError, match='"manhattan"'):
        mlx_mlm.index(built / "rows.jsonl", model=model, output=index)


def test_the_model_is_known_by_its_content_wherever_it_is(built, embedder, tmp_path):
    model = shutil.copytree(embedder, tmp_path / "old" / "model")
    mlx_mlm.index(built / "rows.jsonl", model=model, output=tmp_path / "old" / "index")
    expected = hits(tmp_path / "old" / "index")
    (tmp_path / "old").rename(tmp_path / "new")
    index, model = tmp_path / "new" / "index", tmp_path / "new" / "model"
    assert hits(index) == hits(index, model=embedder) == hits(index, model=mlx_mlm.load(embedder)) == expected
    tensors = read_tensors(model)
    name = min(tensors)
    write_tensors(model, tensors | {name: tensors[name] * 1.001})
    pooled = shutil.copytree(embedder, tmp_path / "pooled")
    edit_json(pooled / "1_Pooling" / "config.json", pooling_mode="cls")
    for options in ({}, {"model": pooled}, {"model": pooled, "mode": "lexical"}):
        with pytest.raises(MlxMlmError, match="made with a different model"):
            hits(index, **options)
    shutil.rmtree(model)
    with pytest.raises(MlxMlmError, match=r"no longer there\. Say where it is with --model"):
        hits(index)
    assert hits(index, mode="lexical")


def test_dense_modules_are_part_of_the_model(built, index, tiny_bert, tmp_path):
    first, second = (make_embedder(tiny_bert, tmp_path / name, "mean", "Dense", length=48) for name in "ab")
    mlx_mlm.index(built / "rows.jsonl", model=first, output=index)
    assert hits(index, mode="dense")[0].score == pytest.approx(their_cosines(first, QUERIES, TEXTS)[0].max(), abs=1e-3)
    shutil.copy(second / "2_Dense" / "model.safetensors", first / "2_Dense")
    with pytest.raises(MlxMlmError, match="made with a different model"):
        hits(index)


KILLED = """
import os, signal, sys
import mlx_mlm
from mlx_mlm.indexing import folder
folder.Record.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
mlx_mlm.index(sys.argv[1], output=sys.argv[2])
"""


def test_a_kill_leaves_the_old_index_whole_and_its_vectors_are_not_made_twice(index, embedded, tmp_path):
    expected, data = hits(index), rows(tmp_path / "new.jsonl", ["The pizza is ok.", "I eat it."])
    assert subprocess.run([sys.executable, "-c", KILLED, data, index]).returncode == -signal.SIGKILL
    assert hits(index) == expected
    assert mlx_mlm.index(data, output=index).passages == len(hits(index)) == 2
    assert embedded == [] and len(list(index.glob("data-*"))) == 1


def test_an_interrupted_first_run_goes_on_from_its_last_vectors(built, embedder, embedded, tmp_path, monkeypatch):
    def append_once(*arguments, real=build.append_vectors):
        real(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(build, "_SAVED_TOGETHER", 15)
        patch.setattr(build, "append_vectors", append_once)
        mlx_mlm.index(built / "rows.jsonl", model=embedder, output=tmp_path)
    with pytest.raises(MlxMlmError, match="is not finished"):
        hits(tmp_path)
    assert mlx_mlm.index(built / "rows.jsonl", output=tmp_path).embedded == 25 and embedded == TEXTS


def test_a_second_writer_is_refused_and_readers_are_not_disturbed(built, index, tmp_path, monkeypatch):
    expected, opened = hits(index), SearchIndex(index)
    with locked_folder(index):
        with pytest.raises(MlxMlmError, match="Another run is using"):
            mlx_mlm.index(built / "rows.jsonl", output=index)
        assert hits(index) == expected

    def open_after_an_update(self, data):
        monkeypatch.undo()
        mlx_mlm.index(rows(tmp_path / "new.jsonl", ["I eat it."]), output=index)
        self._open_data(data)

    monkeypatch.setattr(SearchIndex, "_open_data", open_after_an_update)
    assert [hit.text for hit in hits(index)] == ["I eat it."]
    assert opened.search(QUERIES[0])[0].hits == expected


def test_searching_writes_nothing_in_the_index(index):
    for lock in index.glob("data-*/lexical/.*.lock"):
        lock.unlink()
    before = contents(index)
    assert hits(index) and contents(index) == before


def test_damage_is_reported_and_indexing_again_mends_it(built, index):
    expected = hits(index)
    for pattern in ("vectors.bin", "passages.jsonl", "lexical/*.idx"):
        [path] = index.glob(f"data-*/{pattern}")
        path.write_bytes(bytes(4) + path.read_bytes()[4:])
        with pytest.raises(MlxMlmError, match=r"is damaged.*Run `mlx-mlm index` again"):
            hits(index)
        assert mlx_mlm.index(built / "rows.jsonl", output=index).embedded == (pattern == "vectors.bin")
        assert [hit.id for hit in hits(index)] == [hit.id for hit in expected]


def test_a_mistake_is_explained_and_changes_nothing(built, index, embedder, tmp_path, monkeypatch):
    data, bad, empty = built / "rows.jsonl", tmp_path / "bad.jsonl", tmp_path / "empty.txt"
    bad.write_text('{"text": "It sat."}\n{"text": ["a", 1]}\n')
    empty.write_text("\n")
    newer, outside = (shutil.copytree(index, tmp_path / name) for name in ("newer", "outside"))
    edit_json(newer / "index.json", format_version=2, drop=["width"])
    edit_json(outside / "index.json", data="../index")
    before = contents(tmp_path)
    for arguments, message in [
        (["index", "--data", bad, "--output", index], "line 2"),
        (["index", "--data", empty, "--output", index], "There is no text"),
        (["index", "--data", empty, "--output", tmp_path / "new"], "There is no text"),
        (["index", "--data", data, "--output", tmp_path], "holds no index"),
        (["index", "--data", index, "--output", index], "is in the folder of the index"),
        (["index", "--data", data, "--output", index, "--truncate-dim", 33], "only 32 numbers"),
        (["index", "--data", data, "--output", index, "--passage-length", 999], "at most 160 tokens"),
        (["index", "--data", data, "--output", newer], "format version 2"),
        (["search", "--index", newer, "cat"], "format version 2"),
        (["search", "--index", outside, "cat"], "is damaged"),
        (["search", "--index", tmp_path, "cat"], "There is no index"),
    ]:
        result = run(*arguments, "--model", embedder)
        assert result.exit_code == 1 and message in result.stderr, arguments
    assert "holds a search index" in run("convert", embedder, index, "--overwrite").stderr
    assert contents(tmp_path) == before and not (tmp_path / "new").exists()
    monkeypatch.setitem(sys.modules, "tantivy", None)
    assert "pip install 'mlx-mlm[search]'" in run("search", "--index", index, "cat").stderr


# In a process of its own: on macOS, Faiss and PyTorch each bring an OpenMP library, and the two do not mix.
LARGE = """
import sys
from pathlib import Path
import numpy as np
from mlx_mlm.indexing import vectors
from mlx_mlm.retrieval.ranking import unit_length

data, rng = Path(sys.argv[1]), np.random.default_rng(0)
rows, queries = (unit_length(rng.standard_normal((n, 63), np.float32)) for n in (vectors.EXACT_VECTORS + 1, 50))
(data / "vectors.bin").write_bytes(rows.astype("<f2").tobytes())
vectors.write_codes(data, 63)
index = vectors.VectorIndex(data, 63)
(data / "codes.faiss").unlink()
found = [index.search(query, 200).numbers[:10] for query in queries]
print(np.mean([np.isin(np.argsort(-rows @ query)[:10], each) for query, each in zip(queries, found)]))
"""


def test_the_codes_of_a_large_index_find_what_exact_search_does(tmp_path):
    assert float(subprocess.check_output([sys.executable, "-c", LARGE, tmp_path])) > 0.98
