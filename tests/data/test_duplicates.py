import itertools
import json
import logging
import random
from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm.cli import main
from mlx_mlm.data import duplicates, minhash
from mlx_mlm.data.corpus import load_corpus
from mlx_mlm.data.duplicates import find_copies
from mlx_mlm.data.options import ReadOptions
from tests.data.helpers import WORDS, documents_of, make_tokenizer, texts_of, write


def jaccard(first, second):
    first, second = ({tuple(ids[i : i + 5]) for i in range(len(ids) - 4)} for ids in (first, second))
    return len(first & second) / len(first | second)


def paragraphs(count, seed=0, words=WORDS, joiner=" "):
    rng = random.Random(seed)
    return [joiner.join(rng.choices(words, k=rng.randint(80, 120))) + "." for _ in range(count)]


def edited(texts):
    return [f"{text} The end." for text in texts]


@pytest.fixture
def sides(tmp_path, tokenizer, caplog):
    caplog.set_level(logging.INFO)

    def load(*sources, valid=(), **settings):
        paths = [write(tmp_path / f"{number}.txt", lines) for number, lines in enumerate(sources)]
        valid = [write(tmp_path / "held.txt", valid)] if valid else []
        found = load_corpus(paths, tokenizer, ReadOptions(split_by="line"), valid_sources=valid, **settings)
        return texts_of(found.train, tokenizer), found.valid and texts_of(found.valid, tokenizer)

    return load


