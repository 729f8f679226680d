"""report.html: one page with no scripts and no links. It is shared with the model, so it names no folders."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from html import escape
from importlib import resources
from typing import NamedTuple, TypedDict

from mlx_mlm.common.units import format_duration, format_size, in_percent, is_share
from mlx_mlm.data.files import printable
from mlx_mlm.ops import device
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.training.card import shareable_settings
from mlx_mlm.training.run import Run, TrainResult
from mlx_mlm.training.run_folder import Record

MOST_POINTS = 400

Point = tuple[float, float]  # a step and a value


@dataclass(slots=True)
class _Bucket:
    count: int = 0
    steps: float = 0.0
    total: float = 0.0
    weight: float = 0.0

    def absorb(self, other: "_Bucket") -> "_Bucket":
        self.count += other.count
        self.steps += other.steps
        self.total += other.total
        self.weight += other.weight
        return self


class Series:
    """Weighted means of ``width`` values in a row. The width doubles whenever there would be too many."""

    def __init__(self) -> None:
        self.buckets: list[_Bucket] = []
        self.width = 1

    def add(self, step: int, value: float, weight: float = 1.0) -> None:
        buckets = self.buckets
        if len(buckets) == MOST_POINTS and buckets[-1].count == self.width:
            buckets[:] = [left.absorb(right) for left, right in zip(buckets[::2], buckets[1::2], strict=True)]
            self.width *= 2
        if not buckets or buckets[-1].count == self.width:
            buckets.append(_Bucket())
        buckets[-1].absorb(_Bucket(1, step, value * weight, weight))

    def points(self, smoothing: int = 0) -> list[Point]:
        """Each point is the mean of its bucket and up to ``smoothing`` on either side."""
        points = []
        for index, bucket in enumerate(self.buckets):
            near = self.buckets[max(0, index - smoothing) : index + smoothing + 1]
            points.append((bucket.steps / bucket.count, sum(b.total for b in near) / sum(b.weight for b in near)))
        return points


class History:
    """``series`` has the columns of metrics.jsonl by name, and ``speed`` in tokens a second."""

    def __init__(self) -> None:
        self.series: defaultdict[str, Series] = defaultdict(Series)
        self.skipped = 0
        self.peak_memory = 0
        self._tokens, self._seconds = 0, 0.0

    def add(self, entry: Record) -> None:
        step = entry["step"]
        self.skipped += bool(entry.get("skipped"))
        self.peak_memory = max(self.peak_memory, entry.get("peak_memory", 0))
        for name, value in entry.items():
            drawn = name in ("loss", "learning_rate", "peak_memory") or name.startswith("eval_")
            if drawn and isinstance(value, int | float) and math.isfinite(value):
                self.series[name].add(step, value)
        if (seconds := entry.get("seconds", 0) - self._seconds) > 0:
            self.series["speed"].add(step, (entry["tokens"] - self._tokens) / seconds, seconds)
            self._tokens, self._seconds = entry["tokens"], entry["seconds"]


MOST_DOTS = 30
_LEFT, _RIGHT, _TOP, _BOTTOM = 42, 10, 10, 22


class Line(NamedTuple):
    points: Sequence[Point]
    style: str  # a class of the style sheet
    dots: bool = False
    area: bool = False


def ticks(low: float, high: float, most: int, smallest: float = 0.0) -> list[float]:
    """Round numbers, evenly spaced and at least ``smallest`` apart, from ``low`` or below to ``high`` or above."""
    span = max(high - low, abs(high) / 100) or 1.0
    power = 10.0 ** math.floor(math.log10(span / most))
    stride = max(smallest, next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * most >= span))
    first = math.floor(low / stride + 1e-9)
    return [number * stride for number in range(first, max(first + 1, math.ceil(high / stride - 1e-9)) + 1)]


def compact(value: float) -> str:
    """A number short enough for an axis."""
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.1e}".replace(".0e", "e").replace("e-0", "e-") if 0 < abs(value) < 0.01 else f"{value:.4g}"


def chart(
    title: str,
    lines: Sequence[Line],
    last_step: float,
    size: tuple[int, int],
    label: Callable[[float], str] = compact,
) -> str:
    """Steps run from 0 to ``last_step``. A chart with an area starts at zero, since the area would mislead if not."""
    lines = [line for line in lines if line.points]
    if not lines:
        return '<p class="empty">Nothing measured yet.</p>'
    (width, height), values = size, [value for line in lines for _, value in line.points]
    levels = ticks(0 if any(line.area for line in lines) else min(values), max(values), max(3, height // 32))
    last_step = max(1, last_step)

    def x(step: float) -> str:
        return f"{_LEFT + step / last_step * (width - _LEFT - _RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{_TOP + (levels[-1] - value) / (levels[-1] - levels[0]) * (height - _TOP - _BOTTOM):.1f}"

    parts = [f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}, by step">']
    for level in levels:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(level)}H{width - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(level)}" dy="4" text-anchor="end">{label(level)}</text>')
    for step in ticks(0, last_step, width // 70, smallest=1):
        if step <= last_step:
            parts.append(f'<text x="{x(step)}" y="{height - 4}" text-anchor="middle">{compact(step)}</text>')
    for points, style, dots, area in lines:
        path = " ".join(f"{x(step)},{y(value)}" for step, value in points)
        parts.append(f'<g class="{style}">')
        if area:
            parts.append(f'<polygon points="{x(points[0][0])},{y(0)} {path} {x(points[-1][0])},{y(0)}"/>')
        parts.append(f'<polyline points="{path}"/>')
        if len(points) <= (MOST_DOTS if dots else 1):
            for step, value in points:
                tip = f"<title>Step {step:,.0f}: {label(value)}</title>"
                parts.append(f'<circle cx="{x(step)}" cy="{y(value)}" r="3.5">{tip}</circle>')
        parts.append("</g>")
    return "".join(parts) + "</svg>"


RELOAD_SECONDS = 15
_WIDE, _TALL, _SMALL = (660, 220), (305, 220), (305, 105)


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


def _text(value: object) -> str:
    """Everything from a user, a corpus or a vocabulary passes through here."""
    return escape(printable(str(value), 1000))


def page(view: View) -> str:
    run, settings = view.run, shareable_settings(view.run)
    name = _text(run.folder.path.resolve().name)
    origin = settings["model"] if run.settings.origin == run.settings.model else run.settings.origin
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    reload = f'<meta http-equiv="refresh" content="{RELOAD_SECONDS}">' if view.running else ""
    rows = "".join(
        f"<div><dt>{key.replace('_', '-')}</dt><dd>{_text(value)}</dd></div>" for key, value in settings.items()
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">{reload}
<title>{name} · mlx-mlm</title>
<style>{style}</style></head><body><main>
<header><div><h1>{name}</h1>
<p><b>{_text(origin)}</b> trained on <b>{_text(settings["data"])}</b></p></div>
{_status(view)}</header>
{_notes(view)}
<section class="tiles">{_tiles(view)}</section>
<section class="charts">{_charts(view)}</section>
{_examples(view)}
<section class="card"><h2>Settings</h2><dl>{rows}</dl></section>
<footer>mlx-mlm {_text(run.record["mlx_mlm"])} on {_text(device.describe())} ·
written {_text(time.strftime("%Y-%m-%d %H:%M:%S %Z"))}</footer>
</main></body></html>
"""


