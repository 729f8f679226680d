"""``mlx-mlm score``."""

import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from mlx_mlm.cli.options import given_or_piped, json_option, present_fields, settings_options
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.files import printable
from mlx_mlm.inference.settings import ScoreSettings

if TYPE_CHECKING:
    from mlx_mlm.inference.score import PairScores
    from mlx_mlm.inference.scorer import ScoredText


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
    given = given_or_piped(texts, options, "pairs" if options["pairs"] else "data")
    settings = ScoreSettings(**options)
    settings.check_input(texts=bool(given), pairs=False)
    if per_pair and not settings.pairs:
        raise MlxMlmError("--per-pair needs --pairs FILE.")
    if summary and (per_pair or settings.per_token):
        raise MlxMlmError(f"--summary leaves out what --per-{'pair' if per_pair else 'token'} asks for. Keep one.")

    if settings.pairs:
        from mlx_mlm.inference.score import score_pairs

        _print_pairs(score_pairs(**options), each=per_pair or settings.per_token, as_json=as_json)
    else:
        from mlx_mlm.inference.score import stream_scores

        _print_texts(stream_scores(given, **options), summary=summary, as_json=as_json)


def _lines(result: "ScoredText") -> str:
    lines = [f"{result.score:10.3f}  {printable(result.text, len(result.text))}"]
    lines += [f"{token.score:14.3f}  {printable(token.token)}" for token in result.token_scores or ()]
    return "\n".join(lines)


def _print_texts(results: Iterable["ScoredText"], *, summary: bool, as_json: bool) -> None:
    from mlx_mlm.inference.score import Totals

    totals = Totals()
    # Results come while the progress bar is up, so each takes the bar's line, and the bar is drawn again below.
    erase = "\r\x1b[2K" * (sys.stdout.isatty() and sys.stderr.isatty())
    for result in results:
        totals.add(result)
        if not summary:
            click.echo(erase + (json.dumps(present_fields(result)) if as_json else _lines(result)))
    perplexity, mean = totals.pseudo_perplexity, totals.score / totals.texts
    if not as_json:
        figure = f"Mean score {mean:.3f}" if perplexity is None else f"Pseudo-perplexity {perplexity:.2f}"
        click.echo(f"{figure} over {counted(totals.tokens, 'token')} in {counted(totals.texts, 'text')}")
    elif summary:
        fields = {"texts": totals.texts, "tokens": totals.tokens, "mean_score": mean}
        click.echo(json.dumps(fields | ({} if perplexity is None else {"pseudo_perplexity": perplexity})))


def _print_pairs(scores: "PairScores", *, each: bool, as_json: bool) -> None:
    def counts(part: "PairScores") -> dict[str, Any]:
        return {"accuracy": part.accuracy, "pairs": part.pairs, "ties": part.ties}

    if as_json:
        fields = counts(scores)
        if scores.groups:
            fields["groups"] = {name: counts(group) for name, group in scores.groups.items()}
        if each:
            fields["results"] = [present_fields(pair) for pair in scores.results]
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
