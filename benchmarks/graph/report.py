"""Totals of kernels, as data for JSON and as lines of a table."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from .kernels import Kernel
from .roofline import CHIPS

NAME_WIDTH = 42
HEADER = f"{'':<{NAME_WIDTH}}{'launches':>9}{'TFLOP':>8}{'GB':>8}" + "".join(f"{f'{chip}, s':>11}" for chip in CHIPS)


def totals(kernels: Sequence[Kernel]) -> dict[str, Any]:
    return {
        "launches": len(kernels),
        "flops": sum(kernel.flops for kernel in kernels),
        "bytes": sum(kernel.bytes for kernel in kernels),
        "modelled_seconds": {name: sum(map(chip.seconds, kernels)) for name, chip in CHIPS.items()},
    }


def _grouped(kernels: Sequence[Kernel], name_of: Callable[[Kernel], str]) -> dict[str, dict[str, Any]]:
    """Totals by name, those with the most bytes first."""
    groups = defaultdict(list)
    for kernel in kernels:
        groups[name_of(kernel)].append(kernel)
    return dict(sorted(((name, totals(group)) for name, group in groups.items()), key=lambda item: -item[1]["bytes"]))


def _with_shapes(kernel: Kernel) -> str:
    """Scalars are left out. A * marks an input that is not row-contiguous."""
    inputs = [str(view) if view.row_contiguous else f"{view}*" for view in kernel.inputs if view.elements > 1]
    return f"{kernel.name}: {' '.join(inputs)} -> {' '.join(map(str, kernel.outputs))}"


def summary(kernels: Sequence[Kernel], top: int) -> dict[str, Any]:
    heaviest = dict(list(_grouped(kernels, _with_shapes).items())[:top])
    return totals(kernels) | {"kinds": _grouped(kernels, lambda kernel: kernel.kind), "top": heaviest}


def _line(name: str, total: dict[str, Any]) -> str:
    counts = f"{total['launches']:>9,}{total['flops'] / 1e12:>8.2f}{total['bytes'] / 1e9:>8.1f}"
    return f"{name:<{NAME_WIDTH}}{counts}" + "".join(f"{time:>11.3f}" for time in total["modelled_seconds"].values())


def table(results: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Each result is a :func:`summary` with a "case"."""
    yield f"Modelled, not measured.\n{HEADER}"
    for found in results:
        if "skipped" in found:
            yield f"Skipped: {found['skipped']}"
            continue
        yield _line(found["case"], found)
        yield from (_line(f"  {kind}", total) for kind, total in found.get("kinds", {}).items())
        for place, (kernel, total) in enumerate(found["top"].items(), 1):
            yield f"{_line(f'  kernel {place}', total)}  {kernel}"
