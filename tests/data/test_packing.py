from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.options import PACKINGS
from mlx_mlm.data.packing import pack
from tests.data.helpers import documents_of, everything, pieces_of, random_ids, seeded

CLS, SEP = 2, 3
corpora = st.lists(st.integers(1, 90), min_size=1, max_size=60).map(random_ids)


def wrapped(ids, length):
    return [(CLS, *ids[start : start + length - 2], SEP) for start in range(0, len(ids), length - 2)]


@seeded
@given(lists=corpora, length=st.integers(3, 300), packing=st.sampled_from(PACKINGS))
def test_packing_loses_and_invents_no_token(tokenizer, lists, length, packing):
    packed = pack(documents_of(lists), tokenizer, length, packing)
    rows = everything(packed)
    if packing == "concat":
        expected = wrapped([token for ids in lists for token in (*ids, SEP)][:-1], length)
    else:
        expected = [piece for ids in lists for piece in wrapped(ids, length)]
    assert Counter(pieces_of(rows, rows.ids)) == Counter(expected)
    assert packing == "documents" or len(packed) == len(expected)
    real = rows.documents != -1
    assert (rows.ids[~real] == tokenizer.pad_id).all()
    assert packed.fill == pytest.approx(real.mean())
    assert rows.ids.shape[1] == packed.length <= length
    assert len(np.unique(rows.keys[real])) == real.sum()


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_corpus_shorter_than_a_row_is_kept_in_a_shortened_row(tokenizer, packing):
    packed = pack(documents_of([[10] * 9]), tokenizer, 512, packing)
    assert everything(packed).ids.tolist() == [[CLS, *[10] * 9, SEP, 0, 0, 0, 0, 0]]


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_row_is_the_same_in_any_batch_and_minus_one_is_padding(tokenizer, packing):
    packed = pack(documents_of(random_ids(range(1, 40))), tokenizer, 32, packing)
    whole, some = everything(packed), packed.take(np.array([5, -1, 2, 5]))
    for name, dtype in (("ids", np.int32), ("documents", np.int32), ("keys", np.uint64)):
        assert getattr(some, name).dtype == dtype
        assert (getattr(some, name)[[0, 2, 3]] == getattr(whole, name)[[5, 2, 5]]).all()
    assert some.documents[1].tolist() == [-1] * 32
    assert packed.take(np.array([-1, -1])).ids.tolist() == [[tokenizer.pad_id] * 32] * 2


@pytest.mark.parametrize(("median", "length"), [(45, 128), (45, 256), (45, 512), (170, 512), (12, 128)])
def test_rows_are_nearly_full(tokenizer, median, length):
    lengths = np.random.default_rng(0).lognormal(np.log(median), 0.55, 4000).astype(int) + 1
    assert pack(documents_of(random_ids(lengths)), tokenizer, length, "documents").fill >= 0.98


def test_neighbours_in_the_corpus_are_spread_over_rows(tokenizer):
    packed = pack(documents_of([[10 + number // 100] * 6 for number in range(400)]), tokenizer, 64, "documents")
    assert np.mean([len(set(row) - {CLS, SEP}) for row in everything(packed).ids.tolist()]) > 3


def test_the_order_is_a_permutation_set_by_seed_and_epoch(tokenizer):
    packed = pack(documents_of(random_ids([5] * 50)), tokenizer, 8, "none")
    orders = [tuple(packed.order(seed, epoch)) for seed, epoch in [(0, 0), (0, 1), (1, 0), (0, 0)]]
    assert all(sorted(order) == list(range(50)) for order in orders)
    assert orders[0] == orders[3] and len(set(orders)) == 3


def test_a_row_with_no_room_for_text_is_refused(tokenizer):
    with pytest.raises(MlxMlmError, match="--max-seq-length 2"):
        pack(documents_of([[10]]), tokenizer, 2, "documents")
