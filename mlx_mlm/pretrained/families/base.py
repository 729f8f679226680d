"""The description of a family, and checks on the values of a config.json. It imports no MLX."""

import functools
import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mlx_mlm.models.config import ACTIVATIONS, ClassifierConfig, EncoderConfig

if TYPE_CHECKING:
    from mlx_mlm.models.layers import MaskedLM

Keys = Mapping[str, Any]  # those of a config.json
C = TypeVar("C", bound=EncoderConfig)

# The names of the heads that families define, because their layers differ from one family to the next.
MASKED_LM = "masked-lm"
SENTENCES = "masked-lm with sentences"  # and a classifier of two classes, as BERT and ALBERT were pre-trained
SEQUENCE = "sequence classification"
TOKEN = "token classification"
ANSWERS = "question answering"  # The task defines it for a family that does not.
DISCRIMINATOR = "replaced-token detection"  # one output for each token
ENCODER = "encoder"  # no head
MAX_LAYERS = 1000
MAX_SIZE = 100_000_000
_MAY_BE_ZERO = ("pad_token_id", "type_vocab_size", "initializer_range")


@dataclass(frozen=True)
class Head:
    """One task. ``names`` maps our names under ``head`` and ``classifier`` to transformers' names."""

    architecture: str  # the class that transformers builds
    names: Mapping[str, str] = field(default_factory=dict)
    classifier: Callable[[Any, Keys], ClassifierConfig] | None = None  # from the config and its file's keys
    outputs: int | None = None  # of the classifier; by default, one for each label

    @property
    def predicts_tokens(self) -> bool:
        return any(name.startswith("head.") for name in self.names)


class Bare(NamedTuple):
    """A tensor that transformers holds in no layer, with one axis more than ours. Its last two axes are our last."""

    by_head: bool = True  # Those are (heads, head size), and otherwise (1, width).
    transposed: bool = False  # Once they are joined, it is our matrix transposed.
    suffix: str = ".weight"  # follows its name once it is loaded


@dataclass(frozen=True, kw_only=True)
class Family:
    model: Callable[[Any], "MaskedLM"]  # builds it from a config, and imports MLX only then
    config: type[EncoderConfig]
    prefix: str  # of the encoder's tensors; checkpoints of an encoder alone leave it out
    encoder: Mapping[str, str]  # our module name -> transformers' name, with {} for a layer's number
    heads: Mapping[str, Head]  # by name; tasks may define more, see task_heads
    bias_alias: str | None = None  # a second name for the output bias
    has_pooler: bool = False  # transformers' bare encoder has a layer named pooler
    unused: tuple[str, ...] = ()  # name prefixes of tensors that no task reads, and that are never saved
    # Given config.json's keys and the tensors' names: a name prefix -> its replacement, or None if they are not read.
    renamed_tensors: Callable[[Keys, Collection[str]], Mapping[str, str | None]] = lambda source, names: {}
    # A module's name in files -> transformers' names for it once loaded. Several share its rows equally, in order.
    in_files: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    bare: Mapping[str, Bare] = field(default_factory=dict)  # by their names in files, without the prefix
    zeros_if_absent: tuple[str, ...] = ()  # our names of parameters that a checkpoint may lack
    implied_head: bool = False  # The masked-LM head needs no tensor, so every checkpoint but a classifier has it.
    # For a family that was published with code of its own: that code's ``prefix`` and model_type, and a function from
    # the keys of any config.json to those of transformers. The function refuses a key by raising BadValue.
    published_prefix: str | None = None
    published_type: str | None = None
    respell: Callable[[Keys], dict[str, Any]] = dict
    defaults: Keys  # for fields that config.json leaves out
    keys: Mapping[str, str] = field(default_factory=dict)  # field -> its key in config.json, where they differ
    fixed: Keys = field(default_factory=dict)  # fields that are neither read from config.json nor written to it
    # From config.json's keys to the fields that need more than a look-up. It refuses a key by raising BadValue.
    read: Callable[[Keys], Keys] = lambda source: {}
    # Completes the config. It raises BadValue if the fields conflict.
    resolve: Callable[[Any], EncoderConfig] = lambda config: config
    write: Callable[[Any, dict[str, Any]], None] = lambda config, keys: None  # adds to the keys that are to be saved
    # For a model from scratch: the family's other fields, given those of EncoderConfig.
    scratch_fields: Callable[[Keys], Keys] = lambda fields: {}
    splits_width: bool = True  # The size of an attention head is the width divided by the number of heads.
    special_tokens: Mapping[str, str]
    # Special tokens that follow a SentencePiece model's pieces, from the tokenizer's config and its folder.
    extra_pieces: Callable[[Keys, Path], list[str]] | None = None
    cls_last: bool = False  # Texts end with the separator and then [CLS], and are padded on the left.
    input_names: tuple[str, ...] = ("input_ids", "attention_mask")

    @property
    def architecture(self) -> str:
        return self.heads[MASKED_LM].architecture

    @functools.cached_property
    def roots(self) -> tuple[str, ...]:
        """How the names of the encoder's tensors begin, without ``prefix``."""
        layers_in_files = (name for name in self.in_files if "{}" in name)
        roots = {f"{name.partition('.')[0]}." for name in (*self.encoder.values(), *layers_in_files)}
        return (*roots, "pooler.") if self.has_pooler else tuple(roots)

    def bare_named(self, name: str) -> Bare | None:
        """The entry of ``bare`` for a tensor's name in files, with or without the prefix."""
        return self.bare.get(re.sub(r"\d+", "{}", name.removeprefix(self.prefix)))

    def is_pooler(self, name: str) -> bool:
        return self.has_pooler and name.startswith(f"{self.prefix}pooler.")

    def is_in_encoder(self, name: str) -> bool:
        """Whether transformers' ``name``, with its prefix, is that of a tensor inside the encoder."""
        return name.startswith(self.prefix or self.roots)

    @functools.cached_property
    def task_heads(self) -> dict[str, Head]:
        """The heads that tasks define for this family. Loading needs them to recognise those tasks' checkpoints."""
        from mlx_mlm.tasks import TASKS  # the only import from a higher layer

        found = {spec.head: spec.define_head(self) for spec in TASKS.values() if spec.define_head}
        return {name: head for name, head in found.items() if name and head}

    def has_head(self, name: str) -> bool:
        return name in self.heads or name in self.task_heads

    def head(self, name: str) -> Head:
        return self.heads.get(name) or self.task_heads[name]

    def hf_name(self, name: str, task: str = MASKED_LM) -> str:
        """What transformers calls one of our parameters."""
        module, leaf = name.rsplit(".", 1)
        if name.startswith(("head.", "classifier.")):
            names = self.head(task).names
            return names.get(name) or f"{names[module]}.{leaf}"
        theirs = self.encoder[re.sub(r"\d+", "{}", module)].format(*re.findall(r"\d+", module))
        return f"{'' if task == ENCODER else self.prefix}{theirs}.{leaf}"

    def task_named(self, source: Keys) -> str | None:
        """The task that a config.json declares, if it is one of ours."""
        kind = class_named(source)
        for task, head in self.heads.items():
            if head.architecture == kind:
                return task
        if not kind:
            return None
        return next((task for task, head in self.task_heads.items() if head.architecture == kind), None)


