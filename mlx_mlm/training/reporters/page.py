"""report.html: one page with no scripts and no links. It is shared with the model, so it names no folders."""

import functools
import html
import json
import math
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypedDict

import jinja2

from mlx_mlm.common.units import format_duration, format_size, in_percent, is_share
from mlx_mlm.data.files import printable
from mlx_mlm.objectives.breakdown import Breakdown, label_text
from mlx_mlm.ops import device
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.training.card import shareable_settings
from mlx_mlm.training.forgetting import GeneralChange
from mlx_mlm.training.reporters.charts import Line, Series, chart, compact, template_environment
from mlx_mlm.training.run import Run, TrainResult
from mlx_mlm.training.run_folder import Record

RELOAD_SECONDS = 15
_FULL, _WIDE, _TALL, _SMALL = (1015, 220), (660, 220), (305, 220), (305, 105)  # sizes of charts


class History:
    """``series`` has the columns of metrics.jsonl by name, and ``speed`` in tokens a second."""

    def __init__(self) -> None:
        self.series: defaultdict[str, Series] = defaultdict(Series)
        self.last_steps: dict[str, int] = {}  # the last step that has each column
        self.skipped = 0
        self.peak_memory = 0
        self._tokens, self._seconds = 0, 0.0

    def add(self, entry: Record) -> None:
        step = entry["step"]
        self.last_steps |= dict.fromkeys(entry, int(step))
        self.skipped += bool(entry.get("skipped"))
        self.peak_memory = max(self.peak_memory, entry.get("peak_memory", 0))
        for name, value in entry.items():
            drawn = name in ("loss", "learning_rate", "peak_memory") or name.startswith("eval_")
            if drawn and isinstance(value, int | float) and math.isfinite(value):
                self.series[name].add(step, value)
        if (seconds := entry.get("seconds", 0) - self._seconds) > 0:
            self.series["speed"].add(step, (entry["tokens"] - self._tokens) / seconds, seconds)
            self._tokens, self._seconds = entry["tokens"], entry["seconds"]


class Example(TypedDict):
    """A sentence without special tokens, in which ``ids[place]`` is a whole word."""

    ids: list[int]
    place: int


class Fills(TypedDict):
    """The likeliest ids, their probabilities, and the probability of the right one."""

    ids: list[int]
    scores: list[float]
    right: float


@dataclass
class View:
    """All that the page shows. ``before`` and ``after`` have an entry for each example, or none."""

    run: Run
    history: History
    running: bool = True
    result: TrainResult | None = None
    examples: list[Example] = field(default_factory=list)
    before: list[Fills] = field(default_factory=list)
    after: list[Fills] = field(default_factory=list)
    after_step: int = 0
    breakdown: Breakdown | None = None
    breakdown_step: int = 0


class _Tile(NamedTuple):
    title: str
    figure: str
    remark: str
    before: str = ""
    change: str = ""
    improved: bool = False


class _Figure(NamedTuple):
    title: str
    svg: str
    span: str = ""  # a class of the style sheet
    legend: Sequence[tuple[str, str]] = ()  # the style and the name of each line


class _Guess(NamedTuple):
    text: str
    score: float
    style: str


@functools.cache
def _templates() -> jinja2.Environment:
    environment = template_environment()
    environment.filters["printable"] = lambda value: printable(str(value), 1000)
    environment.filters["label"] = label_text
    environment.filters["percent"] = _percent
    return environment


def _percent(score: float) -> str:
    if score < 0.001:
        return "<0.1%"
    return f"{score:.0%}" if score >= 0.095 else f"{score:.1%}"


def page(view: View) -> str:
    run = view.run
    settings = shareable_settings(run)
    status, status_style = _status(view)
    stopped = not view.running and not view.result
    template = _templates().get_template("page.html")
    return template.render(
        name=run.folder.path.resolve().name,
        origin=settings["model"] if run.settings.model else run.settings.origin,
        settings=settings,
        reload_seconds=RELOAD_SECONDS if view.running else None,
        status=status,
        status_style=status_style,
        resume_command=f"mlx-mlm {run.settings.command} --output FOLDER --resume" if stopped else None,
        notes=_notes(view),
        tiles=_tiles(view),
        figures=_figures(view),
        example_headings=[*_example_columns(view)],
        kept_examples=json.dumps({"sentences": view.examples, "before": view.before}) if view.before else None,
        examples=_examples(view),
        breakdown=view.breakdown,
        breakdown_step=view.breakdown_step,
        version=run.record["mlx_mlm"],
        device=device.describe(),
        written=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
    )


