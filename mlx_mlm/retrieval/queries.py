"""Makes queries from documents, for a collection that has none."""

import zlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.hashing import mix
from mlx_mlm.retrieval.metrics import Collection, JudgedQuery
from mlx_mlm.retrieval.passages import SENTENCE_END, Passage

PROXY_QUERIES = 500
_QUERY_BYTES = range(30, 400)  # Bytes, so that a sentence of a few Chinese characters is long enough.


def sentences(text: str) -> list[str]:
    ends = [match.end() for match in SENTENCE_END.finditer(text)]
    found = (text[start:end].strip() for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    return [sentence for sentence in found if sentence]


def held_out_queries(passages: Sequence[Passage], count: int = PROXY_QUERIES, seed: int = 0) -> Collection:
    """Up to ``count`` passages each lose a sentence, which becomes a query for the rest of that passage.

    A document of the result is a passage, and its id is the passage's number. A sentence that occurs twice is not used.
    """
    split = [sentences(passage.text) for passage in passages]
    times = Counter(sentence for each in split for sentence in each)
    texts = [passage.titled for passage in passages]
    draws = mix(seed, np.array([zlib.crc32(text.encode()) for text in texts], np.uint64))
    queries: list[JudgedQuery] = []
    for number in np.argsort(draws, kind="stable").tolist():
        passage = passages[number]
        usable = [
            each
            for each in split[number]
            if times[each] == 1 and len(each.encode()) in _QUERY_BYTES and 2 * len(each) <= len(passage.titled)
        ]
        if usable and len(queries) < count:
            query = usable[int(draws[number]) % len(usable)]
            texts[number] = passage._replace(text=" ".join(each for each in split[number] if each != query)).titled
            queries.append(JudgedQuery(str(number), query, {str(number): 1}))
    if not queries:
        raise MlxMlmError(
            "No query can be made from these documents, since none has two sentences. "
            "Give longer documents, or queries and judgements in BEIR's layout."
        )
    return Collection([str(number) for number in range(len(texts))], texts, queries)
