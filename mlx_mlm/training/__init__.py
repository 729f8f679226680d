"""Settings, the training loop, optimizers, schedules and the run folder."""
