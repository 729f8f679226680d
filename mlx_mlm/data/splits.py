"""Tells from names, or from a data set's card, which files are for training, validation and testing."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.files import File, printable

Splits = dict[str, list[File]]

_WORDS = {"train": "train", "training": "train", "test": "test"} | dict.fromkeys(
    ("valid", "validation", "val", "dev", "devel"), "valid"
)
# These count only beside a name that begins in the same way. CoNLL calls its validation split testa.
_RARER_WORDS = (
    dict.fromkeys(("trn",), "train")
    | dict.fromkeys(("testa", "validate", "develop", "development"), "valid")
    | dict.fromkeys(("testb", "testing", "tst", "devtest", "holdout", "heldout"), "test")
    | dict.fromkeys(("eval", "evaluation"), "eval")
)
# A document called testing.md or Evaluation.pdf is about that subject.
_DOCUMENTS = (".md", ".markdown", ".rst", ".tex", ".pdf", ".docx", ".pptx", ".html", ".htm", ".epub", ".rtf", ".eml")
# A company may have folders with these names beside one called training.
_EVERYDAY = re.compile(r"(?i)testing|development|evaluation")
_JOINED = re.compile(r"(?<=[a-z])(?=(train|test|dev|valid)(ing|el|elop|elopment|ation)?(sets?|data)?(?![a-z]))")
_HELD_OUT = ("valid", "test", "eval")


def _split_of_word(word: str) -> str | None:
    word = re.sub("(sets?|data)$", "", word)
    return _WORDS.get(word) or _RARER_WORDS.get(word)


def _split_in(name: str) -> tuple[str, tuple[str, ...]] | None:
    """The one split that a name mentions, and the words before it."""
    spaced = re.sub("([a-z])([A-Z])", r"\1 \2", name).lower()
    words = re.findall(r"[^\W\d_]+", re.sub(r"(hold|held)[-_ ]out", r"\1out", spaced))
    found = {split: at for at, word in reversed(list(enumerate(words))) if (split := _split_of_word(word))}
    if len(found) != 1:
        return None
    split, at = found.popitem()
    return split, tuple(words[:at])


def _without_eval(splits: Splits) -> Splits:
    """An "eval" split is for validation, unless there is another for that."""
    if files := splits.pop("eval", None):
        splits.setdefault("test" if "valid" in splits else "valid", []).extend(files)
    return splits


def splits_of_files(files: Sequence[File], folder: Path) -> Splits:
    """The files of each split, if their names show splits. ``blood-test.txt`` among other notes is not a test split."""
    paths = {file: file.path.relative_to(folder) for file in files}
    for rule in (_all_named, _named_exactly, _named_alike, _named_in_one_word):
        if len(splits := _without_eval(rule(paths))) > 1:
            return splits
    return {}


def _all_named(paths: Mapping[File, Path]) -> Splits:
    """Every path mentions one split, as stsb-en-dev.csv does."""
    splits: Splits = {}
    for file, path in paths.items():
        named = {_WORDS[word] for word in re.findall(r"[a-z]+", str(path).lower()) if word in _WORDS}
        first = _split_of_word(_stem(path)) if len(path.parts) > 1 else _WORDS.get(_stem(path))
        split = first or (named.pop() if len(named) == 1 else None)
        if split is None:
            return {}
        splits.setdefault(split, []).append(file)
    return splits


def _named_exactly(paths: Mapping[File, Path]) -> Splits:
    """At least two files or subfolders are called just train, valid or test, whatever else is there."""
    if len({_WORDS[stem] for path in paths.values() if (stem := _stem(path)) in _WORDS}) < 2:
        return {}
    splits: Splits = {}
    for file, path in paths.items():
        if split := _split_of_word(_stem(path)):
            splits.setdefault(split, []).append(file)
    return splits


def _stem(path: Path) -> str:
    return path.parts[0].lower().partition(".")[0]


def _named_alike(paths: Mapping[File, Path]) -> Splits:
    """Names differ first in their split, as eng.train and eng.testa do, and such files hold most of the data."""
    for outermost in (True, False):
        splits: Splits = {}
        starts: dict[tuple[str, ...], set[str]] = {}
        for file, path in paths.items():
            parts = path.parts[:-1] if file.suffix in _DOCUMENTS else path.parts
            named = [(depth, found) for depth, part in enumerate(parts) if (found := _split_in(part))]
            if named:
                depth, (split, before) = named[0 if outermost else -1]
                splits.setdefault(split, []).append(file)
                starts.setdefault((*parts[:depth], *before), set()).add(split)
        if any(len(alike) > 1 for alike in starts.values()):
            return splits if _hold_most(splits, paths) else {}
    return {}


def _named_in_one_word(paths: Mapping[File, Path]) -> Splits:
    """As in engtrain.bio and engtest.bio. The letters before the split must be the same, so latest.txt is no test."""
    starts: dict[tuple[object, ...], Splits] = {}
    for file, path in paths.items():
        if file.suffix not in _DOCUMENTS and (found := _split_in(_JOINED.sub(" ", path.name.lower()))):
            split, before = found
            starts.setdefault((path.parent, *before), {}).setdefault(split, []).append(file)
    return next((splits for splits in starts.values() if len(splits) > 1 and _hold_most(splits, paths)), {})


def _hold_most(splits: Splits, paths: Mapping[File, Path]) -> bool:
    """Whether the splits hold over half of the bytes; or nearly all, if a name may be that of a subject."""
    named = [file for files in splits.values() for file in files]
    share = 0.9 if any(_EVERYDAY.search(str(paths[file])) for file in named) else 0.5
    return size_of(named) > share * size_of(list(paths))


def size_of(files: Sequence[File]) -> int:
    return sum(file.stat().st_size for file in files)


def splits_of_parts(parts: Mapping[str, list[File]]) -> Splits:
    """The splits of a data set that has its own names for them, such as train_sft or validation_matched."""
    splits: Splits = {}
    others = []
    for name, files in parts.items():
        found = _split_in(name)
        if found is None:
            others.append(files)
        elif name in _WORDS or found[0] not in map(_WORDS.get, parts):  # "test" is preferred to "test_hard".
            splits.setdefault(found[0], []).extend(files)
    if "train" not in splits and len(others) == 1:
        splits["train"] = others[0]
    return _without_eval(splits) if len(parts) > 1 else {}


def looks_held_out(file: File, folder: Path | None) -> bool:
    """Whether the name of a file, or that of a folder from ``folder`` down, is that of test or validation data."""
    folders = file.path.parent.relative_to(folder.parent).parts if folder else ()
    if file.suffix not in _DOCUMENTS and (split := split_named(file.path.name)):
        return split != "train"
    return any(_split_of_word(name.lower()) in _HELD_OUT for name in folders)


def split_named(name: str) -> str | None:
    """The one split that a name mentions: "train", "valid" or "test"."""
    found = _split_in(name)
    return None if found is None else "valid" if found[0] == "eval" else found[0]


def parts_of_card(folder: Path, files: Sequence[File]) -> dict[str, list[File]]:
    """The files of each split that the card of a downloaded data set declares for its default configuration."""
    card = folder / "README.md"
    if not card.is_file():
        return {}
    with File(card, printable(str(card))).open() as handle:
        start = handle.read(1 << 20)
    if not (start.startswith(b"---") and re.search(rb"(?m)^configs:", start)):
        return {}

    import yaml
    from huggingface_hub import metadata_load

    try:
        configs = (metadata_load(card) or {}).get("configs", [])
        defaults = [config for config in configs if config.get("default") or config.get("config_name") == "default"]
        chosen = defaults or configs
        declared = chosen[0].get("data_files") if len(chosen) == 1 else None
        entries = [entry for entry in declared if isinstance(entry, dict)] if isinstance(declared, list) else []
        root = folder / chosen[0].get("data_dir", "") if entries else folder
        parts = {str(entry["split"]): _matching(files, root, entry["path"]) for entry in entries}
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise MlxMlmError(
            f"Cannot read the configs at the top of {printable(str(card))}. Correct them, or name the data files."
        ) from None
    return {name: found for name, found in parts.items() if found}


def _matching(files: Sequence[File], root: Path, patterns: Any) -> list[File]:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    patterns = [pattern.removeprefix("./").replace("**/", "*") for pattern in patterns]
    inside = [file for file in files if file.path.is_relative_to(root)]
    return [
        file
        for file in inside
        if any(fnmatch.fnmatchcase(file.path.relative_to(root).as_posix(), pattern) for pattern in patterns)
    ]
