"""Settings that say which model a run starts from."""

import os
from dataclasses import dataclass
from pathlib import Path

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import DEFAULT_MODEL, setting
from mlx_mlm.inference.settings import CorpusSettings
from mlx_mlm.training.settings.presets import ARCHITECTURES, DEFAULT_ARCHITECTURE, SIZES
from mlx_mlm.vocabulary.settings import MAX_VOCABULARY, MIN_VOCABULARY


def _size_or_file(text: str) -> str:
    """A file's path is made absolute here: a size must stay one even beside a folder of its name."""
    if text in SIZES:
        return text
    if not text.lower().endswith(".json"):
        raise ValueError(f"it must be one of {', '.join(SIZES)}, or the path of a config.json")
    return str(Path(os.path.expanduser(text)).absolute())  # noqa: PTH111 (Path.expanduser raises for an unknown user)


@dataclass(frozen=True, kw_only=True)
class ModelChoice(CorpusSettings):
    model: str | None = setting(
        None, f"A Hub id or a folder. Default: {DEFAULT_MODEL}.", aliases=("model_name_or_path",), metavar="MODEL"
    )

    @property
    def origin(self) -> str:
        """The starting point, in words."""
        return str(self.model)


@dataclass(frozen=True, kw_only=True)
class StartSettings(ModelChoice):
    """Once made, it has exactly one of ``model`` and ``from_scratch``."""

    from_scratch: str | None = setting(
        None,
        "Or start from random weights, in a size or as a config.json describes. This sets other defaults for "
        "--learning-rate, --schedule, --max-seq-length and Adam.",
        parse=_size_or_file,
        metavar="|".join([*SIZES, "config.json"]),
    )
    architecture: str | None = setting(
        None,
        f"That of a size from scratch. Default: {DEFAULT_ARCHITECTURE}, or the objective's own.",
        choices=tuple(ARCHITECTURES),
    )
    tokenizer: str | None = setting(
        None,
        "The tokenizer of a model from scratch: a folder or a Hub id. Default: train one on --data.",
        aliases=("tokenizer_name",),
        metavar="MODEL",
    )
    vocab_size: int | None = setting(
        None,
        "The most tokens of the tokenizer that is trained. Default: by size.",
        minimum=MIN_VOCABULARY,
        maximum=MAX_VOCABULARY,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        scratch = self.from_scratch
        for name in ("architecture", "tokenizer", "vocab_size"):
            if not scratch and getattr(self, name) is not None:
                raise MlxMlmError(
                    f"--{name.replace('_', '-')} is for --from-scratch: a trained model brings its own. "
                    "Leave it out, or add --from-scratch tiny."
                )
        problems = [
            (
                scratch and self.model is not None,
                f"--from-scratch starts from random weights, and --model from those of {self.model}. Keep one. "
                "To use only a model's vocabulary, name it with --tokenizer.",
            ),
            (
                self.architecture and scratch not in SIZES,
                f"{scratch} names its own architecture, in model_type. Leave out --architecture.",
            ),
            (
                self.vocab_size and self.tokenizer is not None,
                "--vocab-size is for training a tokenizer, and --tokenizer gives one. Keep one.",
            ),
        ]
        for broken, message in problems:
            if broken:
                raise MlxMlmError(message)
        if not scratch and self.model is None:
            object.__setattr__(self, "model", DEFAULT_MODEL)
        if scratch in SIZES and not self.architecture:
            object.__setattr__(self, "architecture", DEFAULT_ARCHITECTURE)

    @property
    def origin(self) -> str:
        if not self.from_scratch:
            return super().origin
        if self.architecture:
            return f"a new {self.from_scratch} {self.architecture}"
        return f"a new model of {Path(self.from_scratch).name}"
