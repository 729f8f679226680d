"""What commands share: flags made from declared settings, texts as arguments, and results as JSON."""

import dataclasses
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import MAIN_GROUP, OTHER_GROUP, Declaration, Settings, declarations
from mlx_mlm.common.terminal import escaped
from mlx_mlm.data.files import printable

MAX_PADDING = 40  # A longer name in a table moves only its own row.

F = TypeVar("F", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, and nothing else.")


def _option(item: Declaration) -> Callable[[F], F]:
    names = [item.flag, *(f"--{alias}" for alias in item.aliases), item.name]
    if item.kind is bool:
        names[0] += f"/--no-{item.flag[2:]}"
        return click.option(*names, default=item.default, help=item.help)
    return click.option(
        *names,
        type=str if item.parse else item.kind,
        multiple=item.repeated or item.joined,
        default=item.default,
        show_default=item.default not in (None, ()),
        metavar=item.metavar or "|".join(map(str, item.choices)) or None,
        help=item.help,
        hidden=item.hidden,
    )


def settings_options(settings: type[Settings]) -> Callable[[F], F]:
    """Give a command one flag for each of ``settings``."""

    def decorate(command: F) -> F:
        for item in reversed(declarations(settings).values()):
            command = _option(item)(command)
        return command

    return decorate


class GroupedCommand(click.Command):
    """A command whose ``--help`` lists the flags of ``settings`` under the headings of their groups."""

    def __init__(self, *arguments: Any, settings: type[Settings], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.settings = settings

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups = {name: item.group for name, item in declarations(self.settings).items()}
        params = {str(param.name): param for param in self.get_params(ctx)}
        sections: dict[str, list[tuple[str, str]]] = {MAIN_GROUP: []}
        for name in dict.fromkeys([*self.settings.main, *params]):
            if record := params[name].get_help_record(ctx):
                sections.setdefault(groups.get(name, OTHER_GROUP), []).append(record)
        for heading in sorted(sections, key=lambda heading: heading == OTHER_GROUP):
            if sections[heading]:
                with formatter.section(heading):
                    formatter.write_dl(sections[heading])


def typed(values: dict[str, Any]) -> dict[str, Any]:
    """Only the flags that the user typed, so that defaults never override a config file."""
    context = click.get_current_context()
    return {
        name: value for name, value in values.items() if context.get_parameter_source(name) != ParameterSource.DEFAULT
    }


def given_or_piped(texts: tuple[str, ...], options: dict[str, Any], files: str = "data") -> list[str] | None:
    """The texts given as arguments. If there are none, return None and add the files or "-" to ``options``."""
    if texts == ("-",) or not (texts or options[files]):
        if not texts and (sys.stdin is None or sys.stdin.isatty()):
            raise MlxMlmError("There is no text. Give some in quotes, pipe it in, or name a file with --data.")
        options["data"] = (*options["data"], "-")
        options["split_by"] = "line" if options["split_by"] == "auto" else options["split_by"]
        return None
    if options[files] and all(map(os.path.exists, texts)):
        options[files] = (*options[files], *texts)  # the rest of a glob that the shell expanded
        return None
    if "-" in texts:
        raise MlxMlmError("Give either texts or - for standard input, not both.")
    if not options[files] and all(map(os.path.isfile, texts)):
        logging.getLogger(__name__).warning("The name of a file is taken as the text. To read the file, give --data.")
    # In an ASCII locale, Python leaves the non-ASCII bytes of an argument undecoded.
    return [os.fsencode(text).decode("utf-8", "surrogateescape") for text in texts]


def echo(text: object = "", *, styled: bool = False) -> None:
    """Print a line, with its control characters escaped. A caller that adds styles escapes users' text itself."""
    click.echo(text if styled else escaped(str(text)))


def present_fields(result: Any) -> dict[str, Any]:
    """A dataclass as a dictionary, without the fields that are None."""
    return dataclasses.asdict(result, dict_factory=lambda items: {k: v for k, v in items if v is not None})


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table whose first column has names and whose others have numbers. Every cell is escaped."""
    from rich.cells import cell_len

    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(MAX_PADDING, max(map(cell_len, column))) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        numbers = (gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))
        lines.append("  ".join([row[0] + gaps[0], *numbers]))
    return lines


def print_json(result: Any, *, omit_none: bool = False) -> None:
    """A dataclass, on one line."""
    echo(json.dumps(present_fields(result) if omit_none else dataclasses.asdict(result), default=str))
