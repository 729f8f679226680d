"""The settings that every run has. ``--help`` reads this file, so it imports nothing heavy."""

import abc
import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import is_pipe
from mlx_mlm.common.settings import DEFAULT_MODEL, Settings, declarations, redeclared, setting
from mlx_mlm.common.units import parse_duration, parse_size
from mlx_mlm.data.options import PairOptions
from mlx_mlm.inference.settings import CorpusSettings, InputSettings
from mlx_mlm.pretrained.model_names import LocationSettings

DEFAULT_TARGETS = ("attention", "mlp")


@dataclass(frozen=True, kw_only=True)
class ModelChoice(LocationSettings, CorpusSettings):
    model: str | None = setting(
        None,
        f"A Hub id or a folder. Default: {DEFAULT_MODEL}.",
        aliases=("model_name_or_path",),
        metavar="MODEL",
        path=True,
    )

    @property
    def origin(self) -> str:
        """The full name of the starting model; or from scratch, a description for messages."""
        return self.locate(str(self.model))


@dataclass(frozen=True, kw_only=True)
class AdapterSettings(Settings):
    """Which parameters are trained. By default, all of them."""

    group = "LoRA and freezing"

    lora_rank: int | None = setting(
        None,
        "Train LoRA adapters of this rank, such as 8, and freeze the rest.",
        aliases=("lora_r",),
        minimum=1,
    )
    lora_alpha: float | None = setting(
        None, "The adapters are scaled by this over the rank. Default: twice the rank.", above=0, maximum=10**6
    )
    lora_targets: tuple[str, ...] = setting(
        (),
        "Where adapters go: attention, mlp, head, or one kind of layer, such as mlp_in. Repeat it, or use commas. "
        f"Default: {','.join(DEFAULT_TARGETS)}.",
        metavar="PART",
    )
    quantize: int | None = setting(None, "Quantise the frozen base model to this many bits.", choices=(4, 8))
    freeze_embeddings: bool = setting(False, "Do not train the embeddings, nor an output layer that is tied to them.")
    freeze_layers: int | None = setting(
        None, "Neither train nor adapt this many of the lowest layers, nor the embeddings below them.", minimum=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        targets = {part.strip() for given in self.lora_targets for part in given.split(",")}
        object.__setattr__(self, "lora_targets", tuple(sorted(targets)))
        for name in ("lora_alpha", "lora_targets", "quantize"):
            if getattr(self, name) and not self.lora_rank:
                raise MlxMlmError(f"--{name.replace('_', '-')} is for LoRA. Add --lora-rank 8, or leave it out.")


def _size(text: str) -> str:
    parse_size(text)
    return text


@dataclass(frozen=True, kw_only=True)
class MemorySettings(Settings):
    """How a run is fitted to the machine. None of these changes what is learned."""

    group = "Memory"

    max_memory: str | None = setting(
        None,
        "The most memory to use, such as 6GB. Default: the machine's, minus a reserve for other programs.",
        parse=_size,
        metavar="SIZE",
    )
    micro_batch_size: int | None = setting(
        None, "Rows computed at once. It changes speed and memory, not the result. Default: what fits.", minimum=1
    )
    grad_checkpoint: bool | None = setting(
        None,
        "Compute each layer again in the backward pass, to save memory. Default: only if nothing else fits.",
        aliases=("gradient_checkpointing",),
    )


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    group = "Reports"

    log_every: int = setting(
        10, "Steps between progress lines, when not on a terminal.", aliases=("logging_steps",), minimum=1
    )
    report_to: tuple[str, ...] = setting(
        (),
        "Send the metrics to this tracker too. Repeat it for both; none turns a resumed run's off.",
        choices=("tensorboard", "wandb", "none"),
    )
    report_examples: int = setting(6, "Held-out sentences to quote in report.html; 0: none.", minimum=0, maximum=50)


DEFAULT_EPOCHS = 3
DEFAULT_WARMUP = 0.05
DEFAULT_OUTPUT = "weights/adapted"
LENGTHS = ("steps", "epochs", "time")  # the ways to say how long a run is
WEIGHT_DECAYS = {"adamw": 0.01, "stable-adamw": 1e-5}  # each optimizer, with its default
_CHECKPOINTS = "Evaluation and checkpoints"
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def _duration(text: str) -> str:
    parse_duration(text)
    return text


def _interval(text: str) -> str:
    return text if text.isdecimal() else _duration(text)


@dataclass(frozen=True, kw_only=True)
class RunSettings(ReportSettings, MemorySettings, AdapterSettings, ModelChoice, abc.ABC):
    group = "Optimizer"

    command: ClassVar[str]  # what follows ``mlx-mlm``

    output: str = setting(DEFAULT_OUTPUT, "The folder to write.", aliases=("output_dir",), metavar="DIR", path=True)
    valid_data: tuple[str, ...] = setting(
        (),
        "Text to evaluate on, in place of a split.",
        aliases=("validation_file",),
        metavar="PATH",
        path=True,
        group="Data",
    )
    valid_fraction: float | None = setting(
        None,
        "The share of the text to hold out; 0: none. Default: 5%, up to 50,000 tokens.",
        minimum=0,
        below=1,
        group="Data",
    )

    steps: int | None = setting(
        None,
        "Train for this many optimizer steps, in place of --epochs.",
        aliases=("max_steps", "iters"),
        minimum=1,
        maximum=10**9,
        group="Steps",
    )
    epochs: float | None = setting(
        None,
        f"Train for this many passes over the data. Default: {DEFAULT_EPOCHS}.",
        aliases=("num_train_epochs",),
        above=0,
        maximum=10**6,
        group="Steps",
    )
    time: str | None = setting(
        None,
        "Finish within this time, such as 45m, in place of --epochs.",
        parse=_duration,
        metavar="DURATION",
        group="Steps",
    )

    batch_size: int | None = setting(
        None,
        "Rows in each optimizer step, over all machines. Default: by the run's length; with --steps, 16.",
        minimum=1,
        group="Steps",
    )
    batch_ramp: float = setting(
        0.0,
        "The share of the run over which steps grow evenly to --batch-size rows.",
        minimum=0,
        maximum=1,
        group="Steps",
    )
    label_smoothing: float = setting(
        0.0,
        "The share of each target spread over the vocabulary.",
        aliases=("label_smoothing_factor",),
        minimum=0,
        below=1,
        group="Steps",
    )

    learning_rate: float | None = setting(
        None, "The peak learning rate. Default: chosen for the model and the run, and printed.", minimum=0
    )
    schedule: str = setting(
        "linear",
        "How the learning rate falls. wsd: warm-up, stable, then a linear decay; "
        "wsd-sqrt: the same with a 1-sqrt decay.",
        aliases=("lr_scheduler_type",),
        choices=("linear", "cosine", "wsd", "wsd-sqrt", "constant"),
    )
    warmup: float | None = setting(
        None,
        "The length of the warm-up: a share of the run, or if 1 or more, a number of steps. "
        "Default: 0.05, or up to 0.3 when adapting for few steps.",
        aliases=("warmup_steps", "warmup_ratio"),
        minimum=0,
    )
    decay: float = setting(0.2, "The share of the run over which wsd and wsd-sqrt decay.", above=0, maximum=1)
    optimizer: str = setting("adamw", "The optimizer.", choices=tuple(WEIGHT_DECAYS))
    weight_decay: float | None = setting(
        None, "Decoupled decay, of all but norms and biases. Default: 0.01; for stable-adamw, 1e-5.", minimum=0
    )
    adam_beta1: float = setting(0.9, "The decay of the gradient's mean.", minimum=0, below=1)
    adam_beta2: float = setting(0.999, "The decay of the squared gradient's mean.", minimum=0, below=1)
    adam_epsilon: float = setting(1e-8, "Added to the update's denominator.", above=0)
    max_grad_norm: float = setting(1.0, "Clip the gradient to this norm; 0: never.", minimum=0)
    dropout: float | None = setting(
        None,
        "Replace all of the model's dropout rates. Default: 0 when adapting for a few passes, otherwise the model's.",
        minimum=0,
        below=1,
        group="Steps",
    )
    dtype: str | None = setting(
        None,
        "The precision of matrix multiplications; the weights stay float32. Default: float16 on an M1 or M2, bfloat16 "
        "on other GPUs, float32 on a CPU. If float16 overflows, the run continues in bfloat16.",
        choices=tuple(_DTYPES.values()),
        parse=lambda name: _DTYPES.get(name, name),
        group="Steps",
    )
    seed: int = setting(0, "Decides data order, masks and dropout.", minimum=0, below=2**32, group="Steps")

    eval_every: int | None = setting(
        None,
        "Steps between evaluations; 0: only before and after. Default: up to ten, costing about a tenth of the time.",
        aliases=("eval_steps",),
        minimum=0,
        group=_CHECKPOINTS,
    )
    save_every: str = setting(
        "10m",
        "Steps, or a duration, between checkpoints; 0: only at the end.",
        aliases=("save_steps",),
        parse=_interval,
        metavar="STEPS|DURATION",
        group=_CHECKPOINTS,
    )
    keep_checkpoints: int = setting(
        2,
        "How many of the latest checkpoints to keep, in addition to the best.",
        aliases=("save_total_limit",),
        minimum=1,
        group=_CHECKPOINTS,
    )
    patience: int | None = setting(
        None, "Stop after this many evaluations in a row without a new best.", minimum=1, group=_CHECKPOINTS
    )
    keep_best: bool = setting(
        False,
        "Make the best evaluated checkpoint the result, not the last.",
        aliases=("load_best_model_at_end",),
        group=_CHECKPOINTS,
    )
    recover: bool = setting(
        True, "If training diverges, go back to the best weights with a lower learning rate.", group=_CHECKPOINTS
    )
    resume: bool = setting(False, "Continue the run in --output, or start it if there is none.", group=_CHECKPOINTS)
    overwrite: bool = setting(
        False, "Replace the run in --output.", aliases=("overwrite_output_dir",), group=_CHECKPOINTS
    )
    dry_run: bool = setting(
        False, "Time a few steps and print the plan. Nothing is written to --output.", group=_CHECKPOINTS
    )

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
        ]
        for broken, message in problems:
            if broken:
                raise MlxMlmError(message)

    @property
    @abc.abstractmethod
    def task_name(self) -> str:
        """The key in ``TASKS`` of the task that these settings are for."""

    @property
    def seed_count(self) -> int:
        return 1

    @property
    def trained_shares(self) -> tuple[float, ...]:
        """The shares of the trained weights to try, in a mix with the starting ones. If empty, nothing is mixed."""
        return ()

    @property
    def sources(self) -> tuple[str, ...]:
        """Everything that is trained or evaluated on."""
        return (*self.data, *self.valid_data, *getattr(self, "unlabelled", ()))

    @property
    def length(self) -> str:
        """How long the run is, as a flag."""
        if self.steps or self.time:
            return f"--steps {self.steps}" if self.steps else f"--time {self.time}"
        return f"--epochs {self.epochs or DEFAULT_EPOCHS:g}"

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(RunSettings):
    """A subclass's docstring is the help of its command."""

    group = "Task"
    main = ("data", "valid_data", "model", "output", "epochs", "learning_rate")

    command: ClassVar[str]  # "finetune TASK"

    model: str = redeclared(RunSettings, "model", "A Hub id or a folder.", default=DEFAULT_MODEL)
    data: tuple[str, ...] = redeclared(
        RunSettings, "data", "A file, folder or glob of examples, or - for standard input. Repeat it for more."
    )
    max_seq_length: int | None = redeclared(
        RunSettings, "max_seq_length", "Longer texts are cut to this many tokens. Default: 512, or the model's limit."
    )
    valid_data: tuple[str, ...] = redeclared(RunSettings, "valid_data", "Examples to evaluate on, in place of a split.")
    valid_fraction: float | None = redeclared(
        RunSettings, "valid_fraction", "The share of the examples to hold out; 0: none. Default: 10%, up to 5,000."
    )
    batch_size: int | None = redeclared(
        RunSettings,
        "batch_size",
        "Examples in each optimizer step, over all machines. Default: 16, or for little data 8 or 4.",
    )
    dropout: float | None = redeclared(RunSettings, "dropout", "Replace all of the model's dropout rates.")
    micro_batch_size: int | None = redeclared(
        RunSettings, "micro_batch_size", "Examples computed at once. It changes speed and memory, not the result."
    )
    label_smoothing: float = redeclared(
        RunSettings, "label_smoothing", "The share of each target spread over all labels."
    )
    seed: int = redeclared(RunSettings, "seed", "Decides data order, dropout and the new head.")
    seeds: int = setting(
        1,
        "Train with this many seeds, counted from --seed, and give the mean and spread of the held-out metrics. "
        "Each gets the whole length, and the model of the first is kept.",
        minimum=1,
        maximum=100,
        group="Steps",
    )
    report_examples: int = redeclared(
        RunSettings, "report_examples", "Held-out mistakes of classify and ner to quote in report.html; 0: none."
    )
    lora_targets: tuple[str, ...] = redeclared(
        RunSettings,
        "lora_targets",
        "Where adapters go: attention, mlp, or one kind of layer, such as mlp_in. Repeat it, or use commas. "
        "Default: attention,mlp. The task's head is trained whole.",
    )
    freeze_embeddings: bool = redeclared(RunSettings, "freeze_embeddings", "Do not train the embeddings.")
    annotator: str | None = setting(
        None,
        "Whose annotations to read from a tool's export: an annotator's id, majority or latest. "
        "Default: stop if they differ.",
        parse=str,
        metavar="ID",
        group="Data",
    )
    data_checks: bool = setting(
        True,
        "Stop if most rows are skipped, the texts are ids, or the labels need an unread column. Otherwise only warn.",
        group="Data",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seeds > 1 and any(map(is_pipe, self.sources)):
            raise MlxMlmError("--seeds reads the data for each seed, and a pipe can be read only once. Name a file.")

    @property
    def seed_count(self) -> int:
        return self.seeds

    @property
    def task_name(self) -> str:
        return self.command.rpartition(" ")[2]


@dataclass(frozen=True, kw_only=True)
class StudentSettings(FinetuneSettings):
    """The settings of a task that can learn from a fine-tuned model."""

    group = "Distillation"

    teacher: str | None = setting(
        None, "Distil this model, which is fine-tuned for the same task, into --model.", metavar="MODEL", path=True
    )
    unlabelled: tuple[str, ...] = setting(
        (),
        "More text to train on, which the teacher labels. With it, --data may be left out. Repeat it for more.",
        aliases=("unlabeled",),
        metavar="PATH",
        path=True,
    )
    teacher_weight: float | None = setting(
        None, "The share of a labelled example's loss that follows the teacher. Default: 0.7.", minimum=0, maximum=1
    )
    temperature: float | None = setting(
        None, "Divides the logits of teacher and student. Default: 2.", minimum=0.1, maximum=100
    )

    @property
    def needs_data(self) -> bool:  # type: ignore[override]
        return not self.unlabelled

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in () if self.teacher else ("unlabelled", "teacher_weight", "temperature"):
            if getattr(self, name) not in (None, ()) and declarations(type(self))[name].group == "Distillation":
                raise MlxMlmError(f"--{name.replace('_', '-')} is for distillation. Name a --teacher, or leave it out.")


@dataclass(frozen=True, kw_only=True)
class PairInputSettings(PairOptions, InputSettings):
    """The flags of ``predict`` that classifiers and rerankers share."""

    top_k: int | None = setting(
        None, "A classifier: give this many labels' scores. A reranker: keep this many texts a query.", minimum=1
    )
