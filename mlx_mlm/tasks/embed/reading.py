"""Reads an embedder's training data: single texts, pairs with or without hard negatives, and scored pairs."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import Key, field, named_column, simplified
from mlx_mlm.data.files import File, Notes, printable
from mlx_mlm.data.labelled.columns import LABEL, TEXT, Table, has_words, is_prose
from mlx_mlm.data.labelled.reading import NO_TEXT, Item, Reading
from mlx_mlm.data.options import SimilarityOptions
from mlx_mlm.tasks.classify.reading import as_number, number_of
from mlx_mlm.tasks.embed import EmbedderSettings
from mlx_mlm.tasks.rerank.reading import PASSAGE, POSITIVE, QUERY, RELEVANCE_WORDS

SINGLE, PAIR, SCORED = "a single text", "a pair with no score", "a scored pair"
_SCORE = ("score", "similarity", "similarity score", "relatedness score", "relevance", "is duplicate", *LABEL[:3])
_NEGATIVE = re.compile(r"(hard ?)?neg(ative)?s?( (text|passage|doc|document)s?)? ?\d*")
_SHORT_NAME = r'"?\w+( \w+)?"?'
_HEADER = re.compile(rf"{_SHORT_NAME}([,;|\t]{_SHORT_NAME})+")
_ROW = re.compile(r'[,;|].*\D[,;|]"?-?\d+([.,]\d+)?"?$')


class Target(NamedTuple):
    """The target of a tokenized example. The data's fingerprint hashes this class's name and fields: keep them."""

    texts: Sequence[int]  # a number for each piece, the same for equal ones
    skipped: Sequence[int]  # the tokens of each piece's prompt that are not pooled
    score: float | None = None  # from -1 to 1
    twins: bool = False  # SimCSE: both pieces are the same text, with different dropout.


class _Columns(NamedTuple):
    first: Key
    second: Key | None = None
    negatives: Sequence[Key] = ()
    score: Key | None = None


def shape_of(item: Item) -> str:
    return SINGLE if len(item.texts) == 1 else PAIR if item.value is None else SCORED


def reading(settings: EmbedderSettings) -> Reading:
    return Reading(
        functools.partial(read_examples, options=settings),
        functools.partial(read_examples, options=settings, held_out=True),
        group=lambda item: item.texts if shape_of(item) == SCORED else item.texts[0],
        inputs=lambda item: item.texts[:2],
        labels=_scores,
    )


def _scores(items: Sequence[Item]) -> list[float] | None:
    return [item.value for item in items] if all(shape_of(item) == SCORED for item in items) else None


def read_examples(file: File, notes: Notes, options: SimilarityOptions, *, held_out: bool = False) -> Iterator[Item]:
    """An item's texts are an anchor, a positive and any negatives; its value is a pair's score, or None.

    A ``held_out`` file may have another shape than the training data, and so may lack the columns that flags name.
    """
    header = options.text_field or options.label_field or "text"
    tabular = not held_out and (options.pair_field or options.label_field or options.negative_field)
    table = Table(file, options, notes, header, plain=not (tabular or _looks_like_table(file, options, header)))
    if not table:
        return
    columns = _columns(table, options, held_out)
    if list(table.columns) == [("text",)] and file.suffix in (".jsonl", ".ndjson"):
        # The JSON reader yields each item of a list separately, so group them by line.
        lines = itertools.groupby(table, lambda record: record[0])
        items = (Item(file, n, tuple(table.text(n, each, columns.first) for _, each in some)) for n, some in lines)
    else:
        items = (item for line, record in table for item in _items(table, columns, line, record))
    for item in items:
        if all(item.texts):
            yield item
        else:
            notes.add(NO_TEXT, line=item.line)


def _looks_like_table(file: File, options: SimilarityOptions, header: str) -> bool:
    """Whether what would be read as plain text is a table under another name, or on standard input."""
    if options.split_by != "auto" or options.format:
        return False
    by_line = SimilarityOptions(split_by="line", encoding=options.encoding)
    sample = Table(file, by_line, Notes(), header, plain=True).columns
    lines = sample.get(("text",), []) if len(sample) == 1 else []
    return bool(lines) and (_are_rows(lines) or bool(_HEADER.fullmatch(str(lines[0])[:2000].strip())))


def _are_rows(lines: list[Any]) -> bool:
    """Whether most lines have a tab, or end in a score."""
    stripped = [str(line).strip() for line in lines]
    return sum("\t" in line or bool(_ROW.search(line[-500:])) for line in stripped) > 0.7 * len(lines)


def _columns(table: Table, options: SimilarityOptions, held_out: bool) -> _Columns:
    def given(part: str, flag: str, name: str | None) -> Key | None:
        absent = held_out and name is not None and named_column(list(table.columns), name) is None
        return None if absent else table.named(part, flag, name)

    first = given("text", "--text-field", options.text_field)
    second = given("pair", "--pair-field", options.pair_field)
    score = given("score", "--label-field", options.label_field)
    negatives = [key for name in options.negative_field if (key := given("negatives", "--negative-field", name))]
    usual = [key for key in table.free() if _NEGATIVE.fullmatch(simplified(key[-1]))]
    negatives = negatives or [table.choose("negatives", key) for key in usual]
    first = first or table.named("text", "", None, (*QUERY, "sent0", *TEXT))
    if first and not second:
        second = table.named("pair", "", None, (*POSITIVE, "sent1", *PASSAGE))
    if first is None or not (second or simplified(first[-1]) in TEXT[:2] or options.text_field):
        first, second, more = _by_position(table, first, second)
        negatives += [table.choose("negatives", key) for key in more]
        if second is None and options.loss != "simcse":
            _check_single(table, table.columns[first])
    if second is None:
        if score or negatives or (options.loss in ("contrastive", "cosine") and not held_out):
            raise table.missing("second column of text", "--pair-field")
        return _Columns(first)
    if score and negatives:
        raise MlxMlmError(f"{table.file.name} has both scores and negatives. Leave out --label-field.")
    return _Columns(first, second, negatives, None if negatives else score or _score(table, first, options))


def _by_position(table: Table, first: Key | None, second: Key | None) -> tuple[Key, Key | None, list[Key]]:
    """Choose columns by position. Only a file with no header may have a third and more, which are negatives."""
    prose = table.free(is_prose)
    nameless = all(key[-1].isdecimal() for key in table.columns)
    found = table.free(has_words) if not (prose or first) or (nameless and len(prose) < 2) else prose
    if first is None:
        first = table.only("text", "--text-field", found[:1])
        found = found[1:]
    if found and not second:
        second = table.only("pair", "--pair-field", found[:1] if nameless else found)
    return first, second, [key for key in found if key != second] if nameless else []


def _check_single(table: Table, texts: list[Any]) -> None:
    """Refuse a damaged table of pairs, which would otherwise be read as plain text."""
    if _are_rows(texts):
        cause = "lines that look like a table's rows, but are not all alike. Remove any title above the table"
    elif table.free(_are_scores):
        cause = "numbers, but only one column of text. Add the second text of each pair"
    else:
        return
    raise MlxMlmError(f"{table.file.name} has {cause}; or to learn from plain text, give --loss simcse.")


def _score(table: Table, first: Key, options: SimilarityOptions) -> Key | None:
    if (named := table.named("score", "", None, _SCORE)) and simplified(first[-1]) == "premise":
        raise MlxMlmError(
            f"The labels of {table.file.name} look like kinds of inference, not degrees of similarity. Keep only the "
            f"entailed pairs, with no labels; or if they are scores, give --label-field {printable(named[-1], 40)}."
        )
    numeric = table.free(_are_scores)
    if named or not numeric:
        return named
    if all(key[-1].isdecimal() for key in numeric):
        fractions = [key for key in numeric if any((as_number(value) or 0) % 1 for value in table.columns[key])]
        return table.only("score", "--label-field", fractions or numeric)
    if options.loss in (None, "cosine"):
        raise MlxMlmError(
            f'{table.file.name} has numbers in the column "{printable(".".join(numeric[0]), 40)}". If they score the '
            "pairs, name it with --label-field; if every pair belongs together, give --loss contrastive."
        )
    return None


def _are_scores(values: list[Any]) -> bool:
    """Whether the values are mostly numbers, and are not row numbers."""
    numbers = [number for value in values if (number := as_number(value)) is not None]
    counting = len(numbers) > 2 and all(b - a == 1 for a, b in itertools.pairwise(numbers))
    return len(numbers) > len(values) / 2 and not counting


def _items(table: Table, columns: _Columns, line: int, record: dict[str, Any]) -> Iterator[Item]:
    first = table.text(line, record, columns.first)
    if columns.second is None:
        yield Item(table.file, line, (first,))
    elif columns.score:
        value = field(record, columns.score)
        pair = (first, table.text(line, record, columns.second))
        item = Item(table.file, line, pair, RELEVANCE_WORDS.get(str(value).strip().lower(), value))
        yield item._replace(value=number_of(item)) if all(pair) else item
    else:
        negatives = [text for key in columns.negatives for text in table.texts(line, record, key)]
        for positive in table.texts(line, record, columns.second) or [""]:
            yield Item(table.file, line, (first, positive, *negatives))
