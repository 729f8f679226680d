"""``finetune few-shot``: its settings and its line of ``TASKS``. ``--help`` reads this file, so it imports no MLX."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import redeclared
from mlx_mlm.inference.settings import DEFAULT_EMBEDDER
from mlx_mlm.pretrained.families.base import SEQUENCE
from mlx_mlm.tasks import classify
from mlx_mlm.tasks.classify import ClassifySettings
from mlx_mlm.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from mlx_mlm.data.labelled.reading import Reading
    from mlx_mlm.tasks.base import Task

STEPS = 30


@dataclass(frozen=True, kw_only=True)
class FewShotSettings(ClassifySettings):
    """Learn a classifier from 8 to 16 examples of each label, starting from an embedder."""

    command: ClassVar[str] = "finetune few-shot"

    model: str = redeclared(ClassifySettings, "model", "An embedder: a Hub id or a folder.", default=DEFAULT_EMBEDDER)
    valid_fraction: float | None = redeclared(
        ClassifySettings, "valid_fraction", "The share of the examples to hold out. Default: none."
    )
    epochs: float | None = redeclared(
        ClassifySettings, "epochs", f"Train for this many passes over the data. Default: {STEPS} steps."
    )
    batch_size: int = redeclared(
        ClassifySettings,
        "batch_size",
        "Examples in each step, which are compared with each other.",
        default=32,
        minimum=2,
    )
    problem: str | None = redeclared(
        ClassifySettings,
        "problem",
        "What a label is. Default: lists are multi-label, and all else single-label.",
        choices=("single-label", "multi-label"),
    )
    label_smoothing: float = redeclared(ClassifySettings, "label_smoothing", hidden=True)
    teacher: str | None = redeclared(ClassifySettings, "teacher", hidden=True)
    unlabelled: tuple[str, ...] = redeclared(ClassifySettings, "unlabelled", hidden=True)
    teacher_weight: float | None = redeclared(ClassifySettings, "teacher_weight", hidden=True)
    temperature: float | None = redeclared(ClassifySettings, "temperature", hidden=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.teacher or self.label_smoothing:
            flag = "--teacher" if self.teacher else "--label-smoothing"
            raise MlxMlmError(f"{flag} is for `mlx-mlm finetune classify`. Use that, or leave it out.")
        if not (self.steps or self.epochs or self.time):
            object.__setattr__(self, "steps", STEPS)


def _reading(settings: FewShotSettings) -> "Reading":
    return dataclasses.replace(classify.TASK.reading(settings), holds_out=False)


def _load() -> type["Task[Any]"]:
    from mlx_mlm.tasks.few_shot.task import FewShot

    return FewShot


# Its result is a classifier like any other.
TASK = TaskSpec(FewShotSettings, _load, reading=_reading, noun="classifier", head=SEQUENCE, recognizes=lambda _: False)
