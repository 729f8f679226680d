"""Training a classifier, and its predictions."""

import abc
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import PAIR_TASK, RELATIONS_KEY
from mlx_mlm.data.files import File, Notes, listing, printable
from mlx_mlm.data.labelled.cells import number_of
from mlx_mlm.data.labelled.columns import text_columns
from mlx_mlm.data.labelled.examples import Example, Labelled, Piece, PieceEncoder, Row, Taken
from mlx_mlm.data.labelled.reading import Item, Items
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.inputs import Input, Texts, chunks, rows_of, table_inputs
from mlx_mlm.inference.settings import InputSettings
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Batch, Draw, Objective, Pass
from mlx_mlm.objectives.breakdown import Breakdown, Mistake, label_pairs
from mlx_mlm.objectives.metrics import correlations, f1
from mlx_mlm.objectives.pooling import Pooled, noise_of, slots_for
from mlx_mlm.objectives.soft_targets import SoftTargets
from mlx_mlm.pretrained.loading import Pretrained, config_of
from mlx_mlm.pretrained.tasks import labels_in
from mlx_mlm.tasks.base import SHOWN, Result, Wording
from mlx_mlm.tasks.classify import ClassifyPredictSettings, ClassifySettings, reading
from mlx_mlm.tasks.teaching import Student, softmax

logger = logging.getLogger(__name__)


class Arrays(NamedTuple):
    pooled: Pooled
    targets: mx.array  # (slots, outputs)
    weights: mx.array  # (slots,): 0 for an unused slot
    soft: SoftTargets | None = None


class Outcome(NamedTuple):
    """How one held-out example was scored. ``confidence`` is the probability of the most confident wrong decision."""

    loss: float
    predicted: Any
    expected: Any
    confidence: float


def outcomes_in(tallies: Sequence[Any]) -> list[Outcome]:
    """The outcomes in the order of the examples, which the machines take in turn."""
    return [Outcome(*each) for turn in itertools.zip_longest(*tallies) for each in turn if each is not None]


class Scoring(Objective):
    """A loss between each example's classifier scores and its targets. Evaluation collects all predictions."""

    def __init__(self, model: MaskedLM, label_smoothing: float = 0.0) -> None:
        super().__init__(model)
        self.outputs = len(model.classifier.out.bias)
        self.label_smoothing = label_smoothing
        self.weights = {"examples": 1.0}

    @abc.abstractmethod
    def losses(self, scores: mx.array, targets: mx.array, smoothing: float) -> mx.array:
        """The loss of each slot."""

    @abc.abstractmethod
    def measure(self, predicted: list[Any], expected: list[Any]) -> dict[str, float]:
        """The metrics, from the :meth:`prediction` and the target of every example."""

    def target_row(self, target: Any, row: np.ndarray) -> None:
        """Write an example's target into a row of zeros. By default it is a class, or a list of them."""
        row[target] = 1

    def prediction(self, scores: np.ndarray) -> Any:
        return float(scores[0])

    def confidence(self, scores: np.ndarray, target: Any) -> float:
        """How sure the model is of a wrong class. It is read only if the prediction is wrong."""
        return 0.0

    def batch(self, rows: Taken, draw: Draw | None) -> Batch:
        model = self.encoder
        count = len(rows.examples)
        pooled = Pooled.of(model, rows.row, model.classifier.config.pooling, rows.size, noise_of(rows, draw))
        targets = np.zeros((rows.size, self.outputs), np.float32)
        for example, row in zip(rows.examples, targets, strict=False):
            self.target_row(example.target, row)
        used = np.arange(rows.size) < count
        arrays = Arrays(
            pooled, mx.array(targets), mx.array(used.astype(np.float32)), SoftTargets.of(rows.examples, used)
        )
        expected = [example.target for example in rows.examples]
        return Batch(arrays if draw else (arrays, expected), {"examples": count}, rows.row.tokens)

    def sums(self, arrays: Arrays, *, training: bool) -> dict[str, mx.array]:
        scores = arrays.pooled.scores(self.encoder)
        losses = self.losses(scores, arrays.targets, self.label_smoothing if training else 0.0)
        if arrays.soft:
            losses = arrays.soft.mixed(losses, scores, functools.partial(self.losses, smoothing=0.0))
        return {"examples": (losses * arrays.weights).sum()}

    def passes(self, arrays: Arrays) -> list[Pass]:
        return arrays.pooled.passes(self.encoder)

    def _scores_and_losses(self, arrays: Arrays) -> tuple[mx.array, mx.array]:
        scores = arrays.pooled.scores(self.encoder)
        return scores, self.losses(scores, arrays.targets, 0.0)

    def tally(self, batches: Iterable[Batch]) -> list[Outcome]:
        found = []
        for batch in batches:
            arrays, expected = batch.arrays
            scores, losses = self.forward(self._scores_and_losses, arrays)
            mx.eval(scores, losses)
            # An overflow is reported through the loss.
            finite = np.nan_to_num(np.array(scores), posinf=0.0, neginf=0.0)
            for loss, own, target in zip(np.array(losses).tolist(), finite, expected, strict=False):
                found.append(Outcome(loss, self.prediction(own), target, self.confidence(own, target)))
        return found

    def evaluation(self, tallies: Sequence[Any]) -> dict[str, float]:
        losses, predicted, expected, _ = map(list, zip(*outcomes_in(tallies), strict=True))
        return {"loss": float(np.mean(losses)), **self.measure(predicted, expected)}


