"""Jobs that use a model without changing it."""
