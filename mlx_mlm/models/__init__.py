"""One file for each architecture. No I/O and no losses."""
