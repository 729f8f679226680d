import csv
import json
import random

import mlx.core as mx
import numpy as np
import peft
import pytest
import torch
import transformers
from click.testing import CliRunner
from scipy import stats
from sklearn import metrics

import mlx_mlm
from mlx_mlm import MlxMlmError, predict
from mlx_mlm.cli import main
from mlx_mlm.data.labelled.examples import Example, Examples, PieceEncoder
from mlx_mlm.objectives.base import Draw
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import SEQUENCE
from mlx_mlm.pretrained.loading import load_for, named_parameters
from mlx_mlm.pretrained.saving import save
from mlx_mlm.tasks.classify.task import ManyLabels, OneLabel, Regression
from tests.support.corpus import SCENES, lines, sentence
from tests.support.labelled import table
from tests.support.objectives import (
    assert_machines_change_nothing,
    assert_micro_batches_change_nothing,
    assert_resumes_exactly,
    in_transformers,
)
from tests.support.runs import Job
from tests.support.tiny import make_tiny

KIND = "AutoModelForSequenceClassification"
PAIRS = list(zip(lines(5), lines(5, seed=1), strict=True))
ANIMALS = ("cat", "dog", "bird")


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def records(label, count=200, seed=0):
    rng = random.Random(seed)
    return [{"text": (text := sentence(rng)), "label": label(text)} for _ in range(count)]


def kind_of(text):
    return "animal" if any(name in text.split() for name in ANIMALS) else "child" if "child" in text else "adult"


def topics_of(text):
    return [kind_of(text), *["paris"] * ("Paris" in text)]


def amount_of(text):
    return next(index for index, (subject, *_) in enumerate(SCENES) if subject in text.split()) / 4


@pytest.fixture
def job(tiny_bert, tmp_path):
    return Job(tiny_bert, write(tmp_path / "data.jsonl", records(kind_of)), tmp_path, "classify")


def their_logits(folder, *texts, **options):
    batch = transformers.AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt", **options)
    with torch.no_grad():
        return in_transformers(folder, KIND)(**batch).logits


def assert_same_step(folder, scratch, objective_of, problem, targets, expected):
    """There are enough pairs for their row to be several of attention's blocks long."""
    pairs, targets, expected = PAIRS * 5, targets * 5, expected * 5
    labels = ["a"] if objective_of is Regression else ["a", "b", "c"]
    pretrained = load_for(folder, SEQUENCE, labels=labels, training=True, dropout=0.0)
    pretrained.config_keys["problem_type"] = problem
    pretrained.model.classifier.update(pretrained.model.classifier.apply(lambda weight: 10 * weight).parameters())
    save(pretrained, scratch)
    reference = in_transformers(scratch, KIND)
    tokenizer = transformers.AutoTokenizer.from_pretrained(scratch)
    batch = tokenizer(*map(list, zip(*pairs, strict=True)), padding=True, truncation=True, max_length=41)
    loss = reference(**batch.convert_to_tensors("pt"), labels=torch.tensor(expected)).loss
    loss.backward()

    pieces = PieceEncoder(pretrained.tokenizer, 41)(pairs)
    examples = Examples([Example((p,), t) for p, t in zip(pieces, targets, strict=True)], pretrained.tokenizer)
    objective, model = objective_of(pretrained.model), pretrained.model
    arrays = objective.batch(examples.take(np.array([*range(25), -1])), Draw(0, np.zeros((26, 1), int))).arrays

    def ours(parameters):
        model.update(parameters)
        return objective.sums(arrays, training=True)["examples"] / len(pairs)

    value, gradients = mx.value_and_grad(ours)(model.trainable_parameters())
    assert float(value) == pytest.approx(loss.item(), rel=1e-4)
    model.update(gradients)
    for name, gradient in named_parameters(model).items():
        wanted = reference.get_parameter(FAMILIES[pretrained.config.model_type].hf_name(name, SEQUENCE)).grad
        np.testing.assert_allclose(gradient, wanted, atol=1e-6 + 1e-3 * wanted.abs().max().item(), err_msg=name)


def test_packed_pairs_give_the_loss_and_gradients_of_transformers(tiny, tmp_path):
    assert_same_step(tiny, tmp_path, OneLabel, "single_label_classification", [0, 2, 1, 1, 0], [0, 2, 1, 1, 0])


def test_so_do_several_labels_with_the_mean_of_the_states(tmp_path, path):
    folder, targets = make_tiny("modernbert", tmp_path / "in", classifier_pooling="mean"), [[0, 2], [], [1], [1], [2]]
    switches = [[float(index in each) for index in range(3)] for each in targets]
    assert_same_step(folder, tmp_path / "out", ManyLabels, "multi_label_classification", targets, switches)


