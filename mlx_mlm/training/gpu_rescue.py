"""When the GPU fails during a run: save what is sound, and say how to go on."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.failures import explain, is_gpu_failure
from mlx_mlm.ops import device
from mlx_mlm.training.loop import Loop, resume_command
from mlx_mlm.training.plan import Plan


@contextmanager
def rescued_from_gpu_failure(loop: Loop) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_gpu_failure(error):
            raise
        lines = [explain(error, _less_work(loop.run.plan))]
        if loop.run.cluster.leads:
            traceback.clear_frames(error.__traceback__)  # They hold the failed step's arrays, and saving needs room.
            lines.append(f"{_try_to_save(loop)}{_what_is_kept(loop)} To go on: {resume_command(loop.run)}")
        raise MlxMlmError("\n".join(lines)) from error


def _less_work(plan: Plan) -> str:
    """Only flags that a resumed run accepts, while any are left."""
    if plan.micro_batch_size > 1:
        return f"add --micro-batch-size {plan.micro_batch_size // 2}"
    if not plan.checkpointing:
        return "add --grad-checkpoint"
    return "start again with a lower --max-seq-length or a smaller model"


def _try_to_save(loop: Loop) -> str:
    """Why there is no new checkpoint, if that needs saying."""
    if loop.run.stepper.updating:
        return "The weights were being updated, so they were not saved. "
    if loop.worth_saving:
        try:
            device.release_memory()
            with device.without_gpu():
                loop.save()
        except (RuntimeError, OSError, MemoryError) as error:
            reason = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".") or "no memory"
            return f"Saving step {loop.state.step:,} failed too ({reason}). "
    return ""


def _what_is_kept(loop: Loop) -> str:
    if steps := loop.run.folder.checkpoints.steps():
        return f"The checkpoint of step {steps[0]:,} is kept."
    return "There is no checkpoint yet, so the run will start from the beginning."
