"""``finetune embed --teacher``: each text's vector is drawn to the teacher's (Reimers and Gurevych 2020)."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.data.files import File, Notes
from mlx_mlm.data.labelled.columns import text_columns
from mlx_mlm.data.labelled.examples import Example, Labelled, Piece, PromptedEncoder, Taken
from mlx_mlm.data.labelled.reading import Item
from mlx_mlm.inference.embed import embed
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.inputs import Input, Texts, chunks, rows_of, table_inputs
from mlx_mlm.objectives.base import Batch, Draw, Objective, Pass
from mlx_mlm.objectives.pooling import Vectors, slots_for, unit
from mlx_mlm.objectives.soft_targets import SoftTargets
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.settings import Recipe
from mlx_mlm.tasks.embed.reading import Target
from mlx_mlm.tasks.embed.task import Embed, Embedding
from mlx_mlm.tasks.teaching import Student

Prompted = tuple[str, tuple[str, ...]]  # a text, and the names that its prompt may have


class Matching(Embedding):
    """One minus the cosine of a text's vector and the teacher's."""

    def batch(self, rows: Taken, draw: Draw | None) -> Batch:
        batch = super().batch(rows, draw)
        soft = SoftTargets.of(rows.examples, np.arange(rows.size) < len(rows.examples))
        return batch._replace(arrays=(batch.arrays, soft)) if draw else batch

    def passes(self, arrays: Any) -> list[Pass]:
        return super().passes(arrays[0])

    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        inputs, soft = arrays

        def loss(vectors: mx.array) -> mx.array:
            if soft is None:  # The batch is all padding.
                return 0 * vectors.sum()
            cosines = (vectors * unit(soft.targets[:, : vectors.shape[1]])).sum(axis=1)
            return ((1 - cosines) * soft.weights).sum()

        return {"examples": self.mean_over_sizes(loss, self.directions(inputs)[:, 0])}


def at_width(vectors: np.ndarray, width: int) -> np.ndarray:
    """Wider vectors are projected on their main directions, which changes their cosines least. Others get zeros."""
    if vectors.shape[1] <= width:
        return np.pad(vectors, ((0, 0), (0, width - vectors.shape[1])))
    directions = np.linalg.eigh((vectors.T @ vectors).astype(np.float64)).eigenvectors[:, ::-1][:, :width]
    # Each direction has two signs, and every machine must take the same.
    directions = directions * np.sign(directions[np.abs(directions).argmax(axis=0), np.arange(width)])
    return vectors @ directions.astype(np.float32)


def _prompted(items: Sequence[Item]) -> list[Prompted]:
    """The distinct texts. Those of a query and its passages have the prompts for such."""
    found: dict[Prompted, None] = {}
    for item in items:
        is_query = len(item.texts) > 1 and item.value is None
        for place, text in enumerate(item.texts):
            names = ("document", "passage", "corpus") if place else ("query",)
            found[text, names if is_query else ()] = None
    return list(found)


def _pieces(pretrained: Pretrained, recipe: Recipe, texts: Sequence[Prompted]) -> list[tuple[Piece, int]]:
    """Each text's piece, and how many of its tokens the pooling leaves out."""
    encode = PromptedEncoder(pretrained.tokenizer, recipe)
    prompts = {names: recipe.prompt(*names) for _, names in texts}
    skipped = {names: encode.skipped(prompt) for names, prompt in prompts.items()}
    pieces = encode([prompts[names] + text for text, names in texts], "")
    encode.warn()
    return [(piece, skipped[names]) for piece, (_, names) in zip(pieces, texts, strict=True)]


class EmbedStudent(Embed, Student[Any]):
    """With a teacher, each distinct text is an example. Pairs and scores then serve only to evaluate."""

    settings: Any

    @functools.cached_property
    def loss(self) -> str:
        return "contrastive" if self.settings.teacher else super().loss

    @classmethod
    def read_inputs(cls, file: File, notes: Notes, settings: Any) -> Iterator[Input]:
        return table_inputs(file, notes, settings, lambda table: text_columns(table, settings.text_field, None))

    def unlabelled_items(self, file: File, line: int, texts: Texts) -> Iterator[Item]:
        return (Item(file, line, (text,)) for text in texts if text)

    def as_unlabelled(self, item: Item) -> Iterator[Item]:
        return self.unlabelled_items(item.file, item.line, item.texts)

    def examples(self, pretrained: Pretrained, items: Sequence[Item], *, training: bool) -> list[Example]:
        if not (training and self.settings.teacher):
            return super().examples(pretrained, items, training=training)
        pieces = _pieces(pretrained, self.recipe, _prompted(items))
        return [Example((piece,), Target([0], [skipped], None, False)) for piece, skipped in pieces]

    def soft_targets(
        self, teacher: Embed, forward: Forward, items: Sequence[Item], examples: Sequence[Example]
    ) -> Iterator[np.ndarray]:
        for texts in chunks(_prompted(items)):
            pieces, skipped = zip(*_pieces(forward.pretrained, teacher.recipe, texts), strict=True)
            done = 0
            for row in rows_of(pieces, forward.pretrained.tokenizer.pad_id):
                count = len(row.starts)
                own = np.array(skipped[done : done + count])
                arrays = Vectors.of(forward.model, row, teacher.recipe, own, slots_for(row))
                vectors = forward.values(Vectors.__call__, arrays, teacher.recipe)[:count]
                yield from (vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))[:, None]
                done += count

    def training_examples(self, pretrained: Pretrained) -> Sequence[Example]:
        examples = super().training_examples(pretrained)
        if not (lessons := [example.lesson for example in examples if example.lesson]):
            return examples
        width = self.recipe.width(pretrained.config.hidden_size)
        vectors = at_width(np.concatenate([lesson.targets for lesson in lessons]), width)
        return [
            example._replace(lesson=lesson._replace(targets=vector[None]))
            for example, lesson, vector in zip(examples, lessons, vectors, strict=True)
        ]

    def run_over(self, pretrained: Pretrained, items: Sequence[Item]) -> None:
        embed([item.texts[-1] for item in items], model=pretrained)

    def objective(self, pretrained: Pretrained, data: Labelled) -> Objective:
        if not self.settings.teacher:
            return super().objective(pretrained, data)
        objective = Matching(pretrained.model, self.recipe, 1, self.settings.temperature)
        objective.sizes = self.sizes
        return objective

    def describe(self) -> str:
        return "matching the teacher's vectors" if self.settings.teacher else super().describe()
