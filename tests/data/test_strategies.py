"""What every strategy promises, and what each one's definition says."""

import collections
import functools
import itertools
import math
import random

import numpy as np
import pytest

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.masking import MASKERS
from mlx_mlm.data.masking.strategies import NgramMasker, PmiMasker, SpanMasker, TermMasker, WordMasker
from mlx_mlm.data.options import STRATEGIES, MaskingOptions
from mlx_mlm.data.packing import pack
from tests.data.helpers import WORDS, documents_of, everything, make_tokenizer, pieces_of

PHRASES = ["the cat", "cat sat on", "a zebra"]
every_strategy = pytest.mark.parametrize("name", STRATEGIES)


def masker_of(name, tokenizer, **options):
    return MASKERS[name](tokenizer, *[PHRASES] * (name in ("pmi", "terms")), **options)


def ids_of(tokenizer, text):
    return tokenizer.backend.encode(text, add_special_tokens=False).ids


def rows_of(tokenizer, texts, length=256, packing="documents"):
    spelled = functools.cache(functools.partial(ids_of, tokenizer))
    return everything(pack(documents_of([spelled(text) for text in texts]), tokenizer, length, packing))


@functools.cache
def texts(count, longest):
    rng, words = random.Random(0), [*WORDS, *PHRASES, "zebra", "xylophone"]
    return [" ".join(rng.choices(words, k=rng.randint(1, longest))) for _ in range(count)]


@functools.cache
def sample(count, longest):
    return rows_of(make_tokenizer("wordpiece"), texts(count, longest))


def runs_in(targets):
    return [len(list(run)) for row in targets.tolist() for chosen, run in itertools.groupby(row) if chosen]


def assert_near(observed, chance):
    assert abs(np.mean(observed) - chance) <= 4 * math.sqrt(chance * (1 - chance) / np.size(observed))


@pytest.fixture
def tokenizer():
    return make_tokenizer("wordpiece")


@every_strategy
@pytest.mark.parametrize("rate", [0.01, 0.15, 0.4, 0.8])
@pytest.mark.parametrize(("count", "longest"), [(6000, 3), (1000, 50)])
def test_the_rate_is_delivered_on_short_and_long_documents(tokenizer, name, rate, count, longest):
    rows = sample(count, longest)
    pieces = pieces_of(rows, masker_of(name, tokenizer, rate=rate)(rows, 0).targets)
    errors = np.array([sum(piece) - rate * (len(piece) - 2) for piece in pieces])
    assert abs(errors.mean()) <= 4 * errors.std() / math.sqrt(len(errors))
    assert abs(errors).max() <= {"token": 1, "terms": 18}.get(name, 9)  # "xylophone" has 9 tokens


@every_strategy
@pytest.mark.parametrize("packing", ["documents", "concat", "none"])
def test_rate_one_takes_all_but_special_tokens_and_padding_and_rate_zero_none(any_tokenizer, name, packing):
    lists = [[*ids_of(any_tokenizer, text), 1, 10, 3] for text in texts(30, 20)]
    rows = pack(documents_of(lists), any_tokenizer, 32, packing).take(np.arange(-1, 12))
    assert (masker_of(name, any_tokenizer, rate=1)(rows, 0).targets == (rows.ids >= 5)).all()
    assert not masker_of(name, any_tokenizer, rate=0)(rows, 0).targets.any()


@pytest.mark.parametrize("name", STRATEGIES[1:])
def test_no_word_is_masked_in_part(any_tokenizer, name):
    masked_long_words = 0
    batch = masker_of(name, any_tokenizer, rate=0.3).collate(texts(100, 20), seed=0)
    for text, labels in zip(texts(100, 20), batch["labels"], strict=True):
        words = collections.defaultdict(list)
        for word, label in zip(any_tokenizer.backend.encode(text).word_ids, labels, strict=False):
            words[word].append(label != -100)
        assert all(len(set(word)) == 1 for word in words.values())
        masked_long_words += sum(len(word) > 1 and word[0] for word in words.values())
    assert masked_long_words > 20


@every_strategy
def test_a_documents_masks_depend_on_neither_its_neighbours_nor_the_batch(tokenizer, name):
    masker, lines = masker_of(name, tokenizer, rate=0.4), list(dict.fromkeys(texts(60, 6)))

    def masks(lines, *shape):
        rows = rows_of(tokenizer, lines, *shape)
        return set(pieces_of(rows, masker(rows, 3, 2).ids))

    assert masks(lines, 64) == masks(lines, 64, "none") == masks(lines[::-1], 256) > masks(lines[30:33], 64)