class OneLabel(Scoring):
    """Cross-entropy. A target is a class."""

    selection_metrics = ("accuracy",)

    def losses(self, scores: mx.array, targets: mx.array, smoothing: float) -> mx.array:
        targets = (1 - smoothing) * targets + smoothing / self.outputs
        return mx.logsumexp(scores, axis=-1) - (scores * targets).sum(axis=-1)

    def prediction(self, scores: np.ndarray) -> int:
        return int(scores.argmax())

    def confidence(self, scores: np.ndarray, target: int) -> float:
        return float(1 / np.exp(scores.astype(np.float64) - scores.max()).sum())

    def measure(self, predicted: list[int], expected: list[int]) -> dict[str, float]:
        return _class_metrics([[each] for each in predicted], [[each] for each in expected], self.outputs)


class ManyLabels(Scoring):
    """Binary cross-entropy, averaged over classes. A target is a list of classes. Accuracy counts exact matches."""

    selection_metrics = ("micro_f1",)

    def losses(self, scores: mx.array, targets: mx.array, smoothing: float) -> mx.array:
        targets = (1 - smoothing) * targets + smoothing / 2
        return (mx.logaddexp(scores, 0) - scores * targets).mean(axis=-1)

    def prediction(self, scores: np.ndarray) -> Any:
        return np.flatnonzero(scores > 0).tolist()

    def confidence(self, scores: np.ndarray, target: Any) -> float:
        for_wrong = scores.astype(np.float64)
        for_wrong[target] *= -1
        return float(sigmoid(for_wrong.max()))

    def measure(self, predicted: list[Any], expected: list[Any]) -> dict[str, float]:
        return _class_metrics(predicted, expected, self.outputs)


class Regression(Scoring):
    """The squared error. A target is a number."""

    selection_metrics = ("spearman",)

    def target_row(self, target: float, row: np.ndarray) -> None:
        row[0] = target

    def losses(self, scores: mx.array, targets: mx.array, smoothing: float) -> mx.array:
        return mx.square(scores - targets)[:, 0]

    def measure(self, predicted: list[float], expected: list[float]) -> dict[str, float]:
        return correlations(np.array(predicted), np.array(expected))


def _class_metrics(predicted: list[list[int]], expected: list[list[int]], classes: int) -> dict[str, float]:
    pairs = [(set(ours), set(theirs)) for ours, theirs in zip(predicted, expected, strict=True)]

    def counts(sets: Iterable[Iterable[int]]) -> np.ndarray:
        return np.bincount(np.array([each for some in sets for each in some], int), minlength=classes)

    scores = f1(counts(ours & theirs for ours, theirs in pairs), counts(predicted), counts(expected))
    return {"accuracy": sum(ours == theirs for ours, theirs in pairs) / len(pairs), **scores}


