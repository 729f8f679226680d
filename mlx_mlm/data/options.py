"""The settings of reading and masking. ``--help`` reads this file, so it imports nothing heavy."""

import io
import math
from dataclasses import dataclass
from pathlib import PurePath

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import Settings, redeclared, setting

FORMATS = ("text", "csv", "tsv", "json", "jsonl", "parquet", "arrow", "xlsx", "json-columns", "json-index", "fasttext")
TAGGED_FORMATS = ("conll", "conllu", "brat", "pubtator")
TOOL_FORMATS = ("label-studio", "prodigy", "doccano", "spacy")  # Each is JSON or a table, with records of its own.
# The words of --offsets, and what each says of them.
OFFSETS = {
    "characters": "count characters from 0",
    "utf-16": "count UTF-16 units",
    "bytes": "count UTF-8 bytes",
    "crlf": "count a line end as two (CRLF)",
    "lf": "count CRLF as one",
    "inclusive": "include the end",
    "from-1": "start at 1",
}
PACKINGS = ("documents", "concat", "none")


def _known_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=name)
    except LookupError:
        raise ValueError(
            "that is not a known text encoding. Common ones are utf-8, utf-16, cp1252 and mac-roman"
        ) from None
    return name


def _delimiter(text: str) -> str:
    delimiter = {"tab": "\t", "\\t": "\t"}.get(text, text)
    if delimiter != "none" and (len(delimiter) != 1 or delimiter in '"\r\n\0'):
        raise ValueError("it must be one character other than a quote, or tab, or none")
    return delimiter


