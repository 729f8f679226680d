"""Masked language modelling with a ``--teacher``."""

import dataclasses
import itertools

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.corpus import Corpus
from mlx_mlm.objectives.base import Objective
from mlx_mlm.objectives.distillation import TEACHER_WEIGHT, TEMPERATURE, Distillation
from mlx_mlm.pretrained.loading import Pretrained, load
from mlx_mlm.pretrained.new_models import layer_subset, spread
from mlx_mlm.training.methods.companions import check_companion
from mlx_mlm.training.methods.masked_lm import MaskedLMMethod
from mlx_mlm.training.settings import TrainSettings


def chosen_layers(text: str, depth: int) -> list[int]:
    """The layers that ``--student-layers`` names, of a teacher with ``depth``."""
    numbers = [int(part) for part in text.split(",")]
    if len(numbers) == 1:
        if not 1 <= numbers[0] <= depth:
            raise MlxMlmError(f"--student-layers is {text}, and the teacher has {depth}. Choose from 1 to {depth}.")
        return spread(numbers[0], depth)
    if any(first >= second for first, second in itertools.pairwise([*numbers, depth])):
        raise MlxMlmError(
            f"--student-layers is {text}, and the teacher's layers are 0 to {depth - 1}. "
            "List some of those, each once and in order."
        )
    return numbers


class DistillationMethod(MaskedLMMethod):
    wording = MaskedLMMethod.wording._replace(name="distillation")

    def _teacher(self) -> Pretrained:
        """As it is stored, in 16 bits or quantised."""
        if "teacher" not in self.companions:
            self.companions["teacher"] = load(str(self.settings.teacher))
        return self.companions["teacher"]

    def _layers(self) -> list[int]:
        return chosen_layers(str(self.settings.student_layers), self._teacher().config.num_hidden_layers)

    def starting_model(self) -> Pretrained:
        if not self.settings.student_layers:
            return super().starting_model()
        self.settings.check_architecture(self._teacher().config.model_type)
        chosen = self._layers()
        return layer_subset(super().starting_model(), chosen, self.settings.dropout)

    def resolved(self, pretrained: Pretrained) -> TrainSettings:
        settings = super().resolved(pretrained)
        length = check_companion(settings, "teacher", pretrained)
        depths = pretrained.config.num_hidden_layers, self._teacher().config.num_hidden_layers
        if settings.student_layers:
            self.wording = self.wording._replace(name="distillation into {} of its {} layers".format(*depths))
        return dataclasses.replace(
            settings,
            max_seq_length=length,
            teacher_weight=TEACHER_WEIGHT if settings.teacher_weight is None else settings.teacher_weight,
            temperature=settings.temperature or TEMPERATURE,
        )

    def objective(self, pretrained: Pretrained, data: Corpus) -> Objective:
        settings = self.settings
        assert settings.teacher_weight is not None and settings.temperature
        return Distillation(
            pretrained.model,
            self._teacher().model,
            pretrained.tokenizer,
            share=settings.teacher_weight,
            temperature=settings.temperature,
            hidden_weight=settings.hidden_weight or 0.0,
            seed=settings.seed + 2,
            **self.masking(pretrained.tokenizer, data),
        )

    def describe(self) -> str:
        settings = self.settings
        if not settings.student_layers:
            return f"{super().describe()}, taught by {settings.teacher}"
        return f"{super().describe()}, teaching a copy with the layers {self._layers()}"


METHOD = DistillationMethod
