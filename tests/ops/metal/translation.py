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

    def declarations(match):
        written = []
        for name, sizes in re.findall(DECLARATOR, " ".join(match["names"].split())):
            kind = f"{match['type']}{sizes}"
            memory = f"emulator::threadgroup_memory({next(numbers)}, sizeof({kind}))"
            written.append(f"auto& {name} = *static_cast<typename emulator::Same<{kind}>::type*>({memory});")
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
