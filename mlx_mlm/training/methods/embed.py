"""``finetune embed``."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.labelled.examples import Example, Labelled
from mlx_mlm.data.labelled.prompts import PromptedEncoder
from mlx_mlm.data.labelled.reading import Item
from mlx_mlm.data.labelled.similarities import PAIR, SCORED, SINGLE, Target, shape_of, similar_texts
from mlx_mlm.data.readers.files import File, Notes
from mlx_mlm.models.layers import Linear, initialize
from mlx_mlm.objectives.base import Objective
from mlx_mlm.objectives.embedding import Contrastive, Cosine
from mlx_mlm.pretrained.families.base import ENCODER
from mlx_mlm.pretrained.loading import Pretrained, config_of
from mlx_mlm.pretrained.sentence_files import SentenceFiles, recipe_files, replace_files
from mlx_mlm.pretrained.settings import Recipe
from mlx_mlm.training.methods.base import Wording
from mlx_mlm.training.methods.finetuning import Finetuning
from mlx_mlm.training.settings.tasks.embed import EmbedderSettings

logger = logging.getLogger(__name__)

SIMCSE_DROPOUT = 0.1  # the paper's
_LOSSES = {SINGLE: "simcse", PAIR: "contrastive", SCORED: "cosine"}
_DESCRIPTIONS = {
    "simcse": "telling texts apart under dropout (SimCSE)",
    "contrastive": "finding each anchor's positive",
    "cosine": "fitting cosines to scores",
}
_ONLY_FOR = {"temperature": ("contrastive", "simcse")} | dict.fromkeys(
    ("hard_negatives", "query_prompt", "document_prompt"), ("contrastive",)
)
_MATRICES = 8  # of every anchor against every candidate, that the contrastive loss and its gradient hold at once


class Embed(Finetuning[EmbedderSettings]):
    head = ENCODER
    wording = Wording(
        name="fine-tuning as an embedder",
        pipeline_tag="sentence-similarity",
        python=(
            "from sentence_transformers import SentenceTransformer",
            "",
            'model = SentenceTransformer("path/to/this/folder")',
        ),
        command="mlx-mlm embed --model {} 'A text to embed.'",
        library="sentence-transformers",
        text="example",
        row="example",
        best="the best held-out score",
    )

    def read_file(self, file: File, notes: Notes) -> Iterable[Item]:
        return similar_texts(file, notes, self.settings)

    def read_held_out(self, file: File, notes: Notes) -> Iterable[Item]:
        return similar_texts(file, notes, self.settings, held_out=True)

    def group(self, item: Item) -> object:
        return item.texts if shape_of(item) == SCORED else item.texts[0]

    @functools.cached_property
    def loss(self) -> str:
        settings, first = self.settings, self.items.given[0]
        loss = settings.loss or _LOSSES[_shape(self.items.given)]
        if loss == "cosine":
            if _shape(self.items.given) != SCORED:
                raise first.error("--loss cosine needs scores, and this row has none. Name them with --label-field.")
            if len({item.value for item in self.items.given}) < 2:
                raise MlxMlmError("Every pair has the same score. If all belong together, give --loss contrastive.")
            if settings.label_smoothing:
                raise MlxMlmError("--label-smoothing is for the contrastive losses, not for scores. Leave it out.")
        if loss == "contrastive" and _shape(self.items.given) == SINGLE:
            raise first.error("--loss contrastive needs pairs, and this is a single text. Leave it out.")
        return loss

    def starting_model(self) -> Pretrained:
        settings, twins = self.settings, self.loss == "simcse"
        config = config_of(settings.model)[0]
        if twins and settings.dropout == 0:
            raise MlxMlmError("SimCSE learns from dropout alone, which --dropout 0 turns off. Leave that out.")
        for name, losses in _ONLY_FOR.items():
            if self.loss not in losses and getattr(settings, name) != getattr(EmbedderSettings, name):
                logger.warning("--%s plays no part in training with the loss %s.", name.replace("_", "-"), self.loss)
        rates = [value for name, value in dataclasses.asdict(config).items() if "dropout" in name]
        if twins and settings.dropout is None and not any(rates):
            logger.info("%s has no dropout, which SimCSE needs, so it gets %g.", settings.model, SIMCSE_DROPOUT)
            self.settings = dataclasses.replace(settings, dropout=SIMCSE_DROPOUT)
        return self.load()

    def resolved(self, pretrained: Pretrained) -> EmbedderSettings:
        """A checkpoint has no recipe, so the memo keeps it."""
        if "recipe" not in self.memo:
            self.memo["recipe"] = dataclasses.asdict(self._recipe(pretrained))
        self.recipe = Recipe(**self.memo["recipe"])
        return dataclasses.replace(self.settings, max_seq_length=self.recipe.max_seq_length)

    def _recipe(self, pretrained: Pretrained) -> Recipe:
        settings, limit = self.settings, pretrained.config.max_length
        own = SentenceFiles(pretrained.name, pretrained.folder).recipe(limit) or Recipe(normalize=True)
        given = {"default": settings.prompt, "query": settings.query_prompt, "document": settings.document_prompt}
        # --prompt is for every text, so the model's own prompts for queries and documents give way to it.
        prompts = own.prompts if settings.prompt is None else dict.fromkeys([*own.prompts, *given], settings.prompt)
        return dataclasses.replace(
            settings.applied_to(own),
            max_seq_length=(None if settings.max_seq_length else own.max_seq_length) or settings.row_length(limit),
            prompts=prompts | {name: text for name, text in given.items() if text is not None},
            default_prompt_name=own.default_prompt_name if settings.prompt is None else "default",
            similarity_fn_name="cosine",
        )

    def examples(self, pretrained: Pretrained, items: Sequence[Item], *, training: bool) -> list[Example]:
        loss = self.loss if training else _LOSSES[_shape(items)]
        groups, recipe = self._texts(items, loss), self.recipe
        prompts = [recipe.prompt()] * 2
        if loss == "contrastive":
            prompts = [recipe.prompt("query"), recipe.prompt("document", "passage", "corpus")]
        encode = PromptedEncoder(pretrained.tokenizer, recipe)
        skipped = [encode.skipped(prompt) for prompt in prompts]
        pieces = {}
        for prompt in dict.fromkeys(prompts):
            own = list({text: 0 for texts in groups for n, text in enumerate(texts) if prompts[n > 0] == prompt})
            pieces[prompt] = dict(zip(own, encode(own, prompt), strict=True))
        encode.warn()
        scores = self._scores(items) if loss == "cosine" else [None] * len(groups)
        numbers: dict[bytes, int] = {}
        examples = []
        for texts, score in zip(groups, scores, strict=True):
            found = tuple(pieces[prompts[n > 0]][text] for n, text in enumerate(texts))
            if loss == "simcse" and found[0].ids.tobytes() in numbers:
                continue
            named = [numbers.setdefault(piece.ids.tobytes(), len(numbers)) for piece in found]
            target = Target(named, [skipped[n > 0] for n in range(len(texts))], score, loss == "simcse")
            examples.append(Example(found, target))
        return examples

    def _texts(self, items: Sequence[Item], loss: str) -> list[tuple[str, ...]]:
        """Those of each example, where the data may have been made for another loss."""
        if loss == "simcse":
            return [(text, text) for item in items for text in item.texts]
        if loss == "contrastive" and shape_of(items[0]) == SCORED:
            least = max(item.value for item in items) / 2
            if not (items := [item for item in items if item.value > least]):
                raise MlxMlmError("No pair has a score above 0, so none is a positive. Check --label-field.")
            logger.info("The positives are the %s scored above %g.", counted(len(items), "pair"), least)
        most = self.settings.hard_negatives
        if more := sum(len(item.texts) - 2 > most for item in items):
            logger.info("--hard-negatives %s leaves out some negatives of %s.", most, counted(more, "example"))
        return [item.texts[: 2 + most] for item in items]

    def _scores(self, items: Sequence[Item]) -> Sequence[float | None]:
        """As shares of the largest, unless they could be cosines already."""
        known = [item for item in self.items.given if item.value is not None] or items
        scale = max(1.0, *(abs(item.value) for item in known))
        return [item.value / scale for item in items]

    def objective(self, pretrained: Pretrained, data: Labelled) -> Objective:
        settings, recipe, config = self.settings, self.recipe, pretrained.config
        most = max(len(example.pieces) for example in data.train.examples)
        if self.loss == "cosine":
            return Cosine(pretrained.model, recipe, most, settings.temperature)
        count = min(settings.batch_size, len(data.train))
        if count * (most - 1) < 2:
            way = "Raise --batch-size" if len(data.train) > 1 else "Give more examples"
            raise MlxMlmError(f"A step of one example has no negatives to learn from. {way}.")
        projection = None
        if self.loss == "simcse" and recipe.pooling == ["cls"]:
            width = recipe.width(config.hidden_size)
            projection = Linear(width, width, bias=True, std=config.initializer_range)
            initialize(projection, settings.seed)
        objective = Contrastive(pretrained.model, recipe, most, settings.temperature, projection)
        objective.label_smoothing = settings.label_smoothing
        objective.held["similarities"] = 4 * _MATRICES * count * count * (most - 1)
        return objective

    def describe(self) -> str:
        return _DESCRIPTIONS[self.loss]

    def save_beside(self, pretrained: Pretrained, objective: Objective, folder: Path) -> None:
        replace_files(folder, recipe_files(self.recipe, pretrained.config.hidden_size))


def _shape(items: Sequence[Item]) -> str:
    shape = shape_of(first := items[0])
    if odd := next((item for item in items if shape_of(item) != shape), None):
        raise odd.error(
            f"this is {shape_of(odd)}, and {first.file.name}, line {first.line}, is {shape}. Give them one shape."
        )
    return shape


METHOD = Embed
