"""A model's probabilities of an answer's start and end, for the tokens of another, whose tokenizer may differ."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mlx_mlm.data.labelled.examples import Piece
from mlx_mlm.tasks.qa.spans import Context, Window, Windows
from mlx_mlm.tasks.teaching import softmax


def passage_of(teacher: Context, student: Context, window: Window) -> Context:
    """The teacher's tokens that overlap a window of the student."""
    tokens = slice(0)
    if window.first < window.stop:
        found = teacher.tokens_of(student.starts[window.first], student.ends[window.stop - 1])
        tokens = slice(found[0], found[1] + 1) if found else tokens
        if not window.first and found:  # The context's first token may be only a space.
            tokens = slice(found[1] + 1)
    return Context(teacher.text, teacher.ids[tokens], teacher.starts[tokens], teacher.ends[tokens])


def passage_probabilities(
    windows: Windows,
    logits_of: Callable[[Sequence[Piece]], Iterator[np.ndarray]],
    asked: Sequence[tuple[str, Context]],
    temperature: float,
) -> Iterator[np.ndarray]:
    """(1 + tokens, 2) for each question and passage. The first row is for no answer.

    If a passage needs several windows, a token gets its highest logit and no answer its lowest, as in ``predict``.
    """
    parts = [list(windows(question, passage)) for question, passage in asked]
    logits = logits_of([piece for own in parts for piece, _ in own])
    for (_, passage), own in zip(asked, parts, strict=True):
        null = np.full(2, np.inf)
        tokens = np.full((len(passage.ids), 2), -np.inf)
        for _, window in own:
            found = next(logits)
            null = np.minimum(null, found[window.null])
            inside = tokens[window.first : window.stop]
            np.maximum(inside, found[window.position :][: len(inside)], out=inside)
        tokens[passage.starts >= passage.ends] = -np.inf
        yield softmax(np.vstack([null, tokens]) / temperature, axis=0)


def for_student(probabilities: np.ndarray, passage: Context, student: Context, window: Window, size: int) -> np.ndarray:
    """(size, 2): a teacher's start goes to the token that has its first character, and an end to that of its last."""
    found = np.zeros((size, 2))
    found[window.null] = probabilities[0]
    if not len(passage.ids):
        return found
    starts, ends = student.starts[window.first : window.stop], student.ends[window.first : window.stop]
    visible = np.flatnonzero(starts < ends)
    if not len(visible):
        found[window.null] = 1
        return found
    firsts = np.minimum(ends[visible].searchsorted(passage.starts, "right"), len(visible) - 1)
    lasts = np.maximum(starts[visible].searchsorted(passage.ends) - 1, 0)
    np.add.at(found[:, 0], window.position + visible[firsts], probabilities[1:, 0])
    np.add.at(found[:, 1], window.position + visible[lasts], probabilities[1:, 1])
    return found
