"""Interpolate two models, with a given weight or with the one that does best on held-out text."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlx_mlm import keywords
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.outputs import checked_folder, expanded, is_same
from mlx_mlm.common.settings import PathLike
from mlx_mlm.data.corpus import load_documents
from mlx_mlm.data.sources import check_sources
from mlx_mlm.inference.compare import tokenizer_difference
from mlx_mlm.inference.evaluate import evaluate_documents
from mlx_mlm.inference.settings import MergeSettings
from mlx_mlm.keywords import Unpack
from mlx_mlm.pretrained.companion_files import with_sentence_files
from mlx_mlm.pretrained.interpolation import Interpolation
from mlx_mlm.pretrained.loading import Pretrained, load_for
from mlx_mlm.pretrained.matrices import make_plain, quantization_of
from mlx_mlm.pretrained.model_folder import writing_model
from mlx_mlm.pretrained.saving import save

logger = logging.getLogger(__name__)

DEFAULT_WEIGHT = 0.5
WEIGHTS_TRIED = tuple(tenths / 10 for tenths in range(11))


@dataclass(frozen=True)
class Candidate:
    """``losses`` has one for each source of ``data``, and ``loss`` is their mean."""

    weight: float
    loss: float
    losses: list[float]


@dataclass(frozen=True)
class Merged:
    """``weight`` is the second model's share. Without ``data``, there are no ``candidates``."""

    output: Path
    weight: float
    data: tuple[str, ...]
    candidates: list[Candidate]


def merge(first: PathLike, second: PathLike, **options: Unpack[keywords.Merge]) -> Merged:
    """Write ``(1 - weight) * first + weight * second`` to ``output``, in the layout of transformers.

    Each model is a Hub id or a folder. With ``data`` and no ``weight``, the weight of the lowest loss is chosen.
    The options are the flags of ``mlx-mlm merge``, with underscores.
    """
    settings = MergeSettings.build(options)
    if settings.data:
        check_sources(settings.data)
    names = settings.locate_each(first, second)
    folder = checked_folder(settings.output)
    if any(is_same(folder, expanded(name)) for name in names):
        raise MlxMlmError(f"{folder} is one of the models to merge. Choose another --output.")
    with writing_model(folder, overwrite=settings.overwrite, models=names, data=settings.data) as staging:
        models = Interpolation(*map(_loaded, names))
        if difference := tokenizer_difference(models.first.tokenizer, models.second.tokenizer):
            raise models.error(f"have {difference}")
        weight = DEFAULT_WEIGHT if settings.weight is None else settings.weight
        candidates = []
        if settings.data:
            candidates = _measured(models, WEIGHTS_TRIED if settings.weight is None else [weight], settings)
            weight = min(candidates, key=lambda candidate: candidate.loss).weight
        save(models.at(weight), staging)
    return Merged(folder, weight, settings.data, candidates)


def _loaded(name: PathLike) -> Pretrained:
    pretrained = load_for(name, None, whole=True)
    if quantization_of(pretrained.model):
        logger.warning("%s is quantised, and the result keeps that error. Use the original.", pretrained.name)
    make_plain(pretrained.model)
    return with_sentence_files(pretrained)


def _measured(models: Interpolation, weights: Sequence[float], settings: MergeSettings) -> list[Candidate]:
    """The masks depend only on the text, so every weight gets the same ones."""
    main = models.main
    if "head" not in main.model:
        raise MlxMlmError(
            f"--data measures the loss on masked tokens, and {main.name} has no masked-LM head. "
            "Leave it out and give --weight; `mlx-mlm eval` measures the result."
        )
    length = settings.row_length(main.config.max_length)
    corpora = [load_documents([source], main.tokenizer, settings) for source in settings.data]
    candidates = []
    for weight in weights:
        model = models.at(weight)
        losses = [evaluate_documents(model, documents, length, settings.batch_size).loss for documents in corpora]
        candidates.append(Candidate(weight, statistics.fmean(losses), losses))
        if len(weights) > 1:
            logger.info("Measured %d of %d weights.", len(candidates), len(weights))
    return candidates
