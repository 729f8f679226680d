"""Tags such as B-PER, and the entities that a run of them marks."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from mlx_mlm.data.readers.files import File, printable

OUTSIDE = "O"
LONGEST_TYPE = 200
_TAG = re.compile(rf"([BIESLUM])(?:-(\S.{{0,{LONGEST_TYPE}}}))?")
_SPELLINGS = {"L": "E", "U": "S", "M": "I"}  # of BILOU and BMES
_UNTYPED = "ENTITY"


class Span(NamedTuple):
    """An entity: the words from ``start`` up to ``end``. ``line`` is where a file has it."""

    start: int
    end: int
    type: str
    line: int = 0


def is_tag(text: str) -> bool:
    return text == OUTSIDE or bool(_TAG.fullmatch(text))


def parts_of(tag: str) -> tuple[str, str]:
    """One of B, I, E, S and O, and the type. Some models' labels are bare types, which go on as I does."""
    if tag == OUTSIDE:
        return OUTSIDE, ""
    if found := _TAG.fullmatch(tag):
        return _SPELLINGS.get(found[1], found[1]), found[2] or _UNTYPED
    return "I", tag


def spans_of(tags: Iterable[str]) -> list[Span]:
    """By the rules of conlleval, which suit every scheme: a tag that cannot continue an entity begins one."""
    spans: list[Span] = []
    unfinished = None
    for index, tag in enumerate(tags):
        place, kind = parts_of(tag)
        if place in "IE" and kind == unfinished:
            spans[-1] = Span(spans[-1].start, index + 1, kind)
        elif place != OUTSIDE:
            spans.append(Span(index, index + 1, kind))
        unfinished = kind if place in "BI" else None
    return spans


def tags_of(spans: Iterable[Span], words: int) -> list[str]:
    """In IOB2, the one scheme that transformers' pipeline understands."""
    tags = [OUTSIDE] * words
    for start, end, kind, _ in spans:
        tags[start:end] = [f"B-{kind}", *[f"I-{kind}"] * (end - start - 1)]
    return tags


def checked_tag(file: File, line: int, value: Any, names: Sequence[str]) -> str:
    """A tag as a file has it: written out, or as its number among ``names``."""
    tag = "" if value is None else str(value).strip()
    if is_tag(tag):
        return tag
    if not re.fullmatch(r"-?\d{1,9}", tag):
        found = f'"{printable(tag, 60)}" is not a tag' if tag else "a tag is missing"
        raise file.error(
            line,
            f"{found}. A tag is O; or B, I, E, S, L or U, a hyphen and a type, as in B-PER. "
            "Mend it, or check --label-field.",
        )
    if not names:
        raise file.error(
            line, f"the tag {tag} is a number. Name the numbers from 0 up, as in --tag-names O,B-PER,I-PER."
        )
    if not 0 <= int(tag) < len(names):
        raise file.error(
            line, f"the tag {tag} has no name: only 0 to {len(names) - 1} have. Mend it, or check --tag-names."
        )
    if not is_tag(name := names[int(tag)]):
        raise file.error(
            line,
            f'the tag {tag} is called "{printable(name, 60)}", which is neither O nor like B-PER. '
            "Give other --tag-names, or check --label-field.",
        )
    return name
