"""brat and PubTator, which list a document's entities by their offsets, apart from its text."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.files import RECORD_CHARACTERS, File, Notes, Record, lines, printable, text_blocks, too_long

BRAT_SUFFIX = ".ann"
BRAT_SETTINGS = ("annotation.conf", "visual.conf", "tools.conf", "kb_shortcuts.conf")
_BRAT_ENTITY = re.compile(r"T\S*\s+(\S+) +(\d{1,10} +\d{1,10}(?: *; *\d{1,10} +\d{1,10})*)(?:[\t ](.*))?")
_BRAT_RELATION = re.compile(r"R\S*\s+(\S+) +[^\s:]+:(\S+) +[^\s:]+:(\S+)(?:\s.*)?")
_BRAT_OTHER = re.compile(r"([REAMN#]\d\S*|\*)\s")  # relations, events, attributes, normalisations and notes
_PASSAGE = re.compile(r"([^\s|]+)\|([a-z]+)\|(.*)")
_MENTION = re.compile(r"([^\t]+)\t(\d{1,10})\t(\d{1,10})\t([^\t]*)\t([^\t]+)(?:\t.*)?")
_RELATION = re.compile(r"[^\t]+\t[^\W\d][^\t]*\t.*")
_NOT_ENTITIES = "left out lines that are not entities, such as relations"
_NOT_RELATIONS = "left out lines that are neither entities nor relations, such as events and equivalences"


class Document(dict[str, Any]):
    """A record of a ``text`` and its ``entities``, each with its line. Their offsets are not checked yet."""


def brat_annotations(file: File) -> File | None:
    """The file itself if it is brat's, or the annotations beside a text."""
    if file.path.suffix.lower() == BRAT_SUFFIX:
        return file
    beside = _beside(file, BRAT_SUFFIX) if file.path.suffix.lower() == ".txt" else None
    return beside if beside and beside.path.is_file() else None


def is_beside_brat_text(file: File) -> bool:
    """Whether the file has the annotations of a text beside it, or brat's settings."""
    return file.path.name in BRAT_SETTINGS or (file.suffix == BRAT_SUFFIX and _beside(file, ".txt").path.is_file())


def _beside(file: File, suffix: str) -> File:
    return dataclasses.replace(file, path=file.path.with_suffix(suffix), name=str(Path(file.name).with_suffix(suffix)))


def brat_documents(files: Sequence[File]) -> list[File]:
    """The files, with each pair of a text and its annotations as one, and without brat's configuration."""
    found = dict.fromkeys(brat_annotations(file) or file for file in files)
    has_brat = any(file.suffix == BRAT_SUFFIX for file in found)
    return [file for file in found if not (has_brat and file.suffix == ".conf")]


def read_brat(file: File, encoding: str | None, notes: Notes, *, relations: bool = False) -> Iterator[Record]:
    """One document, from its .ann file and the .txt file of the same name. With ``relations``, it has those too."""
    entities, links = [], []
    for number, line in enumerate(lines(file, text_blocks(file, encoding, notes, lambda _: None)), 1):
        if found := _BRAT_ENTITY.fullmatch(line.strip()):
            parts = sorted([int(edge) for edge in part.split()] for part in found[2].split(";"))
            entity = {"start": parts[0][0], "end": parts[-1][1], "label": found[1], "text": found[3], "line": number}
            entity |= {"id": line.split()[0]} if relations else {}
            entities.append(entity | ({"fragments": parts} if len(parts) > 1 else {}))
        elif relations and (found := _BRAT_RELATION.fullmatch(line.strip())):
            if found[2].startswith("E") or found[3].startswith("E"):
                notes.add("left out relations of events", line=number)
            else:
                links.append({"head": found[2], "tail": found[3], "label": found[1], "line": number})
        elif relations and line.startswith("R"):
            raise file.error(
                number, 'a relation of brat is written as "R1\\tTreats Arg1:T1 Arg2:T2". Correct this one.'
            )
        elif _BRAT_OTHER.match(line):
            notes.count(_NOT_RELATIONS if relations else _NOT_ENTITIES, 1, warning=False)
        elif line.strip():
            raise file.error(
                number,
                f'"{printable(line, 60)}" is not a line of brat. An entity has an id, a tab, '
                'its type and offsets, a tab and its text, as in "T1\\tPER 0 4\\tMara". Correct it.',
            )
    yield 1, Document(text=_brat_text(file, encoding), entities=entities, **{"relations": links} if relations else {})


def _brat_text(annotations: File, encoding: str | None) -> str:
    """The text with its line ends as they are, since offsets count them."""
    file = _beside(annotations, ".txt")
    if not file.path.is_file():
        raise MlxMlmError(f"{annotations.name} has brat's annotations, but their text is missing. Add {file.name}.")
    if file.stat().st_size > RECORD_CHARACTERS:
        raise too_long(file, 1)
    with file.open() as handle:
        content = handle.read()
    try:
        return content.decode(encoding or "utf-8-sig")
    except UnicodeError:
        raise MlxMlmError(
            f"{file.name} is not {(encoding or 'utf-8').upper()}. Name its encoding with --encoding, such as cp1252."
        ) from None


def is_pubtator(sample: Sequence[str]) -> bool:
    first = next((line for line in sample if line.strip()), "")
    return bool((found := _PASSAGE.match(first)) and found[2] == "t")


def read_pubtator(file: File, source: Iterable[str], notes: Notes) -> Iterator[Record]:
    """A record for each article. Its text is the title, a space and the abstract."""
    start = 0
    document = Document()
    for number, line in enumerate(source, 1):
        if passage := _PASSAGE.fullmatch(line):
            if passage[2] != "t" and passage[1] == document.get("id"):
                document["text"] += " " + passage[3]
                continue
            if document:
                yield start, document
            start = number
            document = Document(id=passage[1], text=passage[3], entities=[])
        elif (mention := _MENTION.fullmatch(line)) and mention[1] == document.get("id"):
            _, first, last, quoted, kind = mention.groups()
            document["entities"].append({"start": first, "end": last, "label": kind, "text": quoted, "line": number})
        elif _RELATION.fullmatch(line):
            notes.count(_NOT_ENTITIES, 1, warning=False)
        elif line.strip():
            raise file.error(
                number,
                f'"{printable(line, 60)}" is not a line of PubTator. After ID|t|TITLE and ID|a|ABSTRACT, an entity '
                "has that ID, its start, end, text and type, with tabs between them. Correct it.",
            )
    if document:
        yield start, document
