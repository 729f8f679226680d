"""The settings of ``train``. ``--help`` reads this file, so it imports nothing heavy."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import DEFAULT_MODEL, declarations, setting
from mlx_mlm.data.options import PACKINGS, STRATEGIES, MaskingOptions
from mlx_mlm.inference.settings import GeneralOptions
from mlx_mlm.models.config import Ability
from mlx_mlm.pretrained.families import model_types_with
from mlx_mlm.tasks.presets import ARCHITECTURES, DEFAULT_ARCHITECTURE, SIZES, training_defaults
from mlx_mlm.tasks.settings import ModelChoice, RunSettings
from mlx_mlm.vocabulary.settings import MAX_VOCABULARY, MIN_VOCABULARY


def _size_or_file(text: str) -> str:
    """A size, or an absolute path. It has no ``path=True``, since a folder may be named like a size."""
    if text in SIZES:
        return text
    if not text.lower().endswith(".json"):
        raise ValueError(f"it must be one of {', '.join(SIZES)}, or the path of a config.json")
    return str(Path(os.path.expanduser(text)).absolute())  # noqa: PTH111 (Path.expanduser raises for an unknown user)


@dataclass(frozen=True, kw_only=True)
class StartSettings(ModelChoice):
    """The model that a run starts from. Exactly one of ``model`` and ``from_scratch`` is set."""

    group = "Training from scratch"

    from_scratch: str | None = setting(
        None,
        "In place of --model, start from random weights, in a size or as a config.json describes. "
        "This sets other defaults for --learning-rate, --schedule, --max-seq-length and Adam.",
        parse=_size_or_file,
        metavar="|".join([*SIZES, "config.json"]),
    )
    architecture: str | None = setting(
        None,
        f"The architecture of a model from scratch. Default: {DEFAULT_ARCHITECTURE}, or the objective's own.",
        choices=tuple(ARCHITECTURES),
    )
    tokenizer: str | None = setting(
        None,
        "The tokenizer of a model from scratch: a folder or a Hub id. Default: train one on --data.",
        aliases=("tokenizer_name",),
        metavar="MODEL",
        path=True,
    )
    vocab_size: int | None = setting(
        None,
        "The most tokens of the tokenizer that is trained. Default: by size.",
        minimum=MIN_VOCABULARY,
        maximum=MAX_VOCABULARY,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        scratch = self.from_scratch
        for name in ("architecture", "tokenizer", "vocab_size"):
            if not scratch and getattr(self, name) is not None:
                raise MlxMlmError(
                    f"--{name.replace('_', '-')} is for --from-scratch: a trained model has its own. "
                    "Leave it out, or add --from-scratch tiny."
                )
        problems = [
            (
                scratch and self.model is not None,
                f"--from-scratch starts from random weights, and --model from those of {self.model}. Keep one. "
                "To use only a model's vocabulary, name it with --tokenizer.",
            ),
            (
                scratch and (self.revision or self.subfolder),
                "--revision and --subfolder are for --model, and --from-scratch has none. Leave them out. "
                "For a tokenizer on the Hub, write --tokenizer OWNER/NAME@REVISION:SUBFOLDER.",
            ),
            (
                self.architecture and scratch not in SIZES,
                f"{scratch} names its own architecture, in model_type. Leave out --architecture.",
            ),
            (
                self.vocab_size and self.tokenizer is not None,
                "--vocab-size is for training a tokenizer, and --tokenizer gives one. Keep one.",
            ),
        ]
        for broken, message in problems:
            if broken:
                raise MlxMlmError(message)
        if not scratch and self.model is None:
            object.__setattr__(self, "model", DEFAULT_MODEL)
        if scratch in SIZES and not self.architecture:
            object.__setattr__(self, "architecture", DEFAULT_ARCHITECTURE)

    @property
    def origin(self) -> str:
        if not self.from_scratch:
            return super().origin
        if self.architecture:
            return f"a new {self.from_scratch} {self.architecture}"
        return f"a new model of {Path(self.from_scratch).name}"


ENCODERS = tuple(name for name in ARCHITECTURES if name in model_types_with(Ability.SCORES_MASKS))
_ONLY_MASKS = {"mask_share": 1.0, "random_share": 0.0}


@dataclass(frozen=True)
class Rules:
    """The models and settings that an objective accepts. The first architecture is the default from scratch."""

    architectures: tuple[str, ...] = ENCODERS
    maskings: tuple[str, ...] = STRATEGIES
    own: tuple[str, ...] = ()  # settings that only the objectives which list them accept
    defaults: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)  # settings that can have no other value
    masks: bool = True  # If it hides no token, it takes no setting of masking.
    needs_teacher: bool = False
    rate_from: str | None = None  # From scratch, every architecture takes this one's learning rate.


_FROM_PREDICTIONS = ("teacher_weight", "temperature", "hidden_weight")
OBJECTIVES = {
    "mlm": Rules(own=("predict_rate", "sentence_task", "causal_share", "teacher", *_FROM_PREDICTIONS)),
    "electra": Rules(
        architectures=("electra", *(name for name in ENCODERS if name != "electra")),
        own=("generator", "generator_size", "embedding_sharing", "discriminator_weight"),
        rate_from="bert",  # At a pre-norm model's rate, a discriminator learns to ignore its input.
        defaults={"mask_rate": 0.15, "mask_share": 0.85, "random_share": 0.0},
    ),
    "mae-lm": Rules(own=("decoder_layers",), defaults={"mask_rate": 0.15}, fixed=_ONLY_MASKS),
    "exlm": Rules(
        architectures=("modernbert",),
        own=("mask_states",),
        defaults={"mask_rate": 0.15},
        fixed=_ONLY_MASKS | {"label_smoothing": 0.0},
    ),
    "causal": Rules(maskings=("token",), masks=False),
    "unilm": Rules(defaults={"mask_rate": 0.15}),
    "spanbert": Rules(
        maskings=("span", "word", "ngram", "pmi", "terms"), defaults={"masking": "span", "mask_rate": 0.15}
    ),
    "diffusion": Rules(maskings=("token",), fixed=_ONLY_MASKS),
    "permutation": Rules(
        architectures=(*model_types_with(Ability.HAS_QUERY_STREAM), *ENCODERS),
        defaults={"masking": "ngram", "mask_rate": 0.15},
        fixed=_ONLY_MASKS,
    ),
    "tinybert": Rules(
        architectures=model_types_with(Ability.PLAIN_SCORES),
        maskings=("token",),
        own=("teacher",),
        fixed={"label_smoothing": 0.0},
        masks=False,
        needs_teacher=True,
    ),
    "minilm": Rules(
        architectures=("bert", *(name for name in ENCODERS if name != "bert")),
        maskings=("token",),
        own=("teacher", "teacher_layer", "relation_heads"),
        fixed={"label_smoothing": 0.0},
        masks=False,
        needs_teacher=True,
    ),
    "span-corruption": Rules(
        architectures=model_types_with(Ability.FILLS_SPANS),
        maskings=("span",),
        own=("mean_span_length",),
        defaults={"masking": "span", "mask_rate": 0.15},
        fixed=_ONLY_MASKS,
    ),
    "infilling": Rules(
        architectures=model_types_with(Ability.RESTORES_TEXT),
        maskings=("span",),
        own=("mean_span_length",),
        defaults={"masking": "span", "mask_rate": 0.3},
        fixed=_ONLY_MASKS,
    ),
}
_DISTILLING = (*_FROM_PREDICTIONS, "student_layers")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _layer_list(text: str) -> str:
    parts = [part.strip() for part in text.strip("()[] ").rstrip(",").split(",")]
    if not all(part.isdecimal() for part in parts):
        raise ValueError("it must be a number of layers, such as 6, or a list of them from 0, such as 0,2,4")
    return ",".join(str(int(part)) for part in parts)


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings(MaskingOptions):
    group = "Objective"

    objective: str = setting(
        "mlm", "What the model learns to do. Some objectives set other defaults for masking.", choices=tuple(OBJECTIVES)
    )
    sentence_task: str | None = setting(
        None, "Add next-sentence or sentence-order prediction to mlm.", choices=("nsp", "sop")
    )
    causal_share: float | None = setting(
        None, "mlm: train causally for this share of the run, such as 0.9, and only then with masks.", above=0, below=1
    )
    generator: str | None = setting(
        None, "electra: a masked LM with the same vocabulary. Default: a new one.", metavar="MODEL", path=True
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
    mean_span_length: float | None = setting(
        None, "span-corruption: in tokens. infilling: in words. Default: 3.", minimum=1, maximum=100
    )
    teacher: str | None = setting(
        None,
        "Distil this model, which has the same vocabulary. With mlm, it must be a masked LM.",
        metavar="MODEL",
        path=True,
        group="Distillation",
    )
    teacher_weight: float | None = setting(
        None,
        "The share of the loss that follows the teacher, not the text. Default: 0.7.",
        minimum=0,
        maximum=1,
        group="Distillation",
    )
    temperature: float | None = setting(
        None,
        "The softmax temperature of teacher and student. Default: 1.",
        minimum=0.1,
        maximum=100,
        group="Distillation",
    )
    hidden_weight: float | None = setting(
        None, "The weight of matching the teacher's hidden states. Default: 0.", minimum=0, group="Distillation"
    )
    student_layers: str | None = setting(
        None,
        "In place of --model, start from this many of the teacher's layers, or from those listed, such as 0,2,4.",
        parse=_layer_list,
        metavar="N|I,J,...",
        group="Distillation",
    )
    teacher_layer: int | None = setting(
        None, "minilm: the layer to match, counted from 0. Default: the last.", minimum=0, group="Distillation"
    )
    relation_heads: int | None = setting(
        None,
        "minilm: the heads that queries, keys and values are cut into. Default: up to 48, by the widths.",
        minimum=1,
        group="Distillation",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        rules = OBJECTIVES[self.objective]
        chosen = f"--objective {self.objective}"
        for name in (name for others in OBJECTIVES.values() for name in others.own if name not in rules.own):
            if getattr(self, name) is not None:
                owners = " or ".join(objective for objective, others in OBJECTIVES.items() if name in others.own)
                raise MlxMlmError(f"{_flag(name)} is for --objective {owners}, not {self.objective}.")
        for name in () if self.teacher else _DISTILLING:
            if getattr(self, name) is not None:
                raise MlxMlmError(f"{_flag(name)} is for distillation. Name a --teacher, or leave it out.")
        if rules.needs_teacher and not self.teacher:
            raise MlxMlmError(f"{chosen} learns from another model. Name a --teacher.")
        for name in () if rules.masks else declarations(MaskingOptions):
            if getattr(self, name) != getattr(MaskingOptions, name):
                other = "for a masked phase after a causal one, use --objective mlm with --causal-share"
                other = "to distil on masked text, use --objective mlm" if rules.needs_teacher else other
                raise MlxMlmError(f"{chosen} masks nothing, so it takes no {_flag(name)}. Leave it out; or {other}.")
        for name, value in rules.fixed.items():
            if getattr(self, name) != value:
                raise MlxMlmError(f"With {chosen}, {_flag(name)} can only be {value:g}. Leave it out.")
        if self.masking not in rules.maskings:
            supported = [name for name, other in OBJECTIVES.items() if self.masking in other.maskings]
            raise MlxMlmError(
                f"{chosen} cannot use --masking {self.masking}. It takes --masking {', '.join(rules.maskings)}; "
                f"and that masking suits --objective {', '.join(supported)}."
            )
        if self.sentence_task and self.teacher:
            raise MlxMlmError("--sentence-task and --teacher cannot be combined. Keep one.")
        for name in ("sentence_task", "teacher", "predict_rate") if self.causal_share else ():
            if getattr(self, name):
                raise MlxMlmError(f"--causal-share and {_flag(name)} cannot be combined. Keep one.")

    def check_architecture(self, model_type: str) -> None:
        suited = OBJECTIVES[self.objective].architectures
        if model_type not in suited:
            supported = [name for name, rules in OBJECTIVES.items() if model_type in rules.architectures]
            raise MlxMlmError(
                f"--objective {self.objective} cannot train a model of type {model_type}. For {model_type}, choose "
                f"--objective {', '.join(supported)}; or for {self.objective}, a model of type {', '.join(suited)}."
            )


S = TypeVar("S", bound="TrainSettings")


def _same_model(*names: object) -> bool:
    """Compares real paths, since a run records absolute paths and a command may give relative ones."""
    return len({os.path.realpath(os.path.expanduser(str(name))) for name in names}) == 1  # noqa: PTH111


@dataclass(frozen=True, kw_only=True)
class TrainSettings(GeneralOptions, RunSettings, ObjectiveSettings, StartSettings):
    """Every setting of ``train``."""

    group = "Data"
    main = ("data", "model", "output", "epochs", "time", "resume")

    command: ClassVar[str] = "train"

    data_weight: tuple[float, ...] = setting((), "Each --data's share of the training tokens, in order.", above=0)
    deduplicate: bool | None = setting(
        None, "Remove exact and near duplicates of documents. Default: yes, unless almost no text would be left."
    )
    packing: str = setting(
        "documents",
        "documents: share rows but attend only to themselves. concat: attend across. none: one to a row.",
        choices=PACKINGS,
    )

    def __post_init__(self) -> None:
        if self.student_layers and self.teacher:
            if self.from_scratch or not _same_model(self.model or self.teacher, self.teacher):
                other = "--from-scratch" if self.from_scratch else "--model"
                raise MlxMlmError(f"--student-layers and {other} each say what the student starts from. Keep one.")
            object.__setattr__(self, "model", self.teacher)
        if self.from_scratch and self.tokenizer is None and (source := self.teacher or self.generator):
            if self.vocab_size:
                raise MlxMlmError(f"The vocabulary must be that of {source}. Leave out --vocab-size.")
            object.__setattr__(self, "tokenizer", source)
        super().__post_init__()
        if "-" in self.general_data:
            raise MlxMlmError("--general-data is read again when a run resumes, so it cannot be a pipe. Name a file.")
        if self.generator and self.generator_size:
            raise MlxMlmError("--generator-size is for a new generator, and --generator gives one. Keep one.")
        if self.sentence_task and self.packing == "concat":
            raise MlxMlmError(
                "--sentence-task cannot use --packing concat, since a pair must attend only to itself. "
                "It takes --packing documents, none."
            )
        if len(self.data_weight) not in (0, len(self.data)):
            raise MlxMlmError(
                f"Give a --data-weight for each --data, or none: got {len(self.data_weight)} for {len(self.data)}."
            )
        if self.from_scratch and (self.lora_rank or self.freeze_layers or self.freeze_embeddings):
            raise MlxMlmError(
                "--lora-rank and the --freeze flags would freeze the random weights of --from-scratch. Leave them out."
            )
        if self.architecture:
            self.check_architecture(self.architecture)

    @classmethod
    def build(cls: type[S], values: Mapping[str, Any]) -> S:
        """Settings from keyword arguments or a config file. The objective and ``from_scratch`` change defaults."""
        given = cls.canonical(values)
        rules = OBJECTIVES.get(str(given.get("objective")), OBJECTIVES["mlm"])
        defaults = {**rules.defaults, **rules.fixed}
        if size := given.get("from_scratch"):
            architecture = str(given.get("architecture") or rules.architectures[0])
            defaults |= training_defaults(str(size), architecture, rules.rate_from)
            defaults |= {"architecture": architecture} if size in SIZES else {}
        return cls(**given | {name: value for name, value in defaults.items() if given.get(name) is None})

    @property
    def is_adapting(self) -> bool:
        """Whether a trained model goes on with plain masked LM, alone or with a teacher."""
        return self.task_name in ("mlm", "distillation") and not self.from_scratch

    @property
    def task_name(self) -> str:
        if self.objective == "mlm" and (self.sentence_task or self.teacher):
            return "sentences" if self.sentence_task else "distillation"
        return "causal-then-masked" if self.causal_share else self.objective
