"""Span masking with the span boundary objective."""

from mlx_mlm.data.corpus import Corpus
from mlx_mlm.objectives.spanbert import SpanBert
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.training.methods.masked_lm import MaskedLMMethod


class SpanBertMethod(MaskedLMMethod):
    wording = MaskedLMMethod.wording._replace(
        name="masked language modelling with SpanBERT's span boundary objective",
        held_out=", with the same 15% masked in spans. The loss is the sum of the masked-LM and the boundary loss",
    )

    def objective(self, pretrained: Pretrained, data: Corpus) -> SpanBert:
        masking = self.masking(pretrained.tokenizer, data)
        return SpanBert(pretrained.model, pretrained.tokenizer, seed=self.settings.seed, **masking)

    def describe(self) -> str:
        return f"{super().describe()}, also predicted from their boundaries"


METHOD = SpanBertMethod
