"""Texts with entities, from records. An item has one text, and its value is an :class:`Annotation`."""

import bisect
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mlx_mlm.common.errors import ReadError
from mlx_mlm.data import formats
from mlx_mlm.data.fields import Key, cell_text, field
from mlx_mlm.data.files import File, Notes, printable
from mlx_mlm.data.labelled.columns import TEXT, Table, has_words, is_empty, is_prose, listed
from mlx_mlm.data.labelled.reading import NO_TEXT, Item, Items, Reading
from mlx_mlm.data.sources import Source
from mlx_mlm.data.tagged import conll, offsets
from mlx_mlm.data.tagged.detection import SPANS
from mlx_mlm.data.tagged.standoff import BRAT_SUFFIX, Document, brat_documents
from mlx_mlm.data.tagged.tags import MAX_TYPE_LENGTH, OUTSIDE, Span, spans_of, usual_spellings
from mlx_mlm.tasks.ner import NerSettings
from mlx_mlm.tasks.ner.examples import Annotation, learnable, training_words
from mlx_mlm.tasks.ner.words import is_blank, joined_bounds, normalized_word

# What annotation tools call a span's parts.
TYPE_KEYS = ("label", "type", "entity_group", "entity", "labels", "tag")
_PARTS = (
    ("start", "start_offset", "start_char", "begin"),
    ("end", "end_offset", "end_char"),
    TYPE_KEYS,
)
_NUMBER = re.compile(r"-?\d{1,9}")

Sentences = Iterable[tuple[int, Sequence[conll.Word]]]  # each with its line


def reading(settings: NerSettings) -> Reading:
    return Reading(
        lambda file, notes: annotated_texts(file, notes, settings),
        arrange=with_brat_documents if settings.format in (None, "brat") else lambda source: source,
        group=training_words,
        labels=lambda items: [tuple(span._replace(line=0) for span in item.value.entities) for item in items],
        check=_check_entities,
        shown=lambda item: [{span.type: item.texts[0][span.start : span.end]} for span in item.value.entities],
        classes=lambda items: dict(Counter(span.type for item in items for span in item.value.entities)),
    )


def _check_entities(items: Items) -> None:
    if not any(item.value.entities for item in items.given):
        raise ReadError("The training data has no entities. Check --label-field.")


def with_brat_documents(source: Source) -> Source:
    splits = {split: brat_documents(files) for split, files in source.splits.items()}
    return dataclasses.replace(source, files=brat_documents(source.files), splits=splits)


def annotated_texts(file: File, notes: Notes, settings: NerSettings) -> Iterator[Item]:
    file = dataclasses.replace(file, verbatim=True)
    table = Table(file, settings, notes, settings.label_field or settings.text_field or "tokens", tagged=True)
    if not table:
        return iter(())
    listed_names = re.findall(r"[^\s,\[\]'\"][^,\[\]'\"]*", settings.tag_names or "")  # A pasted list is read too.
    names = [name.strip() for name in listed_names]
    _, first = next(iter(table))
    if isinstance(first, conll.Sentence):
        return _from_tags(
            file, ((line, each.words) for line, each in table if isinstance(each, conll.Sentence)), names, notes
        )
    if isinstance(first, Document):
        return _from_spans(table, ("text",), ("entities",), settings)
    label = table.named("labels", "--label-field", settings.label_field, (*conll.TAGS[:2], *SPANS, *conll.TAGS[2:]))
    # The first records may have no entities at all.
    label = label or next((table.choose("labels", key) for key in table.columns if key[-1] in SPANS), None)
    if label is None:
        raise table.missing("column of tags or entities", "--label-field")
    annotations = [each for value in map(listed, table.columns[label]) if isinstance(value, list) for each in value]
    by_spans = isinstance(annotations[0], dict | list | tuple) if annotations else _has_no_tags(table.columns[label])
    text = table.named("text", "--text-field", settings.text_field, TEXT if by_spans else (*conll.WORDS, *TEXT))
    text = text or table.only("text", "--text-field", table.free(is_prose) or table.free(has_words))
    if by_spans:
        return _from_spans(table, text, label, settings)
    has_word_rows = not annotations and all(len(str(value).split()) == 1 for value in table.columns[label])
    sentences = _word_rows(table, text, label) if has_word_rows else _sentence_rows(table, text, label)
    return _from_tags(file, sentences, names or formats.class_names(file, label), notes)


