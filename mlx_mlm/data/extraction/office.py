"""Readers of Word, PowerPoint and OpenDocument files, which are zip archives of XML."""

import posixpath
from collections.abc import Iterator

from mlx_mlm.data.extraction.base import DAMAGED, ENCRYPTED, SCANNED, Input, Paragraph, Unreadable
from mlx_mlm.data.extraction.trees import DROP, Archive, Element, Role, attribute, name_of, paragraphs

_OFFICE: dict[str, Role | str] = {
    **dict.fromkeys(("p", "tc"), Role.BLOCK),
    "tr": Role.ROW,
    **dict.fromkeys(("br", "cr"), "\n"),
    **dict.fromkeys(("tab", "ptab"), " "),
    "noBreakHyphen": "-",
    # Text that a tracked change removed, properties, and the reading printed above Japanese words.
    **dict.fromkeys(("del", "moveFrom", "pPr", "rPr", "sectPr", "sdtPr", "rt", "hdr", "ftr"), DROP),
}
_SLIDE_MARGINS = ("sldNum", "ftr", "hdr", "dt", "sldImg")
_OPEN_DOCUMENT: dict[str, Role | str] = {
    **dict.fromkeys(("p", "h", "table-cell"), Role.BLOCK),
    "table-row": Role.ROW,
    "line-break": "\n",
    **dict.fromkeys(("s", "tab"), " "),
    **dict.fromkeys(("tracked-changes", "annotation", "note", "table-of-content", "ruby-text"), DROP),
    **dict.fromkeys(("binary-data", "page-number", "desc", "forms"), DROP),
}


def read_word(source: Input) -> Iterator[Paragraph]:
    """The body with tracked changes accepted, then the footnotes and endnotes."""
    archive = Archive(source)
    main = _main_part(archive)
    root = archive.xml(main)
    if name_of(root) != "document":
        raise Unreadable(DAMAGED, "it is not a Word document")
    found = word_paragraphs(root)
    links = _links(archive, main)
    for kind in ("footnotes", "endnotes"):
        for part in _targets(links, kind):
            found += word_paragraphs(archive.xml(part))
    if not found and _targets(links, "image"):
        raise Unreadable(SCANNED)
    source.notes["left out files embedded in Word documents as text"] += len(_targets(links, "aFChunk"))
    return map(Paragraph, found)


def word_paragraphs(root: Element) -> list[str]:
    """Each text box follows the body, because the sentence in which it is anchored has nothing to do with it."""
    found: list[str] = []
    parts = [root]

    def rule(element: Element) -> Role | str:
        name = name_of(element)
        if name == "txbxContent" and element is not part:
            parts.append(element)
            return DROP
        if name == "r" and _is_on(element.find("{*}rPr/{*}vanish")):
            return DROP
        if name == "sdt" and element.find("{*}sdtPr/{*}showingPlcHdr") is not None:
            return DROP  # a form's "Click here to enter text"
        if name == "p":
            style = element.find("{*}pPr/{*}pStyle")
            if style is not None and attribute(style, "val").rstrip("123456789") == "TOC":
                return DROP
        return _office_rule(element)

    for part in parts:
        found += paragraphs(part, rule, only=["t"])
    return found


def _is_on(switch: Element | None) -> bool:
    return switch is not None and attribute(switch, "val") not in ("0", "false", "off")


def _office_rule(element: Element) -> Role | str:
    name = name_of(element)
    if name == "Fallback":  # It repeats the choice before it, for older programs.
        choice = element.getprevious()
        return DROP if choice is not None and choice.find(".//{*}t") is not None else Role.INLINE
    return _OFFICE.get(name, Role.INLINE)


def read_powerpoint(source: Input) -> Iterator[Paragraph]:
    """Each slide in the order of the show: its title, its other shapes, its diagrams, then the speaker's notes."""
    archive = Archive(source)
    main = _main_part(archive)
    root = archive.xml(main)
    if name_of(root) != "presentation":
        raise Unreadable(DAMAGED, "it is not a presentation")
    links = _links(archive, main)
    for number, entry in enumerate(root.iterfind("{*}sldIdLst/{*}sldId"), 1):
        _, slide = links[next(value for key, value in entry.attrib.items() if key.endswith("}id"))]
        related = _links(archive, slide)
        for part in (slide, *_targets(related, "diagramData"), *_targets(related, "notesSlide")):
            tree = archive.xml(part)
            for shape in list(tree.iter("{*}sp")):
                if _placeholder(shape) in ("title", "ctrTitle"):
                    shape.getparent().insert(0, shape)
            yield from (Paragraph(text, f"slide {number}") for text in paragraphs(tree, _slide_rule, only=["t"]))


def _placeholder(shape: Element) -> str:
    found = shape.find("{*}nvSpPr/{*}nvPr/{*}ph")
    return "" if found is None else found.get("type", "")


def _slide_rule(element: Element) -> Role | str:
    name = name_of(element)
    if name == "sp" and _placeholder(element) in _SLIDE_MARGINS:
        return DROP
    if name == "fld" and element.get("type") == "slidenum":
        return DROP
    return _office_rule(element)


def _main_part(archive: Archive) -> str:
    parts = _targets(_links(archive, ""), "officeDocument")
    if not parts and "word/document.xml" in archive:
        return "word/document.xml"
    if not parts:
        raise Unreadable(DAMAGED, "it is a zip archive with no document in it")
    return parts[0]


def _links(archive: Archive, part: str) -> dict[str, tuple[str, str]]:
    """For each id, the kind and the name of another part that ``part`` refers to. External links are left out."""
    folder, name = posixpath.split(part)
    listing = posixpath.join(folder, "_rels", f"{name}.rels")
    if listing not in archive:
        return {}
    return {
        link.get("Id"): (link.get("Type", "").rpartition("/")[2], archive.resolve(link.get("Target", ""), part))
        for link in archive.xml(listing)
        if link.get("TargetMode") != "External"
    }


def _targets(links: dict[str, tuple[str, str]], kind: str) -> list[str]:
    return [part for its_kind, part in links.values() if its_kind == kind]


def read_open_document(source: Input) -> Iterator[Paragraph]:
    """The body, then the footnotes and endnotes."""
    archive = Archive(source)
    if "META-INF/manifest.xml" in archive and b"encryption-data" in archive.read("META-INF/manifest.xml"):
        raise Unreadable(ENCRYPTED)
    root = archive.xml("content.xml")
    for part in (*root.iterfind("{*}body"), *root.iter("{*}note-body")):
        yield from map(Paragraph, paragraphs(part, lambda element: _OPEN_DOCUMENT.get(name_of(element), Role.INLINE)))
