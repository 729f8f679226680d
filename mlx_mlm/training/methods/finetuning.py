"""What every run on labelled examples shares."""

import abc
import functools
import logging
from collections.abc import Iterable, Sequence
from typing import TypeVar

from mlx_mlm.data.labelled.examples import Example, Examples, Labelled
from mlx_mlm.data.labelled.reading import Item, Items, read_splits
from mlx_mlm.data.readers.files import File, Notes
from mlx_mlm.data.rows import RowSource
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.loading import Pretrained, config_of, load_for
from mlx_mlm.pretrained.tasks import labels_in
from mlx_mlm.training.methods.base import Method
from mlx_mlm.training.settings.tasks.base import FinetuneSettings

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=FinetuneSettings)


class Finetuning(Method[S]):
    """The files are read before the model is, since they decide its labels; and only once."""

    head: str  # the task of ``families.base`` that the model is loaded for

    @abc.abstractmethod
    def read_file(self, file: File, notes: Notes) -> Iterable[Item]: ...

    @abc.abstractmethod
    def examples(self, pretrained: Pretrained, items: Sequence[Item], *, training: bool) -> Sequence[Example]: ...

    def read_held_out(self, file: File, notes: Notes) -> Iterable[Item]:
        """A file of ``--valid-data``."""
        return self.read_file(file, notes)

    def group(self, item: Item) -> object:
        """Items that agree in this are held out together, or not at all."""
        return item.texts

    @functools.cached_property
    def items(self) -> Items:
        settings = self.settings
        return read_splits(
            settings.data, settings.valid_data, settings.valid_fraction, self.read_file, self.group, self.read_held_out
        )

    def trained_model(self) -> Pretrained:
        """To be evaluated as it is, in place of the starting model."""
        return load_for(self.settings.model, self.head)

    def load(self, labels: Sequence[str] | None = None) -> Pretrained:
        """A model that was trained for this task on all these ``labels`` keeps its head, and the order of its own."""
        settings, task = self.settings, self.head
        config, keys = config_of(settings.model)
        if labels and FAMILIES[config.model_type].task_named(keys) == task and isinstance(keys.get("id2label"), dict):
            own = labels_in(keys)
            if set(labels) <= set(own) or len(labels) == len(own) == 1:
                labels = own
                logger.info("%s has these labels already, so its classifier is trained further.", settings.model)
        return load_for(
            settings.model, task, labels=labels, training=True, seed=settings.seed, dropout=settings.dropout
        )

    def read(self, pretrained: Pretrained) -> Labelled:
        _, train, valid = self.items
        held_out = self.examples(pretrained, valid, training=False) if valid else None  # the likelier to be refused
        return Labelled(
            Examples(self.examples(pretrained, train, training=True), pretrained.tokenizer),
            Examples(held_out, pretrained.tokenizer) if held_out else None,
            self.labels_of(pretrained),
        )

    def labels_of(self, pretrained: Pretrained) -> tuple[str, ...]:
        return pretrained.labels if "classifier" in pretrained.model else ()

    def rows(self, pretrained: Pretrained, texts: Examples, *, training: bool) -> RowSource:
        return texts
