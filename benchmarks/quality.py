"""What models learn: fine-tuning scores, the masking strategies' losses, and two independent checks of a loss."""

import itertools
import json
import re
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from measuring import (
    COUNT,
    FILE,
    TINY,
    at_toy_size,
    benchmark,
    ratios,
    read_lines,
    run_json,
    text_argument,
    write_lines,
)

import mlx_mlm
from mlx_mlm.common.files import write_text
from mlx_mlm.data.corpus import load_corpus
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.packing import pack
from mlx_mlm.data.tokenizing import load_tokenizer
from mlx_mlm.inference.evaluate import total_over
from mlx_mlm.masking import TokenMasker, WordMasker
from mlx_mlm.objectives.mlm import EVALUATION_RATE, MaskedLanguageModelling
from mlx_mlm.tasks.mlm import read_corpus
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training.run_folder import RunFolder

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


class Recipe(NamedTuple):
    train: str
    test: str
    metrics: tuple[str, ...]
    epochs: int = 3
    learning_rate: float = 3e-4
    batch_size: int = 32
    max_seq_length: int = 128


RECIPES = {
    "classify": Recipe("chemprot/train.txt", "chemprot/test.txt", ("accuracy", "macro_f1"), learning_rate=5e-4),
    "ner": Recipe("ncbi-disease/train.tsv", "ncbi-disease/test.tsv", ("f1",), learning_rate=5e-4, max_seq_length=256),
    "embed": Recipe("stsb/stsb-en-train.csv", "stsb/stsb-en-test.csv", ("spearman",)),
    "rerank": Recipe("trecqa/train.csv", "trecqa/test.csv", ("mrr", "map"), epochs=2),
}
STRATEGIES = ("token", "word", "span", "ngram", "pmi", "terms")
MASKING_BUDGET = {"batch_size": 16, "max_seq_length": 128, "learning_rate": 1e-3, "warmup": 0.1, "eval_every": 0}


def _finetune_both(task, data, model, seed):
    """What each side's command prints, with the time of its whole process."""
    recipe = RECIPES[task]
    flags = [task, "--model", model, "--seed", seed, "--data", data / recipe.train, "--valid-data", data / recipe.test]
    for setting in ("epochs", "learning_rate", "batch_size", "max_seq_length"):
        flags += [f"--{setting.replace('_', '-')}", getattr(recipe, setting)]
    commands = {
        "ours": ["-m", "mlx_mlm", "finetune", *flags, "--eval-every", 0, "--json"],
        "peer": [Path(__file__).parent / "peers" / "finetune.py", *flags],
    }
    results = {}
    for side in reversed(commands) if seed % 2 else commands:
        with tempfile.TemporaryDirectory() as folder:
            seconds, printed = run_json(*commands[side], "--output", folder)
        results[side] = printed | {"command_seconds": seconds}
    return results


@benchmark
@click.argument("data", type=FOLDER)
@click.option("--tasks", type=click.Choice(RECIPES), multiple=True, default=list(RECIPES))
@click.option("--seeds", type=int, multiple=True, default=[0, 1, 2])
@click.option("--model", default=TINY)
def finetune(data, tasks, seeds, model):
    """Each task's test score and time, against the same recipe on PyTorch. DATA has a folder for each data set."""
    for task in tasks:
        runs, result = [_finetune_both(task, data, model, seed) for seed in seeds], {"case": task}
        for metric in RECIPES[task].metrics:
            for key, side in ((metric, "ours"), (f"other_{metric}", "peer")):
                scores = [run[side][metric] for run in runs]
                result[key] = {"mean": statistics.mean(scores), "seeds": scores}
        for part, key in (("steps", "seconds"), ("command", "command_seconds")):
            ours, theirs = ([run[side][key] for run in runs] for side in ("ours", "peer"))
            result[f"{part}_times_as_fast"] = ratios(theirs, ours)
            result[f"{part}_seconds"] = statistics.median(ours)
            result[f"other_{part}_seconds"] = statistics.median(theirs)
        yield result


def _mentions(path):
    """Without those that are all capitals: an uncased model cannot tell AS or ALL from the common words."""
    found = []
    for line in read_lines(path):
        token, _, tag = line.strip().partition("\t")
        if tag.startswith("B"):
            found.append(token)
        elif tag.startswith("I") and found:
            found[-1] += " " + token
    return sorted({re.sub(r" ([-/']) ", r"\1", mention) for mention in found if not mention.isupper()})


