"""``mlx-mlm finetune``."""

from typing import Any

import click

import mlx_mlm
from mlx_mlm.cli.options import GroupedCommand, json_option, settings_options, typed
from mlx_mlm.cli.train import run_and_print
from mlx_mlm.tasks import FINETUNING_TASKS, settings_of


@click.group("finetune")
def command() -> None:
    """Fine-tune an encoder for a task."""


def _add(task: str) -> None:
    kind = settings_of(task)

    @command.command(task, help=kind.__doc__, cls=GroupedCommand, settings=kind)
    @settings_options(kind)
    @click.option("--config", metavar="FILE.toml", help="Read settings from a file. Flags override it.")
    @json_option
    def run(config: str | None, as_json: bool, **options: Any) -> None:
        run_and_print(
            lambda: mlx_mlm.finetune(task, config=config, **typed(options)), as_json=as_json, metrics_first=True
        )


for _task in FINETUNING_TASKS:
    _add(_task)
