"""``mlx-mlm serve``."""

import json
import logging
from typing import TYPE_CHECKING, Any

import click

import mlx_mlm
from mlx_mlm.cli.options import GroupedCommand, echo, json_option, settings_options
from mlx_mlm.serving.settings import ServeSettings

if TYPE_CHECKING:
    from mlx_mlm.serving.serve import Server


class _OnlyOnce(logging.Filter):
    """A warning about texts, such as one of unknown tokens, would otherwise come again with each request."""

    def __init__(self) -> None:
        super().__init__()
        self._places: set[tuple[str, int]] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.name.startswith(("mlx_mlm.serving", "mlx_mlm.ops")):  # Failures, and what is logged once already
            return True
        place = record.pathname, record.lineno
        is_new = place not in self._places
        self._places.add(place)
        return is_new


@click.command("serve", cls=GroupedCommand, settings=ServeSettings)
@settings_options(ServeSettings)
@json_option
def serve(as_json: bool, **options: Any) -> None:
    """Answer HTTP requests with a model, for the clients of OpenAI and of text-embeddings-inference."""

    def announce(server: "Server") -> None:
        for handler in logging.getLogger("mlx_mlm").handlers:
            handler.addFilter(_OnlyOnce())
        if as_json:
            echo(json.dumps({"url": server.url, "model": server.model, "routes": server.routes}))
        else:
            echo(f"Serving {server.model} at {server.url}. Press Ctrl-C to stop.")
            echo(f"POST {', '.join(server.routes)}; GET /health, /info")

    mlx_mlm.serve(ready=announce, **options)
