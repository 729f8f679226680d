"""``mlx-mlm inspect``."""

import json
from collections import Counter
from typing import TYPE_CHECKING, Any

import click

import mlx_mlm
from mlx_mlm.cli.options import aligned, echo, json_option, settings_options
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.files import listing, printable
from mlx_mlm.tasks import InspectSettings

if TYPE_CHECKING:
    from mlx_mlm.data.observing import FileReport
    from mlx_mlm.tasks.inspection import Inspection

MAX_FILES, MAX_LABELS = 20, 50  # --json has them all.
LINE_CHARACTERS = 1000


@click.command("inspect")
@settings_options(InspectSettings)
@json_option
def inspect(as_json: bool, **options: Any) -> None:
    """Show what a run would see in your data, without a model.

    If a run would refuse the data, what could be read is shown, and then the error.
    """
    result = mlx_mlm.inspect(**options)
    if as_json:
        echo(json.dumps(result.as_dict(), default=str))
    else:
        sections = [_files, _totals, _labels, _spreads, _skipped, _samples, _findings]
        echo("\n\n".join("\n".join(lines) for section in sections if (lines := section(result))))
    if result.error:
        raise MlxMlmError(result.error)


def _text(text: str) -> str:
    return printable(text, LINE_CHARACTERS)


def _files(result: "Inspection") -> list[str]:
    """With many files, those that were not read in full come first."""
    files = result.files
    if len(files) > MAX_FILES:
        files = sorted(files, key=lambda file: (not file.first_rows, file.use == "unread" or file.examples > 0))
    lines = [line for file in files[:MAX_FILES] for line in _file_lines(file, _noun(result))]
    if rest := Counter(f"{file.format or 'not opened'}, {file.use}" for file in files[MAX_FILES:]):
        kinds = "; ".join(f"{count:,} {kind}" for kind, count in rest.most_common())
        lines.append(f"{counted(rest.total(), 'more file')}, which --json lists: {kinds}")
    return lines


def _noun(result: "Inspection") -> str:
    return "example" if result.task else "document"


def _file_lines(file: "FileReport", noun: str) -> list[str]:
    facts = [file.format, file.split and f"{file.split} split", file.use]
    if file.use != "unread":
        facts.append(counted(file.examples, noun))
    lines = [f"{file.name}: {', '.join(fact for fact in facts if fact)}"]
    if file.columns:
        lines.append(f"  columns: {listing([printable(name, 40) for name in file.columns], limit=30)}")
    lines += [f"  {_text(what)}" + (f": {count:,}" if count > 1 else "") for what, count in file.notes.items()]
    if file.first_rows:
        lines += ["  first rows:", *(f"    {_text(row)}" for row in file.first_rows)]
    return lines


def _totals(result: "Inspection") -> list[str]:
    if not result.examples:
        return []
    total = f"{counted(result.examples, _noun(result))} {'read before the error' if result.error else 'to train on'}"
    if result.held_out and any(file.use == "held out" for file in result.files):
        total += f", and {result.held_out:,} more held out"
    elif result.held_out:
        total += f", of which {result.held_out:,} would be held out"
    about = "about " if result.duplicates_estimated else ""
    duplicates = f"Duplicates of an earlier {_noun(result)}: {about}{result.duplicates:,}"
    if result.duplicates and not result.task:
        duplicates += ". train removes them, and near duplicates too, unless you give --no-deduplicate."
    return [total, duplicates]


def _labels(result: "Inspection") -> list[str]:
    if not result.labels:
        return []
    total = sum(result.labels.values())
    rows = [[name, f"{count:,}", f"{count / total:.1%}"] for name, count in Counter(result.labels).most_common()]
    if len(rows) > MAX_LABELS:
        rows[MAX_LABELS - 10 : -10] = [[f"({len(rows) - MAX_LABELS:,} more)", "", ""]]
    return aligned([[counted(len(result.labels), "label"), "Count", "Share"], *rows])


def _spreads(result: "Inspection") -> list[str]:
    rows = [
        [f"Length in {unit}", *(f"{value:,.0f}" for value in spread.values())]
        for unit, spread in result.lengths.items()
        if spread
    ]
    if result.amounts and not result.labels:
        rows.append(["Label", *(f"{value:.4g}" for value in result.amounts.values())])
    return aligned([["", "Least", "Median", "Mean", "95%", "Most"], *rows]) if rows else []


def _skipped(result: "Inspection") -> list[str]:
    return [f"{_text(what[0].upper() + what[1:])}: {count:,}" for what, count in result.skipped.items()]


def _samples(result: "Inspection") -> list[str]:
    lines = []
    for sample in result.samples:
        place = f"line {sample['line']}" if "line" in sample else sample["place"]
        lines.append(f"From {sample['file']}, {place}:" if place else f"From {sample['file']}:")
        lines += [f"  {_text(text)}" for text in sample["texts"]]
        if (label := sample.get("label")) is not None:
            lines.append(f"  -> {_text(json.dumps(label, ensure_ascii=False, default=str))}")
    return lines


def _findings(result: "Inspection") -> list[str]:
    others = [finding for finding in result.findings if finding.message not in (result.error or "")]
    return [f"Warning: {finding.message}" for finding in others]
