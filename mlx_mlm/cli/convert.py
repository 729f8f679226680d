"""``mlx-mlm convert``."""

from typing import Any

import click

from mlx_mlm.cli.options import settings_options
from mlx_mlm.pretrained.settings import ConvertSettings


@click.command("convert")
@click.argument("source")
@click.argument("dest", required=False)
@settings_options(ConvertSettings)
def command(source: str, dest: str | None, **settings: Any) -> None:
    """Convert a model between the Hugging Face and MLX layouts, or quantise it.

    SOURCE is a Hub id or a folder. DEST is a folder, by default under ./weights, and is printed when it is written.
    """
    from mlx_mlm.pretrained.saving import convert

    click.echo(convert(source, dest, **settings))
