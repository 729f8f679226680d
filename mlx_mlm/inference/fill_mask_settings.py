"""The settings of ``fill_mask``. Light to import, since the command line builds its flags from them."""

from dataclasses import dataclass

from mlx_mlm.common.defaults import DEFAULT_MODEL
from mlx_mlm.common.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class FillMaskSettings(Settings):
    model: str = setting(DEFAULT_MODEL, "A Hub id or a folder.", aliases=("model_name_or_path",), metavar="MODEL")
    top_k: int = setting(5, "How many fills to give for each mask.", aliases=("top_k",), minimum=1)
    target: tuple[str, ...] = setting(
        (), "Score this word, in place of the likeliest fills. Repeat it for more.", metavar="WORD"
    )
