"""The safetensors container: an 8-byte length, a JSON header, then the tensors' bytes.

The header is handled here because the ``safetensors`` package tells no offsets, which reading straight into MLX's
buffers needs, and writes only when it holds every tensor at once.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from mlx_mlm.pretrained.stored import ITEM_SIZES, Stored, counts, damaged
from mlx_mlm.pretrained.text_files import refuse_pointer

MAX_HEADER = 100_000_000  # the format's own limit


def list_safetensors(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors of a file and its metadata, having checked that the header and the file's size agree."""
    size = path.stat().st_size
    with path.open("rb") as file:
        refuse_pointer(path, file.peek(64))
        length = int.from_bytes(file.read(8), "little")
        if not 2 <= length <= min(size - 8, MAX_HEADER):
            raise damaged(path, "it has no complete safetensors header")
        text = file.read(length)
    tensors = {}
    try:
        header = json.loads(text)
        metadata = dict(header.pop("__metadata__", None) or {})
        for name, entry in header.items():
            start, end = counts(entry["data_offsets"])
            if entry["dtype"] not in ITEM_SIZES:
                raise damaged(path, f"{name!r} has the unknown dtype {entry['dtype']!r}")
            tensors[name] = Stored(path, 8 + length + start, entry["dtype"], counts(entry["shape"]), key=name)
            if tensors[name].span != end - start:
                raise damaged(path, f"the shape of {name!r} does not match its size")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise damaged(path, "its header cannot be read") from None
    end = 8 + length
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].span)):
        if tensor.offset != end:
            raise damaged(path, f"{name!r} does not start where the tensor before it ends")
        end += tensor.span
    if end != size:
        raise damaged(path, f"it has {size:,} bytes where its header promises {end:,}")
    return tensors, metadata


def safetensors_header(tensors: Mapping[str, tuple[str, tuple[int, ...]]], metadata: Mapping[str, str]) -> bytes:
    """What precedes the bytes of ``tensors`` (name -> dtype and shape), which must follow in the same order."""
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    start = 0
    for name, (dtype, shape) in tensors.items():
        end = start + math.prod(shape) * ITEM_SIZES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)  # so that readers that map the file get aligned tensors
    return len(text).to_bytes(8, "little") + text
