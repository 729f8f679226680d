"""Writes a text for each held-out source, and compares it with the target."""

import re
from collections import defaultdict
from collections.abc import Sequence

from mlx_mlm.data.labelled.examples import Piece
from mlx_mlm.inference.forward import Forward, NotFiniteError
from mlx_mlm.inference.generation import Decoding, generate_ids
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.tokenizer import Tokenizer

_WORD = re.compile(r"[^\W_]+")


def rouge_l(text: str, reference: str) -> float:
    """The F1 of the longest common subsequence of words, in lower case and without punctuation (Lin 2004)."""
    written, expected = _WORD.findall(text.lower()), _WORD.findall(reference.lower())
    if not (written and expected):
        return 0.0
    places: dict[str, int] = defaultdict(int)
    for place, word in enumerate(expected):
        places[word] |= 1 << place
    # A row of the usual table is held in one integer, which has a 0 bit wherever the row's value rises.
    row = ones = (1 << len(expected)) - 1
    for word in written:
        matches = row & places[word]
        row = ((row + matches) | (row - matches)) & ones
    return 2 * (len(expected) - row.bit_count()) / (len(written) + len(expected))


def reference_for(target: str, tokenizer: Tokenizer) -> str:
    """The target as a perfect model would write it, such as in lower case. One with unknown tokens stays as it is."""
    ids = tokenizer.backend.encode(target, add_special_tokens=False).ids
    if tokenizer.special_ids.intersection(ids):
        return target
    return tokenizer.backend.decode(ids).strip() or target


class Scorer:
    """It writes with the weights that the model has at each call, and in the model's dtype."""

    def __init__(self, pretrained: Pretrained, decoding: Decoding) -> None:
        self.pretrained, self.decoding = pretrained, decoding

    def __call__(self, pairs: Sequence[tuple[Piece, str]]) -> list[tuple[float, float]]:
        """Exact match and ROUGE-L, for each source with its reference."""
        if not pairs:
            return []
        sources, references = zip(*pairs, strict=True)
        forward = Forward(self.pretrained, str(self.pretrained.model.dtype).rpartition(".")[2])
        try:
            outputs = [ids for (ids,) in generate_ids(forward, sources, self.decoding)]
        except NotFiniteError:  # Then the loss is not finite either, and a run knows what to do about that.
            outputs = [[] for _ in sources]
        texts = [text.strip() for text in self.pretrained.tokenizer.backend.decode_batch(outputs)]
        return [(float(text == each), rouge_l(text, each)) for text, each in zip(texts, references, strict=True)]