def class_named(source: Keys) -> str:
    """The class that a config.json names in ``architectures``, or "" if it names none."""
    named = source.get("architectures")
    return str(named[0]) if isinstance(named, list) and named else ""


BRACKETS = {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "pad", "unk", "mask")}
BASE_SIZES = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "max_position_embeddings": 512,
}


def layer_names(prefix: str, **modules: str) -> dict[str, str]:
    """``prefix`` is transformers' name for a layer, with {} for its number."""
    return {f"layers.{{}}.{ours}": f"{prefix}.{theirs}" for ours, theirs in modules.items()}


def classifier_names(**modules: str) -> dict[str, str]:
    return {f"classifier.{ours}": theirs for ours, theirs in modules.items()}


class BadValue(Exception):
    def __init__(self, key: str, value: Any, wanted: str) -> None:
        super().__init__(f"{key} is {json.dumps(value)[:80]}, but must be {wanted}")


def checked(key: str, value: Any, kind: Any) -> Any:
    """``value`` converted to ``kind``, or BadValue. A string must be the name of an activation."""
    if kind is str:
        if value not in ACTIVATIONS:
            raise BadValue(key, value, f"one of {', '.join(ACTIVATIONS)}")
        return value
    if kind is bool:
        if not isinstance(value, bool):
            raise BadValue(key, value, "true or false")
        return value
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        raise BadValue(key, value, "a number")
    if kind is int:
        least, largest = 0 if key in _MAY_BE_ZERO else 1, MAX_LAYERS if "layers" in key else MAX_SIZE
        if value != math.floor(value) or not least <= value <= largest:
            raise BadValue(key, value, f"a whole number from {least} to {largest:,}")
    elif "dropout" in key:
        if not 0 <= value < 1:
            raise BadValue(key, value, "at least 0 and less than 1")
    elif value < 0 or (value == 0 and key not in _MAY_BE_ZERO):
        raise BadValue(key, value, "more than 0")
    return kind(value)


def check_even_heads(config: C) -> C:
    """Rotary positions turn pairs of a head's numbers."""
    if config.hidden_size % (2 * config.num_attention_heads):
        wanted = f"a number that splits the width {config.hidden_size} into equal heads of even width"
        raise BadValue("num_attention_heads", config.num_attention_heads, wanted)
    return config


def rate(source: Mapping[str, Any], key: str, default: float) -> float:
    """The dropout rate under ``key``, where null means the default."""
    return default if source.get(key) is None else checked(key, source[key], float)


def gives_one_score(keys: Keys) -> bool:
    """Whether a config.json is that of a classifier with one output that is not declared to be a regression."""
    count = len(named) if isinstance(named := keys.get("id2label"), dict) else keys.get("num_labels")
    return count == 1 and keys.get("problem_type") != "regression"
