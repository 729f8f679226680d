"""``mlx-mlm predict``."""

import json
from typing import Any

import click

from mlx_mlm.cli.options import given_or_piped, json_option, settings_options
from mlx_mlm.tasks import PredictSettings


@click.command("predict")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@settings_options(PredictSettings)
@json_option
def command(texts: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Run a fine-tuned model over texts: to label them, for example, or to find their entities.

    With no TEXT or --data, or with -, each line of standard input is a text.
    """
    given = given_or_piped(texts, options)
    PredictSettings(**options)
    from mlx_mlm.tasks.finetuned import stream_predictions

    for result in stream_predictions(given, **options):
        click.echo(json.dumps(result.as_dict()) if as_json else "\n".join(result.lines()))
