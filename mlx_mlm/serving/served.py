"""A loaded model as the server uses it. Inputs are checked for each request, and run for many requests at once."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.labelled.examples import Piece, PieceEncoder, PromptedEncoder
from mlx_mlm.inference.embed import prompt_of, recipe_of, row_vectors
from mlx_mlm.inference.fill_mask import FilledText, fill_mask
from mlx_mlm.inference.forward import Forward, NotFiniteError
from mlx_mlm.inference.inputs import Texts, chunks, rows_of
from mlx_mlm.inference.settings import EmbedSettings
from mlx_mlm.ops.dispatch import warn_once
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.serving.bodies import Refusal, Truncation
from mlx_mlm.serving.settings import ServeSettings
from mlx_mlm.tasks import PredictSettings
from mlx_mlm.tasks.base import Finetuning
from mlx_mlm.tasks.classify.task import piece_logits
from mlx_mlm.tasks.classify.zero_shot import MAX_LABELS, ZeroShot
from mlx_mlm.tasks.relations.pairs import HOW_TO_MARK, parse_marked
from mlx_mlm.tasks.relations.prediction import PairEncoder, pairing_of

CUT = Truncation(allowed=True, side=None)
Prepared = Piece | Texts  # Texts have their prompt, and are tokenized with the rest of their pass.
_TEXTS_AT_ONCE = 64  # in the tokenizer, which keeps all that it cuts off
_SHORT_TEXT = 1024  # characters
_CHARACTERS_PER_TOKEN = 4  # to size a text that is tokenized later


def size_of(prepared: Prepared) -> int:
    """Its tokens, or an estimate."""
    return len(prepared.ids) if isinstance(prepared, Piece) else 2 + sum(map(len, prepared)) // _CHARACTERS_PER_TOKEN


class Tokenizing:
    """Makes pieces of at most ``length`` tokens. It runs no MLX op, so any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self.tokenizer, self.length = tokenizer, length
        self._by_side = {tokenizer.conventions.truncation_side: tokenizer}

    def prepare(self, inputs: Sequence[Texts], prompt: str, truncation: Truncation) -> Sequence[Prepared]:
        """Refuse what is too long. One short input that cannot be refused is left as text, which costs less."""
        if len(inputs) == 1:
            texts = (prompt + inputs[0][0], *inputs[0][1:])
            size = sum(map(len, texts))
            # An ASCII character gives at most two tokens: itself, and the mark of a word's start.
            fits = all(map(str.isascii, texts)) and 2 * size + len(self.tokenizer.pair_ids) <= self.length
            if fits or (truncation == CUT and size <= _SHORT_TEXT):
                return [texts]
        return self._encode(inputs, prompt, truncation)

    def pieces(self, prepared: Sequence[Prepared]) -> list[Piece]:
        found = iter(self._encode([each for each in prepared if not isinstance(each, Piece)], "", CUT))
        return [each if isinstance(each, Piece) else next(found) for each in prepared]

    def _encode(self, inputs: Sequence[Texts], prompt: str, truncation: Truncation) -> list[Piece]:
        encode = PieceEncoder(self._cutting(truncation.side), self.length, prompt)
        pieces = []
        for some in chunks(inputs, _TEXTS_AT_ONCE):
            pieces += encode(some)
            if encode.cut and not truncation.allowed:
                raise self._too_long()
        return pieces

    def _cutting(self, side: str | None) -> Tokenizer:
        own = self.tokenizer
        side = side or own.conventions.truncation_side
        if side not in self._by_side:
            conventions = dataclasses.replace(own.conventions, truncation_side=side)
            self._by_side[side] = Tokenizer(copy.copy(own.backend), own.special_tokens, conventions)
        return self._by_side[side]

    def _too_long(self) -> Refusal:
        return Refusal(
            413,
            f"An input has over {self.length:,} tokens, which is all that the model reads. Split it; or have it cut, "
            'with "truncate": true or by starting the server with --auto-truncate.',
        )

    def of_ids(self, ids: list[Any], prompt: str, truncation: Truncation) -> Piece:
        """The special tokens round a text are added if they are missing."""
        tokenizer = self.tokenizer
        if not ids or not all(type(each) is int and 0 <= each < tokenizer.size for each in ids):
            raise Refusal(
                422,
                f"Token ids must be those of this model's tokenizer, from 0 to {tokenizer.size - 1:,}, and not those "
                "of tiktoken. Send text in their place.",
            )
        prefix, suffix = list(tokenizer.prefix), list(tokenizer.suffix)
        end = len(ids) - len(suffix)
        if ids[: len(prefix)] == prefix and ids[end:] == suffix:
            ids = ids[len(prefix) : end]
        else:
            warn_once(
                "A client sends token ids without this model's special tokens. If they are tiktoken's, its vectors "
                "mean nothing: make it send text."
            )
        room = self.length - len(prefix) - len(suffix)
        if len(ids) > room:
            if not truncation.allowed:
                raise self._too_long()
            ids = ids[-room:] if (truncation.side or tokenizer.conventions.truncation_side) == "left" else ids[:room]
        if prompt:  # The prompt's last token may join the text's first.
            return self._encode([(tokenizer.backend.decode(ids, skip_special_tokens=False),)], prompt, truncation)[0]
        return Piece(np.array([*prefix, *ids, *suffix], np.int32))


