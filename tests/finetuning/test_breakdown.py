"""Scores by class, confusion matrices and mistakes, in ``eval`` and in the report."""

import html
import json
import random
import re
from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner
from seqeval.metrics.sequence_labeling import get_entities, precision_recall_fscore_support
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

import mlx_mlm
from mlx_mlm.cli import main
from mlx_mlm.pretrained.families.base import TOKEN
from mlx_mlm.tasks.classify.task import OneLabel, outcomes_in
from tests.support.corpus import lines
from tests.support.finetuned import untrained, write_jsonl
from tests.support.runs import Job

MARKUP = "<script>zebra\x07</script>"
SCORES = ("precision", "recall", "f1", "support")


def evaluated(model, data, *flags):
    result = CliRunner().invoke(main, ["eval", "--model", str(model), "--data", str(data), *flags])
    assert result.exit_code == 0, result.output
    return result.stdout


def score_table(found):
    return np.array([[scores[name] for scores in found["per_class"].values()] for name in SCORES])


def test_one_label_is_broken_down_as_by_scikit_learn(tiny_bert, tmp_path):
    labels = ["b", "a", "\x1b[2Jc", "d"]
    model = untrained(tiny_bert, tmp_path / "model", labels, "single_label_classification")
    texts, rng = list(dict.fromkeys(lines(60))), random.Random(0)
    expected = [rng.choice(["a", "b", "d"]) for _ in texts]
    data = write_jsonl(tmp_path / "test.jsonl", [{"text": t, "label": e} for t, e in zip(texts, expected, strict=True)])
    results = mlx_mlm.predict(texts, model=model)
    predicted = [result.label for result in results]
    assert len(set(predicted)) > 1

    found = json.loads(evaluated(model, data, "--json", "--mistakes", "5"))
    present = [label for label in labels if label in expected + predicted]
    assert list(found["per_class"]) == found["confusion_matrix"]["labels"] == present
    theirs = metrics.precision_recall_fscore_support(expected, predicted, labels=present, zero_division=0)
    assert score_table(found) == pytest.approx(np.array(theirs))
    assert found["confusion_matrix"]["counts"] == metrics.confusion_matrix(expected, predicted, labels=present).tolist()
    wrong = sorted((n for n in range(len(texts)) if predicted[n] != expected[n]), key=lambda n: -results[n].score)
    assert sum(each["count"] for each in found["confusions"]) == len(wrong)
    assert found["mistakes"] == [
        {"text": texts[n], "expected": expected[n], "predicted": predicted[n], "file": str(data), "line": n + 1}
        | {"score": pytest.approx(results[n].score, abs=1e-4)}
        for n in wrong[:5]
    ]
    assert mlx_mlm.evaluate_task(data, model=model, mistakes=5).as_dict() == found
    shown = evaluated(model, data)
    assert re.search(rf"^b +{theirs[0][0]:.2%} +{theirs[1][0]:.2%} +{theirs[2][0]:.2%} +{theirs[3][0]}$", shown, re.M)
    assert texts[wrong[0]] in shown and "\x1b" not in shown
    assert texts[wrong[0]] not in evaluated(model, data, "--mistakes", "0")


def test_several_labels_are_broken_down_as_by_scikit_learn(tiny_bert, tmp_path):
    labels = ["x", "y", "z"]
    model = untrained(tiny_bert, tmp_path / "model", labels, "multi_label_classification")
    texts, rng = list(dict.fromkeys(lines(60))), random.Random(0)
    expected = [rng.sample(labels, rng.randrange(3)) for _ in texts]
    data = write_jsonl(
        tmp_path / "test.jsonl", [{"text": t, "labels": e} for t, e in zip(texts, expected, strict=True)]
    )
    results = mlx_mlm.predict(texts, model=model, top_k=3)
    true, ours = map(MultiLabelBinarizer(classes=labels).fit_transform, (expected, [each.labels for each in results]))

    found = mlx_mlm.evaluate_task(data, model=model).as_dict()
    theirs = metrics.precision_recall_fscore_support(true, ours, zero_division=0)
    assert score_table(found) == pytest.approx(np.array(theirs))
    assert found["confusion_matrix"]["labels"] == [*labels, None]
    counts = np.array(found["confusion_matrix"]["counts"])
    for n, ((_, excess), (missed, right)) in enumerate(metrics.multilabel_confusion_matrix(true, ours)):
        assert (counts[n, n], counts[n].sum(), counts[:, n].sum()) == (right, right + missed, right + excess)
    probabilities = np.array([[each.scores[label] for label in labels] for each in results])
    worst = sorted(np.abs(true - probabilities).max(axis=1), reverse=True)
    assert [each["score"] for each in found["mistakes"]] == pytest.approx(worst[:10], abs=1e-4)


