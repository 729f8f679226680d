"""Readers of HTML pages and of EPUB books, whose chapters are HTML."""

import re
from collections.abc import Iterator

from lxml import etree

from mlx_mlm.data.extraction.base import DAMAGED, ENCRYPTED, TOO_DEEP, Input, Paragraph, Unreadable
from mlx_mlm.data.extraction.trees import DROP, Archive, Element, Role, name_of, paragraphs

_BLOCKS = (
    "address article aside blockquote body caption center dd details dialog div dl dt fieldset figcaption figure "
    "footer form h1 h2 h3 h4 h5 h6 header hgroup hr legend li main ol p section summary table td th ul"
)
_NOT_PROSE = (
    "annotation annotation-xml applet audio canvas datalist del iframe map menu nav noembed noframes noscript "
    "object rp rt script search style svg template title video xml"
)
_ELEMENTS: dict[str, Role | str] = {
    **dict.fromkeys(_BLOCKS.split(), Role.BLOCK),
    **dict.fromkeys(_NOT_PROSE.split(), DROP),
    **dict.fromkeys(("button", "input", "select", "textarea"), " "),
    "pre": Role.VERBATIM,
    "tr": Role.ROW,
    "br": "\n",
}
# Values of role and of epub:type.
_NOT_PROSE_ROLES = {"navigation", "search", "menu", "menubar", "toolbar", "banner", "contentinfo", "alertdialog"} | {
    prefix + role for prefix in ("", "doc-") for role in ("pagebreak", "toc", "noteref", "backlink")
}
_NOT_PROSE_CLASSES = {"headerlink", "mw-editsection", "pagenum", "sr-only", "visually-hidden", "skip-link"}
_HIDDEN = re.compile(r"(?i)display\s*:\s*none|visibility\s*:\s*hidden")
# A whole class or id that web sites give to what surrounds a page's own text.
_SITE_PART = re.compile(
    r"(?i)((site|page|main|top|side|left|right|global|primary)[-_]?)?"
    r"(nav|navbar|navigation|navbox|menu|menubar|sidebar|breadcrumbs?|footer|masthead|pagination|toc)"
    r"|site[-_]?header|(cookies?|consent|gdpr)[-_]?(banner|bar|notice|consent|popup)|ads?|advert(isement)?"
)
_NOTE_MARK = re.compile(r"[\d\W]*")
# XHTML may write an empty element as <title/>, which HTML takes for a start tag that is never closed.
_SELF_CLOSED = re.compile(r"(?i)<(title|script|style|textarea|iframe)\b[^<>]*/>")


def read_html(source: Input) -> Iterator[Paragraph]:
    return map(Paragraph, html_paragraphs(source.decode(source.stream.read()), is_web_page=True))


def html_paragraphs(markup: str, *, is_web_page: bool = False) -> list[str]:
    """On a web page, the site's own header, footer, side bars and lists of links are left out too."""
    parser = etree.HTMLParser(encoding="utf-8", huge_tree=True, no_network=True, remove_comments=True, remove_pis=True)
    # The parser would lose what follows an early </html>, which browsers show.
    markup = re.sub(r"(?i)</(html|body)\s*>", "", _SELF_CLOSED.sub("", markup))
    root = etree.fromstring(markup.encode(errors="replace") + b" ", parser)
    if any("Excessive depth" in error.message for error in parser.error_log):
        raise Unreadable(TOO_DEEP)
    if root is None:
        return []
    found = _page_paragraphs(root) if is_web_page else paragraphs(root, _rule)
    return found or [title for title in [root.findtext("head/title")] if title]


def _rule(element: Element) -> Role | str:
    attributes = element.attrib
    name = name_of(element)
    if attributes and name not in ("html", "body"):  # A script often shows a hidden page once it has loaded.
        roles = f"{attributes.get('role', '')} {attributes.get('epub:type', '')}".split()
        if (
            attributes.get("hidden") not in (None, "until-found")
            or _HIDDEN.search(attributes.get("style", ""))
            or not _NOT_PROSE_ROLES.isdisjoint(roles)
            or not _NOT_PROSE_CLASSES.isdisjoint(attributes.get("class", "").split())
        ):
            return DROP
    if name == "sup" and element.find("a") is not None and _NOTE_MARK.fullmatch("".join(element.itertext())):
        return DROP
    return _ELEMENTS.get(name, Role.INLINE)


