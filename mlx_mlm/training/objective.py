"""From a run's settings to its corpus and its objective."""

import dataclasses

from mlx_mlm.data.corpus import Corpus, load_corpus
from mlx_mlm.data.masking import TokenMasker
from mlx_mlm.objectives.base import Objective
from mlx_mlm.objectives.mlm import MaskedLanguageModelling
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.training.settings import TrainSettings

DEFAULT_MASK_RATE = 0.15
MASK_RATES = {"modernbert": 0.3}  # where a family was pre-trained at another rate


def with_mask_rate(settings: TrainSettings, pretrained: Pretrained) -> TrainSettings:
    default = MASK_RATES.get(pretrained.config.model_type, DEFAULT_MASK_RATE)
    return dataclasses.replace(settings, mask_rate=settings.mask_rate or default)


def describe_masking(settings: TrainSettings) -> str:
    return f"masking {settings.mask_rate:.0%}"


def read_corpus(settings: TrainSettings, tokenizer: Tokenizer) -> Corpus:
    return load_corpus(
        settings.data,
        tokenizer,
        settings,
        valid_sources=settings.valid_data,
        valid_fraction=settings.valid_fraction,
        weights=settings.data_weight,
    )


def build_objective(
    settings: TrainSettings, pretrained: Pretrained, corpus: Corpus, masker: object = None
) -> Objective:
    model, tokenizer = pretrained.model, pretrained.tokenizer
    assert settings.mask_rate
    masker = TokenMasker(
        tokenizer, rate=settings.mask_rate, mask_share=settings.mask_share, random_share=settings.random_share
    )
    return MaskedLanguageModelling(
        model, tokenizer, masker, rate=settings.mask_rate, label_smoothing=settings.label_smoothing
    )
