"""Settings that fit a run to the machine. None of them changes what is learned."""

from dataclasses import dataclass

from mlx_mlm.common.settings import Settings, setting
from mlx_mlm.common.units import parse_size


def _size(text: str) -> str:
    parse_size(text)
    return text


@dataclass(frozen=True, kw_only=True)
class MemorySettings(Settings):
    max_memory: str | None = setting(
        None,
        "The most memory to use, such as 6GB. Default: the machine's, less room for the desktop.",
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
