"""``load`` and ``Model``: read a checkpoint once, and use it for many calls."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import mlx_mlm
from mlx_mlm import keywords
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import PathLike
from mlx_mlm.keywords import Unpack
from mlx_mlm.pretrained.families.base import ENCODER, MASKED_LM
from mlx_mlm.pretrained.loading import Pretrained, load_for
from mlx_mlm.pretrained.model_names import located

if TYPE_CHECKING:
    from mlx_mlm.inference.fill_mask import FilledText
    from mlx_mlm.inference.generation.text import Generated
    from mlx_mlm.inference.score import Scores

Texts = str | Iterable[str]
TextsOrPairs = str | Iterable[str | Sequence[str]]


class Model(Pretrained):
    """A loaded checkpoint. Each method is the function of the same name in ``mlx_mlm``, with ``model=self``.

    A method that the checkpoint does not support, such as ``fill_mask`` on a classifier, raises ``MlxMlmError``.
    """

    def fill_mask(self, texts: Texts, **options: Unpack[keywords.ModelFillMask]) -> list["FilledText"]:
        """Predict the words behind each ``[MASK]`` or ``<mask>``."""
        return mlx_mlm.fill_mask(texts, model=self, **options)

    def generate(self, prompts: Texts | None = None, **options: Unpack[keywords.ModelGenerate]) -> list["Generated"]:
        """Write a text for each prompt."""
        return mlx_mlm.generate(prompts, model=self, **options)

    def score(self, texts: Texts | None = None, **options: Unpack[keywords.ModelScore]) -> "Scores":
        """How likely the model finds each text. Higher is likelier."""
        return mlx_mlm.score(texts, model=self, **options)

    def embed(self, texts: Texts | None = None, **options: Unpack[keywords.ModelEmbed]) -> np.ndarray:
        """float32 vectors (texts, width). One string gives (width,)."""
        return mlx_mlm.embed(texts, model=self, **options)

    def predict(self, texts: TextsOrPairs | None = None, **options: Unpack[keywords.ModelPredict]) -> list[Any]:
        """The results of the task that the model was fine-tuned for."""
        return mlx_mlm.predict(texts, model=self, **options)

    def hidden_states(
        self, texts: TextsOrPairs | None = None, **options: Unpack[keywords.ModelHiddenStates]
    ) -> list[np.ndarray]:
        """The encoder's output: a float32 array (tokens, width) for each text, special tokens included."""
        return mlx_mlm.hidden_states(texts, model=self, **options)

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: {self.config.model_type}, {self.task}>"


def load(
    model: PathLike,
    *,
    training: bool = False,
    seed: int = 0,
    dropout: float | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Model:
    """Load any checkpoint from a Hub id or a folder, in either layout, with the head that it was trained with.

    The weights keep their stored dtype. Quantised matrices and LoRA adapters stay as they are.
    With ``training``, the result is a masked LM in float32; if it lacks that head, one is initialised from ``seed``.
    ``dropout`` replaces every dropout rate, but not in what is saved.
    ``revision`` is a branch, tag or commit on the Hub. ``subfolder`` is the folder that holds the model.
    """
    model = located(model, revision, subfolder)
    task = MASKED_LM if training else None
    return _as_model(load_for(model, task, prefer_masked_lm=True, training=training, seed=seed, dropout=dropout))


def load_finetuned(model: PathLike, *, revision: str | None = None, subfolder: str | None = None) -> Model:
    """As :func:`load`. If a checkpoint holds both a masked-LM head and a classifier, this takes the classifier."""
    return _as_model(load_for(located(model, revision, subfolder), None))


def _as_model(loaded: Pretrained) -> Model:
    model = Model(**{field.name: getattr(loaded, field.name) for field in dataclasses.fields(loaded) if field.init})
    model.portable = loaded.portable
    if model.task == ENCODER:
        # Read an embedder's files now, with its weights. If they are faulty, only ``embed`` reports it.
        with contextlib.suppress(MlxMlmError):
            _ = model.recipe
    return model
