"""``finetune rerank``: its settings and its line of ``TASKS``. ``--help`` reads this file, so it imports no MLX."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from mlx_mlm.common.settings import redeclared, setting
from mlx_mlm.data.options import LabelledOptions, PassageOptions
from mlx_mlm.pretrained.families.base import SEQUENCE, gives_one_score
from mlx_mlm.tasks.settings import FinetuneSettings, PairInputSettings, StudentSettings
from mlx_mlm.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from mlx_mlm.data.labelled.reading import Reading
    from mlx_mlm.tasks.base import Task


@dataclass(frozen=True, kw_only=True)
class RerankSettings(PassageOptions, StudentSettings):
    """Learn how well a passage answers a query, reading the two together."""

    command: ClassVar[str] = "finetune rerank"

    output: str = redeclared(FinetuneSettings, "output", default="weights/reranker")
    split_by: str = redeclared(FinetuneSettings, "split_by", hidden=True)
    text_field: str | None = redeclared(
        LabelledOptions, "text_field", "The column of the query. Default: query, or the obvious one."
    )
    pair_field: str | None = redeclared(
        LabelledOptions, "pair_field", "The column of the passage. Default: passage, or the obvious one."
    )
    label_field: str | None = redeclared(
        LabelledOptions, "label_field", "The column of the relevance. Default: label, or the obvious one."
    )


@dataclass(frozen=True, kw_only=True)
class RerankPredictSettings(PairInputSettings):
    query: str | None = setting(None, "A reranker: sort the texts by how well they answer this.", metavar="TEXT")


def _reading(settings: RerankSettings) -> "Reading":
    from mlx_mlm.tasks.rerank.reading import reading

    return reading(settings)


def _load() -> type["Task[Any]"]:
    from mlx_mlm.tasks.rerank.task import Rerank

    return Rerank


TASK = TaskSpec(
    RerankSettings,
    _load,
    reading=_reading,
    noun="reranker",
    head=SEQUENCE,
    recognizes=lambda saved: gives_one_score(saved.config_keys),
    predict_settings=RerankPredictSettings,
    eval_settings=("pair_field", "label_field", "annotator", "negative_field"),
)
