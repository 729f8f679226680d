"""``finetune classify``."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Sequence
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.labelled import classes
from mlx_mlm.data.labelled.examples import Example, Labelled
from mlx_mlm.data.labelled.pieces import PieceEncoder
from mlx_mlm.data.labelled.reading import Item, Items
from mlx_mlm.data.readers.files import File, Notes
from mlx_mlm.objectives.base import Objective
from mlx_mlm.objectives.classification import ManyLabels, OneLabel, Regression, Scoring
from mlx_mlm.pretrained.families.base import SEQUENCE
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.training.methods.base import Wording
from mlx_mlm.training.methods.finetuning import Finetuning
from mlx_mlm.training.settings.tasks.classify import ClassifySettings

logger = logging.getLogger(__name__)

# Each problem's objective, and its name in config.json.
_PROBLEMS: dict[str, tuple[type[Scoring], str]] = {
    classes.SINGLE: (OneLabel, "single_label_classification"),
    classes.MULTIPLE: (ManyLabels, "multi_label_classification"),
    classes.REGRESSION: (Regression, "regression"),
}


class Classify(Finetuning[ClassifySettings]):
    head = SEQUENCE
    wording = Wording(
        name="fine-tuning as a classifier",
        pipeline_tag="text-classification",
        python=(
            "from transformers import pipeline",
            "",
            'classify = pipeline("text-classification", model="path/to/this/folder")',
        ),
        command="mlx-mlm predict --model {} 'A text to label.'",
        text="example",
        row="example",
        best="the best held-out score",
    )

    def read_file(self, file: File, notes: Notes) -> Iterable[Item]:
        return classes.labelled_texts(file, notes, self.settings)

    @functools.cached_property
    def problem(self) -> str:
        return self.settings.problem or classes.problem_of(self.items.given)

    def starting_model(self) -> Pretrained:
        if self.problem == classes.REGRESSION and self.settings.label_smoothing:
            raise MlxMlmError("--label-smoothing is for classes, and these labels are numbers. Leave it out.")
        if not self.settings.problem and (doubt := classes.doubt_about(self.items.given, self.problem)):
            logger.warning(doubt)
        numbers = self.problem == classes.REGRESSION
        pretrained = self.load(("score",) if numbers else classes.labels_of(self.items.given, self.problem))
        pretrained.config_keys["problem_type"] = _PROBLEMS[self.problem][1]
        return pretrained

    def trained_model(self) -> Pretrained:
        pretrained = super().trained_model()
        named = {name: problem for problem, (_, name) in _PROBLEMS.items()}
        usual = classes.REGRESSION if len(pretrained.labels) == 1 else classes.SINGLE
        self.problem = named.get(str(pretrained.config_keys.get("problem_type")), usual)
        if self.problem != classes.REGRESSION:
            items = list(classes.Numbering(pretrained.labels).named(self.items.valid, self.problem))
            self.items = Items(items, [], items)
        return pretrained

    def resolved(self, pretrained: Pretrained) -> ClassifySettings:
        self.numbering = classes.Numbering(pretrained.labels)
        if len(self.items.given[0].texts) > 1:
            self.wording = self.wording._replace(command="mlx-mlm predict --model {} 'One text.' --pair 'Another.'")
        return dataclasses.replace(self.settings, problem=self.problem)

    def examples(self, pretrained: Pretrained, items: Sequence[Item], *, training: bool) -> list[Example]:
        assert self.settings.max_seq_length
        first, encode = self.items.given[0], PieceEncoder(pretrained.tokenizer, self.settings.max_seq_length)
        if odd := next((item for item in items if len(item.texts) != len(first.texts)), None):
            raise odd.error(
                f"this row has {counted(len(odd.texts), 'text')}, and those of {first.file.name} have "
                f"{len(first.texts)}. Give the files the same columns."
            )
        targets = [self._target(item) for item in items]
        pieces = encode([item.texts for item in items])
        encode.warn()
        return [Example((piece,), target) for piece, target in zip(pieces, targets, strict=True)]

    def _target(self, item: Item) -> Any:
        if self.problem == classes.REGRESSION:
            return classes.number_of(item)
        found = sorted({self.numbering(item, name) for name in classes.names_of(item, self.problem)})
        return found[0] if self.problem == classes.SINGLE else found

    def objective(self, pretrained: Pretrained, data: Labelled) -> Objective:
        return _PROBLEMS[self.problem][0](pretrained.model, self.settings.label_smoothing)

    def describe(self) -> str:
        if self.problem == classes.REGRESSION:
            return "predicting a number"
        return f"choosing {'one' if self.problem == classes.SINGLE else 'any'} of {len(self.numbering.labels):,} labels"


METHOD = Classify
