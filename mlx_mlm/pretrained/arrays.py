"""From tensors on the disk to MLX arrays, which own their memory and no longer depend on the file."""

from collections.abc import Mapping

import mlx.core as mx
import numpy as np

from mlx_mlm.pretrained.stored import ITEM_SIZES, Stored, damaged

DTYPES = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16}
FLOATS = (*DTYPES, "F64")


def _bytes(tensor: Stored) -> bytes:
    if tensor.member is None:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset)
            return file.read(tensor.span)
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(tensor.path) as archive, archive.open(tensor.member) as member:
            member.seek(tensor.offset)
            return member.read(tensor.span)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise damaged(tensor.path, error) from None


def _gathered(tensor: Stored) -> mx.array:
    """Any tensor, by way of a copy. NumPy has no bfloat16, so narrow floats travel as integers."""
    data, size = _bytes(tensor), ITEM_SIZES[tensor.dtype]
    if len(data) != tensor.span:
        raise damaged(tensor.path, "it ended while it was being read")
    strides = tensor.strides and [stride * size for stride in tensor.strides]
    values = np.ndarray(tensor.shape, "<f8" if size == 8 else f"<u{size}", data, strides=strides)
    if size == 8:
        return mx.array(values.astype(np.float32, order="C"))
    array = mx.array(np.ascontiguousarray(values)).view(DTYPES[tensor.dtype])
    mx.eval(array)
    return array


def read_arrays(tensors: Mapping[str, Stored]) -> dict[str, mx.array]:
    """Evaluated arrays in their stored dtypes, but for float64, which becomes float32."""
    return {name: _gathered(tensor) for name, tensor in tensors.items()}
