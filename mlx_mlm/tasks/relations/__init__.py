"""``finetune relations``: its settings and its line of ``TASKS``. ``--help`` reads this file, so it imports no MLX."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from mlx_mlm.common.settings import RELATIONS_KEY, Settings, declarations, redeclared, setting
from mlx_mlm.data.options import LabelledOptions
from mlx_mlm.inference.settings import InputSettings
from mlx_mlm.pretrained.families.base import SEQUENCE
from mlx_mlm.tasks.ner import NerSettings
from mlx_mlm.tasks.settings import FinetuneSettings, PairInputSettings, StudentSettings
from mlx_mlm.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from mlx_mlm.data.labelled.reading import Reading
    from mlx_mlm.tasks.base import Task


@dataclass(frozen=True, kw_only=True)
class RelationOptions(Settings):
    """The flags that ``finetune relations``, ``predict`` and ``eval`` share."""

    group = "Relations"

    none_label: str | None = setting(
        None,
        "The label that means no relation. Default: as in training, or no_relation, none, other or the like.",
        parse=str,
        metavar="LABEL",
    )
    sentences: int | None = setting(
        None,
        "Pair the entities of a document within this many sentences. Default: as in training, or 1.",
        minimum=1,
        maximum=100,
    )
    offsets: str | None = redeclared(NerSettings, "offsets")


@dataclass(frozen=True, kw_only=True)
class RelationSettings(RelationOptions, StudentSettings):
    """Learn how two entities of a text are related, from offsets, brat or marked text."""

    command: ClassVar[str] = "finetune relations"

    output: str = redeclared(FinetuneSettings, "output", default="weights/relations")
    split_by: str = redeclared(FinetuneSettings, "split_by", hidden=True)
    label_field: str | None = redeclared(
        LabelledOptions, "label_field", "The column of the relation, or of a list of them. Default: the usual."
    )


@dataclass(frozen=True, kw_only=True)
class RelationPredictSettings(RelationOptions, InputSettings):
    top_k: int | None = redeclared(PairInputSettings, "top_k")
    tagger: str | None = setting(
        None, "Find the entities of each text with this model.", metavar="MODEL", path=True, group=RelationOptions.group
    )


def _reading(settings: RelationSettings) -> "Reading":
    from mlx_mlm.tasks.relations.reading import reading

    return reading(settings)


def _load() -> type["Task[Any]"]:
    from mlx_mlm.tasks.relations.task import Relations

    return Relations


TASK = TaskSpec(
    RelationSettings,
    _load,
    reading=_reading,
    noun="relation extractor",
    head=SEQUENCE,
    recognizes=lambda saved: RELATIONS_KEY in saved.config_keys,
    predict_settings=RelationPredictSettings,
    eval_settings=("label_field", "annotator", *declarations(RelationOptions)),
)
