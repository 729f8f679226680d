"""Where a run stands."""

from dataclasses import dataclass, field

INITIAL_LOSS_SCALE = 2.0**16


@dataclass
class State:
    """With the weights and the optimizer's moments, all that a checkpoint holds. Randomness needs no state.

    These names are part of the checkpoint format: a field may be added, with a default, but none renamed or removed.
    """

    step: int = 0
    updates: int = 0  # steps that were not skipped
    failures: int = 0  # skipped steps in a row
    rows: int = 0  # the place in the stream of epochs
    tokens: int = 0
    seconds: float = 0.0  # spent on steps
    elapsed: float = 0.0  # spent on everything, which is what --time limits
    progress: float = 0.0  # from 0 to 1
    stride: float = 1e-3  # the progress that the next step is expected to make
    length: str | None = None  # what progress is a share of, such as "--time 45m"
    loss_scale: float = INITIAL_LOSS_SCALE  # for float16 only
    steady_steps: int = 0  # since the loss scale last changed
    bfloat16_from: int | None = None  # the first step in bfloat16, of a run in which float16 overflowed
    paths: dict[str, str] = field(default_factory=dict)  # "metal" or "reference", for each op and shape class

    before: dict[str, float] | None = None  # the first evaluation
    latest: dict[str, float] | None = None
    latest_step: int = 0
    latest_tokens: int = 0
    latest_progress: float = 0.0
    best: dict[str, float] | None = None  # of the evaluations after training began
    best_step: int = 0
    stale: int = 0  # evaluations since the best
    evaluation_seconds: float = 0.0
    save_seconds: float = 0.0
