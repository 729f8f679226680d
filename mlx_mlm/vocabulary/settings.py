"""The settings of ``tokenizer train`` and ``tokenizer extend``. ``--help`` imports this file: keep it light."""

from dataclasses import dataclass

from mlx_mlm.common.settings import DEFAULT_MODEL, setting
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.pretrained.model_names import LocationSettings

KINDS = ("bpe", "wordpiece", "unigram")
MIN_VOCABULARY, MAX_VOCABULARY = 32, 1_000_000
SAMPLE_CHARACTERS = 20_000_000


@dataclass(frozen=True, kw_only=True)
class SampleSettings(ReadOptions):
    data: tuple[str, ...] = setting(
        (), "A file, folder or glob of text, or - for standard input. Repeat it for more.", metavar="PATH", path=True
    )
    sample_size: int = setting(
        SAMPLE_CHARACTERS, "Of a longer corpus, use this many characters, drawn from all of it.", minimum=10_000
    )
    overwrite: bool = setting(False, "Replace an earlier result in --output.")


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings(SampleSettings):
    """Every setting of ``train_tokenizer``."""

    output: str = setting("weights/tokenizer", "The folder to write.", metavar="DIR", path=True)
    kind: str = setting(
        "bpe", "Byte-level BPE as in ModernBERT, WordPiece as in BERT, or Unigram as in XLM-R.", choices=KINDS
    )
    vocab_size: int = setting(
        16_384, "The most tokens, special ones included.", minimum=MIN_VOCABULARY, maximum=MAX_VOCABULARY
    )
    lowercase: bool = setting(False, "Make the tokenizer lower-case its text. Accents are kept.")


@dataclass(frozen=True, kw_only=True)
class ExtendSettings(LocationSettings, SampleSettings):
    """Every setting of ``extend_tokenizer``."""

    model: str = setting(DEFAULT_MODEL, "A Hub id or a folder.", metavar="MODEL", path=True)
    output: str = setting("weights/extended", "The folder to write.", metavar="DIR", path=True)
    add: int = setting(1000, "The most words to add.", minimum=1, maximum=100_000)
    min_count: int = setting(2, "Add only words that occur at least this often.", minimum=1)
