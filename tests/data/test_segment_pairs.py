import numpy as np
import pytest

from mlx_mlm import MlxMlmError, load
from mlx_mlm.data import segment_pairs
from mlx_mlm.data.segment_pairs import PairedRows
from tests.data.helpers import make_tokenizer
from tests.objectives.packed import spans_of, tokenized
from tests.support.corpus import lines


@pytest.fixture(scope="module")
def tokenizer(tiny_bert):
    return load(tiny_bert).tokenizer


def drawn(source, seed=0, epoch=0, indices=None):
    return source.take(np.arange(len(source)) if indices is None else indices).drawn(seed, epoch)


def segments(pairs):
    """Each piece's label, its first segment and its second, for the template of BERT."""
    for place in spans_of(pairs.rows.documents):
        ids, types, label = pairs.rows.ids[place], pairs.types[place], pairs.labels[place][0]
        yield label, tuple(ids[types == 0][1:-1]), tuple(ids[types == 1][:-1])


@pytest.mark.parametrize("family", ["bert", "roberta", "albert", "modernbert"])
def test_a_pair_is_what_the_tokenizer_makes_of_its_two_sentences(tiny_of, family):
    tokenizer = load(tiny_of(family)).tokenizer
    first, second = "The cat sat 3.5 hours, in Paris!", " It ran in the park."
    source = PairedRows(tokenized(tokenizer, [first + second]), tokenizer, 64, "sop", share=True)
    pairs = next(pairs for seed in range(9) if (pairs := drawn(source, seed)).labels[0, 0] == 0)
    expected, real = tokenizer.backend.encode(first, second), pairs.rows.documents >= 0
    assert (pairs.rows.ids[real].tolist(), pairs.types[real].tolist()) == (expected.ids, expected.type_ids)


@pytest.mark.parametrize("length", [16, 40, 160])
def test_undoing_the_swaps_restores_the_text(tokenizer, length, monkeypatch):
    monkeypatch.setattr(segment_pairs, "_CHUNK_TOKENS", 97)
    documents = tokenized(tokenizer, lines(200))
    documents = documents.select(np.arange(200)[::-2])  # as a split leaves them: apart, and out of order
    source = PairedRows(documents, tokenizer, length, "sop", share=False)
    found = list(segments(drawn(source)))
    restored = [token for label, a, b in found for token in (b + a if label == 1 else a + b)]
    assert restored == np.concatenate([documents[index] for index in range(100)]).tolist()
    if length > 16:  # Every sentence fits, and none is cut.
        stop = tokenizer.backend.token_to_id(".")
        assert all((label >= 0) == (stop in (a + b)[:-1]) for label, a, b in found)
        assert all(a[-1] == b[-1] == stop for label, a, b in found if label >= 0)


def test_half_the_next_sentences_come_from_elsewhere_and_their_form_does_not_show_it(tokenizer):
    # Every sentence begins with its document's own two letters.
    names = [f"{a} {b}" for a in "bcdefghijklmnopq" for b in "bcdefghijklmnopqrstuvwxyz"]
    texts = [f"{name} " + line.replace(". ", f". {name} ") for name, line in zip(names, lines(400), strict=True)]
    source = PairedRows(tokenized(tokenizer, texts), tokenizer, 48, "nsp", share=True)
    found = [each for epoch in range(4) for each in segments(drawn(source, 0, epoch)) if each[0] >= 0]
    assert len(found) == 4 * source.pairs and source.fill > 0.85
    assert all((a[:2] != b[:2]) == label and b[-1] == a[-1] for label, a, b in found)
    labels, sizes = np.array([(label, len(b)) for label, _, b in found]).T
    assert abs(labels.mean() - 0.5) < 4 * 0.5 / len(found) ** 0.5
    assert abs(np.corrcoef(labels, sizes)[0, 1]) < 4 / len(found) ** 0.5


def test_pairs_follow_the_seed_and_the_epoch_and_not_the_batch(tokenizer):
    source = PairedRows(tokenized(tokenizer, lines(60)), tokenizer, 48, "nsp", share=True)
    usual, some = drawn(source, 5, 1), drawn(source, 5, np.array([1, 0, 1]), np.array([7, -1, 2]))
    assert (some.rows.ids[[0, 2]] == usual.rows.ids[[7, 2]]).all() and (some.rows.documents[1] == -1).all()
    assert (some.rows.keys[[0, 2]] == usual.rows.keys[[7, 2]]).all()
    assert all((drawn(source, *other).labels != usual.labels).any() for other in ((6, 1), (5, 2)))


def test_two_documents_are_enough_and_a_copy_is_not_another(tokenizer):
    texts = ["The cat sat here. The cat ran often."] * 3 + ["a b c d e f g"]
    source = PairedRows(tokenized(tokenizer, texts), tokenizer, 48, "nsp", share=True)
    wrong = {b for seed in range(5) for label, _, b in segments(drawn(source, seed)) if label == 1}
    assert [tokenizer.backend.decode(list(b)) for b in wrong] == ["a b c d e"]


def test_a_tokenizer_with_no_template_for_pairs_is_refused():
    tokenizer = make_tokenizer("wordpiece")
    with pytest.raises(MlxMlmError, match=r"\[CLS\] A \[SEP\] B \[SEP\]"):
        PairedRows(tokenized(tokenizer, lines(5)), tokenizer, 48, "nsp", share=True)
