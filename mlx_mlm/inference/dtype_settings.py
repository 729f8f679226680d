"""The one setting that every job of inference has. ``--help`` reads this file, so it imports nothing heavy."""

from dataclasses import dataclass

from mlx_mlm.common.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class DtypeSettings(Settings):
    dtype: str = setting(
        "float32",
        "The dtype of the matrix products. 16 bits are meant for a GPU. Results are float32 either way.",
        choices=("float32", "float16", "bfloat16"),
    )
