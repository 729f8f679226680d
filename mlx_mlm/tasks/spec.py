"""What is known of a task before its code is imported. ``--help`` reads this file, so it imports nothing heavy."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mlx_mlm.inference.settings import InputSettings
from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.pretrained.families.base import Family, Head, Keys
from mlx_mlm.tasks.settings import RunSettings

if TYPE_CHECKING:
    from mlx_mlm.data.labelled.reading import Reading
    from mlx_mlm.tasks.base import Task


class SavedModel(NamedTuple):
    """What is known of a checkpoint before its weights are read."""

    name: str
    folder: Path
    config: EncoderConfig
    config_keys: Keys


def _no_examples(settings: RunSettings) -> "Reading":
    raise NotImplementedError("Only a fine-tuning task reads labelled examples.")


@dataclass(frozen=True)
class TaskSpec:
    """One line of ``TASKS``: all that must be known about a task before MLX is imported."""

    settings: type[RunSettings]
    load: Callable[[], type["Task[Any]"]]  # imports the task's code

    # The rest is for fine-tuning tasks.
    noun: str = ""  # what the trained model is called, such as "classifier"
    head: str | None = None  # the name of its head
    reading: Callable[[Any], "Reading"] = _no_examples  # how it reads its data, given its settings
    # For a head that the families do not define: its layers and tensor names in a family, or None if it has none there.
    define_head: Callable[[Family], Head | None] | None = None
    recognizes: Callable[[SavedModel], bool] = lambda saved: True  # whether a checkpoint with that head is this task's
    predict_settings: type[InputSettings] | None = None  # its flags for ``predict``; None if it does not predict
    eval_settings: tuple[str, ...] = ()  # the names of its own ``settings`` that ``eval`` also takes
    model_settings: tuple[str, ...] = ()  # those that play no part in reading. ``inspect`` takes all the others.

    @property
    def reads_labels(self) -> bool:
        return self.reading is not _no_examples
