"""The settings of the inference commands. ``--help`` imports this file: keep it light."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import DEFAULT_MODEL, Settings, redeclared, setting
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.pretrained.model_names import LocationSettings
from mlx_mlm.pretrained.settings import POOLINGS, Recipe

if TYPE_CHECKING:
    from mlx_mlm.pretrained.loading import Pretrained

DEFAULT_LENGTH = 512
MAX_BEAMS = 1024
MAX_WRITING_BEAMS = 256  # They share one cache, so the cost of attention grows with the square of their number.
MAX_PIECES = 64  # of one fill
GAP_PIECES = 20  # the default for T5
METHODS = ("pll", "pll-word-l2r", "aul", "aula", "crows")
PSEUDO_LIKELIHOODS = METHODS[:2]  # the methods that have a pseudo-perplexity
DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_WRITER = "google/flan-t5-small"
NEW_TOKENS = 64  # that are written, unless the checkpoint or a flag gives another number
DIFFUSION_BLOCK = 32  # masks that are filled before any to their right


def model_setting(default: str | None = DEFAULT_MODEL) -> Any:
    return setting(default, "A Hub id or a folder.", aliases=("model_name_or_path",), metavar="MODEL", path=True)


@dataclass(frozen=True, kw_only=True)
class DtypeSettings(Settings):
    dtype: str = setting(
        "float32",
        "The dtype of the matrix products. 16 bits are meant for a GPU. Results are float32 either way.",
        choices=("float32", "float16", "bfloat16"),
    )


@dataclass(frozen=True, kw_only=True)
class PrecisionSettings(DtypeSettings):
    quantize: int | None = setting(
        None, "Run the layers in this many bits. On a Linux CPU it is about twice as fast.", choices=(8,)
    )


def length_within(wanted: int | None, limit: int) -> int:
    """Check ``--max-seq-length`` against the model's ``limit``, which is also the default."""
    if wanted and wanted > limit:
        raise MlxMlmError(f"--max-seq-length is {wanted}, but the model reads at most {limit} tokens.")
    return wanted or limit


