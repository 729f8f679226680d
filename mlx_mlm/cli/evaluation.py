"""``mlx-mlm eval`` and ``compare``."""

import json
from typing import TYPE_CHECKING, Any

import click

import mlx_mlm
from mlx_mlm.cli.options import aligned, echo, json_option, print_json, settings_options, typed
from mlx_mlm.common.settings import declarations
from mlx_mlm.common.units import counted, format_metric
from mlx_mlm.data.files import printable
from mlx_mlm.inference.settings import CompareSettings, EvalSettings, MistakeOptions
from mlx_mlm.objectives.breakdown import Breakdown, label_text
from mlx_mlm.tasks import TaskOptions

if TYPE_CHECKING:
    from mlx_mlm.inference.compare import Change, Comparison
    from mlx_mlm.tasks.finetuned import TaskMetrics

MATRIX_LABELS = 20
MATRIX_WIDTH = 80  # Columns whose labels need more characters than this are numbered.
MISTAKE_CHARACTERS = 150


@click.command("eval")
@settings_options(EvalSettings)
@settings_options(TaskOptions)
@settings_options(MistakeOptions)
@json_option
def evaluate(as_json: bool, mistakes: int, **options: Any) -> None:
    """Measure a model's loss and accuracy on text, with the same 15% masked every time.

    A causal model predicts each next token instead.
    For a fine-tuned model, give its task's metrics on labelled data, and its scores and mistakes by class.
    With --task search, measure how well an embedder finds documents, beside BM25.
    """
    task_options = {name: options.pop(name) for name in declarations(TaskOptions)}
    settings = EvalSettings(**options)
    from mlx_mlm.data.sources import check_sources

    check_sources(settings.data)
    if task_options["task"] == "search":
        metrics = mlx_mlm.evaluate_task(**typed(options | task_options))
        _print_search(metrics, task_options["mode"] or "dense", as_json=as_json)
        return
    if any(task_options.values()) or mlx_mlm.task_of(settings.locate(settings.model)):
        _print_task(mlx_mlm.evaluate_task(**options, **task_options, mistakes=mistakes), as_json=as_json)
        return
    result = mlx_mlm.evaluate(**options)
    if as_json:
        print_json(result)
        return
    echo(f"Loss        {result.loss:.4f}")
    echo(f"Perplexity  {result.perplexity:.2f}")
    echo(f"Accuracy    {result.accuracy:.2%}")
    echo(f"{result.targets:,} targets among {result.tokens:,} tokens in {result.documents:,} documents")


def _print_search(metrics: "TaskMetrics", mode: str, *, as_json: bool) -> None:
    if as_json:
        echo(json.dumps(metrics.as_dict() | {"mode": mode}))
        return
    names = {"ndcg_at_10": "nDCG@10", "recall_at_100": "Recall@100", "mrr_at_10": "MRR@10"}
    prefixes = {"BM25": "bm25_"} if mode == "lexical" else {mode.capitalize(): "", "BM25": "bm25_"}
    rows = [[title, *(f"{metrics[prefix + name]:.2%}" for name in names)] for title, prefix in prefixes.items()]
    echo("\n".join(aligned([["", *names.values()], *rows])))
    proxy = " (a proxy: the queries were made from the documents)" if metrics["proxy"] else ""
    echo(f"Queries: {metrics['queries']:,}. Documents: {metrics['documents']:,}{proxy}.")


def _print_task(metrics: "TaskMetrics", *, as_json: bool) -> None:
    if as_json:
        echo(json.dumps(metrics.as_dict()))
        return
    examples = int(metrics.pop("examples"))
    for name, value in metrics.items():
        echo(f"{name.replace('_', ' '):<12}{format_metric(name, value)}")
    echo(counted(examples, "example"))
    if metrics.breakdown and metrics.breakdown.per_class:
        for section in (_class_lines, _matrix_lines, _mistake_lines):
            if lines := section(metrics.breakdown):
                echo("\n".join(["", *lines]))


def _class_lines(breakdown: Breakdown) -> list[str]:
    rows = [
        [label, f"{scores.precision:.2%}", f"{scores.recall:.2%}", f"{scores.f1:.2%}", f"{scores.support:,}"]
        for label, scores in breakdown.per_class.items()
    ]
    return aligned([["", "Precision", "Recall", "F1", "Support"], *rows])


def _matrix_lines(breakdown: Breakdown) -> list[str]:
    matrix = breakdown.matrix(MATRIX_LABELS)
    names = headings = [label_text(label) for label in matrix.labels]
    if sum(len(name) + 2 for name in names) > MATRIX_WIDTH:
        headings = [str(number) for number in range(1, len(names) + 1)]
        names = [f"{number:>2} {name}" for number, name in zip(headings, names, strict=True)]
    rows = [[name, *(f"{count:,}" for count in counts)] for name, counts in zip(names, matrix.counts, strict=True)]
    part = "" if matrix.complete else f" of the {MATRIX_LABELS} most confused labels"
    return [f"Confusion matrix{part} (rows: expected; columns: predicted)", *aligned([["", *headings], *rows])]


def _mistake_lines(breakdown: Breakdown) -> list[str]:
    lines = ["Most confident mistakes"] if breakdown.mistakes else []
    for mistake in breakdown.mistakes:
        expected, predicted = (printable(label_text(label)) for label in (mistake.expected, mistake.predicted))
        before, entity, after = mistake.excerpt(MISTAKE_CHARACTERS)
        text = f"{before}[{entity}]{after}" if entity else before
        lines.append(f"{mistake.score:.4f}  expected {expected}, predicted {predicted} ({mistake.file}:{mistake.line})")
        lines.append(f"        {printable(text, len(text))}")
    return lines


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
    echo(_section("Your text", result), styled=True)
    if result.general:
        echo("\n" + _section("General text", result.general), styled=True)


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
