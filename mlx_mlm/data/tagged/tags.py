"""Tags such as B-PER, the ways in which files spell them, and the entities that they mark."""

import re
from collections.abc import Iterable
from typing import NamedTuple

OUTSIDE = "O"
MAX_TYPE_LENGTH = 200
_TYPE = rf"(?P<type>\S.{{0,{MAX_TYPE_LENGTH}}})"
_TAG = re.compile(rf"(?P<place>[BIESLUM])(?:-{_TYPE})?")
_OTHER_SPELLINGS = (
    re.compile(rf"(?i)(?P<place>[BIESLUM])(?:[-_:.]{_TYPE})?"),  # B_PER, b-per
    re.compile(rf"{_TYPE}[-_:.](?P<place>[BIESLUM])"),  # PER-B
)
_BARE_TYPE = re.compile(rf"(?=.*[^\W\d_]){_TYPE}")
_PLACES = {"L": "E", "U": "S", "M": "I"}  # of BILOU and BMES
_UNTYPED = "ENTITY"


class Span(NamedTuple):
    """An entity from ``start`` up to ``end``, in words or in characters. ``line`` is where a file has it.

    A discontinuous entity also has the start and end of each of its ``parts``.
    """

    start: int
    end: int
    type: str
    line: int = 0
    parts: tuple[tuple[int, int], ...] = ()


def is_tag(text: str) -> bool:
    """Whether it is a tag in the usual spelling."""
    return text == OUTSIDE or bool(_TAG.fullmatch(text))


def is_typed_tag(text: str) -> bool:
    """Whether it has both a place and a type, in any spelling."""
    return any((found := spelling.fullmatch(text)) and found["type"] for spelling in _OTHER_SPELLINGS)


def usual_spellings(written: Iterable[str]) -> dict[str, str]:
    """The usual spelling of each of a file's tags. A file has one way to spell, and what does not fit it is left out.

    Bare types, such as PERSON, are the IO scheme. They need an O among them, since any word could be a type.
    """
    tags = set(written) - {""}
    outside = next((each for each in (OUTSIDE, "o") if each in tags), None)
    others = tags - {outside}
    if any(map(is_typed_tag, others)):
        empty = {"_", "-", "*"} & others or (set() if outside else {"0"} & others)
    else:
        empty = set() if outside or all(map(str.isdecimal, others)) else {"0"} & others
    found = dict.fromkeys(tags & {outside, *empty}, OUTSIDE)
    others -= empty
    usual = set(filter(is_tag, others))
    if len(usual) < len(others):
        for spelling in _OTHER_SPELLINGS if 2 * len(usual) < len(others) else ():
            matches = [match for tag in others if (match := spelling.fullmatch(tag))]
            if len(matches) == len(others):
                return found | {each[0]: f"{each['place'].upper()}-{each['type'] or _UNTYPED}" for each in matches}
        if found and 2 * sum(map(is_typed_tag, others)) < len(others):
            return found | {tag: f"I-{tag}" for tag in others if _BARE_TYPE.fullmatch(tag)}
    return found | {tag: tag for tag in usual}


def parts_of(tag: str) -> tuple[str, str]:
    """One of B, I, E, S and O, and the type. Some models' labels are bare types, which are read as I."""
    if tag == OUTSIDE:
        return OUTSIDE, ""
    if found := _TAG.fullmatch(tag):
        return _PLACES.get(found["place"], found["place"]), found["type"] or _UNTYPED
    return "I", tag


def spans_of(tags: Iterable[str]) -> list[Span]:
    """The entities in ``tags``, by conlleval's rules: a tag that cannot continue an entity begins a new one."""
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
