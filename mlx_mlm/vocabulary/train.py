"""Train a tokenizer on your own text."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import write_text
from mlx_mlm.pretrained.config_files import CONFIG
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.text_files import to_json
from mlx_mlm.pretrained.tokenizer_files import TOKENIZER, TOKENIZER_CONFIG, tokenizer_config_json
from mlx_mlm.vocabulary.learning import learn
from mlx_mlm.vocabulary.output import output_folder, remove_side_files
from mlx_mlm.vocabulary.sample import read_sample, tokens_per_word
from mlx_mlm.vocabulary.settings import TokenizerSettings

# The family whose special tokens each kind takes.
_FAMILY_OF_KIND = {"bpe": "modernbert", "wordpiece": "bert", "unigram": "xlm-roberta"}


@dataclass(frozen=True)
class TrainedTokenizer:
    output: Path
    kind: str
    vocab_size: int
    tokens_per_word: float


def train_tokenizer(
    data: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], **options: Any
) -> TrainedTokenizer:
    """Learn a vocabulary from ``data``, and write a folder that transformers and ``train(tokenizer=...)`` load.

    The options are the flags of ``mlx-mlm tokenizer train``, with underscores: ``output``, ``kind``, ``vocab_size``...
    """
    settings = TokenizerSettings.build({"data": data, **options})
    folder = output_folder(settings.output, overwrite=settings.overwrite)
    if (folder / CONFIG).exists():
        raise MlxMlmError(f"{folder} holds a model, which another tokenizer would ruin. Choose another --output.")
    sample = read_sample(settings.data, settings, settings.sample_size)
    roles = FAMILIES[_FAMILY_OF_KIND[settings.kind]].special_tokens
    tokenizer = learn(sample, settings.kind, settings.vocab_size, roles, lowercase=settings.lowercase)
    folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / TOKENIZER, tokenizer.backend.to_str())
    write_text(folder / TOKENIZER_CONFIG, to_json(tokenizer_config_json(tokenizer)))
    remove_side_files(folder)
    return TrainedTokenizer(folder, settings.kind, tokenizer.size, tokens_per_word(tokenizer, sample))
