"""pytorch_model.bin, in the zip format and in the legacy format, without PyTorch.

A pickle can name any function for the reader to call. Here no name is ever imported: the few that describe tensors
map to functions of this file, which only record where the bytes are. The settings that a training checkpoint keeps
beside its weights become placeholders. Any other name is refused.
"""

import io
import logging
import pickle
import pickletools
import struct
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.text_files import refuse_pointer
from mlx_mlm.pretrained.weight_files import ITEM_SIZES, Stored, counts, damaged

log = logging.getLogger(__name__)

MAX_PICKLE = 8 * 2**20  # the description of the tensors, without their data; BERT-large's takes 70 KB
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_KINDS = {"Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16", "Long": "I64", "Int": "I32"}
_KINDS |= {"Short": "I16", "Char": "I8", "Byte": "U8", "Bool": "BOOL"}
_STORAGES = {f"{kind}Storage": dtype for kind, dtype in _KINDS.items()}
# What training loops save beside the weights: whole packages, then single names.
_SETTINGS = {"argparse", "collections", "datetime", "numpy", "omegaconf", "pathlib", "transformers", "typing"}
_SETTINGS |= {"lightning", "lightning_fabric", "pytorch_lightning"}
_VALUES = ("set", "frozenset", "dict", "list", "tuple", "int", "long", "float", "str", "unicode", "bytes", "range")
_SETTING_NAMES = {
    *(f"{module}.{name}" for module in ("builtins", "__builtin__") for name in _VALUES),
    *(f"torch.{name}" for name in ("device", "Size", "float32", "float16", "bfloat16", "torch_version.TorchVersion")),
    "_codecs.encode",
}
# The keys under which training loops keep a model's state dict.
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "network", "weights")


class _Storage(NamedTuple):
    key: str
    dtype: str
    start: int  # in elements; the old format may name part of a storage


class _Tensor(NamedTuple):
    storage: _Storage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Location(NamedTuple):
    offset: int
    size: int
    member: str | None = None


class _StateDict(dict[Any, Any]):
    def __setstate__(self, state: object) -> None:
        """A state dict carries the versions of its modules, which mean nothing here."""


class _Placeholder:
    """Stands for an object that holds no weights. It accepts whatever a pickle gives it, and keeps nothing."""

    def _ignore(self, *arguments: object, **options: object) -> None:
        pass

    __init__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, path: Path) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self.path = path
        self.dtypes: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is given, so each call returns a new function.
        if (module, name) == ("collections", "OrderedDict"):
            return lambda items=(): _StateDict(items)
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, start, shape, strides, *_: _Tensor(storage, start, counts(shape), counts(strides))
        if module == "torch._utils" and name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
            return lambda tensor, *_: tensor
        if module in ("torch", "torch.cuda") and name in _STORAGES:
            return _STORAGES[name]
        if module.partition(".")[0] in _SETTINGS or f"{module}.{name}" in _SETTING_NAMES:
            return type("Placeholder", (_Placeholder,), {})
        raise MlxMlmError(
            f"{self.path} asks for {f'{module}.{name}'[:100]!r} to be run, and only plain tensors are read from a "
            "pickle. If you trust the file, save the model as safetensors with transformers."
        )

    def persistent_load(self, pid: Any) -> _Storage:
        _, dtype, key, _, _, *view = pid
        if not isinstance(key, str) or self.dtypes.setdefault(key, dtype) != dtype:
            raise ValueError("a storage has no name, or two dtypes")
        return _Storage(key, dtype, view[0][1] if view and view[0] else 0)


def _unpickle(file: IO[bytes], path: Path) -> tuple[Any, dict[str, str]]:
    """The next pickle of ``file``, and the dtypes of the storages that it names."""
    data = file.read(MAX_PICKLE)
    # The unpickler allocates whatever a length or a memo index asks for; this pass limits both to the file's size.
    length = 0
    for opcode, argument, position in pickletools.genops(data):
        if opcode.name.endswith("PUT") and int(argument or 0) > len(data):
            raise ValueError("its pickle numbers an object beyond its own size")
        length = (position or 0) + 1
    file.seek(length - len(data), io.SEEK_CUR)
    reader = _Reader(data[:length], path)
    return reader.load(), reader.dtypes


