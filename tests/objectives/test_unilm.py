import collections

import numpy as np
import pytest
import torch
import transformers

from mlx_mlm import load
from mlx_mlm.data.masking import TokenMasker
from mlx_mlm.data.packing import pack
from mlx_mlm.objectives.base import Draw
from mlx_mlm.pretrained.families.base import MASKED_LM
from mlx_mlm.tasks.unilm import UniLM, with_spare_end
from tests.objectives.packed import assert_same_gradients, gradients, spans_of, tokenized
from tests.support.corpus import lines


def batch_of(pretrained, texts, packing="documents", draw=True, **masking):
    """The objective and its batch; and each document's text, its input, types and targets, and what its tokens see."""
    tokenizer = pretrained.tokenizer
    packed = pack(tokenized(tokenizer, texts), with_spare_end(tokenizer), 64, packing)
    rows = packed.take(np.arange(-1, len(packed)))
    objective = UniLM(pretrained.model, tokenizer, **masking)
    batch = objective.batch(rows, Draw(3, np.zeros((len(rows), 1), int)) if draw else None)
    (inputs, targets), count = batch.arrays, batch.counts["mlm"]
    labels = np.full(inputs.ids.size, -100)
    labels[np.array(inputs.selection.index)[:count]] = np.array(targets.ids)[:count]
    ids, types, starts, ends, key_ends = map(
        np.array, (inputs.ids, inputs.types, *inputs.layout[:2], inputs.layout.key_ends)
    )
    documents = [
        (ids[start:end], types[start:end], labels[start:end], key_ends[start:end] - start)
        for start, end in dict.fromkeys(zip(starts, ends, strict=True))
        if end - start > 1
    ]
    return objective, batch, [rows.ids[row, span][:-1] for row, span in spans_of(rows.documents)], documents


def mode_of(types, key_ends):
    return "pair" if types.any() else "left to right" if key_ends[0] == 1 else "both ways"


@pytest.mark.pretend_gpu
def test_the_loss_and_its_gradients_are_those_of_bert_with_the_papers_masks(tiny_bert):
    texts = [line for line in lines(24) if len(line) < 120]
    objective, batch, _, documents = batch_of(load(tiny_bert, dropout=0.0), texts, rate=0.4)
    loss, ours = gradients(objective, batch)

    model, total, modes = transformers.BertForMaskedLM.from_pretrained(tiny_bert), 0, set()
    for ids, types, labels, key_ends in documents:
        modes.add(mode := mode_of(types, key_ends))
        seen = torch.ones(len(ids), len(ids), dtype=torch.bool).tril()
        seen[:, : {"both ways": len(ids), "left to right": 0, "pair": int((types == 0).sum())}[mode]] = True
        ids, types, labels = (torch.tensor(each).long() for each in (ids, types, labels))
        logits = model(ids[None], attention_mask=seen[None, None], token_type_ids=types[None]).logits[0]
        total = total + torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    expected = total / sum((labels >= 0).sum() for _, _, labels, _ in documents)
    expected.backward()
    assert len(modes) == 3 and loss == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(ours, "bert", MASKED_LM, model)


@pytest.mark.parametrize(("packing", "draw"), [("documents", True), ("none", False), ("concat", True)])
def test_a_third_of_the_documents_get_each_mode_and_no_token_is_lost(tiny_bert, packing, draw):
    pretrained = load(tiny_bert)
    end, token_of = pretrained.tokenizer.suffix[0], pretrained.tokenizer.backend.id_to_token
    _, batch, texts, documents = batch_of(pretrained, [*lines(1200), "unhappily", "cat"], packing, draw)
    modes, masked_ends = collections.Counter(), collections.Counter()
    for text, (ids, types, labels, key_ends) in zip(texts, documents, strict=True):
        restored, mode = np.where(labels >= 0, labels, ids).tolist(), mode_of(types, key_ends)
        modes[mode] += 1
        masked_ends[mode] += labels[-1] == end
        if mode == "pair":
            source = int((types == 0).sum())
            assert 2 < source < len(ids) - 1 and not token_of(restored[source]).startswith("##")
            assert restored.pop(source - 1) == ids[source - 1] == end
        assert restored == text.tolist()
    assert batch.tokens == sum(len(ids) for ids, *_ in documents)
    assert [count / len(texts) for count in modes.values()] == pytest.approx([1 / 3] * 3, abs=0.08)
    assert masked_ends["both ways"] == 0
    assert masked_ends.total() / (len(texts) - modes["both ways"]) == pytest.approx(0.15, abs=0.06)


def test_each_copy_of_a_users_masker_has_the_modes_of_the_first(tiny_bert):
    pretrained = load(tiny_bert)
    masker = TokenMasker(pretrained.tokenizer, rate=0.2, predict_rate=0.4)
    _, _, texts, documents = batch_of(pretrained, lines(12), masker=masker)
    patterns = [(types.tolist(), key_ends.tolist()) for _, types, _, key_ends in documents]
    assert patterns == 2 * patterns[: len(texts)]
