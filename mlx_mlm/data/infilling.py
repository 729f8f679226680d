"""BART's noise: a document's sentences are shuffled, and then one mask token replaces each of some spans of words."""

import math
from typing import NamedTuple

import numpy as np

from mlx_mlm.data.hashing import mix, uniform
from mlx_mlm.data.masking.lexicon import lexicon_of
from mlx_mlm.data.masking.sampling import changes, lengths
from mlx_mlm.data.packing import PADDING, Rows
from mlx_mlm.data.segment_pairs import SentenceBreaks, without_short_sentences
from mlx_mlm.data.span_corruption import Tokens
from mlx_mlm.pretrained.tokenizer import Tokenizer

RATE, MEAN_SPAN = 0.3, 3.0
_INFILLING = 0x66696C6C  # a random stream distinct from dropout's
_ORDER, _LENGTH, _PLACE = range(3)  # Each use of a token's draw hashes it with its own number.


class Infilled(NamedTuple):
    source: Tokens
    target: Tokens  # the documents as they were
    hidden: np.ndarray  # for each token of the target, whether the source lacks it


class Spans(NamedTuple):
    """The span of each mask. ``starts`` count words from the beginning of the document."""

    documents: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray


def poisson(draws: np.ndarray, mean: float) -> np.ndarray:
    """A Poisson variate for each uint64 hash."""
    values = np.arange(1, math.ceil(mean + 10 * math.sqrt(mean)) + 10)
    log_probabilities = np.concatenate([[0], np.cumsum(np.log(mean / values))]) - mean
    return np.searchsorted(np.cumsum(np.exp(log_probabilities)), uniform(draws), side="right")


def choose_spans(counts: np.ndarray, draws: np.ndarray, rate: float, mean_span: float) -> Spans:
    """Spans that hold ``rate`` of each document's words, rounded up. Some are empty. No two of them touch.

    ``counts`` are the documents' numbers of words, and ``draws`` has a hash for each word.
    """
    firsts, owners = np.cumsum(counts) - counts, np.repeat(np.arange(len(counts)), counts)
    places = np.arange(len(owners)) - firsts[owners]

    def sum_before(values: np.ndarray) -> np.ndarray:
        """For each word, the sum of the values of its document's earlier words."""
        before = np.cumsum(values) - values
        return before - before[firsts[owners]]

    # Each word draws a length. They are used in turn until the budget is spent, and the last one is trimmed.
    budgets = np.maximum(1, np.ceil(rate * counts - 1e-9).astype(int))[owners]
    drawn = np.where(places == counts[owners] - 1, budgets, poisson(mix(_LENGTH, draws), mean_span))
    left = budgets - sum_before(drawn)
    sizes = np.clip(left, 0, drawn)
    # An empty span adds a token. There are never so many that a document could outgrow its row.
    is_empty = (left > 0) & (sizes == 0)
    room = budgets - np.bincount(owners, sizes > 0)[owners]
    is_span = (sizes > 0) | (is_empty & (sum_before(is_empty) < room))

    # Spans go to different gaps among the words that are kept. If the gaps run out, the last spans share one.
    last_gaps = counts[owners] - budgets
    shuffled_gaps = np.lexsort((mix(_PLACE, draws), places > last_gaps, owners))
    gaps = shuffled_gaps[(firsts[owners] + np.minimum(sum_before(is_span), last_gaps))[is_span]]
    in_gap = np.bincount(gaps, sizes[is_span], len(owners)).astype(int)
    gaps = np.unique(gaps)
    return Spans(owners[gaps], (places + sum_before(in_gap))[gaps], in_gap[gaps])


class Infiller:
    """Corrupts rows for a tokenizer that ends each text with a special token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._lexicon, self._breaks = tokenizer, lexicon_of(tokenizer), SentenceBreaks(tokenizer)

    def __call__(
        self, rows: Rows, seed: int, epochs: int | np.ndarray = 0, *, rate: float = RATE, mean_span: float = MEAN_SPAN
    ) -> Infilled:
        """``epochs`` is one number or (rows, 1). The special tokens at both ends of a document stay there."""
        real = rows.documents != PADDING
        target = Tokens(rows.ids[real], np.nonzero(real)[0], rows.documents[real], rows.keys[real])
        if not real.any():
            return Infilled(target, target, np.zeros(0, bool))
        draws = mix(_INFILLING, seed, epochs, rows.keys)[real]
        firsts = np.flatnonzero(changes(rows.documents)[real])
        sizes = lengths(firsts, len(draws))
        owners = np.repeat(np.arange(len(sizes)), sizes)
        text_starts, text_ends = firsts + len(self.tokenizer.prefix), firsts + sizes - len(self.tokenizer.suffix)
        places = np.arange(len(draws))
        text = np.flatnonzero((places >= text_starts[owners]) & (places < text_ends[owners]))

        begins_sentence = self._sentence_beginnings(target.ids[text], owners[text])
        sentence_draws = mix(_ORDER, draws[text[begins_sentence]])[np.cumsum(begins_sentence) - 1]
        order = places.copy()  # the target's token at each place of the shuffled text
        order[text] = text[np.lexsort((sentence_draws, owners[text]))]

        begins_word = np.zeros(len(draws), bool)
        begins_word[text[begins_sentence]] = True
        begins_word[text[self._lexicon.words(target.ids[text], owners[text], np.ones(len(text), bool)).starts]] = True
        words = np.flatnonzero(begins_word[order])
        spans = choose_spans(np.bincount(owners[words]), draws[order[words]], rate, mean_span)
        # Where each word begins, with one more entry after each document's last word.
        bounds = np.sort(np.concatenate([words, text_ends]))
        first_words = np.searchsorted(bounds, text_starts)[spans.documents] + spans.starts
        return self._masked(target, order, bounds[first_words], bounds[first_words + spans.sizes])

    def _sentence_beginnings(self, ids: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """For each token of texts laid end to end, whether a sentence begins with it."""
        begins = changes(owners)
        bounds = np.append(np.flatnonzero(begins), len(ids))
        begins[without_short_sentences(self._breaks.find(ids), bounds)] = True
        begins[1:] |= ids[:-1] == self.tokenizer.suffix[0]  # It joins the documents of --packing concat.
        return begins

    def _masked(self, target: Tokens, order: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> Infilled:
        """Put the tokens in ``order``, and a mask in place of those from each start to its end."""
        opened, closed = (np.bincount(edges, minlength=len(order)) for edges in (starts, ends))
        in_span = np.cumsum(opened - closed) > 0
        copies = opened + ~in_span  # The token after an empty span is repeated, to make room for the mask.
        source = Tokens(*(np.repeat(array[order], copies) for array in target))
        masks = (np.cumsum(copies) - copies)[starts]
        source.ids[masks], source.keys[masks] = self.tokenizer.mask_id, mix(source.keys[masks])
        hidden = np.empty(len(order), bool)
        hidden[order] = in_span
        return Infilled(source, target, hidden)
