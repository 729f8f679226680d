"""A run that is ready to train, and what it gives back."""

from dataclasses import dataclass
from pathlib import Path

from mlx_mlm.data.corpus import Corpus
from mlx_mlm.data.packing import PackedRows
from mlx_mlm.objectives.base import Objective
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.training.cluster import Cluster
from mlx_mlm.training.plan import Plan
from mlx_mlm.training.run_folder import Record, RunFolder
from mlx_mlm.training.settings import TrainSettings
from mlx_mlm.training.state import State
from mlx_mlm.training.step import Stepper
from mlx_mlm.training.timeline import Timeline


@dataclass(kw_only=True)
class Run:
    """``settings`` has the defaults that depend on the model and the device filled in."""

    settings: TrainSettings
    cluster: Cluster
    folder: RunFolder
    record: Record
    pretrained: Pretrained
    corpus: Corpus
    train_rows: PackedRows
    valid_rows: PackedRows | None
    batch_size: int
    plan: Plan
    objective: Objective
    stepper: Stepper
    state: State
    timeline: Timeline


@dataclass(frozen=True)
class TrainResult:
    """``before`` and ``after`` are held-out metrics, such as ``loss`` and ``accuracy``; None with no evaluation.

    The model in ``output`` is that of ``result_step``, which is ``steps`` unless the best checkpoint was kept.
    """

    output: Path
    steps: int
    result_step: int
    tokens: int
    seconds: float
    before: dict[str, float] | None
    after: dict[str, float] | None
    stopped_early: bool


class Reporter:
    """Hears how a run goes, on the leading machine. ``entry`` is a line of metrics.jsonl."""

    def start(self, run: Run) -> None:
        """Before the first evaluation or step of this process."""

    def report(self, run: Run, entry: Record) -> None:
        """After each step and each evaluation."""

    def finish(self, run: Run, result: TrainResult) -> None:
        """Once the result is saved."""

    def close(self) -> None:
        """Last, however the run ends."""