# Each problem's objective, and its name in config.json.
_PROBLEMS: dict[str, tuple[type[Scoring], str]] = {
    reading.SINGLE: (OneLabel, "single_label_classification"),
    reading.MULTIPLE: (ManyLabels, "multi_label_classification"),
    reading.REGRESSION: (Regression, "regression"),
}


@dataclass(frozen=True, kw_only=True)
class Prediction(Result):
    """The likeliest ``label`` and its probability; or from a regression, the number alone as ``score``.

    A multi-label model adds ``labels``: all with a probability above 0.5. ``scores`` come with ``top_k``.
    """

    text: str
    text_pair: str | None = None
    label: str | None = None
    score: float
    labels: list[str] | None = None
    scores: dict[str, float] | None = None

    def lines(self) -> Iterator[str]:
        text = " | ".join(printable(text, SHOWN) for text in (self.text, self.text_pair) if text is not None)
        if self.labels is not None:
            answer = printable(", ".join(self.labels)) or "(no label)"
        else:
            answer = f"{self.score:.4f}" if self.label is None else f"{printable(self.label)}\t{self.score:.4f}"
        yield f"{answer}\t{text}"
        for label, score in (self.scores or {}).items():
            yield f"  {score:.4f}  {printable(label)}"

    def columns(self) -> dict[str, Any]:
        scores = {} if self.scores is None else {"_scores": self.scores}
        if self.label is None:
            return {"": self.score, **scores}
        return {"": self.label if self.labels is None else self.labels, "_score": self.score, **scores}