@dataclass(frozen=True, kw_only=True)
class CorpusSettings(ReadOptions):
    """The settings of commands that run a model over a corpus."""

    needs_data: ClassVar[bool] = True

    data: tuple[str, ...] = setting(
        (),
        "A file, folder or glob of text, or - for standard input. Repeat it for more.",
        aliases=("train_file",),
        metavar="PATH",
        path=True,
    )
    max_seq_length: int | None = setting(
        None,
        f"Tokens in a row; longer documents are split. Default: {DEFAULT_LENGTH}, or the model's limit if lower.",
        minimum=4,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.needs_data and not self.data:
            raise MlxMlmError("Say which text to use, with --data PATH.")

    def row_length(self, limit: int) -> int:
        """The row length for a model that reads at most ``limit`` tokens."""
        return length_within(self.max_seq_length or min(DEFAULT_LENGTH, limit), limit)


@dataclass(frozen=True, kw_only=True)
class BatchSettings(Settings):
    batch_size: int | None = setting(
        None,
        "Rows computed at once. It changes speed and memory, not the result.",
        aliases=("per_device_eval_batch_size",),
        minimum=1,
    )


@dataclass(frozen=True, kw_only=True)
class EvalSettings(LocationSettings, PrecisionSettings, BatchSettings, CorpusSettings):
    """Every setting of ``evaluate``."""

    model: str = model_setting()


@dataclass(frozen=True, kw_only=True)
class MistakeOptions(Settings):
    mistakes: int = setting(10, "A classifier or a tagger: list this many of its most confident mistakes.", minimum=0)


@dataclass(frozen=True, kw_only=True)
class GeneralOptions(Settings):
    group = "Reports"

    general: bool = setting(True, "Measure the change on general text too, to show what was forgotten.")
    general_data: tuple[str, ...] = setting(
        (),
        "That general text. Repeat it for more. Default: a built-in sample of English.",
        metavar="PATH",
        path=True,
    )


@dataclass(frozen=True, kw_only=True)
class CompareSettings(LocationSettings, GeneralOptions, BatchSettings, CorpusSettings):
    """Every setting of ``compare``."""

    words: int = setting(10, "How many words to list as gained, and as lost.", minimum=0)
    min_count: int = setting(5, "List only words that were masked at least this often.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class MergeSettings(LocationSettings, BatchSettings, CorpusSettings):
    """Every setting of ``merge``."""

    needs_data: ClassVar[bool] = False

    data: tuple[str, ...] = redeclared(
        CorpusSettings, "data", "Held-out text on which to choose the weight. Repeat it: each counts equally."
    )
    weight: float | None = setting(
        None, "B's share. Default: the tenth with the lowest loss on --data, or else 0.5.", minimum=0, maximum=1
    )
    output: str = setting("weights/merged", "The folder to write.", aliases=("output_dir",), metavar="DIR", path=True)
    overwrite: bool = setting(False, "Replace a model that mlx-mlm wrote there.")


@dataclass(frozen=True, kw_only=True)
class FillMaskSettings(LocationSettings, PrecisionSettings):
    model: str = model_setting()
    top_k: int = setting(5, "How many fills to give for each mask.", aliases=("top_k",), minimum=1)
    target: tuple[str, ...] = setting(
        (), "Score this word or phrase, in place of the likeliest fills. Repeat it for more.", metavar="WORD"
    )
    joint: bool = setting(False, "Rank whole sentences, so that the fills of several masks agree.")
    max_pieces: int | None = setting(
        None,
        f"Let a mask become a whole word of up to this many tokens. With T5, any text.  [default: 1; T5: {GAP_PIECES}]",
        minimum=1,
        maximum=MAX_PIECES,
    )
    beams: int = setting(
        16,
        "Candidates that a search keeps at each step, and never fewer than --top-k.",
        aliases=("num_beams",),
        minimum=1,
        maximum=MAX_BEAMS,
    )

    @property
    def count(self) -> int:
        """How many results a search gives: ``top_k``, or more if there are more targets."""
        return max(self.top_k, len(self.target))

    @property
    def width(self) -> int:
        """How many beams a search keeps."""
        return max(self.beams, self.count)


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(LocationSettings, PrecisionSettings, ReadOptions):
    """Every setting of ``score`` and ``score_pairs``."""

    model: str = model_setting()
    data: tuple[str, ...] = setting(
        (),
        "A file, folder or glob of texts to score, or - for standard input. Repeat it for more.",
        metavar="PATH",
        path=True,
    )
    pairs: tuple[str, ...] = setting(
        (),
        "Minimal pairs: BLiMP, CrowS-Pairs, or two columns with the better text first. Repeat it for more.",
        metavar="FILE",
        path=True,
    )
    method: str = setting(
        "pll",
        "pll masks each token in turn, pll-word-l2r the rest of its word too, and crows only the tokens that a pair "
        "shares. aul masks nothing, and aula weighs its tokens by attention.",
        choices=METHODS,
    )
    per_token: bool = setting(False, "Give each token's score too.")
    max_seq_length: int | None = setting(
        None, "Tokens that the model sees at once; longer texts go through windows. Default: its limit.", minimum=4
    )

    def check_input(self, *, texts: bool, pairs: bool) -> None:
        """Allow only one kind of input. ``texts`` and ``pairs`` say whether any were given directly."""
        kinds = {"texts": texts, "--data": self.data, "--pairs": pairs or self.pairs}
        given = [name for name, value in kinds.items() if value]
        if len(given) > 1:
            raise MlxMlmError(f"Give either {given[0]} or {given[1]}, not both.")
        if self.method == "crows" and given != ["--pairs"]:
            raise MlxMlmError(
                "--method crows scores the tokens that two texts share. Give --pairs FILE, or choose --method pll."
            )
        if self.text_field and given == ["--pairs"]:
            raise MlxMlmError("--text-field is for --data. In a file of pairs, name the columns good and bad.")


@dataclass(frozen=True, kw_only=True)
class InputSettings(LocationSettings, PrecisionSettings, ReadOptions):
    """The settings of commands that give one result for each text."""

    model: str | None = model_setting(None)
    data: tuple[str, ...] = redeclared(CorpusSettings, "data", aliases=())
    max_seq_length: int | None = setting(
        None, "The most tokens read at once. Default: the model's own length.", minimum=4
    )

    def length(self, model: "Pretrained") -> int:
        return length_within(self.max_seq_length or model.default_length, model.config.max_length)


def _table_file(name: str) -> str:
    if Path(name).suffix.lower() not in (".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx"):
        raise ValueError("the name must end in .csv, .tsv, .jsonl or .xlsx")
    return name


@dataclass(frozen=True, kw_only=True)
class TableOutputSettings(InputSettings):
    """The settings that ``predict`` has for every task."""

    output: str | None = setting(
        None,
        "Write every row and column of the input, with the predictions, to this .csv, .tsv, .jsonl or .xlsx.",
        parse=_table_file,
        metavar="FILE",
        path=True,
    )
    overwrite: bool = setting(False, "Replace the file in --output.")


def _vector_file(name: str) -> str:
    if Path(name).suffix.lower() not in (".npy", ".jsonl", ".ndjson"):
        raise ValueError("the name must end in .npy or .jsonl")
    return name


def prompt_text(text: str) -> str:
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise ValueError("it is not valid UTF-8")
    return text


@dataclass(frozen=True, kw_only=True)
class PoolingOptions(Settings):
    group = "Task"

    pooling: str | None = setting(
        None, "How states become a vector. Default: the model's own way, or else mean.", choices=tuple(POOLINGS)
    )
    normalize: bool | None = setting(None, "Scale each vector to length 1. Default: as the model does, or else not.")
    prompt: str | None = setting(
        None, "Put this before each text, such as 'query: '. Default: the model's.", parse=prompt_text, metavar="TEXT"
    )
    truncate_dim: int | None = setting(
        None, "Keep this many numbers of each vector. --normalize scales it again afterwards.", minimum=1
    )

    def applied_to(self, recipe: Recipe, hidden_size: int) -> Recipe:
        """``recipe`` with the pooling, the normalisation and the width that these flags ask for."""
        if self.pooling and recipe.dense and len(recipe.pooling) > 1:
            poolings = " and ".join(recipe.pooling)
            raise MlxMlmError(f"This model's Dense module reads the poolings {poolings}. Leave out --pooling.")
        whole = dataclasses.replace(
            recipe,
            pooling=[self.pooling] if self.pooling else recipe.pooling,
            normalize=recipe.normalize if self.normalize is None else self.normalize,
            truncate_dim=None,
        )
        if self.truncate_dim and self.truncate_dim > (width := whole.width(hidden_size)):
            raise MlxMlmError(f"--truncate-dim is {self.truncate_dim}, and the vectors have {width} numbers. Lower it.")
        cut = self.truncate_dim or recipe.truncate_dim
        return dataclasses.replace(whole, truncate_dim=cut, normalize_cut=bool(cut and self.normalize))


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(PoolingOptions, InputSettings):
    model: str = model_setting(DEFAULT_EMBEDDER)
    max_seq_length: int | None = redeclared(
        InputSettings, "max_seq_length", "Longer texts are cut to this many tokens. Default: the model's own length."
    )
    prompt_name: str | None = setting(None, "Use the model's prompt of this name, such as query.", metavar="NAME")
    output: str | None = setting(
        None, "Write the vectors to this .npy or .jsonl.", parse=_vector_file, metavar="FILE", path=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt is not None and self.prompt_name is not None:
            raise MlxMlmError("--prompt and --prompt-name each give the prompt. Keep one.")


@dataclass(frozen=True, kw_only=True)
class DecodingOptions(Settings):
    """A setting that is None is as the checkpoint's generation config has it."""

    group = "Choosing tokens"

    max_tokens: int | None = setting(
        None,
        f"The most tokens to write. Default: the checkpoint's, or {NEW_TOKENS}.",
        aliases=("max_new_tokens",),
        minimum=1,
    )
    min_tokens: int | None = setting(
        None, "Do not end a text before this many tokens.", aliases=("min_new_tokens",), minimum=0, maximum=2**30
    )
    temperature: float | None = setting(
        None, "Sample at this temperature. 0 takes the likeliest token. Default: the checkpoint's, or 0.", minimum=0
    )
    top_k: int | None = setting(
        None, "Sample only among this many of the likeliest tokens. 0: all.", aliases=("top_k",), minimum=0
    )
    top_p: float | None = setting(
        None, "Sample only among the likeliest tokens that add up to this probability.", above=0, maximum=1
    )
    seed: int = setting(0, "The same seed and prompt give the same sample.", minimum=0)
    beams: int | None = setting(
        None,
        "Search for the likeliest text with this many beams. Default: the checkpoint's, or 1.",
        aliases=("num_beams",),
        minimum=1,
        maximum=MAX_WRITING_BEAMS,
    )
    length_penalty: float | None = setting(
        None,
        "Divide a beam's score by its length to this power. Higher gives longer texts.",
        minimum=-10,
        maximum=10,
    )
    no_repeat_ngram_size: int | None = setting(
        None, "Never repeat a run of this many tokens. 0 allows all repeats.", minimum=0, maximum=64
    )
    repetition_penalty: float | None = setting(
        None, "Above 1, make the tokens that have come already less likely.", minimum=0.01, maximum=100
    )
    tokens_per_step: int | None = setting(
        None,
        "Diffusion: the masks that each pass fills. More is faster, and worse. Default: 1.",
        minimum=1,
        maximum=DIFFUSION_BLOCK,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature and (self.beams or 1) > 1:
            raise MlxMlmError("--temperature samples, and --beams searches. Keep one.")
        if 0 < (self.temperature or 0) < 1e-4:
            raise MlxMlmError("--temperature is too near 0. Give 0 for the likeliest tokens, or at least 0.0001.")


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(DecodingOptions, InputSettings):
    """Every setting of ``generate``."""

    main = ("model", "data", "max_tokens", "temperature", "seed", "beams")

    model: str = model_setting(DEFAULT_WRITER)
    max_seq_length: int | None = redeclared(
        InputSettings, "max_seq_length", "Longer prompts are cut to this many tokens. Default: the model's own length."
    )
