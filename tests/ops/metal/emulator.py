"""A stand-in for ``mx.fast.metal_kernel`` that runs, on the CPU, the very source that MLX would hand to Metal."""

import functools
import math

import mlx.core as mx
import numpy as np

from tests.ops.metal.generated import exported, parameters
from tests.ops.metal.primitive import defer
from tests.ops.metal.programs import HERE, RUNTIME, program, run

# Huge in every type. NaN and -1 would not do: they are results that a kernel may owe.
POISON = b"\x7b"

real_metal_kernel = mx.fast.metal_kernel


class Emulator:
    """Runs kernels in three thread orders and with sanitizers or, if not ``thorough``, in one order and optimised.

    As on Metal, a kernel is built and run when its outputs are evaluated, and that is where a KernelError is raised.
    """

    def __init__(self, thorough=True):
        self.thorough = thorough
        self.runtime = {name: (HERE / name).read_text() for name in RUNTIME}
        self.programs = {}

    def metal_kernel(self, **definition):
        kernel = real_metal_kernel(**definition)

        def call(*, inputs, **options):
            inputs = [given if isinstance(given, mx.array) else mx.array(given) for given in inputs]
            launch = exported(lambda *arrays: kernel(inputs=list(arrays), **options), *inputs)
            buffers = input_buffers(launch.source, dict(zip(definition["input_names"], inputs, strict=True)))
            shapes, dtypes = options["output_shapes"], options["output_dtypes"]
            outputs = list(zip(shapes, dtypes, strict=True))
            if options.get("init_value") is None:
                poisoned = [math.prod(shape) * dtype.size for shape, dtype in outputs]
                filled = []
            else:
                poisoned = []
                filled = [mx.full(shape, options["init_value"], dtype) for shape, dtype in outputs]
            execute = functools.partial(self.execute, launch, len(buffers), poisoned)
            return defer(execute, buffers + filled, shapes, dtypes)

        return call

    def execute(self, launch, inputs, poisoned, buffers):
        """The first ``inputs`` of ``buffers`` are read only. Outputs of the sizes in ``poisoned`` are added to them."""
        if launch.source not in self.programs:
            self.programs[launch.source] = program(launch.source, self.thorough, self.runtime.values())
        buffers = [*buffers, *(POISON * size for size in poisoned)]
        arguments = [int(self.thorough), *launch.grid, *launch.threadgroup, inputs, *map(len, buffers)]
        return run([self.programs[launch.source], *arguments], b"".join(buffers))


def input_buffers(source, inputs):
    """The arrays that the kernel's signature asks for, in order: the inputs, and their shapes and strides."""
    known = dict(inputs)
    for name, array in inputs.items():
        strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
        known.setdefault(f"{name}_shape", mx.array(np.array(array.shape, np.int32)))
        known.setdefault(f"{name}_strides", mx.array(np.array(strides, np.int64)))
        known.setdefault(f"{name}_ndim", mx.array(array.ndim, mx.int32))
    return [known[parameter.name] for parameter in parameters(source) if parameter.name in known]
