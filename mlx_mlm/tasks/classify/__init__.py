"""``finetune classify``: its settings and its line of ``TASKS``. ``--help`` reads this file, so it imports no MLX."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import RELATIONS_KEY, redeclared, setting
from mlx_mlm.data.options import LabelledOptions
from mlx_mlm.pretrained.families.base import SEQUENCE, gives_one_score
from mlx_mlm.tasks.settings import FinetuneSettings, PairInputSettings, StudentSettings
from mlx_mlm.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from mlx_mlm.data.labelled.reading import Reading
    from mlx_mlm.tasks.base import Task


@dataclass(frozen=True, kw_only=True)
class ClassifySettings(LabelledOptions, StudentSettings):
    """Learn a label, several labels or a number for texts or pairs."""

    command: ClassVar[str] = "finetune classify"

    output: str = redeclared(FinetuneSettings, "output", default="weights/classifier")
    split_by: str = redeclared(
        FinetuneSettings, "split_by", "What an example is in the folder of a class. auto: a whole file."
    )
    label_field: str | None = redeclared(
        LabelledOptions,
        "label_field",
        "The column of the label. For a column for each label, repeat it or use commas. "
        "Default: label, or the obvious one.",
    )
    problem: str | None = setting(
        None,
        "What a label is. Default: lists are multi-label, fractions regression, and all else single-label.",
        choices=("single-label", "multi-label", "regression"),
    )


@dataclass(frozen=True, kw_only=True)
class ClassifyPredictSettings(PairInputSettings):
    pair: str | None = setting(None, "A classifier: the second text of each pair.", metavar="TEXT")
    labels: tuple[str, ...] = setting(
        (),
        "Choose among these labels with no training, by a model of inference or a masked LM. Use commas, or repeat "
        "it. With NAME=WORDS, the model reads the words.",
        aliases=("candidate_labels",),
        metavar="LABEL,...",
        group="Zero-shot",
    )
    template: str | None = setting(
        None,
        "A sentence with {} for the label. Default: 'This example is {}.'; for a masked LM, 'This text is about {}.'",
        aliases=("hypothesis_template",),
        metavar="TEXT",
        group="Zero-shot",
    )
    multi_label: bool = setting(False, "Judge each label alone, so that any number may apply.", group="Zero-shot")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.labels and (self.template is not None or self.multi_label):
            raise MlxMlmError("--template and --multi-label are for --labels. Name the labels, or leave them out.")
        if self.template is not None and self.template.count("{}") != 1:
            raise MlxMlmError("--template needs {} once, where the label goes, as in 'This text is about {}.'")
        if self.labels and self.pair is not None:
            raise MlxMlmError("--labels are for single texts. Leave out --pair.")


def _reading(settings: ClassifySettings) -> "Reading":
    from mlx_mlm.tasks.classify.reading import reading

    return reading(settings)


def _load() -> type["Task[Any]"]:
    from mlx_mlm.tasks.classify.task import Classify

    return Classify


TASK = TaskSpec(
    ClassifySettings,
    _load,
    reading=_reading,
    noun="classifier",
    head=SEQUENCE,
    recognizes=lambda saved: not gives_one_score(saved.config_keys) and RELATIONS_KEY not in saved.config_keys,
    predict_settings=ClassifyPredictSettings,
    eval_settings=("pair_field", "label_field", "annotator"),
)
