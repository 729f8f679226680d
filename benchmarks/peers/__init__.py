"""The other side of each comparison: PyTorch, with nothing from mlx-mlm."""
