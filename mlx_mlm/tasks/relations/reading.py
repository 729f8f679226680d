"""Pairs of entities from marked text, from offsets and from brat. An item's value is a :class:`Judged`."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError, ReadError
from mlx_mlm.common.settings import declarations
from mlx_mlm.data.fields import Key, field, simplified
from mlx_mlm.data.files import File, Notes, Record, listing, printable
from mlx_mlm.data.labelled.columns import LABEL, TEXT, Table, is_empty, is_prose, listed, text_columns
from mlx_mlm.data.labelled.reading import NO_LABEL, NO_TEXT, Item, Items, Reading
from mlx_mlm.data.options import LabelledOptions
from mlx_mlm.data.tagged import offsets
from mlx_mlm.data.tagged.detection import SPANS
from mlx_mlm.data.tagged.standoff import BRAT_SUFFIX, read_brat
from mlx_mlm.data.tagged.tags import Span
from mlx_mlm.tasks.classify import reading as classes
from mlx_mlm.tasks.label_names import LabelNames
from mlx_mlm.tasks.ner.reading import TYPE_KEYS, marked_entities, trimmed, with_brat_documents
from mlx_mlm.tasks.relations import RelationPredictSettings, RelationSettings
from mlx_mlm.tasks.relations.pairs import HOW_TO_MARK, UNTYPED, Document, Pair, parse_marked

NO_RELATION = "no_relation"
_NONE_LABELS = LabelNames((NO_RELATION, "none", "NA", "other", "false", "negative", "unrelated", "O", "CPR:0"))
# What data sets and annotation tools call the two entities of a relation.
_ROLES = (
    *(("head_span", "child_span"), ("head", "tail"), ("head", "child"), ("subject", "object"), ("subj", "obj")),
    *(("h", "t"), ("e1", "e2"), ("entity1", "entity2"), ("entity_1", "entity_2"), ("arg1", "arg2")),
    *(("from_id", "to_id"), ("source", "target")),
)
_RELATION = ("relation", "type")

Options = RelationSettings | RelationPredictSettings


class Judged(NamedTuple):
    """A pair's label is None if a document lists no relation for it."""

    pair: Pair
    label: str | None
    source: str  # "marked" text, a "row" with offsets, or a "document"
    can_be_found: bool = True  # by ``predict``, which gives each pair of nearby entities one label


class Annotated(NamedTuple):
    """An input of ``predict``: a text with all its entities."""

    text: str
    entities: list[Span]


def reading(settings: RelationSettings) -> Reading:
    return Reading(
        lambda file, notes: _read(file, notes, settings),
        arrange=with_brat_documents if settings.format in (None, "brat") else lambda source: source,
        inputs=lambda item: (item.value.pair.marked(typed=False)[0],),
        labels=lambda items: [classes.folded(item.value.label or NO_RELATION) for item in items],
        conflict_advice="Check that the entities are marked.",
        check=lambda items: _check(items, settings.none_label),
        classes=lambda items: _counts(items, settings.none_label),
        shown=_shown,
    )


def _shown(item: Item) -> dict[str, str]:
    (text, head, tail), label = item.value[:2]
    return {"head": text[head.start : head.end], "tail": text[tail.start : tail.end], "label": label or NO_RELATION}


def _check(items: Items, given: str | None) -> None:
    if not any(item.value.label for item in items.given):
        raise ReadError("The training data has no relations. Check --label-field.")
    labels_of(items.given, given)


def _counts(items: Sequence[Item], given: str | None) -> dict[str, int]:
    names = Counter(item.value.label for item in items)
    if unrelated := names.pop(None, 0):
        names[_label_of_unrelated(items, given)] += unrelated
    return dict(sorted(names.items()))


def none_label_among(labels: Sequence[str], given: str | None) -> str | None:
    """The label that means no relation, if there is one. ``given`` is --none-label."""
    shown = listing([printable(label, 40) for label in labels], limit=20)
    if given is not None:
        if (number := classes.Numbering(labels).find(given)) is None:
            raise MlxMlmError(f'--none-label is "{printable(given, 60)}", and the labels are {shown}. Choose one.')
        return labels[number]
    found = [label for label in labels if _NONE_LABELS.has_all([label])]
    if len(found) > 1:
        raise MlxMlmError(f"Both {found[0]} and {found[1]} may mean no relation. Say which with --none-label.")
    return found[0] if found else "0" if set(labels) == {"0", "1"} else None


def _label_of_unrelated(items: Sequence[Item], given: str | None) -> str:
    """What the pairs are called for which a document lists no relation."""
    # In a document, a relation that someone has drawn is a relation, even if it is called Other.
    listed_pairs = sorted({item.value.label for item in items if item.value.source != "document"})
    return given or none_label_among(listed_pairs, None) or NO_RELATION


