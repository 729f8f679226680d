"""``finetune search``: adapts an embedder to documents, with queries that are made from them."""

import dataclasses
import functools
import hashlib
import json
import logging
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted, parse_duration
from mlx_mlm.data.labelled.examples import Example, Examples, PromptedEncoder
from mlx_mlm.data.packing import RowSource
from mlx_mlm.models.config import Ability, EncoderConfig
from mlx_mlm.objectives.base import Objective
from mlx_mlm.ops import device
from mlx_mlm.pretrained.families import require
from mlx_mlm.pretrained.families.base import ENCODER, MASKED_LM, SEQUENCE
from mlx_mlm.pretrained.loading import Pretrained, config_of, head_of, load_for
from mlx_mlm.pretrained.sentence_files import recipe_files, replace_files
from mlx_mlm.pretrained.settings import Recipe
from mlx_mlm.pretrained.tokenizer import check_sentinels
from mlx_mlm.retrieval.documents import Document, read_documents
from mlx_mlm.retrieval.embedder import Embedder
from mlx_mlm.retrieval.libraries import require as require_library
from mlx_mlm.retrieval.passages import Passage, cut_documents
from mlx_mlm.retrieval.queries import PROXY_QUERIES, hold_out, sentences
from mlx_mlm.tasks.base import Task
from mlx_mlm.tasks.embed.reading import Target
from mlx_mlm.tasks.embed.task import Embed, recipe_to_train
from mlx_mlm.tasks.search import GENERATED_QUERIES, MAX_PASSAGES, MAX_QUERIES, SearchTuningSettings
from mlx_mlm.tasks.search.objective import QueryTargets
from mlx_mlm.tasks.search.queries import QueryMaker
from mlx_mlm.tasks.search.targets import RELATED

logger = logging.getLogger(__name__)

RATE, RATE_WIDTH = 1e-4, 384  # A wider model gets a lower learning rate, in proportion.
LORA_FACTOR = 10
HELD_OUT_SHARE = 0.1
SENTENCES_IN_PASSAGE = 8  # about
TIMED_PASSAGES = 50, 20_000  # the fewest and the most that --time chooses


class Data(NamedTuple):
    train: Examples
    valid: Examples | None
    fingerprint: str
    targets: np.ndarray  # a row for each training query


