"""The model of ``--from-scratch``: a shape, a tokenizer that is given or trained, and random weights."""

import dataclasses
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import is_pipe
from mlx_mlm.data.tokenizing import load_tokenizer
from mlx_mlm.inference.settings import DEFAULT_LENGTH
from mlx_mlm.models.config import Ability, BertConfig, EncoderConfig, ModernBertConfig
from mlx_mlm.pretrained.config_files import read_config
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.loading import MAX_SPARE_ROWS, Pretrained
from mlx_mlm.pretrained.new_models import fresh
from mlx_mlm.pretrained.tokenizer import Tokenizer, with_cls_last, with_sentinels
from mlx_mlm.pretrained.tokenizer_files import vocabulary_files
from mlx_mlm.tasks.memory import check_new_model_fits
from mlx_mlm.tasks.presets import ARCHITECTURES, HEAD_WIDTH, preset
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.vocabulary.settings import MAX_VOCABULARY, MIN_VOCABULARY, SAMPLE_CHARACTERS
from mlx_mlm.vocabulary.train import learn, learn_with_sentinels, read_sample

logger = logging.getLogger(__name__)


def scratch_model(
    settings: TrainSettings, head_options: Callable[[EncoderConfig], Mapping[str, Any]], heads: int | None = None
) -> Pretrained:
    """``head_options`` gives the ``task`` and any ``labels`` for a config.

    A preset size gets ``heads`` attention heads in place of its own, if they divide its width.
    """
    assert settings.from_scratch
    keys: dict[str, Any] = {}
    files: list[Path] = []
    if settings.architecture:
        config = preset_config(settings.from_scratch, settings.architecture, settings.max_seq_length or 0)
        if heads and config.attention_width % heads == 0:
            config = dataclasses.replace(config, num_attention_heads=heads)
    else:
        files.append(Path(settings.from_scratch))
        if not files[0].is_file():
            raise MlxMlmError(f"There is no file {files[0]}. Check the path after --from-scratch.")
        config, keys = read_config(files[0])
    # Refused before a tokenizer is trained.
    settings.check_architecture(config.model_type)
    settings.row_length(config.max_length)
    check_new_model_fits(config.with_vocabulary(MIN_VOCABULARY, 0), settings)

    if settings.tokenizer is None:
        tokenizer = _trained_tokenizer(settings, config)
    else:
        folder = Path(os.path.expanduser(settings.tokenizer))  # noqa: PTH111 (Path's raises for an unknown user)
        if os.path.isfile(folder):  # noqa: PTH113
            raise MlxMlmError(f"--tokenizer {settings.tokenizer} is a file. Give its folder, {folder.parent}.")
        borrowed = load_tokenizer(settings.tokenizer)[0]
        tokenizer = Tokenizer(borrowed.backend, borrowed.special_tokens)  # without the other model's conventions
        files += vocabulary_files(folder)
        if Ability.FILLS_SPANS in config.abilities:
            tokenizer = with_sentinels(tokenizer.backend, tokenizer.special_tokens)
    if FAMILIES[config.model_type].cls_last:
        tokenizer = with_cls_last(tokenizer)
    config = _fitted(config, tokenizer, keep_padding="vocab_size" in keys)
    check_new_model_fits(config, settings)
    return fresh(
        config,
        tokenizer,
        name=settings.origin,
        seed=settings.seed,
        dropout=settings.dropout,
        config_keys=keys,
        files=files,
        **head_options(config),
    )


def preset_config(size: str, architecture: str, row_length: int) -> EncoderConfig:
    family = FAMILIES[architecture]
    shape = preset(size, architecture)
    positions = family.defaults.get("max_position_embeddings", DEFAULT_LENGTH)
    values: dict[str, Any] = {
        "model_type": architecture,
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.width // HEAD_WIDTH,
        "intermediate_size": shape.inner,
        "max_position_embeddings": max(positions, row_length),
        "initializer_range": shape.initializer_range,
        **family.fixed,
    }
    values |= family.scratch_fields(values)
    if family.config is ModernBertConfig:
        values["local_attention"] = shape.window
    config = family.config(**values)
    if isinstance(config, BertConfig):
        return dataclasses.replace(
            config, max_position_embeddings=config.first_position + config.max_position_embeddings
        )
    return config


def _trained_tokenizer(settings: TrainSettings, config: EncoderConfig) -> Tokenizer:
    for name in settings.data:
        if is_pipe(name):
            raise MlxMlmError(
                f"--data {name} can be read only once, and training a tokenizer first would read it twice. "
                "Save the text to a file, or give a --tokenizer."
            )
    size = settings.vocab_size or config.vocab_size
    kind = ARCHITECTURES[config.model_type]
    if not MIN_VOCABULARY <= size <= MAX_VOCABULARY:
        raise MlxMlmError(
            f"{settings.from_scratch}: vocab_size is {size:,}, and a tokenizer can be trained with {MIN_VOCABULARY} to "
            f"{MAX_VOCABULARY:,} tokens. Give --vocab-size or --tokenizer."
        )
    logger.info("Training a tokenizer (%s) of up to %s tokens.", kind, f"{size:,}")
    # The readers' notices are shown later, when the same files are tokenized.
    sample = read_sample(settings.data, settings, SAMPLE_CHARACTERS, notices=False)
    if Ability.FILLS_SPANS in config.abilities:
        return learn_with_sentinels(sample, size)
    return learn(sample, kind, size, FAMILIES[config.model_type].special_tokens, lowercase=False)


def _fitted(config: EncoderConfig, tokenizer: Tokenizer, *, keep_padding: bool) -> EncoderConfig:
    """``config`` with the tokenizer's size and padding id. The maximum sequence length stays the same."""
    pad_id = FAMILIES[config.model_type].fixed.get("pad_token_id", tokenizer.pad_id)
    if pad_id != tokenizer.pad_id:
        raise MlxMlmError(
            f"A model of type {config.model_type} takes the id {pad_id} for padding, and this tokenizer pads with "
            f"{tokenizer.pad_id}. Choose another --tokenizer, or leave it out."
        )
    size = max(tokenizer.backend.get_vocab().values()) + 1
    if keep_padding and size <= config.vocab_size <= size + MAX_SPARE_ROWS:
        size = config.vocab_size
    elif keep_padding:
        logger.info("vocab_size follows the tokenizer: %s, not the config's %s.", f"{size:,}", f"{config.vocab_size:,}")
    fitted = config.with_vocabulary(size, tokenizer.pad_id)
    if tokenizer.suffix:
        fitted = fitted.with_end_token(tokenizer.suffix[-1])
    # RoBERTa's positions begin after its padding id.
    positions = fitted.max_position_embeddings + config.max_length - fitted.max_length
    return dataclasses.replace(fitted, max_position_embeddings=positions)
