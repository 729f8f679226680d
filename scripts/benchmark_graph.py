#!/usr/bin/env python3
"""Launches, FLOPs and bytes of a step as MLX's Metal back end would encode it, and modelled times for three Macs.

The product builds its real graph, and nothing is evaluated or downloaded. It runs on Linux, and needs a C++ compiler.
To count another commit, put its checkout on PYTHONPATH.
"""

import argparse
import json
import sys

from graph_cost import report
from graph_cost.counting import kernels_of
from graph_cost.pretending import PATHS, on_a_mac
from graph_cost.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"Default: all of {', '.join(WORKLOADS)}.")
    parser.add_argument("--path", choices=PATHS, help="Which Metal kernels run, from fewest to all. Default: each.")
    parser.add_argument("--kinds", action="store_true", help="Break each total down by kind of kernel.")
    parser.add_argument("--top", type=int, default=0, metavar="N", help="List the N kernels that move the most bytes.")
    parser.add_argument("--json", action="store_true", help="Print one object, by workload and then by path.")
    options = parser.parse_args()
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]}. Choose from {', '.join(WORKLOADS)}.")
    if sys.platform != "linux":
        parser.error("this models a Mac on Linux. On a Mac, measure with benchmark.py.")

    results: dict[str, dict] = {}
    if not options.json:
        print(f"Modelled, not measured.\n{report.HEADER}")
    for name in options.workloads or WORKLOADS:
        for path in [options.path] if options.path else PATHS:
            with on_a_mac(path):
                outputs = WORKLOADS[name]()
            found = results.setdefault(name, {})[path] = report.summary(kernels_of(outputs), options.top)
            if not options.json:
                print(*report.lines(f"{name}, {path}", found, kinds=options.kinds), sep="\n", flush=True)
    if options.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
