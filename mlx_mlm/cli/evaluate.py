"""``mlx-mlm eval``."""

import dataclasses
import json
from typing import Any

import click

from mlx_mlm.cli.options import json_option, settings_options
from mlx_mlm.inference.evaluation_settings import EvalSettings


@click.command("eval")
@settings_options(EvalSettings)
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Measure a model's loss and accuracy on text, with the same 15% masked every time."""
    from mlx_mlm.inference.evaluate import evaluate

    result = evaluate(**options)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(result)))
        return
    click.echo(f"Loss        {result.loss:.4f}")
    click.echo(f"Perplexity  {result.perplexity:.2f}")
    click.echo(f"Accuracy    {result.accuracy:.2%}")
    click.echo(f"{result.targets:,} targets among {result.tokens:,} tokens in {result.documents:,} documents")
