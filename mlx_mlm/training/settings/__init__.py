"""The settings of ``train``. ``--help`` reads these files, so they import nothing heavy."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import setting
from mlx_mlm.data.options import PACKINGS
from mlx_mlm.training.settings.objectives import OBJECTIVES, ObjectiveSettings
from mlx_mlm.training.settings.presets import SIZES, training_defaults
from mlx_mlm.training.settings.run import RunSettings
from mlx_mlm.training.settings.start import StartSettings

S = TypeVar("S", bound="TrainSettings")


def _same_model(*names: object) -> bool:
    """A resumed run has recorded a folder's whole path, and the command may give it as before."""
    return len({os.path.realpath(os.path.expanduser(str(name))) for name in names}) == 1  # noqa: PTH111


@dataclass(frozen=True, kw_only=True)
class TrainSettings(RunSettings, ObjectiveSettings, StartSettings):
    """Every setting of ``train``."""

    command: ClassVar[str] = "train"

    data_weight: tuple[float, ...] = setting((), "Each --data's share of the training tokens, in order.", above=0)
    packing: str = setting(
        "documents",
        "documents: share rows but attend only to themselves. concat: attend across. none: one to a row.",
        choices=PACKINGS,
    )

    def __post_init__(self) -> None:
        if self.student_layers and self.teacher:
            if self.from_scratch or not _same_model(self.model or self.teacher, self.teacher):
                other = "--from-scratch" if self.from_scratch else "--model"
                raise MlxMlmError(f"--student-layers and {other} each say what the student starts from. Keep one.")
            object.__setattr__(self, "model", self.teacher)
        if self.from_scratch and self.tokenizer is None and (source := self.teacher or self.generator):
            if self.vocab_size:
                raise MlxMlmError(f"The vocabulary must be that of {source}. Leave out --vocab-size.")
            object.__setattr__(self, "tokenizer", source)
        super().__post_init__()
        if self.generator and self.generator_size:
            raise MlxMlmError("--generator-size is for a new generator, and --generator gives one. Keep one.")
        if self.sentence_task and self.packing == "concat":
            raise MlxMlmError(
                "--sentence-task cannot use --packing concat, since a pair must attend only to itself. "
                "It takes --packing documents, none."
            )
        if len(self.data_weight) not in (0, len(self.data)):
            raise MlxMlmError(
                f"Give a --data-weight for each --data, or none: got {len(self.data_weight)} for {len(self.data)}."
            )
        if self.from_scratch and (self.lora_rank or self.freeze_layers or self.freeze_embeddings):
            raise MlxMlmError(
                "--lora-rank and the --freeze flags would freeze the random weights of --from-scratch. Leave them out."
            )
        if self.architecture:
            self.check_architecture(self.architecture)

    @classmethod
    def build(cls: type[S], values: Mapping[str, Any]) -> S:
        """Settings from keyword arguments or a config file. An objective, and a run from scratch, have own defaults."""
        given = cls.canonical(values)
        rules = OBJECTIVES.get(str(given.get("objective")), OBJECTIVES["mlm"])
        defaults = {**rules.defaults, **rules.fixed}
        if size := given.get("from_scratch"):
            architecture = str(given.get("architecture") or rules.architectures[0])
            defaults |= training_defaults(str(size), architecture)
            defaults |= {"architecture": architecture} if size in SIZES else {}
        return cls(**given | {name: value for name, value in defaults.items() if given.get(name) is None})

    @property
    def method(self) -> str:
        if self.sentence_task or self.teacher:
            return "sentences" if self.sentence_task else "distillation"
        return "masked_lm" if self.objective == "mlm" else self.objective.replace("-", "_")
