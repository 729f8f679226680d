"""Masked language modelling on pairs of segments, with a sentence task."""

import logging
from collections.abc import Mapping
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.corpus import Corpus, Documents
from mlx_mlm.data.segment_pairs import PairedRows
from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.objectives.sentences import SentenceTask
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import MASKED_LM, SENTENCES
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.training.methods.masked_lm import MaskedLMMethod
from mlx_mlm.training.settings import TrainSettings

logger = logging.getLogger(__name__)

NAMES = {"nsp": "next-sentence prediction", "sop": "sentence-order prediction"}
FEW_PAIRS = 0.25  # of the pieces


class SentencesMethod(MaskedLMMethod):
    def __init__(self, settings: TrainSettings, masker: object = None) -> None:
        super().__init__(settings, masker)
        self.task = str(settings.sentence_task)
        self.wording = self.wording._replace(
            name=f"masked language modelling and {NAMES[self.task]}",
            held_out=", with the same pairs and the same 15% masked. The loss is the sum of both tasks' losses",
        )

    def task_for(self, config: EncoderConfig) -> Mapping[str, Any]:
        return {"task": SENTENCES if SENTENCES in FAMILIES[config.model_type].heads else MASKED_LM}

    def rows(self, pretrained: Pretrained, texts: Documents, *, training: bool) -> PairedRows:
        length, share = self.settings.max_seq_length, self.settings.packing == "documents" or not training
        assert length
        rows = PairedRows(texts, pretrained.tokenizer, length, self.task, share=share)
        cause = (
            f"a pair is two or more sentences of one document, within {length} tokens. If each line is a sentence, "
            "use --split-by paragraph or --split-by file; if sentences are long, raise --max-seq-length"
        )
        if self.task == "nsp" and (texts.hashes == texts.hashes[0]).all():
            cause = "it is one document, and a wrong next sentence comes from another. Add text, or use sop"
        if training and not rows.pairs:
            raise MlxMlmError(f"The training text gives no pairs for --sentence-task {self.task}: {cause}.")
        if training and rows.pairs < FEW_PAIRS * rows.pieces:
            logger.warning("Only %s of %s pieces of text are pairs: %s.", f"{rows.pairs:,}", f"{rows.pieces:,}", cause)
        elif not rows.pairs:
            logger.warning("The held-out text gives no pairs, so %s is not evaluated: %s.", self.task, cause)
        return rows

    def objective(self, pretrained: Pretrained, data: Corpus) -> SentenceTask:
        masking = self.masking(pretrained.tokenizer, data)
        return SentenceTask(pretrained.model, pretrained.tokenizer, self.task, seed=self.settings.seed, **masking)

    def describe(self) -> str:
        return f"{super().describe()}, with {NAMES[self.task]}"


METHOD = SentencesMethod