def _status(view: View) -> str:
    state, timeline = view.run.state, view.run.timeline
    if view.result:
        early = " early" if view.result.stopped_early else ""
        return f'<p class="status good">Finished{early} at step {state.step:,}</p>'
    where = f"step {state.step:,}" + (f" of {timeline.total_steps:,}" if timeline.total_steps else "")
    if not view.running:
        return f'<p class="status bad">Stopped at {where}</p>'
    left = f", {format_duration(seconds)} left" if (seconds := timeline.seconds_left()) else ""
    return f'<p class="status">Running at {time.strftime("%H:%M")}: {where}{left}</p>'


def _notes(view: View) -> str:
    result, notes = view.result, []
    if not view.running and not result:
        command = f"mlx-mlm {view.run.settings.command} --output FOLDER --resume"
        notes.append(f"This run did not finish. <code>{command}</code> continues it.")
    if result and result.result_step != result.steps:
        notes.append(f"The saved model is that of step {result.result_step:,}, which had {view.run.task.wording.best}.")
    if result and result.before and result.after and result.after["loss"] > result.before["loss"]:
        notes.append("The held-out loss rose. Try a lower learning rate, fewer steps or more text.")
    if view.run.valid_rows is None:
        notes.append("There is no held-out text, so this page cannot tell learning from memorising.")
    if view.history.skipped:
        notes.append(f"Steps skipped because the loss or the gradient was not finite: {view.history.skipped:,}.")
    return "".join(f'<p class="note">{note}</p>' for note in notes)


def _tile(title: str, figure: str, remark: str) -> str:
    return f'<div class="card"><h2>{title}</h2><p class="figure">{figure}</p><p class="remark">{remark}</p></div>'


def _score(run: Run) -> str:
    """The held-out metric that is shown beside the loss."""
    known = run.state.before or {}
    return next(
        (name for name in (*run.objective.selection_metrics, *known) if name in known and is_share(name)), "accuracy"
    )


