"""Metal kernels and their launchers."""
