"""Reads an embedder's training data: single texts, pairs with or without hard negatives, and scored pairs."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import Key, simplified
from mlx_mlm.data.files import File, Notes, printable
from mlx_mlm.data.labelled import beir, pairs, plain_text
from mlx_mlm.data.labelled.cells import as_number
from mlx_mlm.data.labelled.columns import LABEL, TEXT, Table, has_words, is_prose
from mlx_mlm.data.labelled.pairs import Columns, Query, are_numbers, are_scores
from mlx_mlm.data.labelled.reading import NO_TEXT, Item, Reading
from mlx_mlm.data.options import SimilarityOptions

SINGLE, PAIR, SCORED = "a single text", "a pair with no score", "a scored pair"
LOSSES = {SINGLE: "simcse", PAIR: "contrastive", SCORED: "cosine"}
_SCORE = ("score", "similarity", "similarity score", "relatedness score", "relevance", "is duplicate", *LABEL[:3])


class Target(NamedTuple):
    """The target of a tokenized example. The data's fingerprint hashes this class's name and fields: keep them."""

    texts: Sequence[int]  # a number for each piece, the same for equal ones
    skipped: Sequence[int]  # the tokens of each piece's prompt that are not pooled
    score: float | None = None  # from -1 to 1
    twins: bool = False  # SimCSE: both pieces are the same text, with different dropout.


def shape_of(item: Item) -> str:
    return SINGLE if len(item.texts) == 1 else PAIR if item.value is None else SCORED


def reading(settings: SimilarityOptions) -> Reading:
    return Reading(
        functools.partial(read_examples, options=settings),
        functools.partial(read_examples, options=settings, held_out=True),
        arrange=beir.judgements_only,
        group=lambda item: item.texts if shape_of(item) == SCORED else item.texts[0],
        inputs=lambda item: item.texts[:2],
        labels=_scores,
        check=lambda items: loss_for(items.given, settings.loss),
        conflict_advice="Check --text-field, --pair-field and --label-field.",
    )


def common_shape(items: Sequence[Item]) -> str:
    shape = shape_of(first := items[0])
    if mismatch := next((item for item in items if shape_of(item) != shape), None):
        raise mismatch.error(
            f"this is {shape_of(mismatch)}, and {first.file.name}, line {first.line}, is {shape}. Give them one shape."
        )
    return shape


def loss_for(items: Sequence[Item], wanted: str | None) -> str:
    """The ``wanted`` loss, or else the one for the items' shape. It is refused if the items do not suit it."""
    loss = wanted or LOSSES[common_shape(items)]
    if loss == "cosine":
        if common_shape(items) != SCORED:
            raise items[0].error("--loss cosine needs scores, and this row has none. Name them with --label-field.")
        if len({item.value for item in items}) < 2:
            raise MlxMlmError("Every pair has the same score. If all belong together, give --loss contrastive.")
    if loss == "contrastive" and common_shape(items) == SINGLE:
        raise items[0].error("--loss contrastive needs pairs, and this is a single text. Leave it out.")
    return loss


def _scores(items: Sequence[Item]) -> list[float] | None:
    return [item.value for item in items] if all(shape_of(item) == SCORED for item in items) else None


def read_examples(file: File, notes: Notes, options: SimilarityOptions, *, held_out: bool = False) -> Iterator[Item]:
    """An item's texts are an anchor, a positive and any negatives; its value is a pair's score, or None.

    A ``held_out`` file may have another shape than the training data, and so may lack the columns that flags name.
    """
    if collection := beir.collection_of(file):
        queries = beir.read_queries(file, collection, notes, options, mine_negatives=False)
        yield from (item for query in queries for item in _items(file, notes, query))
        return
    header = options.text_field or options.label_field or "text"
    tabular = not held_out and (options.pair_field or options.label_field or options.negative_field)
    table = Table(file, options, notes, header, plain=not (tabular or plain_text.holds_records(file, options, header)))
    if not table:
        return
    columns = _columns(table, options, held_out)
    if columns.passages:
        yield from (item for query in pairs.table_queries(table, columns) for item in _items(file, notes, query))
        return
    assert columns.query
    for line, record in table:
        if text := table.text(line, record, columns.query):
            yield Item(file, line, (text,))
        else:
            notes.add(NO_TEXT, line=line)


def _items(file: File, notes: Notes, query: Query) -> list[Item]:
    if query.scored:
        return [Item(file, query.line, (query.text, passage), score) for passage, score in query.passages]
    positives = [passage for passage, relevance in query.passages if relevance > 0]
    negatives = [passage for passage, relevance in query.passages if relevance <= 0]
    if not positives:
        notes.add(f"{NO_TEXT} that is a positive", line=query.line)
    return [Item(file, query.line, (query.text, positive, *negatives)) for positive in positives]


def _columns(table: Table, options: SimilarityOptions, held_out: bool) -> Columns:
    """The columns that have names, and then the others by their order."""
    first, passages, negatives, score, _ = pairs.named_columns(table, options, ("text", "pair"), lenient=held_out)
    second = passages[0] if passages else None
    if first is None and (first := table.named("text", "", None, TEXT)):
        second = second or table.named("pair", "", None, pairs.PASSAGE)
    if first is None or not (second or simplified(first[-1]) in TEXT[:2] or options.text_field):
        first, second, more = _by_position(table, first, second)
        negatives = [*negatives, *(table.choose("negatives", key) for key in more)]
        if second is None and options.loss != "simcse":
            _check_single(table, table.columns[first])
    if second is None:
        if score or negatives or (options.loss in ("contrastive", "cosine") and not held_out):
            raise table.missing("second column of text", "--pair-field")
        return Columns(first)
    if score and negatives:
        raise MlxMlmError(f"{table.file.name} has both scores and negatives. Leave out --label-field.")
    score = None if negatives else score or _score(table, first, options)
    return Columns(first, passages or [second], negatives, score)


def _by_position(table: Table, first: Key | None, second: Key | None) -> tuple[Key, Key | None, list[Key]]:
    """Choose columns by position. Only a file with no header may have a third and more, which are negatives."""
    found = table.free(is_prose)
    if not (found or first) or (table.is_headerless and len(found) < 2):
        found = table.free(lambda values: has_words(values) and not are_numbers(values))
    if first is None:
        first = table.only("text", "--text-field", found[:1])
        found = found[1:]
    if found and not second:
        second = table.only("pair", "--pair-field", found[:1] if table.is_headerless else table.mostly_filled(found))
    return first, second, [key for key in found if key != second] if table.is_headerless else []


def _check_single(table: Table, texts: list[Any]) -> None:
    """Refuse a damaged table of pairs, which would otherwise be read as plain text."""
    if plain_text.are_rows([str(text).strip() for text in texts]):
        cause = "lines that look like a table's rows, but are not all alike. Remove any title above the table"
    elif table.free(are_scores):
        cause = "numbers, but only one column of text. Add the second text of each pair"
    else:
        return
    raise MlxMlmError(f"{table.file.name} has {cause}; or to learn from plain text, give --loss simcse.")


def _score(table: Table, first: Key, options: SimilarityOptions) -> Key | None:
    if (named := pairs.named_score(table, _SCORE)) and simplified(first[-1]) == "premise":
        raise MlxMlmError(
            f"The labels of {table.file.name} look like kinds of inference, not degrees of similarity. Keep only the "
            f"entailed pairs, with no labels; or if they are scores, give --label-field {printable(named[-1], 40)}."
        )
    numeric = table.free(are_scores)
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
