"""Reads queries with relevant and irrelevant passages."""

import functools
from collections import Counter
from collections.abc import Iterator

from mlx_mlm.common.errors import ReadError
from mlx_mlm.data.fields import Key
from mlx_mlm.data.files import File, Notes
from mlx_mlm.data.labelled import beir, pairs
from mlx_mlm.data.labelled.columns import LABEL, Table, has_words, is_prose
from mlx_mlm.data.labelled.pairs import PASSAGE, QUERY, Columns
from mlx_mlm.data.labelled.reading import Item, Items, Reading
from mlx_mlm.data.options import PassageOptions


def reading(options: PassageOptions) -> Reading:
    return Reading(
        functools.partial(read_passages, options=options),
        arrange=beir.judgements_only,
        group=lambda item: item.texts[0],
        labels=lambda items: [item.value for item in items],
        conflict_advice="Check --text-field, --pair-field and --label-field.",
        check=_check_relevance,
        classes=lambda items: dict(Counter("relevant" if item.value > 0 else "irrelevant" for item in items)),
    )


def _check_relevance(items: Items) -> None:
    if len({item.value for item in items.given}) < 2:
        raise ReadError(
            "Every training pair is equally relevant, and a reranker needs bad passages too. "
            "Add some, or use `mlx-mlm finetune embed`, which finds its own."
        )


def read_passages(file: File, notes: Notes, options: PassageOptions) -> Iterator[Item]:
    """Pairs of a query and a passage, whose values are their relevance."""
    if collection := beir.collection_of(file):
        queries = beir.read_queries(file, collection, notes, options, mine_negatives=True)
    elif table := Table(file, options, notes, options.label_field or options.text_field or "label"):
        queries = pairs.table_queries(table, _columns(table, options))
    else:
        return
    for query in queries:
        for passage, relevance in query.passages:
            yield Item(file, query.line, (query.text, passage), max(0.0, relevance))


def _columns(table: Table, options: PassageOptions) -> Columns:
    query, passages, negatives, score, _ = pairs.named_columns(table, options, ("query", "passage"))
    if not (score or negatives):
        score = pairs.named_score(table, LABEL)
    prose = table.free(is_prose)
    if table.is_headerless and not (query or passages or score) and 2 < len(prose) == len(table.free()):
        # A query, a positive and negatives, in that order.
        query, passages = table.choose("query", prose[0]), [table.choose("positives", prose[1])]
        return Columns(query, passages, [table.choose("negatives", key) for key in prose[2:]])
    keys = _completed(table, query, passages[0] if passages else None)
    if len(keys) < 2:
        raise table.missing("second column of text", "--pair-field")
    is_positive = keys[1] in passages and table.role_of(keys[1]) == "positives"
    if is_positive and not (score or negatives):
        return Columns(keys[0], passages, candidates=table.named("other passages", "", None, pairs.PASSAGE_LISTS))
    if not (score or negatives) and (others := table.free(lambda values: not is_prose(values))):
        score = table.only("score", "--label-field", others)
    return Columns(keys[0], passages or keys[1:], negatives, score)


def passage_columns(table: Table, text: str | None, pair: str | None, *, with_query: bool) -> list[Key]:
    """For ``predict``: the columns of the query and of the passage."""
    if not with_query:
        flag, given = ("--pair-field", pair) if pair else ("--text-field", text)
        return [table.named("passage", flag, given, PASSAGE) or _prose(table, "passage", flag, 1)]
    passage = table.named("passage", "--pair-field", pair)
    return _completed(table, table.named("query", "--text-field", text, QUERY), passage)


def _completed(table: Table, query: Key | None, passage: Key | None) -> list[Key]:
    """The columns of the query and of the passage. By default, they are the two columns of prose, in that order."""
    if query is None and passage is None and len(table.free(has_words)) == 1:
        return table.free(has_words)  # The caller asks for a query.
    if query is None and len(prose := table.free(is_prose)) == 2 and passage is None:
        query = table.choose("query", prose[0])
    passage = passage or table.named("passage", "--pair-field", None, PASSAGE)
    query = query or _prose(table, "query", "--text-field", 1 if passage else 2)
    return [query, passage or _prose(table, "passage", "--pair-field", 1)]


def _prose(table: Table, part: str, flag: str, expected: int) -> Key:
    """The first column of text, if there are exactly as many as ``expected``."""
    found = table.free(is_prose) if len(table.free(is_prose)) == expected else table.free(has_words)
    return table.only(part, flag, found[:1] if len(found) == expected else ())
