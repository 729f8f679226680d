"""Copies through the model in packed rows, each distinct one once."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.bins import fill_bins
from mlx_mlm.inference.scoring.copies import Copier, Copy, Text
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.ops import device
from mlx_mlm.ops.attention import attention_received
from mlx_mlm.ops.layout import BLOCK
from mlx_mlm.ops.masked_loss import Targets, score_targets
from mlx_mlm.pretrained.loading import Pretrained

POOL_TOKENS = 2**16  # of the copies that are held at once, to be compared and packed together
LENGTHS_TRIED = 12

# A copy, and the array that awaits the scores of its targets.
Request = tuple[Copy, np.ndarray]


def token_scores(
    pretrained: Pretrained, copier: Copier, texts: Iterable[Text], advance: Callable[[float], None]
) -> Iterator[tuple[Text, np.ndarray]]:
    """Each text in turn, with a term for each scored token. ``advance`` is told of the copies' tokens."""
    waiting: list[tuple[Text, np.ndarray]] = []
    pool: list[Request] = []
    size = 0
    with device.working_memory():
        vocabulary = pretrained.model.vocabulary()

        def drain() -> Iterator[tuple[Text, np.ndarray]]:
            for rows in _batches(pool):
                _answer(pretrained, vocabulary, rows, weighted=copier.method == "aula")
                advance(sum(len(copy.ids) for row in rows for twins in row for copy, _ in twins))
            pool.clear()
            yield from waiting
            waiting.clear()

        for text in texts:
            scores, done = np.empty(len(text.scored)), 0
            for copy in copier(text):
                pool.append((copy, scores[done : done + len(copy.places)]))
                done += len(copy.places)
                if (size := size + len(copy.ids)) >= POOL_TOKENS:
                    yield from drain()
                    size = 0
            waiting.append((text, scores))
        yield from drain()


def _batches(pool: Sequence[Request]) -> Iterator[list[list[list[Request]]]]:
    """Batches of rows. Each document of a row is a list of the requests that it answers."""
    distinct: dict[tuple[bytes, bytes], list[Request]] = {}
    for copy, scores in pool:
        distinct.setdefault((copy.ids.tobytes(), copy.places.tobytes()), []).append((copy, scores))
    if not distinct:
        return
    documents = list(distinct.values())
    sizes = np.array([len(twins[0][0].ids) for twins in documents])
    length, items, bounds = _tightest(sizes)
    rows = [[documents[item] for item in items[start:end]] for start, end in itertools.pairwise(bounds)]
    count = max(1, device.efficient_tokens() // length)
    for first in range(0, len(rows), count):
        yield rows[first : first + count]


def _tightest(sizes: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
    """The row length that needs the least padding, and its bins."""
    # A text's copies have one length, so a row is a multiple of it; and short, since attention pays for its width.
    longest = int(sizes.max())
    lengths = range(longest * max(1, BLOCK // longest), 0, -longest)[:LENGTHS_TRIED]
    packings = [(length, *fill_bins(sizes, length)) for length in lengths]
    return min(packings, key=lambda packing: packing[0] * (len(packing[2]) - 1))


def _answer(
    pretrained: Pretrained,
    vocabulary: tuple[mx.array, mx.array | None],
    rows: list[list[list[Request]]],
    *,
    weighted: bool,
) -> None:
    """Fill in the scores of one batch."""
    shape = (len(rows), max(sum(len(twins[0][0].ids) for twins in row) for row in rows))
    ids, documents = np.full(shape, pretrained.tokenizer.pad_id), np.full(shape, -1)
    requests, starts = [], []
    for number, row in enumerate(rows):
        column = 0
        for twins in row:
            own = twins[0][0].ids
            ids[number, column : column + len(own)], documents[number, column : column + len(own)] = own, column
            requests += twins
            starts += [number * shape[1] + column] * len(twins)
            column += len(own)
    places = np.concatenate([start + copy.places for start, (copy, _) in zip(starts, requests, strict=True)])
    targets = np.concatenate([copy.targets for copy, _ in requests])
    if weighted:
        hidden, weights = _attended(pretrained, Inputs.of(ids, documents), places)
    else:
        selected = np.zeros(shape, bool)
        selected.flat[places] = True
        slots = np.searchsorted(np.flatnonzero(selected), places)
        hidden, weights = pretrained.model.features(Inputs.of(ids, documents, selected))[mx.array(slots)], mx.array(1)
    losses, _ = score_targets(hidden, *vocabulary, Targets(mx.array(targets), mx.ones(len(targets))))
    found = np.array(0 - losses * weights)  # a plain minus would give -0.0
    if not np.isfinite(found).all():
        raise MlxMlmError(f"{pretrained.name} gives NaN or infinite scores, so its weights are damaged.")
    ends = np.cumsum([len(scores) for _, scores in requests])
    for (_, scores), end in zip(requests, ends, strict=True):
        scores[:] = found[end - len(scores) : end]


def _attended(pretrained: Pretrained, inputs: Inputs, places: np.ndarray) -> tuple[mx.array, mx.array]:
    """The features at ``places``, and the attention they receive: a mean over layers, heads and queries."""
    with attention_received() as layers:
        features = pretrained.model.features(inputs)
    received = mx.stack(layers).astype(mx.float32).mean(axis=0) / (inputs.layout.ends - inputs.layout.starts)
    index = mx.array(places)
    return features[index], received[index]
