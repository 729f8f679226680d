"""``mlx-mlm generate``."""

from contextlib import closing
from typing import Any

import click

import mlx_mlm
from mlx_mlm.cli.options import GroupedCommand, given_or_piped, json_option, print_json, settings_options
from mlx_mlm.common.terminal import escaped
from mlx_mlm.inference.settings import GenerateSettings


@click.command("generate", cls=GroupedCommand, settings=GenerateSettings)
@click.argument("prompts", nargs=-1, metavar="[PROMPT]...")
@settings_options(GenerateSettings)
@json_option
def generate(prompts: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Write text with a T5, a BART, or an encoder that was trained to write.

    With no PROMPT or --data, or with -, each line of standard input is a prompt.
    """
    given = given_or_piped(prompts, options)
    GenerateSettings(**options)
    is_first = True
    with closing(mlx_mlm.stream_text(given, **options)) as parts:
        for part in parts:
            if not as_json:
                click.echo(escaped(part.text.lstrip() if is_first else part.text), nl=part.result is not None)
                is_first = part.result is not None
            elif part.result:
                print_json(part.result)
