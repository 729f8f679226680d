"""The model that a run starts from."""

from pathlib import Path

from mlx_mlm.pretrained.loading import Pretrained, load
from mlx_mlm.training.settings import TrainSettings


def starting_model(settings: TrainSettings) -> Pretrained:
    return load(settings.model, training=True, seed=settings.seed, dropout=settings.dropout)


def may_have_changed(settings: TrainSettings) -> bool:
    """Whether the same settings could now lead to another starting model, so that resuming should look."""
    return Path(settings.model).expanduser().is_dir()
