"""Flags made from declared settings."""

from collections.abc import Callable
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from mlx_mlm.common.settings import Declaration, Settings, declarations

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
        multiple=item.repeated,
        default=item.default,
        show_default=item.default not in (None, ()),
        metavar=item.metavar or "|".join(map(str, item.choices)) or None,
        help=item.help,
    )


def settings_options(settings: type[Settings]) -> Callable[[F], F]:
    """Give a command one flag for each of ``settings``."""

    def decorate(command: F) -> F:
        for item in reversed(declarations(settings).values()):
            command = _option(item)(command)
        return command

    return decorate


def typed(values: dict[str, Any]) -> dict[str, Any]:
    """Only the flags that the user typed, so that defaults never override a config file."""
    context = click.get_current_context()
    return {
        name: value for name, value in values.items() if context.get_parameter_source(name) != ParameterSource.DEFAULT
    }
