"""The interface between the training loop and a task, and the base class of fine-tuning tasks."""

import abc
import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.files import File, Notes
from mlx_mlm.data.labelled.checks import checked
from mlx_mlm.data.labelled.examples import Example, Examples, Labelled
from mlx_mlm.data.labelled.reading import Item, Items, read_held_out, read_training
from mlx_mlm.data.packing import RowSource
from mlx_mlm.inference.inputs import Input, Texts
from mlx_mlm.models.config import Ability
from mlx_mlm.objectives.base import Objective
from mlx_mlm.objectives.breakdown import Breakdown
from mlx_mlm.pretrained.carried import Carried
from mlx_mlm.pretrained.families import FAMILIES, require
from mlx_mlm.pretrained.families.base import SEQUENCE
from mlx_mlm.pretrained.generation_kind import GenerationKind
from mlx_mlm.pretrained.loading import Pretrained, config_of, head_of, load_for
from mlx_mlm.pretrained.tasks import labels_in
from mlx_mlm.tasks import TASKS
from mlx_mlm.tasks.label_names import LabelNames
from mlx_mlm.tasks.settings import FinetuneSettings, RunSettings

logger = logging.getLogger(__name__)

SHOWN = 200  # the most characters of a text that ``predict`` prints

S = TypeVar("S", bound=RunSettings)


class Split(Protocol):
    """Tokenized documents or examples."""

    def __len__(self) -> int: ...

    @property
    def tokens(self) -> int:
        """The size in units of work, as a ``Batch`` counts them."""
        ...

    @property
    def unknown(self) -> int:
        """How many of the tokens are the unknown token."""
        ...


class Data(Protocol):
    @property
    def train(self) -> Split: ...

    @property
    def valid(self) -> Split | None: ...

    @property
    def fingerprint(self) -> str:
        """Changes with anything in the data that changes what is learned, but not with paths or times."""
        ...


class Wording(NamedTuple):
    """How the console, the model card and the report describe a task."""

    name: str  # follows "trained by"
    pipeline_tag: str  # of the Hub
    python: tuple[str, ...]  # lines that use the result, which is in "path/to/this/folder"
    command: str  # a command to try the result with, where {} is its folder
    library: str = "transformers"
    text: str = "document"  # what one item of the data is called
    row: str = "row"  # what --batch-size counts
    held_out: str = ""  # ends the sentence that says what was evaluated
    best: str = "the lowest held-out loss"  # what makes a checkpoint the best
    no_targets: str = "No step had a token to predict. Give more text, or raise --mask-rate."
    no_evaluation: str = "The held-out text is too short for any of it to be masked, so there is no evaluation."


def encoder_wording(name: str, held_out: str) -> Wording:
    """For a task whose result is an encoder with no head."""
    return Wording(
        name=name,
        pipeline_tag="feature-extraction",
        python=(
            "from transformers import AutoModel",
            "",
            "# An encoder to fine-tune. It has no masked-LM head, and cannot fill masks.",
            'model = AutoModel.from_pretrained("path/to/this/folder")',
        ),
        command="mlx-mlm finetune classify --model {} --data labelled.csv",
        held_out=held_out,
    )


