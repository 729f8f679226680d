"""``mlx-mlm doctor``."""

import json
from collections.abc import Iterator
from typing import Any

import click

from mlx_mlm.cli.options import json_option


@click.command("doctor")
@click.option("--benchmark", is_flag=True, help="Race every kernel again, and time this machine for about a minute.")
@json_option
def command(benchmark: bool, as_json: bool) -> None:
    """Show versions, the device, and which path each op takes."""
    from mlx_mlm.ops.cpu.toolchain import forget_failures
    from mlx_mlm.ops.diagnosis import diagnose

    forget_failures()
    found = diagnose(race_again=benchmark)
    if benchmark:
        from mlx_mlm.training.machine_speed import measure

        found["benchmark"] = measure()
    click.echo(json.dumps(found) if as_json else "\n".join(_lines(found)))


def _lines(found: dict[str, Any]) -> Iterator[str]:
    facts = {**found["versions"], "device": found["device"], "MLX's products": found["products"]}
    yield from _table([[name, value] for name, value in facts.items()])
    yield ""
    choices = {
        label: each for name, op in found["ops"].items() for label, each in op.get("classes", {name: op}).items()
    }
    yield from _table([[label, each["path"], _reason(each)] for label, each in choices.items()])
    if speed := found.get("benchmark"):
        yield ""
        rates = [[f"products in {dtype}", f"{rate / 1e9:,.0f} GFLOP/s"] for dtype, rate in speed["products"].items()]
        yield from _table([*rates, ["memory", f"{speed['bytes_per_second'] / 1e9:,.0f} GB/s"]])
        yield ""
        rows = [["forward and backward", "tokens/s", "in plain MLX", "ratio"]]
        for title, step in speed["steps"].items():
            rows.append([title, f"{step['chosen']:,.0f}", f"{step['reference']:,.0f}", f"{step['ratio']:.2f}"])
        yield from _table(rows)


def _reason(choice: dict[str, Any]) -> str:
    if "ratio" not in choice:
        return choice["reason"]
    times = f"{1000 * choice['kernel_seconds']:.2f} ms against {1000 * choice['other_seconds']:.2f}"
    return f"{choice['reason']}: {choice['ratio']:.2f} times as fast, {times}"


def _table(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
