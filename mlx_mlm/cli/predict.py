"""``mlx-mlm predict``."""

from typing import TYPE_CHECKING, Any

import click

from mlx_mlm.cli.options import given_or_piped, json_option, print_json, settings_options
from mlx_mlm.data.readers.files import printable
from mlx_mlm.inference.predicting.settings import PredictSettings

if TYPE_CHECKING:
    from mlx_mlm.inference.predicting.classes import Passage, Prediction
    from mlx_mlm.inference.predicting.entities import Tagged

SHOWN = 200  # characters of a text


@click.command("predict")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@settings_options(PredictSettings)
@json_option
def command(texts: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Label texts, find their entities, or sort them for a query, with a fine-tuned model.

    With no TEXT or --data, or with -, each line of standard input is a text.
    """
    given = given_or_piped(texts, options)
    PredictSettings(**options)
    from mlx_mlm.inference.predicting.classes import Passage
    from mlx_mlm.inference.predicting.entities import Tagged
    from mlx_mlm.inference.predicting.predict import stream_predictions

    for result in stream_predictions(given, **options):
        if as_json:
            print_json(result, omit_none=True)
        elif isinstance(result, Passage):
            _print_passage(result)
        elif isinstance(result, Tagged):
            _print_entities(result)
        else:
            _print_prediction(result)


def _print_passage(passage: "Passage") -> None:
    if passage.rank == 1:
        click.echo(printable(passage.query, SHOWN))
    click.echo(f"{passage.rank:4}. {passage.score:8.4f}  {printable(passage.text, SHOWN)}")


def _print_entities(result: "Tagged") -> None:
    click.echo(printable(result.text, SHOWN))
    for entity in result.entities:
        place = f"{entity.start}:{entity.end}"
        click.echo(f"  {place:9}  {entity.score:.4f}  {printable(entity.label)}  {printable(entity.text, SHOWN)}")
    if not result.entities:
        click.echo("  (no entities)")


def _print_prediction(result: "Prediction") -> None:
    text = " | ".join(printable(text, SHOWN) for text in (result.text, result.text_pair) if text is not None)
    if result.labels is not None:
        answer = printable(", ".join(result.labels)) or "(no label)"
    else:
        answer = f"{result.score:.4f}" if result.label is None else f"{printable(result.label)}\t{result.score:.4f}"
    click.echo(f"{answer}\t{text}")
    for label, score in (result.scores or {}).items():
        click.echo(f"  {score:.4f}  {printable(label)}")
