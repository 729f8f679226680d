"""Keeps report.html up to date, and chooses the held-out sentences that it shows."""

import collections
import itertools
import logging
import time
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.common.files import write_text
from mlx_mlm.data.documents import Documents
from mlx_mlm.data.hashing import mix
from mlx_mlm.inference.compare import Words
from mlx_mlm.inference.evaluate import total_over
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.objectives.breakdown import Breakdown
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.training.reporters.page import Example, Fills, History, View, page, quoted_examples
from mlx_mlm.training.run import Reporter, Run, TrainResult
from mlx_mlm.training.run_folder import REPORT, Record

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_WRITES = 10.0
SHARE_OF_TIME = 0.01  # the maximum share of the run's time that is spent on the page


class Report(Reporter):
    def __init__(self) -> None:
        self.view: View | None = None
        self.due = 0.0
        self.breakdowns: dict[int, Breakdown] = {}  # by step: those of the best and the latest evaluation

    def start(self, run: Run) -> None:
        self.view = view = View(run, History())
        for entry in run.folder.read_metrics():
            view.history.add(entry)
        recorded = run.record.pop("examples", None)  # The first release kept the sentences in run.json.
        try:
            self._take_examples(view, recorded)
            self._fill(view, run.state.step)
            self._write(view, time.monotonic())  # One-time setup must not delay the next write.
        finally:
            if recorded:
                run.folder.write_record(run.record)

    def _take_examples(self, view: View, recorded: Record | None = None) -> None:
        run, wanted = view.run, view.run.settings.report_examples
        if not (run.task.fills_masks and isinstance(run.corpus.valid, Documents) and wanted):
            return
        # The starting model is available only at step 0, so a resumed run takes its fills from the earlier page.
        if run.state.step and (kept := recorded or quoted_examples(run.folder.path / REPORT)):
            view.examples, view.before = kept["sentences"][:wanted], kept["before"][:wanted]
            return
        view.examples = choose_examples(run.corpus.valid, run.pretrained.tokenizer, wanted, run.train_rows.length)
        if run.state.step == 0:
            view.before = fill_examples(view.examples, run.pretrained)

    def report(self, run: Run, entry: Record) -> None:
        assert self.view
        self.view.history.add(entry)
        if "eval_loss" in entry and run.state.step:
            self._break_down(self.view, run.tallies, run.state.step)
        if run.state.step == 0 and run.state.bfloat16_from is not None:  # The first fills overflowed too.
            self._take_examples(self.view)
        if (now := time.monotonic()) >= self.due and run.state.progress < 1:
            self._fill(self.view, run.state.step)
            self._write(self.view, now)

    def finish(self, run: Run, result: TrainResult) -> None:
        assert self.view
        self.view.result = result
        self._fill(self.view, result.result_step)
        step = result.result_step
        if step in self.breakdowns:
            self.view.breakdown, self.view.breakdown_step = self.breakdowns[step], step
        elif run.task.has_classes and run.valid_rows is not None:  # That evaluation came before the run was resumed.
            self._break_down(self.view, [total_over(run.objective, run.valid_rows, run.plan.micro_batch_size)], step)

    def close(self) -> None:
        """After a failure the model may be half updated, so the last fills are kept."""
        if self.view:
            self.view.running = False
            self._write(self.view, time.monotonic())

    def _break_down(self, view: View, tallies: list[Any], step: int) -> None:
        """The mistakes quote held-out text, so they are kept only in memory and on the page."""
        run = view.run
        if run.task.has_classes:
            view.breakdown = run.task.breakdown(run.objective, tallies, run.settings.report_examples)
            view.breakdown_step = step
            self.breakdowns = {old: kept for old, kept in self.breakdowns.items() if old == run.state.best_step}
            self.breakdowns[step] = view.breakdown

    def _fill(self, view: View, step: int) -> None:
        if step and view.examples:
            view.run.objective.write_back_weights()
            view.after, view.after_step = fill_examples(view.examples, view.run.pretrained), step

    def _write(self, view: View, began: float) -> None:
        try:
            write_text(view.run.folder.path / REPORT, page(view))
        except OSError as error:
            logger.warning("%s could not be brought up to date: %s.", REPORT, error.strerror or error)
        now = time.monotonic()
        self.due = now + max(SECONDS_BETWEEN_WRITES, (now - began) / SHARE_OF_TIME)


