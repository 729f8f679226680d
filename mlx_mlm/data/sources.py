"""Which files a ``--data`` value means, and which of them are for training, validation and testing."""

import difflib
import glob
import json
import logging
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import LOCK
from mlx_mlm.common.ownership import INDEX_RECORD
from mlx_mlm.data.extraction.reading import batched
from mlx_mlm.data.files import File, listing, printable, require
from mlx_mlm.data.splits import looks_held_out, parts_of_card, size_of, split_named, splits_of_files, splits_of_parts

log = logging.getLogger(__name__)

STDIN = "-"
HUB_PREFIX = "hf:"
_README_OR_LICENCE = re.compile(r"(?i)(readme|licen[cs]e|copying)(\.(md|txt|rst))?")
_SYSTEM_FILE = re.compile(r"(?is)\..*|~\$.*|.*~|__MACOSX|__pycache__|thumbs\.db|desktop\.ini|icon\r")


@dataclass(frozen=True)
class Source:
    """If the source is divided into splits, ``splits`` maps "train", "valid" and "test" to their files."""

    name: str
    files: list[File]
    splits: dict[str, list[File]]
    folder: Path | None = None  # the folder that was named, or the one that holds all the matches of a pattern
    is_pattern: bool = False
    parts: dict[str, list[File]] = field(default_factory=dict)  # the splits of a data set, under its own names
    skipped: dict[str, list[Path]] = field(default_factory=dict)  # what is left out of ``files``, by its kind


def check_sources(sources: Sequence[str]) -> None:
    """Refuse, without reading anything, a source that does not exist."""
    if not sources:
        raise MlxMlmError("There is no text to read. Name a file or a folder with --data.")
    if list(sources).count(STDIN) > 1:
        raise MlxMlmError("Standard input (-) can be read only once. Save it to a file to use it twice.")
    for name in sources:
        path = os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        if name == STDIN:
            if sys.stdin is None or sys.stdin.isatty():
                raise MlxMlmError("--data - reads standard input, and nothing is piped in. Pipe text, or name a file.")
        elif os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
            continue
        elif name.startswith(HUB_PREFIX):
            _check_hub_name(name)
        elif next(_matches(path), None) is None:
            raise MlxMlmError(_not_found(name, Path(path)))


@contextmanager
def open_source(name: str) -> Iterator[Source]:
    """The files of a source that :func:`check_sources` has passed. Temporary files are deleted on exit."""
    expanded = os.path.expanduser(name)  # noqa: PTH111
    path = Path(expanded)
    if name != STDIN and os.path.isfile(path):  # noqa: PTH113
        yield Source(name, [File(path, printable(name))], {})
    elif name != STDIN and os.path.isdir(path):  # noqa: PTH112
        files, skipped = _files(name, [path])
        parts = _saved_parts(path, files) or parts_of_card(path, files)
        splits = splits_of_parts(parts) if len(parts) > 1 else splits_of_files(files, path)
        yield Source(name, files, splits, path, parts=parts if len(parts) > 1 else {}, skipped=skipped)
    elif name == STDIN or os.path.exists(path):  # noqa: PTH110
        # A pipe can be read only once, and its content has to be known before the token store is searched.
        with tempfile.NamedTemporaryFile(prefix="mlx-mlm-") as copy:
            try:
                with nullcontext(sys.stdin.buffer) if name == STDIN else path.open("rb") as pipe:
                    shutil.copyfileobj(pipe, copy)
                copy.flush()
            except OSError as error:
                raise MlxMlmError(f"Cannot copy {name} to {copy.name}: {error}. Name a file instead.") from None
            yield Source(name, [File(Path(copy.name), "standard input" if name == STDIN else printable(name))], {})
    elif name.startswith(HUB_PREFIX):
        parts = _download_splits(name)
        yield Source(name, [file for files in parts.values() for file in files], splits_of_parts(parts), parts=parts)
    else:
        files, skipped = _files(name, sorted(map(Path, _matches(expanded))))
        folder = Path(os.path.commonpath([file.path.parent for file in files]))
        yield Source(name, files, splits_of_files(files, folder), folder, is_pattern=True, skipped=skipped)


