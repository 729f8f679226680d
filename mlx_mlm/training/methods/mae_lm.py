"""MAE-LM. Its result is an encoder alone: the head reads the decoder's states, and is worth nothing without them."""

import dataclasses

import mlx.core as mx
import mlx.nn as nn

from mlx_mlm.data.corpus import Corpus
from mlx_mlm.models.layers import Linear, MatrixModule
from mlx_mlm.objectives.mae_lm import Decoder, MaeLM
from mlx_mlm.pretrained.families.base import ENCODER, MASKED_LM
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.tasks import build
from mlx_mlm.training.methods.base import Wording
from mlx_mlm.training.methods.masked_lm import MaskedLMMethod
from mlx_mlm.training.settings import TrainSettings

MOST_DECODER_LAYERS = 4  # unless more are asked for


class MaeLMMethod(MaskedLMMethod):
    fills_masks = False
    wording = Wording(
        name="masked autoencoding (MAE-LM)",
        pipeline_tag="feature-extraction",
        python=(
            "from transformers import AutoModel",
            "",
            "# An encoder to fine-tune. It has no masked-LM head, and cannot fill masks.",
            'model = AutoModel.from_pretrained("path/to/this/folder")',
        ),
        command="mlx-mlm finetune classify --model {} --data labelled.csv",
        held_out=", with the same 15% deleted. A decoder restored them, and is not part of this model",
    )
    head: nn.Module | None = None  # the starting model's, for the decoder

    def starting_model(self) -> Pretrained:
        pretrained = super().starting_model()
        self.head = _in_floats(pretrained.model.pop("head"))
        pretrained.task, pretrained.new_head = ENCODER, False
        return pretrained

    def resolved(self, pretrained: Pretrained) -> TrainSettings:
        usual = min(MOST_DECODER_LAYERS, max(1, pretrained.config.num_hidden_layers // 3))
        return dataclasses.replace(super().resolved(pretrained), decoder_layers=self.settings.decoder_layers or usual)

    def objective(self, pretrained: Pretrained, data: Corpus) -> MaeLM:
        settings, model = self.settings, pretrained.model
        assert settings.decoder_layers and settings.max_seq_length
        head = self.head or build(pretrained.config, MASKED_LM, {}).head
        shape = {"layers": settings.decoder_layers, "length": settings.max_seq_length}
        decoder = Decoder(model, head, seed=settings.seed + 2, **shape)
        if settings.lora_rank:
            decoder.decoder.freeze()
        # The loss makes the gradients of the output matrix and its bias together, so the bias alone would cost both.
        if not decoder.decoder.trainable_parameters():
            head.freeze(keys="bias", recurse=False)
        return MaeLM(model, pretrained.tokenizer, decoder, **self.masking(pretrained.tokenizer, data))

    def describe(self) -> str:
        return f"{super().describe()} by deletion, for a {self.settings.decoder_layers}-layer decoder to restore"


def _in_floats(head: nn.Module) -> nn.Module:
    """Without the quantisation or the adapters of the checkpoint that it came from."""
    for module in head.modules():
        if isinstance(module, MatrixModule):
            module.set_matrix(module.merged().astype(mx.float32))
        if isinstance(module, Linear):
            module.set_adapter(None)
    return head


METHOD = MaeLMMethod
