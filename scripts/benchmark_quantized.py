"""What 16, 8 and 4 bits cost a model: its size, loss and top-1 fills on real text, and its time against float32.

Set MLX_MLM_REFERENCE=all to time the plain MLX path.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mlx_mlm

# isort: split
import numpy as np

from mlx_mlm.data.corpus import load_documents
from mlx_mlm.data.packing import pack
from mlx_mlm.inference.evaluate import evaluation_batches, objective_for
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.settings import EvalSettings
from mlx_mlm.ops.masked_loss import score_targets

FORMS = {
    "float32": {"dtype": "float32"},
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "8bit": {"quantize": 8},
    "4bit": {"quantize": 4},
}
SENTENCE = "The patient was given [MASK] to lower the fever."


def sample(source, words, target):
    """Lines from all over ``source``, with about this many words in all."""
    lines = [line for line in source.read_text(encoding="utf-8").split("\n") if line.strip()]
    chosen, left = [], words
    for index in np.random.default_rng(0).permutation(len(lines)):
        chosen.append(lines[index].split()[:left])
        if (left := left - len(chosen[-1])) == 0:
            break
    target.write_text("".join(" ".join(line) + "\n" for line in chosen), encoding="utf-8")
    return target


def scored(folder, text):
    """The tokens of the text; and each target's loss and likeliest token, under the masks of `mlx-mlm eval`."""
    pretrained, settings = mlx_mlm.load(folder), EvalSettings(data=text, split_by="line")
    model, documents = pretrained.model, load_documents(settings.data, pretrained.tokenizer, settings)
    rows = pack(documents, pretrained.tokenizer, 512, "documents")
    parts = []
    for batch in evaluation_batches(objective_for(Forward(pretrained), rows), rows):
        inputs, targets = batch.arrays
        results = score_targets(model.features(inputs), *model.vocabulary(), targets)
        parts.append([np.array(result)[np.array(targets.weights) > 0] for result in results])
    return documents.tokens, *map(np.concatenate, zip(*parts, strict=True))


def quality(folders, text, _rounds):
    results = {form: scored(folder, text) for form, folder in folders.items()}
    tokens, _, expected = results["float32"]
    print(f"{tokens:,} tokens, {len(expected):,} targets")
    for form, (_, losses, best) in results.items():
        size = (folders[form] / "model.safetensors").stat().st_size / 2**20
        print(f"{form:<9} {size:4.0f} MB  loss {losses.mean():.4f}  same top-1 {np.mean(best == expected):.2%}")


def speed(folders, text, rounds):
    models = {form: mlx_mlm.load(folder) for form, folder in folders.items()}
    command = [sys.executable, "-m", "mlx_mlm", "fill-mask", SENTENCE, "--model"]
    jobs = {
        "eval, loaded": (rounds, lambda form: mlx_mlm.evaluate(text, model=models[form], split_by="line")),
        "fill-mask, loaded": (3 * rounds, lambda form: mlx_mlm.fill_mask(SENTENCE, model=models[form])),
        "fill-mask, command": (
            rounds,
            lambda form: subprocess.run([*command, folders[form]], check=True, capture_output=True),
        ),
    }
    for title, (count, job) in jobs.items():
        times = {form: [] for form in folders}
        for form in [*folders] * (1 + count):
            began = time.perf_counter()
            job(form)
            times[form].append(time.perf_counter() - began)
        times = {form: seconds[1:] for form, seconds in times.items()}  # the first round is a warm-up
        plain = times.pop("float32")
        ratios = (f"{form} {np.median(np.divide(seconds, plain)):.2f}" for form, seconds in times.items())
        print(f"{title:<19} float32 {statistics.median(plain):.3f} s; times that: {', '.join(ratios)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["quality", "speed"])
    parser.add_argument("text", type=Path, help="real text, a document to a line")
    parser.add_argument("--model", default="answerdotai/ModernBERT-base")
    parser.add_argument("--forms", nargs="+", choices=list(FORMS)[1:], default=["float16", "8bit", "4bit"])
    parser.add_argument("--words", type=int, help="of the text to use; by default 8,000 for quality, 350 for speed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the converted models for another time")
    args = parser.parse_args()
    measure, words = {"quality": (quality, 8000), "speed": (speed, 350)}[args.measure]
    with tempfile.TemporaryDirectory() as temporary:
        root = (args.keep or Path(temporary)) / Path(args.model).name
        folders = {form: root / form for form in ["float32", *args.forms]}
        for form, folder in folders.items():
            if not (folder / "config.json").exists():
                mlx_mlm.convert(args.model, folder, **FORMS[form])
        measure(folders, sample(args.text, args.words or words, Path(temporary) / "text.txt"), args.rounds)


if __name__ == "__main__":
    main()