class Classify(Student[ClassifySettings]):
    wording = Wording(
        name="fine-tuning as a classifier",
        pipeline_tag="text-classification",
        python=(
            "from transformers import pipeline",
            "",
            'classify = pipeline("text-classification", model="path/to/this/folder")',
        ),
        command="mlx-mlm predict --model {} 'A text to label.'",
        text="example",
        row="example",
        best="the best held-out score",
    )

    @functools.cached_property
    def problem(self) -> str:
        if not self.settings.teacher:
            return self.settings.problem or reading.problem_of(self.items.given)
        problem: str = self.teacher.task.problem
        if self.settings.problem not in (None, problem):
            raise MlxMlmError(
                f"The teacher's problem is {problem}, and the student's is the same. Leave out --problem."
            )
        return problem

    @property
    def temperature(self) -> float:
        if self.problem != reading.REGRESSION:
            return super().temperature
        if self.settings.temperature not in (None, 1):
            raise MlxMlmError("--temperature is for classes, and the teacher predicts a number. Leave it out.")
        return 1.0

    def starting_model(self) -> Pretrained:
        if self.problem == reading.REGRESSION and self.settings.label_smoothing:
            raise MlxMlmError("--label-smoothing is for classes, and these labels are numbers. Leave it out.")
        if self.problem == reading.REGRESSION:
            pretrained = self.load(("score",))
        elif self.settings.teacher:
            pretrained = self.load(self.teacher.pretrained.labels)
        else:
            pretrained = self.load(reading.labels_of(self.items.given, self.problem))
        pretrained.config_keys["problem_type"] = _PROBLEMS[self.problem][1]
        pretrained.config_keys.pop(RELATIONS_KEY, None)
        if self.first_item and len(self.first_item.texts) > 1:
            pretrained.config_keys["finetuning_task"] = PAIR_TASK
        return pretrained

    def _take_problem_of_model(self) -> None:
        keys = config_of(self.settings.origin)[1]
        named = {name: problem for problem, (_, name) in _PROBLEMS.items()}
        default = reading.REGRESSION if len(labels_in(keys)) == 1 else reading.SINGLE
        self.settings = dataclasses.replace(self.settings, problem=named.get(str(keys.get("problem_type")), default))

    def read_test_data(self) -> None:
        """The model's problem decides how the labels are read."""
        self._take_problem_of_model()
        super().read_test_data()

    def trained_model(self) -> Pretrained:
        self._take_problem_of_model()
        pretrained = super().trained_model()
        if self.problem != reading.REGRESSION and self.items.valid:
            items = list(reading.Numbering(pretrained.labels).named(self.items.valid, self.problem))
            self.items = Items(items, [], items)
        return pretrained

    def resolved(self, pretrained: Pretrained) -> ClassifySettings:
        self.numbering = reading.Numbering(pretrained.labels)
        self.has_classes = self.problem != reading.REGRESSION
        if self.settings.teacher:
            self._follow_teachers_labels()
        if self.first_item and len(self.first_item.texts) > 1:
            self.wording = self.wording._replace(command="mlx-mlm predict --model {} 'One text.' --pair 'Another.'")
        return dataclasses.replace(self.settings, problem=self.problem)

    @property
    def first_item(self) -> Item | None:
        return next(iter(self.items.given or (self.unlabelled if self.settings.teacher else ())), None)

    def _follow_teachers_labels(self) -> None:
        """Labels that are numbers may be those of the teacher's classes, as in ``eval``."""
        labels = self.teacher.pretrained.labels
        if self.problem == reading.REGRESSION:
            if len(labels) > 1:
                raise MlxMlmError(f"The teacher predicts {len(labels)} numbers, and a student learns only one.")
            return
        given, train, valid = self.items
        if (everything := [*given, *valid]) and self.numbering.named(everything, self.problem) is not everything:
            self.items = Items(*([item._replace(names=labels) for item in own] for own in (given, train, valid)))
        for item in self.items.given:
            for name in reading.names_of(item, self.problem):
                if self.numbering.find(name) is None:
                    raise unknown_to_teacher(item, name, labels)

    def unlabelled_items(self, file: File, line: int, texts: Texts) -> Iterator[Item]:
        yield Item(file, line, texts)

    def soft_targets(
        self, teacher: "Classify", forward: Forward, items: Sequence[Item], examples: Sequence[Example]
    ) -> Iterator[np.ndarray]:
        for _, logits in text_logits(forward, (item.texts for item in items), teacher.settings.max_seq_length):
            scores = logits[None] / self.temperature
            if self.problem == reading.REGRESSION:
                yield scores
            else:
                yield softmax(scores) if self.problem == reading.SINGLE else sigmoid(scores)

    def examples(self, pretrained: Pretrained, items: Sequence[Item], *, training: bool) -> list[Example]:
        assert self.settings.max_seq_length and self.first_item
        reading.check_text_counts(items, self.first_item)
        encode = PieceEncoder(pretrained.tokenizer, self.settings.max_seq_length, pretrained.prompts.prompt())
        targets = [self._target(item) for item in items]
        pieces = encode([item.texts for item in items])
        encode.warn()
        return [Example((piece,), target) for piece, target in zip(pieces, targets, strict=True)]

    def _target(self, item: Item) -> Any:
        if item.value is None:  # It is unlabelled.
            return 0
        if self.problem == reading.REGRESSION:
            return number_of(item)
        found = sorted({self.numbering(item, name) for name in reading.names_of(item, self.problem)})
        return found[0] if self.problem == reading.SINGLE else found

    def objective(self, pretrained: Pretrained, data: Labelled) -> Objective:
        return _PROBLEMS[self.problem][0](pretrained.model, self.settings.label_smoothing)

    def describe(self) -> str:
        if self.problem == reading.REGRESSION:
            return "predicting a number"
        return f"choosing {'one' if self.problem == reading.SINGLE else 'any'} of {len(self.numbering.labels):,} labels"

    def breakdown(self, objective: Scoring, tallies: Sequence[Any], mistakes: int) -> Breakdown:
        labels = self.numbering.labels
        outcomes = outcomes_in(tallies)

        def named(classes: Any) -> Any:
            return labels[classes] if self.problem == reading.SINGLE else [labels[each] for each in classes]

        pairs: Iterable[Any] = ((named(each.expected), named(each.predicted)) for each in outcomes)
        if self.problem == reading.MULTIPLE:
            pairs = itertools.chain.from_iterable(itertools.starmap(label_pairs, pairs))
        wrong = (
            Mistake(
                text=item.texts[0],
                text_pair=item.texts[1] if len(item.texts) > 1 else None,
                expected=named(outcome.expected),
                predicted=named(outcome.predicted),
                score=outcome.confidence,
                file=item.file.name,
                line=item.line,
            )
            for item, outcome in zip(self.items.valid, outcomes, strict=True)
            if outcome.predicted != outcome.expected
        )
        return Breakdown.of(labels, pairs, wrong, mistakes)

    @classmethod
    def read_inputs(cls, file: File, notes: Notes, settings: ClassifyPredictSettings) -> Iterator[Input]:
        fields = (settings.text_field, settings.pair_field)
        return table_inputs(file, notes, settings, lambda table: text_columns(table, *fields))

    @classmethod
    def predict(
        cls, pretrained: Pretrained, inputs: Iterable[Texts], settings: ClassifyPredictSettings
    ) -> Iterator[Prediction]:
        if settings.pair is not None:
            inputs = ((single_text(texts, "--pair"), settings.pair) for texts in inputs)
        labels = pretrained.labels
        problem = pretrained.config_keys.get("problem_type")
        for texts, logits in logits_of(pretrained, inputs, settings):
            text = texts[0]
            pair = texts[1] if len(texts) > 1 else None
            if problem == "regression":
                scores = dict(zip(labels, logits.tolist(), strict=True)) if len(labels) > 1 else None
                yield Prediction(text=text, text_pair=pair, score=float(logits[0]), scores=scores)
                continue
            multi_label = problem == "multi_label_classification" or len(labels) == 1
            yield prediction_of(texts, labels, logits, settings.top_k, multi_label=multi_label)


