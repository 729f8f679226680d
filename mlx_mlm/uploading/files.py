"""The files of a model's folder that may be uploaded. A file that is not listed here stays on this machine."""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.ownership import CARD
from mlx_mlm.pretrained.config_files import CONFIG, GENERATION_CONFIG
from mlx_mlm.pretrained.loading import GENERATOR
from mlx_mlm.pretrained.model_names import is_folder
from mlx_mlm.pretrained.saving import BASE
from mlx_mlm.pretrained.sentence_files import MODEL_FILE, SentenceFiles
from mlx_mlm.pretrained.sharing import is_local_path, last_name, shareable_keys
from mlx_mlm.pretrained.text_files import read_object, to_json
from mlx_mlm.pretrained.tokenizer_files import MODULES, OLD_SIDE_FILES, TOKENIZER_CONFIG, vocabulary_files
from mlx_mlm.pretrained.weight_files import PEFT_CONFIG, PEFT_WEIGHT_FILES, first_weight_file, shards
from mlx_mlm.training.adapters import ADAPTER

log = logging.getLogger(__name__)

_CONFIGS = (CONFIG, TOKENIZER_CONFIG, PEFT_CONFIG, MODEL_FILE, "sentence_*_config.json", GENERATION_CONFIG)
_NOTICES = tuple(name + suffix for name in ("LICENSE", "LICENCE", "NOTICE") for suffix in ("", ".txt", ".md"))
_CODE = ("modeling_*.py", "configuration_*.py", "tokenization_*.py")  # only if config.json names custom code
_ONNX = ("model*.onnx", "model*.onnx_data")
_CORE_ML = ("Manifest.json", "Data/com.apple.CoreML/model.mlmodel", "Data/com.apple.CoreML/weights/weight.bin")
_IN_HUB_CACHE = re.compile(r"/models--([^/]+)/snapshots/(\w+)/?$")


@dataclass
class Chosen:
    """``files`` has each name in the repository, with the file on disk or the content that goes in its place."""

    folder: Path
    files: dict[str, Path | bytes] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # A folder of which nothing goes is named once, with a slash.

    def keys(self, name: str) -> dict[str, Any]:
        """The keys of one of the JSON files, as they will be uploaded. There are none if it is not chosen."""
        file = self.files.get(name, b"{}")
        return read_object(file) if isinstance(file, Path) else json.loads(file)


def choose_files(model: Path) -> Chosen:
    """``model`` is a model's folder, a GGUF file or a Core ML package."""
    is_export = model.suffix == (".mlpackage" if model.is_dir() else ".gguf")
    if not model.exists() or not (is_export or model.is_dir()):
        raise MlxMlmError(f"{model} is not a folder. Give the model's folder, such as the --output of `mlx-mlm train`.")
    model = model.resolve()
    chosen = Chosen(model.parent if is_export else model)
    weights = list(_exports([model]) if is_export else _weights(model))
    if not weights:
        raise MlxMlmError(f"The folder {model} holds no model's weights. Give the folder that has them.")
    for path in weights if is_export else [*weights, *_beside_weights(model)]:
        _add(chosen, path)
    if model.is_dir():
        chosen.left_out = list(_others(chosen, model))
    return chosen


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """Hidden files, such as Finder's ._model.gguf, never match."""
    paths = sorted(folder.glob("[!.]*"))
    return [path for path in paths if any(fnmatchcase(path.name, pattern) for pattern in patterns)]


def _exports(paths: list[Path]) -> Iterator[Path]:
    """``export`` puts the config and the tokenizer inside a Core ML package that it was asked to write alone."""
    for path in paths:
        if not path.is_dir():
            yield path
        elif parts := [path / name for name in _CORE_ML if (path / name).exists()]:
            yield from (*parts, *_beside_weights(path))


def _checkpoint(folder: Path) -> Iterator[Path]:
    """The weights that transformers and PEFT would read."""
    if first := first_weight_file(folder):
        yield from dict.fromkeys([first, *shards(first)])
    yield from [folder / name for name in PEFT_WEIGHT_FILES if (folder / name).is_file()][:1]


def _weights(folder: Path) -> Iterator[Path]:
    yield from _checkpoint(folder)
    yield from _matching(folder / "onnx", _ONNX)
    yield from _exports(_matching(folder, ("*.gguf", "*.mlpackage")))


def _beside_weights(folder: Path) -> Iterator[Path]:
    yield from _matching(folder, (CARD, MODULES, *_NOTICES))
    if (folder / CONFIG).is_file() and read_object(folder / CONFIG).get("auto_map"):
        yield from _matching(folder, _CODE)
    parts = [GENERATOR, ADAPTER, f"{ADAPTER}/{BASE}", *([BASE] if (folder / PEFT_CONFIG).is_file() else [])]
    modules = [place for _, place in SentenceFiles(str(folder), folder).modules if place]
    for inner in (folder, *(folder / name for name in (*parts, *modules))):
        yield from _checkpoint(inner)
        yield from _matching(inner, (*_CONFIGS, *OLD_SIDE_FILES))
        yield from vocabulary_files(inner)


def _is_link(path: Path, folder: Path) -> bool:
    """A link could lead to any file of the user's. Those of a snapshot in the Hub's cache lead to its own blobs."""
    real = path.resolve()
    in_cache = folder.parent.name == "snapshots" and real.parent == folder.parent.parent / "blobs"
    return real != path and not in_cache


def _add(chosen: Chosen, path: Path) -> None:
    name = path.relative_to(chosen.folder).as_posix()
    if name in chosen.files:
        return
    if _is_link(path, chosen.folder):
        if name not in (CARD, *_NOTICES) and not name.startswith((f"{ADAPTER}/", f"{GENERATOR}/")):
            raise MlxMlmError(
                f"{path} is a link, which could lead to any file, and the model needs it. Put a copy in its place."
            )
        log.warning("%s is a link, which could lead to any file, so it is not uploaded.", path)
    elif not path.is_file():
        raise MlxMlmError(f"{path} is missing, or is not a file. Copy the model again.")
    elif any(fnmatchcase(path.name, pattern) for pattern in _CONFIGS):
        keys = read_object(path)
        shared = shareable_keys(keys) | (_base_keys(keys, path.parent, name) if path.name == PEFT_CONFIG else {})
        chosen.files[name] = path if shared == keys else to_json(shared).encode()
    else:
        chosen.files[name] = path


def _base_keys(keys: dict[str, Any], folder: Path, name: str) -> dict[str, Any]:
    """Where an adapter's base is, for a reader on another machine. A path starts with ./, so it is never a Hub id."""
    base = keys.get("base_model_name_or_path")
    if not isinstance(base, str) or not (is_local_path(base) or is_folder(base)):
        return {}
    if cached := _IN_HUB_CACHE.search(base):
        return {"base_model_name_or_path": cached[1].replace("--", "/"), "revision": cached[2]}
    place = PurePosixPath(name).with_name(BASE)
    if last_name(base) != BASE or not (folder / BASE).is_dir():
        log.warning(
            "The base of the adapter is a folder that is not uploaded. To use the adapter, a reader needs a copy of "
            "it at %s.",
            place,
        )
    return {"base_model_name_or_path": f"./{place}"}


def _others(chosen: Chosen, folder: Path) -> Iterator[str]:
    for path in _matching(folder, ("*",)):
        name = path.relative_to(chosen.folder).as_posix()
        if any(file.startswith(f"{name}/") for file in chosen.files):
            yield from _others(chosen, path)
        elif name not in chosen.files:
            yield f"{name}/" if path.is_dir() else name
