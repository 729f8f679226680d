"""Which files of a folder mlx-mlm wrote. Only those are ever replaced or removed.

Each folder that a command writes has a manifest, with the folder's kind and the checksums of its files. A file that
the user has added or edited since is not ours. A folder from before there were manifests is known by its content.
"""

import filecmp
import json
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import MANIFEST, check_version, checksum, is_finder_file, sync, write_text

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
CARD = "README.md"  # Users are meant to edit a model card, so theirs is kept and stops no command.
RUN, MODEL, TOKENIZER = "training run", "model", "tokenizer"  # kinds of folder
INDEX, INDEX_RECORD = "search index", "index.json"  # An index has no manifest. That file names its kind.
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


class OwnFiles:
    """Our files in ``folder``, by their names relative to it. ``kind`` is None if no command wrote the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.kind: str | None
        # While a file is being replaced, it has two checksums. None stands for any content.
        self._checksums: dict[str, list[int] | None]
        try:
            self.kind, self._checksums = _read_manifest(folder / MANIFEST)
        except _UNREADABLE:
            self.kind, names = _recognised(folder)
            self._checksums = dict.fromkeys(names)

    @property
    def names(self) -> list[str]:
        return list(self._checksums)

    def has(self, name: str) -> bool:
        """Whether the file is there, and is as we wrote it."""
        path = self.folder / name
        if name not in self._checksums or not path.is_file():
            return False
        known = self._checksums[name]
        return known is None or checksum(path) in known

    def _is_users(self, name: str) -> bool:
        return os.path.lexists(self.folder / name) and not self.has(name)

    def refuse_others(self, names: Iterable[str], effect: str = "would be replaced") -> None:
        """Raise an error if any of these files, other than the model card, exists and is not ours."""
        for name in names:
            if name != CARD and self._is_users(name):
                is_known = name in self._checksums
                cause = "has changed since mlx-mlm wrote it" if is_known else "was not written by mlx-mlm"
                raise MlxMlmError(
                    f"{self.folder / name} {cause}, and {effect}. Move it away, or choose another folder."
                )

    def clear(self, kind: str) -> None:
        """Remove our files, and mark the folder as one of this ``kind``."""
        self._remove(self.names)
        self._record(kind, {})

    def replace_with(self, source: Path, kind: str) -> None:
        """Move in the files of the folder ``source``, and remove our other files."""
        new = _checksums_in(source)
        for name in [name for name in new if self._is_users(name)]:
            path = self.folder / name
            if path.is_file() and filecmp.cmp(path, source / name, shallow=False):
                del new[name]  # The user has put the same file there, such as a licence.
            elif name == CARD:
                logger.warning("%s is your own, so it is kept as it is. It may describe an earlier model.", path)
                del new[name]
            else:
                self.refuse_others([name])
        old = {name: self._checksums[name] or [checksum(self.folder / name)] for name in self.names if self.has(name)}
        # Both are recorded first, so that every file is still known as ours if the process is killed.
        self._record(kind, {name: [*old.get(name, []), *new.get(name, [])] for name in old | new})
        self._remove(old.keys() - new.keys())
        self._move_in(source, new)
        self._record(kind, new)

    def update_with(self, source: Path) -> None:
        """Move in the files of ``source``, whoever wrote those that they replace. A user's file stays the user's."""
        new = _checksums_in(source)
        ours = {name: known for name, known in new.items() if self.has(name)}
        self._move_in(source, new)
        if self.kind and ours:
            self._record(self.kind, self._checksums | ours)

    def _move_in(self, source: Path, names: Iterable[str]) -> None:
        # config.json comes last, so that a new folder that has it is complete.
        for name in sorted(names, key=lambda name: (name == "config.json", name)):
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            sync(source / name)
            (source / name).replace(path)
            sync(path.parent)

    def _remove(self, names: Iterable[str]) -> None:
        for name in sorted(names, key=lambda name: (name != "config.json", name)):
            if self.has(name):
                (self.folder / name).unlink()
            for inner in Path(name).parents[:-1]:
                with suppress(OSError):  # It is not empty.
                    (self.folder / inner).rmdir()

    def _record(self, kind: str, checksums: dict[str, Any]) -> None:
        self.kind, self._checksums = kind, checksums
        manifest = {"format_version": FORMAT_VERSION, "kind": kind, "files_crc32": checksums}
        write_text(self.folder / MANIFEST, json.dumps(manifest, indent=2, sort_keys=True) + "\n")


def _checksums_in(folder: Path) -> dict[str, list[int]]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and not is_finder_file(path.name))
    return {path.relative_to(folder).as_posix(): [checksum(path)] for path in files}


def _read_manifest(path: Path) -> tuple[str, dict[str, list[int] | None]]:
    manifest = json.loads(path.read_bytes())
    check_version(path, manifest, FORMAT_VERSION)
    checksums = {name: None if known is None else list(known) for name, known in manifest["files_crc32"].items()}
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in checksums):
        raise ValueError("a name leads out of the folder")
    return str(manifest["kind"]), checksums


# What was written before there were manifests. These names are history, and never change.
_WEIGHTS, _CONFIG = "model.safetensors", "config.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_ADAPTER_FILES = ("adapter/adapter_model.safetensors", "adapter/adapter_config.json")
_SENTENCE_FILES = (
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("1_Pooling/config.json", "2_Normalize/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"),
)


def _recognised(folder: Path) -> tuple[str | None, list[str]]:
    """The kind of a folder that has no manifest, and the names of our files in it."""
    if _json(folder / INDEX_RECORD).get("kind") == INDEX:
        return INDEX, []
    model = _model_files(folder)
    record = _json(folder / "run.json")
    is_run = {"mlx_mlm", "settings", "fingerprints"} <= record.keys()
    if is_run or any("state_crc32" in _json(path) for path in folder.glob("checkpoints/step-*/state.json")):
        names = [*model]
        for inner in ("generator", "adapter/base"):
            names += [f"{inner}/{name}" for name in _model_files(folder / inner)]
        if _is_our_safetensors(folder / _ADAPTER_FILES[0]):
            names += _ADAPTER_FILES
        if record.get("command") == "finetune embed":
            names += _SENTENCE_FILES
        if b"\ntags: [mlx-mlm]\n" in _start(folder / CARD):
            names.append(CARD)
        return RUN, names
    if model:
        # We end this file with a line break, and sentence-transformers does not.
        is_embedder = _start(folder / "sentence_bert_config.json").endswith(b"}\n")
        return MODEL, [*model, *(_SENTENCE_FILES if is_embedder else ())]
    if _has_our_tokenizer(folder) and not (folder / _CONFIG).exists():
        return TOKENIZER, [*_TOKENIZER_FILES]
    return None, []


def _model_files(folder: Path) -> list[str]:
    ours = _has_our_tokenizer(folder) and _is_our_safetensors(folder / _WEIGHTS)
    # transformers adds its version to every config that it saves, and we leave that out.
    if ours and "transformers_version" not in _json(folder / _CONFIG):
        return [_WEIGHTS, *_TOKENIZER_FILES, _CONFIG]
    return []


def _has_our_tokenizer(folder: Path) -> bool:
    """We write tokenizer.json on one line, and name the generic class. transformers indents it, and adds keys."""
    keys = _json(folder / _TOKENIZER_FILES[1])
    generic = keys.get("tokenizer_class") == "PreTrainedTokenizerFast"
    plain = keys.keys().isdisjoint(("added_tokens_decoder", "backend"))
    return generic and plain and _start(folder / _TOKENIZER_FILES[0]).startswith(b'{"version"')


def _is_our_safetensors(path: Path) -> bool:
    """We pad the header so that the tensors start at a multiple of 64 bytes."""
    start = _start(path)
    return int.from_bytes(start[:8], "little") % 64 == 56 and start[8:].startswith(b'{"__metadata__":{"format":')


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(4096)


def _json(path: Path) -> dict[str, Any]:
    with suppress(*_UNREADABLE):
        if path.is_file() and isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}
