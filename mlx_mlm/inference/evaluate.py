"""Held-out loss and accuracy."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.prefetch import prefetched
from mlx_mlm.common.progress import progress
from mlx_mlm.data.corpus import check_sources, load_documents
from mlx_mlm.data.packing import PackedRows, pack
from mlx_mlm.inference.evaluation_settings import EvalSettings
from mlx_mlm.objectives.base import Batch, Objective
from mlx_mlm.objectives.mlm import MaskedLanguageModelling
from mlx_mlm.ops import device
from mlx_mlm.pretrained.loading import load

TOKENS_AT_ONCE = 2048

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Evaluation:
    """Means over the ``targets``. ``tokens`` leaves out special tokens."""

    loss: float
    perplexity: float
    accuracy: float
    documents: int
    tokens: int
    targets: int


def evaluate(data: PathLike | Sequence[PathLike], **options: Any) -> Evaluation:
    """Mask 15% of ``data``, the same tokens every time, and measure how well a model restores them.

    The options are the flags of ``mlx-mlm eval``, with underscores: ``model``, ``max_seq_length``, and so on.
    """
    settings = EvalSettings.build({"data": data, **options})
    check_sources(settings.data)
    pretrained = load(settings.model)
    length = settings.row_length(pretrained.config.max_length)
    documents = load_documents(settings.data, pretrained.tokenizer, settings)
    rows = pack(documents, pretrained.tokenizer, length, "documents")
    objective = MaskedLanguageModelling(pretrained.model, pretrained.tokenizer)
    device.limit_cache()
    sums, counts = total_over(objective, rows, settings.batch_size)
    if not counts["mlm"]:
        raise MlxMlmError(f"No token was masked: {documents.tokens} tokens are too few to evaluate on. Give more text.")
    metrics = objective.metrics(sums, counts)
    if not metrics["loss"] < 700:
        raise MlxMlmError(f"The loss of {settings.model} is {metrics['loss']}. Its weights are damaged.")
    return Evaluation(
        metrics["loss"], math.exp(metrics["loss"]), metrics["accuracy"], len(documents), documents.tokens, counts["mlm"]
    )


def evaluation_batches(
    objective: Objective, rows: PackedRows, size: int | None = None, share: slice = slice(None)
) -> Iterator[Batch]:
    """A ``share`` of the rows, ``size`` at a time."""
    indices, size = np.arange(len(rows))[share], size or max(1, TOKENS_AT_ONCE // rows.length)
    batches = (
        objective.batch(rows.take(indices[first : first + size]), None) for first in range(0, len(indices), size)
    )
    with progress("Evaluating", -(-len(indices) // size)) as advance:
        for batch in prefetched(batches):
            yield batch
            advance(1)


def total_over(
    objective: Objective, rows: PackedRows, size: int | None = None, share: slice = slice(None)
) -> tuple[dict[str, float], dict[str, int]]:
    """The objective's sums and counts over the rows. Only running totals are kept."""
    sums: dict[str, float] = {}
    counts: Counter[str] = Counter()
    for batch in evaluation_batches(objective, rows, size, share):
        own = objective.sums(batch.arrays, training=False)
        mx.eval(own)
        sums = {name: sums.get(name, 0.0) + float(value) for name, value in own.items()}
        counts.update(batch.counts)
    return sums, dict(counts)
