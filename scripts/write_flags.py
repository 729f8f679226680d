#!/usr/bin/env python3
"""Write docs/flags.md from the commands themselves. Run it after changing a flag or its help."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import click

from mlx_mlm.cli import main
from mlx_mlm.common.settings import MAIN_GROUP, OTHER_GROUP, declarations

PAGE = Path(__file__).parents[1] / "docs" / "flags.md"
SHARED = "Flags of every fine-tuning task"
DEFAULT_IN_HELP = re.compile(r" ?Default: (.*?)\.(?= [A-Z]|$)")
INTRODUCTION = """\
# Flags

<!-- Written by scripts/write_flags.py. Change a flag's declaration, and run that script again. -->

Find every command and flag here; `mlx-mlm COMMAND --help` prints the same. In Python and in a config file, write a flag
without its dashes: `--max-seq-length` is `max_seq_length`. Turn a switch off with `--no-`, as in `--no-keep-best`.
"""


class Flag(NamedTuple):
    group: str
    name: str
    default: str
    meaning: str


def commands(group=main, path=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            if command.invoke_without_command:
                yield " ".join((*path, name)), command
            yield from commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


def markdown(text):
    """Help text on one line, with flags as code, and with nothing that Markdown would take for markup."""
    parts = re.split(r"(`[^`]*`|(?<![\w-])--[a-z](?:[\w-]*\w)?)", " ".join(text.replace("\b", "").split()))
    parts[::2] = [re.sub(r"([<*])", r"\\\1", part) for part in parts[::2]]
    parts[1::2] = [f"`{part.strip('`')}`" for part in parts[1::2]]
    return "".join(parts)


def flags_of(command):
    """In the order of ``--help``."""
    context, settings = click.Context(command), getattr(command, "settings", None)
    groups = {name: item.group for name, item in declarations(settings).items()} if settings else {}
    options = {option.name: option for option in command.params if isinstance(option, click.Option)}
    flags = []
    for name in dict.fromkeys([*getattr(settings, "main", ()), *options]):
        option = options[name]
        if option.hidden:
            continue
        first, *aliases = option.opts
        meaning = markdown(option.help or "")
        if option.multiple and "repeat" not in meaning.lower():
            meaning += " Repeatable."
        if aliases:
            meaning += f" Also {', '.join(f'`{alias}`' for alias in aliases)}."
        default = option.to_info_dict()["default"]
        if option.is_flag:
            shown = "on" if default is True else ""
        else:
            metavar = option.make_metavar(context).removesuffix(" RANGE")
            if "|" in metavar:
                meaning = f"{', '.join(f'`{choice}`' for choice in metavar.strip('[]').split('|'))}. {meaning}"
            else:
                first += f" {metavar}"
            values = default if isinstance(default, tuple) else [default]
            shown = ", ".join(f"`{value}`" for value in values if value not in (None, ""))
        if not shown and (described := DEFAULT_IN_HELP.search(meaning)):
            shown = described[1]
            meaning = meaning.replace(described[0], "").strip()
        flags.append(Flag(groups.get(name, OTHER_GROUP), f"`{first}`", shown, meaning))
    return flags


def tables(flags):
    groups = defaultdict(list)
    for flag in flags:
        groups[flag.group].append("| " + " | ".join(cell.replace("|", "\\|") for cell in flag[1:]) + " |")
    for group in sorted(groups, key=lambda group: (group != MAIN_GROUP, group == OTHER_GROUP)):
        yield "\n".join(
            [f"| {group if len(groups) > 1 else 'Flag'} | Default | Meaning |", "|---|---|---|", *groups[group]]
        )


def link(heading):
    return f"[{heading}](#{heading.lower().replace(' ', '-')})"


def page():
    found = dict(commands())
    flags = {name: flags_of(command) for name, command in found.items()}
    tasks = [name for name in found if name.startswith("finetune")]
    uses = Counter(flag for name in tasks for flag in flags[name])
    shared = [flag for flag, count in uses.items() if count == len(tasks) and flag.group != MAIN_GROUP]

    blocks = [INTRODUCTION.strip(), " · ".join(map(link, [*found, SHARED]))]
    for name, command in found.items():
        usage = " ".join(command.collect_usage_pieces(click.Context(command)))
        summary = markdown((command.help or "").strip().split("\n\n")[0])
        blocks += [f"## {name}", f"`mlx-mlm {name} {usage}`", summary]
        if name in tasks:
            blocks.append(f"It also takes the [{SHARED.lower()}](#{SHARED.lower().replace(' ', '-')}).")
        blocks += tables([flag for flag in flags[name] if name not in tasks or flag not in shared])
    blocks += [f"## {SHARED}", *tables(shared)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
