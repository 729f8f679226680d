"""The graph benchmark."""

import sys

import click
import mlx.core as mx
from measuring import at_toy_size, benchmark, worker

from . import report
from .counting import kernels_of
from .pretending import PATHS, on_a_mac
from .workloads import WORKLOADS


class Counter:
    """It has a process of its own, because one that has pretended to be a Mac cannot train."""

    def count(self, workload, path, top):
        mx.enable_compile()  # --toy turns it off. Nothing is evaluated here, so no kernel is built.
        with on_a_mac(path):
            outputs = WORKLOADS[workload]()
        return report.summary(kernels_of(outputs), top)


@benchmark
@click.argument("workloads", nargs=-1, type=click.Choice(WORKLOADS))
@click.option("--path", type=click.Choice(PATHS), help="Which Metal kernels run, from fewest to all. Default: each.")
@click.option("--kinds", is_flag=True, help="Break each total down by kind of kernel.")
@click.option("--top", default=0, metavar="N", help="List the N kernels that move the most bytes.")
def graph(workloads, path, kinds, top):
    """Launches, FLOPs and bytes of a step as MLX's Metal back end would encode it, and modelled times for some Macs.

    mlx-mlm builds its real graph, and nothing is evaluated or downloaded. It runs on Linux, and needs a C++ compiler.
    To count another commit, put its checkout on PYTHONPATH.
    """
    if sys.platform != "linux":
        reason = "this models a Mac on Linux. On a Mac, measure with `run.py steps`."
        if not at_toy_size():
            raise click.UsageError(reason)
        yield {"case": "graph", "skipped": reason}
        return
    with worker("graph.command.Counter", isolated=True) as counter:
        for workload in workloads or WORKLOADS:
            for each in [path] if path else PATHS:
                found = counter.count(workload, each, top)
                if not kinds:
                    del found["kinds"]
                yield {"case": f"{workload}, {each}"} | found


graph.table = report.table
