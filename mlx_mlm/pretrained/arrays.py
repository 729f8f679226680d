"""Read the tensors of weight files into arrays."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.ops.cpu import native
from mlx_mlm.pretrained.weight_files import ITEM_SIZES, Stored, damaged

DTYPES = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16, "U32": mx.uint32}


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


def read_bits(tensor: Stored) -> np.ndarray:
    """The elements as unsigned integers in row-major order. That suits every dtype, even those that NumPy lacks."""
    data, size = _bytes(tensor), ITEM_SIZES[tensor.dtype]
    if len(data) != tensor.span:
        raise damaged(tensor.path, "it ended while it was being read")
    strides = tensor.strides and [stride * size for stride in tensor.strides]
    return np.asarray(np.ndarray(tensor.shape, f"<u{size}", data, strides=strides), order="C")


def _read_with_numpy(tensor: Stored) -> mx.array:
    bits = read_bits(tensor)
    if tensor.dtype == "F64":
        return mx.array(bits.view("<f8").astype(np.float32))
    array = mx.array(bits).view(DTYPES[tensor.dtype])
    mx.eval(array)
    return array


def _lazy_arrays(path: Path) -> Any:
    """The arrays of a safetensors file, which MLX will read in parallel and straight into its own buffers."""
    try:
        return mx.load(str(path), format="safetensors")
    except (RuntimeError, ValueError, TypeError):  # MLX refuses a whole file for one float64 tensor
        return {}


def read_arrays(tensors: Mapping[str, Stored], *, mapped: bool = False, to_run: bool = False) -> dict[str, mx.array]:
    """Evaluated arrays in their stored dtypes, except float64, which becomes float32.

    They own their memory, unless ``mapped``: then they may be views of the files, which must not change meanwhile.
    ``to_run`` says that passes will read them, which the native kernels do faster in memory of their own.
    """
    files = {path: _lazy_arrays(path) for path in {tensor.path for tensor in tensors.values() if tensor.key}}
    views = {path: native.map_file(path) for path in files} if mapped else {}
    arrays = {}
    for name, tensor in tensors.items():
        direct = tensor.dtype in DTYPES and tensor.key in files.get(tensor.path, ())
        words = None
        if direct and tensor.offset % 4 == tensor.span % 4 == 0 and (view := views.get(tensor.path)) is not None:
            first = tensor.offset // 4 - 2
            words = view[first : first + tensor.span // 4]
        elif direct and to_run and tensor.span % 4 == 0:
            words = native.read_file(tensor.path, tensor.offset, tensor.span)
        if words is not None:
            arrays[name] = words.view(DTYPES[tensor.dtype]).reshape(tensor.shape)
        else:
            arrays[name] = files[tensor.path][tensor.key] if direct else _read_with_numpy(tensor)
    mx.eval(arrays)
    return arrays
