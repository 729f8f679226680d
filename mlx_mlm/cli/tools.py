"""``mlx-mlm convert``, ``tokenizer``, ``cache`` and ``doctor``."""

import json
import shlex
from collections.abc import Iterator
from typing import Any

import click

import mlx_mlm
from mlx_mlm.cli.options import echo, json_option, print_json, settings_options
from mlx_mlm.common.cache import CacheUsage
from mlx_mlm.common.units import format_size
from mlx_mlm.pretrained.settings import ConvertSettings
from mlx_mlm.vocabulary.settings import ExtendSettings, TokenizerSettings

WORDS_SHOWN = 12


@click.command("convert")
@click.argument("source")
@click.argument("dest", required=False)
@settings_options(ConvertSettings)
def convert(source: str, dest: str | None, **settings: Any) -> None:
    """Convert a model between the Hugging Face and MLX layouts, or quantise it.

    SOURCE is a Hub id or a folder. DEST is a folder, by default under ./weights, and is printed when it is written.
    """
    echo(mlx_mlm.convert(source, dest, **settings))


@click.group("tokenizer")
def tokenizer() -> None:
    """Train a tokenizer, or add your domain's words to a model's."""


@tokenizer.command("train")
@settings_options(TokenizerSettings)
@json_option
def tokenizer_train(as_json: bool, **options: Any) -> None:
    """Learn a vocabulary from your text, for a model trained from scratch."""
    result = mlx_mlm.train_tokenizer(**options)
    if as_json:
        print_json(result)
        return
    echo(f"Learned {result.vocab_size:,} tokens ({result.kind}): {result.tokens_per_word:.3f} tokens per word.")
    echo(f"The tokenizer is in {result.output}. Train a model with it:")
    echo(f"  mlx-mlm train --from-scratch tiny --tokenizer {shlex.quote(str(result.output))} --data PATH")


@tokenizer.command("extend")
@settings_options(ExtendSettings)
@json_option
def tokenizer_extend(as_json: bool, **options: Any) -> None:
    """Give a model a token for each of the words that it splits worst in your text."""
    result = mlx_mlm.extend_tokenizer(**options)
    if as_json:
        print_json(result)
        return
    more = ", ..." if len(result.words) > WORDS_SHOWN else ""
    echo(f"Words added: {len(result.words):,} ({', '.join(result.words[:WORDS_SHOWN])}{more})")
    echo(f"Tokens per word: {result.tokens_per_word_before:.3f} before, {result.tokens_per_word_after:.3f} after")
    echo(f"The model is in {result.output}. To learn the new words, it needs full training, not LoRA:")
    echo(f"  mlx-mlm train --model {shlex.quote(str(result.output))} --data PATH")


@click.group("cache", invoke_without_command=True)
@json_option
@click.pass_context
def cache(context: click.Context, as_json: bool) -> None:
    """Show the size of the caches, or clear them.

    MLX_MLM_CACHE sets their folder, and MLX_MLM_CACHE_SIZE their cap.
    """
    context.obj = as_json
    if context.invoked_subcommand is None:
        _print_usage(mlx_mlm.cache_usage(), as_json=as_json)


@cache.command("clear")
@json_option
@click.pass_context
def cache_clear(context: click.Context, as_json: bool) -> None:
    """Empty the caches, except for what a running command uses."""
    usage = mlx_mlm.clear_cache()
    as_json = as_json or context.obj
    if not as_json:
        echo(f"Removed {format_size(usage.removed_bytes)}.")
    _print_usage(usage, as_json=as_json)


def _print_usage(usage: CacheUsage, *, as_json: bool) -> None:
    if as_json:
        print_json(usage)
        return
    echo(f"{usage.path} holds {format_size(usage.bytes)}, of {format_size(usage.cap)} allowed.")
    for name, size in usage.caches.items():
        echo(f"  {name:<11}{format_size(size):>8}")


@click.command("doctor")
@click.option("--benchmark", is_flag=True, help="Time every kernel again, and then this machine: about a minute.")
@json_option
def doctor(benchmark: bool, as_json: bool) -> None:
    """Show versions, the device, and which path each op takes."""
    from mlx_mlm.ops.cpu.toolchain import forget_failures
    from mlx_mlm.ops.diagnosis import diagnose

    forget_failures()
    found = diagnose(race_again=benchmark)
    if benchmark:
        from mlx_mlm.training.machine_speed import measure

        found["benchmark"] = measure()
    echo(json.dumps(found) if as_json else "\n".join(_doctor_lines(found)))


def _doctor_lines(found: dict[str, Any]) -> Iterator[str]:
    facts = {**found["versions"], "device": found["device"], "MLX's products": found["products"]}
    yield from _table([[name, value] for name, value in facts.items()])
    yield ""
    choices = {
        label: each for name, op in found["ops"].items() for label, each in op.get("classes", {name: op}).items()
    }
    yield from _table([[label, each["path"], _reason(each)] for label, each in choices.items()])
    if speed := found.get("benchmark"):
        yield ""
        rates = [[f"products in {dtype}", f"{rate / 1e9:,.0f} GFLOP/s"] for dtype, rate in speed["products"].items()]
        yield from _table([*rates, ["memory", f"{speed['bytes_per_second'] / 1e9:,.0f} GB/s"]])
        yield ""
        rows = [["forward and backward", "tokens/s", "in plain MLX", "ratio"]]
        for title, step in speed["steps"].items():
            rows.append([title, f"{step['chosen']:,.0f}", f"{step['reference']:,.0f}", f"{step['ratio']:.2f}"])
        yield from _table(rows)


def _reason(choice: dict[str, Any]) -> str:
    if "ratio" not in choice:
        return choice["reason"]
    times = f"{1000 * choice['kernel_seconds']:.2f} ms against {1000 * choice['other_seconds']:.2f}"
    return f"{choice['reason']}: {choice['ratio']:.2f} times as fast, {times}"


def _table(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
