"""Causal language modelling with an encoder: for a whole run, or before masked language modelling."""

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.corpus import Corpus
from mlx_mlm.objectives.base import Objective
from mlx_mlm.objectives.causal import CausalLanguageModelling, CausalThenMasked
from mlx_mlm.pretrained.generation_kind import CAUSAL, CAUSAL_CLASSES, GenerationKind
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.tasks.base import Wording
from mlx_mlm.tasks.mlm import MaskedLMTask
from mlx_mlm.tasks.train_settings import TrainSettings

_WITHOUT_A_CLASS = (
    "import mlx_mlm",
    "",
    "# transformers has no causal class for this architecture, and would let each token see the later ones.",
    'print(mlx_mlm.load("path/to/this/folder").generate("The start of a text")[0].text)',
)


class CausalTask(MaskedLMTask):
    fills_masks = False
    wording = Wording(
        name="causal language modelling",
        pipeline_tag="text-generation",
        python=(
            "from transformers import AutoModelForCausalLM, AutoTokenizer",
            "",
            'tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")',
            'model = AutoModelForCausalLM.from_pretrained("path/to/this/folder")',
            'prompt = tokenizer("The start of a text", return_tensors="pt").input_ids[:, :-1]  # without its end',
            "written = model.generate(prompt, max_new_tokens=20, eos_token_id=tokenizer.sep_token_id)",
            "print(tokenizer.decode(written[0]))",
        ),
        command="mlx-mlm generate --model {} 'The start of a text'",
        held_out=", each predicted from those before it",
        no_targets="No step had a token to predict. Give more text.",
        no_evaluation="The held-out text has no token to predict, so there is no evaluation.",
    )

    def __init__(self, settings: TrainSettings, masker: object = None) -> None:
        if masker is not None:
            raise MlxMlmError("--objective causal masks nothing, so it takes no masker=. Leave it out.")
        super().__init__(settings)

    def resolved(self, pretrained: Pretrained) -> TrainSettings:
        if pretrained.config.model_type not in CAUSAL_CLASSES:
            self.wording = self.wording._replace(python=_WITHOUT_A_CLASS, library="mlx")
        return self.settings

    def generation_kind(self, pretrained: Pretrained) -> GenerationKind:
        return GenerationKind(CAUSAL)

    def objective(self, pretrained: Pretrained, data: Corpus) -> Objective:
        smoothing = self.settings.label_smoothing
        return CausalLanguageModelling(pretrained.model, pretrained.tokenizer, label_smoothing=smoothing)

    def describe(self) -> str:
        return "predicting each next token"


class CausalThenMaskedTask(MaskedLMTask):
    wording = MaskedLMTask.wording._replace(name="causal and then masked language modelling")

    def objective(self, pretrained: Pretrained, data: Corpus) -> Objective:
        assert self.settings.causal_share
        masking = self.masking(pretrained.tokenizer, data)
        return CausalThenMasked(pretrained.model, pretrained.tokenizer, share=self.settings.causal_share, **masking)

    def describe(self) -> str:
        assert self.settings.causal_share
        share = f"{100 * self.settings.causal_share:.3g}%"
        return f"predicting each next token for {share} of the run, then {super().describe()}"
