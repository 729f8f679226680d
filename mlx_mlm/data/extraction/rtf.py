"""The reader of rich text."""

import re
from collections.abc import Iterator

from striprtf.striprtf import remove_pict_groups, rtf_to_text

from mlx_mlm.data.extraction.base import DAMAGED, MAX_DEPTH, TOO_DEEP, Input, Paragraph, Unreadable

_LINE_BREAK = "\u2028"
# striprtf ends lines and paragraphs alike, puts a bar after each cell, and keeps a list's bullets.
_REPLACED = dict.fromkeys(("line", "cell", "nestcell"), r"{\uc0\u8232 }") | {"listtext": r"\*\listtext "}
_CONTROL = re.compile(r"\\(?:([a-z]+)(-?\d+)? ?|.)|[{}]|[\x80-\xff]", re.DOTALL)
_REMOVED_TEXT = re.compile(r"\{(?:\s|\\[a-z]+-?\d*)*?\\(?:deleted|v)1?(?![a-z\d])([^{}]*)\}")
_PICTURE = re.compile(r"(?m)^[0-9a-fA-F]{60,}\r?\n")


def read_rtf(source: Input) -> Iterator[Paragraph]:
    markup = source.stream.read().removeprefix(b"\xef\xbb\xbf").lstrip().decode("latin-1")
    if not markup.startswith("{\\rtf"):
        raise Unreadable(DAMAGED, "it is not RTF")
    markup = _PICTURE.sub("", remove_pict_groups(markup))
    # striprtf would print each link's address.
    markup = re.sub(r"(?i)HYPERLINK(?=\s+\")", "", markup)
    markup = _REMOVED_TEXT.sub(_unless_restored, markup)
    encoding = source.encoding or ("mac-roman" if re.match(r"\{\\rtf1?\s*\\mac\b", markup) else "cp1252")
    text = rtf_to_text(_prepared(markup), encoding, "replace")
    # RTF writes a character above U+FFFF as two surrogates.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return (Paragraph(line.replace(_LINE_BREAK, "\n")) for line in re.split("[\r\n]", text))


def _unless_restored(match: re.Match[str]) -> str:
    """A group of deleted or hidden text is removed, unless it turns to ordinary text before it ends."""
    return match.group() if re.search(r"\\(deleted0|v0|plain)", match[1]) else ""


def _prepared(markup: str) -> str:
    """Check that the groups are closed and not too deep, and rewrite what striprtf would read wrongly or leave out."""
    body: list[str] = []
    asides: list[str] = []  # footnotes and text boxes, which go after the body
    depth = aside_depth = position = 0
    for match in _CONTROL.finditer(markup):
        pieces = asides if aside_depth else body
        pieces.append(markup[position : match.start()])
        position = match.end()
        token = match.group()
        if token == "{":
            depth += 1
            if depth > MAX_DEPTH:
                raise Unreadable(TOO_DEEP)
        elif token == "}":
            depth -= 1
            if depth == 0:
                return "".join([*body, *asides, "}"])
            if depth < aside_depth:
                aside_depth = 0
                body.append("}")
        elif match[1] in ("footnote", "shptxt") and not aside_depth and depth > 1:
            aside_depth = depth
            asides.append(r"{\par ")
            continue
        elif token >= "\x80":
            token = f"\\'{ord(token):02x}"  # striprtf decodes a byte by its font only if it is escaped.
        pieces.append(_REPLACED.get(match[1], token))
    raise Unreadable(DAMAGED, "its groups never close")