def prediction_of(
    texts: Texts, labels: Sequence[str], logits: np.ndarray, top_k: int | None, *, multi_label: bool = False
) -> Prediction:
    probs = sigmoid(logits) if multi_label else softmax(logits)
    order = np.argsort(-logits, kind="stable")
    return Prediction(
        text=texts[0],
        text_pair=texts[1] if len(texts) > 1 else None,
        label=labels[order[0]],
        score=float(probs[order[0]]),
        labels=[labels[index] for index in order if logits[index] > 0] if multi_label else None,
        scores={labels[index]: float(probs[index]) for index in order[:top_k]} if top_k else None,
    )


def logits_of(
    pretrained: Pretrained, inputs: Iterable[Texts], settings: InputSettings
) -> Iterator[tuple[Texts, np.ndarray]]:
    return text_logits(Forward(pretrained, settings.dtype, settings.quantize), inputs, settings.length(pretrained))


def text_logits(forward: Forward, inputs: Iterable[Texts], length: int | None) -> Iterator[tuple[Texts, np.ndarray]]:
    assert length
    encode = PieceEncoder(forward.pretrained.tokenizer, length, forward.pretrained.prompts.prompt())
    for chunk in chunks(inputs):
        yield from zip(chunk, piece_logits(forward, encode(chunk)), strict=True)
    encode.warn()
    encode.unknown.warn()


def piece_logits(forward: Forward, pieces: Sequence[Piece]) -> Iterator[np.ndarray]:
    return (each for row in rows_of(pieces, forward.pretrained.tokenizer.pad_id) for each in _row_logits(forward, row))


def _row_logits(forward: Forward, row: Row) -> np.ndarray:
    pooled = Pooled.of(forward.model, row, forward.model.classifier.config.pooling, slots_for(row))
    return forward.values(Pooled.scores, pooled)[: len(row.starts)].astype(np.float64)


def unknown_to_teacher(item: Item, name: str, labels: Sequence[str]) -> MlxMlmError:
    known = listing([printable(label, 40) for label in labels], limit=20)
    return item.error(
        f'the teacher has no label "{printable(name, 60)}". Its labels are {known}. '
        "Correct the data, or fine-tune the teacher on it."
    )


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def single_text(texts: Texts, flag: str) -> str:
    if len(texts) > 1:
        raise MlxMlmError(f"{flag} completes single texts, and these are pairs. Leave it out, or give --text-field.")
    return texts[0]