def _page_paragraphs(root: Element) -> list[str]:
    etree.strip_elements(root, "script", "style", with_tail=False)
    contents = set(root.xpath("//main | //article | //*[@role='main']"))
    holders = {holder for content in contents for holder in (content, *content.iterancestors())}
    total = _length(root)

    def rule(element: Element) -> Role | str:
        role = _rule(element)
        if role is not Role.BLOCK and role is not Role.ROW:
            return role
        if element in holders or element.tag == "body":
            return role
        if _is_list_of_links(element):
            return "\n\n"
        if _is_site_part(element, contents):
            # A name alone is weak evidence: a wrapper of the whole page may be called "sidebar" or "menu".
            is_named_only = element.tag not in ("header", "footer", "aside")
            if contents or not is_named_only or not _is_most_prose(element, total):
                return "\n\n"
        return role

    return paragraphs(root, rule)


def _length(element: Element) -> int:
    return int(element.xpath("string-length(normalize-space())"))


def _is_most_prose(element: Element, total: int) -> bool:
    return 2 * (_length(element) - sum(map(_length, element.iter("a")))) > total


def _is_site_part(element: Element, contents: set[Element]) -> bool:
    """``contents`` are the elements that the page marks as its own text."""
    names = [*element.get("class", "").split(), element.get("id", "")]
    if element.tag in ("div", "ul", "ol", "table", "td", "p") and any(map(_SITE_PART.fullmatch, names)):
        # Generators of documentation name a section after its heading, which may well be "Navigation".
        return "section" not in names
    is_header = element.tag == "header" or (element.tag == "div" and "header" in names)
    if not (is_header or element.tag in ("footer", "aside") or element.get("role") == "complementary"):
        return False
    if any(each in contents or each.tag in ("section", "blockquote", "figure") for each in element.iterancestors()):
        return False
    if is_header and not contents:
        # With no marked content, a header that has a heading and no links is the document's own title.
        return element.find(".//a[@href]") is not None or not element.xpath(".//h1 | .//h2")
    return True


def _is_list_of_links(element: Element) -> bool:
    """Whether the element has several links, mostly short, and no words outside them."""
    if element.tag not in ("ul", "ol", "div", "p", "tr", "td", "center"):
        return False
    links = []
    stack = [element]
    while stack:
        each = stack.pop()
        if each.tag == "a" and each.get("href") is not None:
            links.append(each)
        elif re.search(r"\w", each.text or "") or any(re.search(r"\w", child.tail or "") for child in each):
            return False
        else:
            stack += each
    return len(links) > 1 and sum(map(_length, links)) < 80 * len(links)


def read_epub(source: Input) -> Iterator[Paragraph]:
    """The chapters in reading order, without the table of contents."""
    archive = Archive(source)
    entry = archive.xml("META-INF/container.xml").find(".//{*}rootfile")
    if entry is None:
        raise Unreadable(DAMAGED, "it names no book")
    listing = archive.resolve(entry.get("full-path", ""))
    book = archive.xml(listing)
    encrypted = set()  # Books with no protection list their fonts here too.
    if "META-INF/encryption.xml" in archive:
        references = archive.xml("META-INF/encryption.xml").iter("{*}CipherReference")
        encrypted = {archive.resolve(reference.get("URI", "")) for reference in references}
    items = {item.get("id"): item for item in book.iter("{*}item")}
    spine = dict.fromkeys(reference.get("idref") for reference in book.iter("{*}itemref"))
    number = 0
    for item in (items[key] for key in spine if key in items):
        if "nav" in item.get("properties", "").split() or item.get("media-type", "").startswith("image/"):
            continue
        chapter = archive.resolve(item.get("href", ""), listing)
        if chapter in encrypted:
            raise Unreadable(ENCRYPTED)
        number += 1
        yield from (
            Paragraph(text, f"chapter {number}") for text in html_paragraphs(source.decode(archive.read(chapter)))
        )
