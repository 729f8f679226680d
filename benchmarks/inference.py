"""The speed of fill-mask and scoring, and what quantization costs."""

import importlib.util
import random
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import mlx_mlm

# isort: split
import click
import numpy as np
from measuring import (
    BERT,
    BERT_CASED,
    COUNT,
    MB,
    MODERNBERT,
    benchmark,
    interleaved,
    ratios,
    read_lines,
    rounds_option,
    run_json,
    run_python,
    seconds_of,
    spread,
    text_argument,
    worker,
    write_lines,
)

from mlx_mlm.data.corpus import load_documents
from mlx_mlm.data.minimal_pairs import read_pairs
from mlx_mlm.data.packing import pack
from mlx_mlm.inference.evaluate import evaluation_batches, objective_for
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.settings import EvalSettings
from mlx_mlm.ops.masked_loss import score_targets

SCORE_TOLERANCE = 0.01  # for one sentence
FORMS = {
    "float32": {"dtype": "float32"},
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "8bit": {"quantize": 8},
    "4bit": {"quantize": 4},
}


@benchmark
@click.option("--model", default=BERT)
@click.option("--text", default="The capital of France is [MASK].", help="With one mask.")
@rounds_option(7)
def fill_mask(model, text, rounds):
    """`mlx-mlm fill-mask` from process start to exit, against transformers' pipeline, on a cached model."""
    pipeline = Path(__file__).parent / "peers" / "fill_mask.py"
    jobs = {
        "ours": lambda _: run_json("-m", "mlx_mlm", "fill-mask", "--json", "--model", model, text),
        # Offline, so that the pipeline's time does not depend on the network.
        "peer": lambda _: run_json(pipeline, model, text, environment={"HF_HUB_OFFLINE": "1"}),
    }
    results = interleaved(jobs, rounds)
    for (_, answer), (_, expected) in zip(*results.values(), strict=True):
        found = [fill["token_id"] for fill in answer["masks"][0]]
        if found != expected:
            raise click.ClickException(f"The fills differ: {found} against {expected}.")
    ours, theirs = ([seconds for seconds, _ in side] for side in results.values())
    yield {
        "case": model,
        "times_as_fast": ratios(theirs, ours),
        "seconds": spread(ours),
        "other_seconds": spread(theirs),
    }


class Scorer:
    """Our side of the score benchmark."""

    def __init__(self, model, method):
        self.model = mlx_mlm.load(model)
        self.method = method

    def lengths(self, sentences):
        return {text: len(self.model.tokenizer.backend.encode(text, add_special_tokens=False)) for text in sentences}

    def timed(self, sentences):
        began = time.perf_counter()
        scores = [result.score for result in mlx_mlm.score(sentences, model=self.model, method=self.method)]
        return time.perf_counter() - began, scores


