"""``mlx-mlm score``."""

import dataclasses
import json
import logging
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from mlx_mlm.cli.options import json_option, settings_options
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.readers.files import printable
from mlx_mlm.inference.scoring.settings import ScoreSettings

if TYPE_CHECKING:
    from mlx_mlm.inference.scoring.pairs import PairScores
    from mlx_mlm.inference.scoring.scorer import ScoredText

log = logging.getLogger(__name__)


@click.command("score")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@settings_options(ScoreSettings)
@click.option("--per-pair", is_flag=True, help="With --pairs, give each pair's scores too.")
@click.option("--summary", is_flag=True, help="Give only the totals, with the pseudo-perplexity of all the texts.")
@json_option
def command(texts: tuple[str, ...], per_pair: bool, summary: bool, as_json: bool, **options: Any) -> None:
    """Score how likely texts are, or how often the first text of a minimal pair wins.

    With no TEXT, --data or --pairs, or with -, each line of standard input is a text.
    """
    files = "pairs" if options["pairs"] else "data"
    if texts == ("-",) or not (texts or options["data"] or options["pairs"]):
        if not texts and (sys.stdin is None or sys.stdin.isatty()):
            raise MlxMlmError('There is no text to score. Give one, as in: mlx-mlm score "The cats sleep."')
        texts, options["data"] = (), (*options["data"], "-")
        options["split_by"] = "line" if options["split_by"] == "auto" else options["split_by"]
    elif options[files] and all(map(os.path.exists, texts)):
        texts, options[files] = (), (*options[files], *texts)  # the rest of a glob that the shell expanded
    settings = ScoreSettings(**options)
    settings.check_input(texts=bool(texts), pairs=False)
    if "-" in texts:
        raise MlxMlmError("Give either texts or - for standard input, not both.")
    if per_pair and not settings.pairs:
        raise MlxMlmError("--per-pair needs --pairs FILE.")
    if summary and (per_pair or settings.per_token):
        raise MlxMlmError(f"--summary leaves out what --per-{'pair' if per_pair else 'token'} asks for. Keep one.")
    if path := next(filter(os.path.isfile, texts), None):
        log.warning("%s is scored as a text. For what is in that file, use --data or --pairs.", printable(path))

    if settings.pairs:
        from mlx_mlm.inference.scoring.pairs import score_pairs

        _print_pairs(score_pairs(**options), each=per_pair or settings.per_token, as_json=as_json)
    else:
        from mlx_mlm.inference.scoring.texts import stream_scores

        # In an ASCII locale, Python hands over the bytes of other letters undecoded.
        given = [os.fsencode(text).decode("utf-8", "surrogateescape") for text in texts]
        _print_texts(stream_scores(given or None, **options), summary=summary, as_json=as_json)


def _fields(result: Any) -> dict[str, Any]:
    return dataclasses.asdict(result, dict_factory=lambda items: {k: v for k, v in items if v is not None})


def _lines(result: "ScoredText") -> str:
    lines = [f"{result.score:10.3f}  {printable(result.text, len(result.text))}"]
    lines += [f"{token.score:14.3f}  {printable(token.token)}" for token in result.token_scores or ()]
    return "\n".join(lines)


def _print_texts(results: Iterable["ScoredText"], *, summary: bool, as_json: bool) -> None:
    from mlx_mlm.inference.scoring.texts import Totals

    totals = Totals()
    # Results come while the progress bar is up, so each takes the bar's line, and the bar is drawn again below.
    erase = "\r\x1b[2K" * (sys.stdout.isatty() and sys.stderr.isatty())
    for result in results:
        totals.add(result)
        if not summary:
            click.echo(erase + (json.dumps(_fields(result)) if as_json else _lines(result)))
    perplexity, mean = totals.pseudo_perplexity, totals.score / totals.texts
    if not as_json:
        figure = f"Mean score {mean:.3f}" if perplexity is None else f"Pseudo-perplexity {perplexity:.2f}"
        click.echo(f"{figure} over {_count(totals.tokens, 'token')} in {_count(totals.texts, 'text')}")
    elif summary:
        fields = {"texts": totals.texts, "tokens": totals.tokens, "mean_score": mean}
        click.echo(json.dumps(fields | ({} if perplexity is None else {"pseudo_perplexity": perplexity})))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _print_pairs(scores: "PairScores", *, each: bool, as_json: bool) -> None:
    def counts(part: "PairScores") -> dict[str, Any]:
        return {"accuracy": part.accuracy, "pairs": part.pairs, "ties": part.ties}

    if as_json:
        fields = counts(scores)
        if scores.groups:
            fields["groups"] = {name: counts(group) for name, group in scores.groups.items()}
        if each:
            fields["results"] = [_fields(pair) for pair in scores.results]
        click.echo(json.dumps(fields))
        return
    for pair in scores.results if each else ():
        click.echo(f"{_lines(pair.first)}\n{_lines(pair.second)}\n")
    click.echo("Accuracy    Pairs   Ties")
    named = list(scores.groups.items())
    if len(named) != 1 or named[0][1].pairs != scores.pairs:
        named.append(("all", scores))
    for name, part in named:
        click.echo(f"{part.accuracy:8.2%} {part.pairs:8,} {part.ties:6,}  {printable(name)}")
