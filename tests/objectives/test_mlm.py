import numpy as np
import pytest

from mlx_mlm import MlxMlmError, load
from mlx_mlm.data.masking.masker import Masked, Masker
from mlx_mlm.data.masking.strategies import SpanMasker, WordMasker
from mlx_mlm.data.packing import pack
from mlx_mlm.objectives.base import Draw
from mlx_mlm.objectives.mlm import MaskedLanguageModelling
from tests.data.helpers import documents_of, everything
from tests.support.corpus import lines

DRAW = Draw(3, np.zeros((6, 1), int))


@pytest.fixture(scope="module")
def pretrained(tiny_bert):
    return load(tiny_bert, dropout=0.0)


@pytest.fixture
def rows(pretrained):
    lists = [e.ids for e in pretrained.tokenizer.backend.encode_batch(lines(6), add_special_tokens=False)]
    return everything(pack(documents_of(lists), pretrained.tokenizer, 128, "none"))


def objective_of(pretrained, masker=None):
    return MaskedLanguageModelling(pretrained.model, pretrained.tokenizer, masker)


@pytest.mark.parametrize("predict_rate", [0.1, 0.5])
def test_the_loss_of_a_part_and_of_copies_is_that_of_transformers(tiny_bert, pretrained, rows, predict_rate):
    import torch
    import transformers

    masker = WordMasker(pretrained.tokenizer, rate=0.2, predict_rate=predict_rate)
    objective, masked = objective_of(pretrained, masker), masker(rows, DRAW.seed)
    batch = objective.batch(rows, DRAW)
    originals, real = (np.resize(array, masked.ids.shape) for array in (rows.ids, rows.documents >= 0))
    inputs = {"input_ids": masked.ids, "attention_mask": real, "labels": np.where(masked.targets, originals, -100)}
    model = transformers.AutoModelForMaskedLM.from_pretrained(tiny_bert)
    expected = model(**{name: torch.tensor(array).long() for name, array in inputs.items()}).loss.item()
    loss = objective.sums(batch.arrays, training=False)["mlm"].item() / batch.counts["mlm"]
    assert loss == pytest.approx(expected, rel=1e-5)
    assert batch.tokens == (rows.documents >= 0).sum()
    assert len(np.unique(batch.arrays[0].noise.reshape(masker.copies, -1), axis=0)) == masker.copies


def test_evaluation_ignores_how_training_masks(pretrained, rows):
    masker = SpanMasker(pretrained.tokenizer, rate=(0.4, 0.3), predict_rate=0.2, mask_share=0.2)
    ours, usual = (objective_of(pretrained, own).batch(rows, None) for own in (masker, None))
    assert (ours.counts, ours.arrays[0].ids.tolist()) == (usual.counts, usual.arrays[0].ids.tolist())
    assert ours.counts["mlm"] == pytest.approx(0.15 * (rows.ids >= 5).sum(), abs=6)


def test_a_function_may_mask_in_place_and_ask_for_progress(pretrained, rows):
    def masker(rows, seed, epochs, progress):
        targets = np.broadcast_to(np.arange(rows.ids.shape[1]) == round(4 * progress), rows.ids.shape)
        rows.ids[targets] = pretrained.tokenizer.mask_id
        return rows.ids, targets

    expected = rows.ids[:, 2].tolist()
    _, targets = objective_of(pretrained, masker).batch(rows, DRAW._replace(progress=0.5)).arrays
    assert targets.ids[:6].tolist() == expected


class Fractions(Masker):
    def choose(self, rows, candidates, noise, rate):
        return rate * candidates


@pytest.mark.parametrize(
    ("masker", "message"),
    [
        ("word", "use masking="),
        (lambda rows: None, r"function of \(rows, seed, epochs\)"),
        (lambda rows, *_: rows.ids, "returned a ndarray"),
        (lambda rows, *_: Masked(rows.ids[1:], rows.ids[1:] > 9), "shape"),
        (lambda rows, *_: Masked(rows.ids, rows.ids[:, 1:] > 9), "shape"),
        (lambda rows, *_: Masked(rows.ids / 1, rows.ids > 9), "float64 ids"),
        (lambda rows, *_: Masked(rows.ids, rows.ids), "int32 targets"),
        (lambda rows, *_: Masked(rows.ids - 100, rows.ids > 9), "the id -100"),
        (lambda rows, *_: Masked(rows.ids + np.int64([2**32]), rows.ids > 9), "the id 4294967"),
        (lambda rows, *_: Masked(rows.ids, rows.ids >= 0), "targets on padding"),
        (Fractions, "Fractions.choose must return booleans"),
    ],
)
def test_a_masker_that_goes_wrong_is_told_how(pretrained, rows, masker, message):
    masker = masker(pretrained.tokenizer) if masker is Fractions else masker
    with pytest.raises(MlxMlmError, match=message):
        objective_of(pretrained, masker).batch(rows, DRAW)