def _has_no_tags(values: Sequence[Any]) -> bool:
    return all(listed(value) == [] for value in values)


def _sentence_rows(table: Table, text: Key, label: Key) -> Sentences:
    file = table.file
    for line, record in table:
        words, tags = (_sequence(file, line, field(record, key)) for key in (text, label))
        if len(words) != len(tags):
            raise file.error(line, f"this row has {len(words)} words and {len(tags)} tags. Give each word one tag.")
        pairs = zip(words, tags, strict=True)
        yield line, [(line, cell_text(file, line, word, table.notes), _written(tag)) for word, tag in pairs]


def _word_rows(table: Table, text: Key, label: Key) -> Sentences:
    """A table with a word in each row. A sentence ends at an empty row, or where its number changes."""
    number = table.named("sentence numbers", "--text-field", None, conll.SENTENCES)
    words: list[conll.Word] = []
    current = None
    for line, record in table:
        word = cell_text(table.file, line, field(record, text), table.notes)
        tag = _written(field(record, label))
        if len(word.split()) > 1 and text[-1].lower() not in conll.WORDS:
            raise table.file.error(line, f"this row has {len(word.split())} words and one tag. Give each word one tag.")
        sentence = field(record, number) if number else None
        is_new = not is_empty(sentence) and sentence != current
        if words and (is_new or line > words[-1][0] + 1):
            yield words[0][0], words
            words = []
        current = sentence if is_new else current
        if word or tag:
            words.append((line, word, tag))
    if words:
        yield words[0][0], words


def _written(tag: Any) -> str:
    return "" if tag is None else str(tag).strip()


def _sequence(file: File, line: int, value: Any) -> list[Any]:
    value = [] if is_empty(value) else listed(value)
    if not isinstance(value, str | list):
        raise file.error(
            line, f"found {printable(repr(value), 60)} where a list should be, with an entry for each word. Correct it."
        )
    return value.split() if isinstance(value, str) else value


def _from_tags(file: File, sentences: Sentences, names: Sequence[str], notes: Notes) -> Iterator[Item]:
    """``names`` are the names of tags that are given as numbers."""
    sentences = list(sentences)
    written = {tag for _, words in sentences for _, _, tag in words}
    named = {tag: names[int(tag)] if _NUMBER.fullmatch(tag) and 0 <= int(tag) < len(names) else tag for tag in written}
    spellings = usual_spellings([*named.values(), *names[:1]])
    usual = {tag: spellings[name] for tag, name in named.items() if name in spellings}
    if any(usual.get(tag) == f"I-{name}" for tag, name in named.items()):
        notes.add("read bare types as tags, so neighbouring words of one type are one entity", warning=False)
        first, *others = (tag for _, words in sentences for _, _, tag in words)
        if usual.get(first) != OUTSIDE and first not in others:
            notes.add("the first word has a type that no other has (if its row is a header, call it word and tag)")
    for line, words in sentences:
        if wrong := next((word for word in words if word[2] not in usual), None):
            raise file.error(wrong[0], _not_a_tag(wrong[2], names))
        kept = [index for index, (_, word, _) in enumerate(words) if not is_blank(word)]
        if len(kept) < len(words):  # Some corpora have words that are only spaces, and running text does not.
            notes.add("left out words that are empty or invisible, in sentences", line=line)
        texts = tuple(normalized_word(words[index][1]) for index in kept)
        bounds = joined_bounds(texts)
        entities = []
        for start, end, kind, *_ in spans_of(usual[tag] for _, _, tag in words):
            own = bounds[bisect.bisect_left(kept, start) : bisect.bisect_left(kept, end)]
            if not own:
                raise file.error(words[start][0], "this entity has no visible text. Correct or remove it.")
            entities.append(Span(own[0][0], own[-1][1], kind, words[start][0]))
        if texts:
            yield Item(file, line, (" ".join(texts),), Annotation(entities, texts))
        else:
            notes.add(NO_TEXT, line=line)


