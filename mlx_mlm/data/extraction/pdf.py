"""The reader of PDF. PDFium gives characters and their boxes, which this module gathers into pieces of lines."""

import ctypes
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pypdfium2
import pypdfium2.raw as pdfium

from mlx_mlm.data.extraction.base import DAMAGED, ENCRYPTED, GARBLED, SCANNED, Input, Paragraph, Unreadable
from mlx_mlm.data.extraction.pdf_layout import Line, Page, in_paragraphs
from mlx_mlm.data.extraction.pdf_margins import remove_margins
from mlx_mlm.data.extraction.prose import UNSPACED

# PDFium writes a hyphen at the end of a line as U+0002, and leaves out the line break after it.
_PRINTED_LINE = re.compile(r"[^\r\n\x02]+\x02?")
_WORD = re.compile(r"[^ \t\xa0]+")
_NO_LETTER = re.compile("[\x00-\x1f\x80-\x9f\ue000-\uf8ff\ufffd]")
_WIDE_GAP = 1.0  # in heights of the text. A wider gap may lie between two columns or cells.


def read_pdf(source: Input) -> Iterator[Paragraph]:
    try:
        document = pypdfium2.PdfDocument(source.stream)
    except pypdfium2.PdfiumError as error:
        locked = error.err_code in (pdfium.FPDF_ERR_PASSWORD, pdfium.FPDF_ERR_SECURITY)
        raise Unreadable(ENCRYPTED if locked else DAMAGED) from None
    pages = []
    skipped: Counter[str] = Counter()
    try:
        for number in range(1, len(document) + 1):
            try:
                page = _page(document, number)
            except pypdfium2.PdfiumError:
                skipped[DAMAGED] += 1
                continue
            text = "".join(line.text for line in page.lines)
            if len(_NO_LETTER.findall(text)) > max(3, len(text) / 4):
                skipped[GARBLED] += 1
                continue
            pages.append(page)
    finally:
        document.close()
    remove_margins(pages)
    skipped[SCANNED] = sum(not page.lines and page.has_picture for page in pages)
    if skipped.total() and not any(page.lines for page in pages):
        raise Unreadable(skipped.most_common(1)[0][0])
    for cause, count in skipped.items():
        source.notes[f"skipped pages that are {cause.partition('. ')[0]}"] += count
    return in_paragraphs(pages)


def _page(document: Any, number: int) -> Page:
    """The page, turned so that most of its text is upright."""
    page = document[number - 1]
    try:
        text_page = page.get_textpage()
        directions = _lines_by_direction(text_page.raw)
        main = max(directions, key=lambda turns: sum(len(line.text) for line in directions[turns]), default=0)
        _, top, _, bottom = _upright(page.get_bbox(), main)
        lines = directions.pop(main, [])
        for line in lines:
            line.is_pagination = _is_pagination(text_page.raw, line.index)
        has_picture = len(lines) < 10 and any(page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE]))
        turned = [line for others in directions.values() for line in others]
        return Page(number, top, bottom, lines, turned, has_picture)
    finally:
        page.close()


def _lines_by_direction(text_page: Any) -> dict[float, list[Line]]:
    """The pieces of lines in the order of the file, under the quarter turns of their text. 0.5 is any diagonal."""
    codes = [pdfium.FPDFText_GetUnicode(text_page, index) for index in range(pdfium.FPDFText_CountChars(text_page))]
    text = "".join(chr(code) if code < 0x110000 else "\ufffd" for code in codes)
    found: dict[float, list[Line]] = {}
    matrix = pdfium.FS_MATRIX()
    rectangle = pdfium.FS_RECTF()

    def box(index: int) -> tuple[float, float, float, float]:
        pdfium.FPDFText_GetLooseCharBox(text_page, index, rectangle)
        return _upright((rectangle.left, rectangle.bottom, rectangle.right, rectangle.top), turns)

    def is_vertical(first: int, last: int) -> bool:
        """Chinese and Japanese may run down the page in upright characters."""
        if not UNSPACED.match(text, first):
            return False
        left, top, right, bottom = box(first)
        last_left, last_top, _, _ = box(last)
        return abs(last_left - left) < (right - left) / 2 and last_top > (top + bottom) / 2

    for printed in _PRINTED_LINE.finditer(text):
        words: list[Line] = []
        for word in _WORD.finditer(text, *printed.span()):
            first, last = word.start(), word.end() - 1
            if not words:
                pdfium.FPDFText_GetMatrix(text_page, first, matrix)
                angle = math.atan2(matrix.b, matrix.a) / (math.pi / 2)
                turns = round(angle) % 4 if abs(angle - round(angle)) < 0.2 else 0.5
                if turns == 0 and is_vertical(first, printed.end() - 1):
                    turns = 3
            left, top, right, bottom = box(first)
            last_left, _, last_right, _ = box(last)
            pdfium.FPDFText_GetMatrix(text_page, first, matrix)
            size = abs(pdfium.FPDFText_GetFontSize(text_page, first)) * math.hypot(matrix.c, matrix.d)
            if not 0.4 * size < bottom - top < 3 * size:  # Bitmap fonts state no useful size.
                size = bottom - top
            words.append(Line(word.group(), min(left, last_left), max(right, last_right), top, bottom, size, first))
        if words:
            found.setdefault(turns, []).extend(_pieces(words))
    return found


def _upright(box: tuple[float, float, float, float], turns: float) -> tuple[float, float, float, float]:
    """A box of PDF as left, top, right and bottom, as seen by a reader of the text, with y growing downwards."""
    left, bottom, right, top = box
    for _ in range(int(turns)):
        left, bottom, right, top = bottom, -right, top, -left
    return left, -top, right, -bottom


def _pieces(words: list[Line]) -> Iterator[Line]:
    """The words of a printed line, divided at each wide gap."""
    starts = [0]
    for index, (word, after) in enumerate(itertools.pairwise(words), 1):
        gap = max(after.left - word.right, word.left - after.right)
        size = max(word.size, after.size)
        if gap > _WIDE_GAP * size or after.top > word.bottom or word.top > after.bottom:
            starts.append(index)
    for start, end in itertools.pairwise([*starts, len(words)]):
        piece = Line.of(words[start:end])
        # PDFium may give a character above U+FFFF as two surrogates.
        piece.text = piece.text.replace("\x02", "-").encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        yield piece


def _is_pagination(text_page: Any, index: int) -> bool:
    """Whether a tagged PDF marks the character as part of a header, a footer or a watermark."""
    item = pdfium.FPDFText_GetTextObject(text_page, index)
    for number in range(pdfium.FPDFPageObj_CountMarks(item) if item else 0):
        mark = pdfium.FPDFPageObj_GetMark(item, number)
        name = (ctypes.c_ushort * 16)()
        pdfium.FPDFPageObjMark_GetName(mark, name, ctypes.sizeof(name), ctypes.c_ulong())
        if bytes(name).startswith("Artifact".encode("utf-16-le")):
            # PDFium does not give the value of /Type, but only an artifact of pagination has these keys.
            return any(pdfium.FPDFPageObjMark_GetParamValueType(mark, key) for key in (b"Subtype", b"Attached"))
    return False
