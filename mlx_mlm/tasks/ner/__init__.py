"""``finetune ner``: its settings and its line of ``TASKS``. ``--help`` reads this file, so it imports no MLX."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from mlx_mlm.common.settings import redeclared, setting
from mlx_mlm.data.options import LabelledOptions, ReadOptions, parse_offsets
from mlx_mlm.inference.settings import InputSettings
from mlx_mlm.pretrained.families.base import TOKEN, gives_one_score
from mlx_mlm.tasks.settings import FinetuneSettings, StudentSettings
from mlx_mlm.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from mlx_mlm.data.labelled.reading import Reading
    from mlx_mlm.tasks.base import Task


@dataclass(frozen=True, kw_only=True)
class NerSettings(StudentSettings):
    """Learn to find named entities, from tagged words or from texts with spans."""

    command: ClassVar[str] = "finetune ner"

    output: str = redeclared(FinetuneSettings, "output", default="weights/tagger")
    split_by: str = redeclared(FinetuneSettings, "split_by", hidden=True)
    max_seq_length: int | None = redeclared(
        FinetuneSettings,
        "max_seq_length",
        "Longer texts are read in overlapping windows of this many tokens. Default: 512, or the model's limit.",
    )
    text_field: str | None = redeclared(
        ReadOptions, "text_field", "The column of the words or text: a name, or a number from 1. Default: the usual."
    )
    label_field: str | None = redeclared(
        LabelledOptions, "label_field", "The column of the tags or spans. Default: the usual, or the obvious one."
    )
    tag_names: str | None = setting(
        None, "What tags that are numbers mean, from 0 up. Default: what the file says.", metavar="O,B-PER,..."
    )
    offsets: str | None = setting(
        None,
        "What the offsets of spans count: characters, utf-16 or bytes. Add ,inclusive or ,from-1; and ,crlf or ,lf "
        "if a line end counts as two or one. Default: characters, unless only another way fits the text.",
        parse=parse_offsets,
        metavar="UNIT,...",
    )


def _reading(settings: NerSettings) -> "Reading":
    from mlx_mlm.tasks.ner.reading import reading

    return reading(settings)


def _load() -> type["Task[Any]"]:
    from mlx_mlm.tasks.ner.task import Ner

    return Ner


TASK = TaskSpec(
    NerSettings,
    _load,
    reading=_reading,
    noun="tagger",
    head=TOKEN,
    # A model with one score for each token is an ELECTRA discriminator.
    recognizes=lambda saved: not gives_one_score(saved.config_keys),
    predict_settings=InputSettings,
    eval_settings=("label_field", "tag_names", "offsets", "annotator"),
)
