"""What a graph would cost on Metal, modelled on Linux."""

import mlx_mlm  # noqa: F401 (before MLX)
