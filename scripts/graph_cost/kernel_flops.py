"""The FLOPs of this project's Metal kernels. One that is not listed has none: its bytes decide its time."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

# By the kernel's name: a function of its inputs and its template arguments, both by name. It is called after tracing,
# so it may read the values of an input that comes from the batch alone, such as the bounds of documents.
FLOPS: dict[str, Callable[[dict[str, mx.array], dict[str, Any]], float]] = {}
