"""The settings of ``index``, ``search`` and ``eval --task search``. ``--help`` imports this file: keep it light."""

from dataclasses import dataclass

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import Settings, redeclared, setting
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.inference.settings import DEFAULT_EMBEDDER, EvalSettings, InputSettings, model_setting, prompt_text

# The languages that have a stemmer, by their ISO 639-1 codes.
LANGUAGES = {
    **{"ar": "arabic", "da": "danish", "nl": "dutch", "en": "english", "fi": "finnish", "fr": "french"},
    **{"de": "german", "el": "greek", "hu": "hungarian", "it": "italian", "no": "norwegian", "pt": "portuguese"},
    **{"ro": "romanian", "ru": "russian", "es": "spanish", "sv": "swedish", "ta": "tamil", "tr": "turkish"},
}
MODES = ("hybrid", "dense", "lexical")
DEFAULT_INDEX = "search-index"
PASSAGE_TOKENS = 256  # A vector of a longer text matches a query about one part of it less well.


def _language(name: str) -> str:
    name = LANGUAGES.get(name.lower(), name.lower())
    if name not in (*LANGUAGES.values(), "none"):
        raise ValueError(f"it must be one of {', '.join(LANGUAGES.values())}; or none, for any other language")
    return name


@dataclass(frozen=True, kw_only=True)
class RetrievalOptions(Settings):
    """How documents and queries become vectors and words."""

    query_prompt: str | None = setting(
        None, "Search: put this before each query. Default: the model's.", parse=prompt_text, metavar="TEXT"
    )
    document_prompt: str | None = setting(
        None, "Search: put this before each passage. Default: the model's.", parse=prompt_text, metavar="TEXT"
    )
    truncate_dim: int | None = setting(None, "Keep this many numbers of each vector. Default: all.", minimum=1)
    passage_length: int | None = setting(
        None,
        f"Search: cut documents into passages of this many tokens. Default: {PASSAGE_TOKENS}, or the model's length if "
        "lower. `eval` with judgements leaves them whole.",
        minimum=16,
        metavar="TOKENS",
    )
    language: str | None = setting(
        None,
        "Search: the language whose word endings and stop words BM25 ignores, or none. Default: detected.",
        parse=_language,
        metavar="NAME",
    )


@dataclass(frozen=True, kw_only=True)
class SearchEvalOptions(RetrievalOptions):
    """The flags of ``eval`` that only ``--task search`` takes."""

    mode: str | None = setting(
        None, "Search: rank by vectors (dense), by BM25 (lexical) or by both. Default: dense.", choices=MODES
    )


@dataclass(frozen=True, kw_only=True)
class SearchEvalSettings(SearchEvalOptions, EvalSettings):
    model: str = model_setting(DEFAULT_EMBEDDER)


@dataclass(frozen=True, kw_only=True)
class IndexSettings(RetrievalOptions, InputSettings):
    """Every setting of ``index``."""

    model: str | None = redeclared(
        InputSettings, "model", f"The embedder: a Hub id or a folder. Default: the index's, or {DEFAULT_EMBEDDER}."
    )
    data: tuple[str, ...] = redeclared(
        InputSettings, "data", "A file, folder or glob of documents, or - for standard input. Repeat it for more."
    )
    output: str = setting(
        DEFAULT_INDEX,
        "The folder of the index, to make or to update.",
        aliases=("output_dir",),
        metavar="DIR",
        path=True,
    )
    split_by: str = redeclared(
        ReadOptions, "split_by", "What a document is. auto: a file of prose, a message, a row, or a line of a list."
    )
    max_seq_length: int | None = redeclared(InputSettings, "max_seq_length", hidden=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_seq_length:
            raise MlxMlmError("index cuts no text short. To set the size of passages, give --passage-length.")
        if (self.revision or self.subfolder) and not self.model:
            raise MlxMlmError("--revision and --subfolder find a model. Name it with --model.")


@dataclass(frozen=True, kw_only=True)
class RankingOptions(Settings):
    """What may differ between the searches of an open index."""

    top_k: int = setting(10, "How many hits to give for each query.", minimum=1)
    mode: str = setting("hybrid", "Rank by vectors (dense), by BM25 (lexical) or by both.", choices=MODES)
    rerank: str | None = setting(
        None, "Sort the best hits again with this cross-encoder: a Hub id or a folder.", metavar="MODEL", path=True
    )
    rerank_depth: int = setting(50, "How many hits the reranker reads, and never fewer than --top-k.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class SearchSettings(RankingOptions, InputSettings):
    """Every setting of ``search``."""

    index: str = setting(DEFAULT_INDEX, "The folder that `index` wrote.", metavar="DIR", path=True)
    model: str | None = redeclared(
        InputSettings, "model", "Where the index's model is, if it has moved. Any other model is refused."
    )
    data: tuple[str, ...] = redeclared(
        InputSettings, "data", "A file, folder or glob of queries, or - for standard input. Repeat it for more."
    )
    max_seq_length: int | None = redeclared(
        InputSettings, "max_seq_length", "Longer queries are cut to this many tokens. Default: the model's own length."
    )
