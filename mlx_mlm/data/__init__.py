"""From files to masked rows. NumPy only."""
