"""Which pre-training objective gives the best encoder for fine-tuning, in the same time and on the same text."""

import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import click
from learning import clock_option
from measuring import FILE, benchmark, write_lines

import mlx_mlm
from mlx_mlm.tasks import settings_of, task_for
from mlx_mlm.tasks.presets import DEFAULT_ARCHITECTURE, SIZES
from mlx_mlm.tasks.train_settings import ENCODERS
from mlx_mlm.training.seeds import Spread

UNTRAINED, MASKED = "none", "masked"
OBJECTIVES = {
    MASKED: {"objective": "mlm"},
    "electra": {"objective": "electra"},
    UNTRAINED: {},
    "causal": {"objective": "causal"},
    "causal-then-masked": {"objective": "mlm", "causal_share": 0.5},
}
METRICS = {"classify": ("accuracy", "macro_f1"), "ner": ("f1",)}
SPLITS = {"type": FILE, "nargs": 2, "metavar": "TRAIN TEST"}


def _training_text(task, train, folder):
    """The texts of a task's training split, without their labels."""
    items = task_for(settings_of(task).build({"data": train, "valid_fraction": 0})).items.train
    return write_lines(folder / f"{task}.txt", (" ".join(" ".join(item.texts).split()) for item in items))


def _scores(task, train, test, model, seeds, epochs):
    """Each metric's value on ``test``, for each seed. The batch and the learning rate are the defaults."""
    options = {"model": model, "epochs": epochs, "valid_fraction": 0, "resume": True}
    found = []
    for seed in range(seeds):
        tuned = model.with_name(f"{model.name}-{task}-{seed}")
        mlx_mlm.finetune(task, train, output=tuned, seed=seed, **options)
        found.append(mlx_mlm.evaluate_task(test, model=tuned))
    return {f"{task} {metric}": [each[metric] for each in found] for metric in METRICS[task]}


@benchmark
@click.argument("text", type=FILE)
@click.option("--classify", **SPLITS, help="Labelled texts.")
@click.option("--ner", **SPLITS, help="Texts with their entities.")
@click.option("--objectives", type=click.Choice(OBJECTIVES), multiple=True, default=list(OBJECTIVES))
@click.option("--size", type=click.Choice(SIZES), default="tiny")
@click.option("--architecture", type=click.Choice(ENCODERS), default=DEFAULT_ARCHITECTURE)
@click.option("--time", "budget", default="2m", help="The time of each pre-training.")
@click.option("--epochs", type=float, default=3, help="Of each fine-tuning.")
@click.option("--seeds", type=click.IntRange(2), default=3, help="Of fine-tuning.")
@click.option("--output", type=Path, help="Keep the models in this folder. The same command then resumes.")
@clock_option
def pretraining(text, classify, ner, objectives, size, architecture, budget, epochs, seeds, output, clock):
    """Test scores of models that each objective trains from scratch. TEXT has a document on each line.

    The text of the tasks' training splits is added to it. All models have the same shape and tokenizer.
    """
    tasks = {task: splits for task, splits in (("classify", classify), ("ner", ner)) if splits}
    if not tasks:
        raise click.UsageError("Give a task to fine-tune on: --classify TRAIN TEST, or --ner TRAIN TEST.")
    with nullcontext(output) if output else tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.mkdir(parents=True, exist_ok=True)
        corpus = [text, *(_training_text(task, train, folder) for task, (train, _) in tasks.items())]
        shared = {"from_scratch": size, "architecture": architecture, "split_by": "line", "resume": True}
        shared |= {"valid_fraction": 0, "deduplicate": False}
        # This trains the tokenizer, and leaves the weights as they start.
        untrained = mlx_mlm.train(corpus, output=folder / UNTRAINED, steps=1, learning_rate=0, **shared)
        shared |= {"tokenizer": untrained.output, "time": budget}
        masked = {}
        for case in sorted(objectives, key=list(OBJECTIVES).index):
            result = {"case": case}
            if case != UNTRAINED:
                with patch("mlx_mlm.training.timeline.clock", getattr(time, clock)):
                    run = mlx_mlm.train(corpus, output=folder / case, **shared, **OBJECTIVES[case])
                result |= {"steps": run.steps, "tokens": run.tokens, "step_seconds": run.seconds}
            for task, (train, test) in tasks.items():
                for metric, values in _scores(task, train, test, folder / case, seeds, epochs).items():
                    result[metric] = vars(Spread.of(values))
                    if case == MASKED:
                        masked[metric] = values
                    elif masked:
                        gains = [new - old for old, new in zip(masked[metric], values, strict=True)]
                        result[f"{metric}, gain"] = vars(Spread.of(gains))
            yield result
