"""Masked language modelling on MLX. The names in ``__all__`` are the public API; each is imported when first used."""

import functools
from inspect import isfunction as _isfunction
from inspect import isgeneratorfunction as _isgeneratorfunction
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.failures import failures_explained as _failures_explained
from mlx_mlm.common.terminal import escape_logs as _escape_logs
from mlx_mlm.ops.cpu import blas as _blas

if TYPE_CHECKING:
    from mlx_mlm.common.cache import CacheUsage, cache_usage, clear_cache
    from mlx_mlm.data.selection import Selection, select
    from mlx_mlm.exporting.export import Exported, export
    from mlx_mlm.indexing.build import Indexed, index
    from mlx_mlm.indexing.search import Hit, SearchIndex, SearchResult, search
    from mlx_mlm.inference.compare import Comparison, compare
    from mlx_mlm.inference.embed import embed, hidden_states, stream_vectors
    from mlx_mlm.inference.evaluate import Evaluation, evaluate
    from mlx_mlm.inference.fill_mask import Fill, FilledText, fill_mask
    from mlx_mlm.inference.generation.text import Generated, NewText, generate, stream_text
    from mlx_mlm.inference.merge import Merged, merge
    from mlx_mlm.inference.score import PairScores, score, score_pairs, stream_scores
    from mlx_mlm.inference.scorer import ScoredText
    from mlx_mlm.model import Model, load, load_finetuned
    from mlx_mlm.objectives.breakdown import Breakdown
    from mlx_mlm.ops.masked_loss import LossSums, Targets, masked_loss
    from mlx_mlm.pretrained.saving import convert
    from mlx_mlm.privacy.audit import Audit, audit
    from mlx_mlm.serving.serve import Server, serve
    from mlx_mlm.tasks.classify.task import Prediction
    from mlx_mlm.tasks.finetuned import TaskMetrics, evaluate_task, predict, stream_predictions, task_of
    from mlx_mlm.tasks.inspection import Inspection, inspect
    from mlx_mlm.tasks.ner.prediction import Entity, Tagged
    from mlx_mlm.tasks.qa.task import Answer
    from mlx_mlm.tasks.relations.prediction import Related, Relation
    from mlx_mlm.tasks.rerank.task import Passage
    from mlx_mlm.training.run import TrainResult
    from mlx_mlm.training.seeds import Spread
    from mlx_mlm.training.train import finetune, train
    from mlx_mlm.uploading.upload import Uploaded, upload
    from mlx_mlm.vocabulary.extend import Extension, extend_tokenizer
    from mlx_mlm.vocabulary.train import TrainedTokenizer, train_tokenizer

__version__ = "0.1.0"
__all__ = [
    "Answer",
    "Audit",
    "Breakdown",
    "CacheUsage",
    "Comparison",
    "Entity",
    "Evaluation",
    "Exported",
    "Extension",
    "Fill",
    "FilledText",
    "Generated",
    "Hit",
    "Indexed",
    "Inspection",
    "LossSums",
    "Merged",
    "MlxMlmError",
    "Model",
    "NewText",
    "PairScores",
    "Passage",
    "Prediction",
    "Related",
    "Relation",
    "ScoredText",
    "SearchIndex",
    "SearchResult",
    "Selection",
    "Server",
    "Spread",
    "Tagged",
    "Targets",
    "TaskMetrics",
    "TrainResult",
    "TrainedTokenizer",
    "Uploaded",
    "audit",
    "cache_usage",
    "clear_cache",
    "compare",
    "convert",
    "embed",
    "evaluate",
    "evaluate_task",
    "export",
    "extend_tokenizer",
    "fill_mask",
    "finetune",
    "generate",
    "hidden_states",
    "index",
    "inspect",
    "load",
    "load_finetuned",
    "masked_loss",
    "merge",
    "predict",
    "score",
    "score_pairs",
    "search",
    "select",
    "serve",
    "stream_predictions",
    "stream_scores",
    "stream_text",
    "stream_vectors",
    "task_of",
    "train",
    "train_tokenizer",
    "upload",
]

