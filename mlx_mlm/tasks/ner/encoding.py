"""Texts to the tokens that a tagger reads. Prediction and evaluation share this, and so find the same entities."""

import array
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlx_mlm.inference.inputs import chunks
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.tasks.ner.preprocessing import TaggerPreprocessing
from mlx_mlm.tasks.ner.windows import Encoded, with_leading_space
from mlx_mlm.tasks.ner.words import EVERY_TOKEN, Bounds, as_bounds, is_blank, joined_bounds, words_at

# A tokenizer takes some hundred bytes for each character that it is given at once.
_BLOCK_CHARACTERS = 50_000
_BLOCK = re.compile(rf"(?s).{{1,{_BLOCK_CHARACTERS}}}(?:\Z|(?<=\S)(?= \S))|.{{1,{_BLOCK_CHARACTERS}}}")
_MAX_WORD_CHARACTERS = 10_000  # The rest of such a word is not read.


class Text(NamedTuple):
    text: str
    words: Bounds | None = None  # if its file already splits it into words

    @classmethod
    def of(cls, words: Sequence[str]) -> "Text":
        pairs = zip(words, joined_bounds(words), strict=True)
        return cls(" ".join(words), as_bounds(bounds for word, bounds in pairs if not is_blank(word)))


class Part(NamedTuple):
    """What the model reads by itself, such as a sentence. ``bounds`` are those of the words that get a tag."""

    bounds: Bounds
    encoded: Encoded


class TextEncoder:
    """``preprocessing`` is None for a tagger from elsewhere."""

    def __init__(self, tokenizer: Tokenizer, preprocessing: TaggerPreprocessing | None) -> None:
        self.tokenizer, self.preprocessing = tokenizer, preprocessing
        self._word_tokenizer = with_leading_space(tokenizer)
        self._tags_every_token = preprocessing is not None and EVERY_TOKEN in preprocessing.splitter.cuts

    def parts(self, texts: Sequence[Text]) -> list[list[Part]]:
        """The parts of each text."""
        cut = [self._cut(each) for each in texts]
        pairs = list(zip(texts, cut, strict=True))
        parts = iter(self.by_words([(each.text, bounds) for each, own in pairs for bounds in own or ()]))
        return [
            [by_tokenizer(self.tokenizer, each.text)] if own is None else [next(parts) for _ in own]
            for each, own in pairs
        ]

    def _cut(self, text: Text) -> list[Bounds] | None:
        if text.words is not None:
            return [text.words]
        return self.preprocessing.cut(text.text) if self.preprocessing else None

    def by_words(self, texts: Sequence[tuple[str, Bounds]]) -> list[Part]:
        """Each word is tokenized alone. One that gives no token is the unknown token, so that it still has a tag."""
        tokenizer = self._word_tokenizer
        unknown = [tokenizer.mask_id if tokenizer.unk_id is None else tokenizer.unk_id]
        every_token = self._tags_every_token
        words = [words_at(text, bounds, normalized=not every_token) for text, bounds in texts]
        encode = tokenizer.backend.encode_batch if every_token else tokenizer.backend.encode_batch_fast
        ids: dict[str, list[int]] = {}
        starts: dict[str, dict[int, int]] = {}  # the first token at each character at which one begins
        for batch in chunks(dict.fromkeys(itertools.chain.from_iterable(words))):
            encodings = encode([word[:_MAX_WORD_CHARACTERS] for word in batch], add_special_tokens=False)
            for word, encoding in zip(batch, encodings, strict=True):
                ids[word] = encoding.ids or unknown
                if every_token:
                    later = [(start, place) for place, (start, _) in enumerate(encoding.offsets) if start < len(word)]
                    starts[word] = dict(sorted((dict(reversed(later)) | {0: 0}).items()))
        parts = []
        for (_, bounds), own in zip(texts, words, strict=True):
            sizes = np.fromiter((len(ids[word]) for word in own), np.int64, len(own))
            tokens = np.fromiter(itertools.chain.from_iterable(map(ids.__getitem__, own)), np.int32)
            part = Part(bounds, Encoded(tokens, np.cumsum(sizes) - sizes))
            parts.append(_by_tokens(part, [starts[word] for word in own]) if every_token else part)
        return parts


def _by_tokens(part: Part, starts: Sequence[dict[int, int]]) -> Part:
    """Make a word of each token. ``starts`` are each word's characters at which a token begins, and that token."""

    def bounds() -> Iterator[tuple[int, int]]:
        for (start, end), own in zip(part.bounds, starts, strict=True):
            yield from itertools.pairwise([*(start + at for at in own), end])

    firsts = (first + place for first, own in zip(part.encoded.firsts, starts, strict=True) for place in own.values())
    return Part(as_bounds(bounds()), Encoded(part.encoded.ids, np.fromiter(firsts, np.int64)))


def by_tokenizer(tokenizer: Tokenizer, text: str) -> Part:
    """The tokens that transformers' pipeline would give a model, with the tokenizer's word boundaries."""
    ids = array.array("i")
    firsts = array.array("q")
    edges = array.array("q")  # each word's start and end
    for block in _BLOCK.finditer(text):
        encoding = tokenizer.backend.encode(block[0], add_special_tokens=False)
        last = None
        waiting = None
        offsets = (np.array(encoding.offsets, np.int64) + block.start()).tolist()
        for place, (word, (start, end)) in enumerate(zip(encoding.word_ids, offsets, strict=True), len(ids)):
            shown = text[start:end].lstrip()
            if not shown:  # SentencePiece begins some words with a token for the space alone.
                waiting = (word, place)
                continue
            start = end - len(shown)
            end = start + len(shown.rstrip())
            # SentencePiece also treats a comma as part of the word before it.
            if word == last and (start < edges[-1] or not _at_punctuation(text, start)):
                edges[-1] = end
            else:
                edges.extend((start, end))
                firsts.append(place - 1 if waiting == (word, place - 1) else place)
            last = word
        ids.extend(encoding.ids)
    return Part(np.array(edges, np.int64).reshape(-1, 2), Encoded(np.array(ids, np.int32), np.array(firsts, np.int64)))


def _at_punctuation(text: str, at: int) -> bool:
    return any(unicodedata.category(character)[0] == "P" for character in text[at - 1 : at + 1])
