"""``mlx-mlm audit``."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

import mlx_mlm
from mlx_mlm.cli.options import echo, json_option, print_json, settings_options
from mlx_mlm.common.units import counted
from mlx_mlm.data.files import printable
from mlx_mlm.privacy.settings import AuditSettings

if TYPE_CHECKING:
    from mlx_mlm.privacy.audit import Audit

logger = logging.getLogger(__name__)


@click.command("audit")
@settings_options(AuditSettings)
@json_option
def audit(as_json: bool, **options: Any) -> None:
    """List the names, numbers, dates and addresses that a model has memorised from its training text.

    It prints them, so keep its output as private as that text. An empty list is no guarantee.
    """
    result = mlx_mlm.audit(**options)
    if result.memorised:
        logger.warning("This output quotes the training text. Keep it as private as that text.")
    if not result.complete:
        logger.warning("Only the most repeated strings were tested. To test more, raise --max-strings.")
    if as_json:
        print_json(result)
        return
    for line in _lines(result):
        echo(line)


def _lines(result: "Audit") -> Iterator[str]:
    if result.memorised:
        yield f"{'Model':>7}{'Base':>9}{'Count':>8}  {'Kind':<9}String"
        for item in result.memorised:
            base = "" if item.base_probability is None else f"{item.base_probability:.0e}"
            yield f"{item.probability:7.1%}{base:>9}{item.count:8,}  {item.kind:<9}{printable(item.text)}"
        yield ""
    only = ", and the base model does not" if result.base else ""
    yield f"The model recovers {len(result.memorised):,} of {counted(result.tested, 'string')} tested{only}."
    yield f"Base model: {printable(result.base) if result.base else 'none, since it was trained from scratch'}."
    if result.untested_data:
        names = ", ".join(map(printable, result.untested_data))
        yield f"Not tested: the text of earlier stages of training, {names}. To test it, name it with --data."
    if result.unreadable:
        yield f"Not tested, for an unknown token or for their length: {counted(result.unreadable, 'string')}."
    if control := result.control:
        yield (
            f"Control: {control.recovered:,} of {counted(control.tested, 'held-out string')} ({control.rate:.1%}). "
            "That is how often the test lists a guess."
        )
    else:
        yield "There is no control: no held-out string was found. Name text that was not trained on with --valid-data."
    yield "This is no guarantee: the model may hold text that this test cannot find."
