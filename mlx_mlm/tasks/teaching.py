"""``finetune TASK --teacher``: a fine-tuned model's outputs become targets, for labelled and unlabelled text."""

import abc
import dataclasses
import functools
import hashlib
import itertools
import logging
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mlx_mlm.common import cache
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import cache_folder, replacing
from mlx_mlm.common.progress import progress
from mlx_mlm.common.settings import declarations
from mlx_mlm.common.units import counted
from mlx_mlm.data.files import File, Notes
from mlx_mlm.data.labelled.columns import Table
from mlx_mlm.data.labelled.examples import Example, Examples, Lesson
from mlx_mlm.data.labelled.reading import MAX_ITEMS, NO_TEXT, Item, Items, read_files, too_many
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.sources import open_source, training_files
from mlx_mlm.inference.forward import Forward
from mlx_mlm.ops import device
from mlx_mlm.pretrained.loading import Pretrained, named_parameters
from mlx_mlm.pretrained.tasks import build
from mlx_mlm.tasks import TASKS
from mlx_mlm.tasks.base import Finetuning
from mlx_mlm.tasks.measuring import measured, task_of
from mlx_mlm.tasks.settings import StudentSettings

logger = logging.getLogger(__name__)

T = TypeVar("T", bound=StudentSettings)

TEACHER_WEIGHT, TEMPERATURE = 0.7, 2.0
CACHE_VERSION = 1
_TIMED_ITEMS, _TIMED_ROUNDS, _TIMED_SECONDS = 128, 4, 2.0
_COLUMN_FLAGS = ("text_field", "pair_field", "question_field")


class Teacher(NamedTuple):
    """``task`` is set up as for ``eval``, so it knows how the teacher reads a text."""

    task: Any
    pretrained: Pretrained


@dataclass(frozen=True)
class ModelCost:
    """``bytes`` is the size of the weights. The speed is that of ``predict`` on the run's own examples."""

    parameters: int
    bytes: int
    examples_per_second: float


@dataclass(frozen=True)
class Distilled:
    """A student beside its teacher. ``teacher_metrics`` are for the run's held-out data, if it has any."""

    teacher: ModelCost
    student: ModelCost
    teacher_metrics: dict[str, float] | None


