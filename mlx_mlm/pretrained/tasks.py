"""Building a model for a task, and a classifier's labels as config.json holds them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import RELATIONS_KEY, TAGGER_KEY
from mlx_mlm.models.classifier import Classifier
from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.pretrained.config_files import with_dropout
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import BadValue, Keys, checked

MAX_LABELS = 100_000
_LABEL_KEYS = (
    *("id2label", "label2id", "num_labels", "_num_labels", "problem_type", "finetuning_task"),
    *(TAGGER_KEY, RELATIONS_KEY),  # They are about the data of that classifier.
)


def labels_in(keys: Keys) -> tuple[str, ...]:
    """A classifier's labels, in the order of its outputs."""
    named = keys.get("id2label")
    if not named:
        count = checked("num_labels", keys.get("num_labels") or 2, int)
        if count > MAX_LABELS:
            raise BadValue("num_labels", count, f"at most {MAX_LABELS:,}")
        return tuple(f"LABEL_{index}" for index in range(count))
    if not isinstance(named, dict) or named.keys() != set(map(str, range(len(named)))):
        raise BadValue("id2label", named, 'an object with the keys "0", "1" and so on')
    return tuple(str(named[str(index)]) for index in range(len(named)))


def with_labels(keys: Keys, labels: Sequence[str]) -> dict[str, Any]:
    """The keys of a config.json, with the label keys of any earlier classifier replaced."""
    kept = {key: value for key, value in keys.items() if key not in _LABEL_KEYS}
    if not labels:
        return kept
    return kept | {
        "id2label": {str(index): label for index, label in enumerate(labels)},
        "label2id": {label: index for index, label in enumerate(labels)},
    }


def build(config: EncoderConfig, task: str, keys: Keys, dropout: float | None = None) -> MaskedLM:
    """A model of zeros. ``keys`` are those of its config.json, and ``dropout`` replaces every rate."""
    family = FAMILIES[config.model_type]
    if not family.has_head(task):
        supported = ", ".join(name for name, other in FAMILIES.items() if other.has_head(task))
        raise MlxMlmError(f"A {config.model_type} model cannot be used for {task}. Choose one of type {supported}.")
    head = family.head(task)
    model = family.model(with_dropout(config, dropout))
    if not head.predicts_tokens:
        del model["head"]
    if head.classifier:
        try:
            shape, outputs = head.classifier(config, keys), head.outputs or len(labels_in(keys))
        except BadValue as error:
            raise MlxMlmError(f"In config.json, {error}. Correct it, or choose another checkpoint.") from None
        if dropout is not None:  # Only where the family has dropout.
            rates: dict[str, Any] = {name: dropout for name in ("input_dropout", "dropout") if getattr(shape, name)}
            shape = dataclasses.replace(shape, **rates)
        model.classifier = Classifier(shape, config.hidden_size, outputs, config.initializer_range)
    return model
