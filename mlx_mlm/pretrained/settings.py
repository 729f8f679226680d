"""The settings of ``convert``. Light to import, since the command line builds its flags from them."""

from dataclasses import dataclass

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class ConvertSettings(Settings):
    to: str = setting("mlx", "The layout to write. transformers loads hf; mlx-mlm loads both.", choices=("mlx", "hf"))
    dtype: str | None = setting(
        None, "The dtype of the weights. By default it is kept.", choices=("float32", "float16", "bfloat16")
    )
    quantize: int | None = setting(None, "Store the matrices in this many bits. --to hf undoes it.", choices=(4, 8))
    overwrite: bool = setting(False, "Replace the model in a folder that is not empty.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantize and self.to == "hf":
            raise MlxMlmError("transformers cannot read MLX's quantised weights. Leave out --quantize or --to hf.")
