"""The settings of scoring. ``--help`` reads this file, so it imports nothing heavy."""

from dataclasses import dataclass

from mlx_mlm.common.defaults import DEFAULT_MODEL
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import setting
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.inference.dtype_settings import DtypeSettings

METHODS = ("pll", "pll-word-l2r", "aul", "aula", "crows")
PSEUDO_LIKELIHOODS = METHODS[:2]  # the methods that have a pseudo-perplexity


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(DtypeSettings, ReadOptions):
    """Every setting of ``score`` and ``score_pairs``."""

    model: str = setting(DEFAULT_MODEL, "A Hub id or a folder.", aliases=("model_name_or_path",), metavar="MODEL")
    data: tuple[str, ...] = setting(
        (), "A file, folder or glob of texts to score, or - for standard input. Repeat it for more.", metavar="PATH"
    )
    pairs: tuple[str, ...] = setting(
        (),
        "Minimal pairs: BLiMP, CrowS-Pairs, or two columns with the better text first. Repeat it for more.",
        metavar="FILE",
    )
    method: str = setting(
        "pll",
        "pll masks each token in turn, pll-word-l2r the rest of its word too, and crows only the tokens that a pair "
        "shares. aul masks nothing, and aula weighs its tokens by attention.",
        choices=METHODS,
    )
    per_token: bool = setting(False, "Give each token's score too.")
    max_seq_length: int | None = setting(
        None, "Tokens that the model sees at once; longer texts go through windows. Default: its limit.", minimum=4
    )

    def check_input(self, *, texts: bool, pairs: bool) -> None:
        """Refuse all but one kind of input. ``texts`` and ``pairs`` say whether any were given directly."""
        kinds = {"texts": texts, "--data": self.data, "--pairs": pairs or self.pairs}
        given = [name for name, value in kinds.items() if value]
        if len(given) > 1:
            raise MlxMlmError(f"Give either {given[0]} or {given[1]}, not both.")
        if self.method == "crows" and given != ["--pairs"]:
            raise MlxMlmError(
                "--method crows scores the tokens that two texts share. Give --pairs FILE, or choose --method pll."
            )
        if self.text_field and given == ["--pairs"]:
            raise MlxMlmError("--text-field is for --data. In a file of pairs, name the columns good and bad.")
