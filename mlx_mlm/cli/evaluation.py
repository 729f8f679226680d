"""``mlx-mlm eval`` and ``compare``."""

import json
from typing import TYPE_CHECKING, Any

import click

import mlx_mlm
from mlx_mlm.cli.options import json_option, print_json, settings_options
from mlx_mlm.common.settings import declarations
from mlx_mlm.common.units import counted, format_metric
from mlx_mlm.inference.settings import CompareSettings, EvalSettings
from mlx_mlm.tasks import TaskOptions

if TYPE_CHECKING:
    from mlx_mlm.inference.compare import Change, Comparison


@click.command("eval")
@settings_options(EvalSettings)
@settings_options(TaskOptions)
@json_option
def evaluate(as_json: bool, **options: Any) -> None:
    """Measure a model's loss and accuracy on text, with the same 15% masked every time.

    For a fine-tuned model, give its task's metrics on labelled data.
    """
    task_options = {name: options.pop(name) for name in declarations(TaskOptions)}
    settings = EvalSettings(**options)
    from mlx_mlm.data.sources import check_sources

    check_sources(settings.data)
    if any(task_options.values()) or mlx_mlm.task_of(settings.model):
        _print_task(mlx_mlm.evaluate_task(**options, **task_options), as_json=as_json)
        return
    result = mlx_mlm.evaluate(**options)
    if as_json:
        print_json(result)
        return
    click.echo(f"Loss        {result.loss:.4f}")
    click.echo(f"Perplexity  {result.perplexity:.2f}")
    click.echo(f"Accuracy    {result.accuracy:.2%}")
    click.echo(f"{result.targets:,} targets among {result.tokens:,} tokens in {result.documents:,} documents")


def _print_task(metrics: dict[str, float], *, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(metrics))
        return
    examples = int(metrics.pop("examples"))
    for name, value in metrics.items():
        click.echo(f"{name.replace('_', ' '):<12}{format_metric(name, value)}")
    click.echo(counted(examples, "example"))


@click.command("compare")
@click.argument("before")
@click.argument("after")
@settings_options(CompareSettings)
@json_option
def compare(before: str, after: str, as_json: bool, **options: Any) -> None:
    """Show what one model gained and lost against another, on the same masks.

    BEFORE and AFTER are Hub ids or folders, with one vocabulary.
    """
    result = mlx_mlm.compare(before, after, **options)
    if as_json:
        print_json(result)
        return
    click.echo(_section("Your text", result))
    if result.general:
        click.echo("\n" + _section("General text", result.general))


def _change(change: "Change", scale: float, digits: int) -> str:
    interval = ""
    if change.low is not None and change.high is not None:
        interval = f"  {scale * change.low:+.{digits}f} to {scale * change.high:+.{digits}f}"
    return f"{scale * change.value:+10.{digits}f}{interval}"


def _verdict(change: "Change") -> str:
    if change.low is None or change.high is None:
        return "An interval needs targets in two or more distinct documents. See --split-by."
    if change.low <= 0 <= change.high:
        return "This text shows no clear difference in loss."
    return f"The second model is {'better' if change.value < 0 else 'worse'} on this text."


def _section(title: str, result: "Comparison") -> str:
    before, after = result.before, result.after
    size = f"{before.targets:,} targets among {before.tokens:,} tokens in {before.documents:,} documents"
    lines = [
        f"{click.style(title, bold=True)}: {size}",
        f"{'':10}{'Before':>10}{'After':>10}{'Change':>10}  95% interval",
        f"{'Loss':10}{before.loss:10.4f}{after.loss:10.4f}{_change(result.loss_change, 1, 4)}",
        f"{'Accuracy':10}{before.accuracy:10.2%}{after.accuracy:10.2%}{_change(result.accuracy_change, 100, 2)}",
        f"{'Perplexity':10}{before.perplexity:10.2f}{after.perplexity:10.2f}",
        _verdict(result.loss_change),
    ]
    for heading, words in (("Gained most", result.gained), ("Lost most", result.lost)):
        if words:
            lines += ["", f"{'Masked':>10}{'Before':>10}{'After':>10}{'Change':>10}  {heading}"]
        # A word holds only letters and digits, so it needs no escaping.
        lines += [
            f"{item.count:10,}{item.before:10.2f}{item.after:10.2f}{item.after - item.before:+10.2f}  {item.word}"
            for item in words
        ]
    return "\n".join(lines)
