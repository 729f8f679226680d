"""The model to export: what kind it is, its weights as float32 in NumPy, and the files that go beside it."""

import dataclasses
import enum
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import PAIR_TASK, RELATIONS_KEY
from mlx_mlm.inference.forward import finite
from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.models.layers import Linear, MaskedLM, MatrixModule
from mlx_mlm.ops.matrices import dense
from mlx_mlm.pretrained.config_files import CONFIG, config_json
from mlx_mlm.pretrained.cross_encoder import cross_encoder_files
from mlx_mlm.pretrained.families import base as heads
from mlx_mlm.pretrained.loading import Pretrained, load_for
from mlx_mlm.pretrained.sentence_files import SentenceFiles, replace_files
from mlx_mlm.pretrained.settings import Recipe
from mlx_mlm.pretrained.sharing import shareable_keys
from mlx_mlm.pretrained.text_files import to_json
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.pretrained.tokenizer_files import TOKENIZER, TOKENIZER_CONFIG, tokenizer_config_json
from mlx_mlm.tasks import qa


class Kind(enum.Enum):
    """What a model is for. The values go in messages."""

    MASKED_LM = "masked LM"
    CLASSIFIER = "classifier"
    RERANKER = "reranker"
    TAGGER = "tagger"
    QA = "question-answering model"
    EMBEDDER = "embedder"


_KINDS = {
    heads.MASKED_LM: Kind.MASKED_LM,
    heads.SEQUENCE: Kind.CLASSIFIER,
    heads.TOKEN: Kind.TAGGER,
    qa.TASK.head: Kind.QA,
    heads.ENCODER: Kind.EMBEDDER,
    heads.DISCRIMINATOR: Kind.EMBEDDER,  # Its head is only for pre-training.
}
_PAIR_TASKS = (PAIR_TASK, "mnli", "mrpc", "qnli", "qqp", "rte", "stsb", "wnli")  # The others are GLUE's.


class Weights(NamedTuple):
    """The float32 parameters of a layer. A linear layer's ``weight`` is (outputs, inputs).

    Two with one ``name`` have the same ``weight``, which a format should store once: a tied table, a shared layer.
    """

    name: str
    weight: np.ndarray
    bias: np.ndarray | None = None


@dataclass(frozen=True)
class Source:
    """The weights are mapped, and read only by :meth:`weights`. So a format can refuse a source before any work."""

    pretrained: Pretrained
    kind: Kind

    @classmethod
    def load(cls, name: str) -> "Source":
        pretrained = load_for(name, None, mapped=True)
        kind = _KINDS.get(pretrained.task)
        if kind is None:
            raise MlxMlmError(f"{name} has a head for {pretrained.task}, which cannot be exported. Use it in mlx-mlm.")
        if kind is Kind.CLASSIFIER and heads.gives_one_score(pretrained.config_keys):
            kind = Kind.RERANKER
        if kind in (Kind.MASKED_LM, Kind.EMBEDDER) and pretrained.recipe:  # It loads any Dense modules.
            kind = Kind.EMBEDDER
        return cls(pretrained, kind)

    def as_embedder(self) -> "Source":
        """The encoder without its head. Unless the model says how it pools, that is by the mean, as in ``embed``."""
        return dataclasses.replace(self, kind=Kind.EMBEDDER)

    @property
    def name(self) -> str:
        """For messages only: it may be a local path."""
        return self.pretrained.name

    @property
    def config(self) -> EncoderConfig:
        return self.pretrained.config

    @property
    def model(self) -> MaskedLM:
        return self.pretrained.model

    @functools.cached_property
    def recipe(self) -> Recipe:
        """An embedder's pooling and prompts, or a reranker's prompts."""
        return (self.pretrained.recipe or Recipe()) if self.kind is Kind.EMBEDDER else self.pretrained.prompts

    @property
    def pools(self) -> bool:
        """Whether an embedder's vector can be computed from ids alone. It cannot if the pooling skips a prompt."""
        return self.kind is Kind.EMBEDDER and (self.recipe.include_prompt or not any(self.recipe.prompts.values()))

    @property
    def relates_entities(self) -> bool:
        """Whether it is a classifier of one text in which two entities are marked."""
        return self.kind is Kind.CLASSIFIER and RELATIONS_KEY in self.pretrained.config_keys

    @property
    def reads_pairs(self) -> bool:
        """Whether an input is two texts. Of a classifier, only the config can say so."""
        if self.kind is not Kind.CLASSIFIER or self.relates_entities:
            return self.kind in (Kind.RERANKER, Kind.QA)
        is_nli = "entailment" in map(str.lower, self.pretrained.labels)
        return is_nli or self.pretrained.config_keys.get("finetuning_task") in _PAIR_TASKS

    @property
    def has_single_words(self) -> bool:
        """Whether an added token matches only as a whole word, as those of ``tokenizer extend`` do in WordPiece."""
        added = self.tokenizer.backend.get_added_tokens_decoder().values()
        return any(token.single_word and not token.special for token in added)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """With an embedder's own length and lower-casing, which other runtimes do not look for."""
        tokenizer = self.pretrained.tokenizer.lower_casing() if self.recipe.lower_case else self.pretrained.tokenizer
        return tokenizer.with_max_length(self.recipe.max_seq_length or self.pretrained.default_length)

    @property
    def takes_types(self) -> bool:
        """Whether the model has ``token_type_ids`` among its inputs."""
        names = tokenizer_config_json(self.tokenizer, self.config)["model_input_names"]
        return "token_type_ids" in names and getattr(self.config, "type_vocab_size", 0) > 0

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return {id(module): name for name, module in self.model.named_modules()}

    def weights(self, module: nn.Module) -> Weights:
        """Those of a linear layer, a table or a norm of the model: dequantised, and with any adapter merged."""
        weight = dense(module.matrix, mx.float32) if isinstance(module, MatrixModule) else module.weight
        if isinstance(module, Linear) and (adapter := module.adapter):
            weight = weight + adapter.scale * (adapter.b.astype(mx.float32) @ adapter.a.astype(mx.float32))
        bias = self.values(module.bias) if "bias" in module else None
        return Weights(self._names[id(module)], self.values(weight), bias)

    def values(self, array: mx.array) -> np.ndarray:
        return finite(array, self.name)

    def write_side_files(self, folder: Path, added: Mapping[str, heads.Keys] | None = None) -> None:
        """The config, the tokenizer and any files of sentence-transformers, with no training text or local path.

        ``added`` holds more keys for some of those files, by the file's name.
        """
        pretrained, is_embedder = self.pretrained, self.kind is Kind.EMBEDDER
        task = heads.ENCODER if is_embedder else pretrained.task
        texts = {
            CONFIG: to_json(config_json(self.config, pretrained.config_keys, "float32", task)),
            TOKENIZER_CONFIG: to_json(tokenizer_config_json(self.tokenizer, self.config)),
            **cross_encoder_files(pretrained),
        }
        files = {name: text.encode() for name, text in texts.items()}
        if is_embedder and pretrained.recipe:
            files |= SentenceFiles(pretrained.name, pretrained.folder).contents(self.config.max_length)
        for name, content in files.items():
            if name.endswith(".json") and content.lstrip().startswith(b"{"):
                files[name] = to_json({**shareable_keys(json.loads(content)), **(added or {}).get(name, {})}).encode()
        replace_files(folder, files | {TOKENIZER: self.tokenizer.backend.to_str().encode()})
