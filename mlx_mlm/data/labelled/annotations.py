"""From the records of an annotation tool's export to plain ones: a text's fields, with a label or with entities."""

import itertools
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import SAMPLE
from mlx_mlm.data.files import File, Notes, Record, listing, printable
from mlx_mlm.data.labelled.annotation_tools import TOOLS, Opinion, Row, Tool, paired, with_listed_choices
from mlx_mlm.data.options import ReadOptions

Wanted = Literal["labels", "entities", "texts"]
Rows = list[tuple[int, Row]]

_MAJORITY, _LATEST = "majority", "latest"
_OWN_COLUMNS = ("entities", "label", "labels", "tags", "ner_tags")  # in which a text's own fields may have entities


def plain_records(
    file: File, records: Iterable[Record], options: ReadOptions, notes: Notes, wanted: Wanted
) -> Iterator[Record]:
    """The records with the ``wanted`` annotations under "label" or "entities". Those of no tool pass unchanged.

    Rows that were rejected, cancelled or never annotated are skipped, unless only the texts are wanted.
    """
    found = paired(records)
    sample = list(itertools.islice(found, SAMPLE))
    found = itertools.chain(sample, found)
    objects = [record for _, record in sample if isinstance(record, dict)]
    tool = TOOLS.get(options.format or "") or next((each for each in TOOLS.values() if each.matches(objects)), None)
    label_field = getattr(options, "label_field", None) or ""
    if label_field == "answer" and tool is TOOLS["prodigy"]:
        tool = None  # The answer is the label.
    if label_field.startswith("cats.") and tool is TOOLS["spacy"]:
        tool = None  # The score of one category is the label.
    if wanted == "texts":
        if tool is TOOLS["spacy"] and not any("text" in record for record in objects):
            return ((line, row.fields) for line, row in _rows(file, found, tool))
        return found
    if tool is None:
        if getattr(options, "annotator", None):
            notes.add("has no annotators for --annotator to choose from")
        if label_field.endswith(".choices"):
            return found
        return ((line, with_listed_choices(record)) for line, record in found)
    notes.add(f"read as an export of {tool.name}", warning=False)
    rows = _merged(_rows(file, found, tool))
    if tool is TOOLS["label-studio"]:
        _name_texts(rows, options, wanted)
    return _Export(file, rows, options, notes, wanted).records()


def _rows(file: File, records: Iterable[Record], tool: Tool) -> Iterator[tuple[int, Row]]:
    for line, record in records:
        try:
            rows = list(tool.rows(record))
        except (LookupError, TypeError, AttributeError, ValueError):
            raise file.error(
                line,
                f"{printable(repr(record), 80)} is not a record as {tool.name} exports them. "
                "Correct it, or check --format.",
            ) from None
        yield from ((line, row) for row in rows)


def _merged(rows: Iterable[tuple[int, Row]]) -> Rows:
    """Join the rows in which several annotators judge one task."""
    merged = []
    first: dict[Any, Row] = {}
    for line, row in rows:
        if row.key is not None and first.setdefault(row.key, row) is not row:
            first[row.key].opinions += row.opinions
        else:
            merged.append((line, row))
    return merged


def _name_texts(rows: Rows, options: ReadOptions, wanted: Wanted) -> None:
    """Label Studio does not say which key of "data" was annotated, but its entities quote that text."""
    given = [options.text_field, getattr(options, "pair_field", None), getattr(options, "label_field", None)]
    if any(name and name.startswith("data.") for name in given):
        for _, row in rows:
            row.fields = {"data": row.fields}
    if options.text_field or wanted != "entities":
        return
    quoting: Counter[str] = Counter()
    for _, row in rows:
        spans = [span for opinion in row.opinions for spans in opinion.entities.values() for span in spans]
        for span in (span for span in spans if isinstance(span["start"], int) and isinstance(span["text"], str)):
            texts = {key: text for key, text in row.fields.items() if isinstance(text, str)}
            quoting.update(key for key, text in texts.items() if text.startswith(span["text"], span["start"]))
    best = [key for key, count in quoting.items() if count == max(quoting.values())]
    if len(best) == 1:
        for _, row in rows:
            row.fields["text"] = row.fields.pop(best[0], None)


