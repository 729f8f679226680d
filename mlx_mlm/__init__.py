"""Masked language modelling on MLX. The names in ``__all__`` are the public API; each is imported when first used."""

import functools
import importlib
import inspect
from typing import TYPE_CHECKING, Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.failures import failures_explained as _failures_explained
from mlx_mlm.ops.cpu import blas as _blas

if TYPE_CHECKING:
    from mlx_mlm.inference.compare import Comparison, compare
    from mlx_mlm.inference.embed import embed
    from mlx_mlm.inference.evaluate import Evaluation, evaluate
    from mlx_mlm.inference.fill_mask import Fill, FilledText, fill_mask
    from mlx_mlm.inference.score import PairScores, score, score_pairs
    from mlx_mlm.inference.scorer import ScoredText
    from mlx_mlm.ops.masked_loss import LossSums, Targets, masked_loss
    from mlx_mlm.pretrained.loading import load, load_finetuned
    from mlx_mlm.pretrained.saving import convert
    from mlx_mlm.tasks.classify.task import Prediction
    from mlx_mlm.tasks.finetuned import evaluate_task, predict
    from mlx_mlm.tasks.ner.prediction import Entity, Tagged
    from mlx_mlm.tasks.rerank.task import Passage
    from mlx_mlm.training.run import TrainResult
    from mlx_mlm.training.train import finetune, train
    from mlx_mlm.vocabulary.extend import Extension, extend_tokenizer
    from mlx_mlm.vocabulary.train import TrainedTokenizer, train_tokenizer

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "Entity",
    "Evaluation",
    "Extension",
    "Fill",
    "FilledText",
    "LossSums",
    "MlxMlmError",
    "PairScores",
    "Passage",
    "Prediction",
    "ScoredText",
    "Tagged",
    "Targets",
    "TrainResult",
    "TrainedTokenizer",
    "compare",
    "convert",
    "embed",
    "evaluate",
    "evaluate_task",
    "extend_tokenizer",
    "fill_mask",
    "finetune",
    "load",
    "load_finetuned",
    "masked_loss",
    "predict",
    "score",
    "score_pairs",
    "train",
    "train_tokenizer",
]

_HOMES = {
    "inference.compare": ("compare", "Comparison"),
    "inference.embed": ("embed",),
    "inference.evaluate": ("evaluate", "Evaluation"),
    "inference.fill_mask": ("fill_mask", "Fill", "FilledText"),
    "tasks.classify.task": ("Prediction",),
    "tasks.rerank.task": ("Passage",),
    "tasks.ner.prediction": ("Entity", "Tagged"),
    "tasks.finetuned": ("predict", "evaluate_task"),
    "inference.scorer": ("ScoredText",),
    "inference.score": ("score", "score_pairs", "PairScores"),
    "ops.masked_loss": ("masked_loss", "Targets", "LossSums"),
    "pretrained.saving": ("convert",),
    "pretrained.loading": ("load", "load_finetuned"),
    "training.run": ("TrainResult",),
    "training.train": ("train", "finetune"),
    "vocabulary.extend": ("extend_tokenizer", "Extension"),
    "vocabulary.train": ("train_tokenizer", "TrainedTokenizer"),
}

# It has to happen before anything imports MLX.
_blas.install()


@functools.cache
def _public(module: str, name: str) -> Any:
    """A function is wrapped, so that a failure of the machine, such as its GPU's, leaves it as an MlxMlmError."""
    with _failures_explained():
        value = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    if not inspect.isfunction(value):
        return value
    wrapped = _failures_explained()(value)
    wrapped.__module__ = __name__  # This is where pickle must look for it.
    return wrapped


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return _public(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
