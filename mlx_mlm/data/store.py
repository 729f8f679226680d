"""The token store: files are tokenized once, into a folder named after their content and the tokenizer.

A store is built under a temporary name and renamed at the end, so a store that exists is complete. Its checksums are
verified each time it is opened, and a damaged store is built again.
"""

import errno
import hashlib
import json
import logging
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mlx_mlm.common import cache
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import PARTIAL, cache_folder, checksum, locked, sync, write_text
from mlx_mlm.common.macos import download
from mlx_mlm.common.progress import progress
from mlx_mlm.data.documents import Documents
from mlx_mlm.data.extraction.formats import readers_key
from mlx_mlm.data.files import File, Notes
from mlx_mlm.data.hashing import mix
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import read_texts
from mlx_mlm.data.tokenizing import tokenize
from mlx_mlm.pretrained.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# Part of every store's name. Raise it when the layout changes, or the documents that a file is read as.
VERSION = 3
_TOKENS, _DOCUMENTS, _ABOUT = "tokens.bin", "documents.bin", "store.json"
# One entry for each document.
_INDEX = np.dtype([("start", "<i8"), ("hash", "<u8"), ("length", "<i4"), ("unknown", "<i4")])
# Some file systems store times this coarsely, so a newer file could change again without a change in its times.
_SETTLED_SECONDS = 2.0


def tokenized(files: Sequence[File], name: str, tokenizer: Tokenizer, options: ReadOptions) -> Documents:
    """The documents of ``files``, which messages call ``name``."""
    root = cache_folder("tokens")
    download((file.path for file in files), name)  # This may change a file's times, so it comes before the stamps.
    try:
        root.mkdir(parents=True, exist_ok=True)
        stamps = _stamps(files)
        reading = [
            options.split_by,
            options.text_field,
            options.encoding,
            options.format,
            options.delimiter,
            options.header,
            options.sheet,
        ]
        roles = [sorted(tokenizer.special_ids), tokenizer.unk_id]
        kinds = [(file.suffix, file.optional) for file in files]
        content = _content(files, stamps, root)
        folder = root / _digest([VERSION, tokenizer.fingerprint, roles, reading, kinds, readers_key(files), content])
        if (found := _open(folder)) is None:
            with locked(folder.with_suffix(".lock")):
                if (found := _open(folder)) is None:
                    if (folder / _ABOUT).exists():
                        log.info("The stored tokens of %s fail their check, so they are made again.", name)
                    _build(folder, files, stamps, content, name, tokenizer, options)
                    found = _open(folder)
    except OSError as error:
        raise MlxMlmError(
            f"Cannot keep the tokens of {name} in {root}: {error.strerror or error}. "
            "Make room there, or set MLX_MLM_CACHE to another folder."
        ) from error
    if found is None:
        raise MlxMlmError(f"The token store {folder} was removed as it was made. Run the command again.")
    cache.trim()
    documents, notes = found
    notes.show(files, name)
    return documents


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _stamps(files: Sequence[File]) -> list[tuple[int, ...]]:
    """Attributes that change whenever a file does. The first is the ctime, which programs cannot set."""
    found = [file.stat() for file in files]
    return [(s.st_ctime_ns, s.st_mtime_ns, s.st_size, s.st_ino, s.st_dev) for s in found]


def _content(files: Sequence[File], stamps: list[tuple[int, ...]], root: Path) -> str:
    """A digest of the files' bytes, cached until the attributes of one of them change."""
    digest_file = root / f"{_digest([[str(file.path.absolute()) for file in files], stamps])}.seen"
    with suppress(FileNotFoundError):
        if len(known := digest_file.read_text("ascii", "replace")) == 32:
            cache.touch(digest_file)
            return known
    old_enough = time.time() - max(stamp[0] for stamp in stamps) / 1e9 > _SETTLED_SECONDS
    content = _digest([file.digest() for file in files])
    if old_enough:
        write_text(digest_file, content)
    return content


def _changed(files: Sequence[File], stamps: list[tuple[int, ...]], content: str) -> bool:
    """Whether the files changed. A cloud drive changes attributes as it syncs, so then the bytes are compared."""
    now = _stamps(files)
    if now == stamps:
        return False
    written = any(new[1:3] != old[1:3] for new, old in zip(now, stamps, strict=True))
    return written or _digest([file.digest() for file in files]) != content