def test_entities_are_broken_down_as_by_seqeval(tiny_bert, tmp_path):
    tags = ["O", "B-X", "I-X", "B-Y", "I-Y"]
    model, rng = untrained(tiny_bert, tmp_path / "model", tags, head=TOKEN), random.Random(0)
    sentences = [re.findall("[a-z]+", text)[:12] for text in lines(30)]
    data = write_jsonl(tmp_path / "test.jsonl", [{"tokens": words} for words in sentences])
    results = mlx_mlm.predict(data=data, model=model)
    predicted = [tags_of(result) for result in results]
    expected = [[tag if rng.random() < 0.7 else rng.choice(tags) for tag in own] for own in predicted]
    write_jsonl(data, [{"tokens": words, "tags": own} for words, own in zip(sentences, expected, strict=True)])

    found = json.loads(evaluated(model, data, "--json"))
    assert list(found["per_class"]) == ["X", "Y"]
    assert score_table(found) == pytest.approx(np.array(precision_recall_fscore_support(expected, predicted)))
    ours, theirs = ({(first, last): kind for kind, first, last in get_entities(each)} for each in (predicted, expected))
    pairs = Counter((theirs.get(span), ours.get(span)) for span in ours | theirs)
    labels = ["X", "Y", None]
    assert found["confusion_matrix"]["counts"] == [[pairs[row, column] for column in labels] for row in labels]
    scores = [each["score"] for each in found["mistakes"]]
    assert len(scores) == 10 and scores == sorted(scores, reverse=True)
    worst = found["mistakes"][0]
    assert f"[{worst['text'][worst['start'] : worst['end']]}]" in evaluated(model, data)


def tags_of(result):
    tags = ["O"] * len(result.text.split())
    for entity in result.entities:
        first, count = result.text[: entity.start].count(" "), len(entity.text.split())
        tags[first : first + count] = [f"B-{entity.label}", *[f"I-{entity.label}"] * (count - 1)]
    return tags


def test_the_examples_of_several_machines_are_put_back_in_order():
    outcomes = [[0.0, number, 0, 0.0] for number in range(8)]
    assert [each.predicted for each in outcomes_in([outcomes[rank::3] for rank in range(3)])] == list(range(8))


@pytest.fixture
def job(tiny_bert, tmp_path):
    """Each held-out text comes with all three labels, so some are mistakes whatever the model learns."""
    train = [{"text": text, "label": ("<b>", "two", "three")[n % 3]} for n, text in enumerate(lines(12))]
    valid = [{"text": f"{MARKUP} {text}", "label": each["label"]} for text in lines(3, seed=1) for each in train[:3]]
    valid += [{"text": f"{MARKUP} {text}", "label": "two"} for text in lines(2, seed=2)]
    files = write_jsonl(tmp_path / "train.jsonl", train), write_jsonl(tmp_path / "valid.jsonl", valid)
    return Job(tiny_bert, files[0], tmp_path, "classify", valid_data=files[1], steps=2)


def files_that_quote(folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and b"zebra" in path.read_bytes()]


def test_only_the_report_quotes_mistakes_and_only_if_asked(job):
    quoting = job(report_examples=2).output
    page = (quoting / "report.html").read_text()
    assert files_that_quote(quoting) == ["report.html"] and page.count("zebra") == 2
    assert "quotes your text" in page
    assert not re.search("<script|<b><|\x07", page) and "valid.jsonl:" not in page
    silent = job("silent", report_examples=0).output
    page = (silent / "report.html").read_text()
    assert files_that_quote(silent) == [] and "Confusion matrix" in page and "quotes your text" not in page


@pytest.mark.parametrize("resumed", [False, True])
def test_the_report_describes_the_saved_model(job, resumed, monkeypatch):
    monkeypatch.setattr(OneLabel, "selection_loss", lambda *_: 0)  # The first step stays the best.
    options = {"steps": 6, "eval_every": 1, "save_every": 1, "keep_best": True, "learning_rate": 0.03}
    if resumed:
        job.halted(6, **options)
    result = job(resume=resumed, **options)
    assert result.result_step == 1
    page = (result.output / "report.html").read_text()
    assert f"by label, at step {result.result_step}<" in page
    breakdown = mlx_mlm.evaluate_task(job.options["valid_data"], model=result.output).breakdown
    for label, scores in breakdown.per_class.items():
        cells = "".join(f"<td>{share:.1%}</td>" for share in (scores.precision, scores.recall, scores.f1))
        assert f"{html.escape(label)}</bdi></td>{cells}<td>{scores.support}</td>" in page
    assert re.findall(r'--share:\d+%">(\d+)', page) == [str(n) for row in breakdown.matrix().counts for n in row]


def test_thousands_of_labels_give_output_that_grows_only_with_their_number(tiny_bert, tmp_path):
    records = [{"text": f"cat {n // 2}", "label": f"code{n // 2}"} for n in range(3000)]
    train, valid = write_jsonl(tmp_path / "train.jsonl", records), write_jsonl(tmp_path / "valid.jsonl", records[::2])
    model = Job(tiny_bert, train, tmp_path, "classify", valid_data=valid, data_checks=False)(
        steps=1, batch_size=256
    ).output
    assert (model / "report.html").stat().st_size < 100_000
    found = mlx_mlm.evaluate_task(valid, model=model).as_dict()
    assert len(found["per_class"]) == 1500 and not found["confusion_matrix"]["complete"]
    assert sum(each["count"] for each in found["confusions"]) == round(1500 * (1 - found["accuracy"]))
    assert len(found["confusion_matrix"]["counts"]) == 500
