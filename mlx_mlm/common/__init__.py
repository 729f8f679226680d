"""What every layer needs: errors, declared settings, safe writes, progress. No MLX."""