def test_so_does_a_number(tiny_bert, tmp_path, path):
    numbers = [0.5, -1.0, 3.0, 0.0, 2.25]
    assert_same_step(tiny_bert, tmp_path, Regression, "regression", numbers, numbers)


def trained(model, folder, label, **options):
    """The result of a run, the held-out texts and their labels, and the logits that transformers gives them."""
    # Rounding would decide whether two copies of a text tie.
    held = list({record["text"]: record for record in records(label, 60, seed=1)}.values())
    data, valid = write(folder / "data.jsonl", records(label)), write(folder / "valid.jsonl", held)
    options = {"steps": 60, "batch_size": 16, "valid_data": valid} | options
    result = Job(model, data, folder, "classify", **options)()
    texts = [record["text"] for record in held]
    return result, texts, [record["label"] for record in held], their_logits(result.output, texts)


def test_a_classifier_learns_and_its_metrics_are_those_of_scikit_learn(tiny_modernbert, tmp_path):
    result, texts, expected, logits = trained(tiny_modernbert, tmp_path, kind_of, steps=14)
    predicted = np.array(["adult", "animal", "child"])[logits.argmax(1)].tolist()
    assert max(map(expected.count, expected)) / len(expected) < result.after["accuracy"] < 1
    assert result.after["accuracy"] == pytest.approx(metrics.accuracy_score(expected, predicted))
    for average in ("micro", "macro"):
        assert result.after[f"{average}_f1"] == pytest.approx(metrics.f1_score(expected, predicted, average=average))
    theirs = transformers.pipeline("text-classification", model=str(result.output), device="cpu")(texts[:5], top_k=3)
    for ours, other in zip(predict(texts[:5], model=result.output, top_k=3), theirs, strict=True):
        assert (ours.label, ours.score) == (other[0]["label"], pytest.approx(other[0]["score"], abs=1e-4))
        assert ours.scores == pytest.approx({each["label"]: each["score"] for each in other}, abs=1e-4)


def test_lists_are_several_labels(tiny_modernbert, tmp_path):
    result, texts, expected, logits = trained(tiny_modernbert, tmp_path, topics_of, steps=30)
    names = ["adult", "animal", "child", "paris"]
    switches, predicted = [[name in each for name in names] for each in expected], (logits > 0).numpy()
    assert result.after["micro_f1"] == pytest.approx(metrics.f1_score(switches, predicted, average="micro"))
    assert result.after["macro_f1"] == pytest.approx(metrics.f1_score(switches, predicted, average="macro"))
    assert 0.6 < result.after["accuracy"] == pytest.approx(metrics.accuracy_score(switches, predicted))
    found = [sorted(each.labels) for each in predict(texts, model=result.output)]
    assert found == [np.array(names)[row].tolist() for row in predicted]


@pytest.mark.usefixtures("in_float32")
def test_fractions_are_a_regression(tiny_modernbert, tmp_path):
    result, texts, expected, logits = trained(tiny_modernbert, tmp_path, amount_of, steps=30)
    ours = [each.score for each in predict(texts, model=result.output)]
    np.testing.assert_allclose(ours, logits[:, 0], atol=1e-4)
    assert 0.7 < result.after["spearman"] == pytest.approx(stats.spearmanr(ours, expected)[0], abs=2e-3)
    assert f"</span> {result.after['spearman']:.3f}<" in (result.output / "report.html").read_text()
    assert result.after["pearson"] == pytest.approx(stats.pearsonr(ours, expected)[0], abs=1e-4)
    assert result.after["loss"] == pytest.approx(metrics.mean_squared_error(expected, ours), abs=1e-4)


def test_a_run_resumes_exactly(job):
    assert_resumes_exactly(job)


def test_micro_batches_change_nothing(job):
    assert_micro_batches_change_nothing(job)


def test_machines_change_nothing(job):
    assert_machines_change_nothing(job)


@pytest.mark.parametrize("family", ["roberta", "distilbert"])
def test_lora_resumes_and_peft_loads_its_adapter(job, tiny_of, family):
    output = assert_resumes_exactly(job, lora_rank=2, model=tiny_of(family)).output
    adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained(output / "adapter")
    batch = transformers.AutoTokenizer.from_pretrained(output)(lines(3), padding=True, return_tensors="pt")
    np.testing.assert_allclose(adapted(**batch).logits.detach(), their_logits(output, lines(3)), atol=1e-4)


def test_a_trained_classifier_keeps_its_head_for_the_same_labels_only(job, tmp_path):
    first = job()
    assert job("again", model=first.output).before == first.after
    other = write(tmp_path / "other.jsonl", records(lambda text: kind_of(text).upper()))
    assert job("other", model=first.output, data=other).before["loss"] == pytest.approx(np.log(3), abs=0.1)


