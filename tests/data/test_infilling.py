"""BART's noise, checked on the text that it gives."""

import collections
import itertools
import math
import re

import numpy as np
import pytest

from mlx_mlm.data.hashing import mix
from mlx_mlm.data.infilling import Infiller, choose_spans, poisson
from mlx_mlm.data.packing import Rows
from mlx_mlm.data.tokenizing import load_tokenizer
from tests.support.t5 import documents_of

SENTENCES = [" The cat sat unhappily on it.", " It is a zygote of France!", " We eat pizza with you?"]


@pytest.fixture(scope="module")
def infill(tiny_of):
    return Infiller(load_tokenizer(str(tiny_of("roberta")))[0])


def rows_of(infill, texts, count):
    """``count`` rows that each hold all the texts, and some padding."""
    encoded = [infill.tokenizer.backend.encode(text).ids for text in texts]
    ids = np.tile(np.concatenate([*encoded, [infill.tokenizer.pad_id] * 3]), (count, 1)).astype(np.int32)
    documents = np.tile(np.repeat([*range(len(texts)), -1], [*map(len, encoded), 3]), (count, 1))
    return Rows(ids, documents, mix(np.arange(ids.size).reshape(ids.shape)))


def texts_of(infill, tokens):
    return infill.tokenizer.backend.decode_batch(documents_of(tokens), skip_special_tokens=False)


def words_in(text):
    return re.findall(r"\w+|\S", text)


@pytest.mark.parametrize("mean", [1, 3, 100])
def test_lengths_follow_poissons_distribution(mean):
    shares = np.bincount(poisson(mix(np.arange(200_000)), mean)) / 200_000
    expected = [math.exp(size * math.log(mean) - mean - math.lgamma(size + 1)) for size in range(len(shares))]
    np.testing.assert_allclose(shares, expected, atol=0.003)


def test_long_documents_get_spans_of_three_words_of_which_a_twentieth_are_empty():
    spans = choose_spans(np.full(100, 2000), mix(np.arange(200_000)), 0.3, 3.0)
    assert spans.sizes.mean() == pytest.approx(3, abs=0.05)
    assert (spans.sizes == 0).mean() == pytest.approx(math.exp(-3), abs=0.005)
    assert np.histogram(spans.starts, 4, (0, 2000))[0] / len(spans.starts) == pytest.approx([0.25] * 4, abs=0.01)


@pytest.mark.parametrize(("rate", "mean"), [(0.3, 3), (0.01, 3), (0.5, 1), (0.9, 1), (1, 3)])
def test_spans_spend_the_budget_never_touch_and_never_lengthen_a_document(rate, mean):
    counts = np.tile(np.arange(1, 41), 20)
    spans = choose_spans(counts, mix(np.arange(counts.sum())), rate, mean)
    budgets = [-(-round(100 * rate) * count // 100) for count in counts]
    assert np.bincount(spans.documents, spans.sizes).tolist() == budgets
    assert (np.bincount(spans.documents) <= budgets).all()
    ends = spans.starts + spans.sizes
    assert (ends <= counts[spans.documents]).all()
    assert (spans.starts[1:] > ends[:-1])[np.diff(spans.documents) == 0].all()


def test_a_source_is_its_sentences_in_any_order_with_masks_for_whole_words(infill):
    texts = ["".join(SENTENCES), "It", " The cat sat."]
    source, target, hidden = infill(rows_of(infill, texts, 150), seed=0)
    assert texts_of(infill, target) == [f"<s>{text}</s>" for text in texts] * 150
    orders = [" ".join(words_in("".join(order))) for order in itertools.permutations(SENTENCES)]
    sources, found = texts_of(infill, source), collections.Counter()
    assert sources[1::3] == ["<s><mask></s>"] * 150
    for text in sources[::3]:
        kept = [words_in(part) for part in text.removeprefix("<s>").removesuffix("</s>").split("<mask>")]
        assert sum(map(len, kept)) == 20 - 6
        pattern = r"(?:\S+ )*".join("".join(f"{re.escape(word)} " for word in part) for part in kept)
        fitting = [order for order in orders if re.fullmatch(pattern, f"{order} ")]
        assert fitting, text
        found.update({order: 1 / len(fitting) for order in fitting})
    assert len(found) == 6 and min(found.values()) > 12
    survivors = source.ids != infill.tokenizer.mask_id
    assert sorted(source.keys[survivors]) == sorted(target.keys[~hidden])


def test_a_row_is_corrupted_alike_in_any_batch_and_anew_in_each_epoch(infill):
    rows = rows_of(infill, ["".join(SENTENCES)] * 2, 3)
    last = Rows(rows.ids[2:], rows.documents[2:], rows.keys[2:])
    among_others = documents_of(infill(rows, 5, np.array([[0], [0], [1]])).source)[4:]
    assert documents_of(infill(last, 5, 1).source) == among_others
    assert documents_of(infill(last, 5, 0).source) != among_others != documents_of(infill(last, 6, 1).source)
