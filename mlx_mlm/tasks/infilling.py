"""BART's text infilling, with sentence shuffling."""

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.corpus import Corpus
from mlx_mlm.data.infilling import MEAN_SPAN
from mlx_mlm.data.options import rate_ends
from mlx_mlm.models.encoder_decoder import EncoderDecoder
from mlx_mlm.objectives.base import Objective
from mlx_mlm.objectives.infilling import Infilling, check_end_token
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.tasks.base import Wording
from mlx_mlm.tasks.mlm import MaskedLMTask
from mlx_mlm.tasks.train_settings import TrainSettings


class InfillingTask(MaskedLMTask):
    fills_masks = False
    wording = Wording(
        name="text infilling",
        pipeline_tag="text-generation",
        python=(
            "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer",
            "",
            'tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")',
            'model = AutoModelForSeq2SeqLM.from_pretrained("path/to/this/folder")',
            'text = tokenizer(f"A sentence with a {tokenizer.mask_token} in it.", return_tensors="pt")',
            "print(tokenizer.decode(model.generate(**text, max_new_tokens=20)[0]))",
        ),
        command=MaskedLMTask.wording.command,
        held_out=", with the same sentences shuffled and the same 30% of words hidden",
    )

    def __init__(self, settings: TrainSettings, masker: object = None) -> None:
        if masker is not None:
            raise MlxMlmError("Infilling chooses its own spans, so it takes no masker=. Leave it out.")
        super().__init__(settings)

    @property
    def _mean_span(self) -> float:
        return self.settings.mean_span_length or MEAN_SPAN

    def read(self, pretrained: Pretrained) -> Corpus:
        check_end_token(pretrained.tokenizer, self.settings.origin)
        return super().read(pretrained)

    def objective(self, pretrained: Pretrained, data: Corpus) -> Objective:
        settings = self.settings
        assert isinstance(pretrained.model, EncoderDecoder)
        return Infilling(
            pretrained.model,
            pretrained.tokenizer,
            rates=rate_ends(settings.mask_rate),
            mean_span=self._mean_span,
            static_masks=settings.static_masks,
            label_smoothing=settings.label_smoothing,
        )

    def describe(self) -> str:
        return f"shuffling sentences, hiding {self.describe_rates()} in spans of {self._mean_span:g} words on average"
