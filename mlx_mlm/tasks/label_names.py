"""Recognise a trained head's labels in data that spells them with another case or spacing."""

import collections
import re
import unicodedata
from collections.abc import Collection, Iterable

_SEPARATOR = re.compile(r"(?<=[^\W\d_])[_-]+(?=[^\W_])|(?<=[^\W_])[_-]+(?=[^\W\d_])|(?<!\d)\s+|\s+(?!\d)")


def _key(label: str) -> str:
    """Signs are kept, and so is whatever separates two digits: -1 is not 1, and 1-2 is not 12."""
    return _SEPARATOR.sub("", unicodedata.normalize("NFKC", label).casefold()).rstrip(".")


class LabelNames:
    """The labels of a model. A spelling that two of them share stands for neither."""

    def __init__(self, labels: Iterable[str]) -> None:
        self.labels = set(labels)
        counts = collections.Counter(map(_key, self.labels))
        self._by_key = {_key(label): label for label in self.labels if counts[_key(label)] == 1}

    def own_spelling(self, name: str) -> str:
        """The model's label for ``name``, or ``name`` itself if it has none."""
        return name if name in self.labels else self._by_key.get(_key(name), name)

    def has_all(self, names: Collection[str]) -> bool:
        """Whether each of the ``names`` is a different one of the labels."""
        found = set(map(self.own_spelling, names))
        return found <= self.labels and len(found) == len(set(names))