class Task(abc.ABC, Generic[S]):
    """A task supplies a run's model, data and objective.

    A run calls the methods in the order below, on every machine, and again when it resumes. ``resume_state`` is
    saved in run.json. When a run resumes, it is restored before :meth:`resolved` is called.
    """

    wording: Wording
    fills_masks = False  # whether the report can show filled masks in held-out sentences
    has_classes = False  # whether an evaluation has a `breakdown`

    def __init__(self, settings: S, masker: object = None) -> None:
        self.settings, self.masker = settings, masker
        self.resume_state: dict[str, Any] = {}
        # Other models that `resolved` has read, by the name of their setting. They must not change during a run.
        self.companions: dict[str, Pretrained] = {}

    @abc.abstractmethod
    def starting_model(self) -> Pretrained:
        """In float32, with the heads that are to be trained. A resumed run has its checkpoint's model instead."""

    def resolved(self, pretrained: Pretrained) -> S:
        """The settings, with the defaults that depend on the model filled in."""
        return self.settings

    def resolve_settings(self, pretrained: Pretrained) -> S:
        """Replace ``settings`` by the :meth:`resolved` ones, with the row length that suits the model."""
        settings = self.resolved(pretrained)
        self.settings = dataclasses.replace(settings, max_seq_length=settings.row_length(pretrained.config.max_length))
        return self.settings

    def generation_kind(self, pretrained: Pretrained) -> GenerationKind | None:
        """How the trained encoder will write text, if it learns to. This replaces what ``pretrained`` records."""
        return None

    @abc.abstractmethod
    def read(self, pretrained: Pretrained) -> Data:
        """The training data and the held-out data."""

    def check_data(self, data: Data) -> None:
        """Refuse data that the model cannot learn from. A task whose data is not text replaces this."""
        if data.train.unknown == data.train.tokens:
            raise MlxMlmError(
                f"No word of this text is in the vocabulary of {self.settings.origin}. Choose another --model."
            )

    @abc.abstractmethod
    def rows(self, pretrained: Pretrained, texts: Any, *, training: bool) -> RowSource:
        """The rows of ``texts``, which is the ``train`` or the ``valid`` split from :meth:`read`."""

    @abc.abstractmethod
    def objective(self, pretrained: Pretrained, data: Any) -> Objective:
        """The loss and the metrics. When a run resumes, the checkpoint then replaces its extras."""

    @abc.abstractmethod
    def describe(self) -> str:
        """What the steps do, in a few words, such as "masking 15%"."""

    def breakdown(self, objective: Any, tallies: Sequence[Any], mistakes: int) -> Breakdown:
        """If the task ``has_classes``: an evaluation by class, from every machine's tally, with this many mistakes."""
        raise NotImplementedError

    def save_beside(self, pretrained: Pretrained, objective: Any, folder: Path) -> None:
        """Write the task's own files beside the finished model."""


def name_of(masker: object) -> str | None:
    """The name under which a run records a user's own masker."""
    return None if masker is None else getattr(masker, "__qualname__", type(masker).__qualname__)


F = TypeVar("F", bound=FinetuneSettings)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result(abc.ABC):
    """What ``predict`` returns for one input."""

    @abc.abstractmethod
    def lines(self) -> Iterator[str]:
        """What the command prints."""

    @abc.abstractmethod
    def columns(self) -> dict[str, Any]:
        """What ``--output`` adds to the input's row. A key follows "prediction" in the name of its column."""

    def as_dict(self) -> dict[str, Any]:
        """What ``--json`` prints: by default, the fields that are not None."""
        return dataclasses.asdict(self, dict_factory=lambda items: {k: v for k, v in items if v is not None})


