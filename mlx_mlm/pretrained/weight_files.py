"""Which files of a folder hold the weights, and which tensors are in them. No tensor is read here."""

from pathlib import Path
from typing import NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.safetensors_files import list_safetensors
from mlx_mlm.pretrained.stored import Stored
from mlx_mlm.pretrained.text_files import GET_AGAIN, read_object

WEIGHTS = "model.safetensors"
# In order of preference, as in transformers.
WEIGHT_FILES = (WEIGHTS, f"{WEIGHTS}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
# The metadata that marks our own names of tensors. It is in the file that it describes, so the two change together.
LAYOUT_KEY = "mlx_mlm_layout"
LAYOUT_VERSION = 1
LORA_SCALE_KEY = "lora_scale"  # in the metadata of a file that holds adapters


class Listing(NamedTuple):
    tensors: dict[str, Stored]
    mlx_layout: bool
    files: list[Path]  # the first is the only one, or the index
    lora_scale: object = None  # as the file has it


def first_weight_file(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)


def shards(index: Path) -> list[Path]:
    """The files that an index names; none for a file that is no index."""
    if index.suffix != ".json":
        return []
    places = read_object(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise MlxMlmError(f"{index} has no weight_map. {GET_AGAIN}")
    for name in places.values():
        if not isinstance(name, str) or Path(name).name != name or not name.isprintable() or not name.strip("."):
            raise MlxMlmError(f"{index} names the shard {name!r}, which is no file of its own folder. {GET_AGAIN}")
    return [index.with_name(name) for name in sorted(set(places.values()))]


def list_weights(folder: Path) -> Listing:
    first = first_weight_file(folder)
    if first is None:
        raise MlxMlmError(f"{folder} has no weights. It needs {WEIGHTS} or pytorch_model.bin, whole or in shards.")
    parts = shards(first)
    tensors: dict[str, Stored] = {}
    mlx_layout, lora_scale = False, None
    for path in parts or [first]:
        if not path.is_file():
            raise MlxMlmError(f"{path} is missing, though {first.name} names it. {GET_AGAIN}")
        if first.name.startswith(WEIGHTS):
            found, metadata = list_safetensors(path)
        else:
            from mlx_mlm.pretrained.torch_files import list_torch  # slow to import, and seldom needed

            found, metadata = list_torch(path), {}
        if version := metadata.get(LAYOUT_KEY):
            if version != str(LAYOUT_VERSION):
                raise MlxMlmError(
                    f"{path} is in version {version!r} of the MLX layout, and this mlx-mlm reads version "
                    f"{LAYOUT_VERSION}. Upgrade mlx-mlm."
                )
            mlx_layout, lora_scale = True, metadata.get(LORA_SCALE_KEY, lora_scale)
        if twice := sorted(found.keys() & tensors.keys()):
            raise MlxMlmError(f"{twice[0]!r} is in both {tensors[twice[0]].path} and {path.name}. {GET_AGAIN}")
        tensors |= found
    return Listing(tensors, mlx_layout, [first, *parts], lora_scale)