def _held_out_losses(model, text):
    """The loss on the held-out documents, with 15% of the tokens masked singly and in whole words."""
    pretrained = mlx_mlm.load(model)
    tokenizer = pretrained.tokenizer
    documents = load_corpus([str(text)], tokenizer, ReadOptions()).valid
    rows = pack(documents, tokenizer, MASKING_BUDGET["max_seq_length"], "documents")
    objective, losses = MaskedLanguageModelling(pretrained.model, tokenizer), {}
    for name, masker in (("token", TokenMasker), ("word", WordMasker)):
        objective.evaluation_masker = masker(tokenizer, rate=EVALUATION_RATE)
        sums, counts = total_over(objective, rows)
        losses[f"{name}_test"] = objective.metrics(sums, counts) | {"targets": counts["mlm"]}
    return losses


@benchmark
@text_argument
@click.option("--mentions", type=FILE, required=True, help="A CoNLL file with BIO tags. Its mentions are the glossary.")
@click.option("--output", type=Path, required=True, help="A folder for the glossary and the results so far.")
@click.option("--model", default=TINY)
@click.option("--steps", type=COUNT, default=50)
@click.option("--at-most", type=click.IntRange(0), help="Stop after this many new results; 0 writes only the glossary.")
def masking_quality(text, mentions, output, model, steps, at_most):
    """Adapt one model under every masking strategy and rate, and score all on the same masks.

    Results are kept in --output, so a second call continues where the first stopped.
    """
    output.mkdir(parents=True, exist_ok=True)
    glossary, path = write_lines(output / "glossary.txt", _mentions(mentions)), output / "results.json"
    given = [str(text), str(mentions), model, steps]
    saved = json.loads(path.read_text("utf-8")) if path.exists() else {"given": given}
    if saved["given"] != given:
        raise click.UsageError(f"{path} holds results for {saved['given']}. Choose another --output.")

    runs = {"before training": None}
    rates = [0.15] if at_toy_size() else [0.15, 0.4, 0.8]
    for masking, rate, seed in [*itertools.product(STRATEGIES, rates, [0]), ("token", 0.15, 1)]:
        options = {"masking": masking, "mask_rate": rate, "seed": seed, "steps": steps}
        runs[f"{masking} at {rate:.0%}, seed {seed}"] = options | ({"terms": glossary} if masking == "terms" else {})
    for case in [case for case in runs if case not in saved][:at_most]:
        with tempfile.TemporaryDirectory() as folder:
            if runs[case] is None:
                saved[case] = _held_out_losses(model, text)
            else:
                result = mlx_mlm.train(text, model=model, output=folder, **runs[case], **MASKING_BUDGET)
                saved[case] = _held_out_losses(folder, text) | {"tokens": result.tokens, "seconds": result.seconds}
        write_text(path, json.dumps(saved, indent=1))
    for case in runs:
        yield {"case": case} | saved.get(case, {"skipped": "--at-most was reached"})


@benchmark
@click.argument("models", nargs=-1, required=True)
@click.option("--data", type=FILE, required=True, help="Text with a document on each line.")
@click.option("--max-seq-length", type=COUNT, default=512)
def transformers_loss(models, data, max_seq_length):
    """The loss of MODELS as transformers computes it, with its own masking and nothing from mlx-mlm."""
    import torch
    import transformers

    for name in models:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float32)
        collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.15)
        torch.manual_seed(0)
        total = targets = 0
        for ids in tokenizer(read_lines(data), truncation=True, max_length=max_seq_length).input_ids:
            batch = collate([{"input_ids": ids}])
            if count := int((batch["labels"] != -100).sum()):
                with torch.inference_mode():
                    total += model(**batch).loss.item() * count
                targets += count
        yield {"case": name, "loss": total / targets, "targets": targets}


def _token_counts(documents, size):
    counts = np.zeros(size)
    for index in range(len(documents)):
        np.add.at(counts, documents[index], 1)
    return counts


def _cross_entropy(counts, model_counts):
    seen = counts > 0
    return float(-(counts[seen] * np.log(model_counts[seen] / model_counts.sum())).sum() / counts.sum())


@benchmark
@click.argument("run", type=FOLDER)
def unigram_entropy(run):
    """The loss, in nats, of a model that ignores context, on the held-out tokens of the finished RUN.

    A model has learned from context only as far as its own loss is lower. The run's data must still be where it was.
    """
    record = RunFolder(run).read_record() or {}
    if not record.get("result", {}).get("after"):
        raise click.UsageError(f"{run} holds no finished run with held-out text.")
    tokenizer, _ = load_tokenizer(str(run))
    corpus = read_corpus(TrainSettings.build(record["settings"]), tokenizer, record.get("method", {}))
    train, valid = (_token_counts(part, tokenizer.size) for part in (corpus.train, corpus.valid))
    yield {
        "case": str(run),
        "held_out_tokens": corpus.valid.tokens,
        # The least that any model without context can reach: it knows the held-out frequencies themselves.
        "unigram_entropy": _cross_entropy(valid, valid),
        "with_training_frequencies": _cross_entropy(valid, train + 1),
        "held_out_loss": record["result"]["after"]["loss"],
    }
