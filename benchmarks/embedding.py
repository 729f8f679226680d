"""The speed of embed, against ONNX Runtime."""

import importlib.util
import random
import time

import mlx_mlm

# isort: split
import click
import numpy as np
from measuring import (
    COUNT,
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

LOWEST_COSINE = 0.9999  # between the two sides in float32
ONNX_FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}


class Embedder:
    """Our side of the benchmark."""

    def __init__(self, model, length):
        self.model, self.length = mlx_mlm.load(model), length

    def timed(self, calls):
        began = time.perf_counter()
        vectors = [mlx_mlm.embed(texts, model=self.model, max_seq_length=self.length) for texts in calls]
        return time.perf_counter() - began, np.concatenate(vectors)


def _against(peer, ours, calls, sizes, rounds):
    size = min(sizes, key=lambda size: min(peer.timed(calls, size)[0] for _ in range(2)))
    jobs = {"ours": lambda _: ours.timed(calls), "peer": lambda _: peer.timed(calls, size)}
    own, other = interleaved(jobs, rounds, alternate=True).values()
    cosines = (own[0][1] * other[0][1]).sum(axis=1)
    return {
        "times_as_fast": ratios((seconds for seconds, _ in other), (seconds for seconds, _ in own)),
        "texts_per_second": spread(len(cosines) / seconds for seconds, _ in own),
        "other_texts_per_second": spread(len(cosines) / seconds for seconds, _ in other),
        "other_batch_size": size,
        "mean_cosine": float(cosines.mean()),
    }


@benchmark
@text_argument
@click.option("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="With mean pooling and unit vectors.")
@click.option("--onnx", default="Xenova/all-MiniLM-L6-v2", help="The same model, with a folder of ONNX files.")
@click.option("--peers", type=click.Choice(list(ONNX_FILES)), multiple=True, default=list(ONNX_FILES))
@click.option("--texts", "count", type=COUNT, default=256, help="In a round.")
@click.option("--length", type=COUNT, default=256, help="Longer texts are cut.")
@click.option("--batch-sizes", type=COUNT, multiple=True, default=[1, 4, 16, 32], help="The peer gets its best.")
@rounds_option(7)
def embed(text, model, onnx, peers, count, length, batch_sizes, rounds):
    """embed in float32 against ONNX Runtime (`pip install onnxruntime`), on random lines of TEXT, with tokenizing."""
    lines = sorted(set(read_lines(text)))
    texts = random.Random(0).sample(lines, min(count, len(lines)))
    cases = {"all in one call": ([texts], batch_sizes), "one in each call": ([[each] for each in texts], [1])}
    with worker("embedding.Embedder", model, length) as ours:
        if at_toy_size() or importlib.util.find_spec("onnxruntime") is None:
            for case, (calls, _) in cases.items():
                results = interleaved({case: lambda _, calls=calls: ours.timed(calls)}, rounds)[case]
                rates = spread(len(texts) / seconds for seconds, _ in results)
                yield {"case": case, "texts_per_second": rates, "skipped": "the peer, which needs onnxruntime"}
            return
        for form in peers:
            with worker("peers.embed.Embedder", onnx, ONNX_FILES[form], length) as peer:
                for case, (calls, sizes) in cases.items():
                    figures = _against(peer, ours, calls, sizes, rounds)
                    if form == "float32" and not figures["mean_cosine"] >= LOWEST_COSINE:
                        raise click.ClickException(f"The vectors differ, so the times cannot be compared: {figures}")
                    yield {"case": f"{case}, against ONNX Runtime in {form}"} | figures
