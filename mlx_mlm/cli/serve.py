"""``mlx-mlm serve``."""

import json
from typing import TYPE_CHECKING, Any

import click

import mlx_mlm
from mlx_mlm.cli.options import GroupedCommand, echo, json_option, settings_options
from mlx_mlm.serving.settings import ServeSettings

if TYPE_CHECKING:
    from mlx_mlm.serving.serve import Server


@click.command("serve", cls=GroupedCommand, settings=ServeSettings)
@settings_options(ServeSettings)
@json_option
def serve(as_json: bool, **options: Any) -> None:
    """Answer HTTP requests with a model, for the clients of OpenAI and of text-embeddings-inference."""

    def announce(server: "Server") -> None:
        if as_json:
            echo(json.dumps({"url": server.url, "model": server.model, "routes": server.routes}))
        else:
            echo(f"Serving {server.model} at {server.url}. Press Ctrl-C to stop.")
            echo(f"POST {', '.join(server.routes)}; GET /health, /info")

    mlx_mlm.serve(ready=announce, **options)
