"""``mlx-mlm doctor``."""

import json

import click

from mlx_mlm.cli.options import json_option


@click.command("doctor")
@json_option
def command(as_json: bool) -> None:
    """Show versions, the device, and which path each op takes."""
    from mlx_mlm.ops.cpu.toolchain import forget_failures
    from mlx_mlm.ops.diagnosis import diagnose

    forget_failures()
    found = diagnose()
    if as_json:
        click.echo(json.dumps(found))
        return
    lines = {**found["versions"], "device": found["device"], "MLX's products": found["products"]}
    width = 2 + max(map(len, [*lines, *found["ops"]]))
    for name, value in lines.items():
        click.echo(f"{name:<{width}}{value}")
    click.echo()
    for name, op in found["ops"].items():
        click.echo(f"{name:<{width}}{op['path']:<11}{op['reason']}")
