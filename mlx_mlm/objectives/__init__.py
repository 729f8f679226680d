"""Training signals: each turns rows into a batch, and a batch into summed losses."""