def training_files(source: Source, *, validate: bool, notices: bool = True) -> tuple[list[File], list[File]]:
    """The files to train on, and if ``validate``, those of the source's own validation split."""
    if "train" not in source.splits:
        _refuse_to_mix(source)
        if notices:
            _warn_if_held_out(source)
        return source.files, []
    valid = source.splits.get("valid", []) if validate else []
    if notices:
        _log_splits(source, {"train": "training"} | ({"valid": "validation"} if valid else {}))
    return source.splits["train"], valid


def held_out_files(source: Source, preferred: Sequence[str]) -> tuple[list[File], str]:
    """The files of the first ``preferred`` split that a source has, or else all its files, and a name for messages."""
    for split in preferred:
        if split in source.splits:
            _log_splits(source, {split: "evaluation"})
            return source.splits[split], f"the {split} split of {source.name}"
    _refuse_to_mix(source)
    return source.files, source.name


def _refuse_to_mix(source: Source) -> None:
    if len(source.parts) < 2:
        return
    first, files = next(iter(source.parts.items()))
    if source.folder is None:
        repository, config, _ = _hub_name(source.name)
        example = f"{HUB_PREFIX}{repository}:{config}:{first}"
    else:
        example = str(files[0].path.parent if files[0].suffix == ".arrow" else files[0].path)
    names = listing([printable(name, 40) for name in source.parts], limit=30)
    raise MlxMlmError(
        f"{source.name} has the splits {names}, and their names do not say which to use. "
        f"Name each one that you want, as in --data {shlex.quote(printable(example))}."
    )


def _warn_if_held_out(source: Source) -> None:
    if source.parts:
        names = [
            f"{source.name} ({printable(name)})" for name in source.parts if split_named(name) in ("valid", "test")
        ]
    else:
        names = [file.name for file in source.files if looks_held_out(file, source.folder)]
    if names:
        log.warning(
            "Training on what is named like test or validation data: %s. A score on that data will be too high. "
            "To hold it out, name it with --valid-data and not with --data.",
            listing(names, limit=10),
        )


def _log_splits(source: Source, uses: dict[str, str]) -> None:
    """Name the files of each use. Leaving out much that belongs to no split is worth a warning."""
    used = [file for split in uses for file in source.splits[split]]
    parts = [f"its {split} split for {use} ({_names(source, source.splits[split])})" for split, use in uses.items()]
    unread = sorted(set(source.files) - set(used), key=lambda file: file.path)
    unassigned = list(set(unread) - {file for files in source.splits.values() for file in files})
    level = logging.WARNING if not source.parts and 2 * size_of(unassigned) > size_of(used) else logging.INFO
    rest = f" Files left unread: {len(unread):,} ({_names(source, unread)})." if unread else ""
    log.log(level, "%s: using %s.%s", source.name, ", ".join(parts), rest)


def _names(source: Source, files: Sequence[File]) -> str:
    """The data set's own names for the splits that hold ``files``, or else the names of the files."""
    names = [name for name, part in source.parts.items() if set(part) & set(files)]
    if not names:
        names = [str(file.path.relative_to(source.folder)) if source.folder else file.name for file in files[:10]]
    return listing([printable(name) for name in names], len(names) if source.parts else len(files), limit=5)


def _matches(pattern: str) -> Iterator[str]:
    return glob.iglob(pattern, recursive=True)  # noqa: PTH207 (Path.glob takes no absolute pattern)


def _not_found(name: str, path: Path) -> str:
    if re.search(r"[*?]", name):
        return f"No file matches {printable(name)}. Check the pattern; ** reaches into subfolders."
    try:
        close = difflib.get_close_matches(path.name, [entry.name for entry in path.parent.iterdir()], n=1)
    except (OSError, ValueError):
        close = []
    hint = "Check the path."
    if close:
        hint = f"Did you mean {printable(str(path.with_name(close[0])))}?"
    elif re.fullmatch(r"\w[\w.-]*/[\w-]+", name):
        hint = f"For a data set on the Hugging Face Hub, write {HUB_PREFIX}{name}."
    return f"There is no file or folder {printable(name)}. {hint}"


