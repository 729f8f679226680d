"""A modelled time for a kernel: that of its FLOPs or of its bytes, whichever is longer, and that of a launch."""

from typing import NamedTuple

from .kernels import LINEAR, OURS, Kernel

LAUNCH_SECONDS = 5e-6
ATTENTION_SHARE = 0.7  # of a chip's rate, for every product but those of linear layers


class Chip(NamedTuple):
    """Assumed rates, somewhat below the published peaks. Every dtype gets the same."""

    flops_per_second: float
    bytes_per_second: float
    tensor_units: float = 1.0  # how many times as fast they make MLX's products. Our kernels do not reach them.

    def seconds(self, kernel: Kernel) -> float:
        rate = self.flops_per_second if kernel.kind == LINEAR else ATTENTION_SHARE * self.flops_per_second
        if kernel.kind == OURS:
            rate /= self.tensor_units
        return max(kernel.flops / rate, kernel.bytes / self.bytes_per_second) + LAUNCH_SECONDS


CHIPS = {"M1": Chip(2.0e12, 58e9), "M3 Pro": Chip(5.2e12, 128e9), "M5": Chip(12e12, 125e9, 3.5)}
