"""The text that a vocabulary is learned from: a whole corpus, or an even sample that fits in memory."""

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence

import tokenizers

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.progress import progress
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.readers import read_texts
from mlx_mlm.data.readers.files import Notes
from mlx_mlm.data.sources import check_sources, open_source
from mlx_mlm.pretrained.tokenizer import Tokenizer

PART_CHARACTERS = 1000
LEAST_COST = 32  # of a part, in characters: keeping a very short one takes far more memory than its text
MEASURED_PARTS = 5000


def read_sample(sources: Sequence[str], options: ReadOptions, characters: int, *, notices: bool = True) -> list[str]:
    """Parts of documents, up to ``characters`` in all, in an order that is random but the same every time.

    Of a source with splits only the training split is read. ``notices`` says what the readers assumed or skipped.
    """
    check_sources(sources)
    draw = random.Random(0).random
    kept: list[tuple[float, str]] = []
    size, bar = 0, -1.0
    for part in _parts(_texts(sources, options, notices)):
        if (rank := draw()) > bar:
            heapq.heappush(kept, (rank, part))
            size += max(len(part), LEAST_COST)
            while size > characters:
                bar, dropped = heapq.heappop(kept)
                size -= max(len(dropped), LEAST_COST)
    if not kept:
        raise MlxMlmError(f"There is no text in {', '.join(sources)}. Point --data at files that hold some.")
    return [part for _, part in sorted(kept)]


def _texts(sources: Sequence[str], options: ReadOptions, notices: bool) -> Iterator[str]:
    for name in sources:
        with open_source(name) as source:
            files, notes = source.splits.get("train", source.files), Notes()
            with progress(f"Reading {name}", sum(file.stat().st_size for file in files)) as advance:
                yield from read_texts(files, options, notes, advance)
            if notices:
                notes.show(files, name)


def _parts(texts: Iterable[str]) -> Iterator[str]:
    """A cut comes before a space where there is one, since the space belongs to the word after it."""
    for text in texts:
        start = 0
        while len(text) - start > PART_CHARACTERS:
            space = text.rfind(" ", start + 1, start + PART_CHARACTERS)
            end = space if space > 0 else start + PART_CHARACTERS
            yield text[start:end]
            start = end
        yield text[start:]


def tokens_per_word(tokenizer: Tokenizer, sample: Sequence[str]) -> float:
    """Over the first parts of a sample. A word is whatever lies between spaces, so that tokenizers can be compared."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.encode_special_tokens = True
    parts = list(sample[:MEASURED_PARTS])
    tokens = sum(map(len, backend.encode_batch_fast(parts, add_special_tokens=False)))
    return tokens / max(1, sum(len(part.split()) for part in parts))
