"""Finds in a kernel's text what Metal 3.1 refuses, and both g++ and C++ for OpenCL accept."""

import re

from tests.ops.metal.generated import KernelError, without_comments

FORBIDDEN = {
    "a lambda": r"(?:[=(,{;]|\breturn)\s*\[[^\[\]]*\]\s*[({]",
    "goto": r"\bgoto\b",
    "long long": r"\blong\s+long\b|\b(?:0x[\da-fA-F]+|\d+)[uU]?(?:ll|LL)",
}
BUILT_IN_TYPE = (
    r"(?:void|bool|u?char|u?short|u?int|u?long|half|b?float)[234]?|unsigned|\w+_t|vec|simdgroup_(?:matrix|\w+8x8)"
)
NEW_TYPE = re.compile(r"\b(?:typename|struct|class|using(?! namespace))\s+(\w+)\b(?!::)|\btypedef\b[^;]*?(\w+)\s*;")
QUALIFIERS = r"(?:\b(?:const|volatile|constexpr|unsigned|thread|device|constant|threadgroup)\s+)*"
ADDRESS_SPACE = re.compile(r"\b(?:thread|device|constant|threadgroup)\b")


def lint(source):
    text = without_comments(source)
    found = [(name, match) for name, pattern in FORBIDDEN.items() for match in re.finditer(pattern, text)]
    found += [("a pointer or reference with no address space", match) for match in _bare_pointers(text)]
    # MLX hands the text to Metal as ASCII, comments included.
    found += [("a character that is not ASCII", match) for match in re.finditer(r"[^\0-\x7f]", source)]
    if found:
        raise KernelError("\n".join(_describe(name, match) for name, match in found))


def _bare_pointers(text):
    names = "|".join([BUILT_IN_TYPE, *(declared or aliased for declared, aliased in NEW_TYPE.findall(text))])
    kind = rf"{QUALIFIERS}\b(?:\w+::)*(?:{names})\b(?:<(?:[^<>;]|<[^<>;]*>)*>)?\s*{QUALIFIERS}"
    pointer = rf"{kind}(?:[*&]|\(\s*[*&]\s*\w*\s*\)\s*\[)"
    array_parameter = rf"(?<=[(,])\s*{kind}\w+\s*(?:\[[^\[\]]*\])+(?=\s*[,)])"
    return [match for match in re.finditer(f"{pointer}|{array_parameter}", text) if not ADDRESS_SPACE.search(match[0])]


def _describe(name, match):
    number = match.string.count("\n", 0, match.end())
    return f"line {number + 1} has {name}: {match.string.splitlines()[number].strip()}"
