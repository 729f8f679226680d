"""``mlx-mlm fill-mask``, ``score`` and ``embed``."""

import json
import sys
import unicodedata
from collections.abc import Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

import mlx_mlm
from mlx_mlm.cli.options import echo, given_or_piped, json_option, present_fields, print_json, settings_options
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.terminal import escaped
from mlx_mlm.common.units import counted
from mlx_mlm.data.files import printable
from mlx_mlm.inference.settings import EmbedSettings, FillMaskSettings, ScoreSettings
from mlx_mlm.pretrained.text_files import decode, split_lines

if TYPE_CHECKING:
    from mlx_mlm.inference.fill_mask import Fill, FilledText
    from mlx_mlm.inference.score import PairScores
    from mlx_mlm.inference.scorer import ScoredText

MAX_INPUT = 64 * 2**20
BAR_WIDTH = 30  # columns for a probability of 1
NUMBERS_SHOWN = 4  # how many numbers of a vector are printed


@click.command("fill-mask")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@settings_options(FillMaskSettings)
@json_option
def fill_mask(texts: tuple[str, ...], target: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Predict the words behind [MASK] or <mask>.

    With no TEXT, or with -, each line of standard input is a text.
    """
    texts, target = tuple(map(_as_utf8, texts)), tuple(map(_as_utf8, target))
    FillMaskSettings(target=target, **options)
    lines = [line for text in texts or ["-"] for line in (_standard_input(bool(texts)) if text == "-" else [text])]
    for number, result in enumerate(mlx_mlm.fill_mask(lines, targets=target, **options)):
        if as_json:
            print_json(result)
        else:
            separator = "\n" if number else ""
            echo(separator + _fills_table(result, bars=sys.stdout.isatty()), styled=True)


def _as_utf8(argument: str) -> str:
    """In an ASCII locale, Python leaves the non-ASCII bytes of an argument undecoded."""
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


def _escaped(text: str) -> str:
    """For a cell of a table, in which line breaks and tabs are spelled out too."""
    return escaped(text).replace("\n", "\\n").replace("\t", "\\t")


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _fills_table(result: "FilledText", *, bars: bool) -> str:
    """The fills of one text. click drops the styles if the output is not a terminal."""
    lines = [click.style(_escaped(result.text), bold=True)]
    # Masks that were filled together have the same sentences, and get a column each.
    if len({tuple(fill.sequence for fill in fills) for fills in result.masks}) == 1:
        return "\n".join(lines + _fill_rows(result.masks, bars))
    for number, fills in enumerate(result.masks, 1):
        lines += [f"mask {number}", *_fill_rows([fills], bars)]
    return "\n".join(lines)


def _fill_rows(masks: list[list["Fill"]], bars: bool) -> list[str]:
    columns, lines = [], []
    for fills in masks:
        tokens = [_escaped(fill.token) if fill.token.strip() else repr(fill.token) for fill in fills]
        widest = max(map(_width, tokens), default=0)
        columns.append([token + " " * (widest - _width(token)) for token in tokens])
    for fill, *cells in zip(masks[0], *columns, strict=True):
        score = f"{fill.score:.4f}" if fill.score >= 1e-4 else f"{fill.score:.0e}"
        line = f"  {' | '.join(cells)}  {score:>6}"
        if bars:
            whole, eighths = divmod(round(fill.score * BAR_WIDTH * 8), 8)
            line += "  " + click.style("█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip(), fg="cyan")
        lines.append(line)
    return lines


@click.command("score")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@settings_options(ScoreSettings)
@click.option("--per-pair", is_flag=True, help="With --pairs, give each pair's scores too.")
@click.option("--summary", is_flag=True, help="Give only the totals, with the pseudo-perplexity of all the texts.")
@json_option
def score(texts: tuple[str, ...], per_pair: bool, summary: bool, as_json: bool, **options: Any) -> None:
    """Score how likely texts are, or how often the first text of a minimal pair wins.

    With no TEXT, --data or --pairs, or with -, each line of standard input is a text.
    """
    given = given_or_piped(texts, options, "pairs" if options["pairs"] else "data")
    settings = ScoreSettings(**options)
    settings.check_input(texts=bool(given), pairs=False)
    if per_pair and not settings.pairs:
        raise MlxMlmError("--per-pair needs --pairs FILE.")
    if summary and (per_pair or settings.per_token):
        raise MlxMlmError(f"--summary leaves out what --per-{'pair' if per_pair else 'token'} asks for. Keep one.")

    if settings.pairs:
        _print_pairs(mlx_mlm.score_pairs(**options), each=per_pair or settings.per_token, as_json=as_json)
    else:
        _print_texts(mlx_mlm.stream_scores(given, **options), summary=summary, as_json=as_json)


def _score_lines(result: "ScoredText") -> str:
    lines = [f"{result.score:10.3f}  {printable(result.text, len(result.text))}"]
    lines += [f"{token.score:14.3f}  {printable(token.token)}" for token in result.token_scores or ()]
    return "\n".join(lines)


def _print_texts(results: Iterable["ScoredText"], *, summary: bool, as_json: bool) -> None:
    from mlx_mlm.inference.score import Totals

    totals = Totals()
    # The progress bar is showing. Each result erases the bar's line, and the bar is drawn again below it.
    erase = "\r\x1b[2K" if sys.stdout.isatty() and sys.stderr.isatty() else ""
    for result in results:
        totals.add(result)
        if not summary:
            echo(erase + (json.dumps(present_fields(result)) if as_json else _score_lines(result)), styled=True)
    perplexity, mean = totals.pseudo_perplexity, totals.score / totals.texts
    if not as_json:
        figure = f"Mean score {mean:.3f}" if perplexity is None else f"Pseudo-perplexity {perplexity:.2f}"
        echo(f"{figure} over {counted(totals.tokens, 'token')} in {counted(totals.texts, 'text')}")
    elif summary:
        fields = {"texts": totals.texts, "tokens": totals.tokens, "mean_score": mean}
        echo(json.dumps(fields | ({} if perplexity is None else {"pseudo_perplexity": perplexity})))


def _print_pairs(scores: "PairScores", *, each: bool, as_json: bool) -> None:
    def counts(part: "PairScores") -> dict[str, Any]:
        return {"accuracy": part.accuracy, "pairs": part.pairs, "ties": part.ties}

    if as_json:
        fields = counts(scores)
        if scores.groups:
            fields["groups"] = {name: counts(group) for name, group in scores.groups.items()}
        if each:
            fields["results"] = [present_fields(pair) for pair in scores.results]
        echo(json.dumps(fields))
        return
    for pair in scores.results if each else ():
        echo(f"{_score_lines(pair.first)}\n{_score_lines(pair.second)}\n")
    echo("Accuracy    Pairs   Ties")
    named = list(scores.groups.items())
    if len(named) != 1 or named[0][1].pairs != scores.pairs:
        named.append(("all", scores))
    for name, part in named:
        echo(f"{part.accuracy:8.2%} {part.pairs:8,} {part.ties:6,}  {printable(name)}")


@click.command("embed")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@settings_options(EmbedSettings)
@json_option
def embed(texts: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Turn texts into vectors, as sentence-transformers would.

    With no TEXT or --data, or with -, each line of standard input is a text. With neither --output nor --json, only
    the start of each vector is shown.
    """
    given = given_or_piped(texts, options)
    settings = EmbedSettings(**options)
    from mlx_mlm.inference.embed import json_lines

    with closing(mlx_mlm.stream_vectors(given, **options)) as stream:
        for batch, vectors in stream:
            if as_json:
                for line in json_lines(batch, vectors):
                    echo(line)
            elif not settings.output:
                for text, vector in zip(batch, vectors, strict=True):
                    start = " ".join(f"{number:7.4f}" for number in vector[:NUMBERS_SHOWN])
                    echo(f"[{start} ... {len(vector):,} in all]\t{printable(text)}")
