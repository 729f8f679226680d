"""What a run would cost, from a few real steps."""

import itertools
import statistics

from mlx_mlm.common.prefetch import prefetched
from mlx_mlm.ops import device
from mlx_mlm.training.batches import Pace
from mlx_mlm.training.loop import batches_of
from mlx_mlm.training.run import Estimate, Run
from mlx_mlm.training.timeline import now

MOST_STEPS = 6
ENOUGH_SECONDS = 10.0


def estimate(run: Run) -> Estimate:
    """Time full-sized steps. The weights in memory are changed by them; nothing is written."""
    timeline, state = run.timeline, run.state
    if run.cluster.leads and state.progress < 1:
        timeline.check_time()
    budget, times = max(0.0, timeline.seconds_to_train()), list[float]()
    paces = itertools.repeat(Pace(run.batch_size, state.progress))
    for batch in prefetched(itertools.islice(batches_of(run, paces, None), MOST_STEPS)):
        began = now()
        run.stepper(batch, timeline.learning_rate() if state.progress < 1 else 0.0, state)
        times.append(run.cluster.share(now() - began)[0])
        if len(times) > 1 and sum(times) > ENOUGH_SECONDS:
            break
    step_seconds = statistics.median(times[1:])  # The first step also compiles.
    if timeline.total_steps is not None:
        steps = timeline.total_steps - state.step
    else:
        steps = max(1, int(budget / step_seconds)) if state.progress < 1 else 0
    return Estimate(steps, step_seconds, steps * step_seconds, device.peak_memory(), run.plan)