def _open(folder: Path) -> tuple[Documents, Notes] | None:
    """The store in ``folder``, unless it is missing or damaged. It is not evicted while its tokens are in use."""
    about = cache.read_checked(folder / _ABOUT)
    _refuse_newer(folder, about)
    if about is None:
        return None
    try:
        with (folder / _TOKENS).open("rb") as file:
            cache.hold(file)
            if about["files_crc32"] != _checksums(folder):
                return None
            ids = np.asarray(np.memmap(file, about["dtype"], "r"))
        index = np.asarray(np.memmap(folder / _DOCUMENTS, _INDEX, "r"))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EIO):
            return None
        raise
    cache.touch(folder / _ABOUT)
    documents = Documents((ids,), index["start"], index["length"], index["hash"], index["unknown"])
    return documents, Notes(about["notes"])


def _refuse_newer(folder: Path, about: dict[str, Any] | None) -> None:
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        if about is None:
            about = json.loads((folder / _ABOUT).read_bytes())
            if "crc32" in about:  # It is damaged. Without one, it may be of a version that is checked in another way.
                return
        if about["version"] > VERSION:
            raise MlxMlmError(
                f"{folder} is a token store of version {about['version']}, and this mlx-mlm reads version {VERSION}. "
                "Upgrade mlx-mlm, or run `mlx-mlm cache clear`."
            )


def _checksums(folder: Path) -> dict[str, int]:
    return {name: checksum(folder / name) for name in (_TOKENS, _DOCUMENTS)}


def _build(
    folder: Path,
    files: Sequence[File],
    stamps: list[tuple[int, ...]],
    content: str,
    name: str,
    tokenizer: Tokenizer,
    options: ReadOptions,
) -> None:
    partial = folder.with_suffix(PARTIAL)
    for leftover in (partial, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    try:
        notes = Notes()
        with progress(f"Tokenizing {name}", sum(stamp[2] for stamp in stamps)) as advance:
            about = _write(partial, tokenize(read_texts(files, options, notes, advance), tokenizer), tokenizer, notes)
        if not about["documents"]:
            notes.show(files, name)
            if name == "-":
                raise MlxMlmError("There is no text on standard input. Pipe it in; to resume a run, the same text.")
            raise MlxMlmError(f"There is no text in {name}. Point --data at files that hold some.")
        if _changed(files, stamps, content):
            raise MlxMlmError(f"{name} changed while it was being read. Run the command again once it is complete.")
        about |= {"notes": notes.entries, "files_crc32": _checksums(partial)}
        cache.write_checked(partial / _ABOUT, {"version": VERSION, **about})
        partial.rename(folder)
        sync(folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write(
    folder: Path, batches: Iterable[tuple[np.ndarray, np.ndarray]], tokenizer: Tokenizer, notes: Notes
) -> dict[str, Any]:
    dtype = "<u2" if tokenizer.size <= 2**16 else "<u4"
    written = documents = 0
    # The document that the last batch left open: its tokens, the sum of their hashes, its unknown tokens.
    carried = np.zeros(3, np.uint64)
    with (folder / _TOKENS).open("wb") as token_file, (folder / _DOCUMENTS).open("wb") as index_file:
        for ids, ends in batches:
            bounds = np.concatenate([[0], ends, [len(ids)]])
            sizes = np.diff(bounds)
            starts = bounds[:-1].copy()
            starts[0] -= int(carried[0])
            places = np.arange(len(ids)) - np.repeat(starts, sizes)
            sums = np.stack(
                [
                    sizes.astype(np.uint64),
                    _sums(_token_hashes(places, ids), bounds),
                    _sums(ids == tokenizer.unk_id, bounds),
                ]
            )
            sums[:, 0] += carried
            carried = sums[:, -1]
            index = np.empty(len(ends), _INDEX)
            index["start"] = written + starts[:-1]
            index["length"], index["hash"], index["unknown"] = sums[:, :-1]
            index = index[index["length"] > 0]
            notes.count("skipped documents in which the tokenizer finds no token", len(ends) - len(index))
            token_file.write(ids.astype(dtype).tobytes())
            index_file.write(index.tobytes())
            written += len(ids)
            documents += len(index)
    sync(folder / _TOKENS)
    sync(folder / _DOCUMENTS)
    return {"dtype": dtype, "tokens": written, "documents": documents}


def _token_hashes(places: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """A document's hash is the sum of these."""
    return mix(places << 32 | ids)


def text_hashes(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[np.uint64]:
    """For each text, the hash that its document has in a store."""
    unfinished: list[np.ndarray] = []
    for ids, ends in tokenize(texts, tokenizer):
        *finished, rest = np.split(ids, ends)
        for part in finished:
            document = np.concatenate([*unfinished, part])
            unfinished = []
            yield _token_hashes(np.arange(len(document)), document).sum()
        unfinished.append(rest)


def _sums(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The sum of ``values`` between each bound and the next, modulo 2**64."""
    totals = np.zeros(len(values) + 1, np.uint64)
    np.cumsum(values, dtype=np.uint64, out=totals[1:])
    return np.diff(totals[bounds])
