"""The FLOPs of this project's Metal kernels. One that is not listed has none: its bytes decide its time."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

TILE = 32  # of flash attention


def _flash(products: int) -> Callable[[dict[str, mx.array], dict[str, Any]], float]:
    """Each threadgroup walks whole tiles, from its first token's lower bound to its last token's upper one."""

    def flops(inputs: dict[str, mx.array], _template: dict[str, Any]) -> float:
        low, high = np.array(inputs["low"]), np.array(inputs["high"])
        firsts = np.arange(0, len(low), TILE)
        walked = high[np.minimum(firsts + TILE, len(low)) - 1] - low[firsts]
        return 2 * products * TILE * TILE * int(np.ceil(walked / TILE).sum()) * int(inputs["width"].item())

    return flops


# By the kernel's name: a function of its inputs and its template arguments, both by name. It is called after tracing,
# so it may read the values of an input that comes from the batch alone, such as the bounds of documents.
FLOPS: dict[str, Callable[[dict[str, mx.array], dict[str, Any]], float]] = {
    "mlx_mlm_flash_forward": _flash(2),
    "mlx_mlm_flash_queries": _flash(3),
    "mlx_mlm_flash_keys": _flash(4),
}
