"""Training an embedder, so that related texts get similar vectors."""

import dataclasses
import functools
import logging
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.labelled.examples import Example, Labelled, PromptedEncoder, Taken
from mlx_mlm.data.labelled.reading import Item
from mlx_mlm.models.layers import Linear, MaskedLM, initialize
from mlx_mlm.objectives.base import Batch, Draw, Joint, Objective, Pass
from mlx_mlm.objectives.metrics import correlations, retrieval
from mlx_mlm.objectives.pooling import Vectors, noise_of, slots_for, unit
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.linear import linear
from mlx_mlm.pretrained.loading import Pretrained, config_of
from mlx_mlm.pretrained.sentence_files import recipe_files, replace_files
from mlx_mlm.pretrained.settings import Recipe
from mlx_mlm.tasks.base import Finetuning, Wording
from mlx_mlm.tasks.embed import EmbedderSettings
from mlx_mlm.tasks.embed.reading import LOSSES, SCORED, Target, common_shape, loss_for, shape_of

if TYPE_CHECKING:
    from mlx_mlm.tasks.search import SearchTuningSettings

logger = logging.getLogger(__name__)

ABSENT = -1


class Arrays(NamedTuple):
    """An example's texts are its anchor, its positive and its hard negatives; or the two of a scored pair."""

    vectors: Vectors
    slots: mx.array  # (examples, texts): where each text's vector is
    texts: mx.array  # (examples, texts): a number for each distinct text, or ABSENT
    scores: mx.array  # (examples,)


class Embedding(Objective):
    """The held-out data decides the metrics, not the training loss. An example has at most ``max_texts`` texts."""

    selection_metrics: tuple[str, ...] = ("spearman", "mrr")
    sizes: tuple[int, ...] = ()  # Matryoshka: the shorter widths at which the loss is taken too

    def __init__(
        self, model: MaskedLM, recipe: Recipe, max_texts: int, temperature: float, projection: Linear | None = None
    ) -> None:
        super().__init__(model, projection)
        self.recipe, self.max_texts, self.temperature = recipe, max_texts, temperature
        self.weights = {"examples": 1.0}

    def batch(self, rows: Taken, draw: Draw | None) -> Batch:
        targets: list[Target] = [example.target for example in rows.examples]
        skipped = np.array([count for target in targets for count in target.skipped], int)
        counts = {"examples": len(targets)}
        if draw is None:
            # Without dropout, both copies of a text would have the same vector.
            fixed = Draw(0, np.zeros((rows.size, 1), int)) if targets[0].twins else None
            vectors = Vectors.of(
                self.encoder, rows.row, self.recipe, skipped, slots_for(rows.row), noise_of(rows, fixed)
            )
            return Batch((vectors, targets), counts, rows.row.tokens)
        texts = np.full((rows.size, self.max_texts), ABSENT, np.int32)
        scores = np.zeros(rows.size, np.float32)
        for index, target in enumerate(targets):
            texts[index, : len(target.texts)] = target.texts
            scores[index] = target.score or 0
        slots = np.maximum(0, np.cumsum(texts != ABSENT) - 1).astype(np.int32).reshape(texts.shape)
        vectors = Vectors.of(self.encoder, rows.row, self.recipe, skipped, texts.size, noise_of(rows, draw))
        return Batch(Arrays(vectors, *map(mx.array, (slots, texts, scores))), counts, rows.row.tokens)

    def directions(self, arrays: Arrays) -> mx.array:
        """Vectors of length 1, (examples, texts, width)."""
        vectors = arrays.vectors(self.encoder, self.recipe)
        if self.extras is not None:
            vectors = mx.tanh(self.extras(vectors).astype(mx.float32))
        return gather(unit(vectors), arrays.slots.flatten()).reshape(*arrays.slots.shape, -1)

    def mean_over_sizes(self, loss: Callable[[mx.array], mx.array], directions: mx.array) -> mx.array:
        """The mean of ``loss`` for the whole vectors and for each shorter width, all at length 1."""
        shorter = (loss(unit(directions[..., :size])) for size in self.sizes)
        return sum(shorter, loss(directions)) / (1 + len(self.sizes))

    def passes(self, arrays: Arrays) -> list[Pass]:
        return [Pass.of(self.encoder, arrays.vectors.inputs)]

    def held_out_vectors(self, vectors: Vectors) -> mx.array:
        return unit(vectors(self.encoder, self.recipe))

    def tally(self, batches: Iterable[Batch]) -> list[tuple[Target, Any]]:
        """Each example's target; with a scored pair's cosine at each width, or else its vectors in base64."""
        found = []
        for batch in batches:
            vectors, targets = batch.arrays
            ends = np.cumsum([len(target.texts) for target in targets])
            per_example = np.split(np.array(self.forward(self.held_out_vectors, vectors))[: ends[-1]], ends[:-1])
            found += [
                (target, b64encode(each.data).decode() if target.score is None else self._cosines(each))
                for target, each in zip(targets, per_example, strict=True)
            ]
        return found

    def _at_each_width(self, vectors: np.ndarray) -> Iterator[np.ndarray]:
        """``vectors``, which have length 1, and then their shorter forms at length 1."""
        yield vectors
        for size in self.sizes:
            yield vectors[:, :size] / np.maximum(np.linalg.norm(vectors[:, :size], axis=1, keepdims=True), 1e-12)

    def _cosines(self, pair: np.ndarray) -> list[float]:
        return [float(first @ second) for first, second in self._at_each_width(pair)]

    def evaluation(self, tallies: Sequence[Any]) -> dict[str, float]:
        """The metrics of the whole vectors; and for each shorter width, one such as ``mrr_64``."""
        targets = [Target(*target) for tally in tallies for target, _ in tally]
        results = [result for tally in tallies for _, result in tally]
        if targets[0].score is not None:
            scores = np.array([target.score for target in targets])
            whole, *shorter = (
                {"loss": float(np.mean((cosines - scores) ** 2)), **correlations(cosines, scores)}
                for cosines in np.array(results).T
            )
        else:
            width = self.recipe.width(self.encoder.config.hidden_size)
            vectors = np.frombuffer(b"".join(map(b64decode, results)), np.float32).reshape(-1, width)
            texts = [target.texts for target in targets]
            whole, *shorter = (retrieval(texts, each, self.temperature) for each in self._at_each_width(vectors))
        for size, metrics in zip(self.sizes, shorter, strict=True):
            whole |= {f"{name}_{size}": metrics[name] for name in self.selection_metrics if name in metrics}
        return whole