@every_strategy
def test_masks_are_new_each_epoch_unless_static(tokenizer, name):
    def pattern(**options):
        masks = [masker_of(name, tokenizer, **options)(sample(60, 6), 0, epoch).ids.tobytes() for epoch in range(7)]
        return [masks.index(mask) for mask in masks]

    assert pattern() == [0, 1, 2, 3, 4, 5, 6]
    assert pattern(static_masks=3) == [0, 1, 2, 0, 1, 2, 0]


@pytest.mark.parametrize(("name", "together"), [("word", 0), ("ngram", 0), ("span", 1), ("pmi", 1), ("terms", 1)])
def test_fates_are_80_10_10_for_each_token_or_for_each_unit(tokenizer, name, together):
    rows = rows_of(tokenizer, ["a zebra"] * 4000, packing="none")
    new = masker_of(name, tokenizer, rate=1)(rows, 0).ids[:, 1:7]
    assert_near(new[:, 3] == tokenizer.mask_id, 0.8)
    assert_near(new[:, 3] == rows.ids[:, 4], 0.1 + 0.1 / (tokenizer.size - 5))
    assert_near((new == tokenizer.mask_id).all(axis=1), 0.8 if together else 0.8**6)


def test_long_words_are_masked_as_often_as_short_ones(tokenizer):
    rows = rows_of(tokenizer, ["the xylophone sat"] * 4000, packing="none")
    for column in WordMasker(tokenizer)(rows, 0).targets[:, [1, 2, 11]].T:
        assert_near(column, 0.15)


@pytest.mark.parametrize(
    ("kind", "chances", "mean"),
    [
        (SpanMasker, [0.2 * 0.8**n / (1 - 0.8**10) for n in range(10)], 3.797),
        (NgramMasker, [6 / 11, 3 / 11, 2 / 11], 18 / 11),
    ],
)
def test_lengths_have_their_published_frequencies(tokenizer, kind, chances, mean):
    # At so low a rate few runs touch, and in so long a document few are the last, which is cut short.
    rows = everything(pack(documents_of([[5] * 100_000] * 8), tokenizer, 100_002, "none"))
    runs = np.array(runs_in(kind(tokenizer, rate=0.01)(rows, 0).targets))
    for length, chance in enumerate(chances, 1):
        assert_near(runs == length, chance)
    assert runs.mean() == pytest.approx(mean, rel=0.05)


def test_spans_fall_as_when_they_are_drawn_one_by_one(tokenizer):
    rng, size, count = random.Random(0), 40, 4000
    expected = np.zeros((count, size), bool)
    for row in expected:
        for anchor in rng.sample(range(size), size):
            length = rng.choices(range(1, 11), [0.8**n for n in range(10)])[0]
            for place in range(anchor, min(size, anchor + length)):
                row[place] |= row.sum() < 16
            if row.sum() == 16:
                break
    rows = rows_of(tokenizer, ["dog " * size] * count, packing="none")
    masked = SpanMasker(tokenizer, rate=0.4)(rows, 0)
    found = masked.targets[:, 1 : size + 1]
    assert (found.sum(axis=1) == 16).all()
    assert found.mean(axis=0) == pytest.approx(expected.mean(axis=0), abs=0.045)
    assert np.mean(runs_in(found)) == pytest.approx(np.mean(runs_in(expected)), rel=0.04)
    hidden, touching = masked.ids == tokenizer.mask_id, masked.targets[:, 1:] & masked.targets[:, :-1]
    assert (hidden[:, 1:] == hidden[:, :-1])[touching].all()


@pytest.mark.parametrize("name", ["span", "ngram", "pmi", "terms"])
def test_nothing_reaches_across_a_separator_inside_a_row(tokenizer, name):
    # Each document ends in "the", and the next begins with "cat". Within one, a span does raise the next word's chance.
    rows = rows_of(tokenizer, ["cat dog the"] * 20_000, 4002, "concat")
    targets = masker_of(name, tokenizer, rate=0.1)(rows, 0).targets[:, 1:-1].reshape(-1, 4)
    assert abs(np.corrcoef(targets[:-1, 2], targets[1:, 0])[0, 1]) < 0.03


def units_in(masker, text):
    """The ways in which a text's one-token words share their fates, over many draws."""
    rows = rows_of(masker.tokenizer, [text] * 400, packing="none")
    units = masker.choose(rows, rows.ids >= 5, rows.keys, 1.0)[:, 1 : len(text.split()) + 1]
    return collections.Counter(tuple(len(list(run)) for _, run in itertools.groupby(row)) for row in units.tolist())


def test_a_containing_collocation_wins_and_overlaps_are_settled_at_random(tokenizer):
    masker = PmiMasker(tokenizer, ["the cat", "cat sat", "the cat sat on", "dog ran", "ran home", "home today"])
    assert set(units_in(masker, "a the cat sat on mat")) == {(1, 4, 1)}
    found = units_in(masker, "dog ran home today")
    assert set(found) == {(2, 2), (1, 2, 1)}
    assert_near(np.arange(400) < found[1, 2, 1], 1 / 3)


