"""The objectives that several tasks share. Each turns rows into a batch, and a batch into summed losses."""
