"""Pseudo-log-likelihood with minicons."""

import time

import torch
from minicons.scorer import MaskedLMScorer

METRICS = {"pll": "original", "pll-word-l2r": "within_word_l2r"}


class Scorer:
    def __init__(self, model, method):
        self.scorer = MaskedLMScorer(model, "mps" if torch.backends.mps.is_available() else "cpu")
        # minicons calls the tokenizer by a name that transformers 5 dropped.
        self.scorer.tokenizer.batch_encode_plus = self.scorer.tokenizer
        self.options = {"reduction": lambda scores: scores.sum().item(), "PLL_metric": METRICS[method]}

    def timed(self, sentences, batch_size):
        began = time.perf_counter()
        batches = (sentences[first : first + batch_size] for first in range(0, len(sentences), batch_size))
        scores = [score for batch in batches for score in self.scorer.sequence_score(batch, **self.options)]
        return time.perf_counter() - began, scores
