"""How much a model learns in a given time, and whether adapting it helps a task."""

import json
import math
import random
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import click
from measuring import (
    COUNT,
    FILE,
    TINY,
    benchmark,
    interleaved,
    ratios,
    rounds_option,
    spread,
    text_argument,
    worker,
    write_lines,
)
from quality import FOLDER, RECIPES

import mlx_mlm
from mlx_mlm.data.corpus import load_corpus
from mlx_mlm.data.options import ReadOptions, default_rate
from mlx_mlm.data.tokenizing import load_tokenizer
from mlx_mlm.pretrained.loading import config_of
from mlx_mlm.training.seeds import Spread

CHOSEN = ("batch_size", "learning_rate", "mask_rate", "dropout", "warmup")
RUN_MLM = {"batch_size": 8, "learning_rate": 5e-5, "mask_rate": 0.15, "warmup": 0}

held_out_option = click.option("--held-out", type=FILE, required=True, help="Text with a document on each line.")
clock_option = click.option(
    "--processor-time",
    "clock",
    flag_value="process_time",
    default="monotonic",
    help="Count processor time. Use it with OMP_NUM_THREADS=1.",
)


def _own_dropout(model):
    config = config_of(model)[0]
    return max(value for name, value in vars(config).items() if "dropout" in name)


def _adapt(text, held_out, **options):
    """The result of a run, and its settings."""
    with tempfile.TemporaryDirectory() as folder:
        result = mlx_mlm.train(
            text, valid_data=held_out, split_by="line", output=folder, eval_every=0, general=False, **options
        )
        return result, json.loads(Path(folder, "run.json").read_bytes())["settings"]


@benchmark
@text_argument
@held_out_option
@click.option("--model", default=TINY)
@click.option("--time", "budget", default="1m", help="The time of each run.")
@click.option("--seeds", type=COUNT, default=3)
@clock_option
def defaults(text, held_out, model, budget, seeds, clock):
    """The fall in held-out loss with the chosen defaults, against the fixed ones of commit 8cb962a, at equal time."""
    rate = default_rate(config_of(model)[0].model_type)
    sides = {"fixed": {"batch_size": 16, "learning_rate": 5e-5, "mask_rate": rate, "dropout": _own_dropout(model)}}
    sides["fixed"] |= {"warmup": 0.05}
    sides["chosen"] = {}
    jobs = {
        side: lambda seed, options=options: _adapt(text, held_out, model=model, time=budget, seed=seed, **options)
        for side, options in sides.items()
    }
    with patch("mlx_mlm.training.timeline.clock", getattr(time, clock)):
        runs = interleaved(jobs, seeds, warm_ups=0, alternate=True)
    # A timed run does not know its speed at its first step, which costs much in a run of very few steps.
    runs["fixed in steps"] = [
        _adapt(text, held_out, model=model, steps=result.steps, seed=seed, **sides["fixed"])
        for seed, (result, _) in enumerate(runs["fixed"])
    ]
    falls = {side: [result.before["loss"] - result.after["loss"] for result, _ in runs[side]] for side in runs}
    for side in runs:
        result, settings = runs[side][0]
        figures = {"before": result.before["loss"], "fall": spread(falls[side]), "steps": result.steps}
        figures |= {"tokens": result.tokens, "step_seconds": result.seconds}
        yield {"case": side} | figures | {name: settings[name] for name in CHOSEN}
    better = map(max, falls["fixed"], falls["fixed in steps"])
    yield {"case": "chosen against the better fixed run", "times_the_fall": ratios(falls["chosen"], better)}


def _seconds_to_fall(run, fall, first_tokens, most_tokens):
    """Double a run's tokens until its loss falls far enough. Each run has its own whole schedule.

    ``run(tokens)`` gives the seconds of its steps, and its fall. The last two runs are interpolated.
    """
    earlier, tokens = (0.0, 0.0), first_tokens
    while tokens <= most_tokens:
        seconds, fallen = run(tokens)
        if fallen >= fall:
            return earlier[0] + (seconds - earlier[0]) * (fall - earlier[1]) / (fallen - earlier[1])
        earlier, tokens = (seconds, fallen), 2 * tokens
    return math.inf


