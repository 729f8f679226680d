"""T5's span corruption, against its definition."""

import collections
import itertools

import numpy as np
import pytest

from mlx_mlm.data.hashing import mix
from mlx_mlm.data.packing import Rows
from mlx_mlm.data.span_corruption import corrupt
from tests.support.t5 import documents_of

END, SIZE = 1, 5000
SENTINELS = range(SIZE - 1, SIZE - 101, -1)


def rows_of(lengths):
    """Each list holds the lengths of one row's texts, whose tokens all differ."""
    shape = (len(lengths), max(sum(row) + len(row) for row in lengths))
    ids, documents = np.tile(np.arange(2, shape[1] + 2, dtype=np.int32), (shape[0], 1)), np.full(shape, -1)
    for row, own in enumerate(lengths):
        sizes = np.array(own, int) + 1
        documents[row, : sizes.sum()], ids[row, sizes.cumsum() - 1] = np.repeat(np.arange(len(own)), sizes), END
    return Rows(ids, documents, mix(np.arange(ids.size).reshape(shape)))


def pairs_of(rows, seed=0, epochs=0, sentinels=SENTINELS, **options):
    return list(zip(*map(documents_of, corrupt(rows, sentinels, seed, epochs, **options)), strict=True))


def spans_in(target):
    starts = [place for place, token in enumerate(target) if token in SENTINELS]
    return {target[start]: target[start + 1 : end] for start, end in itertools.pairwise([*starts, len(target) - 1])}


def test_568_tokens_become_a_source_of_512_and_a_target_of_114():
    ((source, target),) = pairs_of(rows_of([[568]]))
    assert (len(source), len(target)) == (512, 114)


@pytest.mark.parametrize(("rate", "mean_span"), [(0.15, 3), (0.5, 1), (0.3, 8), (0.9, 2), (1, 1)])
def test_splicing_the_spans_back_restores_every_text(rate, mean_span):
    rows = rows_of([[2, 3, 4, 5, 10, 30], [], [150], [17, 50, 70]])
    texts = [
        row[own == n].tolist() for row, own in zip(rows.ids, rows.documents, strict=True) for n in range(own.max() + 1)
    ]
    for text, (source, target) in zip(texts, pairs_of(rows, rate=rate, mean_span=mean_span), strict=True):
        spans, length = spans_in(target), len(text) - 1
        assert [token for item in source for token in spans.get(item, [item])] == text
        noise = min(max(round(rate * length), 1), length - 1)
        count = min(max(1, round(noise / mean_span)), length - noise)
        assert sum(map(len, spans.values())) == noise
        assert list(spans) == [token for token in source if token in SENTINELS] == list(SENTINELS[:count])
        assert all(spans.values())
        assert all(
            before not in SENTINELS for before, token in itertools.pairwise([SIZE - 1, *source]) if token in spans
        )
        assert (source[-2:], target[0], target[-1]) == ([SENTINELS[count - 1], END], SENTINELS[0], END)


def test_every_split_is_equally_likely():
    """Nine tokens lose four in two spans: three ways to cut the noise, times four to cut the rest."""
    source, _ = corrupt(rows_of([[9]] * 6000), SENTINELS, 0, rate=0.45, mean_span=2)
    counts = collections.Counter(map(tuple, source.ids.reshape(6000, -1).tolist()))
    assert len(counts) == 12
    assert sum((count - 500) ** 2 / 500 for count in counts.values()) < 31.3  # chi-squared, 11 degrees, p = 0.001


def test_spans_follow_the_seed_and_the_epoch_but_not_the_batch():
    rows = rows_of([[80], [90], [70]])
    usual = pairs_of(rows)
    assert pairs_of(Rows(rows.ids[1:2], rows.documents[1:2], rows.keys[1:2])) == usual[1:2]
    assert all(a != b for a, b in zip(pairs_of(rows, seed=1), usual, strict=True))
    later = pairs_of(rows, epochs=np.array([[0], [1], [0]]))
    assert [a == b for a, b in zip(later, usual, strict=True)] == [True, False, True]


def test_a_text_of_one_token_is_left_out_and_scarce_sentinels_make_longer_spans():
    assert pairs_of(rows_of([[1, 1]])) == []
    ((_, target),) = pairs_of(rows_of([[1, 200, 1]]), sentinels=SENTINELS[:2])
    assert (len(spans_in(target)), len(target)) == (2, 30 + 2 + 1)
