"""Learning from a teacher, from a few labels and from none, each against plain fine-tuning."""

import json
import random
import tempfile
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import click
from measuring import COUNT, TINY, benchmark, read_lines, write_lines

import mlx_mlm

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
NLI = "cross-encoder/nli-deberta-v3-xsmall"
QUIET = {"eval_every": 0, "report_examples": 0, "overwrite": True}


def over_seeds(values):
    """The mean over seeds, with its 95% interval."""
    return asdict(mlx_mlm.Spread.of(values)) if len(values) > 1 else {"values": values}


@benchmark
@click.argument("data", type=FOLDER)
@click.option("--teacher", help="A model of ChemProt's relations. Default: --teacher-model, fine-tuned first.")
@click.option("--teacher-model", default=MINILM)
@click.option("--student", default=TINY)
@click.option("--seeds", type=COUNT, default=5)
@click.option("--steps", type=COUNT, default=1200)
@click.option("--learning-rate", default=4e-4)
@click.option("--cases", type=click.Choice(["labels", "teacher", "unlabelled"]), multiple=True)
@click.option("--dtype")
def distil(data, teacher, teacher_model, student, seeds, steps, learning_rate, cases, dtype):
    """A student's test scores on ChemProt. The development split, without its labels, is the unlabelled text."""
    train, unlabelled, test = (data / f"{split}.txt" for split in ("train", "dev", "test"))
    recipe = {"model": student, "steps": steps, "batch_size": 32, "learning_rate": learning_rate, "seeds": seeds}
    recipe |= {"dtype": dtype}
    with tempfile.TemporaryDirectory() as folder:
        if not teacher:
            options = {"model": teacher_model, "epochs": 4, "learning_rate": 2e-4, "valid_fraction": 0, "dtype": dtype}
            teacher = mlx_mlm.finetune("relations", train, output=f"{folder}/teacher", **options).output
        extras = {
            "labels": {},
            "teacher": {"teacher": teacher},
            "unlabelled": {"teacher": teacher, "unlabelled": unlabelled},
        }
        for case in cases or extras:
            run = mlx_mlm.finetune(
                "relations", train, valid_data=test, output=f"{folder}/student", **recipe, **extras[case], **QUIET
            )
            result = {"case": case}
            for metric in ("f1", "macro_f1"):
                result[metric] = over_seeds(run.seeds[metric].values if run.seeds else [run.after[metric]])
            yield result | (asdict(run.distillation) if run.distillation else {})


# What each of ChemProt's six commonest labels says, for a model that has not been trained on them.
RELATIONS = {
    "INHIBITOR": "inhibition",
    "INDIRECT-DOWNREGULATOR": "decreased expression",
    "SUBSTRATE": "a substrate",
    "INDIRECT-UPREGULATOR": "increased expression",
    "ACTIVATOR": "activation",
    "ANTAGONIST": "an antagonist",
}
TEST_EXAMPLES = 40  # of each relation
TOPICS = 10


def _topics(data, first):
    """Questions of XQuAD, labelled with their article's title. Those of its last two paragraphs are the test."""
    train, test = {}, {}
    for article in json.loads((data / "xquad" / "xquad.en.json").read_text("utf-8"))["data"][first:]:
        title = article["title"].replace("_", " ")
        questions = [[each["question"].strip() for each in paragraph["qas"]] for paragraph in article["paragraphs"]]
        own, held_out = (list(chain.from_iterable(part)) for part in (questions[:-2], questions[-2:]))
        if len(own) >= 8 and len(train) < TOPICS:
            train[title], test[title] = own, held_out
    return train, test, {title: title for title in train}


def _relations(data):
    train, test = ({label: [] for label in RELATIONS} for _ in range(2))
    for split, name in ((train, "train"), (test, "test")):
        for record in map(json.loads, read_lines(data / "chemprot" / f"{name}.txt")):
            split.get(record["label"], []).append(record["text"])
    return train, _drawn(test, TEST_EXAMPLES, 0), RELATIONS


def _drawn(texts, count, seed):
    rng = random.Random(seed)
    return {label: rng.sample(own, min(count, len(own))) for label, own in texts.items()}


def _written(path, texts):
    write_lines(path, [json.dumps({"text": text, "label": label}) for label, own in texts.items() for text in own])
    return path


@benchmark
@click.argument("data", type=FOLDER)
@click.option("--sets", type=click.Choice(["topics", "chemprot"]), multiple=True, default=["topics", "chemprot"])
@click.option("--methods", type=click.Choice(["few-shot", "classify", "zero-shot"]), multiple=True)
@click.option("--shots", type=COUNT, multiple=True, default=[8], help="Examples of each label.")
@click.option("--seeds", type=COUNT, default=5, help="Each draws other examples.")
@click.option("--model", default=MINILM)
@click.option("--zero-shot-models", multiple=True, default=[NLI, "distilbert/distilbert-base-uncased"])
@click.option("--steps", type=COUNT, default=30)
@click.option("--classify-rate", default=4e-4, help="The learning rate of plain fine-tuning.")
@click.option("--first-topic", default=20, help="The settings were chosen on the ten articles from 10.")
@click.option("--dtype")
def few_labels(data, sets, methods, shots, seeds, model, zero_shot_models, steps, classify_rate, first_topic, dtype):
    """Test accuracy with a few examples of each label, and with none. DATA holds xquad/ and chemprot/."""
    methods = methods or ("few-shot", "classify", "zero-shot")
    recipes = {"few-shot": {}, "classify": {"learning_rate": classify_rate, "batch_size": 32}}
    for name in sets:
        train, test, words = _topics(data, first_topic) if name == "topics" else _relations(data)
        for count, task in ((count, task) for count in shots for task in recipes if task in methods):
            runs = []
            for seed in range(seeds):
                with tempfile.TemporaryDirectory() as folder:
                    given = _written(Path(folder, "train.jsonl"), _drawn(train, count, seed))
                    options = {"valid_data": _written(Path(folder, "test.jsonl"), test), "output": f"{folder}/run"}
                    options |= {"model": model, "steps": steps, "seed": seed, "dtype": dtype}
                    runs.append(mlx_mlm.finetune(task, given, **options, **recipes[task], **QUIET))
            yield {
                "case": f"{name}, {count} of each label, finetune {task}",
                "accuracy": over_seeds([run.after["accuracy"] for run in runs]),
                "before_training": over_seeds([run.before["accuracy"] for run in runs]),
            }
        expected = [(text, label) for label, own in test.items() for text in own]
        for other in zero_shot_models if "zero-shot" in methods else ():
            labels = [f"{label}={described}" for label, described in words.items()]
            options = {"model": other, "labels": labels, "template": "This text is about {}."}
            found = mlx_mlm.predict([text for text, _ in expected], **options)
            right = sum(each.label == label for each, (_, label) in zip(found, expected, strict=True))
            yield {"case": f"{name}, no examples, {other}", "accuracy": right / len(expected), "examples": len(found)}