@pytest.mark.parametrize("library", [True, False])
def test_the_copies_found_are_those_of_brute_force(monkeypatch, library):
    if library:
        pytest.importorskip("rensa")
    monkeypatch.setattr(minhash, "has_rensa", lambda: library)
    monkeypatch.setattr(minhash, "_BATCH_TOKENS", 300)
    rng = np.random.default_rng(0)
    lists = []
    for _ in range(300):
        first = rng.integers(5, 30_000, rng.integers(40, 400))
        second = np.where(rng.random(len(first)) < rng.uniform(0, 0.08), 4, first)
        lists += [first.tolist(), second[rng.integers(3) :].tolist()]
    original = find_copies(documents_of(lists)).original
    assert (original // 2 == np.arange(600) // 2).all()
    found = original[::2] == original[1::2]
    similarity = np.array([jaccard(*pair) for pair in zip(lists[::2], lists[1::2], strict=True)])
    assert 100 < (similarity >= 0.7).sum() < 200
    assert not found[similarity < 0.7].any() and found[similarity >= 0.8].all()
    assert found[similarity >= 0.7].mean() > 0.98


def test_no_near_copies_are_left_among_documents_of_one_template():
    rng = np.random.default_rng(0)
    lists = [[*rng.integers(100, 104, rng.integers(1, 12)).tolist(), *range(5, 45)] for _ in range(90)]
    copies = find_copies(documents_of(lists))
    near = [(a, b) for a, b in itertools.combinations(range(90), 2) if jaccard(lists[a], lists[b]) >= 0.75]
    assert len(set(copies.original)) > 5
    assert not [pair for pair in near if set(pair) <= set(copies.original)]
    assert all(copies.group[first] == copies.group[second] for first, second in near)


def test_every_passage_that_is_removed_has_a_near_copy_that_is_kept():
    text = np.random.default_rng(0).integers(5, 30_000, 3000).tolist()
    lists = [text[start : start + 200] for start in range(0, 2800, 20)]
    copies = find_copies(documents_of(lists))
    kept = sorted(set(copies.original))
    assert (copies.original[kept] == kept).all()
    assert all(jaccard(ids, lists[original]) >= 0.7 for ids, original in zip(lists, copies.original, strict=True))
    assert all(jaccard(lists[first], lists[second]) < 0.7 for first, second in itertools.pairwise(kept))
    assert len(set(copies.group)) == 1


def test_many_near_copies_of_one_document_take_few_comparisons(monkeypatch):
    compared, are_near = [], minhash.are_near
    monkeypatch.setattr(minhash, "are_near", lambda found, pairs: compared.extend(pairs) or are_near(found, pairs))
    lists = [[*range(5, 65), 100 + number // 2] for number in range(3000)]
    assert len(set(find_copies(documents_of(lists)).original)) == 1
    assert len(compared) <= 3000


def test_many_near_copies_are_found_beside_longer_documents_that_contain_them():
    longer = [[*range(5, 65), *range(start, start + 50)] for start in range(10_000, 20_000, 50)]
    lists = [*longer, *([*range(5, 65), 100 + number] for number in range(1500))]
    original = find_copies(documents_of(lists)).original
    assert original[:200].tolist() == list(range(200)) and len(set(original[200:])) == 1


def test_unrelated_texts_of_few_letters_are_not_copies():
    lists = np.random.default_rng(0).integers(5, 9, (5, 4000)).tolist()
    assert jaccard(*lists[:2]) > 0.9
    assert find_copies(documents_of(lists)).original.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("words", "joiner"), [(WORDS, " "), ([chr(0x4E00 + 7 * n) for n in range(500)], "")])
def test_copies_are_removed_and_counted_and_the_longest_stays_in_its_place(sides, caplog, words, joiner):
    texts = paragraphs(30, words=words, joiner=joiner)
    lines = [*texts, *texts[20:], *edited(texts[:5]), "Yes.", "Yes."]
    assert sides(lines, valid_fraction=0)[0] == [*texts[5:], *edited(texts[:5]), "Yes."]
    assert "11 exact duplicates and 5 near duplicates of 47 documents" in caplog.text
    assert "--no-deduplicate" in caplog.text
    assert sides(lines, valid_fraction=0, deduplicate=False)[0] == lines


def test_short_lines_that_look_alike_are_kept(sides):
    lines = [f"the cat sat on a mat and the dog ran home today and the cat sat unhappily on {n}" for n in range(50)]
    assert sides(lines, valid_fraction=0)[0] == lines


def test_text_that_the_tokenizer_does_not_know_is_kept(tmp_path):
    path = write(tmp_path / "a.txt", [chr(0x4E00 + number) * 40 for number in range(50)])
    corpus = load_corpus([path], make_tokenizer("wordpiece"), ReadOptions(), valid_fraction=0, deduplicate=True)
    assert len(corpus.train) == 50 and len(set(corpus.train.hashes)) == 1


def test_by_default_copies_stay_if_almost_nothing_else_would(sides, caplog):
    lines = ["the cat sat", "the dog ran"] * 200
    assert sides(lines, valid_fraction=0)[0] == lines
    assert "kept 398 duplicates" in caplog.text
    assert sides(lines, valid_fraction=0, deduplicate=True)[0] == lines[:2]


@pytest.mark.parametrize("settings", [{}, {"deduplicate": False}, {"weights": (1, 1)}])
def test_near_copies_stay_on_one_side_of_the_split_in_any_order(sides, settings):
    texts = paragraphs(60)
    train, valid = sides(texts, edited(texts), valid_fraction=0.2, **settings)
    assert {text[:100] for text in train}.isdisjoint(text[:100] for text in valid)
    assert {text[:100] for text in train + valid} == {text[:100] for text in texts}
    assert len(valid) / len(train + valid) == pytest.approx(0.2, abs=0.15)
    if settings.get("deduplicate") is False:
        assert sorted(train + valid) == sorted(texts + edited(texts))
    assert set(sides(texts[::-1], edited(texts)[::-1], valid_fraction=0.2, **settings)[1]) == set(valid)


@pytest.mark.parametrize("deduplicate", [None, False])
def test_near_copies_of_given_validation_documents_are_not_trained_on(sides, caplog, deduplicate):
    texts = paragraphs(30)
    held_out = [*texts[:5], *edited(texts[:2])]
    lines = [*edited(edited(texts[:5])), *texts[5:]]
    assert sides(lines, valid=held_out, deduplicate=deduplicate) == (texts[5:], held_out)
    assert "has near copies: 5" in caplog.text
    assert sides(lines[:5], valid=held_out, deduplicate=deduplicate) == (lines[:5], held_out)
    assert "every document is a near copy" in caplog.text


def test_the_repeats_that_weights_ask_for_are_kept(sides):
    texts = paragraphs(20)
    train, _ = sides(texts * 2, texts, weights=(1, 3), valid_fraction=0)
    assert Counter(train) == dict.fromkeys(texts, 4)


def test_the_answer_is_cached_and_found_again_if_it_is_damaged(sides, stores, monkeypatch):
    searches, search = [], duplicates._search
    monkeypatch.setattr(duplicates, "_search", lambda *arguments: searches.append(1) or search(*arguments))
    monkeypatch.setattr(duplicates, "MIN_CACHED_TOKENS", 0)
    lines = [*paragraphs(20), *edited(paragraphs(10))]
    expected = sides(lines)
    assert sides(lines) == expected and len(searches) == 1
    (file,) = (stores.parent / "duplicates").iterdir()
    whole = file.read_bytes()
    for damaged in (b"", whole[:300], whole[:200] + b"\xff" + whole[201:]):
        file.write_bytes(damaged)
        assert sides(lines) == expected
    assert len(searches) == 4
    assert mlx_mlm.cache_usage().caches["duplicates"] == len(whole)
    mlx_mlm.clear_cache()
    assert not file.exists()


def test_a_run_from_before_the_setting_resumes_with_its_copies_and_its_split(tiny_bert, tmp_path, monkeypatch):
    monkeypatch.undo()  # Use the cache that has the built kernels.
    texts = paragraphs(20)
    data, run = write(tmp_path / "a.txt", [*texts, *texts[:3], *edited(texts)]), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr("mlx_mlm.tasks.mlm.load_corpus", lambda *a, **k: load_corpus(*a, **k | {"near_copies": False}))
        mlx_mlm.train(data, model=tiny_bert, output=run, steps=1, batch_size=2)
    record = json.loads((run / "run.json").read_text())
    del record["settings"]["deduplicate"]
    (run / "run.json").write_text(json.dumps(record))
    for steps in (2, 3):
        assert mlx_mlm.train(output=run, resume=True, steps=steps).steps == steps
    result = CliRunner().invoke(main, ["train", "--output", str(run), "--resume", "--deduplicate"])
    assert result.exit_code == 1 and "--deduplicate was False and is now True" in result.output
