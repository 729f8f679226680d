"""``mlx-mlm train``, ``finetune``, ``predict`` and ``demo``."""

import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

import mlx_mlm
from mlx_mlm.cli.options import GroupedCommand, aligned, echo, given_or_piped, json_option, settings_options, typed
from mlx_mlm.common.units import counted, format_duration, format_metric, format_size
from mlx_mlm.tasks import FINETUNING_TASKS, PredictSettings, settings_of
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training import command_start

if TYPE_CHECKING:
    from mlx_mlm.tasks.teaching import Distilled
    from mlx_mlm.training.forgetting import GeneralChange
    from mlx_mlm.training.run import Estimate, TrainResult


def print_estimate(estimate: "Estimate") -> None:
    echo(f"Steps:       {estimate.steps:,}")
    echo(f"One step:    {estimate.step_seconds:.3g} s")
    echo(f"Whole run:   {format_duration(estimate.seconds)}, without evaluating and saving")
    echo(f"Peak memory: {format_size(estimate.peak_memory)} so far")
    echo(str(estimate.plan))


def _general_line(general: "GeneralChange") -> str:
    line = f"General-text loss: {general.before.loss:.4f} before, {general.after.loss:.4f} after"
    change = general.loss_change
    if change.low is not None:
        line += f" (95% interval of the change: {change.low:+.2f} to {change.high:+.2f})"
    if general.much_forgotten:
        line += ". Much was forgotten: `mlx-mlm merge` with the starting model brings some back."
    return line


def _beside_teacher(compared: "Distilled", metrics: dict[str, float] | None) -> list[str]:
    both = (compared.teacher, compared.student)
    rows = [
        ["", "Teacher", "Student"],
        ["Parameters", *(f"{each.parameters:,}" for each in both)],
        ["Size", *(format_size(each.bytes) for each in both)],
        ["Examples a second", *(f"{each.examples_per_second:,.1f}" for each in both)],
    ]
    for name, value in (compared.teacher_metrics or {}).items():
        if metrics and name in metrics:
            label = f"Held-out {name.replace('_', ' ')}"
            rows.append([label, format_metric(name, value), format_metric(name, metrics[name])])
    return aligned(rows)


def print_result(result: "TrainResult") -> None:
    early = ", and stopped early" if result.stopped_early else ""
    echo(
        f"Trained {counted(result.steps, 'step')} on {result.tokens:,} tokens "
        f"in {format_duration(result.seconds)}{early}."
    )
    if result.before and result.after:
        width = max(map(len, result.after)) + 1
        for name, value in result.after.items():
            before, after = format_metric(name, result.before[name]), format_metric(name, value)
            label = f"{name.replace('_', ' ')}:"
            echo(f"Held-out {label:<{width}} {before} before, {after} after")
    for name, spread in (result.seeds or {}).items():
        mean, std, low, high = (format_metric(name, x) for x in (spread.mean, spread.std, spread.low, spread.high))
        echo(
            f"Over {len(spread.values)} seeds, {name.replace('_', ' ')}: mean {mean}, standard deviation {std}, "
            f"95% interval {low} to {high}"
        )
    if result.distillation:
        echo("\n".join(_beside_teacher(result.distillation, result.after)))
    if result.general:
        echo(_general_line(result.general))
    which = f"The best model, from step {result.result_step:,}," if result.result_step != result.steps else "The model"
    echo(f"{which} is in {result.output}. Try it:")
    echo(f"  {result.try_it}")


def run_and_print(run: Callable[[], "TrainResult"], *, as_json: bool, metrics_first: bool = False) -> None:
    """With ``metrics_first``, the JSON begins with the result's held-out metrics."""
    token = command_start.set(time.monotonic())  # Importing MLX counts towards --time too.
    try:
        result = run()
    finally:
        command_start.reset(token)
    from mlx_mlm.training.cluster import Cluster

    if not Cluster().is_rank_zero:
        return
    if as_json:
        echo(json.dumps((result.after if metrics_first and result.after else {}) | result.as_dict()))
    elif result.estimate:
        print_estimate(result.estimate)
    else:
        print_result(result)


@click.command("train", cls=GroupedCommand, settings=TrainSettings)
@settings_options(TrainSettings)
@click.option("--config", metavar="FILE.toml|RECIPE", help="Read settings from a file or a recipe. Flags override it.")
@json_option
def train(config: str | None, as_json: bool, **options: Any) -> None:
    """Adapt a model to your text, and write a folder that transformers loads."""
    run_and_print(lambda: mlx_mlm.train(config=config, **typed(options)), as_json=as_json)


@click.group("finetune")
def finetune() -> None:
    """Fine-tune a model for a task."""


def _add_task(task: str) -> None:
    kind = settings_of(task)

    @finetune.command(task, help=kind.__doc__, cls=GroupedCommand, settings=kind)
    @settings_options(kind)
    @click.option("--config", metavar="FILE.toml", help="Read settings from a file. Flags override it.")
    @json_option
    def run(config: str | None, as_json: bool, **options: Any) -> None:
        run_and_print(
            lambda: mlx_mlm.finetune(task, config=config, **typed(options)), as_json=as_json, metrics_first=True
        )


for _task in FINETUNING_TASKS:
    _add_task(_task)


@click.command("predict")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@settings_options(PredictSettings)
@json_option
def predict(texts: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Run a fine-tuned model over texts: to label them, for example, or to find their entities.

    With no TEXT or --data, or with -, each line of standard input is a text. With --output, the results are printed
    only if --json is given too.
    """
    given = given_or_piped(texts, options)
    settings = PredictSettings(**options)
    for result in mlx_mlm.stream_predictions(given, **options):
        if as_json:
            echo(json.dumps(result.as_dict()))
        elif not settings.output:
            echo("\n".join(result.lines()))


@click.command("demo")
@click.option("--output", default="weights/demo", show_default=True, metavar="DIR", help="The folder to write.")
@click.option("--steps", type=click.IntRange(1), help="Optimizer steps. Default: a few hundred.")
def demo(output: str, steps: int | None) -> None:
    """Adapt a tiny BERT to the Python language reference, and show what it learned.

    If the Hub cannot be reached, a tiny model is trained from scratch instead.
    """
    from mlx_mlm.training.demo import demo as run_demo

    result, before, after = run_demo(output, steps)
    for old, new in zip(before, after, strict=True):
        echo(click.style(f"\n{old.text}", bold=True), styled=True)
        for label, filled in (("before", old), ("after", new)):
            echo(f"  {label:<8}" + ", ".join(f"{fill.token} {fill.score:.0%}" for fill in filled.masks[0]))
    echo()
    print_result(result)
