"""How likely a model is to write a string that is masked in its context."""

import math
import re
from collections.abc import Sequence

import numpy as np

from mlx_mlm.data.tokenizing import plain_text_tokenizer
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.scorer import Copier, Text, token_scores
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.privacy.candidates import Context

MIN_PART = 3  # characters of a word or a number that is masked wherever it recurs
MIN_PART_WITHIN_WORDS = 5  # From this length on, it is also masked inside longer words, such as a user name.


def _recurrences(string: str) -> re.Pattern[str]:
    """Matches the string, and each of its words and numbers."""
    parts = [part for part in re.findall(r"[^\W\d_]+|\d+", string) if len(part) >= MIN_PART]
    forms = [
        part if len(part) >= MIN_PART_WITHIN_WORDS or part.isdecimal() else rf"(?<![^\W\d_]){part}(?![^\W\d_])"
        for part in sorted(parts, key=len, reverse=True)
    ]
    return re.compile("|".join([re.escape(string), *forms]), re.IGNORECASE)


class Recovery:
    """Masks all of a string's tokens, and multiplies their probabilities as they are revealed from left to right."""

    def __init__(self, model: Pretrained, length: int, dtype: str) -> None:
        self._tokenizer = model.tokenizer
        self._backend = plain_text_tokenizer(model.tokenizer)[0]
        self._forward = Forward(model, dtype)
        # This method masks a token with the rest of its word, and the whole string is given as one word.
        self._copier = Copier("pll-word-l2r", model.tokenizer, length)

    def masked(self, string: str, context: Context) -> Text | None:
        """The string in its context, where it recurs masked. None if the model cannot read all of the string."""
        text = context.before + string + context.after
        start, end = len(context.before), len(context.before) + len(string)
        encoding = self._backend.encode(text, add_special_tokens=False)
        ids = np.array(encoding.ids, np.int32)
        starts, ends = np.array(encoding.offsets, int).reshape(-1, 2).T
        inside = (starts < end) & (ends > start)
        places, window = np.flatnonzero(inside), self._copier.window
        if not 0 < len(places) <= window or self._tokenizer.unk_id in ids[places]:
            return None
        for match in _recurrences(string).finditer(text):
            ids[(starts < match.end()) & (ends > match.start()) & ~inside] = self._tokenizer.mask_id
        # Near the start of a document, the string keeps the position that it had in training.
        first = 0 if places[-1] < window - window // 4 else places[0] - (window - len(places)) // 2
        first = max(0, min(first, len(ids) - window))
        shown = slice(first, first + window)
        return Text(string, ids[shown], inside[shown], places - first)

    def log_probabilities(self, texts: Sequence[Text], floor: float = -math.inf) -> np.ndarray:
        """For each of :meth:`masked`'s results. Once one is below ``floor``, its other tokens are not computed."""
        totals = np.zeros(len(texts))
        for place in range(max((len(text.scored) for text in texts), default=0)):
            open_ = [index for index, text in enumerate(texts) if place < len(text.scored) and totals[index] >= floor]
            steps = (texts[index]._replace(scored=texts[index].scored[place : place + 1]) for index in open_)
            scored = token_scores(self._forward, self._copier, steps, lambda _: None)
            totals[open_] += [scores[0] for _, scores in scored]
        return totals
