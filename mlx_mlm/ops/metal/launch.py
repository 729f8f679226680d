"""Launching a kernel whose body is a .metal file of this package."""

import functools
from collections.abc import Sequence
from importlib import resources
from typing import Any

import mlx.core as mx

LANES = 32  # of a SIMD group

Output = tuple[Sequence[int], mx.Dtype]
UNUSED = (1,)  # A kernel's outputs are fixed, so one that a variant does not write gets this shape.


def source(file: str) -> str:
    return (resources.files(__package__) / file).read_text(encoding="utf-8")


@functools.cache
def kernel(name: str, inputs: tuple[str, ...], outputs: tuple[str, ...], headers: tuple[str, ...]) -> Any:
    return mx.fast.metal_kernel(
        name=f"mlx_mlm_{name}",
        input_names=list(inputs),
        output_names=list(outputs),
        source=source(f"{name}.metal"),
        header="".join(map(source, headers)),
    )


def launch(
    name: str,
    inputs: dict[str, mx.array],
    outputs: dict[str, Output],
    *,
    template: dict[str, mx.Dtype | int | bool],
    threads: tuple[int, int, int],
    group: tuple[int, int, int],
    headers: tuple[str, ...] = (),
) -> list[mx.array]:
    """Run ``name``.metal on at least ``threads`` threads, in whole threadgroups of the shape ``group``.

    MLX writes the kernel's signature from the names of ``inputs`` and ``outputs``. It moves an input of fewer than
    eight elements to another address space, so a kernel must not take a pointer to an input that can be that small.
    """
    return kernel(name, tuple(inputs), tuple(outputs), headers)(
        inputs=list(inputs.values()),
        template=list(template.items()),
        grid=tuple(size * -(-count // size) for count, size in zip(threads, group, strict=True)),
        threadgroup=group,
        output_shapes=[tuple(shape) for shape, _ in outputs.values()],
        output_dtypes=[dtype for _, dtype in outputs.values()],
    )