def labels_of(items: Sequence[Item], given: str | None) -> tuple[tuple[str, ...], str | None]:
    """The labels of the training data, and the one that means no relation."""
    has_unrelated = any(item.value.label is None for item in items)
    unrelated = _label_of_unrelated(items, given) if has_unrelated else given
    labels = classes.labels_of([item._replace(value=item.value.label or unrelated) for item in items], classes.SINGLE)
    return labels, none_label_among(labels, unrelated)


def _read(file: File, notes: Notes, settings: RelationSettings) -> Iterator[Item]:
    if file.suffix == BRAT_SUFFIX:
        records = notes.opened("brat", read_brat(file, settings.encoding, notes, relations=True))
        rows = [(line, record, record["text"]) for line, record in records]
        return _from_documents(file, notes, rows, ("entities",), ("relations",), settings)
    # A file of marked text is read as ``finetune classify`` reads it, so its layout must be known first.
    columns = _table(file, Notes(), settings).columns
    names = {simplified(key[0]) for key in columns}
    is_marked = any(isinstance(value, str) and parse_marked(value) for own in columns.values() for value in own[:1])
    has_entities = not names.isdisjoint(SPANS)
    if is_marked or not (has_entities or _roles_among(names)):
        return _from_marked(file, notes, settings, columns)
    table = _table(file, notes, settings)
    if roles := _roles_among(names):
        return _from_rows(table, roles, settings)
    text, entities = _text_column(table, settings), _list_column(table, "entities", None, SPANS)
    relations = _list_column(table, "relations", settings.label_field, ("relations",))
    if not (entities and relations):
        raise table.missing("list of relations between its entities", "--label-field")
    return _from_documents(table.file, notes, _texts(table, text), entities, relations, settings)


def _table(file: File, notes: Notes, settings: Options, *, tagged: bool = False) -> Table:
    file = dataclasses.replace(file, verbatim=True)
    return Table(file, settings, notes, settings.text_field or "text", plain=True, tagged=tagged)


def _text_column(table: Table, settings: Options) -> Key:
    named = table.named("text", "--text-field", settings.text_field, TEXT)
    words = [key[0] for key in table.columns if simplified(key[0]) in ("token", "tokens", "words")]
    if words and (named is None or named[0] in words):
        raise ReadError(
            f'{table.file.name} has lists of words in "{printable(words[0])}", which are not read for relations. '
            f"Join them, and give offsets in characters or mark the entities. {HOW_TO_MARK}"
        )
    return named or table.only("text", "--text-field", table.free(is_prose))


def _list_column(table: Table, role: str, given: str | None, usual: Sequence[str]) -> Key | None:
    """The first records may have only empty lists."""
    named = table.named(role, "--label-field", given, usual)
    return named or next((table.choose(role, key) for key in table.columns if simplified(key[-1]) in usual), None)


def _texts(table: Table, key: Key) -> list[tuple[int, dict[str, Any], str]]:
    return [(line, record, table.exact_text(line, record, key)) for line, record in table]


def _from_marked(file: File, notes: Notes, settings: RelationSettings, columns: dict[Key, list[Any]]) -> Iterator[Item]:
    sample = [value for own in columns.values() for value in own if isinstance(value, str)]
    if sample and not file.optional and not any(map(parse_marked, sample)):
        raise ReadError(
            f"{file.name} has no marked entities, and no columns called head and tail, or entities and relations. "
            f"Give it such columns; or mark the entities. {HOW_TO_MARK}"
        )
    options = {name: getattr(settings, name, None) for name in declarations(LabelledOptions)}
    if not settings.label_field:
        options["label_field"] = next((key[0] for key in columns if simplified(".".join(key)) == _RELATION[0]), None)
    for item in classes.labelled_texts(file, notes, LabelledOptions.build(options), classes.SINGLE):
        if (pair := parse_marked(item.texts[0])) is None:
            raise item.error(f"this text does not mark two entities, and its file gives no offsets. {HOW_TO_MARK}")
        (label,) = classes.names_of(item, classes.SINGLE)
        yield Item(file, item.line, (pair.text,), Judged(pair, label, "marked"))


def _roles_among(names: Iterable[str]) -> tuple[str, str] | None:
    """What the ``names`` of columns call the head and the tail."""
    known = {name.removesuffix(" start") for name in names}
    return next((roles for roles in _ROLES if known.issuperset(map(simplified, roles))), None)


