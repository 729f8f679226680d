"""A folder for each class, such as ``spam/1.txt`` and ``ham/2.pdf``, perhaps inside ``train`` and ``test``."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlx_mlm.common.units import counted
from mlx_mlm.data import formats, tables
from mlx_mlm.data.fields import field_texts
from mlx_mlm.data.files import File, Notes, listing, printable
from mlx_mlm.data.labelled.reading import Item
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import cleaned, records
from mlx_mlm.data.sources import Source
from mlx_mlm.data.splits import split_named

log = logging.getLogger(__name__)

_UNLABELLED = ("unsup", "unlabeled", "unlabelled")
_ROWS = (*tables.SUFFIXES, *formats.JSON_SUFFIXES, ".parquet", ".arrow", ".xlsx")
_TRIED_FILES = 5


@dataclass(frozen=True)
class ClassFile(File):
    """A file in the folder of the class ``label``."""

    label: str = ""
    is_whole_class: bool = False  # whether each class has just one text file, which then holds many examples


def has_rows(file: File) -> bool:
    return file.suffix in _ROWS


def by_class(source: Source, holds_labels: Callable[[File], bool]) -> Source:
    """The source with each file's class, if it has a folder for each class. Otherwise it is returned as it is.

    Folders are classes only if the files do not hold labels of their own.
    """
    if len(source.files) < 2 or not all(file.optional for file in source.files):
        return source
    root = Path(os.path.commonpath([file.path.absolute() for file in source.files]))
    folders = [file.path.absolute().relative_to(root).parts[:-1] for file in source.files]
    has_splits = any(len(parts) > 1 and split_named(parts[0]) == "train" for parts in folders) or all(
        len(parts) > 1 and split_named(parts[0]) for parts in folders
    )
    splits: dict[str, list[File]] = {}
    others = []
    for file, parts in zip(source.files, folders, strict=True):
        split = split_named(parts[0]) if has_splits and parts else "train"
        below = parts[1:] if has_splits else parts
        if split and below and below[0].lower() not in _UNLABELLED:
            splits.setdefault(split, []).append(ClassFile(**vars(file), label=below[0]))
        else:
            others.append(file)
    files = [file for some in splits.values() for file in some]
    classes = sorted({file.label for file in files if isinstance(file, ClassFile)})
    if len(classes) < 2 or all(map(split_named, classes)) or _hold_labels(files, others, holds_labels):
        return source
    if all(file.suffix == ".txt" for file in files) and len(classes) == len(splits.get("train", ())):
        splits = {split: [_as_whole_class(file) for file in some] for split, some in splits.items()}
        files = [file for some in splits.values() for file in some]
    shown = listing([printable(name, 40) for name in classes], limit=10)
    log.info("%s: read as a folder for each class (%s).", source.name, shown)
    if others:
        shown = listing([printable(file.path.name) for file in others[:10]], len(others))
        log.warning("%s: skipped %s in no class's folder (%s).", source.name, counted(len(others), "file"), shown)
    if not has_splits:  # A class may be called "valid" or "test", so the folders are not to be read as splits.
        return dataclasses.replace(source, files=files, splits={}, folder=None, parts={})
    return dataclasses.replace(source, files=files, splits=splits, parts={})


def _as_whole_class(file: File) -> File:
    return dataclasses.replace(ClassFile(**vars(file)), is_whole_class=True)


def _hold_labels(files: Sequence[File], others: Sequence[File], holds_labels: Callable[[File], bool]) -> bool:
    """Whether most of a few files in the folders hold labels, or a file beside the folders does."""
    tried = files[:: 1 + len(files) // _TRIED_FILES]
    beside = sorted(others, key=lambda file: (not has_rows(file), len(file.path.parts)))[:_TRIED_FILES]
    return sum(map(holds_labels, tried)) > len(tried) / 2 or any(map(holds_labels, beside))


def class_examples(file: ClassFile, notes: Notes, options: ReadOptions) -> Iterator[Item]:
    """A document is one example, unless ``options`` split it. So is a row of a table, and a mailbox's message."""
    if options.split_by == "auto" and not file.is_whole_class:
        options = dataclasses.replace(options, split_by="file")
    found = records(file, options, notes, column=options.text_field or "text")
    texts = list(cleaned(field_texts(file, found, options.text_field, notes), notes))
    if not texts:
        notes.add("skipped, having no text")
    for line, text in enumerate(texts, 1):
        yield Item(file, line, (text,), file.label)
