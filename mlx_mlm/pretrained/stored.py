"""A tensor that is still on the disk, whatever kind of file holds it."""

import math
from pathlib import Path
from typing import NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.text_files import GET_AGAIN

# Bytes in one element, under safetensors' names of dtypes.
ITEM_SIZES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "I64": 8, "I32": 4, "I16": 2, "I8": 1, "U8": 1, "BOOL": 1}
ITEM_SIZES |= {"U64": 8, "U32": 4, "U16": 2, "F8_E4M3": 1, "F8_E5M2": 1}


class Stored(NamedTuple):
    """Two that are equal are the same bytes."""

    path: Path
    offset: int  # of the first element, in bytes
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in elements; None when they lie row by row
    member: str | None = None  # the compressed member of a zip file that ``offset`` counts from
    key: str | None = None  # its name, in a safetensors file

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        count = math.prod(self.shape)
        if count and self.strides is not None:
            count = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return count * ITEM_SIZES[self.dtype]


def counts(values: object) -> tuple[int, ...]:
    """A shape, strides or offsets from a file. Anything but a few whole numbers is a ValueError."""
    if not isinstance(values, list | tuple) or len(values) > 16:
        raise ValueError("a tensor's layout is not a short list")
    if not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError("a tensor's layout holds something other than counts")
    return tuple(values)


def damaged(path: Path, cause: object) -> MlxMlmError:
    return MlxMlmError(f"{path} is damaged or cut short: {cause}. {GET_AGAIN}")
