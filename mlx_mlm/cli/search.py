"""``mlx-mlm index`` and ``search``."""

import shutil
import textwrap
from typing import TYPE_CHECKING, Any

import click

import mlx_mlm
from mlx_mlm.cli.options import echo, given_or_piped, json_option, print_json, settings_options
from mlx_mlm.common.units import counted
from mlx_mlm.data.files import printable
from mlx_mlm.retrieval.settings import IndexSettings, SearchSettings

if TYPE_CHECKING:
    from mlx_mlm.indexing.search import SearchResult

WIDEST = 120  # characters of a line of a passage


@click.command("index")
@settings_options(IndexSettings)
@json_option
def index(as_json: bool, **options: Any) -> None:
    """Index documents for search. Run it again to embed what changed, and to drop what was deleted."""
    result = mlx_mlm.index(**options)
    if as_json:
        print_json(result)
        return
    sizes = f"{counted(result.documents, 'document')} as {counted(result.passages, 'passage')}"
    echo(f"Indexed {sizes} in {printable(result.output)}.")
    echo(f"Embedded {result.embedded:,}, and kept the vectors of {result.passages - result.embedded:,}.")
    echo(f"Language of lexical search: {result.language}.")


@click.command("search")
@click.argument("queries", nargs=-1, metavar="[QUERY]...")
@settings_options(SearchSettings)
@json_option
def search(queries: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Find the passages of an index that best answer each query.

    With no QUERY and no --data, each line of standard input is one.
    """
    given = given_or_piped(queries, options)
    for number, result in enumerate(mlx_mlm.search(given, **options)):
        if as_json:
            print_json(result)
        else:
            if number:
                echo()
            _print_result(result)


def _print_result(result: "SearchResult") -> None:
    width = max(40, min(WIDEST, shutil.get_terminal_size().columns))
    echo(click.style(printable(result.query), bold=True), styled=True)
    if not result.hits:
        echo("No passage matches.")
    for rank, hit in enumerate(result.hits, 1):
        title = f"  {printable(hit.title)}" if hit.title else ""
        echo(f"\n{rank:>2}. {hit.score:.4f}  {printable(hit.source, 500)}{title}")
        echo(textwrap.fill(hit.text, width, initial_indent="    ", subsequent_indent="    "))
