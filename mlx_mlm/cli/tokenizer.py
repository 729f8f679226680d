"""``mlx-mlm tokenizer``."""

import shlex
from typing import Any

import click

from mlx_mlm.cli.options import json_option, print_json, settings_options
from mlx_mlm.vocabulary.settings import ExtendSettings, TokenizerSettings

WORDS_SHOWN = 12


@click.group("tokenizer")
def command() -> None:
    """Train a tokenizer, or add your domain's words to a model's."""


@command.command("train")
@settings_options(TokenizerSettings)
@json_option
def train(as_json: bool, **options: Any) -> None:
    """Learn a vocabulary from your text, for a model trained from scratch."""
    from mlx_mlm.vocabulary.train import train_tokenizer

    result = train_tokenizer(**options)
    if as_json:
        print_json(result)
        return
    click.echo(f"Learned {result.vocab_size:,} tokens ({result.kind}): {result.tokens_per_word:.3f} tokens per word.")
    click.echo(f"The tokenizer is in {result.output}. Train a model with it:")
    click.echo(f"  mlx-mlm train --from-scratch tiny --tokenizer {shlex.quote(str(result.output))} --data PATH")


@command.command("extend")
@settings_options(ExtendSettings)
@json_option
def extend(as_json: bool, **options: Any) -> None:
    """Give a model a token for each of the words that it splits worst in your text."""
    from mlx_mlm.vocabulary.extend import extend_tokenizer

    result = extend_tokenizer(**options)
    if as_json:
        print_json(result)
        return
    more = ", ..." if len(result.words) > WORDS_SHOWN else ""
    click.echo(f"Words added: {len(result.words):,} ({', '.join(result.words[:WORDS_SHOWN])}{more})")
    click.echo(f"Tokens per word: {result.tokens_per_word_before:.3f} before, {result.tokens_per_word_after:.3f} after")
    click.echo(f"The model is in {result.output}. To learn the new words, it needs full training, not LoRA:")
    click.echo(f"  mlx-mlm train --model {shlex.quote(str(result.output))} --data PATH")
