"""Builds a kernel's source into a program, and keeps the program in the cache under a hash of all that made it."""

import functools
import hashlib
import os
import subprocess
from pathlib import Path

from mlx_mlm.common.files import cache_folder, locked, replacing
from tests.ops.metal.generated import KernelError
from tests.ops.metal.translation import translate

HERE = Path(__file__).parent
HEADERS = ["metal.h", "metal_types.h", "metal_math.h", "metal_simd.h", "runtime.h"]
RUNTIME = ["threadgroups.cpp", "matrices.cpp", "half.cpp"]
# threadgroups.cpp follows frame pointers, and jumps between stacks, which branch protection would stop.
COMMON_FLAGS = ["-fno-omit-frame-pointer", "-fcf-protection=none", "-fno-exceptions", "-U_FORTIFY_SOURCE", "-pipe"]
# As in Metal, 1.0 is a float.
KERNEL_FLAGS = ["-std=c++17", "-fsingle-precision-constant", "-fno-strict-aliasing", "-Wno-attributes"]
THOROUGH_FLAGS = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
QUICK_FLAGS = ["-O1"]
SANITIZER_OPTIONS = "symbolize=0:verify_asan_link_order=0:detect_stack_use_after_return=0"


def run(command, given=b""):
    environment = {**os.environ, "ASAN_OPTIONS": SANITIZER_OPTIONS}
    try:
        done = subprocess.run(list(map(str, command)), input=given, capture_output=True, env=environment, timeout=120)
    except subprocess.TimeoutExpired as error:
        raise KernelError(str(error)) from None
    if done.returncode:
        raise KernelError(done.stderr.decode(errors="replace") or f"{command[0]} ended with {done.returncode}")
    return done.stdout


@functools.cache
def compiler_version():
    return run(["g++", "-dumpfullversion"]).decode().strip()


def cached(name, key, build):
    """The file that ``build`` writes to the path it is given, built only if there is none for this ``key``."""
    digest = hashlib.sha256("\0".join([compiler_version(), *map(str, key)]).encode()).hexdigest()[:20]
    path = cache_folder("emulator") / f"{digest}-{name}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.with_suffix(".lock")):
            if not path.exists():
                with replacing(path) as temporary:
                    build(temporary)
    return path


def compiled(name, text, flags):
    """The object file of ``text``, which may include the emulator's headers."""
    headers = [(HERE / header).read_text() for header in HEADERS]
    command = ["g++", *COMMON_FLAGS, *flags, f"-I{HERE}", "-c", "-xc++", "-", "-o"]
    key = [text, *COMMON_FLAGS, *flags, *headers]
    return cached(name, key, lambda path: run([*command, path], text.encode()))


def runtime_object(text):
    return compiled("runtime.o", text, ["-std=c++20", "-O2"])


def program(source, thorough, runtime):
    """``runtime`` holds the texts of the files in RUNTIME."""
    flags = [*KERNEL_FLAGS, *(THOROUGH_FLAGS if thorough else QUICK_FLAGS), "-include", "metal.h"]
    if thorough and int(compiler_version().split(".")[0]) >= 12:
        flags.append("-ftrivial-auto-var-init=pattern")  # A local variable that was never set is huge.
    kernel = compiled("kernel.o", translate(source), flags)
    objects = [kernel, *map(runtime_object, runtime)]
    command = ["g++", *(THOROUGH_FLAGS if thorough else []), *objects, "-o"]
    return cached("kernel", [path.name for path in objects], lambda path: run([*command, path]))
