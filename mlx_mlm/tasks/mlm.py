"""Masked language modelling, and what every run on unlabelled text shares."""

import dataclasses
import inspect
import logging
from collections.abc import Mapping
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.corpus import Corpus, load_corpus
from mlx_mlm.data.documents import Documents
from mlx_mlm.data.glossary import read_glossary
from mlx_mlm.data.masking import Masker
from mlx_mlm.data.masking.strategies import make_masker, shared_options
from mlx_mlm.data.options import MaskingOptions, default_rate, rate_ends
from mlx_mlm.data.packing import RowSource, pack
from mlx_mlm.data.tokenizing import load_tokenizer
from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.objectives.base import Objective
from mlx_mlm.objectives.mlm import MaskedLanguageModelling
from mlx_mlm.pretrained.companion_files import with_sentence_files
from mlx_mlm.pretrained.families.base import MASKED_LM, SEQUENCE
from mlx_mlm.pretrained.generation_kind import refuse_causal
from mlx_mlm.pretrained.loading import Pretrained, config_of, head_of, load_for
from mlx_mlm.pretrained.sentence_files import MODULES
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.tasks.base import Task, Wording, name_of
from mlx_mlm.tasks.scratch import scratch_model
from mlx_mlm.tasks.train_settings import ENCODERS, OBJECTIVES, TrainSettings

logger = logging.getLogger(__name__)

ADAPTING_MASK_RATE = 0.3
_UNITS = {"word": "whole words", "span": "spans", "ngram": "n-grams", "pmi": "collocations", "terms": "terms and words"}


class MaskedLMTask(Task[TrainSettings]):
    fills_masks = True
    wording = Wording(
        name="masked language modelling",
        pipeline_tag="fill-mask",
        python=("from transformers import pipeline", "", 'fill = pipeline("fill-mask", model="path/to/this/folder")'),
        command="mlx-mlm fill-mask --model {} 'A sentence with a [MASK] in it.'",
        held_out=", with the same 15% masked",
    )

    def head_options(self, config: EncoderConfig) -> Mapping[str, Any]:
        """The ``task``, and any ``labels``, that a model of this config is loaded for."""
        return {"task": MASKED_LM}

    def starting_model(self) -> Pretrained:
        settings = self.settings
        if settings.model is None:
            return scratch_model(settings, self.head_options)
        config = config_of(settings.origin)[0]
        settings.check_architecture(config.model_type)  # before the weights are fetched
        options = {"training": True, "seed": settings.seed, "dropout": settings.dropout, **self.head_options(config)}
        pretrained = load_for(settings.origin, **options)
        _keep_embedder(pretrained)
        return pretrained

    def resolved(self, pretrained: Pretrained) -> TrainSettings:
        settings = self.settings
        rate = default_rate(pretrained.config.model_type)
        if settings.is_adapting and self.masker is None and settings.predict_rate is None:
            rate = ADAPTING_MASK_RATE
        return dataclasses.replace(settings, mask_rate=settings.mask_rate or rate)

    def read(self, pretrained: Pretrained) -> Corpus:
        return read_corpus(self.settings, pretrained.tokenizer, self.resume_state)

    def rows(self, pretrained: Pretrained, texts: Documents, *, training: bool) -> RowSource:
        assert self.settings.max_seq_length
        # Held-out text is always packed as `eval` packs it, so that it gives the same figures.
        packing = self.settings.packing if training else "documents"
        return pack(texts, pretrained.tokenizer, self.settings.max_seq_length, packing)

    def masking(self, tokenizer: Tokenizer, corpus: Corpus) -> dict[str, Any]:
        """The arguments of :class:`MaskedLanguageModelling` that follow its model and tokenizer.

        The user's own masker is a :class:`Masker`, a subclass that is built from the settings, or a function.
        """
        settings, masker = self.settings, self.masker
        if masker is None:
            masker = make_masker(settings, tokenizer, corpus.train, corpus.terms)
        elif settings.masking != self._default("masking"):
            raise MlxMlmError(f"masker= and masking={settings.masking!r} each say how to mask. Keep one.")
        elif isinstance(masker, type) and issubclass(masker, Masker):
            try:
                inspect.signature(masker).bind(tokenizer, **shared_options(settings))
            except TypeError as error:
                raise MlxMlmError(
                    f"The settings cannot make a {masker.__name__} ({error}). Pass an instance."
                ) from None
            masker = masker(tokenizer, **shared_options(settings))
        else:
            self._check_masker_instance(tokenizer)
        return {"masker": masker, "rate": rate_ends(settings.mask_rate), "label_smoothing": settings.label_smoothing}

    def _default(self, name: str) -> Any:
        rules = OBJECTIVES[self.settings.objective]
        return {**rules.defaults, **rules.fixed}.get(name, getattr(MaskingOptions, name))

    def _check_masker_instance(self, tokenizer: Tokenizer) -> None:
        for name, value in shared_options(self.settings).items():
            if name != "rate" and value != self._default(name):
                raise MlxMlmError(f"{name}= has no effect on a masker that is made already. Give it to the masker.")
        masker = self.masker
        if isinstance(masker, Masker) and masker.tokenizer.backend.get_vocab() != tokenizer.backend.get_vocab():
            raise MlxMlmError(
                "The masker was made for another vocabulary than the model's. Make it from the same model."
            )

    def objective(self, pretrained: Pretrained, data: Corpus) -> Objective:
        return MaskedLanguageModelling(
            pretrained.model, pretrained.tokenizer, **self.masking(pretrained.tokenizer, data)
        )

    def describe(self) -> str:
        settings = self.settings
        if self.masker is not None:
            return f"masking with {name_of(self.masker)}"
        units = f" in {_UNITS[settings.masking]}" if settings.masking in _UNITS else ""
        predicted = f" and predicting {100 * settings.predict_rate:.3g}%" if settings.predict_rate else ""
        return f"masking {self.describe_rates()}{units}{predicted}"

    def describe_rates(self) -> str:
        return " to ".join(f"{100 * rate:.3g}%" for rate in dict.fromkeys(rate_ends(self.settings.mask_rate)))


