"""``mlx-mlm eval``."""

import json
from typing import Any

import click

from mlx_mlm.cli.options import json_option, print_json, settings_options
from mlx_mlm.common.settings import declarations
from mlx_mlm.common.units import counted, format_metric
from mlx_mlm.inference.settings import EvalSettings
from mlx_mlm.tasks import TaskOptions


@click.command("eval")
@settings_options(EvalSettings)
@settings_options(TaskOptions)
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Measure a model's loss and accuracy on text, with the same 15% masked every time.

    For a fine-tuned model, give its task's metrics on labelled data.
    """
    of_task = {name: options.pop(name) for name in declarations(TaskOptions)}
    settings = EvalSettings(**options)
    from mlx_mlm.data.sources import check_sources
    from mlx_mlm.inference.evaluate import evaluate
    from mlx_mlm.tasks.finetuned import evaluate_task, task_of

    check_sources(settings.data)
    if any(of_task.values()) or task_of(settings.model):
        _print_task(evaluate_task(**options, **of_task), as_json=as_json)
        return
    result = evaluate(**options)
    if as_json:
        print_json(result)
        return
    click.echo(f"Loss        {result.loss:.4f}")
    click.echo(f"Perplexity  {result.perplexity:.2f}")
    click.echo(f"Accuracy    {result.accuracy:.2%}")
    click.echo(f"{result.targets:,} targets among {result.tokens:,} tokens in {result.documents:,} documents")


def _print_task(metrics: dict[str, float], *, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(metrics))
        return
    examples = int(metrics.pop("examples"))
    for name, value in metrics.items():
        click.echo(f"{name.replace('_', ' '):<12}{format_metric(name, value)}")
    click.echo(counted(examples, "example"))
