"""Extractive question answering: learning where an answer starts and ends, SQuAD's metrics, and prediction."""

import dataclasses
import functools
import itertools
import logging
import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.files import File, Notes, printable
from mlx_mlm.data.labelled.examples import Example, Labelled, Piece, Taken
from mlx_mlm.data.labelled.reading import Item
from mlx_mlm.data.unknown import UnknownTokens
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.inputs import Input, Texts, chunks, rows_of
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Batch, Draw, Objective
from mlx_mlm.objectives.pooling import noise_of, row_inputs
from mlx_mlm.objectives.soft_targets import SoftTargets
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.tasks.base import SHOWN, Result, Wording
from mlx_mlm.tasks.qa import QaPredictSettings, QaSettings
from mlx_mlm.tasks.qa.reading import Answers, asked_questions
from mlx_mlm.tasks.qa.spans import (
    Candidate,
    Context,
    Decoding,
    Window,
    Windows,
    best_in_window,
    choose_answer,
    tokenize_contexts,
)
from mlx_mlm.tasks.qa.teacher import for_student, passage_of, passage_probabilities
from mlx_mlm.tasks.teaching import Student

logger = logging.getLogger(__name__)

NO_LOSS = (-1, -1)
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_MASKED_LOGIT = -1e9


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def squad_scores(answer: str, references: Sequence[str]) -> tuple[float, float]:
    """Exact match and F1 as SQuAD 2.0 defines them, each against its best reference."""
    predicted = _words(answer)
    expected = [words for words in map(_words, references) if words]
    if not expected:
        return float(not predicted), float(not predicted)
    f1 = max(2 * (Counter(predicted) & Counter(words)).total() / (len(predicted) + len(words)) for words in expected)
    return float(predicted in expected), f1


def span_logits(inputs: Inputs, model: MaskedLM) -> mx.array:
    """(tokens, 2): that the answer starts at a token, and that it ends there."""
    return model.classifier(model(inputs), inputs.noise)


def window_logits(forward: Forward, pieces: Sequence[Piece]) -> Iterator[np.ndarray]:
    for row in rows_of(pieces, forward.pretrained.tokenizer.pad_id):
        logits = forward.values(span_logits, row_inputs(forward.model, row))
        yield from np.split(logits[: row.tokens], row.starts[1:])


class Target(NamedTuple):
    """What is known of one window. A run's fingerprint hashes these names, so they must not change."""

    question: int  # its number
    window: Window
    positions: tuple[int, int]  # of the answer's first and last token in the input
    references: tuple[str, ...]


class Arrays(NamedTuple):
    inputs: Inputs
    tokens: mx.array  # (windows, longest): where each window's tokens are in the packed row; -1 after its end
    positions: mx.array  # (windows, 2); -1 for a window with no loss
    soft: SoftTargets | None = None


