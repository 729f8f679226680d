"""The source that MLX generates for a custom kernel, and the parts of its signature."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

SIGNATURE = re.compile(
    r"^(?:template <(.*)>\n)?\[\[kernel\]\] void (custom_kernel_\w+)\(\n((?s:.*?))\) \{$", re.MULTILINE
)
PARAMETER = re.compile(r"^  (.+?)([*&]?) (\w+) \[\[(\w+)(?:\(\d+\))?\]\]", re.MULTILINE)
INSTANCE = re.compile(r"^template \[\[host_name.*\[\[kernel\]\] decltype\((.+?)\) .*$", re.MULTILINE)
# The system headers that metal.h stands for.
INCLUDE = re.compile(r"^[ \t]*#include <metal_(?:stdlib|math|simdgroup|simdgroup_matrix)>", re.MULTILINE)
COMMENT_OR_STRING = re.compile(r'//.*|/\*(?s:.*?)\*/|"(?:\\.|[^"\\\n])*"')


class KernelError(RuntimeError):
    """The kernel did not build, or did something that is undefined on a GPU."""


@dataclass(frozen=True)
class Launch:
    source: str
    grid: tuple[int, int, int]
    threadgroup: tuple[int, int, int]


class Parameter(NamedTuple):
    type: str
    form: str  # "*", "&" or ""
    name: str
    attribute: str


def launches(function, *arrays):
    """The kernel launches that ``function`` would make for arrays like these, as MLX describes them."""
    events = []
    mx.export_function(events.append, function, *(mx.zeros(array.shape, array.dtype) for array in arrays))
    found = [event["arguments"] for event in events if event.get("name") == "CustomKernel"]
    return [Launch(arguments[1], tuple(arguments[3:6]), tuple(arguments[6:9])) for arguments in found]


def exported(function, *arrays):
    """The one kernel launch that ``function`` would make for arrays like these."""
    (launch,) = launches(function, *arrays)
    return launch


def parameters(source):
    return [Parameter(*parts) for parts in PARAMETER.findall(SIGNATURE.search(source)[3])]


def kernel_name(source):
    """The kernel's name, with its template arguments if it has any."""
    instance = INSTANCE.search(source)
    return instance[1] if instance else SIGNATURE.search(source)[2]


def without_comments(source):
    """Every line keeps its number."""

    def blank(match):
        return match[0] if match[0].startswith('"') else " " + "\n" * match[0].count("\n")

    return COMMENT_OR_STRING.sub(blank, source)
