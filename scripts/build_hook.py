"""Run by `pip install .` before it looks for MLX, whose absence pip would report without the cause."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CheckPlatform(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        supported = runpy.run_path(str(Path(self.root, "mlx_mlm", "common", "supported.py")))
        if problem := supported["platform_problem"]():
            raise SystemExit(f"mlx-mlm cannot be installed. {problem}")