def _tiles(view: View) -> str:
    run, state, tiles = view.run, view.run.state, []
    after, step = (view.result.after, view.result.result_step) if view.result else (state.latest, state.latest_step)
    for name, better in (("loss", -1), (_score(run), 1)):
        if not state.before or name not in state.before:
            continue
        old, title = state.before[name], f"Held-out {name.replace('_', ' ')}"
        form = ".1%" if in_percent(name) else ".3f"
        if not after or not step:
            tiles.append(_tile(title, f"{old:{form}}", "before training"))
            continue
        change = after[name] - old
        amount = f"{100 * change:+.1f} points" if in_percent(name) else f"{change:+.3f}"
        amount = amount.replace("-", "−")
        remark = f'<b class="{"good" if change * better >= 0 else "bad"}">{amount}</b> by step {step:,}'
        tiles.append(_tile(title, f"<span>{old:{form}} →</span> {after[name]:{form}}", remark))
    if not tiles and (losses := view.history.series["loss"].points(_smoothing(view))):
        tiles.append(_tile("Training loss", f"{losses[-1][1]:.3f}", "mean of the latest steps"))
    passes = f"{state.rows / len(run.train_rows):,.2f} passes over {len(run.corpus.train):,} {run.task.wording.text}s"
    tiles.append(_tile("Tokens trained on", f"{state.tokens:,}", passes))
    if state.seconds:
        pace = f"{state.tokens / state.seconds:,.0f} tokens/s, {format_size(view.history.peak_memory)} at most"
        tiles.append(_tile("Time in steps", format_duration(state.seconds), pace))
    return "".join(tiles)


def _smoothing(view: View) -> int:
    return len(view.history.series["loss"].buckets) // 25


def _charts(view: View) -> str:
    series, run = view.history.series, view.run
    last = run.state.step if view.result else max(run.state.step, run.timeline.total_steps or 0)
    held_out, accuracy = series["eval_loss"].points(), series[f"eval_{_score(run)}"].points()

    def card(title: str, drawing: str, key: str = "", span: str = "") -> str:
        return f'<figure class="card {span}"><figcaption><h2>{title}</h2>{key}</figcaption>{drawing}</figure>'

    def small(title: str, name: str, unit: float = 1) -> str:
        points = [(step, value / unit) for step, value in series[name].points()]
        return card(title, chart(title, [Line(points, "plain", area=True)], last, _SMALL))

    losses = [
        Line(series["loss"].points(), "train faint"),
        Line(series["loss"].points(_smoothing(view)), "train"),
        Line(held_out, "held", dots=True),
    ]
    key = '<span class="key train">training</span>' + '<span class="key held">held out</span>' * bool(held_out)
    if accuracy:
        line = Line(accuracy, "held", dots=True)
        top = card("Loss by step", chart("Loss", losses, last, _WIDE), key, "two")
        name = _score(run).replace("_", " ")
        label = (lambda value: f"{compact(100 * value)}%") if in_percent(_score(run)) else compact
        top += card(f"Held-out {name}", chart(name.capitalize(), [line], last, _TALL, label))
    else:
        top = card("Loss by step", chart("Loss", losses, last, (1015, _WIDE[1])), key, "three")
    unit, size = ("GB", 2**30) if view.history.peak_memory >= 2**30 else ("MB", 2**20)
    return (
        top
        + small("Learning rate", "learning_rate")
        + small("Tokens per second", "speed")
        + small(f"Peak memory, {unit}", "peak_memory", size)
    )


def _examples(view: View) -> str:
    if not view.before:
        return ""
    tokenizer, rows = view.run.pretrained.tokenizer, []
    columns = {"Before": view.before} | ({f"After step {view.after_step:,}": view.after} if view.after else {})
    for index, example in enumerate(view.examples):
        right = example["ids"][example["place"]]
        cells = "".join(f"<td>{_fills(fills[index], right, tokenizer)}</td>" for fills in columns.values())
        rows.append(f'<tr><td class="sentence" dir="auto">{_sentence(example, tokenizer)}</td>{cells}</tr>')
    heads = "".join(f"<th>{title}</th>" for title in columns)
    return (
        '<section class="card"><table><thead><tr><th>Held-out sentences, with the marked word masked</th>'
        f"{heads}</tr></thead><tbody>{''.join(rows)}</tbody></table></section>"
    )


def _sentence(example: Example, tokenizer: Tokenizer) -> str:
    ids, place = example["ids"], example["place"]
    # Decoding longer and longer beginnings keeps the spaces as the tokenizer would set them.
    left, through, whole = (
        " ".join(tokenizer.backend.decode(ids[:end], skip_special_tokens=False).split())
        for end in (place, place + 1, len(ids))
    )
    word = through[len(left) :].lstrip()
    start = len(through) - len(word)
    return f"{_text(whole[:start])}<mark>{_text(word)}</mark>{_text(whole[len(through) :])}"


def _fills(fills: Fills, right: int, tokenizer: Tokenizer) -> str:
    """The right word is always among them: if it is not a likely one, it takes the last place."""
    guesses = list(zip(fills["ids"], fills["scores"], strict=True))
    if right not in fills["ids"]:
        guesses[-1] = (right, fills["right"])
    lines = []
    for token, score in guesses:
        text = tokenizer.backend.decode([token], skip_special_tokens=False)
        kind = "" if token != right else " right" if right in fills["ids"] else " missed"
        percent = f"{score:.0%}" if score >= 0.095 else f"{score:.1%}" if score >= 0.001 else "&lt;0.1%"
        lines.append(
            f'<div class="fill{kind}"><bdi>{_text(text.strip() or repr(text))}</bdi>'
            f'<i><i style="width:{score:.1%}"></i></i><span>{percent}</span></div>'
        )
    return "".join(lines)
