"""Parses XML and zip archives of it, within limits, and turns a tree of elements into paragraphs."""

import enum
import html.entities
import posixpath
import re
import urllib.parse
import zipfile
from collections.abc import Callable, Iterable
from typing import Any

from lxml import etree

from mlx_mlm.data.extraction.base import DAMAGED, ENCRYPTED, MAX_DEPTH, OLD_OFFICE, TOO_DEEP, Input, Unreadable
from mlx_mlm.data.extraction.prose import space_between

Element = Any
# Nothing outside the file is read: no DTD, no external entity, no network.
XML_OPTIONS = {
    "resolve_entities": False,
    "load_dtd": False,
    "no_network": True,
    "huge_tree": True,
    "remove_comments": True,
    "remove_pis": True,
}
_LINE_END = re.compile(r"(?<!\s)\s*\n\s*")


class Role(enum.Enum):
    """What an element is to the text. A format may also give a string, which then replaces the element."""

    INLINE = enum.auto()
    BLOCK = enum.auto()
    VERBATIM = enum.auto()  # a block whose line ends are kept
    ROW = enum.auto()  # a table's row: one paragraph with a line for each cell, unless a cell has several paragraphs


DROP = ""
Rule = Callable[[Element], Role | str]


def name_of(element: Element) -> str:
    """The element's name without its namespace or prefix."""
    tag = element.tag
    return tag.rpartition("}")[2].rpartition(":")[2] if isinstance(tag, str) else ""


def attribute(element: Element, name: str) -> str:
    """The attribute of this name in any namespace, or an empty string."""
    return next((value for key, value in element.attrib.items() if key.rpartition("}")[2] == name), "")


def paragraphs(root: Element, rule: Rule, *, only: Iterable[str] | None = None) -> list[str]:
    """The paragraphs under ``root``. With ``only``, just the elements of those names hold text."""
    walk = _Walk(rule, None if only is None else frozenset(only))
    walk.visit(root, 1, verbatim=False)
    walk.end_paragraph()
    return walk.found


class _Walk:
    def __init__(self, rule: Rule, only: frozenset[str] | None) -> None:
        self.rule = rule
        self.only = only
        self.found: list[str] = []
        self.pieces: list[str] = []
        self.entities: dict[str, str] | None = None

    def end_paragraph(self) -> None:
        # Two line breaks in a row are how many authors end a paragraph.
        parts = re.split(r"\n\s*\n", "".join(self.pieces))
        self.found += [part for part in parts if part.strip()]
        self.pieces.clear()

    def visit(self, element: Element, depth: int, *, verbatim: bool) -> None:
        if depth > MAX_DEPTH:
            raise Unreadable(TOO_DEEP)
        if element.tag is etree.Entity:
            self.add(self.entity(element, element.name), verbatim=verbatim)
            return
        role = self.rule(element)
        if isinstance(role, str):
            self.pieces.append(role)
            return
        if role is not Role.INLINE:
            self.end_paragraph()
        verbatim = verbatim or role is Role.VERBATIM
        holds_text = self.only is None or name_of(element) in self.only
        if holds_text:
            self.add(element.text, verbatim=verbatim)
        first = len(self.found)
        is_plain_row = role is Role.ROW
        for child in element:
            before = len(self.found)
            self.visit(child, depth + 1, verbatim=verbatim)
            is_plain_row = is_plain_row and len(self.found) <= before + 1
            if holds_text:
                self.add(child.tail, verbatim=verbatim)
        if role is not Role.INLINE:
            self.end_paragraph()
        if is_plain_row and len(self.found) > first:
            self.found[first:] = ["\n".join(self.found[first:])]

    def add(self, text: str | None, *, verbatim: bool) -> None:
        if text:
            self.pieces.append(text if verbatim or "\n" not in text else _LINE_END.sub(_unwrapped, text))

    def entity(self, element: Element, name: str) -> str:
        """The text of an entity that the file or HTML defines. The parser has refused any that expand too far."""
        if self.entities is None:
            declarations = element.getroottree().docinfo.internalDTD
            self.entities = {
                each.name: each.content or "" for each in (declarations.entities() if declarations else ())
            }
        if name not in self.entities:
            return html.entities.html5.get(f"{name};", "")
        text = re.sub("<[^<>]*>", "", self.entities[name])
        return re.sub(r"&([\w.-]+);", lambda match: self.entity(element, match[1]), text)


def _unwrapped(match: re.Match[str]) -> str:
    start, end = match.span()
    return space_between(match.string[max(0, start - 1) : start], match.string[end : end + 1])


def syntax_error(message: str) -> Unreadable:
    if "amplification" in message or "entity reference loop" in message.lower():
        return Unreadable("XML whose entities expand to many times its size. Save it as plain text")
    return Unreadable(TOO_DEEP) if "Excessive depth" in message else Unreadable(DAMAGED, message)


class Archive:
    """The zip archive of an Office document or a book. Archives inside it are never opened."""

    def __init__(self, source: Input) -> None:
        self.source = source
        self.expanded = 0
        if source.stream.read(4) == b"\xd0\xcf\x11\xe0":  # Office also keeps encrypted documents in its old container.
            is_encrypted = "EncryptedPackage".encode("utf-16-le") in source.stream.read()
            raise Unreadable(ENCRYPTED if is_encrypted else OLD_OFFICE)
        self.zip = zipfile.ZipFile(source.stream)
        # Office ignores the case of a part's name.
        self.members = {member.filename.replace("\\", "/").lower(): member for member in self.zip.infolist()}

    def __contains__(self, name: str) -> bool:
        return name.lower() in self.members

    def read(self, name: str) -> bytes:
        if name not in self:
            raise Unreadable(DAMAGED, f"it lacks {name}")
        member = self.members[name.lower()]
        if member.flag_bits & 1:
            raise Unreadable(ENCRYPTED)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Unreadable(DAMAGED, "its format allows no such compression")
        self.expanded += member.file_size
        self.source.check_expansion(self.expanded)
        with self.zip.open(member) as stream:
            return stream.read(member.file_size)  # The size bounds the work, even if the archive misstates it.

    def xml(self, name: str) -> Element:
        try:
            return etree.fromstring(self.read(name).lstrip(), etree.XMLParser(**XML_OPTIONS))
        except etree.XMLSyntaxError as error:
            raise syntax_error(error.msg) from None

    def resolve(self, link: str, base: str = "") -> str:
        """The name of the member that ``link``, found in the member ``base``, refers to."""
        name = posixpath.normpath(posixpath.join("/", posixpath.dirname(base), link.partition("#")[0])).lstrip("/")
        return name if name in self else urllib.parse.unquote(name)
