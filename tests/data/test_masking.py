import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.masking import TokenMasker
from mlx_mlm.data.packing import pack
from tests.data.helpers import documents_of, everything, pieces_of, random_ids, seeded


def rows_of(lists, tokenizer, length=64, packing="documents"):
    return everything(pack(documents_of(lists), tokenizer, length, packing))


def assert_near(observed, chance):
    assert abs(observed.mean() - chance) <= 4 * math.sqrt(chance * (1 - chance) / observed.size)


@seeded
@given(lengths=st.lists(st.integers(1, 90), min_size=1, max_size=30), rate=st.floats(0, 1), seed=st.integers(0, 2**64))
def test_each_piece_gets_its_exact_count_and_nothing_else_changes(tokenizer, lengths, rate, seed):
    rows = rows_of(random_ids(lengths), tokenizer)
    masked = TokenMasker(tokenizer, rate=rate)(rows, seed)
    for piece in pieces_of(rows, masked.targets):
        assert math.floor(rate * (len(piece) - 2)) <= sum(piece) <= math.ceil(rate * (len(piece) - 2))
    assert (masked.ids == rows.ids)[~masked.targets].all()
    assert (masked.ids.dtype, masked.targets.dtype) == (np.int32, bool)


@pytest.mark.parametrize("length", [1, 2, 5])
def test_the_rate_holds_at_every_position_of_short_duplicated_documents(tokenizer, length):
    rows = rows_of([[10] * length] * 6000, tokenizer)
    targets = np.array(pieces_of(rows, TokenMasker(tokenizer)(rows, 0).targets))
    for position in range(1, length + 1):
        assert_near(targets[:, position], 0.15)


@pytest.mark.parametrize(("mask", "random"), [(0.8, 0.1), (0.5, 0.4), (1.0, 0.0)])
def test_targets_are_masked_replaced_and_kept_in_their_shares(tokenizer, mask, random):
    rows = rows_of(random_ids([60] * 1000), tokenizer)
    masked = TokenMasker(tokenizer, rate=0.3, mask_share=mask, random_share=random)(rows, 1)
    new, old = masked.ids[masked.targets], rows.ids[masked.targets]
    assert_near(new == tokenizer.mask_id, mask)
    assert_near(new == old, 1 - mask - random + random / (tokenizer.size - 5))


def test_special_tokens_are_never_targets_but_ordinary_added_tokens_are(any_tokenizer):
    added = any_tokenizer.backend.token_to_id("|||EMAIL|||")
    rows = rows_of([[10, 3, 1, added]], any_tokenizer)
    masked = TokenMasker(any_tokenizer, rate=1.0)(rows, 0)
    assert rows.ids[masked.targets].tolist() == [10, added]


def test_replacements_are_all_the_ordinary_tokens_and_no_others(any_tokenizer):
    rows = rows_of([[10] * 10_000], any_tokenizer)
    masked = TokenMasker(any_tokenizer, rate=1.0, mask_share=0.0, random_share=1.0)(rows, 0)
    assert set(masked.ids[masked.targets].tolist()) == set(range(5, any_tokenizer.size))


def test_a_documents_masks_do_not_depend_on_its_neighbours_or_on_packing(tokenizer):
    lists = random_ids(range(1, 60))

    def masks(lists, length, packing):
        rows = rows_of(lists, tokenizer, length, packing)
        return set(pieces_of(rows, TokenMasker(tokenizer, rate=0.4)(rows, 3, 2).ids))

    together = masks(lists, 64, "documents")
    assert together == masks(lists, 64, "none") == masks(lists[::-1], 256, "documents")
    assert masks(lists[30:35], 64, "documents") < together


def test_masks_follow_seed_and_each_rows_epoch_whatever_the_batch(tokenizer):
    packed = pack(documents_of(random_ids([60] * 4)), tokenizer, 64, "documents")
    masker, epochs = TokenMasker(tokenizer), np.array([0, 0, 1, 7])
    whole = masker(everything(packed), 5, epochs)
    for row, epoch in enumerate(epochs.tolist()):
        alone = packed.take(np.array([row]))
        assert (masker(alone, 5, epoch).ids[0] == whole.ids[row]).all()
        assert (masker(alone, 6, epoch).targets[0] != whole.targets[row]).any()
        assert (masker(alone, 5, epoch + 1).targets[0] != whole.targets[row]).any()


def test_padding_alone_has_no_targets(tokenizer):
    rows = pack(documents_of([[10]]), tokenizer, 8, "none").take(np.array([-1]))
    assert not TokenMasker(tokenizer, rate=1.0)(rows, 0).targets.any()


@pytest.mark.parametrize("wrong", [{"rate": 15}, {"rate": math.nan}, {"mask_share": 0.95}, {"random_share": -0.1}])
def test_impossible_rates_are_refused(tokenizer, wrong):
    with pytest.raises(MlxMlmError, match="must"):
        TokenMasker(tokenizer, **wrong)
