"""Sentences with entities, from CoNLL or from records. An item's texts are its words, and its value their spans."""

import bisect
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from mlx_mlm.data import formats, sheets
from mlx_mlm.data.fields import cell_text, field
from mlx_mlm.data.files import File, Notes, lines, printable, text_blocks
from mlx_mlm.data.labelled.columns import TEXT, Table, has_words, is_empty, listed
from mlx_mlm.data.labelled.reading import NO_TEXT, Item, Reading
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.tasks.ner import NerSettings, conll
from mlx_mlm.tasks.ner.conll import MAX_TYPE_LENGTH, Span, checked_tag, spans_of
from mlx_mlm.tasks.ner.words import Splitter, is_blank, normalized_word

_SPANS = ("entities", "spans", "ents", "annotations")
# What annotation tools call a span's parts.
_PARTS = (
    ("start", "start_offset", "start_char", "begin"),
    ("end", "end_offset", "end_char"),
    ("label", "type", "entity_group", "entity", "labels", "tag"),
)


def reading(settings: NerSettings) -> Reading:
    listed_names = re.findall(r"[^\s,\[\]'\"][^,\[\]'\"]*", settings.tag_names or "")  # A pasted list is read too.
    names = [name.strip() for name in listed_names]
    return Reading(
        lambda file, notes: tagged_sentences(file, notes, settings, settings.label_field, names),
        inputs=lambda item: (" ".join(item.texts),),
        labels=lambda items: [tuple(span[:3] for span in item.value) for item in items],
        classes=lambda items: dict(Counter(span.type for item in items for span in item.value)),
    )


def text_lines(file: File, options: ReadOptions, notes: Notes) -> tuple[list[str], Iterator[str]] | None:
    """A file's first lines, and then all of them; or None if it holds records: Parquet, JSON, or a table of lists."""
    if options.format not in (None, "text") or options.delimiter or options.header is not None:
        return None
    if options.format is None and (formats.is_columnar(file) or file.suffix in formats.JSON_SUFFIXES):
        return None
    if options.format is None and sheets.is_workbook(file):
        return None
    head = next(text_blocks(file, options.encoding, Notes(), lambda _: None), "")
    sample = head.split("\n", conll.SAMPLE_LINES)[: conll.SAMPLE_LINES]
    lists = sum("[" in line and "]" in line for line in sample) >= max(1, sum(map(bool, sample)) / 2)
    if options.format is None and (formats.looks_like_json(head) or lists):
        return None
    return sample, lines(file, text_blocks(file, options.encoding, notes, lambda _: None))


def tagged_sentences(
    file: File, notes: Notes, options: ReadOptions, label_field: str | None, names: Sequence[str]
) -> Iterator[Item]:
    """The sentences of a file. ``names`` are the names of tags that are given as numbers."""
    if (found := text_lines(file, options, notes)) is None:
        items = _records(dataclasses.replace(file, verbatim=True), notes, options, label_field, names)
    elif columns := conll.find_columns(file, found[0], options.text_field, label_field, numbers=True):
        items = (_from_tags(file, words, names) for words in conll.sentences(file, found[1], columns, notes))
    elif any(line.strip() for line in found[0]):
        raise conll.not_conll(file)
    else:
        return
    for item in items:
        if (kept := _without_blanks(item, notes)).texts:
            yield kept
        else:
            notes.add(NO_TEXT, line=item.line)


def _from_tags(file: File, words: Sequence[conll.Word], names: Sequence[str], line: int | None = None) -> Item:
    spans = spans_of([checked_tag(file, at, tag, names) for at, _, tag in words])
    texts = tuple(normalized_word(word) for _, word, _ in words)
    return Item(file, line or words[0][0], texts, [span._replace(line=words[span.start][0]) for span in spans])


def _without_blanks(item: Item, notes: Notes) -> Item:
    """Drop words that are only spaces. Some corpora have them, and running text does not."""
    kept = [index for index, word in enumerate(item.texts) if not is_blank(word)]
    if len(kept) == len(item.texts):
        return item
    notes.add("left out words that are empty or invisible, in sentences", line=item.line)
    spans = [
        span._replace(start=bisect.bisect_left(kept, span.start), end=bisect.bisect_left(kept, span.end))
        for span in item.value
    ]
    if empty := next((span for span in spans if span.start == span.end), None):
        raise item.file.error(empty.line, "this entity has no visible text. Correct or remove it.")
    return item._replace(texts=tuple(item.texts[index] for index in kept), value=spans)