class Cosine(Embedding):
    """The squared difference between a pair's cosine and its score."""

    def sums(self, arrays: Arrays, *, training: bool) -> dict[str, mx.array]:
        def loss(vectors: mx.array) -> mx.array:
            errors = (vectors[:, 0] * vectors[:, 1]).sum(axis=-1) - arrays.scores
            return (mx.square(errors) * (arrays.texts[:, 0] != ABSENT)).sum()

        return {"examples": self.mean_over_sizes(loss, self.directions(arrays))}


class Contrastive(Embedding, Joint):
    """Each anchor picks its positive from the positives and hard negatives of the whole step."""

    label_smoothing = 0.0

    def features(self, arrays: Arrays) -> tuple[mx.array, mx.array]:
        return self.directions(arrays), arrays.texts

    def joint_sums(self, values: mx.array, labels: mx.array) -> dict[str, mx.array]:
        def loss(vectors: mx.array) -> mx.array:
            return contrastive_loss(vectors, labels, self.temperature, self.label_smoothing)

        return {"examples": self.mean_over_sizes(loss, values)}


def contrastive_loss(vectors: mx.array, texts: mx.array, temperature: float, smoothing: float = 0.0) -> mx.array:
    """The summed cross-entropy for unit ``vectors`` (examples, texts, width), numbered by ``texts``.

    Neither a copy of an anchor, nor a text that the step pairs with that anchor, counts as its negative.
    """
    count, max_texts, width = vectors.shape
    anchors = texts[:, :1]
    candidates = texts[:, 1:].flatten()
    is_positive = mx.arange(count)[:, None] * (max_texts - 1) == mx.arange(candidates.size)
    paired = linear((anchors == anchors.T).astype(mx.float32), (candidates[:, None] == texts[:, 1]).astype(mx.float32))
    allowed = is_positive | ((paired == 0) & (candidates != anchors) & (candidates != ABSENT))
    logits = linear(vectors[:, 0] / temperature, vectors[:, 1:].reshape(-1, width))
    target_probabilities = (1 - smoothing) * is_positive + smoothing * allowed / allowed.sum(axis=1, keepdims=True)
    losses = mx.logsumexp(mx.where(allowed, logits, -mx.inf), axis=1) - (logits * target_probabilities).sum(axis=1)
    return (losses * (anchors[:, 0] != ABSENT)).sum()