def _files(name: str, roots: Sequence[Path]) -> tuple[list[File], dict[str, list[Path]]]:
    """The files at and under ``roots``, sorted by name, and those skipped. A file with several links is listed once."""
    found: list[Path] = []
    skipped: dict[str, list[Path]] = {}
    seen = set()
    stack = list(reversed(roots))
    while stack:
        path = stack.pop()
        try:
            if _SYSTEM_FILE.fullmatch(path.name) and not (path in roots and path.is_dir()):
                skipped.setdefault("hidden and system files", []).append(path)
            elif path not in roots and path.is_dir() and (path / LOCK).exists():
                kind = "search indexes" if (path / INDEX_RECORD).exists() else "folders of training runs"
                skipped.setdefault(kind, []).append(path)
            elif not path.is_dir() and not path.is_file():
                skipped.setdefault("broken links and special files", []).append(path)
            elif (real := path.resolve()) not in seen:
                seen.add(real)
                if path.is_dir():
                    stack += reversed(_saved_files(path) or sorted(path.iterdir()))
                else:
                    found.append(path)
        except OSError as error:
            raise MlxMlmError(
                f"Cannot read {printable(str(path))}: {error.strerror}. Make it readable, or move it away."
            ) from None
    if data := [path for path in found if not _README_OR_LICENCE.fullmatch(path.name)]:
        skipped["read-me and licence files"] = [path for path in found if _README_OR_LICENCE.fullmatch(path.name)]
        found = data
    for what, paths in skipped.items():
        if paths:
            names = listing([printable(path.name) for path in paths[:10]], len(paths))
            log.info("%s: skipped %s: %s (%s).", name, what, f"{len(paths):,}", names)
    if not found:
        raise MlxMlmError(f"There are no files to read in {name}. Point --data at files that hold text.")
    return batched([File(path, printable(str(path)), optional=True) for path in found]), skipped


def _hub_name(name: str) -> tuple[str, str, str]:
    """The repository, the configuration and the split of ``hf:NAME:CONFIG:SPLIT``. The last two may be empty."""
    repository, config, split = [*name.removeprefix(HUB_PREFIX).split(":", 2), "", ""][:3]
    return repository, config, split


def _check_hub_name(name: str) -> None:
    if not _hub_name(name)[0]:
        raise MlxMlmError(f"{name} names no data set. Write {HUB_PREFIX}OWNER/NAME or {HUB_PREFIX}OWNER/NAME:CONFIG.")
    require("datasets", name)


def _download_splits(name: str) -> dict[str, list[File]]:
    """The files of each split of a data set on the Hub, or of the one that ``name`` chooses."""
    import datasets

    from mlx_mlm.pretrained.hub_retries import with_retries

    repository, config, wanted = _hub_name(name)
    # Releases before 4 would offer to run a data set's own script.
    no_scripts = {"trust_remote_code": False} if int(datasets.__version__.partition(".")[0]) < 4 else {}
    try:
        splits = with_retries(lambda: datasets.load_dataset(repository, config or None, **no_scripts))
    except Exception as error:  # The library's failures share no narrower class.
        raise MlxMlmError(
            f"Cannot load the data set {name}: {printable(' '.join(str(error).split()), 600)} "
            f"Check the name and the network; a configuration is chosen with {HUB_PREFIX}{repository}:CONFIG."
        ) from error
    if wanted and wanted not in splits:
        names = listing([printable(str(split), 40) for split in splits], limit=30)
        raise MlxMlmError(f'{HUB_PREFIX}{repository} has no split "{printable(wanted)}". Its splits are {names}.')
    return {
        str(split): [File(Path(entry["filename"]), f"{name} ({split})") for entry in part.cache_files]
        for split, part in splits.items()
        if wanted in ("", split)
    }


def _saved_parts(folder: Path, files: Sequence[File]) -> dict[str, list[File]]:
    """The files of each split of a data set that ``save_to_disk`` wrote with several."""
    if not (folder / "dataset_dict.json").is_file():
        return {}
    return {split.name: [file for file in files if split in file.path.parents] for split in _saved_files(folder)}


def _saved_files(folder: Path) -> list[Path]:
    """The data files of a folder that ``save_to_disk`` wrote, or an empty list for any other folder."""
    try:
        if (folder / "dataset_dict.json").is_file():
            return [folder / split for split in json.loads((folder / "dataset_dict.json").read_bytes())["splits"]]
        if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            state = json.loads((folder / "state.json").read_bytes())
            return [folder / entry["filename"] for entry in state["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise MlxMlmError(f"The saved data set in {folder} has a damaged list of files. Save it again.") from None
    return []
