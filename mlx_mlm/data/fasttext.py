"""Reads fastText's format: a text on each line, among whose words are labels such as ``__label__billing``."""

import re
from collections.abc import Iterable, Iterator

from mlx_mlm.data.files import File, Notes, Record, lines

PREFIX = "__label__"
# fastText's own scripts make their data from CSV, and leave a comma after the label.
_LABEL = re.compile(rf"(?<!\S){PREFIX}(\S+)(?: , )?")
_WHOLE_WORD = re.compile(rf'(?<!\S){PREFIX}[^\s,;|"]+(?!\S)')  # not a cell of a CSV file


def looks_like_fasttext(head: str) -> bool:
    """Whether most lines have a label, and the first is not the header of a table."""
    sample = [line for line in head.split("\n", 100)[:100] if line.strip()]
    labelled = [PREFIX in line and bool(_WHOLE_WORD.search(line)) for line in sample]
    if sum(labelled) <= len(sample) / 2:
        return False
    return labelled[0] or not re.search(r"\t|[,;|]\S", sample[0])


def read_fasttext(file: File, blocks: Iterable[str], notes: Notes) -> Iterator[Record]:
    """Records with a ``text`` and a ``label``, which is a name, a list of several, or None."""
    notes.add("read in fastText's format (--format overrides)", warning=False)
    for number, line in enumerate(lines(file, blocks), 1):
        if line.strip():
            labels = list(dict.fromkeys(_LABEL.findall(line)))
            label = labels if len(labels) > 1 else next(iter(labels), None)
            yield number, {"text": _LABEL.sub("", line).strip(), "label": label}
