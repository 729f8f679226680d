"""A modelled time for a kernel: that of its FLOPs or of its bytes, whichever is longer, and that of a launch."""

from typing import NamedTuple

from .kernels import LINEAR, OURS, Kernel

LAUNCH_SECONDS = 5e-6
ATTENTION_SHARE = 0.7  # of a chip's rate, for every product but those of linear layers


class Chip(NamedTuple):
    """Assumed rates, somewhat below the published peaks. Every dtype gets the same."""

    flops_per_second: float
    bytes_per_second: float
    our_slowness: float = 1.0  # how many times as long a product takes in one of our kernels

    def seconds(self, kernel: Kernel) -> float:
        rate = self.flops_per_second if kernel.kind == LINEAR else ATTENTION_SHARE * self.flops_per_second
        if kernel.kind == OURS:
            rate /= self.our_slowness
        return max(kernel.flops / rate, kernel.bytes / self.bytes_per_second) + LAUNCH_SECONDS


CHIPS = {"M1": Chip(2.0e12, 58e9), "M3 Pro": Chip(5.2e12, 128e9), "M5": Chip(12e12, 125e9)}
# Our kernels do not reach an M5's tensor units. Without those, its products are 3.5 times slower.
CHIPS["M5*"] = CHIPS["M5"]._replace(our_slowness=3.5)
