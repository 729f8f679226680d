"""``select``: the part of a large corpus that is most like a sample, by DSIR (Xie et al., 2023). It needs no model.

The corpus is read three times: to count its n-grams, to weigh its documents, and to write the chosen ones.
"""

import codecs
import hashlib
import itertools
import json
import logging
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mlx_mlm import keywords
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.outputs import checked_file, writing_file
from mlx_mlm.common.progress import progress
from mlx_mlm.common.settings import PathLike
from mlx_mlm.data.documents import numbered_copies
from mlx_mlm.data.files import File, Notes, printable
from mlx_mlm.data.hashing import mix, uniform
from mlx_mlm.data.ngrams import BUCKETS, ngrams
from mlx_mlm.data.options import DEFAULT_SHARE, ReadOptions, SelectSettings
from mlx_mlm.data.records import read_texts
from mlx_mlm.data.sources import check_sources, open_source, training_files
from mlx_mlm.keywords import Unpack

log = logging.getLogger(__name__)

# The corpus's share in the sample's model. Without it, one n-gram that a small sample lacks would rule a document out.
SMOOTHING = 0.1
# Every document is weighed as if it had this many n-grams, which is about 128 words.
WEIGHED_NGRAMS = 256
_RECORD_START = b'{"log_weight": '


@dataclass(frozen=True)
class Selection:
    """``documents`` counts those of the corpus. Of them, ``duplicates`` repeat an earlier one and were passed over."""

    output: Path
    selected: int
    documents: int
    duplicates: int
    sample_documents: int
    selected_characters: int
    characters: int


def select(data: PathLike | Sequence[PathLike], **options: Unpack[keywords.Select]) -> Selection:
    """Write to ``output`` the documents of ``data`` that are most like the sample ``like``, in their order.

    The options are the flags of ``mlx-mlm select``, with underscores.
    """
    settings = SelectSettings.build({"data": data, **options})
    check_sources(settings.data)
    check_sources([*settings.data, *settings.like])
    as_lines = Path(settings.output).suffix.lower() == ".txt"
    output = checked_file(settings.output, reads=[*settings.data, *settings.like], is_ours=_is_selection)
    with ExitStack() as stack:
        sample = _Texts(settings.like, "--like", settings, stack)
        corpus = _Texts(settings.data, "--data", settings, stack)
        file = stack.enter_context(writing_file(output))
        sample_counts = _ngram_counts(sample.read("Reading"))
        weights = _log_weights(corpus.read("Weighing"), sample_counts, _ngram_counts(corpus.read("Reading")))
        hashes = np.frombuffer(corpus.hashes, np.uint64)
        chosen, duplicates = _drawn(weights, hashes, settings)
        texts = itertools.compress(corpus.read("Selecting from"), itertools.chain(chosen, itertools.repeat(False)))
        characters = _write(file, texts, weights[chosen], as_lines, settings)
        if as_lines:
            _check_lines(file, hashes[chosen], settings.output)
    return Selection(
        output=Path(settings.output),
        selected=int(chosen.sum()),
        documents=len(hashes),
        duplicates=duplicates,
        sample_documents=len(sample.hashes),
        selected_characters=characters,
        characters=corpus.characters,
    )


def _is_selection(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_RECORD_START)) == _RECORD_START


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8], "little")


class _Texts:
    """The documents that ``train`` would read in some sources. The first reading fills in their hashes and size."""

    def __init__(self, names: Sequence[str], flag: str, options: ReadOptions, stack: ExitStack) -> None:
        self.flag, self.options = flag, options
        self.sources = [
            (printable(name), training_files(stack.enter_context(open_source(name)), validate=False)[0])
            for name in names
        ]
        self.hashes = array("Q")
        self.characters = 0
        self._checksum = 0

    def read(self, action: str) -> Iterator[str]:
        is_first = not self.hashes
        checksum = 0
        for name, files in self.sources:
            notes = Notes()
            before = len(self.hashes)
            with progress(f"{action} {name}", sum(file.stat().st_size for file in files)) as advance:
                for text in read_texts(files, self.options, notes, advance):
                    if is_first:
                        self.hashes.append(_hash(text))
                        self.characters += len(text)
                    checksum = hash((checksum, text))
                    yield text
            if is_first:
                notes.show(files, name)
                if len(self.hashes) == before:
                    raise MlxMlmError(f"There is no text in {name}. Point {self.flag} at files that hold some.")
        if is_first:
            self._checksum = checksum
        elif checksum != self._checksum:
            raise MlxMlmError(f"{self.flag} changed while it was being read. Try again once it is complete.")