MAX_DOCUMENTS, MAX_TOKENS = 300, 300  # how much is searched: documents, and tokens of each
SHORTEST, LONGEST = 8, 36  # tokens of a good sentence
CONTEXT = 5  # tokens that a masked word should have on either side
GUESSES = 3


def choose_examples(documents: Documents, tokenizer: Tokenizer, count: int, row_length: int) -> list[Example]:
    """Sentences for the words most typical of the text. The choice uses no model, so it favours none."""
    room = min(LONGEST, row_length - len(tokenizer.prefix) - len(tokenizer.suffix))
    words = Words(tokenizer)
    document_counts: collections.Counter[int] = collections.Counter()
    found: dict[int, list[Example]] = collections.defaultdict(list)
    whole: set[tuple[int, ...]] = set()
    for index in np.argsort(mix(documents.hashes))[:MAX_DOCUMENTS]:
        ids = documents.gather(documents.starts[index] + np.arange(min(documents.lengths[index], MAX_TOKENS))).tolist()
        seen = set()
        for start, end in _sentences(ids, tokenizer):
            sentence = ids[start : min(end, start + room)]
            if SHORTEST <= end - start <= room:
                whole.add(tuple(sentence))
            for place, token in enumerate(sentence):
                near = ids[max(0, start + place - 1) : start + place + 2]
                alone = not any(words.joined(*pair) for pair in itertools.pairwise(near))
                if alone and token not in seen and words.around([token], 0):
                    seen.add(token)
                    found[token].append(Example(ids=sentence, place=place))
        document_counts.update(seen)

    def typical(token: int) -> tuple[bool, int]:
        # Vocabularies list tokens roughly from common to rare, so the product is like a ratio of frequencies.
        return len(tokenizer.backend.decode([token]).strip()) > 3, (document_counts[token] - 1) * token

    def readable(example: Example) -> tuple[bool, bool, int]:
        """A whole sentence that has the word only once, with context on both sides of it."""
        ids, place = example["ids"], example["place"]
        return tuple(ids) in whole, ids.count(ids[place]) == 1, min(CONTEXT, place, len(ids) - 1 - place)

    chosen: dict[str, Example] = {}  # by the start of the word, so that a plural does not follow its singular
    for token in sorted(found, key=typical, reverse=True):
        if len(chosen) == count:
            break
        if unused := [new for new in found[token] if all(new["ids"] != old["ids"] for old in chosen.values())]:
            chosen.setdefault(tokenizer.backend.decode([token]).strip().lower()[:5], max(unused, key=readable))
    return list(chosen.values())


def _sentences(ids: list[int], tokenizer: Tokenizer) -> Iterator[tuple[int, int]]:
    start = 0
    for end, token in enumerate(ids, 1):
        if end == len(ids) or tokenizer.backend.decode([token]).rstrip().endswith(tuple(".?!。？！")):
            yield start, end
            start = end


def fill_examples(examples: list[Example], pretrained: Pretrained) -> list[Fills]:
    if not examples:
        return []
    tokenizer = pretrained.tokenizer
    rows = [[*tokenizer.prefix, *example["ids"], *tokenizer.suffix] for example in examples]
    shape = (len(rows), max(map(len, rows)))
    ids, documents, selected = np.full(shape, tokenizer.pad_id), np.full(shape, -1), np.zeros(shape, bool)
    for index, (row, example) in enumerate(zip(rows, examples, strict=True)):
        ids[index, : len(row)], documents[index, : len(row)] = row, 0
        selected[index, len(tokenizer.prefix) + example["place"]] = True
    computed = pretrained.model.logits(Inputs.of(np.where(selected, tokenizer.mask_id, ids), documents, selected))
    mx.eval(computed)  # An error cannot be caught while NumPy is reading the array.
    logits = np.array(computed)
    if not np.isfinite(logits).all():
        return []
    scores = np.exp(logits - logits.max(axis=1, keepdims=True))
    scores /= scores.sum(axis=1, keepdims=True)
    ordinary = np.setdiff1d(np.arange(tokenizer.size), list(tokenizer.special_ids))
    best = ordinary[np.argsort(-scores[:, ordinary], axis=1)[:, :GUESSES]]
    return [
        Fills(ids=top.tolist(), scores=row[top].tolist(), right=float(row[right]))
        for row, top, right in zip(scores, best, ids[selected], strict=True)
    ]
