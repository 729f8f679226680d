"""JSON Lines and JSON arrays, as a stream of values."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from mlx_mlm.data.readers import limits
from mlx_mlm.data.readers.files import File, Notes, Record

SUFFIXES = (".json", ".jsonl", ".ndjson")

_OPENS_OBJECT = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_OPENS_STRINGS = re.compile(r'\s*\[\s*"([^"\\\n]|\\.){0,10000}"\s*(,\s*"|\]\s*\Z)')
_BETWEEN = re.compile(r"[\s,]*")
_REMARK = re.compile(r"(//|#|```).*")
# Not strict: a tab typed inside a string is a tab.
_DECODER = json.JSONDecoder(strict=False)


def looks_like_json(head: str) -> bool:
    """For JSON under another name, such as JSON Lines called ``train.txt``."""
    sample = [line for line in head.split("\n", 20)[:20] if line.strip()]
    mostly = sum(bool(_OPENS_OBJECT.match(line)) for line in sample) > len(sample) / 2
    return mostly or bool(_OPENS_OBJECT.match(head) or _OPENS_STRINGS.match(head))


def read_json(file: File, blocks: Iterable[str], notes: Notes) -> Iterator[Record]:
    values = _values(file, iter(blocks), notes)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and isinstance(first[0][1], dict) and file.suffix not in (".jsonl", ".ndjson"):
        line, only = first[0]
        return ((line, record) for record in _unwrapped(only))
    return itertools.chain(first, values)


def _unwrapped(value: dict[str, Any]) -> list[Any]:
    """The records of a file that is one object: ``{"data": [...]}``, a list for each column, or the object itself."""
    lists = {key: item for key, item in value.items() if isinstance(item, list) and item}
    if any(key.lower() == "text" and isinstance(item, str) for key, item in value.items()):
        return [value]
    if any(key.lower() in ("tokens", "words") and isinstance(item[0], str) for key, item in lists.items()):
        return [value]  # one sentence, with a tag for each word
    tables = [item for item in lists.values() if isinstance(item[0], dict)]
    if len(tables) == 1:
        return tables[0]
    if len(lists) == len(value) and len({len(item) for item in lists.values()}) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [value]


def _values(file: File, blocks: Iterator[str], notes: Notes) -> Iterator[Record]:
    """Top-level values with their lines. An array gives its items, so it need not fit in memory."""
    buffer, at, line, opened = "", 0, 1, 0

    def refill() -> bool:
        """Double what is unread, so that a long record is parsed only a few times."""
        nonlocal buffer, at
        parts = [buffer[at:]]
        size = len(parts[0])
        if size > limits.RECORD_CHARACTERS:
            raise limits.too_long(file, line)
        for block in blocks:
            parts.append(block)
            size += len(block)
            if size > min(2 * len(parts[0]), limits.RECORD_CHARACTERS):
                break
        buffer, at = "".join(parts), 0
        return len(parts) > 1

    while at < len(buffer) or refill():
        if (gap := _BETWEEN.match(buffer, at)) and gap.end() > at:
            line += gap.group().count("\n")
            at = gap.end()
        elif remark := _REMARK.match(buffer, at):
            if remark.end() < len(buffer) or not refill():
                notes.add("skipped comment lines", line=line)
                at += len(remark.group())
        elif buffer[at] == ("]" if opened else "["):
            opened = 0 if opened else line
            at += 1
        else:
            try:
                value, end = _DECODER.raw_decode(buffer, at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
                if cut_short and refill():
                    continue
                cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
                raise file.error(line, f"this record is not valid JSON ({cause}). Mend or remove it.") from None
            except ValueError:
                raise file.error(line, "this record holds a number too long to read. Mend or remove it.") from None
            except RecursionError:
                raise _too_deep(file, line) from None
            brackets = buffer.count("{", at, end) + buffer.count("[", at, end)
            if brackets > limits.NESTING and _depth(value) > limits.NESTING:
                raise _too_deep(file, line)
            yield line, value
            line += buffer.count("\n", at, end)
            at = end
    if opened:
        raise file.error(opened, "the array that opens here never closes, so the file is cut short. Get a whole copy.")


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth


def _too_deep(file: File, line: int) -> Exception:
    return file.error(line, f"this record is nested deeper than the limit of {limits.NESTING} levels. Flatten it.")
