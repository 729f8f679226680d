"""Turns a generated Metal source into C++ for the emulator. Every line keeps its number."""

import itertools
import re

from tests.ops.metal.generated import INCLUDE, INSTANCE, kernel_name, parameters, without_comments

DECLARATOR = r"(\w+)\s*((?:\[[^\];]*\]\s*)*)"
# A variable in threadgroup memory, as opposed to a pointer or a reference to one.
VARIABLES = re.compile(
    rf"\bthreadgroup\s+(?P<type>[\w:]+(?:<[^;()]*>)?)\s+(?P<names>{DECLARATOR}(?:,\s*{DECLARATOR})*)"
    r"(?:__attribute__\(\(aligned\(16\)\)\))?;"
)


def translate(source):
    text = INSTANCE.sub("", INCLUDE.sub("", without_comments(source)))
    return share_threadgroup_variables(text) + entry_point(source)


def share_threadgroup_variables(text):
    """Makes each threadgroup variable a reference to memory that the emulator gives to all the threads."""
    numbers = itertools.count()

    def reference(kind, name, sizes):
        memory = f"emulator::threadgroup_memory({next(numbers)}, sizeof({kind}{sizes}))"
        return f"{kind} (&{name}){sizes} = *static_cast<{kind} (*){sizes}>({memory});"

    return replace_threadgroup_variables(text, reference)


def replace_threadgroup_variables(text, declare):
    """``declare(type, name, sizes)`` gives the new declaration of a variable. ``sizes`` is such as "[4][8]", or ""."""

    def declarations(match):
        variables = re.findall(DECLARATOR, " ".join(match["names"].split()))
        written = [declare(match["type"], name, sizes) for name, sizes in variables]
        return " ".join(written) + "\n" * match[0].count("\n")

    return VARIABLES.sub(declarations, text)


def entry_point(source):
    """The C++ that passes a thread's buffers and position to the kernel, as its signature asks."""
    arguments = []
    for index, parameter in enumerate(parameters(source)):
        if parameter.form:
            pointer = f"({parameter.type}*)buffers[{index}]"
            arguments.append(pointer if parameter.form == "*" else f"*{pointer}")
        elif parameter.type == "uint3":
            arguments.append("uint3({0}.x, {0}.y, {0}.z)".format(f"position.{parameter.attribute}"))
        else:
            arguments.append(f"position.{parameter.attribute}")
    call = f"{kernel_name(source)}({', '.join(arguments)})"
    return f"\nvoid emulator::run_thread(void** buffers, const Position& position) {{ {call}; }}\n"
