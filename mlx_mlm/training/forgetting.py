"""Measures the loss on general text before a run and after it, to show what the model forgot."""

import dataclasses
import logging
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.documents import Documents
from mlx_mlm.data.general import general_documents
from mlx_mlm.data.hashing import mix
from mlx_mlm.inference.compare import Change, change_over_documents, sums_by_document
from mlx_mlm.inference.evaluate import Evaluation, summarize
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training.timeline import now

if TYPE_CHECKING:
    from mlx_mlm.training.run import Run

logger = logging.getLogger(__name__)

MAX_DOCUMENTS, MAX_DOCUMENT_TOKENS = 96, 128
MIN_TOKENS = 500  # Fewer give too wide an interval.
# A token costs a third as much to evaluate as to train on, so the two measurements take about 3% of a run.
SHARE_OF_TOKENS, SHARE_OF_TIME = 0.05, 0.015
SHORTEST_RUN = 5000  # tokens
MUCH_FORGOTTEN = 0.25  # a rise in loss


@dataclass(frozen=True)
class GeneralChange:
    """The starting model and the result, on the same masks of general text. The keys are those of ``compare``."""

    before: Evaluation
    after: Evaluation
    loss_change: Change
    accuracy_change: Change

    @property
    def much_forgotten(self) -> bool:
        change = self.loss_change
        return change.value >= MUCH_FORGOTTEN and (change.low is None or change.low > 0)


def read_general_text(run: "Run") -> Documents | None:
    """The text that this run may measure, in a fixed random order. Only rank 0 measures."""
    settings, state = run.settings, run.state
    if not (isinstance(settings, TrainSettings) and settings.general and run.cluster.is_rank_zero):
        return None
    if not run.task.fills_masks or settings.from_scratch or settings.student_layers or run.pretrained.new_head:
        if settings.general_data:
            logger.warning("--general-data is not used: it is for a run that starts and ends with a trained masked LM.")
        return None
    if state.step and state.general is None:
        if settings.general_data:
            logger.warning("--general-data is not used: the run began without it. `mlx-mlm compare` can measure it.")
        return None
    if not (state.step or settings.general_data) and _planned_tokens(run) < SHORTEST_RUN:
        logger.info("The run is too short to spend time on general text. `mlx-mlm compare` can measure it.")
        return None
    try:
        documents = general_documents(settings.general_data, run.pretrained.tokenizer, settings)
    except MlxMlmError as error:
        if not state.step:
            raise
        logger.warning("The change on general text is not measured. %s", error)
        return None
    return None if documents is None else _sample(documents)


def _planned_tokens(run: "Run") -> float:
    rows = run.timeline.total_rows
    return math.inf if rows is None else rows * run.train_rows.length * run.train_rows.fill


def _sample(documents: Documents) -> Documents:
    hashes, firsts = np.unique(documents.hashes, return_index=True)
    chosen = documents.select(firsts[np.argsort(mix(hashes))[:MAX_DOCUMENTS]])
    return dataclasses.replace(chosen, lengths=np.minimum(chosen.lengths, MAX_DOCUMENT_TOKENS))


def _first(documents: Documents, tokens: float) -> Documents:
    """The first documents that together reach ``tokens``."""
    return documents.select(np.flatnonzero(np.cumsum(documents.lengths) - documents.lengths < tokens))


def _measured(run: "Run", documents: Documents) -> np.ndarray:
    assert run.settings.max_seq_length
    run.objective.write_back_weights()
    return sums_by_document(documents, run.pretrained, run.settings.max_seq_length, run.plan.micro_batch_size)


def measure_before(run: "Run") -> None:
    """Measure the starting model on as much text as the run's length allows, and keep that in its state."""
    if run.general_text is None:
        return
    budget = run.timeline.budget
    tokens = MIN_TOKENS if budget else max(MIN_TOKENS, SHARE_OF_TOKENS * _planned_tokens(run))
    documents, began = _first(run.general_text, tokens), now()
    sums = _measured(run, documents)
    seconds = now() - began
    # With --time, that first part shows how much text there is time for.
    if budget and SHARE_OF_TIME * budget > 2 * seconds and len(documents) < len(run.general_text):
        tokens = documents.tokens * SHARE_OF_TIME * budget / max(seconds, 1e-6)
        documents, began = _first(run.general_text, tokens), now()
        sums = _measured(run, documents)
        seconds = now() - began
    run.state.general = {"fingerprint": documents.fingerprint, "sums": sums.T.tolist()}
    run.state.general_seconds = seconds


def measure_after(run: "Run") -> GeneralChange | None:
    """Measure the weights that the run holds now, on the text of :func:`measure_before`."""
    if run.general_text is None or run.state.general is None:
        return None
    old = np.array(run.state.general["sums"]).T
    documents = run.general_text.select(np.arange(min(len(old), len(run.general_text))))
    if documents.fingerprint != run.state.general["fingerprint"]:
        logger.warning("The general text is not the one that the run began with. `mlx-mlm compare` can measure it.")
        return None
    new = _measured(run, documents)
    targets = new[:, 2]
    try:
        before, after = (
            summarize(run.pretrained, documents, loss, correct, int(count))
            for loss, correct, count in (old.sum(axis=0).tolist(), new.sum(axis=0).tolist())
        )
    except MlxMlmError as error:  # The result must still be saved.
        logger.warning("The change on general text is not measured. %s", error)
        return None
    return GeneralChange(before, after, *(change_over_documents(column, targets) for column in (new - old).T[:2]))
