"""What the settings of every fine-tuning task share."""

from dataclasses import dataclass
from typing import ClassVar

from mlx_mlm.common.settings import DEFAULT_MODEL, redeclared
from mlx_mlm.training.settings.run import RunSettings


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(RunSettings):
    """A subclass's docstring is the help of its command."""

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
    batch_size: int = redeclared(RunSettings, "batch_size", "Examples in each optimizer step, over all machines.")
    micro_batch_size: int | None = redeclared(
        RunSettings, "micro_batch_size", "Examples computed at once. It changes speed and memory, not the result."
    )
    label_smoothing: float = redeclared(
        RunSettings, "label_smoothing", "The share of each target spread over all labels."
    )
    seed: int = redeclared(RunSettings, "seed", "Decides data order, dropout and the new head.")
    report_examples: int = redeclared(RunSettings, "report_examples", hidden=True)
    lora_targets: tuple[str, ...] = redeclared(
        RunSettings,
        "lora_targets",
        "Where adapters go: attention, mlp, or one kind of layer, such as mlp_in. Repeat it, or use commas. "
        "Default: attention,mlp. The task's head is trained whole.",
    )
    freeze_embeddings: bool = redeclared(RunSettings, "freeze_embeddings", "Do not train the embeddings.")

    @property
    def method(self) -> str:
        return self.command.rpartition(" ")[2]
