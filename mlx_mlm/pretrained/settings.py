"""An embedder's pooling recipe, and the settings of ``convert``. ``--help`` imports this file: keep it light."""

from dataclasses import dataclass, field

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import setting
from mlx_mlm.models.config import DenseConfig
from mlx_mlm.pretrained.model_names import LocationSettings

# sentence-transformers' poolings, each with its key in older config files. Those concatenate them in this order.
POOLINGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How token states become one vector. The defaults are sentence-transformers' for a plain encoder."""

    pooling: list[str] = field(default_factory=lambda: ["mean"])  # several are concatenated
    include_prompt: bool = True  # in the pooling
    dense: list[DenseConfig] = field(default_factory=list)  # applied in turn, after the pooling
    normalize: bool = False
    truncate_dim: int | None = None  # The vector is cut to this width, after it is normalised.
    normalize_cut: bool = False  # It is normalised again after that. No file can say so.
    max_seq_length: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    similarity_fn_name: str = "cosine"

    def __post_init__(self) -> None:
        """A recipe can be made again from its fields in JSON."""
        dense = [DenseConfig(**each) if isinstance(each, dict) else each for each in self.dense]
        object.__setattr__(self, "dense", dense)

    def width(self, hidden_size: int) -> int:
        whole = self.dense[-1].out_features if self.dense else hidden_size * len(self.pooling)
        return min(whole, self.truncate_dim or whole)

    def prompt(self, *names: str) -> str:
        """The first of these prompts that exists, or else the default prompt."""
        return next(filter(None, (self.prompts.get(name or "") for name in (*names, self.default_prompt_name))), "")


@dataclass(frozen=True, kw_only=True)
class ConvertSettings(LocationSettings):
    to: str = setting("mlx", "The layout to write. transformers loads hf; mlx-mlm loads both.", choices=("mlx", "hf"))
    dtype: str | None = setting(
        None, "The dtype of the weights. By default it is kept.", choices=("float32", "float16", "bfloat16")
    )
    quantize: int | None = setting(None, "Store the matrices in this many bits. --to hf undoes it.", choices=(4, 8))
    overwrite: bool = setting(False, "Replace a model that an earlier `convert` wrote.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantize and self.to == "hf":
            raise MlxMlmError("transformers cannot read MLX's quantised weights. Leave out --quantize or --to hf.")
