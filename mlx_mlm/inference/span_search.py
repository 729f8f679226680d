"""Beam search for T5's fills, which are text of any length.

The encoder reads the text with a sentinel in each gap, and the decoder writes sentinel, fill, sentinel, fill, and so
on. A fill's score includes the probability that it ends where it does, so fills of different lengths compare fairly.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.inference import beam_search
from mlx_mlm.inference.beam_search import Beam, TopBeams, candidates, check_search, log_softmax, shifted
from mlx_mlm.inference.forward import Forward, encoder_states, in_numpy, packed
from mlx_mlm.inference.masked_text import SPACE_MARKS, MaskedText, Word, excerpt, window_start
from mlx_mlm.inference.settings import GAP_PIECES, FillMaskSettings
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.t5 import T5, CachedDecoder
from mlx_mlm.pretrained.tokenizer import sentinel_ids

LOGIT_ROWS = 128  # beams whose logits exist at once
MAX_KEPT = 50_000  # tokens whose keys and values the decoder holds, over all the beams


class GapSearch:
    """Fills the gaps of texts, one text at a time. The encoder reads ``window`` tokens of each."""

    def __init__(self, forward: Forward, settings: FillMaskSettings, window: int) -> None:
        self.forward, self.settings, self.window = forward, settings, window
        tokenizer = forward.pretrained.tokenizer
        (self.end,) = tokenizer.suffix
        self.max_pieces = settings.max_pieces or GAP_PIECES
        self.sentinels = sentinel_ids(tokenizer)
        tokens = beam_search.ordinary_tokens(tokenizer)
        self.allowed = np.setdiff1d(list(tokens), self.sentinels)
        # A lone space cannot be the last token of a fill.
        self.allowed_last = np.setdiff1d(
            self.allowed, [index for index, token in tokens.items() if token in SPACE_MARKS]
        )

    def source(self, item: MaskedText, targets: list[list[Word]]) -> list[int]:
        """The encoder's input ids. Raises MlxMlmError if the text cannot be filled."""
        gaps, first, last = len(item.positions), item.positions[0], item.positions[-1]
        # Every target is followed to its end, from each of the beams that reach its gap.
        beams = max(len(words) * (self.settings.width if gap else 1) for gap, words in enumerate(targets))
        longest = sum(1 + max((len(word.ids) for word in words), default=self.max_pieces) for words in targets)
        work = (beams or self.settings.width) * longest
        check_search(item, self.settings, together=gaps, work=work, limit=MAX_KEPT)
        if gaps > len(self.sentinels):
            raise MlxMlmError(
                f"The text {excerpt(item.text)} has {gaps} masks, and the model has sentinels for only "
                f"{len(self.sentinels)}. Split it."
            )
        if last - first >= self.window:
            raise MlxMlmError(
                f"The masks of {excerpt(item.text)} are spread over {last - first + 1:,} tokens. T5 fills them "
                f"together and reads {self.window}, so split the text."
            )
        ids = list(item.ids)
        for position, sentinel in zip(item.positions, self.sentinels, strict=False):
            ids[position] = sentinel
        start = window_start(first, last, len(ids), self.window)
        return [*ids[start : start + self.window], self.end]

    def best(self, item: MaskedText, targets: list[list[Word]], source: list[int]) -> list[Beam]:
        decoder, beams = self._decoder(source), [Beam(0.0, {})]
        for gap, words in enumerate(targets):
            last = gap == len(targets) - 1
            done = TopBeams(self.settings.count if last else self.settings.width)
            # A fill ends with the next sentinel. The last fill may also end with the end-of-sequence token.
            end_ids = self.sentinels[gap + 1 : gap + 2] + ([self.end] if last else [])
            whole = {word.ids: word for word in words}
            while beams:
                growing = TopBeams(self.settings.width * max(1, len(words)))
                for beam, scores in zip(beams, self._scores(decoder, beams), strict=True):
                    word = whole.get(beam.pieces) if words or not beam.pieces else item.word(beam.pieces)
                    if word and word.text.strip():
                        filled, closing = beam.words | {gap: word}, float(np.logaddexp.reduce(scores[end_ids]))
                        # The same text can be tokenized in several ways. Only the likeliest way is kept.
                        done.add(Beam(beam.score + closing, filled), tuple(w.text for w in filled.values()))
                    for longer in candidates(beam, scores, self._next(beam.pieces, words), growing, done):
                        growing.add(longer)
                beams = [beam for beam in growing.beams if beam.score > done.threshold]
            beams = done.beams
        return beams

    def _decoder(self, source: list[int]) -> CachedDecoder:
        """The encoder's pass may be compiled. The decoder's are not, since each step has different shapes."""
        assert isinstance(self.forward.model, T5)
        (batch,) = packed([source], self.forward.pretrained.tokenizer.pad_id)
        encoded = self.forward(encoder_states, Inputs.of(batch.ids, batch.documents))
        return CachedDecoder(self.forward.model, encoded[: len(source)])

    def _scores(self, decoder: CachedDecoder, beams: Sequence[Beam]) -> Iterator[np.ndarray]:
        """For each beam, the log-probability of every id to come next."""
        features = decoder.features([self._decoder_ids(beam) for beam in beams])
        for first in range(0, len(beams), LOGIT_ROWS):
            logits = self.forward.logits(features[first : first + LOGIT_ROWS])
            yield from log_softmax(shifted(in_numpy(logits), self.forward.pretrained.name))

    def _next(self, pieces: tuple[int, ...], targets: list[Word]) -> np.ndarray:
        """The ids that may follow ``pieces`` in a gap."""
        size = len(pieces)
        if targets:
            return np.array(sorted({w.ids[size] for w in targets if len(w.ids) > size and w.ids[:size] == pieces}), int)
        if size == self.max_pieces:
            return self.allowed[:0]
        return self.allowed_last if size == self.max_pieces - 1 else self.allowed

    def _decoder_ids(self, beam: Beam) -> tuple[int, ...]:
        spans = [*(word.ids for word in beam.words.values()), beam.pieces]
        return tuple(token for mark, span in zip(self.sentinels, spans, strict=False) for token in (mark, *span))
