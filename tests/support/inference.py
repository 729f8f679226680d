"""Each job of inference as a function from a loaded model to numbers, for tests that hold for them all."""

import functools
import json

import numpy as np

import mlx_mlm
from tests.support.checkpoints import copy
from tests.support.corpus import lines

TEXTS = [line[:50] for line in lines(7)]
WORDS = ["cat", "dog", "park"]


def with_head(source, folder, kind):
    """``source`` with a new head of transformers' ``kind``, and three labels."""
    import torch
    import transformers

    torch.manual_seed(0)
    labels = dict(enumerate(["B-ONE", "B-TWO", "B-THREE"]))
    getattr(transformers, kind).from_pretrained(source, id2label=labels, initializer_range=0.2).save_pretrained(
        copy(source, folder)
    )
    return folder


def _fill_mask(texts, **options):
    masked = [f"{text} The [MASK] sat." for text in texts]
    results = mlx_mlm.fill_mask(masked, targets=WORDS, **options)
    return [np.log(fill.score) for each in results for fill in sorted(each.masks[0], key=lambda fill: fill.token)]


def _score(texts, **options):
    return [result.score / result.tokens for result in mlx_mlm.score(texts[::5], **options)]


def _classify(texts, **options):
    return [
        [each.scores[label] for label in sorted(each.scores)] for each in mlx_mlm.predict(texts, top_k=3, **options)
    ]


def _tag(texts, **options):
    return [entity.score for each in mlx_mlm.predict(texts, **options) for entity in each.entities]


class Jobs:
    """``run(name, model)`` gives float64 numbers. ``load(name)`` gives a fresh model that suits that job."""

    NAMES = ("embed", "fill-mask", "score", "aula", "eval", "classify", "tag")  # "eval-task" takes only a folder

    def __init__(self, source, root):
        self.source, self.root = source, root
        (root / "text.txt").write_text("\n".join(lines(9)))
        labelled = [{"text": text, "label": ("B-ONE", "B-TWO")[n % 2]} for n, text in enumerate(TEXTS)]
        (root / "labelled.jsonl").write_text("\n".join(map(json.dumps, labelled)))

    def folder(self, name):
        head = {"classify": "Sequence", "eval-task": "Sequence", "tag": "Token"}.get(name)
        if head and not (self.root / head).exists():
            with_head(self.source, self.root / head, f"AutoModelFor{head}Classification")
        return self.root / head if head else self.source

    def load(self, name):
        return mlx_mlm.load_finetuned(self.folder(name))

    def run(self, name, model, texts=TEXTS, **options):
        if name == "eval":
            return np.array(mlx_mlm.evaluate(self.root / "text.txt", model=model, max_seq_length=32, **options).loss)
        if name == "eval-task":
            return np.array(mlx_mlm.evaluate_task(self.root / "labelled.jsonl", model=model, **options)["loss"])
        functions = {"embed": mlx_mlm.embed, "fill-mask": _fill_mask, "score": _score, "classify": _classify}
        functions |= {"tag": _tag, "aula": functools.partial(_score, method="aula")}
        return np.array(functions[name](texts, model=model, **options), np.float64)
