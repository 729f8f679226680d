"""Plain text and Markdown: a document is a line, a paragraph or the file."""

import itertools
import re
from collections.abc import Iterable, Iterator

from mlx_mlm.data.readers import limits
from mlx_mlm.data.readers.decoding import lines
from mlx_mlm.data.readers.files import File, Notes

_MARKDOWN = (".md", ".markdown", ".mdx", ".rmd", ".qmd")
_MARKUP = (".html", ".htm", ".xhtml", ".xml", ".tex")
_WRAP_WIDTHS = range(30, 133)
_ENDS_SENTENCE = re.compile(r"""[.!?…。！？]["'”’»)\]]*$""")


def read_text(file: File, head: str, blocks: Iterable[str], split_by: str, notes: Notes) -> Iterator[str]:
    """``head`` is the start of ``blocks``, from which the automatic choice is made."""
    if file.suffix in _MARKUP:
        notes.add("read as plain text, markup included")
    if split_by == "auto":
        markdown = file.suffix in _MARKDOWN
        split_by = "paragraph" if markdown or is_hard_wrapped(head) else "line"
        kind = "Markdown" if markdown else "hard-wrapped text" if split_by == "paragraph" else "text"
        notes.add(f"read as {kind}, a document per {split_by} (--split-by overrides)")
    if split_by == "line":
        return lines(file, blocks)
    if split_by == "file":
        return _joined(file, lines(file, blocks), "\n", whole=True)
    if file.verbatim:
        return _joined(file, (line if line.strip() else "" for line in lines(file, blocks)), "\n", whole=False)
    return _joined(file, map(_unpadded, lines(file, blocks)), " ", whole=False)


def _unpadded(line: str) -> str:
    """A line without the spaces that indent, centre or justify it."""
    line = line.strip()
    return re.sub(" {2,}", " ", line) if "  " in line else line


def _joined(file: File, source: Iterable[str], joiner: str, *, whole: bool) -> Iterator[str]:
    held: list[str] = []
    size = 0
    for number, line in enumerate(source, 1):
        if line or whole:
            held.append(line)
            size += len(line) + 1
            if size > limits.RECORD_CHARACTERS:
                raise limits.too_long(file, number - len(held) + 1)
        elif held:
            yield joiner.join(held)
            held, size = [], 0
    yield joiner.join(held)


def is_hard_wrapped(head: str) -> bool:
    """Whether lines mostly end in mid-sentence, at a margin that the next word would have crossed."""
    sample = [line.rstrip() for line in head.strip().split("\n", 5000)[:5000]]
    widths = sorted(len(line) for line in sample if line)
    if len(widths) < 2 or (margin := widths[len(widths) * 9 // 10]) not in _WRAP_WIDTHS:
        return False
    pairs = [(line, after) for line, after in itertools.pairwise(sample) if line and after]
    continuations = [
        after.lstrip()[0]
        for line, after in pairs
        if 0.85 * margin < len(line) + 1 + len(after.split()[0][:15])
        and len(line) <= 1.15 * margin
        and not _ENDS_SENTENCE.search(line)
    ]
    running_on = sum(letter.isalpha() and not letter.isupper() for letter in continuations) > len(continuations) / 3
    if len(sample) - len(widths) >= len(widths) / 50:
        return running_on and len(continuations) > len(pairs) / 3
    # With no blank lines a mistake would make the file one document, and records of one length look wrapped too.
    punctuated = _ENDS_SENTENCE.search(sample[-1]) or sum(bool(_ENDS_SENTENCE.search(line)) for line in sample) > 2
    return running_on and bool(punctuated) and len(continuations) > 0.6 * len(pairs)
