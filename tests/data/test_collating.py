"""Maskers outside the trainer."""

import pickle

import numpy as np
import pytest

from mlx_mlm import MlxMlmError
from mlx_mlm.data.masking.strategies import SpanMasker, TokenMasker, WordMasker
from tests.support.corpus import lines

TEXTS = lines(8)


def test_texts_lists_arrays_and_mappings_give_the_same_batch(tokenizer):
    masker, lists = WordMasker(tokenizer), [tokenizer.backend.encode(text).ids for text in TEXTS]
    batch = masker.collate(TEXTS, seed=1)
    padded = np.where(batch["labels"] >= 0, batch["labels"], batch["input_ids"])
    assert [row[mask == 1].tolist() for row, mask in zip(padded, batch["attention_mask"], strict=True)] == lists
    for form in (lists, padded, padded.astype(np.uint16), [{"input_ids": ids} for ids in lists], {"input_ids": lists}):
        np.testing.assert_equal(masker.collate(form, seed=1), batch)
    assert (masker.collate(TEXTS[3], seed=1)["labels"][0] == batch["labels"][3, : len(lists[3])]).all()


def test_without_a_seed_every_call_and_every_duplicate_draws_anew(tokenizer):
    masker = TokenMasker(tokenizer)
    assert len({row.tobytes() for _ in range(2) for row in masker.collate([[10] * 200] * 2)["labels"]}) == 4


def test_it_is_a_collator_for_pytorch_and_transformers(tiny_bert):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_bert)
    masker = SpanMasker(tokenizer, rate=0.3)
    expected = SpanMasker(tiny_bert, rate=0.3).collate(TEXTS, seed=0)
    np.testing.assert_equal(masker.collate(tokenizer(TEXTS, padding=True, return_tensors="pt"), seed=0), expected)
    collate = pickle.loads(pickle.dumps(masker.collate))  # as a loader's workers get it
    [batch] = torch.utils.data.DataLoader([tokenizer(text) for text in TEXTS], batch_size=8, collate_fn=collate)
    batch = {name: torch.from_numpy(array) for name, array in batch.items()}
    output = transformers.AutoModelForMaskedLM.from_pretrained(tiny_bert)(**batch)
    chosen = batch["labels"] != -100
    torch.testing.assert_close(
        output.loss, torch.nn.functional.cross_entropy(output.logits[chosen], batch["labels"][chosen])
    )


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([], "no examples"),
        ([5, 6], "sequences of token ids"),
        ([[0.5]], "float64"),
        ([[5, -100]], "the id -100"),
        ([[5, 10**6]], "the id 1000000"),
        ([{"text": "cat"}], "has the keys 'text'"),
    ],
)
def test_bad_examples_are_refused(tokenizer, examples, message):
    with pytest.raises(MlxMlmError, match=message):
        TokenMasker(tokenizer).collate(examples)