def _keep_embedder(pretrained: Pretrained) -> None:
    """Make a sentence-transformers model carry its files. Those of a cross-encoder are for a head that is left out."""
    # Embedders on the Hub have no masked-LM head, so it is not asked about other models.
    may_have_files = pretrained.new_head or (pretrained.folder / MODULES).is_file()
    if not may_have_files or head_of(pretrained.name) == SEQUENCE or not with_sentence_files(pretrained).carried.files:
        return
    logger.warning(
        "%s is a sentence-transformers model. Its pooling and other modules are kept, but masked language modelling "
        "will spoil its vectors. To adapt the vectors, use `mlx-mlm finetune embed` instead, which also learns from "
        "plain text; or fine-tune this run's result on pairs of texts afterwards.",
        pretrained.name,
    )


def read_corpus(settings: TrainSettings, tokenizer: Tokenizer, resume_state: Mapping[str, Any]) -> Corpus:
    terms = read_glossary(settings.terms) if settings.terms else ()  # first, so that a mistake is reported early
    corpus = load_corpus(
        settings.data,
        tokenizer,
        settings,
        valid_sources=settings.valid_data,
        valid_fraction=settings.valid_fraction,
        weights=settings.data_weight,
        deduplicate=settings.deduplicate,
        near_copies=settings.deduplicate is not False or resume_state.get("near_copies", True),
    )
    return dataclasses.replace(corpus, terms=terms)


def check_companion(settings: TrainSettings, role: str, pretrained: Pretrained) -> int:
    """Check a teacher or a generator before its weights are fetched. Returns a row length that suits both models."""
    name = getattr(settings, role)
    config, keys = config_of(name)
    refuse_causal(keys, name, f"be a --{role}")
    if config.model_type not in ENCODERS:
        raise MlxMlmError(f"--{role} {name} is of type {config.model_type}. Choose one of type {', '.join(ENCODERS)}.")
    ours, theirs = (tokenizer.backend.get_vocab() for tokenizer in (pretrained.tokenizer, load_tokenizer(name)[0]))
    if ours != theirs:
        same_ids = sum(theirs.get(token) == index for token, index in ours.items())
        raise MlxMlmError(
            f"--{role} {name} has another vocabulary than {settings.origin}: {len(theirs):,} tokens against "
            f"{len(ours):,}, and {same_ids:,} with the same id in both. Choose a {role} with the same tokenizer; or "
            f"use --from-scratch with no --tokenizer, which takes the {role}'s."
        )
    if (settings.max_seq_length or 0) > config.max_length:
        raise MlxMlmError(
            f"--max-seq-length is {settings.max_seq_length}, but --{role} {name} reads at most "
            f"{config.max_length} tokens. Lower it."
        )
    return min(settings.row_length(pretrained.config.max_length), config.max_length)
