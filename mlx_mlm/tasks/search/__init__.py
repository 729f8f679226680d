"""``finetune search``: its settings and its line of ``TASKS``. ``--help`` reads this file, so it imports no MLX."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import redeclared, setting
from mlx_mlm.inference.settings import DEFAULT_EMBEDDER, PoolingOptions, prompt_text
from mlx_mlm.pretrained.families.base import ENCODER
from mlx_mlm.retrieval.settings import IndexSettings, RetrievalOptions
from mlx_mlm.tasks.embed import EmbedderSettings
from mlx_mlm.tasks.settings import FinetuneSettings
from mlx_mlm.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from mlx_mlm.tasks.base import Task

EPOCHS = 2
MAX_PASSAGES, MAX_QUERIES = 5_000, 10_000  # These keep a run on any collection near ten minutes of two cores.
GENERATED_QUERIES = 3


@dataclass(frozen=True, kw_only=True)
class SearchTuningSettings(PoolingOptions, RetrievalOptions, FinetuneSettings):
    """Adapt an embedder to search your documents. It needs no queries and no labels."""

    command: ClassVar[str] = "finetune search"
    group = "Task"

    model: str = redeclared(FinetuneSettings, "model", "An embedder: a Hub id or a folder.", default=DEFAULT_EMBEDDER)
    data: tuple[str, ...] = redeclared(IndexSettings, "data")
    split_by: str = redeclared(IndexSettings, "split_by")
    output: str = redeclared(FinetuneSettings, "output", default="weights/search")
    valid_data: tuple[str, ...] = redeclared(
        FinetuneSettings, "valid_data", "Other documents to take the held-out queries from."
    )
    valid_fraction: float | None = redeclared(
        FinetuneSettings,
        "valid_fraction",
        "The share of the sentences to hold out as queries, one a passage at most; 0: none. Default: 10%, up to 500.",
    )
    max_seq_length: int | None = redeclared(EmbedderSettings, "max_seq_length")
    epochs: float | None = redeclared(
        FinetuneSettings, "epochs", f"Train for this many passes over the queries. Default: {EPOCHS}."
    )
    batch_size: int = redeclared(FinetuneSettings, "batch_size", "Queries in each optimizer step.", default=32)
    warmup: float = redeclared(
        FinetuneSettings,
        "warmup",
        "The length of the warm-up: a share of the run, or if 1 or more, a number of steps.",
        default=0.1,
    )
    dropout: float = redeclared(FinetuneSettings, "dropout", default=0.0)
    seed: int = redeclared(FinetuneSettings, "seed", "Decides the order of the queries, and what a generator writes.")

    normalize: bool | None = redeclared(EmbedderSettings, "normalize")
    truncate_dim: int | None = redeclared(EmbedderSettings, "truncate_dim")
    query_prompt: str | None = redeclared(PoolingOptions, "prompt", "A prompt for queries alone, kept as 'query'.")
    document_prompt: str | None = redeclared(
        PoolingOptions, "prompt", "A prompt for passages alone, kept as 'document'."
    )
    passage_length: int | None = redeclared(
        RetrievalOptions,
        "passage_length",
        "Cut documents into passages of this many tokens, as `index` does.",
        group=group,
    )
    language: str | None = redeclared(
        RetrievalOptions,
        "language",
        "The language of BM25's word endings and stop words, or none. Default: detected.",
        group=group,
    )
    max_passages: int | None = setting(
        None, f"Train on a sample of this many passages. Default: {MAX_PASSAGES:,}, or what suits --time.", minimum=2
    )
    max_queries: int | None = setting(
        None,
        f"Train on this many queries at most: the first few of each passage. Default: {MAX_QUERIES:,}, or more to "
        "suit --time, --max-passages or --queries-per-passage.",
        minimum=1,
    )
    generator: str | None = setting(
        None, "A T5 that writes the queries, in place of titles and sentences.", metavar="MODEL", path=True
    )
    generator_prompt: str | None = setting(
        None,
        "Put this before each passage that the generator reads, such as 'Write a question about this text: '.",
        parse=prompt_text,
        metavar="TEXT",
    )
    queries_per_passage: int | None = setting(
        None,
        f"The most queries to make from a passage. Default: one a sentence, or {GENERATED_QUERIES} from a generator.",
        minimum=1,
        maximum=100,
    )
    teacher: str | None = setting(
        None, "A cross-encoder that judges which passages answer a query, in place of BM25.", metavar="MODEL", path=True
    )
    hard_negatives: int = setting(8, "The most hard negatives to mine for each query.", minimum=0, maximum=100)
    embedding_rate: float = setting(
        10.0, "The word embeddings learn at this many times --learning-rate.", above=0, maximum=1000, group="Optimizer"
    )
    weight: float = setting(
        1.0, "The share of the trained weights in the result. The rest is the starting model's.", above=0, maximum=1
    )

    # These are for labelled data.
    label_smoothing: float = redeclared(FinetuneSettings, "label_smoothing", hidden=True)
    annotator: str | None = redeclared(FinetuneSettings, "annotator", hidden=True)
    data_checks: bool = redeclared(FinetuneSettings, "data_checks", hidden=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.steps or self.time or self.epochs):
            object.__setattr__(self, "epochs", float(EPOCHS))
        if self.generator_prompt and not self.generator:
            raise MlxMlmError("--generator-prompt is for a T5 that writes queries. Name one with --generator.")
        if self.label_smoothing or self.annotator:
            flag = "--annotator" if self.annotator else "--label-smoothing"
            raise MlxMlmError(f"{flag} is for labels, and `finetune search` reads none. Leave it out.")

    @property
    def trained_shares(self) -> tuple[float, ...]:
        return self.weight, self.weight / 2


def _load() -> type["Task[Any]"]:
    from mlx_mlm.tasks.search.task import SearchTuning

    return SearchTuning


# Its result is an embedder like any other.
TASK = TaskSpec(SearchTuningSettings, _load, noun="embedder", head=ENCODER, recognizes=lambda saved: False)
