import itertools
import json
import math
import random
import re
from collections import Counter

import pytest
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm.cli import main
from mlx_mlm.data import selection
from mlx_mlm.data.corpus import load_documents
from mlx_mlm.data.options import ReadOptions
from tests.data.helpers import texts_of, write

COMMON = ["the", "The", "a", "and", "of,", "in", "été"]
MEDICAL = [*COMMON, "liver", "dose", "fever", "10mg", "肝脏"]
LEGAL = [*COMMON, "court", "clause", "patent", "(b)", "法院"]


def texts(words, count, seed=0, lengths=(20, 300)):
    rng = random.Random(f"{words}{seed}")
    return [" ".join(rng.choices(words, k=rng.randint(*lengths))) + "." for _ in range(count)]


def write_records(path, documents):
    return write(path, [json.dumps({"text": text}) for text in documents])


@pytest.fixture
def selected(tmp_path):
    def run(documents, sample=None, **options):
        data = write_records(tmp_path / "general.jsonl", documents)
        like = write_records(tmp_path / "like.jsonl", sample or texts(MEDICAL, 10, seed=1))
        result = mlx_mlm.select(data, like=like, output=tmp_path / "out.jsonl", **options)
        records = [json.loads(line) for line in result.output.read_bytes().splitlines()]
        assert result.selected == len(records) and result.documents == len(documents)
        return [record["text"] for record in records], [record["log_weight"] for record in records]

    return run


def ngrams_of(text):
    words = re.findall(r"[一-鿿]|[^\W一-鿿]+|\S", text.lower())
    return [*words, *itertools.pairwise(words)]


def test_the_weights_are_those_of_brute_force(selected):
    documents, sample = [*texts(MEDICAL, 10), *texts(LEGAL, 90), "dose", "?"], texts(MEDICAL, 3, seed=1)
    p, q = (Counter(ngram for text in side for ngram in ngrams_of(text)) for side in (sample, documents))
    ratio = {ngram: math.log(0.9 * (p[ngram] / p.total()) / (q[ngram] / q.total()) + 0.1) for ngram in q}
    average = sum(q[ngram] * ratio[ngram] for ngram in q) / q.total()
    expected = []
    for text in documents:
        terms = [ratio[ngram] for ngram in ngrams_of(text)]
        terms += [average] * (256 - len(terms))
        expected.append(256 * sum(terms) / len(terms))
    assert selected(documents, sample, share=1) == (documents, pytest.approx(expected, abs=0.002))


def test_the_domain_is_chosen_whatever_the_lengths_and_the_order(selected):
    medical = [*texts(MEDICAL, 5, lengths=(15, 25)), *texts(MEDICAL, 4), *texts(MEDICAL, 1, lengths=(20_000, 20_000))]
    documents = [*texts(LEGAL, 40, lengths=(3, 6)), *texts(LEGAL, 50), *medical]
    random.Random(0).shuffle(documents)
    assert selected(documents)[0] == [text for text in documents if text in medical]
    assert selected(documents[::-1], count=30)[0] == selected(documents, count=30)[0][::-1]


def test_documents_are_drawn_in_proportion_to_their_weights_and_by_the_seed(selected):
    documents = ["dose", "court"] * 4000
    chosen, weights = selected(documents, ["dose"] * 3 + ["court"], count=400, deduplicate=False)
    weight = dict(zip(chosen, map(math.exp, weights), strict=True))
    assert chosen.count("dose") / 400 == pytest.approx(weight["dose"] / sum(weight.values()), abs=0.06)
    assert selected(documents, ["dose"] * 3 + ["court"], count=400, deduplicate=False, seed=1)[0] != chosen


def test_copies_are_chosen_once(selected, caplog):
    documents = [*texts(MEDICAL, 2) * 50, *texts(LEGAL, 3)]
    assert selected(documents, count=10)[0] == list(dict.fromkeys(documents))
    assert "only 5 to choose from" in caplog.text


