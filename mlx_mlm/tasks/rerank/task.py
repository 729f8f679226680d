"""Training a reranker (a cross-encoder), and sorting passages with it."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.files import File, Notes, printable
from mlx_mlm.data.labelled.examples import Example, Labelled, PieceEncoder
from mlx_mlm.data.labelled.reading import Item
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.inputs import Input, Texts, table_inputs
from mlx_mlm.objectives.base import Objective
from mlx_mlm.objectives.metrics import ranking
from mlx_mlm.pretrained.cross_encoder import score_function
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.tasks.base import SHOWN, Result, Wording
from mlx_mlm.tasks.classify.task import ManyLabels, logits_of, sigmoid, single_text, text_logits
from mlx_mlm.tasks.rerank import RerankPredictSettings, RerankSettings
from mlx_mlm.tasks.rerank.reading import passage_columns
from mlx_mlm.tasks.teaching import Student

logger = logging.getLogger(__name__)


class Reranking(ManyLabels):
    """Binary cross-entropy. A target is a query's number and the passage's relevance, from 0 to 1."""

    selection_metrics = ("map",)

    def target_row(self, target: tuple[int, float], row: np.ndarray) -> None:
        row[0] = target[1]

    def prediction(self, scores: np.ndarray) -> float:
        return float(scores[0])

    def confidence(self, scores: np.ndarray, target: Any) -> float:
        return 0.0  # A ranking has no classes.

    def measure(self, predicted: list[Any], expected: list[Any]) -> dict[str, float]:
        queries, relevance = np.array(expected).T
        return ranking(queries, np.array(predicted), relevance > 0)


@dataclass(frozen=True, kw_only=True)
class Passage(Result):
    """``rank`` counts from 1 within a query, and ``index`` from 0 through the inputs."""

    query: str
    text: str
    rank: int
    index: int
    score: float
    logit: float

    def lines(self) -> Iterator[str]:
        if self.rank == 1:
            yield printable(self.query, SHOWN)
        yield f"{self.rank:4}. {self.score:8.4f}  {printable(self.text, SHOWN)}"

    def columns(self) -> dict[str, Any]:
        return {"_rank": self.rank, "_score": self.score}


class Rerank(Student[RerankSettings]):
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

    def starting_model(self) -> Pretrained:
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
        if not training and not any(len(relevances) > 1 for relevances in kinds.values()):
            logger.warning("No held-out query has both a relevant and an irrelevant passage, so none can be ranked.")
            return []
        numbers = {query: number for number, query in enumerate(kinds)}
        max_relevance = max(1, *(item.value for item in items))
        encode = PieceEncoder(pretrained.tokenizer, self.settings.max_seq_length, pretrained.prompts.prompt())
        pieces = encode([item.texts for item in items])
        encode.warn()
        return [
            Example((piece,), (numbers[item.texts[0]], item.value / max_relevance))
            for piece, item in zip(pieces, items, strict=True)
        ]

    def unlabelled_items(self, file: File, line: int, texts: Texts) -> Iterator[Item]:
        if len(texts) < 2:
            raise file.error(line, "a reranker learns from a query and a passage. Give --unlabelled a column of each.")
        yield Item(file, line, texts, 0.0)

    def soft_targets(
        self, teacher: "Rerank", forward: Forward, items: Sequence[Item], examples: Sequence[Example]
    ) -> Iterator[np.ndarray]:
        for _, logits in text_logits(forward, (item.texts for item in items), teacher.settings.max_seq_length):
            yield sigmoid(logits[None] / self.temperature)

    def objective(self, pretrained: Pretrained, data: Labelled) -> Objective:
        return Reranking(pretrained.model, self.settings.label_smoothing)

    def describe(self) -> str:
        return "scoring passages"

    @classmethod
    def read_inputs(cls, file: File, notes: Notes, settings: RerankPredictSettings) -> Iterator[Input]:
        fields = (settings.text_field, settings.pair_field)
        with_query = settings.query is None
        return table_inputs(file, notes, settings, lambda table: passage_columns(table, *fields, with_query=with_query))

    @classmethod
    def has_text(cls, texts: Texts) -> bool:
        return bool(texts[-1].strip())

    @classmethod
    def predict_in_order(
        cls, pretrained: Pretrained, inputs: Iterable[Texts], settings: RerankPredictSettings
    ) -> list[Passage]:
        if settings.top_k:
            logger.warning("--output keeps every row, so --top-k plays no part. Filter the file by its ranks.")
        ranked = cls.predict(pretrained, inputs, replace(settings, top_k=None))
        counts = Counter[str]()
        results = []
        for passage in sorted(ranked, key=lambda each: not each.text.strip()):  # An empty row must take no one's rank.
            counts[passage.query] += 1
            results.append(replace(passage, rank=counts[passage.query]))
        return sorted(results, key=lambda each: each.index)

    @classmethod
    def predict(
        cls, pretrained: Pretrained, inputs: Iterable[Texts], settings: RerankPredictSettings
    ) -> Iterator[Passage]:
        """Each query's passages, the best first. The queries keep the order in which they first come."""
        query = settings.query
        if len(pretrained.labels) > 1:
            raise MlxMlmError(
                f"--query needs a model that gives one score, and {pretrained.name} has {len(pretrained.labels)} "
                "labels. To classify pairs, give --pair; to make a reranker, use `mlx-mlm finetune rerank`."
            )
        pairs = list(inputs) if query is None else [(query, single_text(texts, "--query")) for texts in inputs]
        if any(len(texts) < 2 for texts in pairs):
            raise MlxMlmError(f"{pretrained.name} scores passages for a query. Give one with --query TEXT.")
        activation = score_function(pretrained)
        groups: dict[str, list[tuple[float, int, str]]] = {}
        for index, (texts, logits) in enumerate(logits_of(pretrained, pairs, settings)):
            groups.setdefault(texts[0], []).append((-float(logits[0]), index, texts[1]))
        for query_text, found in groups.items():
            for place, (negated, index, text) in enumerate(sorted(found)[: settings.top_k], 1):
                score = float(activation(-negated))
                yield Passage(query=query_text, text=text, rank=place, index=index, score=score, logit=-negated)