def _read_zip(file: IO[bytes], path: Path) -> tuple[Any, dict[str, _Location]]:
    with zipfile.ZipFile(file) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "byteorder" in members and archive.open(members["byteorder"]).read(6) != b"little":
            raise MlxMlmError(f"{path} is big-endian. Save the model as safetensors with transformers.")
        state, dtypes = _unpickle(io.BytesIO(archive.open(members["data.pkl"]).read(MAX_PICKLE)), path)
    locations = {}
    for key in dtypes:
        info = members[f"data/{key}"]
        if info.compress_type == zipfile.ZIP_STORED:
            file.seek(info.header_offset + 26)
            name_and_extra = sum(struct.unpack("<HH", file.read(4)))
            locations[key] = _Location(info.header_offset + 30 + name_and_extra, info.file_size)
        else:
            locations[key] = _Location(0, info.file_size, info.filename)
    return state, locations


def _read_legacy(file: IO[bytes], path: Path) -> tuple[Any, dict[str, _Location]]:
    """Five pickles (magic number, version, machine, state, storage keys), then each storage after its length."""
    if _unpickle(file, path)[0] != _LEGACY_MAGIC:
        raise ValueError("it was not written by torch.save")
    _unpickle(file, path)
    _unpickle(file, path)
    state, dtypes = _unpickle(file, path)
    locations = {}
    for key in _unpickle(file, path)[0]:
        size = struct.unpack("<Q", file.read(8))[0] * ITEM_SIZES[dtypes[key]]
        locations[key] = _Location(file.tell(), size)
        file.seek(size, io.SEEK_CUR)
    return state, locations


def _locate(path: Path, name: str, tensor: _Tensor, location: _Location) -> Stored:
    row_major, step = True, 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.strides), strict=True):
        row_major &= size == 1 or stride == step
        step *= size
    dtype = tensor.storage.dtype
    start = sum(counts([tensor.storage.start, tensor.start])) * ITEM_SIZES[dtype]
    stored = Stored(
        path, location.offset + start, dtype, tensor.shape, None if row_major else tensor.strides, location.member
    )
    if start + stored.span > location.size or (
        not location.member and location.offset + location.size > path.stat().st_size
    ):
        raise damaged(path, f"{name!r} reaches past the end of its data")
    return stored


def _is_state_dict(value: object) -> bool:
    return isinstance(value, dict) and all(
        isinstance(name, str) and isinstance(tensor, _Tensor) for name, tensor in value.items()
    )


def _state_dict(saved: Any, path: Path) -> dict[str, _Tensor]:
    """``saved`` itself, or the state dict inside a training checkpoint."""
    if _is_state_dict(saved):
        return saved
    items = saved.items() if isinstance(saved, dict) else ()
    found = {str(key): value for key, value in items if value and _is_state_dict(value)}
    keys = [key for key in found if key in _WRAPPER_KEYS] or list(found)
    if len(keys) == 1:
        if others := [repr(key[:60]) for key in found if key != keys[0]]:
            log.info("%s: reading the weights under %r, and not %s.", path, keys[0], ", ".join(others[:4]))
        return found[keys[0]]
    if keys:
        raise MlxMlmError(
            f"{path} holds several sets of tensors, under {', '.join(repr(key[:60]) for key in keys[:4])}. "
            "Save the state_dict() of the model that you want alone."
        )
    raise MlxMlmError(f"{path} holds more than named tensors. Save the model's state_dict() alone.")


def list_torch(path: Path) -> dict[str, Stored]:
    """The tensors of a state dict that ``torch.save`` wrote, alone or in a training checkpoint."""
    with path.open("rb") as file:
        start = file.peek(64)
        refuse_pointer(path, start)
        try:
            saved, locations = (_read_zip if start.startswith(b"PK") else _read_legacy)(file, path)
            state = _state_dict(saved, path)
            return {name: _locate(path, name, tensor, locations[tensor.storage.key]) for name, tensor in state.items()}
        except MlxMlmError:
            raise
        except Exception as error:  # a broken pickle or zip file can raise nearly anything
            raise damaged(path, f"it cannot be read as a PyTorch file ({str(error)[:100]!r})") from None
