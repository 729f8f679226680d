"""The commands, flags and public Python names of the installed code, as plain data; and what a change has broken."""

import importlib
import inspect

import click

from mlx_mlm.cli import main

MODULES = ("mlx_mlm", "mlx_mlm.masking")
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def _flag(option):
    """``setting`` is also the keyword in Python. A metavar of lower-case words lists the choices."""
    choices = option.metavar.split("|") if option.metavar and option.metavar == option.metavar.lower() else []
    takes = "nothing" if option.is_flag else option.type.name
    return {"setting": option.name, "takes": takes, "repeats": option.multiple, "choices": choices}


def _commands(command, name):
    """Each spelling of a flag has an entry of its own. Arguments have their counts, where -1 is any."""
    context = click.Context(command)
    options = [each for each in command.params if isinstance(each, click.Option)]
    flags = {spelling: _flag(each) for each in options for spelling in (*each.opts, *each.secondary_opts)}
    found = {name: {"flags": flags, "arguments": [each.nargs for each in command.params if each not in options]}}
    if isinstance(command, click.Group):
        for inner in command.list_commands(context):
            found |= _commands(command.get_command(context, inner), f"{name} {inner}")
    return found


def parameters(value):
    """Each one's name, kind and default, which is None for a required one."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return []
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(value).parameters.values()
    ]


def _members(kind):
    """The public methods and attributes that this project gives a class."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("mlx_mlm")]
    return sorted({name for base in ours for name in vars(base) if not name.startswith("_") or name == "__call__"})


def _names(module):
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        found[f"{module.__name__}.{name}"] = parameters(value)
        for member in _members(value) if inspect.isclass(value) else ():
            found[f"{module.__name__}.{name}.{member}"] = parameters(getattr(value, member))
    return found


def interface():
    names = {name: found for module in MODULES for name, found in _names(importlib.import_module(module)).items()}
    return {"commands": _commands(main, "mlx-mlm"), "names": names}


def broken_uses(old, new):
    """Why a command line that worked with the ``old`` command may not work with the ``new``."""
    for spelling, was in old["flags"].items():
        if (now := new["flags"].get(spelling)) is None:
            yield f"{spelling} is gone"
            continue
        for key in ("setting", "takes"):
            if now[key] != was[key]:
                yield f"{spelling}: {key} was {was[key]} and is {now[key]}"
        if was["repeats"] and not now["repeats"]:
            yield f"{spelling} can no longer be repeated"
        if now["choices"] and (lost := [choice for choice in was["choices"] if choice not in now["choices"]]):
            yield f"{spelling} no longer takes {', '.join(lost)}"
    if new["arguments"][: len(old["arguments"])] != old["arguments"]:
        yield "its arguments have changed"


def broken_calls(old, new):
    """Why a call that worked with the ``old`` parameters may not work, or may mean something else, with the ``new``."""
    before, after = ([name for name, kind, _ in each if kind in _POSITIONAL] for each in (old, new))
    if after[: len(before)] != before:
        yield f"the positional parameters were {before} and are {after}"
    kinds, defaults = {name: kind for name, kind, _ in new}, {name: default for name, _, default in new}
    for name, kind, default in old:
        if kind.startswith("VAR_"):
            if kind not in kinds.values():
                yield f"*{name} is gone"
        elif name not in kinds:
            yield f"{name} is gone"
        elif kinds[name] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is now {kinds[name]}"
        elif default is not None and defaults[name] != default:
            yield f"the default of {name} was {default} and is {defaults[name]}"
    known = {name for name, _, _ in old}
    for name, kind, default in new:
        if name not in known and default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and required"
