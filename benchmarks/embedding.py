"""The speed of inference with a loaded model, against ONNX Runtime and llama.cpp."""

import random
import shutil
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
    CLASSIFIER,
    COUNT,
    EMBEDDER,
    at_toy_size,
    benchmark,
    interleaved,
    ratios,
    read_lines,
    rounds_option,
    spread,
    text_argument,
    worker,
)
from peers import llama_cpp

ONNX_FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
PEERS = (*ONNX_FILES, "q8_0")
JOBS = ("embed", "predict", "fill-mask")


class Ours:
    """Our side of the benchmarks. ``predict`` and ``fill-mask`` give each text's highest probability."""

    def __init__(self, model, job, length):
        self.model, self.job, self.length = mlx_mlm.load(model), job, length

    def __call__(self, texts, quantize):
        if self.job == "embed":
            return self.model.embed(texts, max_seq_length=self.length, normalize=True, quantize=quantize)
        if self.job == "predict":
            return [each.score for each in self.model.predict(texts, quantize=quantize)]
        return [each.masks[0][0].score for each in self.model.fill_mask(texts, quantize=quantize)]

    def timed(self, calls, quantize=None):
        began = time.perf_counter()
        results = [self(texts, quantize) for texts in calls]
        return time.perf_counter() - began, np.concatenate(results)


def _against(peer, ours, calls, sizes, rounds, quantize=None):
    """The figures, our results and the peer's."""
    size = sizes[0] if len(sizes) == 1 else min(sizes, key=lambda size: min(peer.timed(calls, size)[0] for _ in "12"))
    jobs = {"ours": lambda _: ours.timed(calls, quantize), "peer": lambda _: peer.timed(calls, size)}
    own, other = interleaved(jobs, rounds, alternate=True).values()
    count = sum(map(len, calls))
    figures = {
        "times_as_fast": ratios((seconds for seconds, _ in other), (seconds for seconds, _ in own)),
        "texts_per_second": spread(count / seconds for seconds, _ in own),
        "other_texts_per_second": spread(count / seconds for seconds, _ in other),
        "other_batch_size": size,
    }
    return figures, own[0][1], other[0][1]


def _check_equal(ours, theirs):
    if not np.allclose(ours, theirs, atol=1e-3):
        raise click.ClickException("The two sides give different results, so their times cannot be compared.")


def _sample(text, count):
    lines = sorted(set(read_lines(text)))
    return random.Random(0).sample(lines, min(count, len(lines)))


@contextmanager
def _embedder(peer, model, onnx, length, slots):
    with tempfile.TemporaryDirectory() as folder:
        if peer == "q8_0":
            mlx_mlm.export(model, gguf := Path(folder, "model.gguf"), to="gguf", quantize=8)
            with llama_cpp.serving(gguf, model, length, slots) as client:
                yield client
            return
        if at_toy_size():
            onnx = str(mlx_mlm.export(model, Path(folder, "onnx"), to="onnx", quantize=8).path)
        with worker("peers.onnx_runtime.Embedder", onnx, ONNX_FILES[peer], length) as session:
            yield session


@benchmark
@text_argument
@click.option("--model", default=EMBEDDER, help="With mean pooling.")
@click.option("--onnx", default="Xenova/all-MiniLM-L6-v2", help="The same model, with a folder of ONNX files.")
@click.option("--peers", type=click.Choice(PEERS), multiple=True, default=PEERS, help="q8_0 is llama.cpp's.")
@click.option("--texts", "count", type=COUNT, default=256, help="In a round.")
@click.option("--length", type=COUNT, default=256, help="Longer texts are cut.")
@click.option("--batch-sizes", type=COUNT, multiple=True, default=[1, 4, 16], help="ONNX Runtime gets its best.")
@click.option("--slots", type=COUNT, default=1, help="Texts in a pass of llama.cpp.")
@click.option("--alone", is_flag=True, help="One text in each call, and not all in one.")
@rounds_option(7)
def embed(text, model, onnx, peers, count, length, batch_sizes, slots, alone, rounds):
    """embed against ONNX Runtime and llama.cpp, in float32 and in 8 bits, on random lines of TEXT, with tokenizing."""
    texts = _sample(text, count)
    calls = [[each] for each in texts] if alone else [texts]
    with worker("embedding.Ours", model, "embed", length) as ours:
        _, exact = ours.timed([texts])
        for name in peers:
            case = "against llama.cpp in Q8_0" if name == "q8_0" else f"against ONNX Runtime in {name}"
            if name == "q8_0" and not shutil.which(llama_cpp.SERVER):
                yield {"case": case, "skipped": f"{llama_cpp.SERVER} is not on the PATH"}
                continue
            sizes = [slots] if name == "q8_0" else [1] if alone else batch_sizes
            with _embedder(name, model, onnx, length, slots) as peer:
                figures, own, other = _against(peer, ours, calls, sizes, rounds, None if name == "float32" else 8)
            if name == "float32":
                _check_equal(own, other)
            else:
                for key, vectors in (("cosine_to_float32", own), ("other_cosine_to_float32", other)):
                    figures[key] = f"{(vectors * exact).sum(axis=1).mean():.5f}"
            yield {"case": case} | figures


@benchmark
@text_argument
@click.option("--jobs", type=click.Choice(JOBS), multiple=True, default=JOBS)
@click.option("--embed", "embedder", default=EMBEDDER, help="With mean pooling.")
@click.option("--predict", "classifier", default=CLASSIFIER)
@click.option("--fill-mask", "masked_lm", default=BERT, help="Its mask must be [MASK].")
@click.option("--texts", "count", type=COUNT, default=64, help="In a round.")
@rounds_option(7)
def one_text(text, jobs, embedder, classifier, masked_lm, count, rounds):
    """One line of TEXT in each call, in float32, against ONNX Runtime with the model that `export` writes."""
    models = dict(zip(JOBS, (embedder, classifier, masked_lm), strict=True))
    for job in jobs:
        texts = _sample(text, count)
        calls = [["[MASK] " + each.partition(" ")[2] if job == "fill-mask" else each] for each in texts]
        peer_class = "peers.onnx_runtime." + ("Embedder" if job == "embed" else "Predictor")
        with tempfile.TemporaryDirectory() as folder:
            onnx = mlx_mlm.export(models[job], Path(folder, "onnx"), to="onnx").path
            with (
                worker("embedding.Ours", models[job], job, 256) as ours,
                worker(peer_class, str(onnx), ONNX_FILES["float32"], 256) as peer,
            ):
                figures, own, other = _against(peer, ours, calls, [1], rounds)
        _check_equal(own, other)
        yield {"case": f"{job}, {models[job]}"} | figures
