"""An embedder as search uses it: with a prompt for queries and one for documents, and vectors for dot products."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mlx.utils import tree_flatten

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.progress import progress
from mlx_mlm.common.units import counted
from mlx_mlm.data.files import printable
from mlx_mlm.inference.embed import stream_vectors
from mlx_mlm.inference.settings import length_within
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.settings import Recipe
from mlx_mlm.retrieval.ranking import unit_length
from mlx_mlm.retrieval.settings import PASSAGE_TOKENS, RetrievalOptions

log = logging.getLogger(__name__)


class Embedder:
    """``embed_options`` are keywords of ``embed``, such as ``dtype``."""

    def __init__(self, pretrained: Pretrained, options: RetrievalOptions | None = None, **embed_options: Any) -> None:
        options = options or RetrievalOptions()
        self.pretrained, self.recipe = pretrained, pretrained.recipe or Recipe()
        self._options: Any = embed_options | {"model": pretrained}
        if pretrained.recipe is None:
            log.info(
                "%s is no embedder, so each vector is the mean of a text's states. "
                "It will search poorly until `mlx-mlm finetune` makes it one.",
                pretrained.name,
            )
            self._options["pooling"] = "mean"
        own_prompts = self.recipe.prompt("query"), self.recipe.prompt("document", "passage", "corpus")
        self.query_prompt = own_prompts[0] if options.query_prompt is None else options.query_prompt
        self.document_prompt = own_prompts[1] if options.document_prompt is None else options.document_prompt
        whole = self.recipe.width(pretrained.config.hidden_size)
        self.width = options.truncate_dim or whole
        if self.width > whole:
            raise MlxMlmError(f"--truncate-dim is {self.width}, but the model's vectors have only {whole} numbers.")
        self.is_cosine = _is_cosine(self.recipe, pretrained.name)
        own_length = embed_options.get("max_seq_length") or self.recipe.max_seq_length or pretrained.default_length
        self.passage_length = options.passage_length or min(PASSAGE_TOKENS, own_length)
        if self.passage_length > pretrained.config.max_length:
            limit = pretrained.config.max_length
            raise MlxMlmError(f"--passage-length is {self.passage_length}, but the model reads at most {limit} tokens.")
        self._document_length = length_within(max(own_length, self.passage_length), pretrained.config.max_length)

    @property
    def passage_tokens(self) -> int:
        """The tokens that are left for a passage, after the prompt and the special tokens."""
        left = self.passage_length - len(self.pretrained.tokenizer.backend.encode(self.document_prompt))
        if left < 4:
            raise MlxMlmError(
                "The document prompt leaves no room for a passage. Shorten it, or raise --passage-length."
            )
        return left

    @property
    def fingerprint(self) -> str:
        """A hash of the model's files, pooling and Dense modules. Indexes store it, so no release may change it."""
        recipe = self.recipe
        pooling = [recipe.pooling, recipe.include_prompt, recipe.normalize, recipe.lower_case, self.is_cosine]
        digest = hashlib.sha256(json.dumps([self.pretrained.fingerprint, *pooling]).encode())
        for number, config in enumerate(recipe.dense):
            digest.update(json.dumps([config.activation, config.use_residual]).encode())
            for _, array in sorted(dict(tree_flatten(self.pretrained.model.dense[number].parameters())).items()):
                digest.update(np.array(array).tobytes())
        return digest.hexdigest()

    def queries(self, texts: Sequence[str]) -> np.ndarray:
        """float32 (texts, width)."""
        return np.concatenate(list(self._batches(texts, prompt=self.query_prompt)))

    def documents(self, texts: Sequence[str]) -> np.ndarray:
        """float32 (texts, width). It shows its progress."""
        batches = []
        with progress(f"Embedding {counted(len(texts), 'text')}", len(texts)) as advance:
            for vectors in self.stream_documents(texts):
                batches.append(vectors)
                advance(len(vectors))
        return np.concatenate(batches)

    def stream_documents(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        return self._batches(texts, prompt=self.document_prompt, max_seq_length=self._document_length)

    def _batches(self, texts: Sequence[str], **options: Any) -> Iterator[np.ndarray]:
        for _, vectors in stream_vectors(texts, **(self._options | options)):
            vectors = vectors[:, : self.width]
            yield unit_length(vectors) if self.is_cosine else vectors


def _is_cosine(recipe: Recipe, name: str) -> bool:
    """Otherwise it is the dot product. Between vectors of length 1, distances rank as cosines do."""
    similarity = recipe.similarity_fn_name
    if similarity in ("dot", "dot_product"):
        return False
    if similarity == "cosine" or (similarity == "euclidean" and recipe.normalize):
        return True
    raise MlxMlmError(
        f'{name} compares vectors by "{printable(similarity, 40)}", and search needs cosines or dot products. '
        "Choose another model."
    )