class SearchTuning(Task[SearchTuningSettings]):
    wording = Embed.wording._replace(
        name="fine-tuning for search, with no labels,",
        command="mlx-mlm index --model {} --data DOCUMENTS",
        held_out=". Each is a sentence that must find its passage, which is only a proxy for real queries",
    )

    @functools.cached_property
    def documents(self) -> list[Document]:
        require_library("tantivy")
        return list(read_documents(self.settings.data, self.settings))

    def starting_model(self) -> Pretrained:
        settings = self.settings
        _ = self.documents  # Data that is refused should cost no download.
        require(Ability.TAKES_HEADS, config_of(settings.origin)[0].model_type, settings.model)
        pretrained = load_for(settings.origin, ENCODER, training=True, seed=settings.seed, dropout=settings.dropout)
        _ = pretrained.recipe  # It loads any Dense modules, which are trained too.
        return pretrained

    def resolved(self, pretrained: Pretrained) -> SearchTuningSettings:
        settings = self.settings
        # The targets come from the starting model, so a resumed run needs it too.
        start = self.companions["model"] = load_for(settings.origin, ENCODER, mapped=True)
        if settings.generator:
            self.companions["generator"] = _generator(settings.generator)
        if settings.teacher:
            self.companions["teacher"] = _teacher(settings.teacher)
        own = start.recipe
        if own is None:
            logger.warning(
                "%s is no embedder, so it will search poorly even after this. Start from one, such as %s.",
                *(settings.model, SearchTuningSettings.model),
            )
        length = settings.row_length(start.config.max_length if settings.max_seq_length else start.default_length)
        recipe = recipe_to_train(start, settings, length)
        self.recipe = dataclasses.replace(recipe, similarity_fn_name=(own or Recipe()).similarity_fn_name)
        start.recipe = pretrained.recipe = self.recipe
        assert self.recipe.max_seq_length
        if self.recipe.max_seq_length > pretrained.default_length:
            pretrained.tokenizer = pretrained.tokenizer.with_max_length(self.recipe.max_seq_length)
        self.by_cosine = Embedder(start, settings).is_cosine
        rate = RATE * min(1, RATE_WIDTH / start.config.hidden_size) * (LORA_FACTOR if settings.lora_rank else 1)
        passages = settings.max_passages or self._affordable_passages()
        return dataclasses.replace(
            settings,
            max_seq_length=self.recipe.max_seq_length,
            learning_rate=float(f"{rate:.2g}") if settings.learning_rate is None else settings.learning_rate,
            max_passages=passages,
            max_queries=settings.max_queries or max(MAX_QUERIES, passages * self._queries_per_passage()),
        )

    def _queries_per_passage(self) -> int:
        """The number to plan for."""
        settings = self.settings
        if settings.queries_per_passage or settings.generator:
            return settings.queries_per_passage or GENERATED_QUERIES
        return SENTENCES_IN_PASSAGE if settings.time else MAX_QUERIES // MAX_PASSAGES

    def _affordable_passages(self) -> int:
        """With --time, as many as leave time to train on each query once, even if every passage has the full length."""
        settings, models = self.settings, self.companions
        if not settings.time:
            return MAX_PASSAGES
        # Forward passes over a passage's tokens. Its queries are as long as it, and training counts as three.
        flops = 5 * _token_flops(models["model"].config)
        queries = self._queries_per_passage()
        if settings.generator:
            flops += (1 + queries) * _token_flops(models["generator"].config)
        if settings.teacher:
            flops += queries * (RELATED + settings.hard_negatives) * _token_flops(models["teacher"].config)
        tokens = parse_duration(settings.time) * device.typical_flops() / flops
        return int(np.clip(tokens / Embedder(models["model"], settings).passage_length, *TIMED_PASSAGES))

    def read(self, pretrained: Pretrained) -> Data:
        settings = self.settings
        embedder = Embedder(self.companions["model"], settings, dtype=settings.dtype)
        passages = _passages(self.documents, embedder)
        self.documents = []  # to free their memory
        if len(passages) < 2:
            raise MlxMlmError("These documents make only one passage, so there is nothing to search. Give more.")
        held_out: dict[str, Passage] = {}
        if settings.valid_data:
            others = _passages(list(read_documents(settings.valid_data, settings)), embedder)
            held_out = dict(hold_out(others).values())
        elif settings.valid_fraction != 0:
            for number, (query, rest) in hold_out(passages, self._held_out_count(passages)).items():
                held_out[query] = passages[number] = rest
        if len(held_out) < 2 and (settings.valid_data or settings.valid_fraction != 0):
            raise MlxMlmError(
                "Too few of these documents have two sentences, so no queries can be held out to check the result. "
                "Give longer documents; or to train with no check, give --valid-fraction 0."
            )
        passages = self._sample(passages)
        queries, targets = QueryMaker(settings, self.companions, embedder)(passages, set(held_out))

        encode = PromptedEncoder(pretrained.tokenizer, self.recipe)
        prompts = embedder.query_prompt, embedder.document_prompt
        train = Examples(_examples(encode, prompts, queries), pretrained.tokenizer)
        valid = None
        if held_out:
            found = _examples(encode, prompts, [*held_out], [passage.titled for passage in held_out.values()])
            valid = Examples(found, pretrained.tokenizer)
            logger.info("The held-out queries are sentences of the documents, and so only a proxy for real ones.")
        contents = [train.fingerprint, valid and valid.fingerprint, [passage.titled for passage in passages]]
        return Data(train, valid, hashlib.sha256(json.dumps(contents).encode()).hexdigest(), targets)

    def _held_out_count(self, passages: Sequence[Passage]) -> int:
        total = sum(len(sentences(passage.text)) for passage in passages)
        if self.settings.valid_fraction:
            return max(2, round(self.settings.valid_fraction * total))
        return int(np.clip(HELD_OUT_SHARE * total, 2, PROXY_QUERIES))

    def _sample(self, passages: list[Passage]) -> list[Passage]:
        """The sample depends on the texts alone. Held-out queries come from all passages, as real ones would."""
        count = self.settings.max_passages
        assert count
        if len(passages) <= count:
            return passages
        logger.info(
            "Training on %s of %s. --max-passages changes that.", f"{count:,}", counted(len(passages), "passage")
        )
        return sorted(passages, key=lambda passage: zlib.crc32(passage.titled.encode()))[:count]

    def rows(self, pretrained: Pretrained, texts: Examples, *, training: bool) -> RowSource:
        return texts

    def objective(self, pretrained: Pretrained, data: Data) -> Objective:
        objective = QueryTargets(pretrained.model, self.recipe, data.targets, by_cosine=self.by_cosine)
        objective.rate_factors = {"embeddings.tokens.weight": self.settings.embedding_rate}
        return objective

    def describe(self) -> str:
        return "moving queries toward their passages"

    def save_beside(self, pretrained: Pretrained, objective: Any, folder: Path) -> None:
        replace_files(folder, recipe_files(self.recipe, pretrained.config.hidden_size))


def _generator(name: str) -> Pretrained:
    require(Ability.FILLS_SPANS, config_of(name)[0].model_type, name, "--generator needs a model that writes text.")
    generator = load_for(name, MASKED_LM, mapped=True)
    check_sentinels(generator.tokenizer, name)
    return generator


def _teacher(name: str) -> Pretrained:
    teacher = load_for(name, SEQUENCE, mapped=True) if head_of(name) == SEQUENCE else None
    if teacher is None or len(teacher.labels) != 1:
        raise MlxMlmError(
            f"--teacher needs a cross-encoder that gives one score, and {name} is none. "
            "Try cross-encoder/ms-marco-MiniLM-L6-v2, or make one with `mlx-mlm finetune rerank`."
        )
    return teacher


def _token_flops(config: EncoderConfig) -> int:
    """About what one token costs in a forward pass."""
    return 24 * config.num_hidden_layers * config.hidden_size**2


def _passages(documents: Sequence[Document], embedder: Embedder) -> list[Passage]:
    """As ``index`` cuts them, without exact copies."""
    passages = cut_documents(documents, embedder.pretrained.tokenizer, embedder.passage_tokens)
    return list({passage.titled: passage for passage in passages}.values())


def _examples(encode: PromptedEncoder, prompts: Sequence[str], *columns: Sequence[str]) -> list[Example]:
    """``columns`` are the queries, and perhaps their passages. The texts are numbered in order, from 0."""
    prompts = prompts[: len(columns)]
    skipped = [encode.skipped(prompt) for prompt in prompts]
    pieces = zip(*(encode(texts, prompt) for texts, prompt in zip(columns, prompts, strict=True)), strict=True)
    numbers = np.arange(len(columns) * len(columns[0])).reshape(-1, len(columns)).tolist()
    return [Example(each, Target(own, skipped)) for each, own in zip(pieces, numbers, strict=True)]
