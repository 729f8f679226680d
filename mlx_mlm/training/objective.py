"""From a run's settings to its corpus and its objective."""

import dataclasses
import inspect
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.corpus import Corpus, load_corpus
from mlx_mlm.data.glossary import read_glossary
from mlx_mlm.data.masking import Masker
from mlx_mlm.data.masking.building import make_masker, shared_options
from mlx_mlm.data.masking_options import MaskingOptions, default_rate, rate_ends
from mlx_mlm.objectives.base import Objective
from mlx_mlm.objectives.mlm import MaskedLanguageModelling
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.training.settings import TrainSettings

_UNITS = {"word": "whole words", "span": "spans", "ngram": "n-grams", "pmi": "collocations", "terms": "terms and words"}


def with_mask_rate(settings: TrainSettings, pretrained: Pretrained) -> TrainSettings:
    return dataclasses.replace(settings, mask_rate=settings.mask_rate or default_rate(pretrained.config.model_type))


def describe_masking(settings: TrainSettings) -> str:
    rates = " to ".join(f"{100 * rate:.3g}%" for rate in dict.fromkeys(rate_ends(settings.mask_rate)))
    units = f" in {_UNITS[settings.masking]}" if settings.masking in _UNITS else ""
    predicted = f" and predicting {100 * settings.predict_rate:.3g}%" if settings.predict_rate else ""
    return f"masking {rates}{units}{predicted}"


def read_corpus(settings: TrainSettings, tokenizer: Tokenizer) -> Corpus:
    terms = read_glossary(settings.terms) if settings.terms else ()  # first, so that a mistake in it costs no wait
    corpus = load_corpus(
        settings.data,
        tokenizer,
        settings,
        valid_sources=settings.valid_data,
        valid_fraction=settings.valid_fraction,
        weights=settings.data_weight,
    )
    return dataclasses.replace(corpus, terms=terms)


def build_objective(settings: TrainSettings, pretrained: Pretrained, corpus: Corpus, masker: Any = None) -> Objective:
    """``masker`` is the user's own: a :class:`Masker`, a subclass to make from the settings, or a function."""
    model, tokenizer = pretrained.model, pretrained.tokenizer
    if masker is None:
        masker = make_masker(settings, tokenizer, corpus.train, corpus.terms)
    elif settings.masking != MaskingOptions.masking:
        raise MlxMlmError(f"masker= and masking={settings.masking!r} each say how to mask. Keep one.")
    elif isinstance(masker, type) and issubclass(masker, Masker):
        try:
            inspect.signature(masker).bind(tokenizer, **shared_options(settings))
        except TypeError as error:
            raise MlxMlmError(f"The settings cannot make a {masker.__name__} ({error}). Pass an instance.") from None
        masker = masker(tokenizer, **shared_options(settings))
    else:
        _check_ready_made(masker, settings, tokenizer)
    return MaskedLanguageModelling(
        model, tokenizer, masker, rate=rate_ends(settings.mask_rate), label_smoothing=settings.label_smoothing
    )


def _check_ready_made(masker: Any, settings: TrainSettings, tokenizer: Tokenizer) -> None:
    for name, value in shared_options(settings).items():
        if name != "rate" and value != getattr(MaskingOptions, name):
            raise MlxMlmError(f"{name}= has no effect on a masker that is made already. Give it to the masker.")
    if isinstance(masker, Masker) and masker.tokenizer.backend.get_vocab() != tokenizer.backend.get_vocab():
        raise MlxMlmError("The masker was made for another vocabulary than the model's. Make it from the same model.")
