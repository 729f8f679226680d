"""``finetune generate``: its settings and its line of ``TASKS``. ``--help`` reads this file, so it imports no MLX."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from mlx_mlm.common.settings import redeclared, setting
from mlx_mlm.data.options import LabelledOptions
from mlx_mlm.inference.settings import DEFAULT_WRITER
from mlx_mlm.pretrained.families.base import MASKED_LM
from mlx_mlm.pretrained.generation_kind import knows_pairs
from mlx_mlm.tasks.settings import FinetuneSettings
from mlx_mlm.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from mlx_mlm.data.labelled.reading import Reading
    from mlx_mlm.tasks.base import Task

TARGET_TOKENS = 256  # the most that a target keeps by default


@dataclass(frozen=True, kw_only=True)
class WriterSettings(FinetuneSettings):
    """Learn to write a target text for a source text, such as a summary or a translation."""

    command: ClassVar[str] = "finetune generate"

    model: str = redeclared(FinetuneSettings, "model", default=DEFAULT_WRITER)
    output: str = redeclared(FinetuneSettings, "output", default="weights/writer")
    split_by: str = redeclared(FinetuneSettings, "split_by", hidden=True)
    text_field: str | None = redeclared(
        LabelledOptions, "text_field", "The column of the source. Default: source, input or the like."
    )
    label_field: str | None = redeclared(
        LabelledOptions, "label_field", "The column of the target. Default: target, output or the like."
    )
    max_seq_length: int | None = redeclared(
        FinetuneSettings,
        "max_seq_length",
        "Longer sources are cut to this many tokens. Default: 512, or the model's limit.",
    )
    max_target_length: int | None = setting(
        None,
        "Longer targets are cut to this many tokens, and the model writes no more. "
        f"Default: enough for the longest, up to {TARGET_TOKENS}; in eval, the model's own limit.",
        minimum=3,
        group="Data",
    )
    label_smoothing: float = redeclared(
        FinetuneSettings, "label_smoothing", "The share of each target token spread over the vocabulary."
    )


def _reading(settings: WriterSettings) -> "Reading":
    from mlx_mlm.tasks.generate.reading import reading

    return reading(settings)


def _load() -> type["Task[Any]"]:
    from mlx_mlm.tasks.generate.task import Generate

    return Generate


TASK = TaskSpec(
    WriterSettings,
    _load,
    reading=_reading,
    noun="model that writes text",
    head=MASKED_LM,
    recognizes=lambda saved: knows_pairs(saved.config_keys),
    eval_settings=("label_field", "max_target_length"),
    model_settings=("max_target_length",),
)
