"""The settings of ``finetune rerank``."""

from dataclasses import dataclass
from typing import ClassVar

from mlx_mlm.common.settings import redeclared
from mlx_mlm.data.options import LabelledOptions
from mlx_mlm.training.settings.tasks.base import FinetuneSettings


@dataclass(frozen=True, kw_only=True)
class RerankSettings(LabelledOptions, FinetuneSettings):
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


SETTINGS = RerankSettings
