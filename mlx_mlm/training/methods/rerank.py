"""``finetune rerank``."""

import logging
from collections.abc import Iterable, Sequence

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.labelled.examples import Example, Labelled
from mlx_mlm.data.labelled.pieces import PieceEncoder
from mlx_mlm.data.labelled.rankings import judged_passages
from mlx_mlm.data.labelled.reading import Item
from mlx_mlm.data.readers.files import File, Notes
from mlx_mlm.objectives.base import Objective
from mlx_mlm.objectives.reranking import Reranking
from mlx_mlm.pretrained.families.base import SEQUENCE
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.training.methods.base import Wording
from mlx_mlm.training.methods.finetuning import Finetuning
from mlx_mlm.training.settings.tasks.rerank import RerankSettings

logger = logging.getLogger(__name__)


class Rerank(Finetuning[RerankSettings]):
    head = SEQUENCE
    wording = Wording(
        name="fine-tuning as a reranker",
        pipeline_tag="text-ranking",
        python=("from sentence_transformers import CrossEncoder", "", 'model = CrossEncoder("path/to/this/folder")'),
        command="mlx-mlm predict --model {} --query 'A question?' 'One passage.' 'Another passage.'",
        library="sentence-transformers",
        text="pair",
        row="pair",
        best="the best held-out MAP",
    )

    def read_file(self, file: File, notes: Notes) -> Iterable[Item]:
        return judged_passages(file, notes, self.settings)

    def group(self, item: Item) -> object:
        return item.texts[0]

    def starting_model(self) -> Pretrained:
        if len({item.value for item in self.items.given}) < 2:
            raise MlxMlmError(
                "Every training pair is equally relevant, and a reranker needs bad passages too. "
                "Add some, or use `mlx-mlm finetune embed`, which finds its own."
            )
        pretrained = self.load(("relevance",))
        pretrained.config_keys.pop("problem_type", None)
        return pretrained

    def trained_model(self) -> Pretrained:
        pretrained = super().trained_model()
        if len(pretrained.labels) > 1:
            raise MlxMlmError(f"A reranker gives one score, and {pretrained.name} has several. Give --task classify.")
        return pretrained

    def examples(self, pretrained: Pretrained, items: Sequence[Item], *, training: bool) -> list[Example]:
        assert self.settings.max_seq_length
        kinds: dict[str, set[bool]] = {}
        for item in items:
            kinds.setdefault(item.texts[0], set()).add(item.value > 0)
        if not training and not any(len(own) > 1 for own in kinds.values()):
            logger.warning("No held-out query has both a relevant and an irrelevant passage, so none can be ranked.")
            return []
        numbers, top = {query: number for number, query in enumerate(kinds)}, max(1, *(item.value for item in items))
        encode = PieceEncoder(pretrained.tokenizer, self.settings.max_seq_length)
        pieces = encode([item.texts for item in items])
        encode.warn()
        return [
            Example((piece,), (numbers[item.texts[0]], item.value / top))
            for piece, item in zip(pieces, items, strict=True)
        ]

    def objective(self, pretrained: Pretrained, data: Labelled) -> Objective:
        return Reranking(pretrained.model, self.settings.label_smoothing)

    def describe(self) -> str:
        return "scoring passages"


METHOD = Rerank