def _status(view: View) -> tuple[str, str]:
    """The text and its style."""
    state = view.run.state
    timeline = view.run.timeline
    if view.result:
        early = " early" if view.result.stopped_early else ""
        return f"Finished{early} at step {state.step:,}", "good"
    where = f"step {state.step:,}" + (f" of {timeline.total_steps:,}" if timeline.total_steps else "")
    if not view.running:
        return f"Stopped at {where}", "bad"
    left = f", {format_duration(seconds)} left" if (seconds := timeline.seconds_left()) else ""
    return f"Running at {time.strftime('%H:%M')}: {where}{left}", ""


def _notes(view: View) -> list[str]:
    result = view.result
    notes = []
    if result and result.result_step != result.steps:
        notes.append(f"The saved model is that of step {result.result_step:,}, which had {view.run.task.wording.best}.")
    if result and result.weight not in (None, 1):
        notes.append(
            f"The saved model is a mix with the starting one. The trained weights' share is {result.weight:g}."
        )
    if result and result.before and result.after and result.after["loss"] > result.before["loss"]:
        notes.append("The held-out loss rose. Try a lower learning rate, fewer steps or more text.")
    if result and result.general and result.general.much_forgotten:
        notes.append(
            "The model forgot much of what it knew of general text. If that matters, mlx-mlm merge with the starting "
            "model brings some back."
        )
    phase = view.run.objective.first_phase
    if phase and (step := view.history.last_steps.get(f"{phase}_loss")):
        notes.append(
            f"Up to step {step:,}, training was {phase}. Its loss cannot be compared with the later one, and the "
            "held-out loss may rise meanwhile."
        )
    if view.run.valid_rows is None:
        notes.append("There is no held-out text, so this page cannot tell learning from memorising.")
    if view.history.skipped:
        notes.append(f"Steps skipped because the loss or the gradient was not finite: {view.history.skipped:,}.")
    return notes


def _shown_metric(run: Run) -> str:
    """The held-out metric that is shown beside the loss."""
    known = run.state.before or {}
    return next(
        (name for name in (*run.objective.selection_metrics, *known) if name in known and is_share(name)), "accuracy"
    )


def _tiles(view: View) -> list[_Tile]:
    run = view.run
    state = run.state
    tiles = []
    after, step = (view.result.after, view.result.result_step) if view.result else (state.latest, state.latest_step)
    for name, better in (("loss", -1), (_shown_metric(run), 1)):
        if not state.before or name not in state.before:
            continue
        old = state.before[name]
        title = f"Held-out {name.replace('_', ' ')}"
        form = ".1%" if in_percent(name) else ".3f"
        if not after or not step:
            tiles.append(_Tile(title, f"{old:{form}}", "before training"))
            continue
        change = after[name] - old
        amount = f"{100 * change:+.1f} points" if in_percent(name) else f"{change:+.3f}"
        amount = amount.replace("-", "−")
        figure = f"{after[name]:{form}}"
        tiles.append(_Tile(title, figure, f"by step {step:,}", f"{old:{form}}", amount, change * better >= 0))
    if not tiles and (losses := view.history.series["loss"].points(_smoothing(view))):
        tiles.append(_Tile("Training loss", f"{losses[-1][1]:.3f}", "mean of the latest steps"))
    if view.result and view.result.general:
        tiles.append(_general_tile(view.result.general))
    passes = f"{state.rows / len(run.train_rows):,.2f} passes over {len(run.corpus.train):,} {run.task.wording.text}s"
    tiles.append(_Tile("Tokens trained on", f"{state.tokens:,}", passes))
    if state.seconds:
        pace = f"{state.tokens / state.seconds:,.0f} tokens/s, {format_size(view.history.peak_memory)} at most"
        tiles.append(_Tile("Time in steps", format_duration(state.seconds), pace))
    return tiles


