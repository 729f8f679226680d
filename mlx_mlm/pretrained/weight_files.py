"""Find a folder's weight files and list their tensors, without reading any tensor.

A safetensors file is an 8-byte length, a JSON header, then the tensors' bytes. The header is handled here because the
``safetensors`` package gives no offsets, which are needed to read straight into MLX's buffers, and because it writes
only when it holds every tensor at once.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.text_files import GET_AGAIN, read_object, refuse_pointer

# Bytes in one element, under safetensors' names of dtypes.
ITEM_SIZES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "I64": 8, "I32": 4, "I16": 2, "I8": 1, "U8": 1, "BOOL": 1}
ITEM_SIZES |= {"U64": 8, "U32": 4, "U16": 2, "F8_E4M3": 1, "F8_E5M2": 1}
FLOATS = ("F32", "F16", "BF16", "F64")
MAX_HEADER = 100_000_000  # the format's own limit
WEIGHTS = "model.safetensors"
# In order of preference, as in transformers.
WEIGHT_FILES = (WEIGHTS, f"{WEIGHTS}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PEFT_WEIGHT_FILES = (PEFT_WEIGHTS, "adapter_model.bin")
# This metadata key marks the MLX layout. It is inside the weight file, so it always matches the tensors' names.
LAYOUT_KEY = "mlx_mlm_layout"
LAYOUT_VERSION = 1
LORA_SCALE_KEY = "lora_scale"  # in the metadata of a file that holds adapters
HEAD_KEY = "head"  # in the metadata: the task that the tensors under ``head`` and ``classifier`` belong to
PREFIX_KEY = "prefix"  # in the metadata of an encoder whose tensors keep the family's prefix in the layout "hf"
CARRIED = "carried."  # begins the name of a tensor that the model does not use. The rest is transformers' name.


class Stored(NamedTuple):
    """Where a tensor is on the disk. Two equal entries refer to the same bytes."""

    path: Path
    offset: int  # of the first element, in bytes
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in elements; None for row-major order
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
    """A shape, strides or offsets from a file. Raises ValueError unless it is a short list of integers."""
    if not isinstance(values, list | tuple) or len(values) > 16:
        raise ValueError("a tensor's layout is not a short list")
    if not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError("a tensor's layout holds something other than counts")
    return tuple(values)


def damaged(path: Path, cause: object) -> MlxMlmError:
    return MlxMlmError(f"{path} is damaged or cut short: {cause}. {GET_AGAIN}")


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


class Listing(NamedTuple):
    tensors: dict[str, Stored]
    mlx_layout: bool
    files: list[Path]  # a single weight file, or the index and then its shards
    metadata: Mapping[str, object]  # unchecked

    @property
    def lora_scale(self) -> object:
        return self.metadata.get(LORA_SCALE_KEY)


def first_weight_file(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)


def shards(index: Path) -> list[Path]:
    """The files that an index names; none if the file is not an index."""
    if index.suffix != ".json":
        return []
    places = read_object(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise MlxMlmError(f"{index} has no weight_map. {GET_AGAIN}")
    for name in places.values():
        if not isinstance(name, str) or Path(name).name != name or not name.isprintable() or not name.strip("."):
            raise MlxMlmError(f"{index} names the shard {name!r}, which is no file of its own folder. {GET_AGAIN}")
    return [index.with_name(name) for name in sorted(set(places.values()))]


def list_file(path: Path, *, pickled: bool) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors and the metadata of a safetensors file, or of one that ``torch.save`` wrote."""
    if not pickled:
        return list_safetensors(path)
    from mlx_mlm.pretrained.torch_files import list_torch  # slow to import, and seldom needed

    return list_torch(path), {}


def _no_weights(folder: Path) -> MlxMlmError:
    message = f"{folder} has no weights. It needs {WEIGHTS} or pytorch_model.bin, whole or in shards."
    for path in sorted(folder.glob("[!.]*")):
        if path.suffix in (".safetensors", ".ckpt", ".pt", ".pth"):
            name = WEIGHTS if path.suffix == ".safetensors" else "pytorch_model.bin"
            return MlxMlmError(f"{message} If {path.name!r} holds them, rename it to {name}.")
    return MlxMlmError(message)


def list_weights(folder: Path) -> Listing:
    first = first_weight_file(folder)
    if first is None:
        raise _no_weights(folder)
    parts = shards(first)
    tensors: dict[str, Stored] = {}
    layout_metadata: dict[str, str] = {}
    for path in parts or [first]:
        if not path.is_file():
            raise MlxMlmError(f"{path} is missing, though {first.name} names it. {GET_AGAIN}")
        found, metadata = list_file(path, pickled=not first.name.startswith(WEIGHTS))
        if version := metadata.get(LAYOUT_KEY):
            if version != str(LAYOUT_VERSION):
                raise MlxMlmError(
                    f"{path} is in version {version!r} of the MLX layout, and this mlx-mlm reads version "
                    f"{LAYOUT_VERSION}. Upgrade mlx-mlm."
                )
            layout_metadata |= metadata
        if twice := sorted(found.keys() & tensors.keys()):
            raise MlxMlmError(f"{twice[0]!r} is in both {tensors[twice[0]].path} and {path.name}. {GET_AGAIN}")
        tensors |= found
    return Listing(tensors, bool(layout_metadata), [first, *parts], layout_metadata)