class Finetuning(Task[F]):
    """A task on labelled examples. The files are read once, before the model is loaded, since they give its labels."""

    @property
    def head(self) -> str:
        return str(TASKS[self.settings.task_name].head)

    @classmethod
    def read_inputs(cls, file: File, notes: Notes, settings: Any) -> Iterable[Input]:
        """What :meth:`predict` takes from a file: an input for every record, even an empty one."""
        raise NotImplementedError

    @classmethod
    def has_text(cls, texts: Any) -> bool:
        """Whether an input has anything to predict from."""
        return any(text.strip() for text in texts if isinstance(text, str))

    @classmethod
    def predict_in_order(cls, pretrained: Pretrained, inputs: Iterable[Texts], settings: Any) -> Iterable[Result]:
        """One result for each input, in their order. A task whose :meth:`predict` sorts its results replaces this."""
        return cls.predict(pretrained, inputs, settings)

    @classmethod
    def predict(cls, pretrained: Pretrained, inputs: Iterable[Texts], settings: Any) -> Iterator[Result]:
        """The results for the ``inputs``, which the caller gave or :meth:`read_inputs` read.

        This is called only if the task has ``predict_settings``. ``settings`` is an instance of that class.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def examples(self, pretrained: Pretrained, items: Sequence[Item], *, training: bool) -> Sequence[Example]:
        """The items, tokenized and with their targets."""

    @functools.cached_property
    def items(self) -> Items:
        settings = self.settings
        reading = TASKS[settings.task_name].reading(settings)
        if not settings.data:  # A student may have only unlabelled text.
            valid = read_held_out(settings.valid_data, reading, ("valid", "test"))
            return Items([], [], checked(reading, valid, stop=settings.data_checks).valid if valid.parts else [])
        found = read_training(reading, settings.data, settings.valid_data, settings.valid_fraction)
        items = checked(reading, found, stop=settings.data_checks)
        reading.check(items)
        return items

    def read_test_data(self) -> None:
        """For ``eval``: read all of ``--data`` as held-out ``items``."""
        settings = self.settings
        reading = TASKS[settings.task_name].reading(settings)
        self.items = checked(reading, read_held_out(settings.data, reading), stop=settings.data_checks)

    def row_length(self, pretrained: Pretrained) -> int:
        """--max-seq-length, or by default no more than the tokenizer's model_max_length."""
        settings = self.settings
        return settings.row_length(
            pretrained.config.max_length if settings.max_seq_length else pretrained.default_length
        )

    def resolve_settings(self, pretrained: Pretrained) -> F:
        self.settings = self.resolved(pretrained)
        length = self.row_length(pretrained)
        if length > pretrained.default_length:  # So that the result reads as many tokens as it was trained on.
            pretrained.tokenizer = pretrained.tokenizer.with_max_length(length)
        self.settings = dataclasses.replace(self.settings, max_seq_length=length)
        return self.settings

    def trained_model(self) -> Pretrained:
        """The model that ``eval`` measures. It takes the place of the starting model."""
        return load_for(self.settings.origin, self.head)

    def load(self, labels: Sequence[str] | None = None) -> Pretrained:
        """The starting model. If it already has this head and all these ``labels``, it keeps both and their order.

        A student has exactly its teacher's labels, in their order.
        """
        settings, task = self.settings, self.head
        _ = self.items  # Data that is refused should cost no download.
        config, keys = config_of(settings.origin)
        if not (task == SEQUENCE and FAMILIES[config.model_type].has_head(task)):  # BART has only this head.
            require(Ability.TAKES_HEADS, config.model_type, settings.model)
        if labels and isinstance(keys.get("id2label"), dict) and head_of(settings.origin) == task:
            saved = labels_in(keys)
            is_student = bool(getattr(settings, "teacher", None))
            keeps = tuple(labels) == saved if is_student else LabelNames(saved).has_all(labels)
            if keeps or len(labels) == len(saved) == 1:
                labels = saved
                logger.info("%s has these labels already, so its classifier is trained further.", settings.model)
        pretrained = load_for(
            settings.origin, task, labels=labels, training=True, seed=settings.seed, dropout=settings.dropout
        )
        if "classifier" in pretrained.model:  # transformers would report a pooler that the classifier does not use.
            pretrained.carried = Carried()
        return pretrained

    def read(self, pretrained: Pretrained) -> Labelled:
        valid = self.items.valid
        held_out = self.examples(pretrained, valid, training=False) if valid else None  # first, to report errors early
        return Labelled(
            Examples(self.training_examples(pretrained), pretrained.tokenizer),
            Examples(held_out, pretrained.tokenizer) if held_out else None,
            self.labels_of(pretrained),
        )

    def training_examples(self, pretrained: Pretrained) -> Sequence[Example]:
        return self.examples(pretrained, self.items.train, training=True)

    def labels_of(self, pretrained: Pretrained) -> tuple[str, ...]:
        return pretrained.labels if "classifier" in pretrained.model else ()

    def rows(self, pretrained: Pretrained, texts: Examples, *, training: bool) -> RowSource:
        return texts