def _records(
    file: File, notes: Notes, options: ReadOptions, label_field: str | None, names: Sequence[str]
) -> Iterator[Item]:
    table = Table(file, options, notes, label_field or options.text_field or "tokens")
    if not table:
        return
    label = table.named("labels", "--label-field", label_field, (*conll.TAGS[:2], *_SPANS, *conll.TAGS[2:]))
    # The first records may have no entities at all.
    label = label or next((table.choose("labels", key) for key in table.columns if key[-1] in _SPANS), None)
    if label is None:
        raise table.missing("column of tags or entities", "--label-field")
    annotations = [each for value in map(listed, table.columns[label]) if isinstance(value, list) for each in value]
    by_spans = isinstance(annotations[0], dict | list | tuple) if annotations else not table.columns[label]
    text = table.named("text", "--text-field", options.text_field, TEXT if by_spans else (*conll.WORDS, *TEXT))
    text = text or table.only("text", "--text-field", table.free(has_words))
    names = names or formats.class_names(file, label)
    splitter = Splitter()
    for line, record in table:
        if by_spans:
            yield _from_spans(table, line, table.exact_text(line, record, text), listed(field(record, label)), splitter)
            continue
        words, tags = (_sequence(file, line, field(record, key)) for key in (text, label))
        if len(words) != len(tags):
            raise file.error(line, f"this row has {len(words)} words and {len(tags)} tags. Give each word one tag.")
        rows = [(line, cell_text(file, line, word, notes), tag) for word, tag in zip(words, tags, strict=True)]
        yield _from_tags(file, rows, names, line)


def _sequence(file: File, line: int, value: Any) -> list[Any]:
    value = [] if is_empty(value) else listed(value)
    if not isinstance(value, str | list):
        raise file.error(
            line, f"found {printable(repr(value), 60)} where a list should be, with an entry for each word. Correct it."
        )
    return value.split() if isinstance(value, str) else value


def _from_spans(table: Table, line: int, text: str, marked: Any, splitter: Splitter) -> Item:
    file = table.file
    marked = [] if is_empty(marked) else marked if isinstance(marked, list) else [marked]
    spans = sorted({_span(file, line, text, each) for each in marked})
    for first, second in itertools.pairwise(spans):
        if second.start < first.end:
            shown = " and ".join(f'"{printable(text[span.start : span.end], 40)}"' for span in (first, second))
            raise file.error(line, f"the entities {shown} overlap, and a word can have only one tag. Keep one.")
    edges = sorted({edge for span in spans for edge in span[:2]})
    words: list[tuple[int, int]] = []
    for start, end in splitter(text):
        if inside := edges[bisect.bisect_right(edges, start) : bisect.bisect_left(edges, end)]:
            table.notes.add("divided words in which an entity begins or ends (check its offsets)", line=line)
        words += itertools.pairwise([start, *inside, end])
    starts = [start for start, _ in words]
    spans = [Span(bisect.bisect_left(starts, a), bisect.bisect_left(starts, b), kind, line) for a, b, kind, _ in spans]
    if any(span.start == span.end for span in spans):
        raise file.error(line, "an entity here has no visible text. Correct or remove it.")
    return Item(file, line, tuple(normalized_word(text[start:end]) for start, end in words), spans)


def _span(file: File, line: int, text: str, given: Any) -> Span:
    """One entity of a record, with its start and end in characters."""
    parts, quoted = given, None
    if isinstance(given, dict):
        parts = [next((given[name] for name in names if given.get(name) is not None), None) for names in _PARTS]
        quoted = given.get("text")
    start, end, kind = parts if isinstance(parts, list | tuple) and len(parts) == 3 else (None, None, None)
    start, end = (
        int(float(str(each))) if re.fullmatch(r"\d{1,10}(\.0)?", str(each)) else None for each in (start, end)
    )
    kind = kind[0] if isinstance(kind, list) and len(kind) == 1 else kind
    kind = " ".join(str(kind).split()) if isinstance(kind, str | int) else ""
    if start is None or end is None or not 0 < len(kind) <= MAX_TYPE_LENGTH:
        raise file.error(
            line,
            f"found {printable(repr(given), 80)} where an entity should be. "
            'Write it as {"start": 0, "end": 5, "label": "PER"} or [0, 5, "PER"].',
        )
    if not start < end <= len(text):
        raise file.error(
            line,
            f"the entity from {start} to {end} is not a part of this text of {len(text):,} characters. Correct it.",
        )
    if isinstance(quoted, str) and quoted.strip() != text[start:end].strip():
        raise file.error(
            line,
            f'the text from {start} to {end} is "{printable(text[start:end], 40)}", not "{printable(quoted, 40)}". '
            "Offsets count characters from 0, and the end is not included.",
        )
    return Span(start, end, kind)