class _Export:
    """Chooses which of an export's annotations become the label or the entities of each text."""

    def __init__(self, file: File, rows: Rows, options: ReadOptions, notes: Notes, wanted: Wanted) -> None:
        self.file, self.rows, self.options, self.notes = file, rows, options, notes
        self.annotator: str | None = getattr(options, "annotator", None)
        opinions = [opinion for _, row in rows for opinion in row.opinions]
        labels = list(dict.fromkeys(name for opinion in opinions for name in opinion.labels))
        entities = list(dict.fromkeys(name for opinion in opinions for name in opinion.entities))
        self.as_answers = wanted == "labels" and hasattr(options, "question_field") and bool(entities)
        self.has_spans = wanted == "entities" or self.as_answers
        self.names = entities if self.has_spans else labels
        self.column = "answers" if self.as_answers else "entities" if self.has_spans else "label"
        given = getattr(options, "label_field", None)
        if given in self.names:
            self.names = [given]
            self.column = given
        elif given not in (None, self.column):
            self.names = []  # The user has named one of the text's own fields.
        if len(self.names) > 1 and not self.has_spans:
            raise MlxMlmError(
                f"{file.name} has labels under {printable(listing(self.names, limit=20), 600)}. "
                f"Choose one, as in --label-field {shlex.quote(printable(self.names[0], 60))}."
            )
        self.others = entities if self.has_spans else labels
        annotators = sorted({opinion.annotator for opinion in opinions if opinion.annotator})
        if self.annotator not in (None, _MAJORITY, _LATEST, *annotators) and not file.optional:
            known = printable(listing(annotators, limit=20), 600) or "not named"
            raise MlxMlmError(
                f'{file.name} has no annotator "{printable(str(self.annotator))}". Its annotators are {known}. '
                "Check --annotator."
            )

    def records(self) -> Iterator[Record]:
        chosen = [(line, row, opinion) for line, row in self.rows if (opinion := self._chosen(line, row))]
        values = [self._value(opinion) for _, _, opinion in chosen]
        is_single = (
            not self.has_spans
            and getattr(self.options, "problem", None) != "multi-label"
            and not any(row.is_multiple for _, row in self.rows)
            and not any(isinstance(value, list) and len(value) > 1 for value in values)
        )
        for (line, row, opinion), value in zip(chosen, values, strict=True):
            if self.has_spans and value is None:
                self.notes.add("skipped rows whose tags are not all known", line=line)
            elif self.names or (self.has_spans and not self.others and row.fields.keys().isdisjoint(_OWN_COLUMNS)):
                if is_single and isinstance(value, list):
                    value = value[0] if value else None
                if self.as_answers:
                    value = [{"text": span.get("text"), "answer_start": span.get("start")} for span in value]
                yield line, _with_value(row.fields, self.column, value)
            else:
                own = opinion.entities if self.has_spans else opinion.labels
                yield line, {name: own.get(name) for name in self.others} | row.fields

    def _value(self, opinion: Opinion) -> Any:
        if not self.has_spans:
            return opinion.labels.get(self.names[0], []) if self.names else None
        lists = [opinion.entities.get(name, []) for name in self.names]
        if len(lists) == 1:
            return lists[0]
        return [span for spans in lists if isinstance(spans, list) for span in spans]

    def _compared(self, opinion: Opinion) -> frozenset[str]:
        """The opinion without its order, ids and times."""
        value = self._value(opinion)
        keys = ("start", "end", "start_offset", "end_offset", "label")
        parts = value if isinstance(value, list) else [value]
        return frozenset(repr([part.get(key) for key in keys] if isinstance(part, dict) else part) for part in parts)

    def _chosen(self, line: int, row: Row) -> Opinion | None:
        """The opinion to learn from. A row that has none is counted as skipped."""
        if not row.opinions:
            self.notes.add(f"skipped rows {row.skipped}", line=line)
            return None
        opinions = sorted(row.opinions, key=lambda opinion: opinion.time)
        if self.annotator not in (None, _MAJORITY, _LATEST):
            if own := [opinion for opinion in opinions if opinion.annotator == self.annotator]:
                return own[-1]
            self.notes.add("skipped rows that only other annotators have annotated", line=line)
            return None
        opinions = [opinion for opinion in opinions if opinion.is_final] or opinions
        votes = Counter(map(self._compared, opinions))
        if len(votes) == 1 or self.annotator == _LATEST:
            return opinions[-1]
        if self.annotator is None:
            raise self._disagreement(line, opinions)
        (best, count), (_, second) = votes.most_common(2)
        if count == second:
            self.notes.add("skipped rows on which the annotators are tied", line=line)
            return None
        return next(opinion for opinion in opinions if self._compared(opinion) == best)

    def _disagreement(self, line: int, opinions: Sequence[Opinion]) -> MlxMlmError:
        names = list(dict.fromkeys(printable(opinion.annotator, 60) for opinion in opinions if opinion.annotator))
        whose = f" (by {listing(names, limit=10)})" if names else ""
        one = f", or one person, as in --annotator {shlex.quote(names[0])}" if names else ""
        return self.file.error(
            line,
            f"the {len(opinions)} annotations of this text{whose} differ. "
            f"Choose with --annotator {_MAJORITY} or --annotator {_LATEST}{one}.",
        )


def _with_value(fields: dict[str, Any], column: str, value: Any) -> dict[str, Any]:
    """A name with a dot, such as spans.sc, is that of a nested column."""
    outer, dot, inner = column.partition(".")
    return fields | {outer: {inner: value} if dot else value}