def _general_tile(general: GeneralChange) -> _Tile:
    change = general.loss_change
    remark = "in one document" if change.low is None else f"95% interval {change.low:+.2f} to {change.high:+.2f}"
    amount, remark = (text.replace("-", "−") for text in (f"{change.value:+.3f}", remark))
    before, after = f"{general.before.loss:.3f}", f"{general.after.loss:.3f}"
    return _Tile("Loss on general text", after, remark, before, amount, change.value <= 0)


def _smoothing(view: View) -> int:
    return len(view.history.series["loss"].buckets) // 25


def _figures(view: View) -> list[_Figure]:
    run = view.run
    series = view.history.series
    last = run.state.step if view.result else max(run.state.step, run.timeline.total_steps or 0)
    held_out = series["eval_loss"].points()
    losses = [
        Line(series["loss"].points(), "train faint"),
        Line(series["loss"].points(_smoothing(view)), "train"),
        Line(held_out, "held", dots=True),
    ]
    legend = [("train", "training"), ("held", "held out")] if held_out else [("train", "training")]
    metric = _shown_metric(run)
    if scores := series[f"eval_{metric}"].points():
        name = metric.replace("_", " ")
        label = (lambda value: f"{compact(100 * value)}%") if in_percent(metric) else compact
        svg = chart(name.capitalize(), [Line(scores, "held", dots=True)], last, _TALL, label)
        figures = [
            _Figure("Loss by step", chart("Loss", losses, last, _WIDE), "two", legend),
            _Figure(f"Held-out {name}", svg),
        ]
    else:
        figures = [_Figure("Loss by step", chart("Loss", losses, last, _FULL), "three", legend)]
    unit, size = ("GB", 2**30) if view.history.peak_memory >= 2**30 else ("MB", 2**20)
    for title, name, divisor in (
        ("Learning rate", "learning_rate", 1),
        ("Tokens per second", "speed", 1),
        (f"Peak memory, {unit}", "peak_memory", size),
    ):
        points = [(step, value / divisor) for step, value in series[name].points()]
        figures.append(_Figure(title, chart(title, [Line(points, "plain", area=True)], last, _SMALL)))
    return figures


def _example_columns(view: View) -> dict[str, list[Fills]]:
    columns = {"Before": view.before, f"After step {view.after_step:,}": view.after}
    return {heading: fills for heading, fills in columns.items() if fills}


def quoted_examples(path: Path) -> Record | None:
    """The sentences of an earlier page, with their first fills. No other file of a run holds the user's text."""
    with suppress(OSError, ValueError):
        if found := re.search(r'<meta name="mlx-mlm-examples" content="([^"]*)">', path.read_text("utf-8")):
            return json.loads(html.unescape(found[1]))
    return None


def _examples(view: View) -> list[tuple[tuple[str, str, str], list[list[_Guess]]]]:
    """Each sentence, with the guesses before training and, if there are any, after it."""
    columns = _example_columns(view).values()
    if not columns:
        return []
    tokenizer = view.run.pretrained.tokenizer
    rows = []
    for index, example in enumerate(view.examples):
        right = example["ids"][example["place"]]
        rows.append((_sentence(example, tokenizer), [_guesses(fills[index], right, tokenizer) for fills in columns]))
    return rows


def _sentence(example: Example, tokenizer: Tokenizer) -> tuple[str, str, str]:
    """The text before the masked word, the word, and the text after it."""
    ids = example["ids"]
    place = example["place"]
    # Decode prefixes of the sentence, so that the spaces are where the tokenizer would put them.
    left, through, whole = (
        " ".join(tokenizer.backend.decode(ids[:end], skip_special_tokens=False).split())
        for end in (place, place + 1, len(ids))
    )
    word = through[len(left) :].lstrip()
    start = len(through) - len(word)
    return whole[:start], word, whole[len(through) :]


def _guesses(fills: Fills, right: int, tokenizer: Tokenizer) -> list[_Guess]:
    """The likeliest words. If the right word is not among them, it replaces the last."""
    scored = list(zip(fills["ids"], fills["scores"], strict=True))
    right_style = "right"
    if right not in fills["ids"]:
        scored[-1] = (right, fills["right"])
        right_style = "missed"
    guesses = []
    for token, score in scored:
        text = tokenizer.backend.decode([token], skip_special_tokens=False)
        guesses.append(_Guess(text.strip() or repr(text), score, right_style if token == right else ""))
    return guesses
