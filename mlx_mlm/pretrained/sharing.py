"""Removes local paths and words of the training text from a config that is meant for other people."""

import logging
import re
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from mlx_mlm.common.settings import TAGGER_KEY

log = logging.getLogger(__name__)

_LOCAL_PATH = re.compile(r"(file:/+|/|~[\w.-]*/|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\)[^/\\\s]")
# transformers saves the arguments with which a model was loaded: paths, which may be relative, and any Hub token.
_LOADING_KEY = re.compile(r"_?name_or_path|\w+_(file|dir)|(use_auth_|hf_)?token")
# These hold text that the model needs, which may look like a path: /person/artist is a label of some taggers.
_TEXT_KEY = re.compile(r"id2label|label2id|labels|prompts|.*_tokens?|added_tokens_decoder|mlx_mlm_(tagger|relations)")
# A common word of each built-in list of ``tasks/ner/words.py``.
_LIST_WORDS = {"abbreviations": "Mr.", "clitics": "'s", "elisions": "l'", "initials": "J."}


def is_local_path(value: object) -> bool:
    return isinstance(value, str) and _LOCAL_PATH.match(value) is not None


def last_name(path: str) -> str:
    """The name of the file or folder, in a path of any system."""
    return PureWindowsPath(path).name


def shareable_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the keys of a config file. Each local path is cut to its last name, and a tagger's words are gone."""
    shared = {
        key: value if _TEXT_KEY.fullmatch(key) else _shareable(value)
        for key, value in keys.items()
        if not (isinstance(value, str) and _LOADING_KEY.fullmatch(key))
    }
    if isinstance(rules := shared.get(TAGGER_KEY), dict) and "exceptions" in rules:
        shared[TAGGER_KEY] = _without_words(rules)
    return shared


def _shareable(value: Any) -> Any:
    if isinstance(value, dict):
        return shareable_keys(value)
    if isinstance(value, list | tuple):
        return [_shareable(item) for item in value]
    return last_name(value) if is_local_path(value) else value


def _without_words(rules: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 of a tagger's rules, as version 2, which names built-in lists in place of words of the data."""
    log.warning(
        "This tagger's config.json holds words of its training data. The copy names built-in lists in their place, "
        "so mlx-mlm may divide a few words differently with it. Train the tagger again to avoid that."
    )
    return {
        "format_version": 2,
        "joins": rules.get("joins"),
        "lists": [name for name, word in _LIST_WORDS.items() if word in (rules["exceptions"] or ())],
        "cuts": [],
        "sentences": rules.get("abbreviations") is not None,
        "window": rules.get("window"),
    }
