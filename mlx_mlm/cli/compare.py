"""``mlx-mlm compare``."""

from typing import TYPE_CHECKING, Any

import click

from mlx_mlm.cli.options import json_option, print_json, settings_options
from mlx_mlm.inference.settings import CompareSettings

if TYPE_CHECKING:
    from mlx_mlm.inference.compare import Change, Comparison


@click.command("compare")
@click.argument("before")
@click.argument("after")
@settings_options(CompareSettings)
@json_option
def command(before: str, after: str, as_json: bool, **options: Any) -> None:
    """Show what one model gained and lost against another, on the same masks.

    BEFORE and AFTER are Hub ids or folders, with one vocabulary.
    """
    from mlx_mlm.inference.compare import compare

    result = compare(before, after, **options)
    if as_json:
        print_json(result)
        return
    click.echo(_section("Your text", result))
    if result.general:
        click.echo("\n" + _section("General text", result.general))


def _change(change: "Change", scale: float, digits: int) -> str:
    interval = ""
    if change.low is not None and change.high is not None:
        interval = f"  {scale * change.low:+.{digits}f} to {scale * change.high:+.{digits}f}"
    return f"{scale * change.value:+10.{digits}f}{interval}"


def _verdict(change: "Change") -> str:
    if change.low is None or change.high is None:
        return "An interval needs targets in two or more distinct documents. See --split-by."
    if change.low <= 0 <= change.high:
        return "This text shows no clear difference in loss."
    return f"The second model is {'better' if change.value < 0 else 'worse'} on this text."


def _section(title: str, result: "Comparison") -> str:
    before, after = result.before, result.after
    size = f"{before.targets:,} targets among {before.tokens:,} tokens in {before.documents:,} documents"
    lines = [
        f"{click.style(title, bold=True)}: {size}",
        f"{'':10}{'Before':>10}{'After':>10}{'Change':>10}  95% interval",
        f"{'Loss':10}{before.loss:10.4f}{after.loss:10.4f}{_change(result.loss_change, 1, 4)}",
        f"{'Accuracy':10}{before.accuracy:10.2%}{after.accuracy:10.2%}{_change(result.accuracy_change, 100, 2)}",
        f"{'Perplexity':10}{before.perplexity:10.2f}{after.perplexity:10.2f}",
        _verdict(result.loss_change),
    ]
    for heading, words in (("Gained most", result.gained), ("Lost most", result.lost)):
        if words:
            lines += ["", f"{'Masked':>10}{'Before':>10}{'After':>10}{'Change':>10}  {heading}"]
        # A word holds only letters and digits, so it cannot drive the terminal.
        lines += [
            f"{item.count:10,}{item.before:10.2f}{item.after:10.2f}{item.after - item.before:+10.2f}  {item.word}"
            for item in words
        ]
    return "\n".join(lines)
