"""``mlx-mlm embed``."""

from contextlib import closing
from typing import Any

import click

from mlx_mlm.cli.options import given_or_piped, json_option, settings_options
from mlx_mlm.data.files import printable
from mlx_mlm.inference.embedding.settings import EmbedSettings

SHOWN = 4  # numbers of a vector


@click.command("embed")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@settings_options(EmbedSettings)
@json_option
def command(texts: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Turn texts into vectors, as sentence-transformers would.

    With no TEXT or --data, or with -, each line of standard input is a text. With neither --output nor --json, only
    the start of each vector is shown.
    """
    given = given_or_piped(texts, options)
    settings = EmbedSettings(**options)
    from mlx_mlm.inference.embedding.embed import stream_vectors
    from mlx_mlm.inference.embedding.files import json_lines

    with closing(stream_vectors(given, **options)) as stream:
        for some, vectors in stream:
            if as_json:
                for line in json_lines(some, vectors):
                    click.echo(line)
            elif not settings.output:
                for text, vector in zip(some, vectors, strict=True):
                    start = " ".join(f"{number:7.4f}" for number in vector[:SHOWN])
                    click.echo(f"[{start} ... {len(vector):,} in all]\t{printable(text)}")
