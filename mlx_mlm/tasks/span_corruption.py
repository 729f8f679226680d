"""T5's span corruption."""

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.corpus import Corpus
from mlx_mlm.data.documents import Documents
from mlx_mlm.data.options import rate_ends
from mlx_mlm.data.packing import PackedRows, RowSource
from mlx_mlm.data.span_corruption import MEAN_SPAN, noise_counts
from mlx_mlm.models.t5 import T5
from mlx_mlm.objectives.base import Objective
from mlx_mlm.objectives.span_corruption import SpanCorruption, check_rows
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.tokenizer import check_sentinels, sentinel_ids
from mlx_mlm.tasks.base import Wording
from mlx_mlm.tasks.mlm import MaskedLMTask
from mlx_mlm.tasks.train_settings import TrainSettings


class SpanCorruptionTask(MaskedLMTask):
    fills_masks = False
    wording = Wording(
        name="span corruption",
        pipeline_tag="text-generation",
        python=(
            "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer",
            "",
            'tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")',
            'model = AutoModelForSeq2SeqLM.from_pretrained("path/to/this/folder")',
            'text = tokenizer("A sentence with a <extra_id_0> in it.", return_tensors="pt")',
            "print(tokenizer.decode(model.generate(**text, max_new_tokens=20)[0]))",
        ),
        command=MaskedLMTask.wording.command,
        held_out=", with the same 15% removed",
    )

    def __init__(self, settings: TrainSettings, masker: object = None) -> None:
        if masker is not None:
            raise MlxMlmError("Span corruption chooses its own spans, so it takes no masker=. Leave it out.")
        super().__init__(settings)

    @property
    def _mean_span(self) -> float:
        return self.settings.mean_span_length or MEAN_SPAN

    def read(self, pretrained: Pretrained) -> Corpus:
        settings = self.settings
        assert settings.max_seq_length
        check_sentinels(pretrained.tokenizer, settings.origin)
        rates = rate_ends(settings.mask_rate)
        have = len(sentinel_ids(pretrained.tokenizer))
        need = max(int(noise_counts(settings.max_seq_length - 1, rate, self._mean_span)[1]) for rate in rates)
        if need > have:
            raise MlxMlmError(
                f"A row of {settings.max_seq_length:,} tokens would have {need:,} spans, and {settings.origin} has "
                f"sentinels for {have}. Lower --max-seq-length or --mask-rate, or raise --mean-span-length."
            )
        return super().read(pretrained)

    def rows(self, pretrained: Pretrained, texts: Documents, *, training: bool) -> RowSource:
        rows = super().rows(pretrained, texts, training=training)
        assert isinstance(rows, PackedRows)
        check_rows(rows, "the training text" if training else "the held-out text")
        return rows

    def objective(self, pretrained: Pretrained, data: Corpus) -> Objective:
        settings = self.settings
        assert isinstance(pretrained.model, T5)
        return SpanCorruption(
            pretrained.model,
            pretrained.tokenizer,
            rates=rate_ends(settings.mask_rate),
            mean_span=self._mean_span,
            static_masks=settings.static_masks,
            label_smoothing=settings.label_smoothing,
        )

    def describe(self) -> str:
        return f"removing {self.describe_rates()} in spans of {self._mean_span:g} tokens on average"
