"""Declare a setting once; its flag, config key, keyword argument and checks all come from that declaration."""

import dataclasses
import difflib
import functools
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from mlx_mlm.common.errors import MlxMlmError

DEFAULT_MODEL = "answerdotai/ModernBERT-base"
TAGGER_KEY = "mlx_mlm_tagger"  # in config.json
PAIR_TASK = "pair-classification"  # the finetuning_task in the config.json of a classifier that was trained on pairs
RELATIONS_KEY = "mlx_mlm_relations"
PathLike = str | os.PathLike[str]
S = TypeVar("S", bound="Settings")

MAIN_GROUP = "Main options"
OTHER_GROUP = "Other options"


@dataclass(frozen=True)
class Declaration:
    """One setting. ``kind`` is bool, int, float or str; a ``repeated`` one holds a tuple of them."""

    name: str
    kind: type
    repeated: bool
    optional: bool
    default: Any
    help: str
    aliases: tuple[str, ...] = ()
    choices: Sequence[Any] = ()
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    below: float | None = None
    parse: Callable[[str], Any] | None = None
    metavar: str | None = None
    hidden: bool = False  # left out of --help, in a command that inherits the setting and does not use it
    path: bool = False  # The value may name a file or a folder, so a run records it as an absolute path.
    joined: bool = False  # The flag may be repeated, which is the same as one value with commas.
    group: str = OTHER_GROUP  # its heading in --help

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def check(self, value: Any) -> Any:
        """Return ``value`` in its declared type, or say what is wrong with it."""
        if self.joined and isinstance(value, list | tuple):
            value = ",".join(map(self._check_one, value)) or None
        if value is None and self.optional:
            return None
        if self.repeated:
            value = () if value is None else value
            return tuple(self._check_one(item) for item in (value if isinstance(value, list | tuple) else [value]))
        return self._check_one(value)

    def _check_one(self, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if self.parse:
            try:
                value = self.parse(str(value))
            except ValueError as error:
                raise MlxMlmError(f"{self.flag} cannot be {value!r}: {error}.") from None
        accepted, wanted = _KINDS[self.kind]
        if not isinstance(value, accepted) or (isinstance(value, bool) and self.kind is not bool):
            raise MlxMlmError(f"{self.flag} must be {wanted}, not {value!r}.")
        value = self.kind(value)
        rules = [
            (self.kind is float and not math.isfinite(value), "a finite number"),
            (bool(self.choices) and value not in self.choices, f"one of {', '.join(map(str, self.choices))}"),
            (self.minimum is not None and value < self.minimum, f"at least {self.minimum}"),
            (self.maximum is not None and value > self.maximum, f"at most {self.maximum}"),
            (self.above is not None and value <= self.above, f"more than {self.above}"),
            (self.below is not None and value >= self.below, f"less than {self.below}"),
        ]
        for violated, rule in rules:
            if violated:
                raise MlxMlmError(f"{self.flag} must be {rule}, not {value!r}.")
        return value


_KINDS: dict[type, tuple[type, str]] = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text"),
}


def setting(default: Any, help: str, **rules: Any) -> Any:
    """A field of a :class:`Settings` dataclass. ``rules`` are the optional fields of :class:`Declaration`."""
    return dataclasses.field(default=default, metadata={"help": help, **rules})


def redeclared(settings: type, name: str, help: str | None = None, **changes: Any) -> Any:
    """A copy of the setting ``name`` of another class, with a different help text, ``default`` or other rules."""
    field = next(field for field in dataclasses.fields(settings) if field.name == name)
    return setting(**{"default": field.default, **field.metadata, **({"help": help} if help else {}), **changes})


def declarations(settings: type) -> dict[str, Declaration]:
    """The settings of a class, by name, in the order they were declared."""
    return dict(_declarations(settings))


@functools.cache
def _declarations(settings: type) -> dict[str, Declaration]:
    hints = typing.get_type_hints(settings)
    found = {}
    for field in dataclasses.fields(settings):
        kind = hints[field.name]
        optional = isinstance(kind, types.UnionType)
        if optional:
            kind = typing.get_args(kind)[0]
        repeated = typing.get_origin(kind) is tuple
        if repeated:
            kind = typing.get_args(kind)[0]
        rules: dict[str, Any] = {**field.metadata, "group": _group_of(settings, field)}
        found[field.name] = Declaration(field.name, kind, repeated, optional, field.default, **rules)
    return found


def _group_of(settings: type, field: dataclasses.Field[Any]) -> str:
    if field.name in getattr(settings, "main", ()):
        return MAIN_GROUP
    owner = next(
        base for base in reversed(settings.__mro__) if field.name in vars(base).get("__dataclass_fields__", ())
    )
    return field.metadata.get("group") or getattr(owner, "group", OTHER_GROUP)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of declared settings, checked when it is made."""

    group: ClassVar[str] = OTHER_GROUP  # the heading in --help of the settings that this class adds
    main: ClassVar[tuple[str, ...]] = ()  # the settings that most people need, which --help shows first

    def __post_init__(self) -> None:
        for name, declaration in declarations(type(self)).items():
            object.__setattr__(self, name, declaration.check(getattr(self, name)))

    @classmethod
    def canonical(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Rename dashed keys and aliases to their settings' names, refusing any that is unknown or given twice."""
        names = {key: name for name, item in declarations(cls).items() for key in (name, *item.aliases)}
        renamed: dict[str, Any] = {}
        for key, value in values.items():
            name = names.get(key.replace("-", "_"))
            if name is None:
                close = difflib.get_close_matches(key.replace("-", "_"), names, n=1)
                hint = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(declarations(cls))}."
                raise MlxMlmError(f"There is no setting {key!r}. {hint}")
            if name in renamed:
                raise MlxMlmError(f"The setting {name} is given twice, once as {key}. Keep one.")
            renamed[name] = value
        return renamed

    @classmethod
    def build(cls: type[S], values: Mapping[str, Any]) -> S:
        """Settings from keyword arguments or the keys of a config file."""
        return cls(**cls.canonical(values))
