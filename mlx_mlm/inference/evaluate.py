"""Held-out loss and accuracy."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_mlm import keywords
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.prefetch import prefetched
from mlx_mlm.common.progress import progress
from mlx_mlm.common.settings import PathLike
from mlx_mlm.data.corpus import load_documents
from mlx_mlm.data.documents import Documents
from mlx_mlm.data.masking import TokenMasker
from mlx_mlm.data.packing import PackedRows, RowSource, pack
from mlx_mlm.data.sources import check_sources
from mlx_mlm.inference.forward import Forward, NotFiniteError
from mlx_mlm.inference.settings import EvalSettings
from mlx_mlm.keywords import Unpack
from mlx_mlm.models.config import Ability
from mlx_mlm.objectives.base import Batch, Objective
from mlx_mlm.objectives.causal import CausalLanguageModelling
from mlx_mlm.objectives.infilling import Infilling, check_end_token
from mlx_mlm.objectives.mlm import EVALUATION_RATE, EVALUATION_SEED, MaskedLanguageModelling
from mlx_mlm.objectives.permutation import PermutationLanguageModelling
from mlx_mlm.objectives.span_corruption import SpanCorruption, check_rows
from mlx_mlm.ops import device
from mlx_mlm.ops.compiling import sharing_arrays
from mlx_mlm.pretrained.generation_kind import is_causal
from mlx_mlm.pretrained.loading import Pretrained, as_masked_lm, settings_and_model
from mlx_mlm.pretrained.tokenizer import check_sentinels

logger = logging.getLogger(__name__)

BATCH_TOKENS = 2048


# Two live progress bars would overwrite each other, so a caller that shows one sets a replacement for ``progress``.
Display = Callable[[str, float], AbstractContextManager[Callable[[float], None]]]
progress_display: ContextVar[Display | None] = ContextVar("progress_display", default=None)


@dataclass(frozen=True)
class Evaluation:
    """Means over the ``targets``. ``tokens`` leaves out special tokens."""

    loss: float
    perplexity: float
    accuracy: float
    documents: int
    tokens: int
    targets: int


def evaluate(data: PathLike | Sequence[PathLike], **options: Unpack[keywords.Evaluate]) -> Evaluation:
    """Mask 15% of ``data``, the same tokens every time, and measure how well a model restores them.

    A T5 model has 15% removed in spans, and its targets are all the tokens that its decoder should output.
    A BART has its sentences shuffled and 30% of the words hidden, and its targets are the whole text.
    A causal model has nothing masked, and predicts each token from those before it.
    An XLNet predicts its 15% one after another, in an order that is also the same every time.
    The options are the flags of ``mlx-mlm eval``, with underscores: ``model``, ``max_seq_length``, and so on.
    ``model`` is a Hub id, a folder, or what ``load`` returned.
    """
    settings, loaded = settings_and_model(EvalSettings, {"data": data, **options})
    check_sources(settings.data)
    pretrained = as_masked_lm(settings.locate(loaded or settings.model))
    length = settings.row_length(pretrained.config.max_length)
    documents = load_documents(settings.data, pretrained.tokenizer, settings)
    return evaluate_documents(pretrained, documents, length, settings.batch_size, settings.dtype, settings.quantize)


def evaluate_documents(
    pretrained: Pretrained,
    documents: Documents,
    length: int,
    batch_size: int | None,
    dtype: str = "float32",
    quantize: int | None = None,
) -> Evaluation:
    """:func:`evaluate` for text that is read already, in rows of ``length`` tokens."""
    rows = pack(documents, pretrained.tokenizer, length, "documents")
    fills_spans = Ability.FILLS_SPANS in pretrained.config.abilities
    if fills_spans:
        check_sentinels(pretrained.tokenizer, pretrained.name)
        check_rows(rows, "this text")
    restores_text = Ability.RESTORES_TEXT in pretrained.config.abilities
    if restores_text:
        check_end_token(pretrained.tokenizer, pretrained.name)
    forward = Forward(pretrained, dtype, quantize)

    def measure() -> Evaluation:
        if fills_spans:
            objective: Objective = SpanCorruption(sharing_arrays(forward.model), pretrained.tokenizer)
        elif restores_text:
            objective = Infilling(sharing_arrays(forward.model), pretrained.tokenizer)
        elif is_causal(pretrained.config_keys):
            objective = CausalLanguageModelling(sharing_arrays(forward.model), pretrained.tokenizer)
        else:
            objective = objective_for(forward, rows)
        objective.traces = pretrained.traces  # Reuse the compiled graphs of earlier calls.
        sums, counts = total_over(objective, rows, batch_size)
        (name,) = objective.weights
        return summarize(pretrained, documents, sums[name], sums["correct"], counts[name])

    with device.working_memory():
        return forward.without_overflow(measure)


def objective_for(forward: Forward, rows: PackedRows) -> MaskedLanguageModelling:
    """An objective whose evaluation has at least one target in ``rows``."""
    pretrained = forward.pretrained
    has_query_stream = Ability.HAS_QUERY_STREAM in pretrained.config.abilities
    kind = PermutationLanguageModelling if has_query_stream else MaskedLanguageModelling
    # An objective is traced in place, and other threads may be using the model.
    objective = kind(sharing_arrays(forward.model), pretrained.tokenizer)
    rate = EVALUATION_RATE
    while not any(
        objective.evaluation_masker(rows.take(indices), EVALUATION_SEED).targets.any() for indices in row_groups(rows)
    ):
        if rate == 1:
            raise MlxMlmError(f"{pretrained.name} knows no token of this text. Choose a model for its language.")
        rate = min(1, 2 * rate)
        objective.evaluation_masker = TokenMasker(pretrained.tokenizer, rate=rate, mask_share=1, random_share=0)
    if rate != EVALUATION_RATE:
        logger.warning("The text is too short for a rate of 15%%, so %.0f%% of it is masked.", 100 * rate)
    return objective


def summarize(pretrained: Pretrained, documents: Documents, loss: float, correct: float, targets: int) -> Evaluation:
    """Turn sums over the targets into an :class:`Evaluation`."""
    mean = loss / targets
    if not mean < 700:  # beyond this, the perplexity overflows
        raise NotFiniteError(f"The loss of {pretrained.name} is {mean}. Its weights are damaged.")
    return Evaluation(mean, math.exp(mean), correct / targets, len(documents), documents.tokens, targets)


def row_groups(rows: RowSource, size: int | None = None, share: slice = slice(None)) -> Iterator[np.ndarray]:
    """Row indices in groups of ``size``, from the slice ``share`` of the rows."""
    indices, size = np.arange(len(rows))[share], size or max(1, BATCH_TOKENS // rows.length)
    return (indices[first : first + size] for first in range(0, len(indices), size))


def evaluation_batches(
    objective: Objective, rows: RowSource, size: int | None = None, share: slice = slice(None)
) -> Iterator[Batch]:
    """Batches of ``size`` rows, from the slice ``share`` of the rows."""
    batches = ((objective.batch(rows.take(indices), None), len(indices)) for indices in row_groups(rows, size, share))
    with (progress_display.get() or progress)("Evaluating", len(range(len(rows))[share])) as advance:
        for batch, count in prefetched(batches):
            yield batch
            advance(count)


def total_over(objective: Objective, rows: RowSource, size: int | None = None, share: slice = slice(None)) -> Any:
    """The objective's totals over the rows. For most objectives, these are its sums and its counts."""
    return objective.tally(evaluation_batches(objective, rows, size, share))
