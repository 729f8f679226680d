"""The settings of evaluation. ``--help`` reads this file, so it imports nothing heavy."""

from dataclasses import dataclass

from mlx_mlm.common.defaults import DEFAULT_MODEL
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import Settings, setting
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.inference.dtype_settings import DtypeSettings

DEFAULT_LENGTH = 512


def length_within(wanted: int | None, limit: int) -> int:
    """``--max-seq-length`` for a model that reads at most ``limit`` tokens, which is the default."""
    if wanted and wanted > limit:
        raise MlxMlmError(f"--max-seq-length is {wanted}, but the model reads at most {limit} tokens.")
    return wanted or limit


@dataclass(frozen=True, kw_only=True)
class CorpusSettings(ReadOptions):
    """What every job that runs a model over a corpus is told."""

    data: tuple[str, ...] = setting(
        (),
        "A file, folder or glob of text, or - for standard input. Repeat it for more.",
        aliases=("train_file",),
        metavar="PATH",
    )
    max_seq_length: int | None = setting(
        None,
        f"Tokens in a row; longer documents are split. Default: {DEFAULT_LENGTH}, or the model's limit if lower.",
        minimum=4,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data:
            raise MlxMlmError("Say which text to use, with --data PATH.")

    def row_length(self, limit: int) -> int:
        """The row length for a model that reads at most ``limit`` tokens."""
        return length_within(self.max_seq_length or min(DEFAULT_LENGTH, limit), limit)


@dataclass(frozen=True, kw_only=True)
class ModelSettings(CorpusSettings):
    model: str = setting(DEFAULT_MODEL, "A Hub id or a folder.", aliases=("model_name_or_path",), metavar="MODEL")


@dataclass(frozen=True, kw_only=True)
class BatchSettings(Settings):
    batch_size: int | None = setting(
        None,
        "Rows computed at once. It changes speed and memory, not the result.",
        aliases=("per_device_eval_batch_size",),
        minimum=1,
    )


@dataclass(frozen=True, kw_only=True)
class EvalSettings(DtypeSettings, BatchSettings, ModelSettings):
    """Every setting of ``evaluate``."""


@dataclass(frozen=True, kw_only=True)
class CompareSettings(BatchSettings, CorpusSettings):
    """Every setting of ``compare``."""

    general_data: tuple[str, ...] = setting(
        (), "Text from outside the domain, to show what was forgotten. Repeat it for more.", metavar="PATH"
    )
    words: int = setting(10, "How many words to list as gained, and as lost.", minimum=0)
    min_count: int = setting(5, "List only words that were masked at least this often.", minimum=1)
