"""``mlx-mlm merge``."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

import mlx_mlm
from mlx_mlm.cli.options import echo, json_option, print_json, settings_options
from mlx_mlm.data.files import printable
from mlx_mlm.inference.settings import MergeSettings

if TYPE_CHECKING:
    from mlx_mlm.inference.merge import Merged


@click.command("merge")
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@settings_options(MergeSettings)
@json_option
def merge(first: str, second: str, as_json: bool, **options: Any) -> None:
    """Average the weights of two models, to keep more of what a model knew before it was adapted.

    A and B are Hub ids or folders, with one shape and one vocabulary. The result is (1 - weight) A + weight B.
    """
    result = mlx_mlm.merge(first, second, **options)
    if as_json:
        print_json(result)
        return
    for line in _table(result):
        echo(line)
    shares = f"{1 - result.weight:.4g} of {printable(first)} and {result.weight:.4g} of {printable(second)}"
    echo(f"The model in {printable(str(result.output))} is {shares}.")


def _table(result: "Merged") -> Iterator[str]:
    if not result.candidates:
        return
    sources = [printable(source) for source in result.data] if len(result.data) > 1 else []
    headings = [heading.rjust(7) for heading in ("Weight", "Mean loss" if sources else "Loss", *sources)]
    yield "  ".join(headings)
    for candidate in result.candidates:
        losses = [candidate.loss, *(candidate.losses if sources else ())]
        cells = [f"{candidate.weight:.4g}", *(f"{loss:.4f}" for loss in losses)]
        row = "  ".join(cell.rjust(len(heading)) for cell, heading in zip(cells, headings, strict=True))
        yield f"{row}  lowest" if len(result.candidates) > 1 and candidate.weight == result.weight else row
