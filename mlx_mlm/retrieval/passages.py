"""Cuts documents into passages that fit a model, between paragraphs or sentences where it can."""

import bisect
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.retrieval.documents import Document, Paragraph
from mlx_mlm.retrieval.settings import PASSAGE_TOKENS as PASSAGE_TOKENS

SENTENCE_END = re.compile(r"""[.!?…؟।]["'”’»)\]]*\s+|[。！？]["'”’」』）]*\s*|\n+""")
_HEADING_ALONE = re.compile(r"#{1,6} .{0,80}[^.。]")
_BLOCK_CHARACTERS = 100_000  # of a paragraph, tokenized at once
_BATCH_CHARACTERS = 1_000_000
_SPARE_TOKENS = 2  # A word may have other tokens at the start of a text than inside it.


class Passage(NamedTuple):
    """``document`` counts the documents from 0, and ``id`` is that document's. ``source`` is its file and place."""

    document: int
    id: str
    title: str
    text: str
    source: str = ""
    is_row: bool = True

    @property
    def titled(self) -> str:
        """What is embedded and matched."""
        return f"{self.title} {self.text}".strip()


class _Part(NamedTuple):
    """A paragraph, or a piece of a long one."""

    text: str
    tokens: int
    place: str
    section: str
    starts_passage: bool


def cut_documents(documents: Iterable[Document], tokenizer: Tokenizer, tokens: int) -> Iterator[Passage]:
    """Passages whose ``titled`` text has about ``tokens`` tokens at most, without special tokens and prompts.

    Short paragraphs of one document are joined, but not across pages, slides, chapters or headings.
    """
    numbers = itertools.count()
    for batch in _batches(documents):
        texts = [text for document in batch for text in (document.title, *(each.text for each in document.paragraphs))]
        encodings = tokenizer.backend.encode_batch_fast(
            [text[:_BLOCK_CHARACTERS] for text in texts], add_special_tokens=False
        )
        sizes: Iterator[int] = map(len, encodings)
        for document, number in zip(batch, numbers, strict=False):
            title, title_size = document.title, next(sizes)
            if title_size > tokens // 2:
                # Every passage repeats the title, so a long one is treated as the first paragraph.
                document = document._replace(
                    paragraphs=[document.paragraphs[0]._replace(text=title), *document.paragraphs]
                )
                sizes = itertools.chain([title_size], sizes)
                title, title_size = "", 0
            room = tokens - title_size
            parts = [part for each in document.paragraphs for part in _parts(each, next(sizes), tokenizer, room)]
            for group in _joined(parts, room):
                source = ", ".join(filter(None, (document.file, group[0].place)))
                text = "\n".join(part.text for part in group)
                yield Passage(number, document.id, title, text, source, document.is_row)


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += sum(len(each.text) for each in document.paragraphs)
        if size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _parts(paragraph: Paragraph, size: int, tokenizer: Tokenizer, room: int) -> Iterator[_Part]:
    text, place, section = paragraph
    if size <= room and len(text) <= _BLOCK_CHARACTERS:
        yield _Part(text, size, place, section, _has_heading(text))
        return
    first, numbers = 0, itertools.count(1)
    while first < len(text):
        end = _block_end(text, first)
        block = text[first:end]
        starts = [start for start, _ in tokenizer.backend.encode(block, add_special_tokens=False).offsets]
        cuts = [0, *_cuts(block, starts, max(1, room - _SPARE_TOKENS)), len(starts)]
        bounds = [0, *(starts[cut] for cut in cuts[1:-1]), len(block)]
        for (start, stop), (low, high) in zip(itertools.pairwise(bounds), itertools.pairwise(cuts), strict=True):
            if piece := block[start:stop].strip():
                number = next(numbers)
                exact_place = place if section or number == 1 else f"{place}, part {number}"
                yield _Part(piece, high - low + _SPARE_TOKENS, exact_place, section, number > 1 or _has_heading(piece))
        first = end


def _has_heading(text: str) -> bool:
    """Whether it starts with a heading of Markdown."""
    return re.match(r"#{1,6} ", text) is not None


def _block_end(text: str, first: int) -> int:
    end = first + _BLOCK_CHARACTERS
    if end >= len(text):
        return len(text)
    found = (text.rfind(mark, end - 2000, end) for mark in (". ", "。", " "))
    return next((place + 1 for place in found if place > 0), end)


def _cuts(text: str, starts: Sequence[int], room: int) -> Iterator[int]:
    """The tokens before which to cut, for pieces of similar sizes. ``starts`` are the tokens' offsets in ``text``."""
    # A byte-level token includes the space before it, so a cut is sought from the start of the white space.
    sentences = [match.start() + len(match[0].rstrip()) for match in SENTENCE_END.finditer(text)]
    words = [match.start() for match in re.finditer(r"\s+", text)]
    choices = [[bisect.bisect_left(starts, place) for place in places] for places in (sentences, words)]
    cut = 0
    while (left := len(starts) - cut) > room:
        size = math.ceil(left / math.ceil(left / room))
        low, ideal, high = cut + size // 2, cut + size, cut + room
        near = (each[bisect.bisect_right(each, low) : bisect.bisect_right(each, high)] for each in choices)
        cut = min(next(filter(None, near), [ideal]), key=lambda token: abs(token - ideal))
        yield cut


def _joined(parts: Sequence[_Part], room: int) -> Iterator[list[_Part]]:
    group: list[_Part] = []
    size = 0
    for part in parts:
        follows_heading = bool(group) and _HEADING_ALONE.fullmatch(group[-1].text)
        is_new = part.starts_passage and not follows_heading
        if group and (is_new or part.section != group[0].section or size + part.tokens > room):
            yield group
            group, size = [], 0
        group.append(part)
        size += part.tokens + 1  # Some tokenizers have a token for the line feed.
    if group:
        yield group