_escape_logs()
# This must happen before anything imports MLX.
_blas.install()


def _module_of(name: str) -> ModuleType:
    """Import only the module that defines this public name, so that a first call starts quickly."""
    module: ModuleType
    match name:
        case "load" | "load_finetuned" | "Model":
            from mlx_mlm import model as module
        case "cache_usage" | "clear_cache" | "CacheUsage":
            from mlx_mlm.common import cache as module
        case "compare" | "Comparison":
            from mlx_mlm.inference import compare as module
        case "embed" | "stream_vectors" | "hidden_states":
            from mlx_mlm.inference import embed as module
        case "evaluate" | "Evaluation":
            from mlx_mlm.inference import evaluate as module
        case "fill_mask" | "Fill" | "FilledText":
            from mlx_mlm.inference import fill_mask as module
        case "generate" | "stream_text" | "Generated" | "NewText":
            from mlx_mlm.inference.generation import text as module
        case "score" | "stream_scores" | "score_pairs" | "ScoredText" | "PairScores":
            from mlx_mlm.inference import score as module
        case "index" | "Indexed":
            from mlx_mlm.indexing import build as module
        case "search" | "SearchIndex" | "SearchResult" | "Hit":
            from mlx_mlm.indexing import search as module
        case "merge" | "Merged":
            from mlx_mlm.inference import merge as module
        case "audit" | "Audit":
            from mlx_mlm.privacy import audit as module
        case "masked_loss" | "Targets" | "LossSums":
            from mlx_mlm.ops import masked_loss as module
        case "export" | "Exported":
            from mlx_mlm.exporting import export as module
        case "convert":
            from mlx_mlm.pretrained import saving as module
        case "predict" | "stream_predictions" | "evaluate_task" | "task_of" | "TaskMetrics":
            from mlx_mlm.tasks import finetuned as module
        case "Breakdown":
            from mlx_mlm.objectives import breakdown as module
        case "inspect" | "Inspection":
            from mlx_mlm.tasks import inspection as module
        case "select" | "Selection":
            from mlx_mlm.data import selection as module
        case "Prediction":
            from mlx_mlm.tasks.classify import task as module
        case "Entity" | "Tagged":
            from mlx_mlm.tasks.ner import prediction as module
        case "Answer":
            from mlx_mlm.tasks.qa import task as module
        case "Related" | "Relation":
            from mlx_mlm.tasks.relations import prediction as module
        case "Passage":
            from mlx_mlm.tasks.rerank import task as module
        case "train" | "finetune" | "TrainResult":
            from mlx_mlm.training import train as module
        case "upload" | "Uploaded":
            from mlx_mlm.uploading import upload as module
        case "serve" | "Server":
            from mlx_mlm.serving import serve as module
        case "Spread":
            from mlx_mlm.training import seeds as module
        case "extend_tokenizer" | "Extension":
            from mlx_mlm.vocabulary import extend as module
        case "train_tokenizer" | "TrainedTokenizer":
            from mlx_mlm.vocabulary import train as module
        case _:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return module


@functools.cache
def _public(name: str) -> Any:
    """Functions are wrapped, so that a failure of the machine, such as a GPU error, becomes an MlxMlmError."""
    with _failures_explained():
        value = getattr(_module_of(name), name)
    if not _isfunction(value):
        return value

    @functools.wraps(value)
    def stream(*arguments: Any, **options: Any) -> Any:
        with _failures_explained():
            yield from value(*arguments, **options)

    wrapped = stream if _isgeneratorfunction(value) else _failures_explained()(value)
    wrapped.__module__ = __name__  # pickle looks for it here.
    return wrapped


if not TYPE_CHECKING:  # A type checker that saw this would accept any name.
    __getattr__ = _public


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
