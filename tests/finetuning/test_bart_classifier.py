"""BART's classifier, which reads the decoder's last state."""

import numpy as np
import pytest
import transformers

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.tasks.classify.task import OneLabel
from tests.finetuning.test_classify import KIND, assert_same_step, kind_of, records, their_logits, write
from tests.finetuning.test_few_labels import assert_same_as_pipeline
from tests.support.bart import make_bart
from tests.support.corpus import lines
from tests.support.objectives import assert_micro_batches_change_nothing, assert_resumes_exactly, in_transformers
from tests.support.runs import Job

LABELS = {"id2label": dict(enumerate(["contradiction", "neutral", "entailment"]))}
LABELS |= {"label2id": {label: index for index, label in LABELS["id2label"].items()}}


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    return make_bart(tmp_path_factory.mktemp("bart"), encoder_layers=1, decoder_layers=2, classifier_dropout=0.1)


@pytest.fixture(scope="module")
def nli(tmp_path_factory):
    return make_bart(tmp_path_factory.mktemp("nli"), "BartForSequenceClassification", **LABELS)


@pytest.fixture
def job(bart, tmp_path):
    return Job(bart, write(tmp_path / "data.jsonl", records(kind_of, 60)), tmp_path, "classify")


def test_packed_pairs_give_the_loss_and_gradients_of_transformers(bart, tmp_path, path):
    assert_same_step(bart, tmp_path, OneLabel, "single_label_classification", [0, 2, 1, 1, 0], [0, 2, 1, 1, 0])


@pytest.mark.pretend_gpu
def test_labels_with_no_training_get_the_scores_of_transformers_pipeline(nli):
    assert_same_as_pipeline(nli, lines(3), "cat, dog,a pizza")


def test_a_trained_classifier_predicts_and_evaluates_as_in_transformers(job, tmp_path):
    output, held = job(steps=60, batch_size=8).output, records(kind_of, 20, seed=1)
    texts, names = [each["text"] for each in held], transformers.AutoConfig.from_pretrained(output).id2label
    theirs = their_logits(output, texts).softmax(-1)
    found = mlx_mlm.predict(texts, model=output)
    assert [each.score for each in found] == pytest.approx(theirs.max(-1).values.tolist(), abs=1e-4)
    right = np.mean([names[int(row.argmax())] == each["label"] for row, each in zip(theirs, held, strict=True)])
    measured = mlx_mlm.evaluate_task(write(tmp_path / "held.jsonl", held), model=output)
    assert measured["accuracy"] == right > 0.8
    assert not (output / "generation_config.json").exists()


@pytest.mark.pretend_gpu
def test_a_run_resumes_exactly(job):
    assert_resumes_exactly(job)


def test_micro_batches_change_nothing(job):
    assert_micro_batches_change_nothing(job)


def test_adapters_load_in_peft(job):
    import peft

    output = job(lora_rank=2, steps=2, learning_rate=0.05).output
    batch = transformers.AutoTokenizer.from_pretrained(output)(lines(3), padding=True, return_tensors="pt")
    adapted = peft.PeftModel.from_pretrained(in_transformers(output / "adapter/base", KIND), output / "adapter")
    np.testing.assert_allclose(adapted(**batch).logits.detach(), their_logits(output, lines(3)), atol=1e-4)


def test_a_classifier_writes_no_text_and_other_heads_are_refused(bart, nli, tmp_path):
    with pytest.raises(MlxMlmError, match="no masked-LM head"):
        mlx_mlm.fill_mask("The <mask> sat.", model=nli)
    with pytest.raises(MlxMlmError, match="is a bart model, which cannot be used as an encoder"):
        mlx_mlm.finetune("embed", model=bart, data=write(tmp_path / "a.jsonl", records(str)), output=tmp_path / "run")
