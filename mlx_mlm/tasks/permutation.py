"""XLNet's permutation language modelling, for XLNet and for the encoders that fill masks."""

from mlx_mlm.data.corpus import Corpus
from mlx_mlm.models.config import Ability
from mlx_mlm.objectives.base import Objective
from mlx_mlm.objectives.permutation import PermutationLanguageModelling
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.tasks.mlm import MaskedLMTask
from mlx_mlm.tasks.train_settings import TrainSettings


class PermutationTask(MaskedLMTask):
    wording = MaskedLMTask.wording._replace(
        name="permutation language modelling", held_out=", with the same 15% predicted in the same order"
    )

    def resolved(self, pretrained: Pretrained) -> TrainSettings:
        self.fills_masks = Ability.SCORES_MASKS in pretrained.config.abilities
        if not self.fills_masks:
            self.wording = self.wording._replace(
                pipeline_tag="feature-extraction",
                python=(
                    "from transformers import AutoModel",
                    "",
                    'model = AutoModel.from_pretrained("path/to/this/folder")',
                ),
                command="mlx-mlm embed --model {} 'A sentence.'",
            )
        return super().resolved(pretrained)

    def objective(self, pretrained: Pretrained, data: Corpus) -> Objective:
        masking = self.masking(pretrained.tokenizer, data)
        return PermutationLanguageModelling(pretrained.model, pretrained.tokenizer, **masking)

    def describe(self) -> str:
        return f"{super().describe()}, predicted in a random order"