class Student(Finetuning[T]):
    """A task that can learn from a fine-tuned model. The teacher reads each example once, before training."""

    @abc.abstractmethod
    def unlabelled_items(self, file: File, line: int, texts: Any) -> Iterable[Item]:
        """An input of ``predict`` as items. Their values stand in for labels, and play no part in the loss."""

    @abc.abstractmethod
    def soft_targets(
        self, teacher: Any, forward: Forward, items: Sequence[Item], examples: Sequence[Example]
    ) -> Iterable[np.ndarray]:
        """For each of the ``examples`` of these ``items``, a matrix of what the task ``teacher`` makes of it."""

    def as_unlabelled(self, item: Item) -> Iterable[Item]:
        """The items that a labelled one would give if its text were in ``--unlabelled``."""
        return [item]

    def accepts_teacher(self, task: str | None) -> bool:
        """Whether a model that was fine-tuned for ``task`` can teach this one."""
        return task == self.settings.task_name

    def run_over(self, pretrained: Pretrained, items: Sequence[Item]) -> None:
        """Use the model on the items as a user would, to time it."""
        kind = TASKS[self.settings.task_name].predict_settings
        assert kind
        list(self.predict(pretrained, [item.texts for item in items], kind()))

    @property
    def temperature(self) -> float:
        return self.settings.temperature or TEMPERATURE

    @functools.cached_property
    def teacher(self) -> Teacher:
        _ = self.items  # Data that is refused should cost no download.
        return self._load_teacher()

    def _load_teacher(self) -> Teacher:
        settings = self.settings
        name, spec = str(settings.teacher), TASKS[settings.task_name]
        if not self.accepts_teacher(found := task_of(name)):
            what = f"was fine-tuned for {found}" if found else "is not fine-tuned"
            raise MlxMlmError(
                f"The teacher must be a fine-tuned {spec.noun}, and {name} {what}. "
                f"Make one with `mlx-mlm {settings.command}`."
            )
        task = type(self)(type(settings).build({"model": name, "data": settings.data or settings.unlabelled}))
        task.items = Items(self.items.valid, [], self.items.valid)
        pretrained = task.trained_model()
        task.resolve_settings(pretrained)
        return Teacher(task, pretrained)

    def resolve_settings(self, pretrained: Pretrained) -> T:
        settings = super().resolve_settings(pretrained)
        if settings.teacher:
            self.companions["teacher"] = self.teacher.pretrained
            self.wording = self.wording._replace(name=f"{type(self).wording.name}, following a teacher,")
            weight = TEACHER_WEIGHT if settings.teacher_weight is None else settings.teacher_weight
            self.settings = dataclasses.replace(settings, teacher_weight=weight, temperature=self.temperature)
        return self.settings

    @functools.cached_property
    def unlabelled(self) -> list[Item]:
        """The items of ``--unlabelled``, without those that are labelled or held out."""
        settings = self.settings
        found: list[Item] = []
        for name in settings.unlabelled:
            with open_source(name) as source:
                files, _ = training_files(source, validate=False, notices=False)
                items = read_files(files, name, self._read_unlabelled, "is no text", "Check --unlabelled.")
                found += itertools.islice(items, MAX_ITEMS + 1 - len(found))
            if len(found) > MAX_ITEMS:
                raise too_many(name)
        inputs = TASKS[settings.task_name].reading(settings).inputs
        train, valid = (self.items.train, self.items.valid) if found else ([], [])
        known = {_letters(inputs(part)) for item in (*train, *valid) for part in self.as_unlabelled(item)}
        held_out = {_letters(item.texts) for item in valid}  # for relations, with any other pair of its entities
        kept = [item for item in found if _letters(inputs(item)) not in known and _letters(item.texts) not in held_out]
        if len(kept) < len(found):
            logger.info("Left out of --unlabelled, being labelled or held out: %s.", f"{len(found) - len(kept):,}")
        if not (kept or self.items.train):
            raise MlxMlmError("All of --unlabelled is held out, so nothing is left to train on. Give other text.")
        return kept

    def _read_unlabelled(self, file: File, notes: Notes) -> Iterator[Item]:
        """The flags that name columns apply to a table. Those that name a format describe --data alone."""
        settings, kind = self.settings, TASKS[self.settings.task_name].predict_settings or ReadOptions
        options = {"encoding": settings.encoding, "split_by": settings.split_by}
        columns = {name: getattr(settings, name, None) for name in _COLUMN_FLAGS if name in declarations(kind)}
        if any(columns.values()):
            table = Table(file, ReadOptions.build(options), Notes(), settings.text_field or "text", plain=True)
            if table.columns.keys() != {("text",)}:
                options |= columns
        for line, _, texts in self.read_inputs(file, notes, kind.build(options)):
            if self.has_text(texts):
                yield from self.unlabelled_items(file, line, texts)
            else:
                notes.add(NO_TEXT, line=line)

    def training_examples(self, pretrained: Pretrained) -> Sequence[Example]:
        settings = self.settings
        if not settings.teacher:
            return super().training_examples(pretrained)
        assert settings.teacher_weight is not None
        forward = Forward(self.teacher.pretrained, settings.dtype or "float32")
        found: list[Example] = []
        for items, weight in ((self.items.train, settings.teacher_weight), (self.unlabelled, 1.0)):
            examples = self.examples(pretrained, items, training=True) if items else ()
            if not examples:
                continue
            key = [CACHE_VERSION, settings.task_name, forward.pretrained.fingerprint, settings.dtype, self.temperature]
            key += [Examples(examples, pretrained.tokenizer).fingerprint, _digest(item.texts for item in items)]
            compute = functools.partial(self.soft_targets, self.teacher.task, forward, items, examples)
            targets = _cached(_digest(key), compute, len(examples))
            for example, own in zip(examples, targets, strict=True):
                found.append(example._replace(lesson=Lesson(own, weight, self.temperature)))
        if self.unlabelled:
            logger.info("The teacher alone labels %s.", counted(len(self.unlabelled), "example"))
        del forward
        self.teacher.pretrained.model.clear()  # Training needs its memory.
        device.release_memory()
        return found

    def compare_with_teacher(self, pretrained: Pretrained) -> Distilled:
        """Call it before training, so that ``--time`` counts it: a model's speed does not depend on its weights."""
        task, teacher = self._load_teacher()
        items = self.items.train or self.unlabelled
        sample = items[:: max(1, len(items) // _TIMED_ITEMS)][:_TIMED_ITEMS]
        metrics = None
        if task.items.valid and (examples := task.examples(teacher, task.items.valid, training=False)):
            metrics = dict(measured(task, teacher, examples, dtype=self.settings.dtype or "float32"))
        stored = sum(array.nbytes for array in named_parameters(teacher.model).values())
        teacher_cost = ModelCost(_parameters(teacher), stored, self._speed(teacher, sample))
        del teacher
        device.release_memory()
        size = _parameters(pretrained)
        return Distilled(teacher_cost, ModelCost(size, 4 * size, self._speed(pretrained, sample)), metrics)

    def _speed(self, pretrained: Pretrained, items: Sequence[Item]) -> float:
        """Examples a second, in the fastest of a few rounds."""
        self.run_over(pretrained, items[:1])  # The first call also chooses kernels.
        seconds: list[float] = []
        while len(seconds) < _TIMED_ROUNDS and sum(seconds) < _TIMED_SECONDS:
            began = time.perf_counter()
            self.run_over(pretrained, items)
            seconds.append(time.perf_counter() - began)
        return len(items) / min(seconds)


def softmax(logits: np.ndarray, axis: int = -1) -> np.ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=axis, keepdims=True))


def _letters(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple("".join(text.casefold().split()) for text in texts)


def _parameters(pretrained: Pretrained) -> int:
    """Counted on a lazy copy, which has no adapters or quantised matrices, nor an embedder's Dense modules."""
    plain = build(pretrained.config, pretrained.task, pretrained.config_keys)
    dense = [array for name, array in named_parameters(pretrained.model).items() if name.startswith("dense.")]
    return sum(array.size for array in (*named_parameters(plain).values(), *dense))


def _digest(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(ascii(value).encode())
    return digest.hexdigest()[:32]


def _cached(key: str, compute: Callable[[], Iterable[np.ndarray]], count: int) -> list[np.ndarray]:
    """The ``count`` matrices of ``compute``. They are kept for other seeds and settings, and for resuming."""
    path = cache_folder("teachers") / f"{key}.npz"
    damaged = (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile)
    with suppress(*damaged), path.open("rb") as file, np.load(file) as stored:
        found = np.split(stored["values"], stored["ends"][:-1])
        cache.touch(path)
        return found
    found = []
    with progress("The teacher reads the examples", count) as advance:
        for matrix in compute():
            found.append(matrix.astype(np.float32))
            advance(1)
    with suppress(OSError):  # The cache may be read-only or full.
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            np.savez(temporary, values=np.concatenate(found), ends=np.cumsum([len(matrix) for matrix in found]))
    cache.trim()
    return found
