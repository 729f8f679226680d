"""Settings that fit a run to the machine. None of them changes what is learned."""

from dataclasses import dataclass

from mlx_mlm.common.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class MemorySettings(Settings):
    micro_batch_size: int | None = setting(
        None, "Rows computed at once. It changes speed and memory, not the result.", minimum=1
    )
    grad_checkpoint: bool | None = setting(
        None, "Compute each layer again in the backward pass, to save memory.", aliases=("gradient_checkpointing",)
    )
