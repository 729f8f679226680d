"""``mlx-mlm fill-mask``."""

import sys
import unicodedata
from typing import TYPE_CHECKING, Any

import click

from mlx_mlm.cli.options import json_option, print_json, settings_options
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.inference.settings import FillMaskSettings
from mlx_mlm.pretrained.text_files import decode, split_lines

if TYPE_CHECKING:
    from mlx_mlm.inference.fill_mask import Fill, FilledText

MAX_INPUT = 64 * 2**20
BAR = 30  # columns for a probability of 1


@click.command("fill-mask")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@settings_options(FillMaskSettings)
@json_option
def command(texts: tuple[str, ...], target: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Predict the words behind [MASK] or <mask>.

    With no TEXT, or with -, each line of standard input is a text.
    """
    texts, target = tuple(map(_as_utf8, texts)), tuple(map(_as_utf8, target))
    FillMaskSettings(target=target, **options)
    lines = [line for text in texts or ["-"] for line in (_standard_input(bool(texts)) if text == "-" else [text])]
    from mlx_mlm.inference.fill_mask import fill_mask

    for number, result in enumerate(fill_mask(lines, targets=target, **options)):
        if as_json:
            print_json(result)
        else:
            click.echo("\n" * (number > 0) + _table(result, bars=sys.stdout.isatty()))


def _as_utf8(argument: str) -> str:
    """In an ASCII locale, Python hands over the bytes of other letters undecoded."""
    return argument.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")


def _standard_input(asked_for: bool) -> list[str]:
    example = 'Give one, as in: mlx-mlm fill-mask "Paris is the [MASK] of France."'
    if sys.stdin is None or (sys.stdin.isatty() and not asked_for):
        raise MlxMlmError(f"There is no text to fill. {example}")
    data = sys.stdin.buffer.read(MAX_INPUT + 1)
    if len(data) > MAX_INPUT:
        raise MlxMlmError(f"Standard input is over {MAX_INPUT >> 20} MB. Pass it in parts.")
    text = unicodedata.normalize("NFC", decode(data, "Standard input"))
    # Files that were joined with cat have a byte-order mark each.
    lines = [stripped for line in split_lines(text) if (stripped := line.lstrip("\ufeff").strip())]
    if not lines:
        raise MlxMlmError(f"Standard input holds no text. {example}")
    return lines


def _shown(text: str) -> str:
    """Control characters are spelled out, so that neither a text nor a vocabulary can drive the terminal."""
    return "".join(repr(letter)[1:-1] if unicodedata.category(letter) == "Cc" else letter for letter in text)


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _table(result: "FilledText", *, bars: bool) -> str:
    """click drops the styles when the output is no terminal."""
    lines = [click.style(_shown(result.text), bold=True)]
    # Masks that were filled together have the same sentences, and get a column each.
    if len({tuple(fill.sequence for fill in fills) for fills in result.masks}) == 1:
        return "\n".join(lines + _rows(result.masks, bars))
    for number, fills in enumerate(result.masks, 1):
        lines += [f"mask {number}", *_rows([fills], bars)]
    return "\n".join(lines)


def _rows(masks: list[list["Fill"]], bars: bool) -> list[str]:
    columns, lines = [], []
    for fills in masks:
        tokens = [_shown(fill.token) if fill.token.strip() else repr(fill.token) for fill in fills]
        widest = max(map(_width, tokens), default=0)
        columns.append([token + " " * (widest - _width(token)) for token in tokens])
    for fill, *cells in zip(masks[0], *columns, strict=True):
        score = f"{fill.score:.4f}" if fill.score >= 1e-4 else f"{fill.score:.0e}"
        line = f"  {' | '.join(cells)}  {score:>6}"
        if bars:
            whole, eighths = divmod(round(fill.score * BAR * 8), 8)
            line += "  " + click.style("█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip(), fg="cyan")
        lines.append(line)
    return lines
