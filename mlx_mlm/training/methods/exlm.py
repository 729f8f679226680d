"""ExLM. Its result is an ordinary masked LM, in which a mask has one state."""

import dataclasses

from mlx_mlm.data.corpus import Corpus
from mlx_mlm.objectives.exlm import ExLM
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.training.methods.masked_lm import MaskedLMMethod
from mlx_mlm.training.settings import TrainSettings

MASK_STATES = 4


class ExLMMethod(MaskedLMMethod):
    wording = MaskedLMMethod.wording._replace(
        name="masked language modelling with expanded mask states (ExLM)",
        held_out=", with the same 15% masked. `loss` and `token_loss` are those of the expanded states; `mlm_loss` and "
        "`accuracy` are this model's, with one state for each mask",
    )

    def resolved(self, pretrained: Pretrained) -> TrainSettings:
        return dataclasses.replace(super().resolved(pretrained), mask_states=self.settings.mask_states or MASK_STATES)

    def objective(self, pretrained: Pretrained, data: Corpus) -> ExLM:
        settings, masking = self.settings, self.masking(pretrained.tokenizer, data)
        assert settings.mask_states
        return ExLM(pretrained.model, pretrained.tokenizer, states=settings.mask_states, seed=settings.seed, **masking)

    def describe(self) -> str:
        return f"{super().describe()}, each mask expanded to {self.settings.mask_states}"


METHOD = ExLMMethod