class Embedder:
    """Its vectors are neither cut nor normalised, so that requests that differ in those ways share a pass."""

    def __init__(self, forward: Forward, settings: ServeSettings) -> None:
        pretrained, own = forward.pretrained, settings.of(EmbedSettings)
        recipe = recipe_of(pretrained, own)
        assert recipe.max_seq_length
        tokenizer = pretrained.tokenizer.lower_casing() if recipe.lower_case else pretrained.tokenizer
        self.tokenizing = Tokenizing(tokenizer, recipe.max_seq_length)
        self.width = recipe.width(pretrained.config.hidden_size)
        self.recipe = dataclasses.replace(recipe, normalize=False, truncate_dim=None, normalize_cut=False)
        self._forward, self._encode = forward, PromptedEncoder(pretrained.tokenizer, recipe)
        default = prompt_of(pretrained, recipe, own)
        self._default = default, self._encode.skipped(default)

    def prompt(self, name: str | None) -> tuple[str, int]:
        """Its text, and how many tokens at the start of a piece the pooling leaves out."""
        if name is None:
            return self._default
        if name not in self.recipe.prompts:
            names = ", ".join(self.recipe.prompts) or "none"
            raise Refusal(422, f'"prompt_name" must name one of the model\'s prompts: {names}.', "prompt_name")
        return self.recipe.prompts[name], self._encode.skipped(self.recipe.prompts[name])

    def vectors(self, prepared: Sequence[Prepared], skipped: int) -> list[tuple[np.ndarray, int]]:
        """Each input's vector, and its number of tokens."""
        pieces = self.tokenizing.pieces(prepared)
        rows = rows_of(pieces, self.tokenizing.tokenizer.pad_id)
        vectors = (vector for row in rows for vector in row_vectors(self._forward, row, self.recipe, skipped))
        return [(vector, len(piece.ids)) for vector, piece in zip(vectors, pieces, strict=True)]


class Scorer:
    """A classifier or a reranker."""

    def __init__(self, forward: Forward, settings: ServeSettings) -> None:
        pretrained = forward.pretrained
        self.tokenizing = Tokenizing(pretrained.tokenizer, settings.of(PredictSettings).length(pretrained))
        self._prompt, self._forward = pretrained.prompts.prompt(), forward

    def prepare(self, inputs: Sequence[Texts], truncation: Truncation) -> Sequence[Prepared]:
        return self.tokenizing.prepare(inputs, self._prompt, truncation)

    def logits(self, prepared: Sequence[Prepared]) -> list[np.ndarray]:
        return list(piece_logits(self._forward, self.tokenizing.pieces(prepared)))


class RelationScorer(Scorer):
    """As in ``predict``, the entities get the markers of the model's training, and a long text is cut round them."""

    def __init__(self, forward: Forward, settings: ServeSettings) -> None:
        super().__init__(forward, settings)
        pairing = pairing_of(forward.pretrained, settings.of(PredictSettings))  # type: ignore[arg-type]
        self._encode = PairEncoder(self.tokenizing.tokenizer, pairing, self.tokenizing.length)

    def prepare(self, inputs: Sequence[Texts], truncation: Truncation) -> Sequence[Prepared]:
        pairs = [pair for texts in inputs if len(texts) == 1 and (pair := parse_marked(texts[0]))]
        if len(pairs) < len(inputs):
            raise Refusal(422, f"Each input must be one text that marks two entities. {HOW_TO_MARK}", "inputs")
        return self._encode(pairs)


def _cast_once(forward: Forward) -> Pretrained:
    """The model with its weights as ``forward`` holds them, for a function that would cast them in every call."""
    return dataclasses.replace(forward.pretrained, model=forward.model)


def predicting(
    task: type[Finetuning[Any]], forward: Forward, settings: ServeSettings
) -> Callable[[Sequence[Texts]], list[Any]]:
    """``predict``, for a task that reads long texts in windows."""
    pretrained, own = _cast_once(forward), PredictSettings(dtype=settings.dtype, max_seq_length=settings.max_seq_length)
    return lambda inputs: list(task.predict(pretrained, inputs, own))


def choosing_labels(forward: Forward, settings: ServeSettings) -> Callable[..., list[Any]]:
    """``predict --labels``. Its errors name the request's fields in place of its flags."""
    pretrained = _cast_once(forward)
    shared = {"dtype": settings.dtype, "max_seq_length": settings.max_seq_length, "top_k": MAX_LABELS}

    def scores(inputs: Sequence[Texts], labels: tuple[str, ...], template: str | None, multi_label: bool) -> list[Any]:
        try:
            own: Any = PredictSettings.build(
                shared | {"labels": labels, "template": template, "multi_label": multi_label}
            )
            return [each.scores for each in ZeroShot.predict(pretrained, inputs, own)]
        except NotFiniteError:
            raise
        except MlxMlmError as error:
            message = str(error).replace("--labels", '"candidate_labels"')
            raise Refusal(422, message.replace("--template", '"hypothesis_template"')) from None

    return scores


def filling(forward: Forward, settings: ServeSettings) -> Callable[..., list[FilledText]]:
    pretrained = _cast_once(forward)
    return lambda texts, top_k, targets: fill_mask(
        texts, model=pretrained, top_k=top_k, targets=targets, dtype=settings.dtype
    )