def _ngram_counts(texts: Iterable[str]) -> np.ndarray:
    counts = np.zeros(BUCKETS + 1, np.int64)
    for batch in ngrams(texts):
        np.add.at(counts, batch.buckets.ravel(), 1)
    return counts[:BUCKETS]


def _log_weights(texts: Iterable[str], sample_counts: np.ndarray, corpus_counts: np.ndarray) -> np.ndarray:
    """For each text, the log of how much likelier it is under the sample's n-grams than under the corpus's.

    That is a sum over its n-grams, so it would follow the text's length. A long text's sum is therefore scaled down to
    ``WEIGHED_NGRAMS``, and a short text is filled up to that number with the corpus's average n-gram.
    """
    in_sample = sample_counts / sample_counts.sum()
    in_corpus = corpus_counts / corpus_counts.sum()
    ratios = np.divide(in_sample, in_corpus, out=np.zeros(BUCKETS), where=in_corpus > 0)
    log_ratios = np.log((1 - SMOOTHING) * ratios + SMOOTHING)
    average = (in_corpus * log_ratios).sum()
    # Sums of integers are exact, so a weight does not depend on the texts around it.
    unit = 2.0**-24
    excess = np.append(np.round((log_ratios - average) / unit), 0).astype(np.int32)
    sums, counts = array("q"), array("q")
    for batch in ngrams(texts):
        totals = np.concatenate([[0], np.cumsum(excess.take(batch.buckets.ravel()), dtype=np.int64)])
        piece_sums = np.diff(totals[2 * np.cumsum(batch.words)], prepend=0)
        piece_counts = np.maximum(2 * batch.words - 1, 0)
        for text, piece_sum, count in zip(
            batch.texts.tolist(), piece_sums.tolist(), piece_counts.tolist(), strict=True
        ):
            if text == len(sums):
                sums.append(piece_sum)
                counts.append(count)
            else:
                sums[text] += piece_sum
                counts[text] += count
    scales = WEIGHED_NGRAMS / np.maximum(np.frombuffer(counts, np.int64), WEIGHED_NGRAMS)
    return np.frombuffer(sums, np.int64) * unit * scales + WEIGHED_NGRAMS * average


def _drawn(log_weights: np.ndarray, hashes: np.ndarray, settings: SelectSettings) -> tuple[np.ndarray, int]:
    """A mask of documents drawn by weight without replacement, and the number of duplicates that were passed over."""
    identities = numbered_copies(hashes)
    allowed = np.flatnonzero(identities == hashes) if settings.deduplicate else np.arange(len(hashes))
    duplicates = len(hashes) - len(allowed)
    if duplicates:
        log.info("Passed over exact copies of other documents: %s. --no-deduplicate keeps them.", f"{duplicates:,}")
    count = settings.count or max(1, round((settings.share or DEFAULT_SHARE) * len(allowed)))
    if count > len(allowed):
        log.warning("--count is %s, and there are only %s to choose from.", f"{count:,}", f"{len(allowed):,}")
        count = len(allowed)
    # The top keys, with Gumbel noise added, are such a draw. The noise comes from the text, and not from its place.
    draws = np.maximum(uniform(mix(settings.seed, identities[allowed])), 2.0**-53)
    keys = log_weights[allowed] - np.log(-np.log(draws))
    chosen = np.zeros(len(hashes), bool)
    chosen[allowed[np.argpartition(-keys, count - 1)[:count]]] = True
    return chosen, duplicates


def _write(file: BinaryIO, texts: Iterable[str], log_weights: np.ndarray, as_lines: bool, options: ReadOptions) -> int:
    """Returns the number of characters in ``texts``. The records can be read with the same ``options``."""
    key = options.text_field or "text"
    as_ascii = options.encoding is not None and codecs.lookup(options.encoding).name != "utf-8"
    characters = 0
    for text, weight in zip(texts, log_weights, strict=True):
        line = text if as_lines else json.dumps({"log_weight": round(weight, 3), key: text}, ensure_ascii=as_ascii)
        file.write(line.encode(errors="backslashreplace") + b"\n")
        characters += len(text)
    return characters


def _check_lines(file: BinaryIO, hashes: np.ndarray, name: str) -> None:
    """Refuse plain text that would be read as other documents, such as a table or hard-wrapped text."""
    file.flush()
    try:
        found = np.fromiter(map(_hash, read_texts([File(Path(file.name), name)], ReadOptions(), Notes())), np.uint64)
    except MlxMlmError:
        found = np.empty(0, np.uint64)
    if not np.array_equal(found, hashes):
        raise MlxMlmError(
            f"As lines of {printable(name)}, the selected documents would not be read back the same: some have line "
            "breaks, or together they look like another format. Give an --output that ends in .jsonl."
        )
