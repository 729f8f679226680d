"""``mlx-mlm train``."""

import json
import time
from typing import TYPE_CHECKING, Any

import click

from mlx_mlm.cli.options import json_option, settings_options, typed
from mlx_mlm.common.units import counted, format_duration, format_metric, format_size
from mlx_mlm.tasks.settings import RunSettings
from mlx_mlm.tasks.train_settings import TrainSettings

if TYPE_CHECKING:
    from mlx_mlm.training.run import Estimate, TrainResult


def print_estimate(estimate: "Estimate") -> None:
    click.echo(f"Steps:       {estimate.steps:,}")
    click.echo(f"One step:    {estimate.step_seconds:.3g} s")
    click.echo(f"Whole run:   {format_duration(estimate.seconds)}, without evaluating and saving")
    click.echo(f"Peak memory: {format_size(estimate.peak_memory)} so far")
    click.echo(str(estimate.plan))


def print_result(result: "TrainResult") -> None:
    early = ", and stopped early" if result.stopped_early else ""
    click.echo(
        f"Trained {counted(result.steps, 'step')} on {result.tokens:,} tokens "
        f"in {format_duration(result.seconds)}{early}."
    )
    if result.before and result.after:
        width = max(map(len, result.after)) + 1
        for name, value in result.after.items():
            before, after = format_metric(name, result.before[name]), format_metric(name, value)
            label = f"{name.replace('_', ' ')}:"
            click.echo(f"Held-out {label:<{width}} {before} before, {after} after")
    which = f"The best model, from step {result.result_step:,}," if result.result_step != result.steps else "The model"
    click.echo(f"{which} is in {result.output}. Try it:")
    click.echo(f"  {result.try_it}")


def carry_out(
    kind: type[RunSettings], options: dict[str, Any], config: str | None, *, as_json: bool, metrics_first: bool = False
) -> None:
    """Any run. With ``metrics_first``, its JSON begins with the result's held-out metrics."""
    began = time.monotonic()  # Importing MLX is part of a time budget too.
    from mlx_mlm.training.cluster import Cluster
    from mlx_mlm.training.train import train_since

    try:
        result = train_since(began, typed(options), config, kind=kind)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    if not Cluster().leads:
        return
    if as_json:
        click.echo(json.dumps((result.after if metrics_first and result.after else {}) | result.as_dict()))
    elif result.estimate:
        print_estimate(result.estimate)
    else:
        print_result(result)


@click.command("train")
@settings_options(TrainSettings)
@click.option("--config", metavar="FILE.toml|RECIPE", help="Read settings from a file or a recipe. Flags override it.")
@json_option
def command(config: str | None, as_json: bool, **options: Any) -> None:
    """Adapt a model to your text, and write a folder that transformers loads."""
    carry_out(TrainSettings, options, config, as_json=as_json)