@benchmark
@text_argument
@held_out_option
@click.option("--model", default=TINY)
@click.option("--fall", type=float, default=0.1, help="The fall in held-out loss to reach.")
@click.option("--first-tokens", type=COUNT, default=8192)
@click.option("--most-tokens", type=COUNT, default=2**22)
@rounds_option(3)
@clock_option
def time_to_loss(text, held_out, model, fall, first_tokens, most_tokens, rounds, clock):
    """The seconds of training that lower the held-out loss by --fall, for each engine with each set of defaults."""
    before = mlx_mlm.evaluate(held_out, model=model, split_by="line").loss
    epoch = load_corpus([str(text)], load_tokenizer(model)[0], ReadOptions(split_by="line"), valid_fraction=0).train
    run_mlm = RUN_MLM | {"dropout": _own_dropout(model)}
    chosen = {}  # by the number of tokens

    def ours(tokens, seed, options):
        result, settings = _adapt(text, held_out, model=model, epochs=tokens / epoch.tokens, seed=seed, **options)
        if not options:
            chosen[tokens] = {name: settings[name] for name in CHOSEN}
        return result.seconds, before - result.after["loss"]

    def theirs(tokens, seed, options):
        if not options and tokens not in chosen:
            ours(tokens, seed, options)
        with tempfile.TemporaryDirectory() as folder:
            seconds = peer.train(tokens, seed, options or chosen[tokens], folder)
            return seconds, before - mlx_mlm.evaluate(held_out, model=folder, split_by="line").loss

    def job(engine, options):
        return lambda seed: _seconds_to_fall(lambda n: engine(n, seed, options), fall, first_tokens, most_tokens)

    jobs = {
        "mlx-mlm, its own defaults": job(ours, {}),
        "mlx-mlm, run_mlm.py's defaults": job(ours, run_mlm),
        "transformers, mlx-mlm's defaults": job(theirs, {}),
        "transformers, run_mlm.py's defaults": job(theirs, run_mlm),
    }
    with (
        worker("peers.adapt.Adapting", model, str(text), clock) as peer,
        patch("mlx_mlm.training.timeline.clock", getattr(time, clock)),
    ):
        seconds = interleaved(jobs, rounds, warm_ups=0)
    for case, own in seconds.items():
        yield {"case": case, "seconds": spread(own), "times_ours": ratios(own, seconds["mlx-mlm, its own defaults"])}


def _sample(path, share, folder):
    """A fixed random share of a file's examples: in CoNLL its sentences, otherwise its lines, with every label."""
    separator = "\n\n" if path.suffix == ".tsv" else "\n"
    examples = [example.strip() for example in path.read_text("utf-8").split(separator) if example.strip()]
    random.Random(0).shuffle(examples)
    if path.suffix != ".tsv":
        one_of_each = {json.loads(example)["label"]: example for example in examples}.values()
        examples.sort(key=lambda example: example not in one_of_each)
    sample = Path(folder, path.name)
    sample.write_text(separator.join(examples[: math.ceil(share * len(examples))]) + "\n", "utf-8")
    return sample


def _plain_text(path, folder):
    """The training text with no labels, a sentence on each line."""
    if path.suffix != ".tsv":
        return path
    sentences = path.read_text("utf-8").split("\n\n")
    lines = (" ".join(line.partition("\t")[0] for line in sentence.splitlines()) for sentence in sentences)
    return write_lines(Path(folder, "text.txt"), lines)


@benchmark
@click.argument("data", type=FOLDER)
@click.option("--tasks", type=click.Choice(["classify", "ner"]), multiple=True, default=["classify", "ner"])
@click.option("--model", default=TINY)
@click.option("--epochs", type=float, default=5, help="Of adapting, on the text of the task's training split.")
@click.option("--shares", type=float, multiple=True, default=[0.1, 1], help="Of the labels.")
@click.option("--seeds", type=click.IntRange(2), default=5)
def adapting(data, tasks, model, epochs, shares, seeds):
    """Test scores of a model and of its adapted copy, fine-tuned with the defaults. DATA has a folder for each set."""
    for task in tasks:
        recipe = RECIPES[task]
        with tempfile.TemporaryDirectory() as folder:
            adapted = Path(folder, "adapted")
            mlx_mlm.train(_plain_text(data / recipe.train, folder), model=model, epochs=epochs, output=adapted)
            for share in shares:
                # A tenth of the labels gets more passes, or the model would take too few steps to learn the task.
                options = {"epochs": 3 if share == 1 else 5, "seeds": seeds, "eval_every": 0, "overwrite": True}
                options |= {"valid_data": data / recipe.test, "output": Path(folder, "tuned")}
                sample = _sample(data / recipe.train, share, folder)
                base, after = (mlx_mlm.finetune(task, sample, model=each, **options).seeds for each in (model, adapted))
                for metric in recipe.metrics:
                    gains = [new - old for old, new in zip(base[metric].values, after[metric].values, strict=True)]
                    figures = {"base": base[metric], "adapted": after[metric], "gain": Spread.of(gains)}
                    yield {"case": f"{task}, {share:.0%} of the labels, {metric}"} | {
                        name: vars(each) for name, each in figures.items()
                    }
