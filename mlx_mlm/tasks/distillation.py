"""Distillation: masked language modelling that also matches a teacher's predictions and hidden states."""

import dataclasses
import itertools
from collections.abc import Collection
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.corpus import Corpus
from mlx_mlm.data.packing import PADDING, Rows
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import Linear, MaskedLM, initialize, selected
from mlx_mlm.objectives.base import Batch, Draw, Objective, Pass
from mlx_mlm.objectives.mlm import MaskedLanguageModelling, gradients_for
from mlx_mlm.ops.layer_norm import layer_norm
from mlx_mlm.ops.teacher_loss import Logits, Mixture, teacher_bytes, teacher_loss
from mlx_mlm.pretrained.loading import Pretrained, load
from mlx_mlm.pretrained.new_models import layer_subset, spread
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.tasks.mlm import MaskedLMTask, check_companion
from mlx_mlm.tasks.train_settings import TrainSettings

TEACHER_WEIGHT, TEMPERATURE = 0.7, 1.0
NORM_EPS = 1e-5
_ABSENT_LOGIT = -1e9  # the logit of a token that the teacher has no row for


def matched_depths(student: int, teacher: int) -> list[int]:
    """For the student's embeddings and each of its layers, the depth in the teacher that it should match."""
    return [-(-depth * teacher // student) for depth in range(student + 1)]


def _states(model: MaskedLM, inputs: Inputs, depths: Collection[int]) -> dict[int, mx.array]:
    last = len(model.stack())
    states = enumerate(model.states(inputs.whole()))
    return {depth: model.finish(x) if depth == last else x for depth, x in states if depth in depths}


def _standardised(x: mx.array) -> mx.array:
    return layer_norm(x, mx.ones(x.shape[1:]), None, NORM_EPS)


class Distillation(MaskedLanguageModelling):
    """``teacher`` has the student's token ids, and is never changed. ``seed`` initialises the projection, if any."""

    def __init__(
        self,
        student: MaskedLM,
        teacher: MaskedLM,
        tokenizer: Tokenizer,
        *,
        share: float = TEACHER_WEIGHT,
        temperature: float = TEMPERATURE,
        hidden_weight: float = 0.0,
        seed: int = 0,
        **masking: Any,
    ) -> None:
        width, wanted = student.config.hidden_size, teacher.config.hidden_size
        self.projection: nn.Module | None = None
        if hidden_weight and width != wanted:
            self.projection = Linear(width, wanted, bias=True, std=width**-0.5)
            initialize(self.projection, seed)
            mx.eval(self.projection.parameters())
        super().__init__(student, tokenizer, extras=self.projection, **masking)
        self.teacher = teacher
        self.mixture = Mixture(share, temperature)
        self.weights = {"tokens": 1.0} | ({"hidden": hidden_weight} if hidden_weight else {})
        self.depths = matched_depths(len(student.stack()), len(teacher.stack())) if hidden_weight else []
        teacher.freeze()
        teacher.compute_in(student.dtype)
        self.output = self._output_layer(student.config.vocab_size)
        mx.eval(self.output)
        held = {id(array): array for array in (*dict(tree_flatten(teacher.parameters())).values(), *self.output)}
        self.other_memory = {"teacher": sum(array.nbytes for array in held.values())}

    def _output_layer(self, size: int) -> list[mx.array]:
        """The teacher's matrix and bias, with ``size`` rows: two tables for one vocabulary may differ in padding."""
        matrix, bias = self.teacher.vocabulary()
        bias = mx.zeros(len(matrix)) if bias is None else bias.astype(mx.float32)
        if (missing := size - len(matrix)) > 0:
            return [mx.pad(matrix, [(0, missing), (0, 0)]), mx.pad(bias, (0, missing), constant_values=_ABSENT_LOGIT)]
        return [matrix[:size], bias[:size]] if missing else [matrix, bias]

    def batch(self, rows: Rows, draw: Draw | None) -> Batch:
        (inputs, targets), counts, tokens = super().batch(rows, draw)
        if not self.depths:
            return Batch((inputs, targets, None), {"tokens": counts["mlm"]}, tokens)
        copies = inputs.layout.rows // len(rows)
        real = mx.array(np.tile(rows.documents.reshape(-1) != PADDING, copies).astype(np.float32))
        return Batch((inputs, targets, real), {"tokens": counts["mlm"], "hidden": copies * tokens}, tokens)

    def _with_states(self, inputs: Inputs, real: mx.array) -> tuple[list[mx.array], mx.array]:
        """Both models' last states at the targets; and over all tokens, the sum of the mean squared difference.

        States are standardised first, because in a pre-norm model they grow about 1,000 times with depth.
        """
        student = _states(self.encoder, inputs, range(len(self.depths)))
        teacher = _states(self.teacher, inputs._replace(noise=None), self.depths)
        errors = mx.zeros_like(real)
        for depth, x in student.items():
            x = x if self.projection is None else self.projection(x)
            errors += mx.square(_standardised(x) - _standardised(teacher[self.depths[depth]])).mean(axis=1)
        return [selected(states[max(states)], inputs) for states in (student, teacher)], (errors * real).sum() / len(
            student
        )

    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        inputs, targets, real = arrays
        student = self.encoder
        teacher = self.teacher
        hidden_sums = {}
        if self.depths:
            (student_states, teacher_states), hidden_sums["hidden"] = self._with_states(inputs, real)
        else:
            student_states = student(inputs)
            teacher_states = teacher(inputs._replace(noise=None))
        gradients = gradients_for(student, training=training)
        sums = teacher_loss(
            Logits(student.head(student_states).astype(student.dtype), *student.vocabulary()),
            Logits(teacher.head(teacher_states).astype(teacher.dtype), *self.output),
            targets,
            self.mixture._replace(label_smoothing=self.label_smoothing if training else 0.0),
            gradients=gradients,
        )
        return hidden_sums | dict(zip(("tokens", "mlm", "teacher", "correct", "agreeing"), sums, strict=True))

    def metrics(self, sums: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        targets = max(1, counts.get("tokens", 0))
        hidden = {"hidden_loss": sums["hidden"] / counts["hidden"]} if self.depths else {}
        return {
            "loss": sums["tokens"] / targets + sum(self.weights["hidden"] * value for value in hidden.values()),
            "mlm_loss": sums["mlm"] / targets,
            "teacher_loss": sums["teacher"] / targets,
            **hidden,
            "accuracy": sums["correct"] / targets,
            "agreement": sums["agreeing"] / targets,
        }

    def passes(self, arrays: Any) -> list[Pass]:
        inputs, targets, _ = arrays
        inputs = inputs.whole() if self.depths else inputs
        config = self.encoder.config
        student = Pass.of(self.encoder, inputs, targets.ids.size)
        # For each depth: the projected state, the teacher's, and their difference.
        states = 3 * 4 * len(self.depths) * student.tokens * self.teacher.config.hidden_size
        extra = states + teacher_bytes(student.predicted, config.vocab_size, config.output_width)
        # The teacher keeps nothing for a backward pass.
        return [student._replace(extra=extra), Pass.of(self.teacher, inputs, 0)._replace(selected=0)]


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


class DistillationTask(MaskedLMTask):
    wording = MaskedLMTask.wording._replace(name="distillation")

    def _teacher(self) -> Pretrained:
        """The teacher keeps its stored dtype, and stays quantised if it is."""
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
