"""The data layer's settings. ``--help`` reads this file, so it imports nothing heavy."""

import io
from dataclasses import dataclass

from mlx_mlm.common.settings import Settings, redeclared, setting

PACKINGS = ("documents", "concat", "none")


def _known_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=name)
    except LookupError:
        raise ValueError("it names no text encoding. Common ones are utf-8, utf-16, cp1252 and mac-roman") from None
    return name


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Settings):
    """How files become documents."""

    split_by: str = setting(
        "auto",
        "What a document is in plain text. auto: a paragraph in Markdown and hard-wrapped text, otherwise a line.",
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
        "The encoding of text files. Default: UTF-8, UTF-16 or Windows-1252, told from the bytes.",
        parse=_known_encoding,
        metavar="NAME",
    )


@dataclass(frozen=True, kw_only=True)
class PairOptions(Settings):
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
        metavar="NAME",
    )


@dataclass(frozen=True, kw_only=True)
class SimilarityOptions(LabelledOptions):
    """How files become what an embedder learns from."""

    text_field: str | None = redeclared(
        ReadOptions, "text_field", "The column of the anchor or the text. Default: anchor, query, or the obvious one."
    )
    pair_field: str | None = redeclared(
        PairOptions, "pair_field", "The column of the second text. Default: positive, or the obvious one."
    )
    label_field: str | None = redeclared(
        LabelledOptions, "label_field", "The column of a pair's score. Default: score, or the obvious one."
    )
    negative_field: tuple[str, ...] = setting(
        (), "A column of hard negatives. Repeat it for more. Default: negative, or the like.", metavar="NAME"
    )
    loss: str | None = setting(
        None,
        "Default: contrastive for pairs, cosine for scored pairs, and simcse for single texts.",
        choices=("contrastive", "cosine", "simcse"),
    )
