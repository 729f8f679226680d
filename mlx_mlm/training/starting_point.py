"""The model that a run starts from."""

from pathlib import Path

from mlx_mlm.pretrained.loading import Pretrained, load
from mlx_mlm.training.scratch import scratch_model
from mlx_mlm.training.settings import TrainSettings


def starting_model(settings: TrainSettings) -> Pretrained:
    if settings.model is None:
        return scratch_model(settings)
    return load(settings.model, training=True, seed=settings.seed, dropout=settings.dropout)


def may_have_changed(settings: TrainSettings) -> bool:
    """Whether the same settings could now lead to another starting model, so that resuming should look.

    A run from scratch goes on with the shape and the tokenizer in its checkpoint, and never makes them again.
    """
    return settings.model is not None and Path(settings.model).expanduser().is_dir()
