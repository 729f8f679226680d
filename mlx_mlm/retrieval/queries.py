"""Makes queries from documents, for a collection that has none."""

import textwrap
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.hashing import mix
from mlx_mlm.retrieval.metrics import Collection, JudgedQuery
from mlx_mlm.retrieval.passages import SENTENCE_END, Passage

PROXY_QUERIES = 500
_QUERY_BYTES = range(30, 400)  # Bytes, so that a sentence of a few Chinese characters is long enough.
_PIECE_BYTES = 200


class Query(NamedTuple):
    text: str
    passage: int  # the number of the passage that it was made from


def sentences(text: str) -> list[str]:
    """One that is too long for a query, as in a transcript with no punctuation, is cut between words."""
    ends = [match.end() for match in SENTENCE_END.finditer(text)]
    found = (text[start:end].strip() for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    return [piece for sentence in found if sentence for piece in _pieces(sentence)]


def _pieces(sentence: str) -> list[str]:
    size = len(sentence.encode())
    if size < _QUERY_BYTES.stop:
        return [sentence]
    return textwrap.wrap(sentence, _PIECE_BYTES * len(sentence) // size, break_on_hyphens=False)


def _usable_sentences(split: Sequence[list[str]]) -> list[list[str]]:
    """Of each passage's sentences, those of a query's length that occur nowhere else."""
    times = Counter(sentence for each in split for sentence in each)
    return [[each for each in own if times[each] == 1 and len(each.encode()) in _QUERY_BYTES] for own in split]


def training_queries(passages: Sequence[Passage], per_passage: int | None = None) -> list[Query]:
    """Each title, for the first passage that has it, and each sentence. ``per_passage`` keeps only the first few."""
    usable = _usable_sentences([sentences(passage.text) for passage in passages])
    queries: dict[str, Query] = {}
    for number, (passage, own) in enumerate(zip(passages, usable, strict=True)):
        new = [text for text in (passage.title, *own) if text and text not in queries]
        queries |= {text: Query(text, number) for text in new[:per_passage]}
    return list(queries.values())


def first_of_each_passage(queries: Sequence[Query], count: int) -> list[Query]:
    """``count`` of them, in their order: each passage's first, then its second, and so on. A hash breaks ties."""
    seen: Counter[int] = Counter()
    priorities = {}
    for query in queries:
        seen[query.passage] += 1
        priorities[query] = seen[query.passage], zlib.crc32(query.text.encode())
    kept = set(sorted(priorities, key=priorities.__getitem__)[:count])
    return [query for query in queries if query in kept]


def hold_out(passages: Sequence[Passage], count: int = PROXY_QUERIES, seed: int = 0) -> dict[int, tuple[str, Passage]]:
    """For up to ``count`` passages, by number: a sentence, and the passage without it."""
    split = [sentences(passage.text) for passage in passages]
    usable = _usable_sentences(split)
    draws = mix(seed, np.array([zlib.crc32(passage.titled.encode()) for passage in passages], np.uint64))
    found: dict[int, tuple[str, Passage]] = {}
    for number in np.argsort(draws, kind="stable").tolist():
        passage = passages[number]
        choices = [each for each in usable[number] if 2 * len(each) <= len(passage.titled)]
        choices = [each for each in choices if each.rstrip(" .") not in passage.title]  # A text may repeat its title.
        if choices and len(found) < count:
            query = choices[int(draws[number]) % len(choices)]
            found[number] = query, passage._replace(text=" ".join(each for each in split[number] if each != query))
    return found


def held_out_queries(passages: Sequence[Passage], count: int = PROXY_QUERIES, seed: int = 0) -> Collection:
    """Up to ``count`` passages each lose a sentence, which becomes a query for the rest of that passage.

    A document of the result is a passage, and its id is the passage's number. A sentence that occurs twice is not used.
    """
    texts = [passage.titled for passage in passages]
    queries = []
    for number, (query, rest) in hold_out(passages, count, seed).items():
        texts[number] = rest.titled
        queries.append(JudgedQuery(str(number), query, {str(number): 1}))
    if not queries:
        raise MlxMlmError(
            "No query can be made from these documents, since none has two sentences. "
            "Give longer documents, or queries and judgements in BEIR's layout."
        )
    return Collection([str(number) for number in range(len(texts))], texts, queries)
