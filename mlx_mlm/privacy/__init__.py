"""``audit``: which strings of its training text a model can repeat."""