def test_train_reads_the_result_as_the_same_documents(selected, tmp_path, tokenizer):
    documents = ['{"text": "a"}', "two\n\nparagraphs\nhere", 'a\u2028b\x85c\t"d"\\', "12", "é😀肝"]
    selected(documents, share=1)
    assert texts_of(load_documents([str(tmp_path / "out.jsonl")], tokenizer, ReadOptions()), tokenizer) == documents
    with pytest.raises(mlx_mlm.MlxMlmError, match=r"ends in \.jsonl"):
        mlx_mlm.select(tmp_path / "general.jsonl", like=tmp_path / "like.jsonl", output=tmp_path / "a.txt", share=1)
    assert not list(tmp_path.glob("*a*.txt"))


def test_the_command_reads_a_pipe_and_writes_lines(tmp_path):
    like, output = write(tmp_path / "like.txt", texts(MEDICAL, 5, seed=1)), tmp_path / "new" / "out.txt"
    lines = [*texts(LEGAL, 8), *texts(MEDICAL, 2) * 2]
    words = ["select", "--data", "-", "--like", like, "--output", str(output), "--share", "0.2", "--json"]
    result = CliRunner().invoke(main, words, input="\n".join(lines))
    assert output.read_text("utf-8").splitlines() == texts(MEDICAL, 2)
    assert {"selected": 2, "documents": 12, "duplicates": 2}.items() <= json.loads(result.stdout).items()
    assert "--no-deduplicate" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"like": ()}, "with --like"),
        ({"like": "empty.txt"}, "Point --like"),
        ({"share": 0.5, "count": 2}, "Keep one"),
        ({"output": "a.csv"}, "ends in .jsonl or .txt"),
        ({"output": "general.jsonl"}, "part of the data"),
        ({"output": "like.txt"}, "part of the data"),
        ({"output": "mine.jsonl"}, "not a result of this command"),
    ],
)
def test_mistakes_are_refused_and_no_file_changes(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    for name in ("general.jsonl", "like.txt", "mine.jsonl"):
        write_records(tmp_path / name, ["dose"])
    (tmp_path / "empty.txt").touch()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(mlx_mlm.MlxMlmError, match=message):
        mlx_mlm.select("general.jsonl", **{"like": "like.txt", **options})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("later", [["a"], ["a", "c"], ["a", "b", "c"]])
def test_a_corpus_that_changes_between_readings_is_refused(selected, tmp_path, monkeypatch, later):
    drawn = selection._drawn
    monkeypatch.setattr(selection, "_drawn", lambda *a: write_records(tmp_path / "general.jsonl", later) and drawn(*a))
    with pytest.raises(mlx_mlm.MlxMlmError, match="changed while"):
        selected(["a", "b"])
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize("column", ["note", "1"])
def test_a_selection_is_read_beside_the_sample_with_the_same_flags(tiny_bert, tmp_path, column):
    notes, output = tmp_path / "notes.csv", tmp_path / "out.jsonl"
    notes.write_text("note,text\nThe café is here.,The cat sat here.\n", "cp1252")
    general = tmp_path / "general.txt"
    general.write_text("The café was old.", "cp1252")
    options = {"text_field": column, "encoding": "cp1252"}
    mlx_mlm.select(general, like=notes, output=output, count=1, **options)
    assert json.loads(output.read_text("cp1252"))[column] == "The café was old."
    same = write(tmp_path / "same.txt", ["The café was old."])
    expected = mlx_mlm.evaluate(same, model=tiny_bert).loss
    assert mlx_mlm.evaluate(output, model=tiny_bert, **options).loss == pytest.approx(expected)


def test_general_text_without_the_named_column_is_read_by_the_default_rule(tiny_bert, tmp_path):
    notes = write(tmp_path / "notes.csv", ["note,text", "The cat sat on the mat.,The dog ran home."])
    general = write_records(tmp_path / "general.jsonl", ["The sailor was here all day.", "The judge is old."])
    result = mlx_mlm.compare(tiny_bert, tiny_bert, notes, text_field="note", general_data=general)
    assert result.general.before.loss == pytest.approx(mlx_mlm.evaluate(general, model=tiny_bert).loss)
