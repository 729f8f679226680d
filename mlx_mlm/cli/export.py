"""``mlx-mlm export``."""

from typing import Any

import click

import mlx_mlm
from mlx_mlm.cli.options import GroupedCommand, echo, json_option, print_json, settings_options
from mlx_mlm.common.units import counted, format_size
from mlx_mlm.data.files import printable
from mlx_mlm.exporting import ExportSettings, described


@click.command("export", cls=GroupedCommand, settings=ExportSettings)
@click.argument("model")
@click.argument("dest")
@settings_options(ExportSettings)
@json_option
def export(model: str, dest: str, as_json: bool, **options: Any) -> None:
    """Write a model for another runtime, and check that it gives the same answers there.

    MODEL is a Hub id or a folder. DEST is a folder, or for GGUF a file.
    """
    result = mlx_mlm.export(model, dest, **options)
    if as_json:
        print_json(result)
        return
    for file in result.files:
        size = format_size(file.bytes) if file.bytes >= 2**20 else f"{file.bytes / 2**10:.0f} KB"
        found = "not checked"
        if file.agreement is not None:
            found = f"{described(str(result.measure), file.agreement)}, relative error {file.error:.2g}"
        echo(f"{printable(str(file.path))}: {size}, {found}")
    echo(f"Checked against mlx-mlm on {counted(result.texts, 'text')}." if result.checked else result.reason)
    echo(f"\n{result.usage}")