def _not_a_tag(tag: str, names: Sequence[str]) -> str:
    if not _NUMBER.fullmatch(tag):
        found = f'"{printable(tag, 60)}" is not a tag like the others' if tag else "a tag is missing"
        return (
            f"{found}. A tag is O; or B, I, E, S, L or U, a hyphen and a type, as in B-PER. "
            "Correct it, or check --label-field."
        )
    if not names:
        return f"the tag {tag} is a number. Name the numbers from 0 up, as in --tag-names O,B-PER,I-PER."
    if not 0 <= int(tag) < len(names):
        return f"the tag {tag} has no name: only 0 to {len(names) - 1} have. Correct it, or check --tag-names."
    return (
        f'the tag {tag} is called "{printable(names[int(tag)], 60)}", which is neither O nor like B-PER. '
        "Give other --tag-names, or check --label-field."
    )


def _from_spans(table: Table, text: Key, label: Key, settings: NerSettings) -> Iterator[Item]:
    file, notes = table.file, table.notes
    rows = []
    for line, record in table:
        given = listed(field(record, label))
        given = [] if is_empty(given) else given if isinstance(given, list) else [given]
        # Only the readers of brat and PubTator know an entity's own line.
        lines = [each["line"] for each in given] if isinstance(record, Document) else itertools.repeat(line)
        marked = [entity for at, each in zip(lines, given, strict=False) for entity in marked_entities(file, at, each)]
        rows.append(offsets.Row(line, table.exact_text(line, record, text), marked))
    checked = offsets.checked_spans(file, rows, settings.offsets, notes, stop=settings.data_checks)
    for (line, own, _), spans in zip(rows, checked, strict=True):
        kept = [trimmed(file, own, span) for span in spans]
        entities = sorted({span._replace(line=0): span for span in kept}.values())
        if is_blank(own):
            notes.add(NO_TEXT, line=line)
            continue
        learned = set(learnable(entities))
        for span in entities:
            if span.parts:
                notes.add("discontinuous entities are learned in parts, and count as missed", line=span.line)
            elif span not in learned:
                notes.add("entities that overlap a longer one are not learned, and count as missed", line=span.line)
        yield Item(file, line, (own,), Annotation(entities))


def marked_entities(file: File, line: int, given: Any) -> list[offsets.Marked]:
    """One entity of a record; or several, if it lists several types."""
    parts = given
    quote = None
    fragments: list[list[int]] = []
    if isinstance(given, dict):
        parts = [next((given[name] for name in names if given.get(name) is not None), None) for names in _PARTS]
        quote = given["text"] if isinstance(given.get("text"), str) else None
        fragments = given.get("fragments", []) if file.suffix == BRAT_SUFFIX else []
    start, end, kinds = parts if isinstance(parts, list | tuple) and len(parts) == 3 else (None, None, None)
    start, end = (
        int(float(str(each))) if re.fullmatch(r"\d{1,10}(\.0)?", str(each)) else None for each in (start, end)
    )
    kinds = kinds if isinstance(kinds, list) and kinds else [kinds]
    kinds = [" ".join(str(kind).split()) if isinstance(kind, str | int) else "" for kind in kinds]
    if start is None or end is None or not all(0 < len(kind) <= MAX_TYPE_LENGTH for kind in kinds):
        raise file.error(
            line,
            f"found {printable(repr(given), 80)} where an entity should be. "
            'Write it as {"start": 0, "end": 5, "label": "PER"} or [0, 5, "PER"].',
        )
    return [offsets.Marked(Span(start, end, kind, line, tuple((a, b) for a, b in fragments)), quote) for kind in kinds]


def trimmed(file: File, text: str, span: Span) -> Span:
    """Without the spaces at its ends. Parts with only spaces between them are one, since brat divides at line ends."""
    parts: list[tuple[int, int]] = []
    for start, end in span.parts or [span[:2]]:
        while start < end and is_blank(text[start]):
            start += 1
        while start < end and is_blank(text[end - 1]):
            end -= 1
        if start < end and parts and is_blank(text[parts[-1][1] : start]):
            parts[-1] = (parts[-1][0], max(end, parts[-1][1]))
        elif start < end:
            parts.append((start, end))
    if not parts:
        raise file.error(span.line, "an entity here has no visible text. Correct or remove it.")
    return span._replace(start=parts[0][0], end=parts[-1][1], parts=tuple(parts) if len(parts) > 1 else ())
