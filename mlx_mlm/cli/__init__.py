"""The command line. A command parses its flags, calls a public function and prints. None imports MLX until it runs."""

import logging
import sys
from typing import Any

import click

from mlx_mlm import __version__
from mlx_mlm.cli.spelling import respelled
from mlx_mlm.common.errors import MlxMlmError, ReadError
from mlx_mlm.common.failures import failures_explained
from mlx_mlm.common.macos import kept_awake
from mlx_mlm.common.terminal import escaped

COMMANDS = (
    *("demo", "inspect", "select", "train", "eval", "compare", "audit", "fill-mask", "generate", "score"),
    *("finetune", "predict", "embed", "index", "search", "mask", "merge", "convert", "export", "upload", "serve"),
    *("tokenizer", "cache", "doctor"),
)
_INSPECT_HINT = "\nTo see how the files are read, run `mlx-mlm inspect --data PATH`. For labelled data, add --task."


def _command(name: str) -> click.Command | None:
    """Import only the file that defines this command, so that it starts quickly."""
    match name:
        case "fill-mask" | "score" | "embed":
            from mlx_mlm.cli.inference import embed, fill_mask, score

            return {"fill-mask": fill_mask, "score": score, "embed": embed}[name]
        case "eval" | "compare":
            from mlx_mlm.cli.evaluation import compare, evaluate

            return {"eval": evaluate, "compare": compare}[name]
        case "convert" | "tokenizer" | "cache" | "doctor":
            from mlx_mlm.cli.tools import cache, convert, doctor, tokenizer

            return {"convert": convert, "tokenizer": tokenizer, "cache": cache, "doctor": doctor}[name]
        case "generate":
            from mlx_mlm.cli.generate import generate

            return generate
        case "audit":
            from mlx_mlm.cli.audit import audit

            return audit
        case "index" | "search":
            from mlx_mlm.cli.search import index, search

            return {"index": index, "search": search}[name]
        case "merge":
            from mlx_mlm.cli.merge import merge

            return merge
        case "export":
            from mlx_mlm.cli.export import export

            return export
        case "upload":
            from mlx_mlm.cli.upload import upload

            return upload
        case "serve":
            from mlx_mlm.cli.serve import serve

            return serve
        case "inspect":
            from mlx_mlm.cli.inspection import inspect

            return inspect
        case "select":
            from mlx_mlm.cli.selection import select

            return select
        case "mask":
            from mlx_mlm.cli.mask import mask

            return mask
        case "demo" | "train" | "finetune" | "predict":
            from mlx_mlm.cli.tasks import demo, finetune, predict, train

            return {"demo": demo, "train": train, "finetune": finetune, "predict": predict}[name]
    return None


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # Not through click, whose stream would bypass the progress bar and garble it.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _command(cmd_name)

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
            hint = _INSPECT_HINT if isinstance(error, ReadError) and ctx.invoked_subcommand != "inspect" else ""
            raise click.ClickException(f"{error}{hint}") from None
        except click.ClickException as error:  # click quotes some arguments as they were typed.
            error.message = escaped(error.message)  # type: ignore[misc]
            raise
        except KeyboardInterrupt:
            raise SystemExit(130) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(escaped(f"{place}{error.strerror or error}.")) from None
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="mlx-mlm")
def main() -> None:
    """Masked language modelling on MLX: adapt BERT and ModernBERT to your own text."""
