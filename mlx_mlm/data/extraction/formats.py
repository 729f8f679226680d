"""The table of document formats, and how a file's format is recognised. This module imports no reader."""

import functools
import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.extraction.base import OLD_OFFICE
from mlx_mlm.data.files import File, byte_blocks

# Part of the name of every cached text and token store. Raise it when a reader gives other text for some file.
VERSION = 2


@dataclass(frozen=True)
class Format:
    """``reader`` is "module.function" in this package: a function from an ``Input`` to its ``Paragraph``s.

    ``library`` is the package that it needs. ``start`` matches the first bytes of such a file.
    """

    name: str
    reader: str
    library: str
    suffixes: str
    start: bytes | None = None


HTML_START = rb"(?i)(\xef\xbb\xbf)?\s*(<\?[^>]*>\s*|<!--[^>]*>\s*)*<(!doctype html|html[\s>])"
_XML_START = rb"(\xef\xbb\xbf)?\s*<(\?xml|!DOCTYPE)\s"
_HEADER = rb"([!-9;-~]+:.*\n([ \t].*\n)*)"
_MAIL_START = rb"(?i)(?=%s*from:)%s*(mime-version|received|return-path|message-id):" % (_HEADER, _HEADER)

FORMATS = (
    Format("PDF", "pdf.read_pdf", "pypdfium2", ".pdf", rb"%PDF-"),
    Format("RTF", "rtf.read_rtf", "striprtf", ".rtf", rb"(\xef\xbb\xbf)?\s*\{\\rtf"),
    Format("Word", "office.read_word", "lxml", ".docx .docm .dotx .dotm"),
    Format("PowerPoint", "office.read_powerpoint", "lxml", ".pptx .pptm .ppsx .potx"),
    Format("OpenDocument", "office.read_open_document", "lxml", ".odt .odp"),
    Format("EPUB", "web.read_epub", "lxml", ".epub", rb"(?s)PK\x03\x04.{26}mimetypeapplication/epub"),
    Format("HTML", "web.read_html", "lxml", ".html .htm .xhtml .shtml", HTML_START),
    Format("XML", "xml_files.read_xml", "lxml", ".xml .nxml .jats .tei .dita .docbook .rss .atom", _XML_START),
    Format("a mailbox", "mail.read_mailbox", "lxml", ".mbox .mbx", rb"From \S+ .*\d:\d\d.*\n[!-9;-~]+:"),
    Format("e-mail", "mail.read_message", "lxml", ".eml .emlx .mht .mhtml", _MAIL_START),
)
_BY_SUFFIX = {suffix: each for each in FORMATS for suffix in each.suffixes.split()}
_PDF, _RTF, _WORD, _POWERPOINT, MAILBOX = (_BY_SUFFIX[suffix] for suffix in (".pdf", ".rtf", ".docx", ".pptx", ".mbox"))

# Documents that we cannot read, with the cause and the way out.
UNSUPPORTED = {
    **dict.fromkeys((".doc", ".dot", ".ppt", ".pps"), OLD_OFFICE),
    **dict.fromkeys((".msg", ".pst", ".ost", ".olm"), "in a format of Outlook. Save the messages as .eml or .mbox"),
    **dict.fromkeys((".pages", ".key"), "in a format of Pages or Keynote. Export it as Word, PowerPoint or PDF"),
    ".webarchive": "a web archive of Safari. Save the page as Page Source",
}
_BINARY = (b"\xd0\xcf\x11\xe0", b"PK\x03\x04", b"!BDN", b"bplist", b"\xdb\xa5", b"\x31\xbe")
# These suffixes say that a file is text, so only the first bytes of a PDF or of RTF overrule them.
_TEXT = (".md", ".markdown", ".mdx", ".rmd", ".qmd", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".ann")
_START_BYTES = 8192


def recognise(file: File) -> Format | str | None:
    """The file's format; or the cause, for a document that we cannot read; or None, if it is not a document."""
    suffix = file.suffix
    try:
        start = next(byte_blocks(file, lambda _: None, _START_BYTES), b"")
    except MlxMlmError:  # The reader that gets the file reports this.
        return _BY_SUFFIX.get(suffix)
    if not start:
        return None
    found = next((each for each in FORMATS if each.start and re.match(each.start, start)), None)
    if found in (_PDF, _RTF):
        return found
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if start.startswith(b"PK\x03\x04") and suffix != ".zip":
        if b"word/" in start and suffix != ".xlsx":
            return _WORD
        if b"ppt/" in start and suffix != ".xlsx":
            return _POWERPOINT
    if suffix in UNSUPPORTED and start.startswith(_BINARY):
        return UNSUPPORTED[suffix]
    if suffix in _TEXT or file.verbatim:
        return None
    if suffix == ".txt" and found and found.reader.startswith("mail."):
        return found if re.search(rb"(?im)^content-type: *(multipart/|text/html)", start) else None
    return found


def is_installed(library: str) -> bool:
    try:
        return importlib.util.find_spec(library) is not None
    except ImportError:
        return False


@functools.cache
def library_version(library: str) -> str:
    import importlib.metadata

    return importlib.metadata.version(library)


def readers_key(files: Sequence[File]) -> list[object]:
    """What the text of ``files`` depends on, other than their bytes. It changes when the extra is installed."""
    installed = sorted(filter(is_installed, {each.library for each in FORMATS}))
    used = {_BY_SUFFIX[file.suffix].library for file in files if file.suffix in _BY_SUFFIX}
    return [VERSION, installed, [library_version(library) for library in installed if library in used]]