def _entity(file: File, line: int, given: Any) -> offsets.Marked:
    """Its type may be missing."""
    if isinstance(given, dict):
        if isinstance(place := given.get("pos"), list) and len(place) == 2:  # as in OpenNRE
            given = given | {"start": place[0], "end": place[1]}
        if all(is_empty(given.get(name)) for name in TYPE_KEYS):
            given = given | {TYPE_KEYS[0]: UNTYPED}
    elif isinstance(given, list | tuple) and len(given) == 2:
        given = [*given, UNTYPED]
    return marked_entities(file, line, given)[0]


def _in_role(file: File, line: int, record: dict[str, Any], text: str, role: str) -> offsets.Marked:
    """The head or the tail of a row: from its offsets in one column or in several, or else from its words."""
    given = listed(field(record, (role,)))
    if isinstance(given, str) and given.startswith("{") and isinstance(cell := listed(f"[{given}]"), list):
        given = cell[0]  # an object in a cell of a table
    parts = {name: field(record, (f"{role} {name}",)) for name in ("start", "end", "type")}
    parts = {name: value.strip() if isinstance(value, str) else value for name, value in parts.items()}
    if not is_empty(parts["start"]):
        given = parts | {"text": given}
    elif isinstance(given, str) and given.strip():
        words = re.escape(given := given.strip())
        found = list(re.finditer(rf"(?<!\w){words}(?!\w)", text)) or list(re.finditer(words, text))
        if len(found) != 1:
            raise file.error(
                line, f'"{printable(given, 60)}" is in this text {len(found)} times. Give {role}_start and {role}_end.'
            )
        given = parts | {"start": found[0].start(), "end": found[0].end(), "text": given}
    elif is_empty(given):
        raise file.error(line, f'"{role}" is empty, and a relation needs two entities. Fill it in, or remove the row.')
    return _entity(file, line, given)


def _checked(file: File, notes: Notes, rows: Sequence[offsets.Row], settings: Options) -> list[list[Span]]:
    found = offsets.checked_spans(file, rows, settings.offsets, notes, stop=getattr(settings, "data_checks", True))
    return [[trimmed(file, row.text, span) for span in spans] for row, spans in zip(rows, found, strict=True)]


def _row_pairs(table: Table, roles: tuple[str, str], settings: Options) -> Iterator[tuple[Record, Pair | None]]:
    """None for a row with no text."""
    file = table.file
    for key in list(table.columns):
        if f"{simplified(key[0])} ".startswith(tuple(f"{simplified(role)} " for role in roles)):
            table.choose("entities", key)
    texts = _texts(table, _text_column(table, settings))
    rows = [
        offsets.Row(line, text, [_in_role(file, line, record, text, role) for role in roles if text.strip()])
        for line, record, text in texts
    ]
    for (line, record, text), spans in zip(texts, _checked(file, table.notes, rows, settings), strict=True):
        yield (line, record), Pair(text, *spans) if spans else None


def _label(file: File, line: int, value: Any) -> str:
    return classes.names_of(Item(file, line, (), value), classes.SINGLE)[0]


def _from_rows(table: Table, roles: tuple[str, str], settings: RelationSettings) -> Iterator[Item]:
    usual = [name for name in (*_RELATION[:1], *LABEL, *_RELATION[1:]) if name not in roles]
    if (key := table.named("label", "--label-field", settings.label_field, usual)) is None:
        raise table.missing("column for the relation", "--label-field")
    for (line, record), pair in _row_pairs(table, roles, settings):
        if pair is None or is_empty(value := field(record, key)):
            table.notes.add(NO_LABEL if pair else NO_TEXT, line=line)
        else:
            yield Item(table.file, line, (pair.text,), Judged(pair, _label(table.file, line, value), "row"))


def _listed_in(file: File, line: int, record: dict[str, Any], key: Key) -> list[Any]:
    value = listed(field(record, key))
    if not (is_empty(value) or isinstance(value, list)):
        raise file.error(line, f'found {printable(repr(value), 60)} where a list of "{key[-1]}" should be. Correct it.')
    return value if isinstance(value, list) else []


def _line_of(file: File, line: int, given: Any) -> int:
    """brat has a line for each entity and relation."""
    return int(given["line"]) if file.suffix == BRAT_SUFFIX else line


def _entities(
    file: File, notes: Notes, texts: Sequence[tuple[int, dict[str, Any], str]], key: Key, settings: Options
) -> list[list[Span]]:
    rows = []
    for line, record, text in texts:
        given = _listed_in(file, line, record, key)
        rows.append(offsets.Row(line, text, [_entity(file, _line_of(file, line, each), each) for each in given]))
    return _checked(file, notes, rows, settings)


