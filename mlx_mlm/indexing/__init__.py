"""An index on disk: ``index`` writes it, and ``search`` reads it."""
