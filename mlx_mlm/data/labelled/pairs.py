"""Queries with their passages, in the layouts of sentence-transformers. Embedders and rerankers both read these."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import Key, field, named_column, simplified
from mlx_mlm.data.labelled.cells import as_number, lacks_number, number_of
from mlx_mlm.data.labelled.columns import PAIR, TEXT, Table, are_row_numbers, is_empty, listed
from mlx_mlm.data.labelled.reading import NO_LABEL, NO_TEXT, Item
from mlx_mlm.data.options import PassageOptions

QUERY = ("query", "question", "qtext", "anchor", "sentence1", "text1", "text a", "sent0")
PASSAGE = ("passage", "answer", "atext", "document", "doc", "response", *PAIR, *TEXT[:2])
POSITIVE = ("positive", "positives", "pos")
_POSITIVE = re.compile(r"pos(itive)?s?( (text|passage|doc|document|ctx|context)s?)? ?\d*")
_NEGATIVE = re.compile(r"(hard ?)?neg(ative)?s?( (text|passage|doc|document|ctx|context)s?)? ?\d*")
PASSAGE_LISTS = ("docs", "documents", "passages", "passages.passage text", "candidates")
_SCORE_LISTS = ("scores", "passages.is selected")
_RELEVANCE_WORDS = {"true": 1.0, "yes": 1.0, "relevant": 1.0, "false": 0.0, "no": 0.0, "irrelevant": 0.0}
_WRITTEN_LIST = re.compile(r"""\s*\[\s*['"{\]]""")


class Query(NamedTuple):
    """A text, with passages and their relevance: 1 for a positive, 0 for a negative, or what the data gives."""

    line: int
    text: str
    passages: list[tuple[str, float]]
    scored: bool = False  # whether each passage has a degree of similarity, and not a place among the others


class Columns(NamedTuple):
    """With a ``score``, the ``passages`` are judged by it. Otherwise they are positives."""

    query: Key | None
    passages: Sequence[Key] = ()
    negatives: Sequence[Key] = ()
    score: Key | None = None
    candidates: Key | None = None  # Those of its passages that are not positives are negatives.


def named_columns(table: Table, options: PassageOptions, roles: tuple[str, str], *, lenient: bool = False) -> Columns:
    """The columns that flags name, and those with the usual names, except a score's.

    ``roles`` are what the task calls the two texts. With ``lenient``, a file may lack the columns that flags name.
    """

    def given(role: str, flag: str, name: str | None) -> Key | None:
        absent = lenient and name is not None and named_column(list(table.columns), name) is None
        return None if absent else table.named(role, flag, name)

    def matching(role: str, names: re.Pattern[str]) -> list[Key]:
        found = [key for key in table.free() if names.fullmatch(simplified(key[-1]))]
        return [table.choose(role, key) for key in found if not are_numbers(table.columns[key])]

    query = given(roles[0], "--text-field", options.text_field)
    passage = given(roles[1], "--pair-field", options.pair_field)
    score = given("score", "--label-field", options.label_field)
    negatives = [key for name in options.negative_field if (key := given("negatives", "--negative-field", name))]
    if score and negatives:
        raise MlxMlmError("--label-field and --negative-field both say which passages are relevant. Keep one.")
    if not (score or negatives):
        negatives = matching("negatives", _NEGATIVE)
    passages = [passage] if passage else matching("positives", _POSITIVE)
    query = query or table.named(roles[0], "", None, (*QUERY, *TEXT) if passages or negatives else QUERY)
    if query and not passages and (passage := table.named(roles[1], "", None, ("sent1", *PASSAGE, *PASSAGE_LISTS))):
        passages = [passage]
    return Columns(query, passages, negatives, score)


def named_score(table: Table, names: Sequence[str]) -> Key | None:
    return table.named("score", "", None, (*names, *_SCORE_LISTS))


def are_numbers(values: Sequence[Any]) -> bool:
    """Whether the values are mostly numbers, or words such as "yes" that stand for numbers."""
    values = [value for value in values if not lacks_number(value)]
    return sum(as_number(_relevance(value)) is not None for value in values) > len(values) / 2


def are_scores(values: Sequence[Any]) -> bool:
    """Whether the values are mostly numbers, and are not row numbers."""
    numbers = [f"{number:.15g}" for value in values if (number := as_number(value)) is not None]
    return bool(numbers) and are_numbers(values) and not are_row_numbers(numbers)


def _relevance(value: Any) -> Any:
    return _RELEVANCE_WORDS.get(str(value).strip().lower(), value)


def table_queries(table: Table, columns: Columns) -> Iterator[Query]:
    """The records that have a query and a passage, and a score if the table has scores."""
    assert columns.query
    cells = [listed(value) for value in table.columns[columns.score]] if columns.score else []
    # A list of zeros and ones beside a list of passages says which of them are the positives.
    marks = all(isinstance(cell, list) and all(as_number(_relevance(x)) in (0, 1) for x in cell) for cell in cells)
    for line, record in table:
        text = table.text(line, record, columns.query)
        passages = [each for key in columns.passages for each in _texts(table, line, field(record, key))]
        negatives = [each for key in columns.negatives for each in _texts(table, line, field(record, key))]
        if columns.candidates:
            positives = set(passages)
            negatives += [x for x in _texts(table, line, field(record, columns.candidates)) if x not in positives]
        if not text or not any([*passages, *negatives]):
            table.notes.add(NO_TEXT, line=line)
            continue
        scores: Sequence[float | None] = [1.0] * len(passages) + [0.0] * len(negatives)
        if columns.score:
            scores = _scores(table, line, field(record, columns.score), len(passages))
        judged = [(each, x) for each, x in zip([*passages, *negatives], scores, strict=True) if each and x is not None]
        if None in scores:
            table.notes.add("skipped passages with no score" if judged else NO_LABEL, line=line)
        if judged:
            yield Query(line, text, judged, scored=not marks)


def _texts(table: Table, line: int, cell: Any) -> list[str]:
    """The texts of a cell that holds one or a list of them. Empty ones are kept, since scores line up with them."""
    if isinstance(cell, str) and _WRITTEN_LIST.match(cell):
        cell = listed(cell)
    return [table.clean(line, titled(each)) for each in (cell if isinstance(cell, list) else [cell])]


def titled(passage: Any) -> Any:
    """The text of a passage that is an object, after its title if it has one. Other values are returned unchanged."""
    if not isinstance(passage, dict) or "text" not in passage:
        return passage
    return " ".join(str(part) for part in (passage.get("title"), passage["text"]) if not is_empty(part))


def _scores(table: Table, line: int, cell: Any, count: int) -> list[float | None]:
    """A score, or None, for each of ``count`` passages."""
    cell = listed(cell)
    values = cell if isinstance(cell, list) else [cell] * count
    if len(values) != count:
        raise table.file.error(line, f"this row has {count} passages and {len(values)} scores. Give each one a score.")
    return [None if lacks_number(x) else number_of(Item(table.file, line, (), _relevance(x))) for x in values]
