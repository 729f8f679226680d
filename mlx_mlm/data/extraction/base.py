"""What a format's reader is given, what it yields, and why it may refuse a file."""

import codecs
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from mlx_mlm.data.files import EXPANSION, EXPANSION_EXEMPT_BYTES

# Of elements, groups or parts of a message. Web pages with unclosed tags reach a few hundred.
MAX_DEPTH = 500

# Each cause completes "skipped, being ..." and "FILE is ...".
DAMAGED = "damaged or cut short. Get a complete copy, or save it again"
ENCRYPTED = "encrypted. Save a copy with no password"
SCANNED = "scanned images with no text. Add the text with an OCR program"
GARBLED = "set in fonts that do not say which letters they show. Add the text with an OCR program"
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels. Save it as plain text"
TOO_LARGE = f"over the limit of {EXPANSION} times its size when unpacked. Save it as plain text"
OLD_OFFICE = "in an old binary format of Word or PowerPoint. Save it as .docx or .pptx"

ATTACHMENTS = "attachments of e-mail left out"  # the one note of a reader that is no warning

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x19]")


class Unreadable(Exception):
    """A file that is skipped. Files are counted by ``cause``; ``detail`` is shown for a file that the user named."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(cause, detail)
        self.cause = cause
        self.detail = detail


class Paragraph(NamedTuple):
    """``text`` has a line feed where the author broke a line. ``place`` is such as "page 3", or empty."""

    text: str
    place: str = ""


@dataclass
class Input:
    """A file's bytes, after any decompression. ``stored`` is its size on disk, and ``encoding`` is the user's flag."""

    stream: BinaryIO
    stored: int
    encoding: str | None = None
    notes: Counter[str] = field(default_factory=Counter)

    def check_expansion(self, expanded: int) -> None:
        if expanded > max(EXPANSION_EXEMPT_BYTES, EXPANSION * self.stored):
            raise Unreadable(TOO_LARGE)

    def chosen_encoding(self, data: bytes) -> str | None:
        """The encoding that the user named, which does not apply to bytes with a byte-order mark."""
        return None if data.startswith(_BYTE_ORDER_MARKS) else self.encoding

    def decode(self, data: bytes) -> str:
        """``data`` as text. chardet also reads the encoding that HTML or XML declares."""
        import chardet

        era = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO | chardet.EncodingEra.LEGACY_MAC
        encoding = self.chosen_encoding(data)
        if encoding is None:
            found = chardet.detect(data, encoding_era=era, prefer_superset=True, max_bytes=max(1, len(data)))
            encoding = found["encoding"]
        text = data.decode(encoding or "utf-8", "replace")
        start = text[:65536]
        if len(_CONTROLS.findall(start)) > max(2, len(start) / 100):
            raise Unreadable(DAMAGED, "it is binary")
        self.notes["replaced bytes that are not valid in their encoding (--encoding overrides)"] += text.count("\ufffd")
        return text
