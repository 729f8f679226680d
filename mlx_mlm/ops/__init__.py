"""One public function for each op, with a plain MLX reference and any fast paths behind it."""
