"""Stands in for Metal's compiler: clang's C++ for OpenCL has nearly the same address spaces and restrictions."""

import shutil
import sys

import pytest

from tests.ops.metal.generated import INCLUDE, INSTANCE, SIGNATURE, without_comments
from tests.ops.metal.lint import lint
from tests.ops.metal.programs import HERE, run
from tests.ops.metal.translation import replace_threadgroup_variables

# Metal has none of these. Nor has it a generic address space, but without that clang 14 cannot copy a struct. So the
# lint refuses the pointers and references that would be generic.
ABSENT = ["program_scope_global_variables", "fp64", "device_enqueue"]
FLAGS = [
    *["-target", "spir64", "-xcl", "-cl-std=clc++2021", "-cl-no-stdinc", "-cl-single-precision-constant"],
    *["-Xclang", "-cl-ext=-cl_khr_fp64," + ",".join(f"-__opencl_c_{feature}" for feature in ABSENT)],
    # Kernels share their helpers, so each leaves some unused.
    *["-fsyntax-only", "-Wall", "-Werror", "-Wno-unused", "-Wno-unknown-attributes"],
]

needs_clang = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("clang++"), reason="the compile check needs Linux and clang++"
)


def check_source(source):
    """Raises a KernelError if Metal would refuse ``source``, a kernel as MLX generates it, as far as can be told."""
    check_as_opencl(source)
    lint(source)


def check_as_opencl(source):
    text = INCLUDE.sub("", without_comments(source))
    # Only Metal's own clang takes attributes on an explicit instantiation.
    text = INSTANCE.sub(r"template decltype(\1) \1;", text)
    # A kernel of OpenCL cannot be a template, so ours is checked as a plain function. That can have no threadgroup
    # variables, so they become references. Those in a helper stay, and are refused.
    body = SIGNATURE.search(text).end()
    text = text[:body] + replace_threadgroup_variables(text[body:], _reference)
    run(["clang++", *FLAGS, "-include", HERE / "metal.h", "-"], text.encode())


def _reference(kind, name, sizes):
    return f"threadgroup {kind} (&{name}){sizes} = *reinterpret_cast<threadgroup {kind} (*){sizes}>(16);"