class SpanFinding(Objective):
    """The mean of the start's and the end's cross-entropy, each with a softmax over one window.

    ``held_out`` has the context of each held-out question.
    """

    selection_metrics = ("f1",)

    def __init__(
        self, model: MaskedLM, held_out: Sequence[Context], decoding: Decoding, label_smoothing: float = 0.0
    ) -> None:
        super().__init__(model)
        self.held_out, self.decoding, self.label_smoothing = held_out, decoding, label_smoothing
        self.weights = {"windows": 1.0}

    def batch(self, rows: Taken, draw: Draw | None) -> Batch:
        row, targets = rows.row, [example.target for example in rows.examples]
        tokens = np.full((rows.size, row.longest), -1, np.int32)
        positions = np.full((rows.size, 2), -1, np.int32)
        for index, (start, length, target) in enumerate(zip(row.starts, row.lengths, targets, strict=True)):
            tokens[index, :length] = np.arange(start, start + length)
            positions[index] = target.positions
        inputs = row_inputs(self.encoder, row, noise_of(rows, draw))
        arrays = Arrays(inputs, mx.array(tokens), mx.array(positions), SoftTargets.of(rows.examples, tokens >= 0))
        counts = {"windows": int((positions[:, 0] >= 0).sum())}
        return Batch(arrays if draw else (arrays, targets), counts, row.tokens)

    def _logits_and_loss(self, arrays: Arrays, smoothing: float = 0.0) -> tuple[mx.array, mx.array]:
        """Logits (windows, longest, 2), and the loss summed over the windows."""
        real = (arrays.tokens >= 0)[:, :, None]
        logits = span_logits(arrays.inputs, self.encoder)[mx.maximum(arrays.tokens, 0)]
        right = mx.arange(logits.shape[1])[:, None] == arrays.positions[:, None]
        wanted = (1 - smoothing) * right + smoothing * real / mx.maximum(real.sum(axis=1, keepdims=True), 1)

        def cross_entropy(logits: mx.array, wanted: mx.array) -> mx.array:
            return mx.logsumexp(mx.where(real, logits, _MASKED_LOGIT), axis=1) - (logits * wanted).sum(axis=1)

        losses = cross_entropy(logits, wanted)
        if soft := arrays.soft:  # All the tokens of a window have one weight.
            losses = soft._replace(weights=soft.weights[:, :1]).mixed(losses, logits, cross_entropy)
        return logits, (losses * (arrays.positions >= 0)).sum() / 2

    def sums(self, arrays: Arrays, *, training: bool) -> dict[str, mx.array]:
        _, loss = self._logits_and_loss(arrays, self.label_smoothing if training else 0.0)
        return {"windows": loss}

    def tally(self, batches: Iterable[Batch]) -> tuple[float, int, list[Any]]:
        """The summed loss and its count; and for each window, its question and its best answer."""
        total, count, found = 0.0, 0, []
        for batch in batches:
            arrays, targets = batch.arrays
            logits, loss = self.forward(self._logits_and_loss, arrays)
            total += float(loss)
            count += batch.counts["windows"]
            # An overflow is reported through the loss.
            finite = np.nan_to_num(np.array(logits), posinf=0.0, neginf=0.0)
            lengths = (np.array(arrays.tokens) >= 0).sum(axis=1)
            for own, length, (question, window, _, references) in zip(finite, lengths, targets, strict=False):
                best = best_in_window(own[:length], window, self.held_out[question], self.decoding.max_answer_length)
                found.append((question, window.first, best, references))
        return total, count, found

    def evaluation(self, tallies: Sequence[Any]) -> dict[str, float]:
        totals, counts, parts = zip(*tallies, strict=True)
        windows = sorted((window for part in parts for window in part), key=lambda window: window[:2])
        candidates: dict[int, list[Candidate]] = {}
        references: dict[int, Sequence[str]] = {}
        for question, _, best, texts in windows:
            candidates.setdefault(question, []).append(Candidate(*best))
            references[question] = texts
        scores = []
        for question, own in candidates.items():
            start, end, _ = choose_answer(own, self.decoding)
            scores.append(squad_scores(self.held_out[question].text[start:end], references[question]))
        exact_match, f1 = np.mean(scores, axis=0).tolist()
        return {"loss": sum(totals) / max(1, sum(counts)), "exact_match": exact_match, "f1": f1}


@dataclass(frozen=True, kw_only=True)
class Answer(Result):
    """``answer`` is the context from ``start`` up to ``end``. It is empty if the model abstains.

    ``score`` is the probability of the start times that of the end, within the answer's window.
    """

    question: str
    answer: str
    start: int
    end: int
    score: float

    def lines(self) -> Iterator[str]:
        place = f"{self.start}:{self.end}" if self.answer else ""
        yield f"{self.score:.4f}  {place:11}  {printable(self.answer, SHOWN) or '(no answer)'}"

    def columns(self) -> dict[str, Any]:
        return {"": self.answer, "_score": self.score, "_start": self.start, "_end": self.end}


