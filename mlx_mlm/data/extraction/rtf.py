"""The reader of rich text."""

import re
from collections.abc import Iterator

from striprtf.striprtf import remove_pict_groups, rtf_to_text

from mlx_mlm.data.extraction.base import DAMAGED, MAX_DEPTH, TOO_DEEP, Input, Paragraph, Unreadable

_LINE_BREAK = "\u2028"
# striprtf ends lines and paragraphs alike, and puts a bar after each cell.
_REPLACED = {"line": r"\u8232 ", "cell": r"\u8232 ", "nestcell": r"\u8232 ", "listtext": r"\*\listtext "}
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
    """Check that the groups are closed and not too deep, and rewrite what striprtf would read wrongly."""
    depth = 0
    closed = False

    def rewrite(match: re.Match[str]) -> str:
        nonlocal depth, closed
        token = match.group()
        if token == "{":
            depth += 1
            if depth > MAX_DEPTH:
                raise Unreadable(TOO_DEEP)
        elif token == "}":
            depth -= 1
            closed = closed or depth == 0
        elif token >= "\x80":
            return f"\\'{ord(token):02x}"  # The library decodes a byte by its font only if it is escaped.
        elif match[1] in _REPLACED:
            replacement = _REPLACED[match[1]]
            return replacement if match[1] == "listtext" else rf"{{\uc0{replacement}}}"
        return token

    markup = _CONTROL.sub(rewrite, markup)
    if not closed:
        raise Unreadable(DAMAGED, "its groups never close")
    return markup