def parse_offsets(text: str) -> str:
    words = dict.fromkeys(word.strip().replace("utf16", "utf-16") for word in str(text).lower().split(","))
    if not words.keys() <= OFFSETS.keys():
        raise ValueError(f"it must be one or more of {', '.join(OFFSETS)}, joined by commas")
    if len(words.keys() & {"characters", "utf-16", "bytes"}) > 1 or words.keys() >= {"crlf", "lf"}:
        raise ValueError("it must name at most one unit, and at most one of crlf and lf")
    return ",".join(words)


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Settings):
    """How files become documents."""

    group = "Data"

    split_by: str = setting(
        "auto",
        "What a document is. auto: a line of plain text; a paragraph of hard-wrapped text, Markdown, PDF or Word.",
        choices=("auto", "line", "paragraph", "file"),
    )
    text_field: str | None = setting(
        None,
        "The column or key that holds the text: a name, or a column number from 1. Default: text, or the obvious one.",
        aliases=("text_column_name",),
        metavar="NAME",
    )
    encoding: str | None = setting(
        None,
        "The encoding of text files. Default: detected, and printed unless it is UTF-8.",
        parse=_known_encoding,
        metavar="NAME",
    )
    format: str | None = setting(
        None,
        "The format of the files. Default: from each file's suffix and first lines.",
        choices=(*FORMATS, *TAGGED_FORMATS, *TOOL_FORMATS),
    )
    delimiter: str | None = setting(
        None,
        "What separates a table's columns: one character, tab, or none for a single column. Default: detected.",
        parse=_delimiter,
        metavar="CHARACTER",
    )
    header: bool | None = setting(
        None, "Whether a table's first row holds the names of its columns. Default: detected."
    )
    sheet: str | None = setting(
        None,
        "The sheet of an Excel workbook: a name, or a number from 1. Default: the one that holds the data.",
        parse=str,
        metavar="NAME",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format == "xlsx" and self.delimiter:
            raise MlxMlmError("--delimiter is for text files, not --format xlsx. Leave it out.")
        if self.format not in (None, "csv", "tsv", "xlsx") and (self.delimiter or self.header is not None):
            raise MlxMlmError(f"--delimiter and --header are for tables, not --format {self.format}. Leave them out.")
        if self.format in ("text", "csv", "tsv", "json", "jsonl", "parquet", "arrow") and self.sheet is not None:
            raise MlxMlmError(f"--sheet is for Excel workbooks, not --format {self.format}. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class PairOptions(Settings):
    group = "Data"

    pair_field: str | None = setting(
        None, "The column of a pair's second text. Default: text_pair, sentence2 or the like.", metavar="NAME"
    )


@dataclass(frozen=True, kw_only=True)
class LabelledOptions(PairOptions, ReadOptions):
    """How files become texts or pairs with labels."""

    label_field: str | None = setting(
        None,
        "The column of the label. Default: label, or the obvious one.",
        aliases=("label_column_name",),
        joined=True,
        metavar="NAME",
    )


@dataclass(frozen=True, kw_only=True)
class PassageOptions(LabelledOptions):
    """How files become queries with passages."""

    negative_field: tuple[str, ...] = setting(
        (), "A column of hard negatives. Repeat it for more. Default: negative, or the like.", metavar="NAME"
    )


@dataclass(frozen=True, kw_only=True)
class SimilarityOptions(PassageOptions):
    """How files become training examples for an embedding model."""

    text_field: str | None = redeclared(
        ReadOptions, "text_field", "The column of the anchor or the text. Default: anchor, query, or the obvious one."
    )
    pair_field: str | None = redeclared(
        PairOptions, "pair_field", "The column of the second text. Default: positive, or the obvious one."
    )
    label_field: str | None = redeclared(
        LabelledOptions, "label_field", "The column of a pair's score. Default: score, or the obvious one."
    )
    loss: str | None = setting(
        None,
        "Default: contrastive for pairs, cosine for scored pairs, and simcse for single texts.",
        choices=("contrastive", "cosine", "simcse"),
        group="Task",
    )


DEFAULT_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class SelectSettings(ReadOptions):
    """Every setting of ``select``."""

    main = ("data", "like", "output", "share", "count")

    data: tuple[str, ...] = setting(
        (), "The corpus to choose from: a file, folder, glob or hf:NAME. Repeat it for more.", metavar="PATH", path=True
    )
    like: tuple[str, ...] = setting(
        (), "A sample of the text that you want. Repeat it for more.", metavar="PATH", path=True
    )
    output: str = setting("selected.jsonl", "The file to write: .jsonl, or .txt for lines.", metavar="FILE", path=True)
    share: float | None = setting(
        None, f"The share of the documents to choose. Default: {DEFAULT_SHARE}.", above=0, maximum=1
    )
    count: int | None = setting(None, "The number of documents to choose, in place of --share.", minimum=1)
    deduplicate: bool = setting(True, "Pass over exact copies of other documents. On by default.")
    seed: int = setting(0, "The seed of the random draw.", minimum=0, below=2**32)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.like:
            raise MlxMlmError("There is no sample to compare with. Name a file or a folder of your text with --like.")
        if self.share and self.count:
            raise MlxMlmError("--share and --count both say how much to choose. Keep one.")
        if PurePath(self.output).suffix.lower() not in (".jsonl", ".txt"):
            raise MlxMlmError(f"--output must be a file whose name ends in .jsonl or .txt, not {self.output!r}.")


STRATEGIES = ("token", "word", "span", "ngram", "pmi", "terms")
MAX_COPIES = 8
TERM_BOOST = 3.0


def default_rate(model_type: str) -> float:
    """The rate at which a family was pre-trained."""
    return 0.3 if model_type == "modernbert" else 0.15


def rate_ends(rate: object) -> tuple[float, float]:
    """Parse 0.15, "15%", "0.3:0.15" or (0.3, 0.15) as a first and a last rate. Raise ValueError for other input."""
    text = str(rate).strip()
    parts = text[1:-1].split(",") if text[:1] + text[-1:] in ("()", "[]") else text.split(":")
    try:
        rates = [float(part.strip().removesuffix("%")) / (100 if "%" in part else 1) for part in parts]
    except ValueError:
        rates = []
    if len(rates) not in (1, 2) or not all(0 <= one <= 1 for one in rates):
        raise ValueError("it must be a share between 0 and 1, such as 0.15, or a first and a last, such as 0.3:0.15")
    return rates[0], rates[-1]


def copies_needed(rates: tuple[float, float], predict_rate: float | None) -> int:
    """How many copies of a row, with disjoint masks, it takes to predict ``predict_rate`` of its tokens."""
    if predict_rate is None or 0 < predict_rate <= min(rates):
        return 1
    if not (0 < predict_rate <= 1 and min(rates) > 0):
        raise MlxMlmError(
            f"--predict-rate must be more than 0 and at most 1, not {predict_rate}, with a mask rate too."
        )
    if rates[0] != rates[1]:
        raise MlxMlmError(f"With a schedule of mask rates, --predict-rate must be at most the lower one, {min(rates)}.")
    copies = math.ceil(predict_rate / rates[0] - 1e-9)
    if copies > (limit := min(MAX_COPIES, int(1 / rates[0] + 1e-9))):
        raise MlxMlmError(
            f"--predict-rate {predict_rate} needs {copies} copies of each row with disjoint masks of {rates[0]}, and "
            f"there can be {limit}. It must be at most {limit * rates[0]:g}."
        )
    return copies


def _rate(text: str) -> str:
    first, last = rate_ends(text)
    if min(first, last) == 0:
        raise ValueError("it must be more than 0")
    return str(first) if first == last else f"{first}:{last}"


@dataclass(frozen=True, kw_only=True)
class MaskingOptions(Settings):
    group = "Masking"

    masking: str = setting(
        "token",
        "What is masked together: tokens, whole words, spans of up to 10 words, up to 3 words, "
        "collocations found in the data, or the terms of a glossary.",
        choices=STRATEGIES,
    )
    # A float, unless it is a schedule.
    mask_rate: str | float | None = setting(
        None,
        "The share of tokens to mask, or a schedule such as 0.3:0.15. "
        "Default: 0.3 for ModernBERT and when train adapts a model, otherwise 0.15.",
        aliases=("mlm_probability",),
        parse=_rate,
        metavar="RATE[:RATE]",
    )
    predict_rate: float | None = setting(
        None,
        "The share of tokens to predict. Above --mask-rate, rows are copied with disjoint masks. Default: the same.",
        above=0,
        maximum=1,
    )
    mask_share: float = setting(
        0.8,
        "The share of masked tokens that become the mask token.",
        aliases=("mask_replace_prob",),
        minimum=0,
        maximum=1,
    )
    random_share: float = setting(
        0.1, "The share that become a random token.", aliases=("random_replace_prob",), minimum=0, maximum=1
    )
    static_masks: int | None = setting(
        None, "Cycle through this many fixed masks of each document. Default: new ones in every epoch.", minimum=1
    )
    terms: str | None = setting(
        None, "The glossary of --masking terms: a term on each line.", metavar="FILE", path=True
    )
    term_boost: float = setting(TERM_BOOST, "How many times as often as other words a term is masked.", minimum=1)
    pmi_size: int | None = setting(
        None, "The most collocations for --masking pmi. Default: one for every 200 words of data.", minimum=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.mask_rate, str) and ":" not in self.mask_rate:
            object.__setattr__(self, "mask_rate", float(self.mask_rate))
        if self.mask_rate:
            copies_needed(rate_ends(self.mask_rate), self.predict_rate)
        problems = [
            (self.mask_share + self.random_share > 1 + 1e-9, "--mask-share and --random-share add up to more than 1."),
            (self.masking == "terms" and not self.terms, "--masking terms needs a glossary. Name one with --terms."),
            (self.terms and self.masking != "terms", "--terms is for --masking terms. Add that, or leave it out."),
            (self.pmi_size and self.masking != "pmi", "--pmi-size is for --masking pmi. Add that, or leave it out."),
        ]
        for broken, message in problems:
            if broken:
                raise MlxMlmError(message)
