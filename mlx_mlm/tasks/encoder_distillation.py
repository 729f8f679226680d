"""Distillation of an encoder's inner values, on text without masks: TinyBERT (Jiao et al. 2020) and MiniLM v2
(Wang et al. 2021). Neither model needs a masked-LM head.

Queries, keys and values are computed again from a layer's input, so the attention op records nothing.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.corpus import Corpus
from mlx_mlm.data.packing import PADDING, Rows
from mlx_mlm.models.config import Ability, EncoderConfig
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import Linear, MaskedLM, initialize
from mlx_mlm.objectives.base import Batch, Draw, Objective, Pass
from mlx_mlm.ops.pair_loss import divergence, pair_loss, score_bytes, squared_error
from mlx_mlm.pretrained.families import require
from mlx_mlm.pretrained.families.base import ENCODER
from mlx_mlm.pretrained.loading import Pretrained, config_of, load_for, named_parameters
from mlx_mlm.tasks.base import encoder_wording
from mlx_mlm.tasks.distillation import DistillationTask, matched_depths
from mlx_mlm.tasks.mlm import check_companion
from mlx_mlm.tasks.scratch import scratch_model
from mlx_mlm.tasks.train_settings import TrainSettings

RELATION_HEADS = 48  # as published for teachers of base size
SMALLEST_HEAD = 8  # in the student, by default. It is that of the published students of width 384.


class _Imitation(Objective):
    """``teacher`` has the student's token ids, and is never changed. The arrays are inputs, and which are real."""

    def __init__(self, student: MaskedLM, teacher: MaskedLM, extras: nn.Module | None = None) -> None:
        super().__init__(student, extras)
        self.teacher = teacher
        teacher.freeze()
        teacher.compute_in(student.dtype)
        self.other_memory = {"teacher": sum(array.nbytes for array in named_parameters(teacher).values())}

    def counts(self, tokens: int, pairs: int) -> dict[str, int]:
        return dict.fromkeys(self.weights, tokens)

    def batch(self, rows: Rows, draw: Draw | None) -> Batch:
        inputs, real = Inputs.of(rows.ids, rows.documents), rows.documents != PADDING
        if draw is not None:
            inputs = inputs._replace(noise=mx.array(draw.noise(rows.keys).reshape(-1)))
        sizes = [np.unique(numbers[numbers != PADDING], return_counts=True)[1] for numbers in rows.documents]
        tokens, pairs = int(real.sum()), int(np.square(np.concatenate(sizes)).sum())
        return Batch((inputs, mx.array(real.reshape(-1))), self.counts(tokens, pairs), tokens)

    def metrics(self, sums: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        losses = {f"{name}_loss": sums[name] / counts[name] for name in self.weights}
        return {"loss": sum(losses.values()), **(losses if len(losses) > 1 else {})}

    def _passes(self, inputs: Inputs, heads: int, ours: int, theirs: int) -> list[Pass]:
        """The losses keep ``ours`` numbers for each token on the student's side, and ``theirs`` on the teacher's."""
        student, teacher = Pass.of(self.encoder, inputs), Pass.of(self.teacher, inputs)
        return [
            student._replace(extra=(4 * ours + score_bytes(inputs.layout.length, heads)) * student.tokens),
            teacher._replace(extra=4 * theirs * student.tokens, selected=0),  # It keeps nothing for a backward pass.
        ]


class TinyBert(_Imitation):
    """The models have equally many heads. ``seed`` initialises the projection, which is needed if widths differ."""

    def __init__(self, student: MaskedLM, teacher: MaskedLM, seed: int = 0) -> None:
        width, wanted = student.config.hidden_size, teacher.config.hidden_size
        projection = None
        if width != wanted:
            projection = Linear(width, wanted, bias=True, std=student.config.initializer_range)
            initialize(projection, seed)
            mx.eval(projection.parameters())
        super().__init__(student, teacher, projection)
        self.weights = {"embedding": 1.0, "hidden": 1.0, "attention": 1.0}
        self.depths = matched_depths(len(student.stack()), len(teacher.stack()))
        self.heads = student.config.num_attention_heads * len(student.stack())  # All layers are compared at once.

    def counts(self, tokens: int, pairs: int) -> dict[str, int]:
        return super().counts(tokens, pairs) | {"attention": pairs}

    @staticmethod
    def _values(model: MaskedLM, inputs: Inputs, depths: list[int]) -> tuple[list[mx.array], list[mx.array]]:
        """The states at ``depths``; and the queries and the keys of those layers, each side by side."""
        states, stack = list(model.states(inputs)), model.stack()
        queries, keys, _ = zip(*(stack[d - 1].projections(states[d - 1], inputs) for d in depths[1:]), strict=True)
        return [states[depth] for depth in depths], [mx.concatenate(list(each), axis=1) for each in (queries, keys)]

    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        inputs, real = arrays
        states, ours = self._values(self.encoder, inputs, list(range(len(self.depths))))
        wanted, theirs = self._values(self.teacher, inputs._replace(noise=None), self.depths)
        errors = []
        for x, target in zip(states, wanted, strict=True):
            difference = (x if self.extras is None else self.extras(x)) - target
            errors.append(mx.square(difference * real[:, None]).sum() / target.shape[1])
        # Its mean over the heads of all layers, times the layers, is the sum of each layer's mean.
        attention = pair_loss(squared_error, ours, theirs, inputs.layout, real, self.heads) * len(errors[1:])
        return {"embedding": errors[0], "hidden": mx.stack(errors[1:]).sum(), "attention": attention}

    def passes(self, arrays: Any) -> list[Pass]:
        student, teacher, layers = self.encoder.config, self.teacher.config, len(self.depths) - 1
        # Queries and keys exist apart and joined, and the student's have gradients, in blocks and joined.
        # Each depth has the projected state, the teacher's, and their difference.
        theirs = 4 * layers * teacher.attention_width + 3 * len(self.depths) * teacher.hidden_size
        return self._passes(arrays[0], self.heads, 8 * layers * student.attention_width, theirs)


class MiniLM(_Imitation):
    """The student's last layer follows the teacher's layer ``layer``, from 0. ``heads`` divides both their widths."""

    def __init__(self, student: MaskedLM, teacher: MaskedLM, layer: int, heads: int) -> None:
        super().__init__(student, teacher)
        self.weights = {"relation": 1.0}
        self.layer, self.heads = layer, 3 * heads  # Queries, keys and values are compared at once.

    @staticmethod
    def _values(model: MaskedLM, inputs: Inputs, layer: int) -> list[mx.array]:
        """A layer's queries, keys and values, side by side. Nothing after them is computed."""
        (x,) = itertools.islice(model.states(inputs), layer, layer + 1)
        return [mx.concatenate(model.stack()[layer].projections(x, inputs), axis=1)]

    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        inputs, real = arrays
        ours = self._values(self.encoder, inputs, len(self.encoder.stack()) - 1)
        theirs = self._values(self.teacher, inputs._replace(noise=None), self.layer)
        return {"relation": 3 * pair_loss(divergence, ours, theirs, inputs.layout, real, self.heads)}

    def passes(self, arrays: Any) -> list[Pass]:
        # The three exist apart and joined. The student's have two gradients, each in blocks and joined.
        ours, theirs = 18 * self.encoder.config.attention_width, 6 * self.teacher.config.attention_width
        return self._passes(arrays[0], self.heads, ours, theirs)


class _ImitationTask(DistillationTask):
    fills_masks = False
    wording = encoder_wording(
        name="distillation",
        held_out=", with nothing masked. The loss is the difference from the teacher",
    )

    def head_options(self, config: EncoderConfig) -> Mapping[str, Any]:
        return {"task": ENCODER}

    def _teacher(self) -> Pretrained:
        if "teacher" not in self.companions:
            self.companions["teacher"] = load_for(str(self.settings.teacher), ENCODER)
        return self.companions["teacher"]

    def _for_shapes(self, student: EncoderConfig, teacher: EncoderConfig) -> dict[str, int]:
        """Refuse models that cannot be compared. Returns the settings that follow from their shapes."""
        raise NotImplementedError

    def resolved(self, pretrained: Pretrained) -> TrainSettings:
        settings = self.settings
        if self.masker is not None:
            raise MlxMlmError(f"objective={settings.objective!r} masks nothing, so it takes no masker=. Leave it out.")
        length = check_companion(settings, "teacher", pretrained)
        chosen: dict[str, Any] = self._for_shapes(pretrained.config, config_of(str(settings.teacher))[0])
        self._teacher()  # A run records its companions after this method.
        return dataclasses.replace(settings, max_seq_length=length, **chosen)


class TinyBertTask(_ImitationTask):
    wording = _ImitationTask.wording._replace(name="distillation of states and attention scores (TinyBERT)")

    def starting_model(self) -> Pretrained:
        settings = self.settings
        if not settings.from_scratch:
            return super().starting_model()
        return scratch_model(settings, self.head_options, config_of(str(settings.teacher))[0].num_attention_heads)

    def _for_shapes(self, student: EncoderConfig, teacher: EncoderConfig) -> dict[str, int]:
        settings, advice = self.settings, "Or use --objective minilm."
        require(Ability.PLAIN_SCORES, teacher.model_type, f"--teacher {settings.teacher}", advice)
        ours, theirs = student.num_attention_heads, teacher.num_attention_heads
        if ours != theirs:
            raise MlxMlmError(
                f"--objective tinybert compares attention head by head, but the student has {ours} heads and the "
                f'teacher {theirs}. Give --from-scratch a config.json with "num_attention_heads": {theirs}. {advice}'
            )
        return {}

    def objective(self, pretrained: Pretrained, data: Corpus) -> Objective:
        return TinyBert(pretrained.model, self._teacher().model, self.settings.seed + 2)

    def describe(self) -> str:
        return f"matching the states and attention scores of {self.settings.teacher}"


class MiniLMTask(_ImitationTask):
    wording = _ImitationTask.wording._replace(name="distillation of attention relations (MiniLM)")

    def _for_shapes(self, student: EncoderConfig, teacher: EncoderConfig) -> dict[str, int]:
        settings, last = self.settings, teacher.num_hidden_layers - 1
        layer = last if settings.teacher_layer is None else settings.teacher_layer
        if layer > last:
            raise MlxMlmError(f"--teacher-layer is {layer}, and the teacher's layers are 0 to {last}. Lower it.")
        ours, theirs = student.attention_width, teacher.attention_width
        common = math.gcd(ours, theirs)
        possible = [count for count in range(1, common + 1) if common % count == 0]
        most = max(1, min(RELATION_HEADS, ours // SMALLEST_HEAD))
        heads = settings.relation_heads or max(count for count in possible if count <= most)
        if heads not in possible:
            raise MlxMlmError(
                f"--relation-heads is {heads}, and must divide the width of attention in both models, {ours} and "
                f"{theirs}. Choose from {', '.join(map(str, possible))}."
            )
        return {"teacher_layer": layer, "relation_heads": heads}

    def objective(self, pretrained: Pretrained, data: Corpus) -> Objective:
        layer, heads = self.settings.teacher_layer, self.settings.relation_heads
        assert layer is not None and heads
        return MiniLM(pretrained.model, self._teacher().model, layer, heads)

    def describe(self) -> str:
        settings = self.settings
        return (
            f"matching {settings.relation_heads} relation heads of layer {settings.teacher_layer} of {settings.teacher}"
        )
