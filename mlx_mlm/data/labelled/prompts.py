"""Texts as an embedder reads them: after a prompt, perhaps in lower case, and cut to its length."""

from collections.abc import Sequence

import tokenizers
from tokenizers import normalizers

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.labelled.pieces import Piece, PieceEncoder
from mlx_mlm.pretrained.settings import Recipe
from mlx_mlm.pretrained.tokenizer import Tokenizer


class PromptedEncoder:
    def __init__(self, tokenizer: Tokenizer, recipe: Recipe) -> None:
        assert recipe.max_seq_length
        if recipe.lower_case:
            backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
            own = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
            tokenizer = Tokenizer(backend, tokenizer.special_tokens)
        self._tokenizer, self._recipe = tokenizer, recipe
        self._encode = PieceEncoder(tokenizer, recipe.max_seq_length)
        self.warn = self._encode.warn

    def __call__(self, texts: Sequence[str], prompt: str) -> list[Piece]:
        return self._encode([(prompt + text,) for text in texts])

    def skipped(self, prompt: str) -> int:
        """How many tokens at the start of a piece the pooling leaves out."""
        size = len(self([""], prompt)[0].ids)
        if size >= self._encode.length:
            raise MlxMlmError(
                f"The prompt fills all {self._encode.length} tokens that are read. "
                "Shorten it, or raise --max-seq-length."
            )
        return size - bool(self._tokenizer.suffix) if prompt and not self._recipe.include_prompt else 0
