"""``mlx-mlm demo``."""

import click

from mlx_mlm.cli.train import print_result


@click.command("demo")
@click.option("--output", default="weights/demo", show_default=True, metavar="DIR", help="The folder to write.")
@click.option("--steps", type=click.IntRange(1), help="Optimizer steps. Default: a few hundred.")
def command(output: str, steps: int | None) -> None:
    """Adapt a tiny BERT to the Python language reference, and show what it learned.

    If the Hub cannot be reached, a tiny model is trained from scratch instead.
    """
    from mlx_mlm.training.demo import demo

    result, before, after = demo(output, steps)
    for old, new in zip(before, after, strict=True):
        click.secho(f"\n{old.text}", bold=True)
        for label, filled in (("before", old), ("after", new)):
            click.echo(f"  {label:<8}" + ", ".join(f"{fill.token} {fill.score:.0%}" for fill in filled.masks[0]))
    click.echo()
    print_result(result)
