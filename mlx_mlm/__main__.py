from mlx_mlm.cli import main

main(prog_name="mlx-mlm")
