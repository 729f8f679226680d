"""``finetune qa``: its settings, its head and its line of ``TASKS``. It imports no MLX, since ``--help`` reads it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from mlx_mlm.common.settings import Settings, declarations, redeclared, setting
from mlx_mlm.data.options import LabelledOptions, ReadOptions
from mlx_mlm.inference.settings import InputSettings
from mlx_mlm.models.config import ClassifierConfig, EncoderConfig
from mlx_mlm.pretrained.families.base import ANSWERS, TOKEN, Family, Head, Keys, classifier_names, rate
from mlx_mlm.tasks.settings import FinetuneSettings, StudentSettings
from mlx_mlm.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from mlx_mlm.data.labelled.reading import Reading
    from mlx_mlm.tasks.base import Task


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(Settings):
    """The flags that ``finetune qa``, ``predict`` and ``eval`` share."""

    group = "Question answering"

    question_field: str | None = setting(None, "The column of the question. Default: question.", metavar="NAME")
    window_overlap: int | None = setting(
        None,
        "Tokens that two windows of a long context share. Default: as in training, or a third of a window up to 128.",
        aliases=("doc_stride",),
        minimum=0,
    )
    max_answer_length: int | None = setting(
        None, "The most tokens in an answer. Default: as in training, or 30.", minimum=1
    )
    abstain: bool | None = setting(
        None,
        "Allow the model to give no answer. Default: only if mlx-mlm trained it on some unanswerable questions.",
        aliases=("version_2_with_negative",),
    )
    abstain_threshold: float | None = setting(
        None,
        "Abstain when the logits of no answer exceed those of the best answer by this much. It implies --abstain. "
        "Default: as in training, or 0.",
        aliases=("null_score_diff_threshold",),
    )


@dataclass(frozen=True, kw_only=True)
class QaSettings(AnswerOptions, StudentSettings):
    """Learn to find the answer to a question in a context, from data in SQuAD's layouts."""

    command: ClassVar[str] = "finetune qa"

    output: str = redeclared(FinetuneSettings, "output", default="weights/qa")
    split_by: str = redeclared(FinetuneSettings, "split_by", hidden=True)
    max_seq_length: int | None = redeclared(
        FinetuneSettings,
        "max_seq_length",
        "Longer contexts are read in overlapping windows of this many tokens. Default: 384, or the model's limit.",
    )
    text_field: str | None = redeclared(ReadOptions, "text_field", "The column of the context. Default: context.")
    label_field: str | None = redeclared(LabelledOptions, "label_field", "The column of the answers. Default: answers.")
    label_smoothing: float = redeclared(
        FinetuneSettings, "label_smoothing", "The share of each target spread over all tokens of its window."
    )


@dataclass(frozen=True, kw_only=True)
class QaPredictSettings(AnswerOptions, InputSettings):
    question: str | None = setting(
        None, "Find the answer to this question in each text.", metavar="TEXT", group=AnswerOptions.group
    )


def _linear(config: EncoderConfig, keys: Keys) -> ClassifierConfig:
    """In transformers, only DistilBERT has dropout before this layer."""
    return ClassifierConfig(dropout=rate(keys, "qa_dropout", 0.1 if config.model_type == "distilbert" else 0.0))


def _head(family: Family) -> Head | None:
    """Two logits for each token: that the answer starts there, and that it ends there."""
    tagger = family.heads.get(TOKEN)
    if tagger is None or ANSWERS in family.heads:
        return None
    architecture = tagger.architecture.replace("TokenClassification", "QuestionAnswering")
    if len(tagger.names) > 1:  # ModernBERT uses the same layers for both tasks.
        return replace(tagger, architecture=architecture, outputs=2)
    return Head(architecture, classifier_names(out="qa_outputs"), _linear, outputs=2)


def _reading(settings: QaSettings) -> "Reading":
    from mlx_mlm.tasks.qa.reading import reading

    return reading(settings)


def _load() -> type["Task[Any]"]:
    from mlx_mlm.tasks.qa.task import Qa

    return Qa


TASK = TaskSpec(
    QaSettings,
    _load,
    reading=_reading,
    noun="question-answering model",
    head=ANSWERS,
    define_head=_head,
    predict_settings=QaPredictSettings,
    eval_settings=("label_field", "annotator", *declarations(AnswerOptions)),
    model_settings=("window_overlap", "max_answer_length", "abstain", "abstain_threshold"),
)
