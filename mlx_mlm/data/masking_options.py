"""The settings of masking. ``--help`` reads this file, so it imports nothing heavy."""

from dataclasses import dataclass

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class MaskingOptions(Settings):
    mask_rate: float | None = setting(
        None,
        "The share of tokens to predict. Default: 0.3 for ModernBERT, otherwise 0.15.",
        aliases=("mlm_probability",),
        above=0,
        maximum=1,
    )
    mask_share: float = setting(
        0.8, "The share of those that become the mask token.", aliases=("mask_replace_prob",), minimum=0, maximum=1
    )
    random_share: float = setting(
        0.1, "The share that become a random token.", aliases=("random_replace_prob",), minimum=0, maximum=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mask_share + self.random_share > 1 + 1e-9:
            raise MlxMlmError("--mask-share and --random-share add up to more than 1.")
