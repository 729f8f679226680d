"""Chooses the batch, learning rate, dropout and warm-up of a run. docs/training.md has the rules as a table."""

import dataclasses
import logging
import math
from typing import Any, NamedTuple

from mlx_mlm.common.units import parse_duration
from mlx_mlm.data.packing import RowSource
from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.ops import device
from mlx_mlm.pretrained.config_files import with_dropout
from mlx_mlm.tasks.base import Task
from mlx_mlm.tasks.finetuned import task_of
from mlx_mlm.tasks.presets import training_defaults
from mlx_mlm.tasks.settings import DEFAULT_EPOCHS, DEFAULT_WARMUP, FinetuneSettings, RunSettings
from mlx_mlm.tasks.train_settings import OBJECTIVES, TrainSettings

logger = logging.getLogger(__name__)

BATCH_SIZE = 16
CAUTIOUS_RATE = 5e-5
BASE_WIDTH = 768

FEWEST_TOKENS, MOST_TOKENS = 512, 8192  # in a step of adapting
ADAPTING_RATE = 2e-4  # at the base width and the most tokens
# The share of that rate for families that need less.
FAMILY_FACTORS = {"modernbert": 0.25, "albert": 0.25, "deberta-v2": 0.5}
STEPS_FOR_FULL_RATE = 64
WARMUP_STEPS, LONGEST_WARMUP = 10, 0.3
MOST_PASSES_WITHOUT_DROPOUT = 6

FINETUNING_RATE = 5e-5  # at the base width
MOST_FINETUNING_RATE = 7e-4
FINETUNING_BATCHES = [16, 8, 4]
ENOUGH_STEPS = 300

LORA_FACTOR = 10
MOST_RATE = 3e-3


class Defaults(NamedTuple):
    batch_size: int
    learning_rate: float
    dropout: float | None = None  # None: the model's own
    warmup: float = DEFAULT_WARMUP


def _token_flops(config: EncoderConfig) -> float:
    """About what one token costs in training, when a third of the tokens are targets."""
    width = config.hidden_size
    return 6 * (config.num_hidden_layers * 12 * width**2 + config.vocab_size * config.output_width / 3)


def _planned_tokens(settings: RunSettings, config: EncoderConfig, epoch: float, machines: int) -> float:
    """The tokens of a run whose length is given in time or epochs."""
    if settings.time:
        return parse_duration(settings.time) * machines * device.typical_flops() / _token_flops(config)
    return (settings.epochs or DEFAULT_EPOCHS) * epoch


def _for_adapting(settings: RunSettings, config: EncoderConfig, rows: RowSource, machines: int) -> Defaults:
    row_tokens = rows.length * rows.fill
    epoch = len(rows) * row_tokens
    if settings.steps:  # The steps' size is then part of the run's length, which the user has chosen.
        batch_size = settings.batch_size or BATCH_SIZE
        tokens = settings.steps * min(batch_size, len(rows)) * row_tokens
    else:
        tokens = _planned_tokens(settings, config, epoch, machines)
        wanted = min(max(4 * math.sqrt(tokens), FEWEST_TOKENS), MOST_TOKENS)
        batch_size = settings.batch_size or 2 ** max(0, round(math.log2(wanted / row_tokens)))
    step_tokens = min(batch_size, len(rows)) * row_tokens
    full_rate = ADAPTING_RATE * FAMILY_FACTORS.get(config.model_type, 1.0) * BASE_WIDTH / config.hidden_size
    rate = full_rate * math.sqrt(min(1, step_tokens / MOST_TOKENS))
    # Adam's first steps move every weight by the whole rate, and a run of few steps cannot repair that.
    steps = tokens / step_tokens
    rate = min(rate, max(CAUTIOUS_RATE, full_rate * math.sqrt(steps / STEPS_FOR_FULL_RATE)))
    warmup = round(min(max(WARMUP_STEPS / steps, DEFAULT_WARMUP), LONGEST_WARMUP), 2)
    return Defaults(batch_size, rate, 0.0 if tokens <= MOST_PASSES_WITHOUT_DROPOUT * epoch else None, warmup)


def _for_finetuning(settings: RunSettings, config: EncoderConfig, rows: RowSource) -> Defaults:
    examples = (settings.epochs or DEFAULT_EPOCHS) * len(rows)
    sizes = [BATCH_SIZE] if settings.steps or settings.time else FINETUNING_BATCHES
    batch_size = settings.batch_size or next((size for size in sizes if examples / size >= ENOUGH_STEPS), sizes[-1])
    rate = FINETUNING_RATE * (BASE_WIDTH / config.hidden_size) ** 2 * math.sqrt(min(1, batch_size / BATCH_SIZE))
    return Defaults(batch_size, min(rate, MOST_FINETUNING_RATE))


def defaults_for(settings: RunSettings, config: EncoderConfig, rows: RowSource, machines: int) -> Defaults:
    if isinstance(settings, TrainSettings) and settings.from_scratch:
        scratch = training_defaults(settings.from_scratch, config.model_type, OBJECTIVES[settings.objective].rate_from)
        defaults = Defaults(BATCH_SIZE, scratch["learning_rate"])
    elif isinstance(settings, TrainSettings) and settings.is_adapting:
        defaults = _for_adapting(settings, config, rows, machines)
    elif isinstance(settings, FinetuneSettings) and task_of(settings.origin) != settings.task_name:
        defaults = _for_finetuning(settings, config, rows)
    else:  # Other objectives were not swept, and a model that knows its task would lose it at a higher rate.
        defaults = Defaults(BATCH_SIZE, CAUTIOUS_RATE)
    rate = min(defaults.learning_rate * (LORA_FACTOR if settings.lora_rank else 1), MOST_RATE)
    return defaults._replace(learning_rate=float(f"{rate:.2g}"))


def apply_defaults(task: Task[Any], model: MaskedLM, defaults: Defaults) -> None:
    """Fill in the settings of a new run that were not given, and give the model the dropout that was chosen."""
    missing = {name: value for name, value in defaults._asdict().items() if getattr(task.settings, name) is None}
    task.settings = dataclasses.replace(task.settings, **missing)
    for part in model.modules() if "dropout" in missing else ():
        if isinstance(getattr(part, "config", None), EncoderConfig):
            part.config = with_dropout(part.config, defaults.dropout)


def describe_choices(given: RunSettings, chosen: RunSettings) -> None:
    names = [*Defaults._fields, "mask_rate", "temperature"]
    filled = [name for name in names if getattr(given, name, None) is None and getattr(chosen, name, None) is not None]
    if filled:
        flags = " ".join(f"--{name.replace('_', '-')} {getattr(chosen, name):g}" for name in filled)
        logger.info("Chosen for this model, data and length: %s", flags)