SIMCSE_DROPOUT = 0.1  # the paper's
_DESCRIPTIONS = {
    "simcse": "telling texts apart under dropout (SimCSE)",
    "contrastive": "finding each anchor's positive",
    "cosine": "fitting cosines to scores",
}
_ONLY_FOR = {"temperature": ("contrastive", "simcse")} | dict.fromkeys(
    ("hard_negatives", "query_prompt", "document_prompt"), ("contrastive",)
)
_MATRICES = 8  # similarity matrices (anchors, candidates) that the contrastive loss and its gradient hold at once


def recipe_to_train(pretrained: Pretrained, settings: "EmbedderSettings | SearchTuningSettings", length: int) -> Recipe:
    """The model's recipe as the flags change it. ``length`` is --max-seq-length, or its default."""
    own = pretrained.recipe or Recipe(normalize=True)
    given = {"default": settings.prompt, "query": settings.query_prompt, "document": settings.document_prompt}
    # --prompt is for every text, so it replaces the model's own prompts for queries and documents.
    prompts = own.prompts if settings.prompt is None else dict.fromkeys([*own.prompts, *given], settings.prompt)
    changed = settings.applied_to(own, pretrained.config.hidden_size)
    if changed.normalize_cut:
        logger.warning(
            "The result's vectors are cut after they are normalised, as in sentence-transformers. "
            "For length 1, give --normalize to `mlx-mlm embed` too."
        )
    return dataclasses.replace(
        changed,
        max_seq_length=(None if settings.max_seq_length else own.max_seq_length) or length,
        prompts=prompts | {name: text for name, text in given.items() if text is not None},
        default_prompt_name=own.default_prompt_name if settings.prompt is None else "default",
        similarity_fn_name="cosine",
    )