def test_terms_that_overlap_are_masked_together(tokenizer):
    assert set(units_in(TermMasker(tokenizer, ["the cat", "cat sat", "on"]), "a the cat sat on mat")) == {(1, 3, 1, 1)}


@pytest.mark.parametrize(("rate", "term", "other"), [(0.14, 0.3, 0.1), (0.6, 1.0, 0.5)])
def test_terms_are_masked_whole_and_three_times_as_often(tokenizer, rate, term, other):
    rows = rows_of(tokenizer, ["the cat sat on a mat and dog ran home"] * 4000, packing="none")
    targets = TermMasker(tokenizer, ["Cat sat"], rate=rate)(rows, 0).targets
    assert (targets[:, 2] == targets[:, 3]).all()
    assert_near(targets[:, 2], term)
    assert_near(targets[:, 7], other)


@pytest.mark.parametrize(
    ("text", "found"),
    [("x-ray dog", 1), ("a (x-ray dog).", 1), ("X-ray dog", 1), ("bob’s", 1), ("x-ray dogs", 0), ("ax-ray dog", 0)],
)
def test_a_term_is_found_wherever_it_stands_but_never_inside_a_word(any_tokenizer, text, found):
    if "’" in text and not any_tokenizer.backend.decoder:
        text = "bob's"  # the other two vocabularies are ASCII
    masker = TermMasker(any_tokenizer, ["x–ray dog", "Bob's"])
    assert (masker.coverage(documents_of([ids_of(any_tokenizer, text)])) > 0) == found


def test_an_acronym_keeps_its_capitals_under_a_cased_tokenizer():
    tokenizer = make_tokenizer("bpe")
    masker = TermMasker(tokenizer, ["ALL"])
    assert [masker.coverage(documents_of([ids_of(tokenizer, text)])) for text in ("ALL", "all")] == [1, 0]


@every_strategy
def test_a_lower_prediction_rate_scores_a_part_of_the_same_corruption(tokenizer, name):
    rows = sample(1000, 50)
    whole, part = (masker_of(name, tokenizer, rate=0.4, predict_rate=rate)(rows, 0) for rate in (None, 0.1))
    assert (part.ids == whole.ids).all()
    assert not (part.targets & ~whole.targets).any()
    assert_near(part.targets[rows.ids >= 5], 0.1)


@every_strategy
@pytest.mark.parametrize(("predicted", "copies"), [(0.4, 2), (0.5, 3), (1.0, 5)])
def test_a_higher_prediction_rate_makes_disjoint_copies_that_cover_it(tokenizer, name, predicted, copies):
    rows = sample(1000, 50)
    masked = masker_of(name, tokenizer, rate=0.2, predict_rate=predicted, mask_share=1, random_share=0)(rows, 0)
    hidden, targets = (a.reshape(copies, *rows.ids.shape) for a in (masked.ids == tokenizer.mask_id, masked.targets))
    assert hidden.sum(axis=0).max() == 1
    assert not (targets & ~hidden).any()
    assert_near(targets.any(axis=0)[rows.ids >= 5], predicted)
    assert hidden[:, rows.ids >= 5].mean(axis=1) == pytest.approx(0.2, abs=0.015)


@pytest.mark.parametrize(("progress", "expected"), [(0, 30), (0.2, 27), (1, 15)])
def test_a_schedule_is_linear_between_its_ends(tokenizer, progress, expected):
    rows = rows_of(tokenizer, ["dog " * 100])
    assert masker_of("token", tokenizer, rate="0.3:0.15")(rows, 0, 0, progress).targets.sum() == expected


@pytest.mark.parametrize(
    ("given", "held"),
    [(0.2, 0.2), ("0.2", 0.2), ("20%", 0.2), (1, 1.0), (".3:.15", "0.3:0.15"), ([0.3, 0.15], "0.3:0.15")],
)
def test_a_rate_is_a_float_unless_it_is_a_schedule(given, held):
    assert MaskingOptions(mask_rate=given).mask_rate == held


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"mask_rate": rate}, "--mask-rate cannot be") for rate in (15, 0, "0,15", "0.3:", "nan", ".1:.2:.3", True)),
        ({"mask_rate": 0.4, "predict_rate": 0.9}, "at most 0.8"),
        ({"mask_rate": 0.01, "predict_rate": 0.9}, "at most 0.08"),
        ({"mask_rate": "0.3:0.15", "predict_rate": 0.2}, "at most the lower one"),
        ({"masking": "terms"}, "needs a glossary"),
        ({"terms": "glossary.txt"}, "is for --masking terms"),
    ],
)
def test_impossible_settings_are_refused(options, message):
    with pytest.raises(MlxMlmError, match=message):
        MaskingOptions(**options)
