"""Measures matrix multiplication, memory bandwidth and training speed, for ``doctor --benchmark``."""

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.models.bert import Bert
from mlx_mlm.models.config import BertConfig, ModernBertConfig
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.models.modernbert import ModernBert
from mlx_mlm.ops import device, dispatch, races
from mlx_mlm.ops.linear import linear
from mlx_mlm.ops.masked_loss import Targets, masked_loss

WIDTH = 768
DOCUMENTS = (220, 150, 100, 42)  # the lengths in a row


def measure() -> dict[str, Any]:
    """FLOP/s for each dtype, bytes a second, and the tokens a second of two models with and without fast paths."""
    # A CPU would take minutes over whole models.
    rows, layers, dtypes = (4, None, ["float32", "float16", "bfloat16"]) if device.on_gpu() else (1, 2, ["float32"])
    dtype = device.default_dtype(allow_float16=True)
    steps = {}
    with device.working_memory():
        products = {name: _product_rate(getattr(mx, name), 1024 * rows) for name in dtypes}
        bandwidth = _bandwidth()
        for name, make in (("ModernBERT-base", _modernbert), ("BERT-base", _bert)):
            model = make(layers)
            title = f"{name}, {len(model.layers)} layers, {rows} x {sum(DOCUMENTS)} tokens, {dtype}"
            steps[title] = _training_speed(model, getattr(mx, dtype), rows)
    return {"products": products, "bytes_per_second": bandwidth, "steps": steps}


def _seconds(work: Callable[[], mx.array]) -> float:
    times = []
    for _ in range(9):
        began = time.perf_counter()
        mx.eval(work())
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _product_rate(dtype: mx.Dtype, rows: int) -> float:
    x = dispatch.sample(rows, 4 * WIDTH, dtype=dtype)
    weight = dispatch.sample(4 * WIDTH, 4 * WIDTH, dtype=dtype)
    return 2 * rows * weight.size / _seconds(lambda: linear(x, weight))


def _bandwidth() -> float:
    x = dispatch.sample(2**25)
    return 2 * x.nbytes / _seconds(lambda: x + 1)


def _sizes(layers: int, vocabulary: int, inner: int) -> dict[str, Any]:
    sizes = {"hidden_size": WIDTH, "num_attention_heads": WIDTH // 64, "max_position_embeddings": sum(DOCUMENTS)}
    return sizes | {"num_hidden_layers": layers, "vocab_size": vocabulary, "intermediate_size": inner}


def _modernbert(layers: int | None) -> MaskedLM:
    kinds = tuple("sliding_attention" if layer % 3 else "full_attention" for layer in range(layers or 22))
    return ModernBert(ModernBertConfig(model_type="modernbert", layer_types=kinds, **_sizes(len(kinds), 50368, 1152)))


def _bert(layers: int | None) -> MaskedLM:
    return Bert(BertConfig(model_type="bert", **_sizes(layers or 12, 30522, 3072)))


def _training_speed(model: MaskedLM, dtype: mx.Dtype, rows: int) -> dict[str, float]:
    """On random weights and packed rows, with every fifth token a target."""
    model.initialize(0)
    model.compute_in(dtype)
    documents = np.tile(np.repeat(np.arange(len(DOCUMENTS)), DOCUMENTS), (rows, 1))
    places = np.arange(documents.size).reshape(documents.shape)
    ids = places % model.config.vocab_size
    chosen = places % 5 == 0
    inputs = Inputs.of(ids, documents, chosen)._replace(noise=mx.arange(places.size, dtype=mx.uint32))
    targets = Targets(mx.array(ids[chosen]), mx.ones(int(chosen.sum())))
    parameters = model.parameters()

    def loss(parameters: dict[str, Any], inputs: Inputs) -> mx.array:
        model.update(parameters)
        return masked_loss(model.features(inputs), *model.vocabulary(), targets).loss

    def gradients(*, plain: bool) -> Callable[..., Any]:
        def compute(*arguments: Any) -> Any:
            with dispatch.reference_path() if plain else nullcontext(), dispatch.with_backward():
                return mx.grad(loss)(*arguments)

        return compute

    result = races.race(gradients(plain=False), gradients(plain=True), [parameters, inputs], calls=1)
    chosen_speed = places.size / result.kernel_seconds
    reference_speed = places.size / result.other_seconds
    return {"chosen": chosen_speed, "reference": reference_speed, "ratio": result.ratio}
