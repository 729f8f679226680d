"""The reader of XML: journal articles in JATS, PubMed's records, and any other vocabulary by its structure."""

import re
from collections.abc import Iterator

from lxml import etree

from mlx_mlm.data.extraction.base import Input, Paragraph
from mlx_mlm.data.extraction.formats import HTML_START
from mlx_mlm.data.extraction.office import word_paragraphs
from mlx_mlm.data.extraction.trees import DROP, XML_OPTIONS, Element, Role, name_of, paragraphs, syntax_error
from mlx_mlm.data.extraction.web import html_paragraphs, read_html
from mlx_mlm.data.files import BLOCK_BYTES

# Names that JATS, TEI, DocBook and DITA share, in lower case.
_PARAGRAPHS = {"p", "para", "simpara", "paragraph", "title", "subtitle", "head", "heading", "l", "td", "th", "cell"}
_PARAGRAPHS |= {"article-title", "abstracttext", "articletitle", "term", "attrib", "verse-line", "ab", "s"}
_BLOCKS = {"list", "list-item", "item", "li", "listitem", "sec", "section", "div", "fig", "table", "table-wrap"}
_BLOCKS |= {"caption", "def", "def-item", "disp-quote", "boxed-text"}
_ELEMENTS: dict[str, Role | str] = {
    **dict.fromkeys(_PARAGRAPHS | _BLOCKS, Role.BLOCK),
    **dict.fromkeys(("tr", "row"), Role.ROW),
    **dict.fromkeys(("br", "break"), "\n"),
    **dict.fromkeys(("script", "style", "teiheader", "fw", "indexterm", "infon", "tex-math", "annotation"), DROP),
    **dict.fromkeys(("programlisting", "screen", "literallayout", "preformat"), Role.VERBATIM),
}
_ARTICLE_FRONT = ("front", "front-stub", "article-meta", "book-meta", "book-part-meta")
_KEPT_IN_FRONT = ("article-meta", "title-group", "book-title-group", "abstract", "trans-abstract")
_NOT_ARTICLE_PROSE = {"ref-list", "label", "object-id", "alt-title", "disp-formula", "permissions", "processing-meta"}
_NUMBERS = re.compile(r"(?!.*\d{4})[\d\W]*[a-z]?\W*")  # A year is part of a citation in words.
_CITATION = "\ufdd0"  # A character that text never has. It marks the place of a citation until its brackets are gone.
_RUN = f"{_CITATION}(?:[ ,;–−-]{{0,3}}{_CITATION}){{0,99}}"
_CITATIONS = re.compile(rf" ?[\[(] ?{_RUN} ?[\])]| ?{_RUN}(?!\w)|{_RUN}")
_ESCAPED_HTML = re.compile(r"(?i)</(p|div|a|b|i|em|strong|span|li|h\d)>|<(br|p|img\s[^<>]*) ?/?>")
_ADDRESS = re.compile(r"[a-z]+:(//|uuid:)\S+|[\d\W_TZ]*|[\da-fA-F-]{32,}")


def read_xml(source: Input) -> Iterator[Paragraph]:
    """Each child of the root is read as soon as it is complete, so a file of many records need not fit in memory."""
    block = source.stream.read(BLOCK_BYTES)
    if re.match(HTML_START, block):
        source.stream.seek(0)
        yield from read_html(source)
        return
    parser = etree.XMLPullParser(["start"], encoding=source.chosen_encoding(block), **XML_OPTIONS)
    root = None
    block = block.lstrip()
    try:
        while block:
            parser.feed(block)
            for _, element in parser.read_events():
                root = element if root is None else root
            block = source.stream.read(BLOCK_BYTES)
            if block and root is not None and _is_collection(root):
                for record in root[:-1]:
                    yield from _prose(record)
                    root.remove(record)
        yield from _prose(parser.close())
    except etree.XMLSyntaxError as error:
        raise syntax_error(f"{error.msg}; --format text reads it with its tags") from None


def _is_collection(root: Element) -> bool:
    return name_of(root) not in ("article", "book", "wordDocument", "package") and not _has_own_text(root)


def _has_own_text(element: Element) -> bool:
    if (element.text or "").strip():
        return True
    return any(child.tag is etree.Entity or (child.tail or "").strip() for child in element)


def _prose(root: Element) -> Iterator[Paragraph]:
    if name_of(root) in ("wordDocument", "package", "document") and "schemas." in root.tag:
        yield from (Paragraph(text) for body in root.iter("{*}body") for text in word_paragraphs(body))
        return
    for text in paragraphs(root, _Rule()):
        if _CITATION in text:
            text = _CITATIONS.sub("", text)
        if _ESCAPED_HTML.search(text):  # as in a news feed
            yield from map(Paragraph, html_paragraphs(text))
        elif not _ADDRESS.fullmatch(text.strip()):
            yield Paragraph(text)


class _Rule:
    """An element is part of a paragraph if text stands beside it. Otherwise it is a block of its own."""

    def __init__(self) -> None:
        self.in_paragraph: set[Element] = set()  # elements whose children are part of a paragraph
        self.in_article: set[Element] = set()

    def __call__(self, element: Element) -> Role | str:
        name = name_of(element)
        parent = element.getparent()
        if name in ("PubmedArticle", "PubmedBookArticle"):
            parts = element.iter("ArticleTitle", "AbstractText")
            return "".join(f"\n\n{text}\n\n" for part in parts for text in paragraphs(part, _Rule()))
        if parent in self.in_article or (name in ("article", "book", "book-part") and _is_jats(element)):
            if (replacement := _in_article(element, name, parent)) is not None:
                return replacement
            self.in_article.add(element)
        if name == "lb":
            return DROP if element.get("break") == "no" else " "
        role = _ELEMENTS.get(name.lower())
        is_inline = parent in self.in_paragraph
        if role == DROP and name == "annotation" and not is_inline and element.find("location") is None:
            role = None  # Only in a formula, or in BioC, does an annotation repeat the text.
        if role is None or (is_inline and name in ("term", "title", "s")):
            role = Role.INLINE if is_inline else Role.BLOCK
        if len(element) and (role is Role.INLINE or _has_own_text(element) or _is_styled_paragraph(element, name)):
            self.in_paragraph.add(element)
        return role


def _is_styled_paragraph(element: Element, name: str) -> bool:
    """Whether a paragraph with no text of its own is made of styled runs, and not of sentences or fields."""
    return name.lower() in _PARAGRAPHS - {"head"} and all(name_of(child) != "s" for child in element)


def _is_jats(article: Element) -> bool:
    return any(name_of(child) in (*_ARTICLE_FRONT, "body", "back") for child in article)


def _in_article(element: Element, name: str, parent: Element | None) -> str | None:
    """What replaces an element of a JATS article, or None if it is read."""
    if name in _NOT_ARTICLE_PROSE:
        return DROP
    if parent is not None and name_of(parent) in _ARTICLE_FRONT and name not in _KEPT_IN_FRONT:
        return DROP
    if name == "xref" and element.get("ref-type") in ("bibr", "fn", "table-fn"):
        # "Smith et al." may be the subject of its sentence, so only numbers and marks are removed.
        return _CITATION if _NUMBERS.fullmatch("".join(element.itertext())[:100]) else None
    return None
