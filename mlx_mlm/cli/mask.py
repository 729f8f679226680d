"""``mlx-mlm mask``."""

import dataclasses
import json
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from mlx_mlm.cli.options import echo, json_option, settings_options
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import DEFAULT_MODEL, setting
from mlx_mlm.data.files import Notes, printable
from mlx_mlm.data.options import MaskingOptions, ReadOptions, default_rate
from mlx_mlm.pretrained.model_names import LocationSettings

if TYPE_CHECKING:
    from mlx_mlm.data.masking import Masker

MAX_CHARACTERS = 1_000_000
_COLOURS = {"mask": "red", "random": "yellow", "kept": "green"}


@dataclass(frozen=True, kw_only=True)
class MaskSettings(LocationSettings, ReadOptions, MaskingOptions):
    model: str = setting(
        DEFAULT_MODEL, "A Hub id or a folder. Only its tokenizer is read.", aliases=("model_name_or_path",)
    )
    data: tuple[str, ...] = setting((), "The text in which --masking pmi finds collocations.", metavar="PATH")
    seed: int = setting(0, "Decides the masks.", minimum=0, below=2**32)
    epoch: int = setting(0, "Show the masks of this epoch.", minimum=0, below=2**31)
    progress: float = setting(0.0, "How far a schedule of rates has gone, from 0 to 1.", minimum=0, maximum=1)


@click.command("mask")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@settings_options(MaskSettings)
@json_option
def mask(texts: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Show what a masking strategy does to a text.

    With no TEXT, or with -, each line of standard input is a text.
    """
    settings = MaskSettings(**options)
    if settings.data and settings.masking != "pmi":
        raise MlxMlmError("--data is for --masking pmi. Give the text to mask as an argument, or pipe it in.")
    if not texts and (sys.stdin is None or sys.stdin.isatty()):
        raise MlxMlmError('There is no text to mask. Give one, as in: mlx-mlm mask "Paris is the capital of France."')
    lines = [line for text in texts or ["-"] for line in (_stdin_lines(settings) if text == "-" else [_decoded(text)])]
    masker = _masker(settings, lines)
    for number, result in enumerate(result for line in lines for result in _masked(line, masker, settings)):
        separator = "\n" if number else ""
        echo(json.dumps(result) if as_json else separator + _rendered(result, masker.copies), styled=True)


def _decoded(argument: str) -> str:
    try:
        # In an ASCII locale, Python leaves the non-ASCII bytes of an argument undecoded.
        text = unicodedata.normalize("NFC", argument.encode("utf-8", "surrogateescape").decode()).strip()
    except UnicodeError:
        raise MlxMlmError("A text is not valid UTF-8. Set the terminal to UTF-8, or pipe the text in.") from None
    if not text:
        raise MlxMlmError("A text is empty. Give some words to mask.")
    return text


def _stdin_lines(settings: MaskSettings) -> list[str]:
    from mlx_mlm.data.records import read_texts
    from mlx_mlm.data.sources import STDIN, open_source

    lines, size = [], 0
    options = dataclasses.replace(settings, split_by=settings.split_by.replace("auto", "line"))
    with open_source(STDIN) as source:
        for line in read_texts(source.files, options, Notes()):
            lines.append(line)
            if (size := size + len(line)) > MAX_CHARACTERS:
                raise MlxMlmError(f"Standard input is over {MAX_CHARACTERS:,} characters. Pass a part of it.")
    if not lines:
        raise MlxMlmError("Standard input holds no text to mask. Pipe some in, or give it as an argument.")
    return lines


def _masker(settings: MaskSettings, lines: list[str]) -> "Masker":
    from mlx_mlm.data.corpus import load_corpus
    from mlx_mlm.data.glossary import read_glossary
    from mlx_mlm.data.masking.strategies import make_masker
    from mlx_mlm.data.tokenizing import load_tokenizer
    from mlx_mlm.models.config import Ability
    from mlx_mlm.pretrained.families import FAMILIES, require

    terms = read_glossary(settings.terms) if settings.terms else ()
    tokenizer, model_type = load_tokenizer(settings.locate(settings.model))
    if model_type in FAMILIES:
        require(Ability.SCORES_MASKS, model_type, settings.model)
    settings = dataclasses.replace(settings, mask_rate=settings.mask_rate or default_rate(model_type))
    corpus = load_corpus(settings.data, tokenizer, settings, valid_fraction=0).train if settings.data else lines
    return make_masker(settings, tokenizer, corpus, terms)


def _masked(text: str, masker: "Masker", settings: MaskSettings) -> Iterator[dict[str, Any]]:
    """A result for each copy."""
    backend = masker.tokenizer.backend
    encoding = backend.encode(text)
    ids, offsets = encoding.ids, encoding.offsets
    batch = masker.collate([ids], seed=settings.seed, epoch=settings.epoch, progress=settings.progress)
    for copy, (inputs, labels) in enumerate(zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True)):
        yield {
            "text": text,
            "copy": copy,
            "tokens": [backend.id_to_token(token) for token in ids],
            "offsets": offsets,
            "input_tokens": [backend.id_to_token(token) for token in inputs],
            "ids": ids,
            "input_ids": inputs,
            "targets": [place for place, label in enumerate(labels) if label >= 0],
            "fates": [
                None if new == old and label < 0 else _replacement(old, new, masker.tokenizer.mask_id)
                for old, new, label in zip(ids, inputs, labels, strict=True)
            ],
        }


def _replacement(old: int, new: int, mask: int) -> str:
    if new == old:
        return "kept"
    return "mask" if new == mask else "random"


def _escaped(text: str) -> str:
    """The whole text with control characters escaped, so that it cannot send commands to the terminal."""
    return printable(text, len(text))


def _rendered(result: dict[str, Any], copies: int) -> str:
    """The text with its targets in braces, and below it the model's input."""
    text, targets, fates = result["text"], set(result["targets"]), result["fates"]
    above, below, done = [], [], 0
    for place, ((start, end), fate) in enumerate(zip(result["offsets"], fates, strict=True)):
        if fate is None:
            continue
        # The tokens of one character share its offsets, and a token's offsets may include the space before it.
        end = max(end, done)
        start = end - len(text[max(start, done) : end].lstrip(" "))
        between, own = _escaped(text[done:start]), _escaped(text[start:end])
        seen = own if fate == "kept" else _escaped(result["input_tokens"][place])
        above += [between, click.style(f"{{{own}}}", fg=_COLOURS[fate], bold=True) if place in targets else own]
        below += [between, click.style(f"<{seen}>" if fate == "random" else seen, fg=_COLOURS[fate])]
        done = end
    shares = ", ".join(
        click.style(f"{sum(fates[place] == fate for place in targets)} {fate}", fg=colour)
        for fate, colour in _COLOURS.items()
    )
    tokens = sum(end > 0 for _, end in result["offsets"])
    copy = f"Copy {result['copy'] + 1} of {copies}. " if copies > 1 else ""
    rest = _escaped(text[done:])
    return (
        f"Targets  {''.join(above)}{rest}\nInput    {''.join(below)}{rest}\n"
        f"         {copy}{len(targets)} of {tokens} tokens: {shares}"
    )
