"""Takes irrelevant passages from a corpus, for queries that have only relevant ones."""

import re
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from mlx_mlm.data.hashing import mix
from mlx_mlm.data.labelled.pairs import Query

# With only hard negatives, a reranker would learn that sharing a query's words is a bad sign.
HARD, RANDOM = 5, 5
_K1, _B = 1.2, 0.75  # BM25's usual constants
_DOCUMENTS_PER_WORD = 1000  # Only a word's best documents are scored, so a query's time does not grow with the corpus.


def mined_negatives(queries: Sequence[Query], documents: Sequence[str]) -> Iterator[Query]:
    """Each query with the unjudged documents that BM25 ranks highest, and some that its text picks at random."""
    documents = sorted(set(documents))
    index = _index(documents, {word for query in queries for word in _words(query.text)})
    for query in queries:
        judged = {text for text, _ in query.passages}
        drawn = mix(zlib.crc32(query.text.encode()), np.arange(4 * RANDOM)) % np.uint64(len(documents))
        negatives: list[str] = []
        for candidates, total in ((_ranked(index, query.text), HARD), (drawn, HARD + RANDOM)):
            for number in candidates:
                if len(negatives) == total:
                    break
                if (text := documents[number]) not in judged and text not in negatives:
                    negatives.append(text)
        yield query._replace(passages=[*query.passages, *((text, 0.0) for text in negatives)])


def _words(text: str) -> list[str]:
    """Each Chinese or Japanese character is a word."""
    return re.findall(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+", text.casefold())


def _index(documents: Sequence[str], wanted: set[str]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each ``wanted`` word, the numbers of its best documents and its BM25 weight in each."""
    postings: dict[str, array[int]] = defaultdict(lambda: array("i"))
    lengths = np.zeros(len(documents))
    for number, text in enumerate(documents):
        counts = Counter(_words(text))
        lengths[number] = counts.total()
        for word in wanted.intersection(counts):
            postings[word].extend((number, counts[word]))
    damping = _K1 * (1 - _B + _B * lengths / max(1.0, lengths.mean()))
    index = {}
    for word, found in postings.items():
        numbers, times = np.array(found).reshape(-1, 2).T
        rarity = np.log1p((len(documents) - len(numbers) + 0.5) / (len(numbers) + 0.5))
        weights = rarity * times / (times + damping[numbers])
        best = np.argsort(-weights, kind="stable")[:_DOCUMENTS_PER_WORD]
        index[word] = numbers[best], weights[best]
    return index


def _ranked(index: dict[str, tuple[np.ndarray, np.ndarray]], query: str) -> np.ndarray:
    """The numbers of the documents that share a word with the query, the best first."""
    found = [index[word] for word in _words(query) if word in index]
    if not found:
        return np.zeros(0, int)
    numbers, weights = (np.concatenate(each) for each in zip(*found, strict=True))
    documents, places = np.unique(numbers, return_inverse=True)
    return documents[np.argsort(-np.bincount(places, weights), kind="stable")]
