"""The settings that every run has, whatever it trains."""

import abc
import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import setting
from mlx_mlm.common.units import parse_duration
from mlx_mlm.training.schedules import SCHEDULES
from mlx_mlm.training.settings.adapters import AdapterSettings
from mlx_mlm.training.settings.memory import MemorySettings
from mlx_mlm.training.settings.presets import SIZES
from mlx_mlm.training.settings.reporting import ReportSettings
from mlx_mlm.training.settings.start import ModelChoice

DEFAULT_EPOCHS = 3
DEFAULT_OUTPUT = "weights/adapted"
LENGTHS = ("steps", "epochs", "time")  # the ways to say how long a run is
WEIGHT_DECAYS = {"adamw": 0.01, "stable-adamw": 1e-5}  # each optimizer, with its default
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def _duration(text: str) -> str:
    parse_duration(text)
    return text


def _interval(text: str) -> str:
    return text if text.isdecimal() else _duration(text)


@dataclass(frozen=True, kw_only=True)
class RunSettings(ReportSettings, MemorySettings, AdapterSettings, ModelChoice, abc.ABC):
    command: ClassVar[str]  # what follows ``mlx-mlm``

    output: str = setting(DEFAULT_OUTPUT, "The folder to write.", aliases=("output_dir",), metavar="DIR")
    valid_data: tuple[str, ...] = setting(
        (), "Text to evaluate on, in place of a split.", aliases=("validation_file",), metavar="PATH"
    )
    valid_fraction: float | None = setting(
        None, "The share of the text to hold out; 0: none. Default: 5%, up to 50,000 tokens.", minimum=0, below=1
    )

    steps: int | None = setting(
        None, "Train for this many optimizer steps.", aliases=("max_steps", "iters"), minimum=1, maximum=10**9
    )
    epochs: float | None = setting(
        None,
        f"Or for this many passes. Default: {DEFAULT_EPOCHS}.",
        aliases=("num_train_epochs",),
        above=0,
        maximum=10**6,
    )
    time: str | None = setting(None, "Or finish within this time, such as 45m.", parse=_duration, metavar="DURATION")

    batch_size: int = setting(16, "Rows in each optimizer step, over all machines.", minimum=1)
    batch_ramp: float = setting(
        0.0, "The share of the run over which steps grow evenly to --batch-size rows.", minimum=0, maximum=1
    )
    label_smoothing: float = setting(
        0.0,
        "The share of each target spread over the vocabulary.",
        aliases=("label_smoothing_factor",),
        minimum=0,
        below=1,
    )

    learning_rate: float = setting(5e-5, "The peak learning rate.", minimum=0)
    schedule: str = setting(
        "linear",
        "How it falls. wsd: warm-up, stable, then a linear decay; wsd-sqrt: the same with a 1-sqrt decay.",
        aliases=("lr_scheduler_type",),
        choices=tuple(SCHEDULES),
    )
    warmup: float = setting(
        0.05, "A share of the run, or from 1 up a number of steps.", aliases=("warmup_steps", "warmup_ratio"), minimum=0
    )
    decay: float = setting(0.2, "The share of the run over which wsd and wsd-sqrt decay.", above=0, maximum=1)
    optimizer: str = setting("adamw", "The optimizer.", choices=tuple(WEIGHT_DECAYS))
    weight_decay: float | None = setting(
        None, "Decoupled decay, of all but norms and biases. Default: 0.01; for stable-adamw, 1e-5.", minimum=0
    )
    adam_beta1: float = setting(0.9, "The decay of the gradient's mean.", minimum=0, below=1)
    adam_beta2: float = setting(0.999, "The decay of its square's mean.", minimum=0, below=1)
    adam_epsilon: float = setting(1e-8, "Added to the update's denominator.", above=0)
    max_grad_norm: float = setting(1.0, "Clip the gradient to this length; 0: never.", minimum=0)
    dropout: float | None = setting(None, "Replace all of the model's dropout rates.", minimum=0, below=1)
    dtype: str | None = setting(
        None,
        "The precision of products; the weights stay float32. Default: float16 on an M1 or M2, bfloat16 on other "
        "GPUs, float32 on a CPU. If float16 overflows, the run goes on in bfloat16.",
        choices=tuple(_DTYPES.values()),
        parse=lambda name: _DTYPES.get(name, name),
    )
    seed: int = setting(0, "Decides data order, masks and dropout.", minimum=0, below=2**32)

    eval_every: int | None = setting(
        None,
        "Steps between evaluations; 0: only before and after. Default: up to ten, costing about a tenth of the time.",
        aliases=("eval_steps",),
        minimum=0,
    )
    save_every: str = setting(
        "10m",
        "Steps, or a duration, between checkpoints; 0: only at the end.",
        aliases=("save_steps",),
        parse=_interval,
        metavar="STEPS|DURATION",
    )
    keep_checkpoints: int = setting(
        2, "How many of the latest checkpoints to keep, beside the best.", aliases=("save_total_limit",), minimum=1
    )
    patience: int | None = setting(None, "Stop after this many evaluations in a row without a new best.", minimum=1)
    keep_best: bool = setting(
        False, "Make the best evaluated checkpoint the result, not the last.", aliases=("load_best_model_at_end",)
    )
    resume: bool = setting(False, "Continue the run in --output, or start it if there is none.")
    overwrite: bool = setting(False, "Replace the run in --output.", aliases=("overwrite_output_dir",))
    dry_run: bool = setting(False, "Time a few steps and print the plan. Nothing is written to --output.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weight_decay is None:
            object.__setattr__(self, "weight_decay", WEIGHT_DECAYS[self.optimizer])
        lengths = [f"--{name}" for name in LENGTHS if getattr(self, name) is not None]
        unevaluated = self.valid_fraction == 0 and (self.patience or self.keep_best)
        problems = [
            (len(lengths) > 1, f"{' and '.join(lengths)} each say how long to train. Keep one."),
            (self.resume and self.overwrite, "--resume keeps the run, and --overwrite replaces it. Choose one."),
            (self.valid_fraction and self.valid_data, "Give --valid-data or --valid-fraction, not both."),
            (unevaluated, "--patience and --keep-best need evaluation, which --valid-fraction 0 turns off."),
            (self.patience and self.eval_every == 0, "--patience needs evaluations, which --eval-every 0 turns off."),
            (not self.output.strip(), "--output is empty. Name a folder."),
        ]
        for broken, message in problems:
            if broken:
                raise MlxMlmError(message)

    @property
    @abc.abstractmethod
    def method(self) -> str:
        """The file in ``training.methods`` that carries this run out."""

    @property
    def length(self) -> str:
        """How long the run is, as a flag."""
        if self.steps or self.time:
            return f"--steps {self.steps}" if self.steps else f"--time {self.time}"
        return f"--epochs {self.epochs or DEFAULT_EPOCHS:g}"

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def overridden(base: dict[str, Any], newer: dict[str, Any]) -> dict[str, Any]:
    """Settings from two places, the ``newer`` winning. Its way of giving the run's length replaces the other's."""
    if any(newer.get(name) is not None for name in LENGTHS):
        base = {name: value for name, value in base.items() if name not in LENGTHS}
    if newer.get("from_scratch") not in (None, *SIZES):  # A config.json names its own.
        base = {name: value for name, value in base.items() if name != "architecture"}
    return base | newer
