"""The step of ``mlx-mlm train --objective span-corruption``. It writes its batches to a file, for the peer."""

from bench import ours  # isort: skip (it imports mlx_mlm before MLX)

import numpy as np

from mlx_mlm.objectives.base import Draw
from mlx_mlm.training.step import step_batches


class Runner(ours.Runner):
    def __init__(self, workload, text, rounds, batches):
        super().__init__(workload, text, objective="span-corruption", masking="span", mask_share=1.0, random_share=0.0)
        rows, count = self.run.train_rows, (rounds + 1) * workload.rows
        if len(rows) <= count:
            raise SystemExit(f"The text must fill more than {count} rows of {workload.length} tokens.")
        rows.order = lambda _seed, _epoch: np.arange(len(rows))  # Only the last row is not full.
        sides = self.run.objective.corrupted(rows.take(np.arange(count)), Draw(0, np.zeros((count, 1), int)))
        source, target = (side.ids.reshape(rounds + 1, workload.rows, -1) for side in sides)
        np.savez(batches, source=source, target=target)
        self.facts |= {"source": source.shape[2], "target": target.shape[2]}

    def step(self, index):
        """Training prepares a batch on another thread; here its time is counted."""
        run, size = self.run, self.run.batch_size
        sizes = {"batch_size": size, "micro_batch_size": run.plan.micro_batch_size}
        batch = next(step_batches(run.objective, run.train_rows, seed=0, start=(index + 1) * size, **sizes))
        return {"tokens": batch.tokens, "loss": run.stepper(batch, 5e-5, run.state).metrics["loss"]}