_WITHOUT_A_CLASS = ("nomic_bert", "gte")  # transformers cannot load their question-answering models.


class Qa(Student[QaSettings]):
    """Each window of a long context is an example of its own."""

    wording = Wording(
        name="fine-tuning for question answering",
        pipeline_tag="question-answering",
        python=(
            "from transformers import AutoModelForQuestionAnswering",
            "",
            'model = AutoModelForQuestionAnswering.from_pretrained("path/to/this/folder")',
        ),
        command="mlx-mlm predict --model {} --question 'A question?' 'A text that has the answer.'",
        text="window",
        row="window",
        best="the best held-out F1",
    )

    def starting_model(self) -> Pretrained:
        return self.load()

    def resolved(self, pretrained: Pretrained) -> QaSettings:
        if pretrained.config.model_type in _WITHOUT_A_CLASS:
            python = ("import mlx_mlm", "", 'model = mlx_mlm.load("path/to/this/folder")')
            self.wording = self.wording._replace(python=python, library="mlx")
        settings, train = self.settings, self.items.train
        if (train or settings.teacher) and settings.abstain is None and settings.abstain_threshold is None:
            abstain = any(not item.value.texts for item in train) if train else self.teacher.task.decoding.abstain
            settings = dataclasses.replace(settings, abstain=abstain)
        self.decoding = Decoding.of(pretrained, settings)
        return dataclasses.replace(settings, **dataclasses.asdict(self.decoding))

    def read(self, pretrained: Pretrained) -> Labelled:
        pretrained.config_keys |= self.decoding.as_keys()
        self.tokenizer = pretrained.tokenizer
        return super().read(pretrained)

    def labels_of(self, pretrained: Pretrained) -> tuple[str, ...]:
        return ()

    def examples(self, pretrained: Pretrained, items: Sequence[Item], *, training: bool) -> list[Example]:
        """A question whose answer is whole in no window is not trained on. If it is held out, it is still scored."""
        windows = Windows(pretrained.tokenizer, self.decoding)
        contexts = tokenize_contexts(pretrained.tokenizer, [item.texts[1] for item in items])
        examples, left_out = [], []
        for number, (item, context) in enumerate(zip(items, contexts, strict=True)):
            references, span = item.value
            tokens = context.tokens_of(*span) if span else None
            parts = list(windows(item.texts[0], context))
            positions = [_positions(window, tokens) for _, window in parts]
            if references and not any(positions):
                if training:
                    left_out.append(item.texts[0])
                    continue
                positions = [NO_LOSS] * len(parts)
            for (piece, window), own in zip(parts, positions, strict=True):
                null = window.null % len(piece.ids)
                examples.append(Example((piece,), Target(number, window, own or (null, null), references)))
        if not examples:
            raise MlxMlmError("No answer fits in one window. Raise --max-seq-length or --window-overlap.")
        _warn_of_cut_questions(windows)
        if left_out:
            logger.warning(
                'Left out of training: %s, such as "%s". Either the answer is not in the context, '
                "or no window has all of it and --window-overlap should be higher.",
                counted(len(left_out), "question"),
                printable(left_out[0], 80),
            )
        questions = counted(len(items) - len(left_out), "training question" if training else "held-out question")
        length = f"{self.decoding.max_seq_length:,}"
        logger.info("Read %s as %s of up to %s tokens.", questions, counted(len(examples), "window"), length)
        if not training and not self.decoding.abstain and not all(item.value.texts for item in items):
            logger.warning("Some questions are unanswerable, but the model always answers. Add --abstain.")
        return examples

    def unlabelled_items(self, file: File, line: int, texts: Texts) -> Iterator[Item]:
        yield Item(file, line, texts, Answers((), None))

    def soft_targets(
        self, teacher: "Qa", forward: Forward, items: Sequence[Item], examples: Sequence[Example]
    ) -> Iterator[np.ndarray]:
        """The teacher reads the characters of each of the student's windows."""
        tokenizer = forward.pretrained.tokenizer
        windows, logits_of = Windows(tokenizer, teacher.decoding), functools.partial(window_logits, forward)
        for chunk in chunks(examples):
            questions, texts = zip(*(items[example.target.question].texts for example in chunk), strict=True)
            ours, theirs = tokenize_contexts(self.tokenizer, texts), tokenize_contexts(tokenizer, texts)
            passages = list(map(passage_of, theirs, ours, (example.target.window for example in chunk)))
            asked = list(zip(questions, passages, strict=True))
            found = passage_probabilities(windows, logits_of, asked, self.temperature)
            for probabilities, passage, context, example in zip(found, passages, ours, chunk, strict=True):
                yield for_student(probabilities, passage, context, example.target.window, len(example.pieces[0].ids))

    def objective(self, pretrained: Pretrained, data: Labelled) -> Objective:
        held_out = tokenize_contexts(pretrained.tokenizer, [item.texts[1] for item in self.items.valid])
        return SpanFinding(pretrained.model, held_out, self.decoding, self.settings.label_smoothing)

    def describe(self) -> str:
        return "finding answers"

    @classmethod
    def read_inputs(cls, file: File, notes: Notes, settings: QaPredictSettings) -> Iterator[Input]:
        return itertools.starmap(Input, asked_questions(file, notes, settings))

    @classmethod
    def has_text(cls, texts: Texts) -> bool:
        return all(text.strip() for text in texts)

    @classmethod
    def predict(cls, pretrained: Pretrained, inputs: Iterable[Texts], settings: QaPredictSettings) -> Iterator[Answer]:
        """An input is a context for ``settings.question``, or a pair of a question and a context."""
        if settings.question is not None and not settings.question.strip():
            raise MlxMlmError("--question is empty. Give a question.")
        pairs = (_pair(texts, settings.question, pretrained.name) for texts in inputs)
        tokenizer, decoding = pretrained.tokenizer, Decoding.of(pretrained, settings)
        windows, forward = Windows(tokenizer, decoding), Forward(pretrained, settings.dtype, settings.quantize)
        unknown = UnknownTokens(tokenizer)
        for some in chunks(pairs):
            questions, texts = zip(*some, strict=True)
            contexts = tokenize_contexts(tokenizer, texts)
            parts = [list(windows(question, context)) for question, context in zip(questions, contexts, strict=True)]
            unknown.add([piece.ids for own in parts for piece, _ in own])
            logits = window_logits(forward, [piece for own in parts for piece, _ in own])
            for question, context, own in zip(questions, contexts, parts, strict=True):
                found = [best_in_window(next(logits), window, context, decoding.max_answer_length) for _, window in own]
                start, end, score = choose_answer(found, decoding)
                yield Answer(question=question, answer=context.text[start:end], start=start, end=end, score=score)
        _warn_of_cut_questions(windows)
        unknown.warn()


def _positions(window: Window, tokens: tuple[int, int] | None) -> tuple[int, int] | None:
    """Where the answer's first and last token are in a window's input, if the window has all of the answer."""
    if tokens is None or tokens[0] < window.first or tokens[1] >= window.stop:
        return None
    shift = window.position - window.first
    return tokens[0] + shift, tokens[1] + shift


def _pair(texts: Texts, question: str | None, model: str) -> Texts:
    if question is None and len(texts) == 1:
        raise MlxMlmError(f"{model} answers a question about each text. Give one with --question TEXT.")
    if question is not None and len(texts) == 2:
        raise MlxMlmError("Give either --question, or pairs of a question and a context.")
    return texts if question is None else (question, texts[0])


def _warn_of_cut_questions(windows: Windows) -> None:
    if windows.cut_questions:
        logger.warning("Cut to %s tokens: %s.", windows.question_tokens, counted(windows.cut_questions, "question"))
