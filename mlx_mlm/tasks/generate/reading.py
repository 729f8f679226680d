"""Reads pairs of a source and a target."""

import functools
from collections.abc import Iterator, Sequence

from mlx_mlm.data.fields import Key
from mlx_mlm.data.files import File, Notes
from mlx_mlm.data.labelled.columns import SOURCES, TARGETS, Table
from mlx_mlm.data.labelled.reading import NO_LABEL, NO_TEXT, Item, Reading
from mlx_mlm.data.observing import shortened
from mlx_mlm.tasks.generate import WriterSettings


def reading(settings: WriterSettings) -> Reading:
    return Reading(functools.partial(read_pairs, settings=settings), shown=lambda item: shortened(item.value))


def read_pairs(file: File, notes: Notes, settings: WriterSettings) -> Iterator[Item]:
    """An item's text is the source, and its value the target."""
    table = Table(file, settings, notes, settings.label_field or settings.text_field or "target")
    if not table:
        return
    columns = _columns(table, settings)
    for line, record in table:
        source, target = (table.text(line, record, key) for key in columns)
        if source and target:
            yield Item(file, line, (source,), target)
        else:
            notes.add(NO_LABEL if source else NO_TEXT, line=line)


def _columns(table: Table, settings: WriterSettings) -> tuple[Key, Key]:
    """Columns with other names could be read either way round, so their order counts only if they have no names."""
    source = table.named("source", "--text-field", settings.text_field)
    target = table.named("target", "--label-field", settings.label_field)
    source = source or _with_usual_name(table, "source", "--text-field", SOURCES)
    target = target or _with_usual_name(table, "target", "--label-field", TARGETS)
    if not (source or target) and table.is_headerless and len(table.free()) == 2:
        source = table.choose("source", table.free()[0])
    source = source or table.only("source", "--text-field", table.free() if target else ())
    return source, target or table.only("target", "--label-field", table.free())


def _with_usual_name(table: Table, role: str, flag: str, names: Sequence[str]) -> Key | None:
    """Two such columns are refused: either could be meant, or both together."""
    found = table.free_named(names)
    return table.only(role, flag, found) if found else None
