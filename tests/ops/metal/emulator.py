"""A stand-in for ``mx.fast.metal_kernel`` that runs, on the CPU, the very source that MLX would hand to Metal."""

import math
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np

HERE = Path(__file__).parent
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
PARAMETER = re.compile(r"^  (.+?)([*&]?) (\w+) \[\[(\w+)(?:\(\d+\))?\]\]", re.MULTILINE)
INSTANCE = re.compile(r"^template (\[\[host_name.*\[\[kernel\]\]) decltype\((.+?)\) ", re.MULTILINE)

real_metal_kernel = mx.fast.metal_kernel


class KernelError(RuntimeError):
    """The kernel did not build, or did something that is undefined on a GPU."""


@dataclass(frozen=True)
class Launch:
    source: str
    grid: tuple[int, int, int]
    threadgroup: tuple[int, int, int]


def exported(function, *arrays):
    """The one kernel launch that ``function`` would make for arrays like these, as MLX describes it."""
    events = []
    mx.export_function(events.append, function, *(mx.zeros(array.shape, array.dtype) for array in arrays))
    (arguments,) = (event["arguments"] for event in events if event.get("name") == "CustomKernel")
    return Launch(arguments[1], tuple(arguments[3:6]), tuple(arguments[6:9]))


def check_address_spaces(source):
    # Only Metal's own clang takes attributes on an explicit instantiation.
    source = source.replace(INSTANCE.search(source)[1], "")
    flags = ["-std=c++17", "-fsyntax-only", "-Wall", "-Werror", "-Wno-unknown-attributes", "-DADDRESS_SPACES"]
    run(["clang++", *flags, "-DKERNEL", "-include", HERE / "metal.h", "-xc++", "-"], source.encode())


def run(command, given=b""):
    environment = {**os.environ, "ASAN_OPTIONS": "symbolize=0:verify_asan_link_order=0"}
    done = subprocess.run(list(map(str, command)), input=given, capture_output=True, env=environment, timeout=120)
    if done.returncode:
        raise KernelError(done.stderr.decode(errors="replace"))
    return done.stdout


def entry_point(source):
    """The C++ that passes a thread's buffers and position to the kernel, as its signature asks."""
    arguments = []
    for index, (kind, form, _, attribute) in enumerate(PARAMETER.findall(source)):
        buffer = f"({kind}*)buffers[{index}]"
        arguments.append({"*": buffer, "&": f"*{buffer}", "": f"position.{attribute}"}[form])
    call = f"{INSTANCE.search(source)[2]}({', '.join(arguments)})"
    return f"void emulator::run_thread(void** buffers, const Position& position) {{ {call}; }}\n"


class Emulator:
    """Builds each distinct source once, in ``folder``."""

    def __init__(self, folder):
        self.folder = folder
        self.programs = {}
        self.runtime = folder / "threadgroups.o"
        run(["g++", "-std=c++17", "-O1", "-U_FORTIFY_SOURCE", "-c", HERE / "threadgroups.cpp", "-o", self.runtime])

    def program(self, source):
        if source not in self.programs:
            program = self.folder / f"kernel-{len(self.programs)}"
            flags = ["-std=c++17", "-Wno-attributes", *SANITIZERS, "-DKERNEL", "-include", HERE / "metal.h"]
            run(["g++", *flags, self.runtime, "-xc++", "-", "-o", program], (source + entry_point(source)).encode())
            self.programs[source] = program
        return self.programs[source]

    def metal_kernel(self, **definition):
        kernel = real_metal_kernel(**definition)

        def call(*, inputs, **options):
            launch = exported(lambda *arrays: kernel(inputs=list(arrays), **options), *inputs)
            values = {}
            for name, array in zip(definition["input_names"], inputs, strict=True):
                values[name] = np.array(array.reshape(-1).view(mx.uint8)).tobytes()
                values[f"{name}_shape"] = np.array(array.shape, np.int32).tobytes()
            given = [values[name] for _, _, name, _ in PARAMETER.findall(launch.source) if name in values]
            return self.execute(launch, given, options["output_shapes"], options["output_dtypes"])

        return call

    def execute(self, launch, given, shapes, dtypes):
        (width, height, depth), (threads, *others) = launch.grid, launch.threadgroup
        if width % threads or depth != 1 or others != [1, 1] or not width * height:
            raise KernelError(f"a grid of {launch.grid} in threadgroups of {launch.threadgroup} cannot be emulated")
        sizes = [math.prod(shape) * dtype.size for shape, dtype in zip(shapes, dtypes, strict=True)]
        command = [self.program(launch.source), threads, width // threads, height, len(given), *map(len, given), *sizes]
        parts = np.split(np.frombuffer(run(command, b"".join(given)), np.uint8), np.cumsum(sizes)[:-1])
        return [mx.array(part).view(d).reshape(s) for part, s, d in zip(parts, shapes, dtypes, strict=True)]
