"""The settings of ``fill_mask``. Light to import, since the command line builds its flags from them."""

from dataclasses import dataclass

from mlx_mlm.common.defaults import DEFAULT_MODEL
from mlx_mlm.common.settings import setting
from mlx_mlm.inference.dtype_settings import DtypeSettings

MAX_BEAMS = 1024
MAX_PIECES = 64  # of one fill
GAP_PIECES = 20  # the default for T5


@dataclass(frozen=True, kw_only=True)
class FillMaskSettings(DtypeSettings):
    model: str = setting(DEFAULT_MODEL, "A Hub id or a folder.", aliases=("model_name_or_path",), metavar="MODEL")
    top_k: int = setting(5, "How many fills to give for each mask.", aliases=("top_k",), minimum=1)
    target: tuple[str, ...] = setting(
        (), "Score this word or phrase, in place of the likeliest fills. Repeat it for more.", metavar="WORD"
    )
    joint: bool = setting(False, "Rank whole sentences, so that the fills of several masks agree.")
    max_pieces: int | None = setting(
        None,
        f"Let a mask become a whole word of up to this many tokens. With T5, any text.  [default: 1; T5: {GAP_PIECES}]",
        minimum=1,
        maximum=MAX_PIECES,
    )
    beams: int = setting(
        16,
        "Candidates that a search keeps at each step, and never fewer than --top-k.",
        aliases=("num_beams",),
        minimum=1,
        maximum=MAX_BEAMS,
    )

    @property
    def count(self) -> int:
        """How many results a search gives. There is room for every target."""
        return max(self.top_k, len(self.target))

    @property
    def width(self) -> int:
        return max(self.beams, self.count)
