"""Questions, contexts and answers, from SQuAD's nested layout or from one record for each question."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import Key, cell_text, field, named_column
from mlx_mlm.data.files import File, Notes, printable
from mlx_mlm.data.labelled.columns import Table, is_empty, listed, text_columns
from mlx_mlm.data.labelled.reading import NO_LABEL, NO_TEXT, Item, Items, Reading
from mlx_mlm.tasks.qa import QaPredictSettings, QaSettings

LEVELS = ("data", "paragraphs", "qas")  # the lists of the nested layout, from the outside in
CONTEXT = ("context", "passage", "paragraph", "document", "text")
QUESTION = ("question", "query")
ANSWERS = ("answers", "answers.text", "answer", "answer.text", "answer_text")
_WRITTEN_AS_TEXT = re.compile(r"""\s*(\{\s*['"]|\[\s*['"{\]])""")  # an object or a list in a cell of a table
_NUMPY_ARRAY = re.compile(r"array\((\[.*?\])(?:,\s*dtype=\w+)?\)", re.DOTALL)


class Answers(NamedTuple):
    """A question is unanswerable if it has no ``texts``."""

    texts: tuple[str, ...]
    span: tuple[int, int] | None  # the characters of the first text that is in the context


def reading(settings: QaSettings) -> Reading:
    return Reading(
        functools.partial(answered_questions, settings=settings),
        group=lambda item: item.texts[1],  # the context
        labels=lambda items: [tuple(sorted(set(item.value.texts))) for item in items],
        flaw=_flaw,
        conflict_advice="Check --question-field. If a question has several right answers, list them in one record.",
        check=_check_answers,
        shown=lambda item: list(item.value.texts),
    )


def _flaw(item: Item) -> str | None:
    if item.value.texts and not item.value.span:
        return "have an answer that is not a part of their context. Check --label-field and --text-field."
    return None


def _check_answers(items: Items) -> None:
    if not any(item.value.span for item in items.train):
        raise MlxMlmError("No training question has an answer that is in its context. Check --label-field.")


def answered_questions(file: File, notes: Notes, settings: QaSettings) -> Iterator[Item]:
    """Items whose texts are a question and its context, and whose value is their :class:`Answers`."""
    table = Table(file, settings, notes, settings.text_field or "context")
    if not table:
        return
    question_key = _column(table, "question", "--question-field", settings.question_field, QUESTION)
    context_key = _column(table, "context", "--text-field", settings.text_field, CONTEXT)
    answers_key = _column(table, "answers", "--label-field", settings.label_field, ANSWERS)
    if len(answers_key) > 1 and answers_key[-1] == "text":
        answers_key = answers_key[:-1]  # the object that also has the offsets
    for line, record in _flat_records(table, LEVELS):
        question = table.exact_text(line, record, question_key).strip()
        context = table.exact_text(line, record, context_key)
        impossible = str(field(record, ("is_impossible",))).lower() in ("true", "1")
        cell = [] if impossible else field(record, answers_key)
        if not question or not context.strip():
            notes.add(NO_TEXT, line=line)
        elif cell is None:
            notes.add(f"{NO_LABEL}: their answers are missing (an empty list means unanswerable)", line=line)
        else:
            offsets = field(record, ("answer_start",))
            if offsets is None:
                offsets = field(record, ("answers.answer_start",))
            given = list(_answers_in(table, line, cell, offsets))
            notes.count("read as unanswerable questions", int(not given), warning=False)
            answers = Answers(tuple(text.strip() for text, _ in given), _first_span(context, given, notes, line))
            yield Item(file, line, (question, context), answers)


def asked_questions(
    file: File, notes: Notes, settings: QaPredictSettings
) -> Iterator[tuple[int, dict[str, Any], tuple[str, ...]]]:
    """Every record with its line, and its question and context; or with ``--question``, its context alone."""
    file = dataclasses.replace(file, verbatim=True)
    table = Table(file, settings, notes, settings.text_field or "context", plain=True)
    if not table:
        return
    if settings.question is not None:
        if _is_nested(table):
            key: Key = (settings.text_field or "context",)
        else:
            named = table.named("context", "--text-field", settings.text_field, CONTEXT)
            key = named or text_columns(table, None, None)[0]
        for line, record in _flat_records(table, LEVELS[:-1]):
            yield line, record, (table.exact_text(line, record, key),)
        return
    if len(table.columns) == 1 and not _is_nested(table):
        raise MlxMlmError(f"{file.name} has contexts but no questions. Give one with --question TEXT.")
    question_key = _column(table, "question", "--question-field", settings.question_field, QUESTION)
    context_key = _column(table, "context", "--text-field", settings.text_field, CONTEXT)
    for line, record in _flat_records(table, LEVELS):
        yield line, record, tuple(table.exact_text(line, record, key) for key in (question_key, context_key))


def _is_nested(table: Table) -> bool:
    return any(_holds_records(value) for level in LEVELS for value in table.columns.get((level,), ()))


def _holds_records(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _column(table: Table, part: str, flag: str, given: str | None, usual: Sequence[str]) -> Key:
    """The column that the user has ``given``, or else the first with a ``usual`` name. It may be empty."""
    if _is_nested(table):
        return (given or usual[0],)
    for name in (given, f"{given}.text") if given else usual:
        if key := named_column(list(table.columns), name):
            return table.choose(part, key)
    raise table.missing(f'column "{printable(given or usual[0])}"', flag)


def _flat_records(table: Table, levels: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The innermost records of these ``levels``. Each also has the keys of the records around it."""

    def flatten(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
        level = next((level for level in levels if _holds_records(record.get(level))), None)
        if level is None:
            yield record
            return
        outer = {key: value for key, value in record.items() if key != level}
        for inner in record[level]:
            yield from flatten(outer | inner)

    return ((line, flat) for line, record in table for flat in flatten(record))


def _answers_in(table: Table, line: int, cell: Any, offset: Any) -> Iterator[tuple[str, int | None]]:
    """Each answer's text and offset, from a text, an object with ``text`` and ``answer_start``, or a list of either."""
    if isinstance(cell, str) and _WRITTEN_AS_TEXT.match(cell):
        written = _NUMPY_ARRAY.sub(r"\1", cell.strip())
        parsed = listed(written if written.startswith("[") else f"[{written}]")
        cell = parsed if isinstance(parsed, list) else cell
    if isinstance(cell, dict):
        if "text" not in cell:
            raise table.file.error(line, 'an answer has no "text". Give each one a "text" and an "answer_start".')
        yield from _answers_in(table, line, cell["text"], cell.get("answer_start", cell.get("start")))
    elif isinstance(cell, list):
        offsets = listed(offset)
        offsets = offsets if isinstance(offsets, list) else [offsets]
        for index, each in enumerate(cell):
            yield from _answers_in(table, line, each, offsets[index] if index < len(offsets) else None)
    elif not is_empty(cell):
        number = re.fullmatch(r"\[?(\d{1,12})(\.0)?\]?", str(offset).strip())
        yield cell_text(table.file, line, cell, table.notes), int(number[1]) if number else None


def _first_span(
    context: str, answers: Sequence[tuple[str, int | None]], notes: Notes, line: int
) -> tuple[int, int] | None:
    """Where to learn the answer. An offset is trusted only if the answer's text is there."""
    for text, offset in answers:
        if offset is not None and context.startswith(text, offset):
            return offset + len(text) - len(text.lstrip()), offset + len(text.rstrip())
    for text, offset in answers:
        if spans := _occurrences(context, text):
            if offset is not None:
                notes.add("moved answers whose answer_start is wrong to the nearest place with their text", line=line)
            elif len(spans) > 1:
                notes.add("took the first of several places for answers with no answer_start", line=line)
            return min(spans, key=lambda span: abs(span[0] - (offset or 0)))
    if answers:
        notes.add("found answers that are not in their context", line=line)
    return None


def _occurrences(context: str, text: str) -> list[tuple[int, int]]:
    """The spans of ``text``, with any spacing. Whole words are preferred, and then the same case."""
    words = r"\s+".join(map(re.escape, text.split()))
    for pattern in (rf"(?<!\w){words}(?!\w)", words):
        for flags in (0, re.IGNORECASE):
            if spans := [match.span() for match in re.finditer(pattern, context, flags)]:
                return spans
    return []