def _from_documents(
    file: File,
    notes: Notes,
    texts: Sequence[tuple[int, dict[str, Any], str]],
    entities: Key,
    relations: Key,
    settings: RelationSettings,
) -> Iterator[Item]:
    """Every ordered pair of nearby entities, and any other pair that has a relation."""
    for (line, record, text), spans in zip(texts, _entities(file, notes, texts, entities, settings), strict=True):
        if record.get("answer") in ("reject", "ignore"):  # as Prodigy marks them
            notes.add("skipped rows that were rejected or ignored", line=line)
            continue
        distinct: dict[tuple[Any, ...], int] = {}  # An entity may be listed twice.
        numbers = [distinct.setdefault(span[:3], len(distinct)) for span in spans]
        document = Document(text, [Span(*span) for span in distinct])
        given = _listed_in(file, line, record, entities)
        references = {
            reference: number
            for place, (each, number) in enumerate(zip(given, numbers, strict=True))
            for reference in _references_to(each, place)
        }
        labels: dict[tuple[int, int], dict[str, int]] = {}
        for relation in _listed_in(file, line, record, relations):
            at = _line_of(file, line, relation)
            head, tail, label = _relation(file, at, relation, references)
            labels.setdefault((head, tail), {})[label] = at
        try:
            nearby = {
                pair: None
                for one, other in document.nearby(settings.sentences or 1)
                for pair in ((one, other), (other, one))
            }
        except MlxMlmError as error:
            raise ReadError(f"{file.name}, line {line}: {error}") from None
        for ends in nearby | labels:
            pair = document.pair(*ends)
            if ends not in labels:
                yield Item(file, line, (pair.text,), Judged(pair, None, "document"))
            for place, (label, at) in enumerate(labels.get(ends, {}).items()):
                if ends not in nearby:
                    notes.add("relations beyond --sentences are not learned, and count as missed", line=at)
                elif place:
                    notes.add("a pair's second relation is not learned, and counts as missed", line=at)
                yield Item(file, at, (pair.text,), Judged(pair, label, "document", ends in nearby and not place))


def _reference(value: Any) -> str:
    return f"from {value.get('start')} to {value.get('end')}" if isinstance(value, dict) else str(value)


def _references_to(entity: Any, place: int) -> list[str]:
    """A relation names an entity by its offsets; or by its id, or if it has none, by its place in the list."""
    if not isinstance(entity, dict):
        return [str(place)]
    return [_reference(entity), str(place if entity.get("id") is None else entity["id"])]


def _relation(file: File, line: int, given: Any, references: dict[str, int]) -> tuple[int, int, str]:
    parts = given
    if isinstance(given, dict) and (roles := _roles_among(map(simplified, given))):
        label = next((given[name] for name in ("label", *_RELATION) if not is_empty(given.get(name))), None)
        parts = [*(field(given, (role,)) for role in roles), label]
    if not isinstance(parts, list | tuple) or len(parts) != 3 or parts[2] is None:
        raise file.error(
            line,
            f"found {printable(repr(given), 80)} where a relation should be. "
            'Write it as {"head": 0, "tail": 1, "label": "treats"}, with the ids or places of its entities.',
        )
    head, tail = map(_reference, parts[:2])
    if unknown := [each for each in (head, tail) if each not in references]:
        raise file.error(line, f"a relation names the entity {printable(unknown[0], 60)}, which is not listed. Add it.")
    if references[head] == references[tail]:
        raise file.error(line, "a relation joins an entity to itself. Correct or remove it.")
    return references[head], references[tail], _label(file, line, parts[2])


def inputs_of(file: File, notes: Notes, settings: RelationPredictSettings) -> Iterator[tuple[int, dict[str, Any], Any]]:
    """For ``predict``: each record with its line; and its pair, its text with entities, or else its text alone."""
    table = _table(file, notes, settings, tagged=settings.split_by == "auto")
    if not table:
        return
    roles = _roles_among(simplified(key[0]) for key in table.columns)
    is_marked = any(isinstance(own[0], str) and parse_marked(own[0]) for own in table.columns.values() if own)
    has_offsets = not (settings.tagger or is_marked)
    if has_offsets and roles:
        for (line, record), pair in _row_pairs(table, roles, settings):
            yield line, record, pair or ("",)
    elif has_offsets and (key := _list_column(table, "entities", None, SPANS)):
        texts = _texts(table, _text_column(table, settings))
        found = _entities(table.file, notes, texts, key, settings)
        for (line, record, text), spans in zip(texts, found, strict=True):
            yield line, record, Annotated(text, [Span(*span) for span in dict.fromkeys(span[:3] for span in spans)])
    else:
        column = text_columns(table, settings.text_field, None)[0]
        yield from ((line, record, (table.exact_text(line, record, column),)) for line, record in table)
