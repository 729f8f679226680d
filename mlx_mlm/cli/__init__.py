"""The command line. Each command is one file that parses, calls and prints; none imports MLX until it runs."""

import importlib
import logging
import sys
from typing import Any

import click

from mlx_mlm import __version__
from mlx_mlm.cli.spelling import respelled
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.failures import failures_explained
from mlx_mlm.common.macos import kept_awake

# Command name -> the module in this package whose ``command`` runs it.
COMMANDS = {
    "demo": "demo",
    "train": "train",
    "eval": "evaluate",
    "compare": "compare",
    "fill-mask": "fill_mask",
    "score": "score",
    "finetune": "finetune",
    "predict": "predict",
    "embed": "embed",
    "mask": "mask",
    "convert": "convert",
    "tokenizer": "tokenizer",
    "doctor": "doctor",
}


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # Not through click, whose own stream would write past a progress bar.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"{__name__}.{COMMANDS[cmd_name]}").command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        return name, command, respelled(command, rest) if command else rest

    def invoke(self, ctx: click.Context) -> Any:
        logger, handler = logging.getLogger("mlx_mlm"), _StandardError()
        level = logger.level
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            with kept_awake(), failures_explained():
                return super().invoke(ctx)
        except MlxMlmError as error:
            raise click.ClickException(str(error)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(f"{place}{error.strerror or error}.") from None
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="mlx-mlm")
def main() -> None:
    """Masked language modelling on MLX: adapt BERT and ModernBERT to your own text."""
