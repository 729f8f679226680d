"""``mlx-mlm select``."""

from typing import Any

import click

import mlx_mlm
from mlx_mlm.cli.options import GroupedCommand, json_option, print_json, settings_options
from mlx_mlm.common.units import counted
from mlx_mlm.data.files import printable
from mlx_mlm.data.options import SelectSettings


@click.command("select", cls=GroupedCommand, settings=SelectSettings)
@settings_options(SelectSettings)
@json_option
def select(as_json: bool, **options: Any) -> None:
    """Choose the part of a large corpus that is most like a sample of your text. It needs no model."""
    result = mlx_mlm.select(**options)
    if as_json:
        print_json(result)
        return
    click.echo(
        f"Wrote {result.selected:,} of {counted(result.documents, 'document')} to {printable(str(result.output))}, "
        f"with {result.selected_characters / result.characters:.1%} of the text."
    )
