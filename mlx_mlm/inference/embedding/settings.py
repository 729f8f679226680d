"""The settings of ``embed``. ``--help`` reads this file, so it imports nothing heavy."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import Settings, redeclared, setting
from mlx_mlm.inference.input_settings import InputSettings
from mlx_mlm.pretrained.settings import POOLINGS, Recipe

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def _vector_file(name: str) -> str:
    if Path(name).suffix.lower() not in (".npy", ".jsonl", ".ndjson"):
        raise ValueError("the name must end in .npy or .jsonl")
    return name


def prompt_text(text: str) -> str:
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise ValueError("it is not valid UTF-8")
    return text


@dataclass(frozen=True, kw_only=True)
class PoolingOptions(Settings):
    group = "Task"

    pooling: str | None = setting(
        None, "How states become a vector. Default: the model's own way, or else mean.", choices=tuple(POOLINGS)
    )
    normalize: bool | None = setting(None, "Scale each vector to length 1. Default: as the model does, or else not.")
    prompt: str | None = setting(
        None, "Put this before each text, such as 'query: '. Default: the model's.", parse=prompt_text, metavar="TEXT"
    )

    def applied_to(self, recipe: Recipe) -> Recipe:
        """With the pooling and the normalisation that these flags ask for."""
        return dataclasses.replace(
            recipe,
            pooling=[self.pooling] if self.pooling else recipe.pooling,
            normalize=recipe.normalize if self.normalize is None else self.normalize,
        )


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(PoolingOptions, InputSettings):
    model: str = redeclared(InputSettings, "model", default=DEFAULT_EMBEDDER)
    max_seq_length: int | None = redeclared(
        InputSettings, "max_seq_length", "Longer texts are cut to this many tokens. Default: the model's own length."
    )
    prompt_name: str | None = setting(None, "Or use the model's prompt of this name, such as query.", metavar="NAME")
    output: str | None = setting(None, "Write the vectors to this .npy or .jsonl.", parse=_vector_file, metavar="FILE")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt is not None and self.prompt_name is not None:
            raise MlxMlmError("--prompt and --prompt-name each give the prompt. Keep one.")
