"""Reads queries with relevant and irrelevant passages."""

import functools
from collections import Counter
from collections.abc import Iterator

from mlx_mlm.data.fields import Key, field
from mlx_mlm.data.files import File, Notes
from mlx_mlm.data.labelled.columns import LABEL, PAIR, TEXT, Table, has_words, is_prose
from mlx_mlm.data.labelled.reading import NO_TEXT, Item, Reading
from mlx_mlm.data.options import LabelledOptions
from mlx_mlm.tasks.classify.reading import number_of
from mlx_mlm.tasks.rerank import RerankSettings

QUERY = ("query", "question", "qtext", "anchor", "sentence1", "text1", "text a")
PASSAGE = ("passage", "answer", "atext", "document", "doc", "response", *PAIR, *TEXT[:2])
POSITIVE = ("positive", "positives", "pos")
NEGATIVE = ("negative", "negatives", "neg", "hard negative", "hard negatives")
RELEVANCE_WORDS = {"true": 1.0, "yes": 1.0, "relevant": 1.0, "false": 0.0, "no": 0.0, "irrelevant": 0.0}


def reading(settings: RerankSettings) -> Reading:
    return Reading(
        functools.partial(read_passages, options=settings),
        group=lambda item: item.texts[0],
        labels=lambda items: [item.value for item in items],
        classes=lambda items: dict(Counter("relevant" if item.value > 0 else "irrelevant" for item in items)),
    )


def passage_columns(table: Table, text: str | None, pair: str | None, *, with_query: bool) -> list[Key]:
    """The columns of the query and of the passage. By default, they are the two columns of prose, in that order."""
    if not with_query:
        flag, given = ("--pair-field", pair) if pair else ("--text-field", text)
        return [table.named("passage", flag, given, PASSAGE) or _prose(table, "passage", flag, 1)]
    passage = table.named("passage", "--pair-field", pair)
    query = table.named("query", "--text-field", text, QUERY)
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


def read_passages(file: File, notes: Notes, options: LabelledOptions) -> Iterator[Item]:
    """Pairs whose values are their relevance. A record is a judged pair, or a query with positives and negatives."""
    table = Table(file, options, notes, options.label_field or options.text_field or "label")
    if not table:
        return
    label = table.named("relevance", "--label-field", options.label_field, LABEL)
    positive = None if label or options.pair_field else table.named("positives", "", None, POSITIVE)
    pairs = _listed(table, options, positive) if positive else _judged(table, options, label)
    for item in pairs:
        if all(item.texts):
            yield item
        else:
            notes.add(NO_TEXT, line=item.line)


def _judged(table: Table, options: LabelledOptions, label: Key | None) -> Iterator[Item]:
    keys = passage_columns(table, options.text_field, options.pair_field, with_query=True)
    if len(keys) < 2:
        raise table.missing("second column of text", "--pair-field")
    label = label or table.only("relevance", "--label-field", table.free(lambda values: not is_prose(values)))
    for line, record in table:
        value = field(record, label)
        texts = tuple(table.text(line, record, key) for key in keys)
        item = Item(table.file, line, texts, RELEVANCE_WORDS.get(str(value).strip().lower(), value))
        yield item._replace(value=max(0.0, number_of(item))) if all(texts) else item


def _listed(table: Table, options: LabelledOptions, positive: Key) -> Iterator[Item]:
    negative = table.named("negatives", "", None, NEGATIVE)
    query = table.named("query", "--text-field", options.text_field, (*QUERY, "text"))
    query = query or _prose(table, "query", "--text-field", 1)
    for line, record in table:
        query_text = table.text(line, record, query)
        for key, relevance in ((positive, 1.0), (negative, 0.0)):
            for passage in table.texts(line, record, key) if key else ():
                yield Item(table.file, line, (query_text, passage), relevance)
