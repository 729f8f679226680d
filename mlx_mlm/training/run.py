"""A run that is ready to train, its result, and the interface of reporters."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mlx_mlm.data.documents import Documents
from mlx_mlm.data.packing import RowSource
from mlx_mlm.objectives.base import Objective
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.tasks.base import Data, Task
from mlx_mlm.tasks.settings import RunSettings
from mlx_mlm.tasks.teaching import Distilled
from mlx_mlm.training.checkpoints import State
from mlx_mlm.training.cluster import Cluster
from mlx_mlm.training.forgetting import GeneralChange
from mlx_mlm.training.plan import Plan
from mlx_mlm.training.run_folder import Record, RunFolder
from mlx_mlm.training.seeds import Spread
from mlx_mlm.training.step import Stepper
from mlx_mlm.training.timeline import Timeline


@dataclass(kw_only=True)
class Run:
    """``settings`` has the defaults that depend on the model and the device filled in."""

    settings: RunSettings
    cluster: Cluster
    folder: RunFolder
    record: Record
    pretrained: Pretrained
    task: Task
    corpus: Data
    train_rows: RowSource
    valid_rows: RowSource | None
    batch_size: int
    plan: Plan
    objective: Objective
    stepper: Stepper
    state: State
    timeline: Timeline
    resumed_in: str | None = None  # for one of the other runs of --seeds: the --output of the first
    tallies: list[Any] = field(default_factory=list)  # of the latest evaluation, one for each machine
    general_text: Documents | None = None
    distillation: Distilled | None = None


@dataclass(frozen=True)
class Estimate:
    """The result of a dry run. ``steps`` and ``seconds`` are what remains, without evaluating and saving."""

    steps: int
    step_seconds: float
    seconds: float
    peak_memory: int  # in bytes, so far
    plan: Plan

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"plan": self.plan._asdict()}


@dataclass(frozen=True)
class TrainResult:
    """``before`` and ``after`` are held-out metrics, such as ``loss`` and ``accuracy``; None with no evaluation.

    The model in ``output`` is that of ``result_step``, which is ``steps`` unless the best checkpoint was kept.
    A dry run trains no step, and is the only one with an ``estimate``. With ``--seeds``, ``seeds`` has each
    held-out metric over all the runs, and the rest describes the first.
    """

    output: Path
    steps: int = 0
    result_step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    before: dict[str, float] | None = None
    after: dict[str, float] | None = None
    stopped_early: bool = False
    general: GeneralChange | None = field(default=None, kw_only=True)  # on rank 0, if general text was measured
    weight: float | None = field(default=None, kw_only=True)  # on rank 0: the trained weights' share, if it is chosen
    distillation: Distilled | None = field(default=None, kw_only=True)  # on rank 0, after ``finetune --teacher``
    estimate: Estimate | None = None
    try_it: str = field(default="", compare=False)  # a command that uses the model
    seeds: dict[str, Spread] | None = None

    def as_dict(self) -> dict[str, Any]:
        """For JSON: the result of a run, or the estimate of a dry one."""
        if self.estimate:
            return self.estimate.as_dict()
        left_out = ("estimate", "try_it", *(name for name in ("seeds", "distillation") if not getattr(self, name)))
        values = {name: value for name, value in asdict(self).items() if name not in left_out}
        if self.weight is None:
            del values["weight"]
        return values | {"output": str(self.output)}


class Reporter:
    """Receives training events, on rank 0. ``entry`` is a line of metrics.jsonl."""

    def start(self, run: Run) -> None:
        """Before the first evaluation or step of this process."""

    def report(self, run: Run, entry: Record) -> None:
        """After each step and each evaluation."""

    def finish(self, run: Run, result: TrainResult) -> None:
        """Once the result is saved."""

    def close(self) -> None:
        """Called last, even if the run fails."""