class Embed(Finetuning[EmbedderSettings]):
    sizes: tuple[int, ...] = ()  # see Embedding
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

    @functools.cached_property
    def loss(self) -> str:
        loss = loss_for(self.items.given, self.settings.loss)
        if loss == "cosine" and self.settings.label_smoothing:
            raise MlxMlmError("--label-smoothing is for the contrastive losses, not for scores. Leave it out.")
        return loss

    def starting_model(self) -> Pretrained:
        settings = self.settings
        is_simcse = self.loss == "simcse"
        config = config_of(settings.origin)[0]
        if is_simcse and settings.dropout == 0:
            raise MlxMlmError("SimCSE learns from dropout alone, which --dropout 0 turns off. Leave that out.")
        for name, losses in _ONLY_FOR.items():
            if self.loss not in losses and getattr(settings, name) != getattr(EmbedderSettings, name):
                logger.warning("--%s plays no part in training with the loss %s.", name.replace("_", "-"), self.loss)
        rates = [value for name, value in dataclasses.asdict(config).items() if "dropout" in name]
        if is_simcse and settings.dropout is None and not any(rates):
            logger.info("%s has no dropout, which SimCSE needs, so it gets %g.", settings.model, SIMCSE_DROPOUT)
            self.settings = dataclasses.replace(settings, dropout=SIMCSE_DROPOUT)
        pretrained = self.load()
        _ = pretrained.recipe  # It loads any Dense modules, which are trained too.
        return pretrained

    def resolved(self, pretrained: Pretrained) -> EmbedderSettings:
        """Checkpoints do not store the pooling recipe, so ``resume_state`` does."""
        if "recipe" not in self.resume_state:
            self.resume_state["recipe"] = dataclasses.asdict(
                recipe_to_train(pretrained, self.settings, self.row_length(pretrained))
            )
        self.recipe = pretrained.recipe = Recipe(**self.resume_state["recipe"])
        self.sizes = self._sizes(self.recipe.width(pretrained.config.hidden_size))
        return dataclasses.replace(self.settings, max_seq_length=self.recipe.max_seq_length)

    def _sizes(self, width: int) -> tuple[int, ...]:
        """The widths of --matryoshka that are below the whole one."""
        sizes = [int(size) for size in self.settings.matryoshka.split(",")] if self.settings.matryoshka else []
        if sizes and max(sizes) > width:
            raise MlxMlmError(f"--matryoshka has the width {max(sizes)}, and the vectors have {width}. Leave it out.")
        return tuple(size for size in sizes if size < width)

    def examples(self, pretrained: Pretrained, items: Sequence[Item], *, training: bool) -> list[Example]:
        loss = self.loss if training else LOSSES[common_shape(items)]
        groups = self._texts(items, loss)
        recipe = self.recipe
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
        """The texts of each example. The data may have been made for another loss."""
        if loss == "simcse":
            return [(text, text) for item in items for text in item.texts]
        if loss == "contrastive" and shape_of(items[0]) == SCORED:
            threshold = max(item.value for item in items) / 2
            if not (items := [item for item in items if item.value > threshold]):
                raise MlxMlmError("No pair has a score above 0, so none is a positive. Check --label-field.")
            logger.info("The positives are the %s scored above %g.", counted(len(items), "pair"), threshold)
        max_negatives = self.settings.hard_negatives
        if truncated := sum(len(item.texts) - 2 > max_negatives for item in items):
            logger.info(
                "--hard-negatives %s leaves out some negatives of %s.", max_negatives, counted(truncated, "example")
            )
        return [item.texts[: 2 + max_negatives] for item in items]

    def _scores(self, items: Sequence[Item]) -> Sequence[float | None]:
        """The scores, divided by the largest unless they are already between -1 and 1."""
        known = [item for item in self.items.given if item.value is not None] or items
        scale = max(1.0, *(abs(item.value) for item in known))
        return [item.value / scale for item in items]

    def objective(self, pretrained: Pretrained, data: Labelled) -> Objective:
        settings, recipe, config = self.settings, self.recipe, pretrained.config
        max_texts = max(len(example.pieces) for example in data.train.examples)
        if self.loss == "cosine":
            cosine = Cosine(pretrained.model, recipe, max_texts, settings.temperature)
            cosine.sizes = self.sizes
            return cosine
        count = min(settings.batch_size, len(data.train))
        if count * (max_texts - 1) < 2:
            advice = "Raise --batch-size" if len(data.train) > 1 else "Give more examples"
            raise MlxMlmError(f"A step of one example has no negatives to learn from. {advice}.")
        projection = None
        if self.loss == "simcse" and recipe.pooling == ["cls"] and not self.sizes:  # It would mix all the numbers.
            width = recipe.width(config.hidden_size)
            projection = Linear(width, width, bias=True, std=config.initializer_range)
            initialize(projection, settings.seed)
        objective = Contrastive(pretrained.model, recipe, max_texts, settings.temperature, projection)
        objective.label_smoothing = settings.label_smoothing
        objective.sizes = self.sizes
        matrices = _MATRICES * (1 + len(self.sizes))
        objective.other_memory["similarities"] = 4 * matrices * count * count * (max_texts - 1)
        return objective

    def describe(self) -> str:
        shorter = f", also at the widths {', '.join(map(str, self.sizes))}" if self.sizes else ""
        return _DESCRIPTIONS[self.loss] + shorter

    def save_beside(self, pretrained: Pretrained, objective: Objective, folder: Path) -> None:
        replace_files(folder, recipe_files(self.recipe, pretrained.config.hidden_size))
