"""How well held-out anchors find their positives among all held-out texts. NumPy only."""

from collections.abc import Sequence

import numpy as np

_AT_ONCE = 2**22  # similarities


def retrieval(examples: Sequence[Sequence[int]], vectors: np.ndarray, temperature: float) -> dict[str, float]:
    """An example is the numbers of its anchor, its positive and its negatives. ``vectors`` has a row for each of them.

    The anchor's own text and its other positives are left out. A tie counts against the model.
    """
    texts = np.concatenate(examples)
    firsts = np.cumsum([0, *map(len, examples[:-1])])
    offered = np.delete(np.arange(len(texts)), firsts)
    numbers, places = np.unique(texts[offered], return_index=True)
    candidates, columns = vectors[offered[places]], {number: column for column, number in enumerate(numbers.tolist())}
    left_out: dict[int, set[int]] = {}
    for anchor, positive, *_ in examples:
        left_out.setdefault(anchor, set()).update(columns[text] for text in (anchor, positive) if text in columns)
    ranks, losses = [], []
    for start in range(0, len(examples), size := max(1, _AT_ONCE // len(candidates))):
        block = vectors[firsts[start : start + size]] @ candidates.T / temperature
        for logits, (anchor, positive, *_) in zip(block, examples[start : start + size], strict=True):
            own, others = logits[columns[positive]], np.delete(logits, list(left_out[anchor]))
            ranks.append(1 + np.count_nonzero(others >= own))
            top = others.max(initial=own)
            losses.append(top - own + np.log(np.exp(own - top) + np.exp(others - top).sum()))
    reciprocals = 1 / np.array(ranks)
    return {
        "loss": float(np.mean(losses)),
        "accuracy": float(np.mean(reciprocals == 1)),
        "mrr": float(reciprocals.mean()),
    }
