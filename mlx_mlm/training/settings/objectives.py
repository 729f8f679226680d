"""Settings that choose the training signal, and which combinations are possible."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import setting
from mlx_mlm.data.masking_options import STRATEGIES, MaskingOptions
from mlx_mlm.training.settings.presets import ARCHITECTURES

ENCODERS = tuple(name for name in ARCHITECTURES if name != "t5")
_ONLY_MASKS = {"mask_share": 1.0, "random_share": 0.0}


@dataclass(frozen=True)
class Rules:
    """What an objective goes with. The first architecture is that of a model from scratch, unless one is named."""

    architectures: tuple[str, ...] = ENCODERS
    maskings: tuple[str, ...] = STRATEGIES
    own: tuple[str, ...] = ()  # settings that mean nothing to any other objective
    defaults: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)  # settings that can have no other value


OBJECTIVES = {
    "mlm": Rules(own=("predict_rate", "sentence_task", "teacher")),
    "electra": Rules(
        architectures=("electra", *(name for name in ENCODERS if name != "electra")),
        own=("generator", "generator_size", "embedding_sharing", "discriminator_weight"),
        defaults={"mask_rate": 0.15, "mask_share": 0.85, "random_share": 0.0},
    ),
    "mae-lm": Rules(own=("decoder_layers",), defaults={"mask_rate": 0.15}, fixed=_ONLY_MASKS),
    "exlm": Rules(
        architectures=("modernbert",),
        own=("mask_states",),
        defaults={"mask_rate": 0.15},
        fixed=_ONLY_MASKS | {"label_smoothing": 0.0},
    ),
    "spanbert": Rules(
        maskings=("span", "word", "ngram", "pmi", "terms"), defaults={"masking": "span", "mask_rate": 0.15}
    ),
    "span-corruption": Rules(
        architectures=("t5",),
        maskings=("span",),
        own=("mean_span_length",),
        defaults={"masking": "span", "mask_rate": 0.15},
        fixed=_ONLY_MASKS,
    ),
}
_DISTILLING = ("teacher_weight", "temperature", "hidden_weight", "student_layers")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _layer_list(text: str) -> str:
    parts = [part.strip() for part in text.strip("()[] ").rstrip(",").split(",")]
    if not all(part.isdecimal() for part in parts):
        raise ValueError("it must be a number of layers, such as 6, or a list of them from 0, such as 0,2,4")
    return ",".join(str(int(part)) for part in parts)


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings(MaskingOptions):
    objective: str = setting(
        "mlm", "The training signal. Some set other defaults for masking.", choices=tuple(OBJECTIVES)
    )
    sentence_task: str | None = setting(
        None, "Add next-sentence or sentence-order prediction to mlm.", choices=("nsp", "sop")
    )
    generator: str | None = setting(
        None, "electra: a masked LM with the same vocabulary. Default: a new one.", metavar="MODEL"
    )
    generator_size: float | None = setting(
        None, "electra: a new generator's width, as a share of the model's.", above=0, maximum=1
    )
    embedding_sharing: str | None = setting(
        None,
        "electra: one table of embeddings for both models; one that only the generator trains, plus a difference; "
        "or two. Default: by the models, and never overwriting a trained table.",
        choices=("shared", "disentangled", "none"),
    )
    discriminator_weight: float | None = setting(None, "electra: the weight of its own loss. Default: 50.", above=0)
    decoder_layers: int | None = setting(
        None, "mae-lm: the decoder's depth. Default: a third of the encoder's, up to 4.", minimum=1, maximum=24
    )
    mask_states: int | None = setting(None, "exlm: the copies of each mask. Default: 4.", minimum=1, maximum=16)
    mean_span_length: float | None = setting(None, "span-corruption: in tokens. Default: 3.", minimum=1, maximum=100)
    teacher: str | None = setting(None, "Distil this masked LM, which has the same vocabulary.", metavar="MODEL")
    teacher_weight: float | None = setting(
        None, "The share of the loss that follows the teacher, not the text. Default: 0.7.", minimum=0, maximum=1
    )
    temperature: float | None = setting(None, "Softens both distributions. Default: 2.", minimum=0.1, maximum=100)
    hidden_weight: float | None = setting(
        None, "The weight of matching the teacher's hidden states. Default: 0.", minimum=0
    )
    student_layers: str | None = setting(
        None,
        "In place of --model, start from this many of the teacher's layers, or from those listed, such as 0,2,4.",
        parse=_layer_list,
        metavar="N|I,J,...",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        rules, chosen = OBJECTIVES[self.objective], f"--objective {self.objective}"
        for objective, others in OBJECTIVES.items():
            for name in others.own if objective != self.objective else ():
                if getattr(self, name) is not None:
                    raise MlxMlmError(f"{_flag(name)} is for --objective {objective}, not {self.objective}.")
        for name in () if self.teacher else _DISTILLING:
            if getattr(self, name) is not None:
                raise MlxMlmError(f"{_flag(name)} is for distillation. Name a --teacher, or leave it out.")
        for name, value in rules.fixed.items():
            if getattr(self, name) != value:
                raise MlxMlmError(f"With {chosen}, {_flag(name)} can only be {value:g}. Leave it out.")
        if self.masking not in rules.maskings:
            able = [name for name, other in OBJECTIVES.items() if self.masking in other.maskings]
            raise MlxMlmError(
                f"{chosen} cannot use --masking {self.masking}. It takes --masking {', '.join(rules.maskings)}; "
                f"and that masking suits --objective {', '.join(able)}."
            )
        if self.sentence_task and self.teacher:
            raise MlxMlmError("--sentence-task and --teacher cannot be combined. Keep one.")

    def check_architecture(self, model_type: str) -> None:
        suited = OBJECTIVES[self.objective].architectures
        if model_type not in suited:
            able = [name for name, rules in OBJECTIVES.items() if model_type in rules.architectures]
            raise MlxMlmError(
                f"--objective {self.objective} cannot train a model of type {model_type}. For {model_type}, choose "
                f"--objective {', '.join(able)}; or for {self.objective}, a model of type {', '.join(suited)}."
            )
