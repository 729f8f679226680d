"""Copies through the model in packed rows, each distinct one once."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import mlx.core as mx
import numpy as np

from mlx_mlm.inference.forward import Forward, finite
from mlx_mlm.inference.packing import Packed, features, packed
from mlx_mlm.inference.scoring.copies import Copier, Copy, Text
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.ops import device
from mlx_mlm.ops.attention import attention_received
from mlx_mlm.ops.masked_loss import Targets, score_targets

POOL_TOKENS = 2**16  # of the copies that are held at once, to be compared and packed together

# A copy, and the array that awaits the scores of its targets.
Request = tuple[Copy, np.ndarray]


def token_scores(
    forward: Forward, copier: Copier, texts: Iterable[Text], advance: Callable[[float], None]
) -> Iterator[tuple[Text, np.ndarray]]:
    """Each text in turn, with a term for each scored token. ``advance`` is told of the copies' tokens."""
    waiting: list[tuple[Text, np.ndarray]] = []
    pool: list[Request] = []
    size = 0
    with device.working_memory():

        def drain() -> Iterator[tuple[Text, np.ndarray]]:
            distinct = _distinct(pool)
            for batch in packed([twins[0][0].ids for twins in distinct], forward.pretrained.tokenizer.pad_id):
                asked = [distinct[number] for number in batch.numbers]
                forward.without_overflow(_answer, forward, batch, asked, copier.method == "aula")
                advance(sum(len(copy.ids) for twins in asked for copy, _ in twins))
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


def _distinct(pool: Sequence[Request]) -> list[list[Request]]:
    """For each distinct copy, the requests that it answers."""
    distinct: dict[tuple[bytes, bytes], list[Request]] = {}
    for copy, scores in pool:
        distinct.setdefault((copy.ids.tobytes(), copy.places.tobytes()), []).append((copy, scores))
    return list(distinct.values())


def _answer(forward: Forward, batch: Packed, asked: list[list[Request]], weighted: bool) -> None:
    """Fill in the scores of one batch. ``asked`` holds the requests of each of its sequences."""
    requests = [request for twins in asked for request in twins]
    places = np.concatenate(
        [start + copy.places for start, twins in zip(batch.starts, asked, strict=True) for copy, _ in twins]
    )
    targets = np.concatenate([copy.targets for copy, _ in requests])
    if weighted:
        hidden, weights = (each[mx.array(places)] for each in forward(_attended, Inputs.of(batch.ids, batch.documents)))
    else:
        inputs, slots = batch.selecting(places)
        hidden, weights = forward(features, inputs)[mx.array(slots)], mx.array(1)
    losses, _ = score_targets(hidden, *forward.vocabulary, Targets(mx.array(targets), mx.ones(len(targets))))
    found = finite(0 - losses * weights, forward.pretrained.name, "scores")  # a plain minus would give -0.0
    ends = np.cumsum([len(scores) for _, scores in requests])
    for (_, scores), end in zip(requests, ends, strict=True):
        scores[:] = found[end - len(scores) : end]


def _attended(inputs: Inputs, model: MaskedLM) -> tuple[mx.array, mx.array]:
    """Each token's features, and the attention it receives: a mean over layers, heads and queries."""
    with attention_received() as layers:
        hidden = model.features(inputs)
    return hidden, mx.stack(layers).astype(mx.float32).mean(axis=0) / (inputs.layout.ends - inputs.layout.starts)