def test_a_changed_label_is_not_resumed(job, tmp_path):
    job.halted(3, save_every=2)
    changed = records(kind_of)
    changed[7]["label"] = "child" if changed[7]["label"] != "child" else "adult"
    write(tmp_path / "data.jsonl", changed)
    with pytest.raises(MlxMlmError, match="The data has changed"):
        job(resume=True)
    with pytest.raises(MlxMlmError, match="Use `mlx-mlm finetune classify --resume`"):
        mlx_mlm.train(output=tmp_path / "run", resume=True)


def test_a_label_unseen_in_training_names_its_line(job, tmp_path):
    valid = write(tmp_path / "valid.jsonl", [*records(kind_of, 2), {"text": "A fish.", "label": "fish"}])
    with pytest.raises(MlxMlmError, match=r'valid.jsonl, line 3: the label "fish" is not in .* adult, animal, child'):
        job(valid_data=valid)
    assert not (tmp_path / "run").exists()


def test_a_run_compiles_a_handful_of_graphs(tiny_bert):
    tokenizer = load_for(tiny_bert, None).tokenizer
    pieces = PieceEncoder(tokenizer, 160)([(line,) for line in lines()])
    examples = Examples([Example((piece,)) for piece in pieces], tokenizer)
    rows = [examples.take(each).row for epoch in range(20) for each in examples.order(0, epoch).reshape(-1, 16)]
    assert len({row.ids.size for row in rows}) <= 8
    assert sum(row.tokens for row in rows) > 0.9 * sum(row.ids.size for row in rows)


def test_the_commands_go_from_a_table_of_pairs_to_a_line_for_each_row(job, tmp_path):
    rows = [[first, second, "entailé" if index % 5 % 2 else "no"] for index, (first, second) in enumerate(PAIRS * 4)]
    with (tmp_path / "pairs.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["premise", "hypothesis", "verdict"], *rows])
    done = CliRunner().invoke(main, [*job.flags(data=tmp_path / "pairs.csv", valid_fraction=0.3), "--json"])
    printed = json.loads(done.stdout)
    assert printed["accuracy"] == printed["after"]["accuracy"]

    flags = ["predict", "--model", printed["output"], "--json", "--max-seq-length", "30"]
    found = CliRunner().invoke(main, [*flags, "--data", str(tmp_path / "pairs.csv")]).stdout.splitlines()
    found = [json.loads(line) for line in found]
    assert [[each["text"], each["text_pair"]] for each in found] == [row[:2] for row in rows]
    texts = [[row[side] for row in rows] for side in (0, 1)]
    logits = their_logits(printed["output"], *texts, truncation=True, max_length=30)
    np.testing.assert_allclose([each["score"] for each in found], logits.softmax(1).max(1).values, atol=1e-4)
    piped = CliRunner().invoke(main, [*flags, "--pair", PAIRS[0][1]], input=PAIRS[0][0] + "\n")
    assert json.loads(piped.stdout) == found[0] | {"score": pytest.approx(found[0]["score"])}


def test_one_model_is_trained_measured_and_used_on_files_of_other_layouts(job, tmp_path):
    names, texts = ["adult", "animal", "child", "paris"], [record["text"] for record in records(kind_of, 30)]
    wide, fasttext = tmp_path / "wide.csv", tmp_path / "test.txt"
    wide.write_text(table(["text", *names], *([text, *(int(x in topics_of(text)) for x in names)] for text in texts)))
    fasttext.write_text("".join(f"__label__{' __label__'.join(topics_of(text))} {text}\n" for text in texts))
    flags = [*job.flags(data=wide, steps=1, valid_fraction=0), "--json"]
    done = CliRunner().invoke(main, [*flags, "--label-field", "adult", "--label-field", "animal,child,paris"])
    model = json.loads(done.stdout)["output"]
    assert mlx_mlm.evaluate_task(fasttext, model=model) == mlx_mlm.evaluate_task(wide, model=model, label_field=names)
    found = predict(data=fasttext, model=model, top_k=5)
    assert [each.text for each in found] == texts and sorted(found[0].scores) == names


def test_a_masked_lm_cannot_predict(tiny_bert):
    with pytest.raises(MlxMlmError, match="is no classifier, tagger, reranker, question"):
        predict("A text.", model=tiny_bert)


@pytest.mark.hub
def test_a_published_classifier_gives_the_answers_of_transformers():
    name, texts = (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        ["A dull film.", "It was fine, I think."],
    )
    theirs = transformers.pipeline("text-classification", model=name, device="cpu")(texts)
    ours = predict(texts, model=mlx_mlm.load_finetuned(name))
    assert [{"label": each.label, "score": pytest.approx(each.score, abs=1e-5)} for each in ours] == theirs
