"""What a graph would cost on Metal, modelled on Linux: the parts of benchmark_graph.py."""

import mlx_mlm  # noqa: F401 (before MLX)
