"""Each side runs in a process of its own, and takes a measurement whenever it is asked for one."""

import dataclasses
import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from bench.workloads import Workload


class Worker:
    def __init__(self, side, workload, text, environment=None, **options):
        job = {"side": side, "workload": dataclasses.asdict(workload), "text": str(text), "options": options}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "bench.workers", json.dumps(job)],
            cwd=Path(__file__).parent.parent,
            env=os.environ | (environment or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.facts = self._answer()

    def _answer(self):
        line = self.process.stdout.readline()
        if not line:
            raise SystemExit(f"A benchmark process ended with status {self.process.wait()}.")
        return json.loads(line)

    def measure(self, index):
        """Round ``index``, or with -1 a warm-up."""
        time.sleep(0.2)  # The other side's threads spin for a moment after their last op.
        print(index, file=self.process.stdin, flush=True)
        return self._answer()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.stdin.close()
        self.process.wait()


def serve(side, workload, text, options):
    answers, sys.stdout = sys.stdout, sys.stderr
    runner = importlib.import_module(f"bench.{side}").Runner(Workload(**workload), text, **options)
    print(json.dumps(runner.facts), file=answers, flush=True)
    for line in sys.stdin:
        began = time.perf_counter()
        steps = [runner.step(int(line)) for _ in range(workload["steps"])]
        result = {"seconds": time.perf_counter() - began}
        result |= {key: sum(step[key] for step in steps) for key in steps[0]}
        print(json.dumps(result | runner.after_timing()), file=answers, flush=True)


if __name__ == "__main__":
    serve(**json.loads(sys.argv[1]))
