"""The settings of commands that run a model over texts. ``--help`` reads this file, so it imports nothing heavy."""

from dataclasses import dataclass

from mlx_mlm.common.settings import redeclared, setting
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.inference.settings import CorpusSettings, DtypeSettings, length_within


@dataclass(frozen=True, kw_only=True)
class InputSettings(DtypeSettings, ReadOptions):
    """What every job that runs a fine-tuned model over texts is told."""

    model: str | None = setting(None, "A Hub id or a folder.", aliases=("model_name_or_path",), metavar="MODEL")
    data: tuple[str, ...] = redeclared(CorpusSettings, "data", aliases=())
    max_seq_length: int | None = setting(None, "The most tokens read at once. Default: the model's limit.", minimum=4)

    def length(self, limit: int) -> int:
        return length_within(self.max_seq_length, limit)
