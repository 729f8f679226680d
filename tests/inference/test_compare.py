import collections
import dataclasses
import re
import statistics

import numpy as np
import pytest
from tokenizers import normalizers

from mlx_mlm import MlxMlmError, evaluate, load, train
from mlx_mlm.inference import compare as module
from mlx_mlm.inference.compare import change_over_documents, compare, student_quantile
from tests.support.corpus import lines
from tests.support.evaluation import reference_targets

TEXTS = [f"{line} The zebras (unhappily) jumped." for line in lines(41, seed=2)]
LENGTH = 24  # so that documents are split, some within a word


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("\n".join(TEXTS), encoding="utf-8")
    return path


@pytest.fixture(scope="module", params=["bert", "roberta", "xlm-roberta"])
def pair(request, tiny_of, corpus, tmp_path_factory):
    before, after = tiny_of(request.param), tmp_path_factory.mktemp("after")
    train(corpus, model=before, output=after, steps=8, learning_rate=1e-2, max_seq_length=32, valid_fraction=0)
    return before, after


def test_a_comparison_is_what_transformers_gives_by_document_and_by_word(pair, text):
    import transformers

    result = compare(*pair, text, max_seq_length=LENGTH, batch_size=16, words=1000, min_count=3)
    both = list(zip(*(reference_targets(folder, text, LENGTH) for folder in pair), strict=True))

    for field, change in (("loss", result.loss_change), ("correct", result.accuracy_change)):
        owners = np.array([old.document for old, _ in both])
        differences = np.array([float(getattr(new, field)) - float(getattr(old, field)) for old, new in both])
        without = np.array([differences[owners != number].mean() for number in range(len(TEXTS))])
        # Tables of Student's t give 2.0211 for 40 degrees of freedom.
        margin = 2.0211 * np.sqrt(40 / 41 * np.square(without - differences.mean()).sum())
        expected = differences.mean() + np.array([0, -margin, margin])
        assert dataclasses.astuple(change) == pytest.approx(expected, abs=1e-4)

    spans = transformers.AutoTokenizer.from_pretrained(pair[0])(
        TEXTS, add_special_tokens=False, return_offsets_mapping=True
    )
    losses, occurrences = collections.defaultdict(list), collections.defaultdict(set)
    for old, new in both:
        line, (_, end) = TEXTS[old.document], spans["offset_mapping"][old.document][old.place]
        if spans.tokens(old.document)[old.place] in ("Ġ", "▁"):
            continue
        for match in re.finditer("[A-Za-z]+", line.lower() if "tiny-bert" in pair[0].name else line):
            if match.start() < end <= match.end():
                losses[match[0]].append((old.loss, new.loss))
                occurrences[match[0]].add((old.document, match.start()))
    listed = [*result.gained, *reversed(result.lost)]
    assert {item.word: item.count for item in listed} == {w: len(at) for w, at in occurrences.items() if len(at) >= 3}
    assert "zebras" in [item.word for item in listed]
    for item in listed:
        assert (item.before, item.after) == pytest.approx(np.mean(losses[item.word], axis=0), abs=1e-4)
    changes = [item.after - item.before for item in listed]
    assert changes == sorted(changes)
    assert changes[len(result.gained) - 1] < 0 < changes[len(result.gained)]


def test_both_corpora_get_the_figures_of_evaluate(pair, text, tmp_path):
    general = tmp_path / "general.txt"
    general.write_text("\n".join(f"quizzing {number} jumpy oxbow" for number in range(40)))
    result = compare(load(pair[0]), load(pair[1]), text, general_data=general, words=2)
    for data, part in ((text, result), (general, result.general)):
        for model, figures in zip(pair, (part.before, part.after), strict=True):
            assert vars(figures) == pytest.approx(vars(evaluate(data, model=model)), rel=1e-5)
    assert result.loss_change.high < 0
    assert result.general == compare(*pair, general, words=2)
    assert len(result.gained) == 2


def test_a_model_does_not_differ_from_itself(tiny_modernbert, text):
    result = compare(tiny_modernbert, tiny_modernbert, text)
    assert dataclasses.astuple(result.loss_change) == dataclasses.astuple(result.accuracy_change) == (0, 0, 0)
    assert (result.gained, result.lost, result.general) == ([], [], None)


@pytest.mark.parametrize("content", ["cat", f"{' '.join(TEXTS[:3])}\n" * 5], ids=["one word", "copies"])
def test_one_distinct_document_gives_no_interval(tiny_bert, tmp_path, content):
    (tmp_path / "one.txt").write_text(content)
    result = compare(tiny_bert, tiny_bert, tmp_path / "one.txt")
    assert (result.loss_change.low, result.loss_change.high) == (None, None)
    assert result.before.targets == evaluate(tmp_path / "one.txt", model=tiny_bert).targets


def test_models_that_read_text_differently_are_refused(tiny_bert, tiny_modernbert, text):
    with pytest.raises(MlxMlmError, match=r"different vocabularies: \d+ and \d+ tokens.*not comparable"):
        compare(tiny_bert, tiny_modernbert, text)
    cased = load(tiny_bert)
    cased.tokenizer.backend.normalizer = normalizers.BertNormalizer(lowercase=False)
    with pytest.raises(MlxMlmError, match="split the same text differently"):
        compare(tiny_bert, cased, text)


def test_the_interval_covers_the_truth_when_tokens_of_a_document_move_together():
    rng, covered, naive = np.random.default_rng(0), 0, 0
    for _ in range(400):
        sizes = np.ceil(rng.lognormal(3, 1, 30)).astype(int)
        owners = np.repeat(np.arange(30), sizes)
        differences = rng.normal(size=30)[owners] + rng.normal(size=len(owners))
        change = change_over_documents(np.bincount(owners, differences), sizes)
        covered += change.low < 0 < change.high
        naive += abs(differences.mean()) < 1.96 * differences.std() / np.sqrt(len(owners))
    assert naive / 400 < 0.6
    assert 0.92 < covered / 400 < 0.98


def test_the_quantiles_are_those_of_the_tables():
    table = {1: 12.706, 2: 4.303, 5: 2.571, 30: 2.042, 120: 1.980, 10**7: statistics.NormalDist().inv_cdf(0.975)}
    assert {degrees: student_quantile(degrees) for degrees in table} == pytest.approx(table, abs=1e-3)


def test_the_tally_is_bounded_and_keeps_the_frequent_words(monkeypatch):
    monkeypatch.setattr(module, "MAX_WORDS", 50)
    tally = module.WordTally(1000)
    for place in range(1000):
        tally.add(f"rare{place}" if place % 10 else "common", place, 2.0, 1.0)
        assert len(tally.sums) <= 50
    assert tally.extremes(5, 2) == ([module.WordChange("common", 100, 2.0, 1.0)], [])


def test_a_word_spelled_in_bytes_is_whole(tiny_modernbert):
    tokenizer = load(tiny_modernbert).tokenizer
    ids, words = tokenizer.backend.encode("a café, “naïve” doctor’s 12 x2\x1b").ids, module.Words(tokenizer)
    found = {word[0] for place in range(len(ids)) if (word := words.around(ids, place))}
    assert found == {"a", "café", "naïve", "doctor", "s", "x2"}
