"""Which of a model's parameters are trained, and how such a model is stored."""

from pathlib import Path

from mlx_mlm.pretrained.loading import Pretrained, load
from mlx_mlm.pretrained.saving import MODEL_FILES, save
from mlx_mlm.training.settings import TrainSettings

RESULT_FILES = MODEL_FILES  # all that save_result may write, relative to the run folder


def adapted(pretrained: Pretrained, settings: TrainSettings) -> Pretrained:
    """The starting model, made ready to train."""
    return pretrained


def save_snapshot(pretrained: Pretrained, folder: Path) -> None:
    """Write a checkpoint's model, as files directly in ``folder``."""
    save(pretrained, folder)


def load_snapshot(folder: Path, settings: TrainSettings) -> Pretrained:
    """The model as it was when :func:`save_snapshot` wrote it, ready to train."""
    return load(folder, training=True, dropout=settings.dropout)


def save_result(pretrained: Pretrained, folder: Path, settings: TrainSettings) -> None:
    save(pretrained, folder)
