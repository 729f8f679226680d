"""Tells prose from a table in a file whose name shows neither, such as ``train.txt`` or standard input."""

import dataclasses
import itertools
import re

from mlx_mlm.data import tables
from mlx_mlm.data.fields import SAMPLE
from mlx_mlm.data.files import File, Notes
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import records

_SHORT_NAME = r'"?\w+( \w+)?"?'
_HEADER = re.compile(rf"{_SHORT_NAME}([,;|\t]{_SHORT_NAME})+")
_ENDS_IN_SCORE = re.compile(r'[,;|].*\D[,;|]"?-?\d+([.,]\d+)?"?$')
_TWO_CLAUSES = re.compile(r'[^\t"|]*[^\t"|.!?\s][,;] +[^\W\d][^\t"|]*')


def first_lines(file: File, options: ReadOptions, header: str) -> list[str] | None:
    """The first lines of plain text, or None if the file's name, its ``header`` or a flag shows it to hold records."""
    by_line = dataclasses.replace(options, split_by="line")
    sample = [value for _, value in itertools.islice(records(file, by_line, Notes(), column=header), SAMPLE)]
    if file.suffix in (".jsonl", ".ndjson", *tables.SUFFIXES) or not all(isinstance(line, str) for line in sample):
        return None
    return [line.strip() for line in sample]


def holds_records(file: File, options: ReadOptions, header: str) -> bool:
    """For a task that takes both tables and plain text. A flag that is for plain text decides."""
    if options.format == "text" or (lines := first_lines(file, options, header)) is None:
        return options.format != "text"
    return options.split_by == "auto" and bool(lines) and (are_rows(lines) or bool(_HEADER.fullmatch(lines[0][:2000])))


def are_rows(lines: list[str]) -> bool:
    """Whether most lines have a tab, or end in a score."""
    return sum("\t" in line or bool(_ENDS_IN_SCORE.search(line[-500:])) for line in lines) > 0.7 * len(lines)


def are_clauses(lines: list[str]) -> bool:
    """Whether the commas or semicolons of most lines stand as they do in a sentence: after a word, before a space."""
    ends = [line[-200:] for line in lines]
    return sum(bool(_TWO_CLAUSES.fullmatch(end)) and not re.search(r"[,;]\S", end) for end in ends) > 0.7 * len(ends)