@benchmark
@click.argument("pairs")
@click.option("--model", default=BERT_CASED)
@click.option("--method", type=click.Choice(["pll", "pll-word-l2r"]), default="pll")
@click.option("--sentences", "count", type=COUNT, default=32, help="In a round.")
@click.option("--batch-sizes", type=COUNT, multiple=True, default=[1, 2, 4, 8, 16, 32], help="minicons gets its best.")
@rounds_option(5)
def score(pairs, model, method, count, batch_sizes, rounds):
    """Pseudo-log-likelihood against minicons (`pip install minicons`), on PAIRS such as BLiMP.zip.

    The rounds lie at even quantiles of length, and a round's sentences are neighbours in length, so minicons pads
    almost nothing. They come from different pairs, so mlx-mlm gains nothing from the copies that a pair shares.
    """
    sentences = sorted({pair.first for pair in read_pairs([pairs])})
    random.Random(0).shuffle(sentences)
    with worker("inference.Scorer", model, method) as ours:
        lengths = ours.lengths(sentences)
        sentences.sort(key=lengths.get)
        spare = max(0, len(sentences) - count)
        groups = [sentences[int(spare * (index + 0.5) / rounds) :][:count] for index in range(rounds)]
        middle = groups[rounds // 2]
        ours.timed(middle)
        if importlib.util.find_spec("minicons") is None:
            rates = spread(len(group) / ours.timed(group)[0] for group in groups)
            yield {"case": model, "sentences_per_second": rates, "skipped": "the peer: minicons is not installed"}
            return
        with worker("peers.score.Scorer", model, method) as peer:
            peer.timed(middle[:4], 4)
            size = min(batch_sizes, key=lambda size: peer.timed(middle, size)[0])
            jobs = {
                "ours": lambda index: ours.timed(groups[index]),
                "peer": lambda index: peer.timed(groups[index], size),
            }
            results = interleaved(jobs, rounds, warm_ups=0)
    for group, (seconds, found), (other_seconds, expected) in zip(groups, *results.values(), strict=True):
        difference = float(np.abs(np.subtract(found, expected)).max())
        if not difference <= SCORE_TOLERANCE:
            raise click.ClickException(f"The scores differ by {difference}, so the times cannot be compared.")
        yield {
            "case": f"{statistics.mean(map(lengths.get, group)):.1f} tokens a sentence",
            "sentences_per_second": len(group) / seconds,
            "other_sentences_per_second": len(group) / other_seconds,
            "largest_difference": difference,
        }
    our_times, their_times = ([seconds for seconds, _ in side] for side in results.values())
    yield {"case": f"{model}, with minicons in batches of {size}", "times_as_fast": ratios(their_times, our_times)}


def quantization_options(command):
    forms = click.Choice(list(FORMS)[1:])
    for option in (
        text_argument,
        click.option("--model", default=MODERNBERT),
        click.option("--forms", type=forms, multiple=True, default=["float16", "8bit", "4bit"]),
        click.option("--keep", type=Path, help="A folder in which to keep the converted models for another time."),
    ):
        command = option(command)
    return command


@contextmanager
def converted(text, words, model, forms, keep):
    """A folder for each form of the model, and a file of ``words`` words from lines all over ``text``."""
    lines, chosen = read_lines(text), []
    for index in np.random.default_rng(0).permutation(len(lines)):
        chosen.append(lines[index].split()[:words])
        words -= len(chosen[-1])
        if words == 0:
            break
    with tempfile.TemporaryDirectory() as temporary:
        folders = {form: Path(keep or temporary, Path(model).name, form) for form in ["float32", *forms]}
        for form, folder in folders.items():
            if not (folder / "config.json").exists():
                mlx_mlm.convert(model, folder, **FORMS[form])
        yield folders, write_lines(Path(temporary, "text.txt"), map(" ".join, chosen))


def _each_target(folder, text):
    """The number of tokens, and each target's loss and likeliest token, under the masks of `mlx-mlm eval`."""
    pretrained, settings = mlx_mlm.load(folder), EvalSettings(data=text, split_by="line")
    model, documents = pretrained.model, load_documents(settings.data, pretrained.tokenizer, settings)
    rows = pack(documents, pretrained.tokenizer, 512, "documents")
    parts = []
    for batch in evaluation_batches(objective_for(Forward(pretrained), rows), rows):
        inputs, targets = batch.arrays
        results = score_targets(model.features(inputs), *model.vocabulary(), targets)
        parts.append([np.array(result)[np.array(targets.weights) > 0] for result in results])
    return documents.tokens, *map(np.concatenate, zip(*parts, strict=True))


@benchmark
@quantization_options
@click.option("--words", type=COUNT, default=8000, help="Of TEXT to use.")
def quantized_quality(**options):
    """A model's size, loss and top-1 fills in 16, 8 and 4 bits, against float32."""
    with converted(**options) as (folders, text):
        results = {form: _each_target(folder, text) for form, folder in folders.items()}
        _, _, expected = results["float32"]
        for form, (tokens, losses, best) in results.items():
            yield {
                "case": f"{form}, on {tokens:,} tokens with {len(best):,} targets",
                "size_mb": (folders[form] / "model.safetensors").stat().st_size / MB,
                "loss": float(losses.mean()),
                "same_top_1": float(np.mean(best == expected)),
            }


@benchmark
@quantization_options
@click.option("--words", type=COUNT, default=350, help="Of TEXT to use.")
@rounds_option(3)
def quantized_speed(rounds, **options):
    """A model's time in 16, 8 and 4 bits, as a multiple of float32's. MLX_MLM_REFERENCE=all times plain MLX."""
    sentence = "The patient was given [MASK] to lower the fever."
    with converted(**options) as (folders, text):
        models = {form: mlx_mlm.load(folder) for form, folder in folders.items()}
        command = ["-m", "mlx_mlm", "fill-mask", sentence, "--model"]
        for case, count, work in [
            ("eval, loaded", rounds, lambda form: mlx_mlm.evaluate(text, model=models[form], split_by="line")),
            ("fill-mask, loaded", 3 * rounds, lambda form: mlx_mlm.fill_mask(sentence, model=models[form])),
            ("fill-mask, command", rounds, lambda form: run_python(*command, folders[form])),
        ]:
            times = interleaved({form: lambda _, w=work, f=form: seconds_of(w, f) for form in folders}, count)
            plain = times.pop("float32")
            multiples = {f"{form}_multiple": ratios(seconds, plain) for form, seconds in times.items()}
            yield {"case": case, "float32_seconds": spread(plain)} | multiples
