"""A tagger's probabilities for the words of another, which may split words and tokens differently."""

from collections.abc import Iterator, Sequence

import numpy as np

from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.inputs import chunks
from mlx_mlm.tasks.ner.encoding import Text, TextEncoder
from mlx_mlm.tasks.ner.examples import Scheme
from mlx_mlm.tasks.ner.prediction import window_logits
from mlx_mlm.tasks.ner.words import Bounds
from mlx_mlm.tasks.teaching import softmax


def tag_probabilities(
    forward: Forward,
    encoder: TextEncoder,
    length: int,
    texts: Sequence[tuple[Text, Bounds]],
    temperature: float,
) -> Iterator[np.ndarray]:
    """(words, tags) for each text and the student's words in it. The teacher reads the text as ``predict`` does.

    A word gets the tags of the teacher's word in which it begins. If it begins inside that word, it starts no entity.
    """
    scheme = Scheme(forward.pretrained.labels)
    continuing = np.eye(len(scheme.tags))[scheme.continuations()]
    for chunk in chunks(texts):
        parts = encoder.parts([text for text, _ in chunk])
        logits = window_logits(forward, [part.encoded for own in parts for part in own], length)
        for (_, words), own in zip(chunk, parts, strict=True):
            starts = np.concatenate([part.bounds[:, 0] for part in own])
            if not len(starts):  # The teacher's tokenizer drops every character.
                yield np.eye(len(scheme.tags))[scheme.numbers(words, [])]
                continue
            found: list[np.ndarray] = []
            while sum(map(len, found)) < len(starts):
                found.append(next(logits)[1])
            covering = np.maximum(0, starts.searchsorted(words[:, 0], "right") - 1)
            probabilities = softmax(np.concatenate(found) / temperature)[covering]
            inside = np.flatnonzero(np.diff(covering) == 0) + 1
            probabilities[inside] = probabilities[inside] @ continuing
            yield probabilities
