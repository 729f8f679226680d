"""``finetune few-shot`` and ``predict --labels``."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from sklearn.linear_model import LogisticRegression

import mlx_mlm
from mlx_mlm import MlxMlmError, predict
from mlx_mlm.cli import main
from mlx_mlm.tasks.few_shot.task import INVERSE_PENALTY
from tests.support.corpus import SCENES, lines, sentence
from tests.support.heads import SEQUENCE, TOKEN, headed, write
from tests.support.objectives import assert_micro_batches_change_nothing, assert_resumes_exactly, in_transformers
from tests.support.runs import Job

pytestmark = pytest.mark.usefixtures("in_float32")

SUBJECTS = [subject for subject, *_ in SCENES[:3]]
SENTENCES = list(dict.fromkeys(map(sentence, [random.Random(0)] * 400)))
BY_SUBJECT = {subject: [text for text in SENTENCES if subject in text.split()] for subject in SUBJECTS}
TRAIN, TEST = (
    [{"text": text, "label": subject} for subject, texts in BY_SUBJECT.items() for text in texts[part]]
    for part in (slice(8), slice(8, 16))
)
TEXTS = lines(3)


@pytest.fixture
def job(tiny_bert, tmp_path):
    return Job(
        tiny_bert,
        write(tmp_path / "train.jsonl", TRAIN),
        tmp_path,
        "few-shot",
        batch_size=len(TRAIN),
        max_seq_length=None,
    )


def encoded(folder, records):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer([record["text"] for record in records], padding=True, return_tensors="pt")


@torch.no_grad()
@pytest.mark.parametrize("family", ["bert", "deberta-v2", "modernbert", "albert"])
def test_the_loss_is_that_of_every_pair_of_mean_vectors_with_both_kinds_counting_equally(job, tiny_of, family):
    entries, folder = [], tiny_of(family)
    job(model=folder, steps=1, dropout=0.0, callback=entries.append)
    batch = encoded(folder, TRAIN)
    states, mask = transformers.AutoModel.from_pretrained(folder)(**batch)[0], batch.attention_mask[..., None]
    vectors = states[:, 0] if family == "albert" else (states * mask).sum(dim=1) / mask.sum(dim=1)
    if family in ("bert", "deberta-v2"):  # The added layer keeps a little of the first token, and normalises.
        vectors = torch.layer_norm(vectors + states[:, 0] / 64, vectors.shape[1:])
    errors = {True: [], False: []}
    for (one, first), (other, second) in itertools.combinations(zip(TRAIN, vectors, strict=True), 2):
        same = one["label"] == other["label"]
        errors[same].append((torch.cosine_similarity(first, second, dim=0).item() - same) ** 2)
    assert entries[0]["rows"] == len(TRAIN)  # None is held out.
    assert entries[0]["loss"] == pytest.approx((np.mean(errors[True]) + np.mean(errors[False])) / 2, rel=1e-4)


@pytest.mark.parametrize(("family", "several"), [("bert", False), ("distilbert", True), ("modernbert", False)])
def test_the_result_is_a_classifier_that_holds_scikit_learns_regression(job, tiny_of, family, several):
    records = [record | {"label": [record["label"]]} for record in TRAIN] if several else TRAIN
    folder = job(model=tiny_of(family), data=write(job.root / "data.jsonl", records), steps=2).output
    model, features = in_transformers(folder, SEQUENCE), []
    model.classifier.register_forward_hook(lambda _, inputs, __: features.append(inputs[0].numpy()))
    with torch.no_grad():
        logits = model(**encoded(folder, TRAIN + TEST)).logits
    centred = features[0] - features[0][: len(TRAIN)].mean(axis=0)
    centred /= np.sqrt(np.square(centred[: len(TRAIN)]).sum(axis=1).mean())
    labels = np.array([record["label"] for record in TRAIN])

    def fitted(targets):
        regression = LogisticRegression(C=INVERSE_PENALTY, tol=1e-8, max_iter=1000)
        return regression.fit(centred[: len(TRAIN)], targets).predict_proba(centred)

    expected = np.stack([fitted(labels == each)[:, 1] for each in sorted(SUBJECTS)], 1) if several else fitted(labels)
    np.testing.assert_allclose(logits.sigmoid() if several else logits.softmax(dim=1), expected, atol=5e-3)
    ours = predict([record["text"] for record in TRAIN + TEST], model=folder)
    np.testing.assert_allclose([each.score for each in ours], expected.max(axis=1), atol=5e-3)
    assert mlx_mlm.task_of(str(folder)) == "classify"


@pytest.mark.pretend_gpu
def test_eight_examples_of_each_label_are_learned(job):
    test = write(job.root / "test.jsonl", TEST)
    result = job(steps=None, valid_data=test, dropout=0.0)
    assert result.after["accuracy"] > 0.9 and result.after["loss"] < result.before["loss"] / 2
    assert mlx_mlm.evaluate_task(test, model=result.output)["loss"] == pytest.approx(result.after["loss"], rel=1e-3)


def test_a_few_shot_run_resumes_and_is_split_exactly(job):
    job.options["batch_size"] = 4
    assert_resumes_exactly(job)
    assert_micro_batches_change_nothing(job)


def test_what_is_not_few_shot_is_refused(job, tiny_bert):
    amounts = write(job.root / "amounts.jsonl", [record | {"label": n / 7} for n, record in enumerate(TRAIN)])
    for changes, message in [({"data": amounts}, "are amounts"), ({"teacher": tiny_bert}, "--teacher is for")]:
        with pytest.raises(MlxMlmError, match=message):
            job(**changes)


def assert_same_as_pipeline(folder, texts, labels, **options):
    pipeline = transformers.pipeline("zero-shot-classification", model=str(folder), device="cpu")
    ours = predict(texts, model=folder, candidate_labels=labels, top_k=9, **options)
    for found, wanted in zip(ours, pipeline(texts, candidate_labels=labels, **options), strict=True):
        assert found.scores == pytest.approx(dict(zip(wanted["labels"], wanted["scores"], strict=True)), abs=1e-4)
        assert found.label == wanted["labels"][0]
    return ours


@pytest.mark.parametrize(
    ("family", "names"),
    [("bert", ["CONTRADICTION", "NEUTRAL", "ENTAILMENT"]), ("roberta", ["entailment", "not_entailment"])],
)
def test_entailment_gives_the_scores_of_transformers_pipeline(tiny_of, tmp_path, family, names):
    folder = headed(tiny_of(family), tmp_path / "nli", SEQUENCE, names)
    assert_same_as_pipeline(folder, TEXTS, "cat, dog,a pizza")
    assert_same_as_pipeline(folder, TEXTS, ["cat"])
    found = assert_same_as_pipeline(
        folder, TEXTS, ["cat, dog", "bird"], hypothesis_template="It is {}", multi_label=True
    )
    assert all(each.labels == [label for label, score in each.scores.items() if score > 0.5] for each in found)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_label_words_are_scored_by_their_masks_less_their_score_with_no_text(tiny_of, family):
    folder, words = tiny_of(family), {"pet": "cat", "dog": "dog", "sad": "cating"}
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), in_transformers(folder)

    @torch.no_grad()
    def score(text, word):
        tokens = tokenizer(f" {word}", add_special_tokens=False).input_ids
        ids = tokenizer(f"{text} It is {tokenizer.mask_token * len(tokens)}.", return_tensors="pt").input_ids
        return model(ids).logits[ids == tokenizer.mask_token_id].log_softmax(dim=1)[range(len(tokens)), tokens].mean()

    flags = ["--model", str(folder), "--labels", "pet=cat,dog,sad=cating", "--template", "It is {}."]
    printed = CliRunner().invoke(main, ["predict", *flags, "--top-k", "3", "--json", *TEXTS])
    assert printed.exit_code == 0, printed.output
    for text, line in zip(TEXTS, printed.stdout.splitlines(), strict=True):
        expected = torch.stack([score(text, word) - score("", word) for word in words.values()]).softmax(dim=0)
        assert json.loads(line)["scores"] == pytest.approx(dict(zip(words, expected.tolist(), strict=True)), abs=1e-4)
    assert len(predict(" ".join(lines(40)), model=folder, labels="cat,dog", max_seq_length=48)) == 1


@pytest.mark.parametrize("options", [{"quantize": 8}, {"dtype": "bfloat16"}])
@pytest.mark.pretend_gpu
def test_the_precision_reaches_both_kinds_of_zero_shot(tiny_bert, tmp_path, options):
    for model in (tiny_bert, headed(tiny_bert, tmp_path / "nli", SEQUENCE, ["entailment", "neutral"])):
        exact, rounded = (predict(TEXTS[0], model=model, labels="cat,dog", **own)[0] for own in ({}, options))
        assert 0 < abs(exact.score - rounded.score) < 0.05


def test_labels_that_cannot_be_scored_are_refused(tiny_bert, tmp_path):
    cases = [
        ({"model": headed(tiny_bert, tmp_path / "classifier", SEQUENCE, ["good", "bad"])}, "has the labels good"),
        ({"model": headed(tiny_bert, tmp_path / "tagger", TOKEN, ["O", "B-X"])}, "is neither"),
        ({"model": None}, "--labels needs a --model"),
        ({"labels": ()}, "or use --labels"),
        ({"labels": "cat,cat"}, "twice"),
        ({"labels": "cat,"}, "empty label"),
        ({"labels": "cat,猫"}, "no tokens for"),
        ({"template": "no place"}, "needs {} once"),
        ({"multi_label": True}, "can only choose one"),
        ({"labels": (), "multi_label": True}, "are for --labels"),
        ({"max_seq_length": 6}, "template fills all"),
    ]
    for changes, message in cases:
        with pytest.raises(MlxMlmError, match=message):
            predict(TEXTS, **{"model": tiny_bert, "labels": "cat,dog"} | changes)
