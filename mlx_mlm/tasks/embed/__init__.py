"""``finetune embed``: its settings and its line of ``TASKS``. ``--help`` reads this file, so it imports no MLX."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import declarations, redeclared, setting
from mlx_mlm.data.options import SimilarityOptions
from mlx_mlm.inference.settings import PoolingOptions
from mlx_mlm.pretrained.families.base import ENCODER
from mlx_mlm.tasks.settings import FinetuneSettings, StudentSettings
from mlx_mlm.tasks.spec import SavedModel, TaskSpec

if TYPE_CHECKING:
    from mlx_mlm.data.labelled.reading import Reading
    from mlx_mlm.tasks.base import Task


def _sizes(text: str) -> str:
    """The widths in "256,64", the largest first."""
    parts = [part.strip() for part in text.split(",")]
    if len(parts) > 32 or not all(part.isdecimal() and int(part) for part in parts):
        raise ValueError("give up to 32 widths with commas between them, such as 256,128,64")
    return ",".join(map(str, sorted(set(map(int, parts)), reverse=True)))


@dataclass(frozen=True, kw_only=True)
class EmbedderSettings(PoolingOptions, SimilarityOptions, FinetuneSettings):
    """Learn vectors for texts: from pairs that belong together, from scored pairs, or from plain text."""

    command: ClassVar[str] = "finetune embed"

    output: str = redeclared(FinetuneSettings, "output", default="weights/embedder")
    max_seq_length: int | None = redeclared(
        FinetuneSettings,
        "max_seq_length",
        "Texts are cut to this many tokens, by the result too. Default: the model's own length, or else up to 512.",
    )
    batch_size: int = redeclared(
        FinetuneSettings, "batch_size", "Examples in each step, which are each other's negatives.", default=32
    )
    label_smoothing: float = redeclared(
        FinetuneSettings, "label_smoothing", "The share of each target spread over the negatives."
    )
    normalize: bool | None = redeclared(
        PoolingOptions,
        "normalize",
        "The result's vectors have length 1, before any --truncate-dim. Default: as the model's have, or else yes.",
    )
    truncate_dim: int | None = redeclared(
        PoolingOptions, "truncate_dim", "Use only this many numbers of each vector. Default: as the model does."
    )
    matryoshka: str | None = setting(
        None,
        "Also train the first numbers of each vector to work alone, at these widths, such as 256,128,64.",
        aliases=("matryoshka_dims",),
        parse=_sizes,
        joined=True,
        metavar="WIDTHS",
        group=PoolingOptions.group,
    )
    query_prompt: str | None = redeclared(PoolingOptions, "prompt", "A prompt for anchors alone, kept as 'query'.")
    document_prompt: str | None = redeclared(
        PoolingOptions, "prompt", "A prompt for positives and negatives alone, kept as 'document'."
    )
    hard_negatives: int = setting(8, "The most hard negatives to use of each example.", minimum=0, maximum=1000)
    temperature: float = setting(0.05, "The contrastive losses divide cosines by this.", minimum=1e-4)


@dataclass(frozen=True, kw_only=True)
class EmbedStudentSettings(EmbedderSettings, StudentSettings):
    __doc__ = EmbedderSettings.__doc__

    temperature: float = redeclared(EmbedderSettings, "temperature", group=FinetuneSettings.group)
    teacher_weight: float | None = redeclared(StudentSettings, "teacher_weight", hidden=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.teacher:
            return
        if self.teacher_weight not in (None, 1) or self.loss or self.label_smoothing:
            raise MlxMlmError(
                "With --teacher, an embedder learns only the teacher's vectors. "
                "Leave out --teacher-weight, --loss and --label-smoothing."
            )
        object.__setattr__(self, "teacher_weight", 1.0)


def _has_recipe(saved: SavedModel) -> bool:
    from mlx_mlm.pretrained.sentence_files import SentenceFiles

    return SentenceFiles(saved.name, saved.folder).recipe(saved.config.max_length) is not None


def _reading(settings: EmbedderSettings) -> "Reading":
    from mlx_mlm.tasks.embed.reading import reading

    return reading(settings)


def _load() -> type["Task[Any]"]:
    from mlx_mlm.tasks.embed.student import EmbedStudent

    return EmbedStudent


TASK = TaskSpec(
    EmbedStudentSettings,
    _load,
    reading=_reading,
    noun="embedder",
    head=ENCODER,
    recognizes=_has_recipe,
    eval_settings=("pair_field", "label_field", "annotator", "negative_field", "truncate_dim"),
    model_settings=(
        *declarations(PoolingOptions),
        "query_prompt",
        "document_prompt",
        "hard_negatives",
        "temperature",
        "matryoshka",
    ),
)
