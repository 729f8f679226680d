"""The ops. Each has one public function, a reference written in plain MLX, and optional fast paths."""
