"""Masked language modelling on MLX."""

__version__ = "0.1.0"
