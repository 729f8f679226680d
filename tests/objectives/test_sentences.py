import numpy as np
import pytest
import torch
import transformers

from mlx_mlm.data.segment_pairs import PairedRows
from mlx_mlm.pretrained.families.base import SENTENCES
from mlx_mlm.pretrained.loading import load_for
from mlx_mlm.pretrained.saving import save
from mlx_mlm.tasks.sentences import SentencePrediction
from tests.objectives.packed import DRAW, assert_same_gradients, gradients, spans_of, tokenized
from tests.support.corpus import lines


@pytest.mark.parametrize(
    ("family", "task", "label"), [("bert", "nsp", "next_sentence_label"), ("albert", "sop", "sentence_order_label")]
)
def test_loss_and_gradients_are_those_of_transformers_with_the_checkpoints_head(tiny_of, family, task, label, tmp_path):
    torch.manual_seed(0)
    reference = transformers.AutoModelForPreTraining.from_pretrained(tiny_of(family), initializer_range=0.3)
    reference.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tiny_of(family)).save_pretrained(tmp_path)
    pretrained = load_for(tmp_path, SENTENCES, dropout=0.0)
    tokenizer = pretrained.tokenizer
    objective = SentencePrediction(pretrained.model, tokenizer, task)
    texts = [line for line in lines(60) if 1 < line.count(".") < 4]
    rows = PairedRows(tokenized(tokenizer, texts), tokenizer, 96, task, share=True).take(np.array([0, -1, 1]))
    batch, pairs = objective.batch(rows, DRAW), rows.drawn(DRAW.seed, DRAW.epochs)
    loss, ours = gradients(objective, batch)

    masked, labels = objective.mask(pairs.rows, DRAW), pairs.labels[pairs.labels >= 0]
    assert set(labels) == {0, 1} and len(labels) > 4

    def padded(values, padding=0):
        alone = [torch.tensor(values[place]).long() for place in spans_of(pairs.rows.documents)]
        return torch.nn.utils.rnn.pad_sequence(alone, batch_first=True, padding_value=padding)

    expected = reference(
        padded(masked.ids),
        attention_mask=padded(np.ones_like(masked.ids)),
        token_type_ids=padded(pairs.types),
        labels=padded(np.where(masked.targets, pairs.rows.ids, -100), -100),
        **{label: torch.tensor(labels).long()},
    )
    expected.loss.backward()
    assert loss == pytest.approx(expected.loss.item(), rel=1e-5)
    assert_same_gradients(ours, family, SENTENCES, reference)
    correct = objective.sums(batch.arrays, training=False)["second correct"].item()
    assert correct == (expected[2].argmax(1).numpy() == labels).sum()


def test_a_new_sentence_head_is_announced_and_a_stored_one_is_not(tiny_of, tmp_path, caplog):
    with caplog.at_level("INFO", "mlx_mlm"):
        save(load_for(tiny_of("albert"), SENTENCES, training=True), tmp_path)
        load_for(tmp_path, SENTENCES, training=True)
    (line,) = (line for line in caplog.messages if "no head for a sentence task" in line)
    assert line.startswith(str(tiny_of("albert")))
