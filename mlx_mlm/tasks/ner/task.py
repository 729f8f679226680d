"""Training a tagger: a tag for each word, learned at its first token. Long texts are read in windows."""

import functools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.files import File, Notes, listing, printable
from mlx_mlm.data.labelled.examples import Example, Labelled, Taken
from mlx_mlm.data.labelled.reading import Item
from mlx_mlm.inference.inputs import Input, Texts
from mlx_mlm.inference.settings import InputSettings
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Batch, Draw, Objective
from mlx_mlm.objectives.pooling import noise_of, row_inputs
from mlx_mlm.ops.layout import Selection
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.tasks.base import Finetuning, Wording
from mlx_mlm.tasks.label_names import LabelNames
from mlx_mlm.tasks.ner import NerSettings
from mlx_mlm.tasks.ner.conll import OUTSIDE, spans_of, tags_of
from mlx_mlm.tasks.ner.prediction import Tagged, find_entities, tag_scores, texts_to_tag
from mlx_mlm.tasks.ner.windows import encode_words, windows, with_leading_space
from mlx_mlm.tasks.ner.words import TaggerPreprocessing

logger = logging.getLogger(__name__)


class Target(NamedTuple):
    """The words that one window tags. ``start`` is the first one's number in its ``sentence``.

    The data's fingerprint hashes this class's name and fields: keep them.
    """

    sentence: int
    start: int
    places: list[int]
    tags: list[int]


class Arrays(NamedTuple):
    inputs: Inputs
    tags: mx.array  # for each token that is computed; -1 if it begins no word


def entity_metrics(predicted: Sequence[str], expected: Sequence[str]) -> dict[str, float]:
    """An entity is right if its type and both its ends are. As in seqeval, 0 out of 0 is 0."""
    ours = set(spans_of(predicted))
    theirs = set(spans_of(expected))
    right = len(ours & theirs)
    return {
        "f1": 2 * right / max(1, len(ours) + len(theirs)),
        "precision": right / max(1, len(ours)),
        "recall": right / max(1, len(theirs)),
    }


class Tagging(Objective):
    """Cross-entropy, as a mean over words. Evaluation puts each sentence together again from its windows.

    The last layer computes only the first pieces of words, which are about ``share`` of all tokens.
    """

    selection_metrics = ("f1",)

    def __init__(self, model: MaskedLM, labels: Sequence[str], share: float, label_smoothing: float = 0.0) -> None:
        super().__init__(model)
        self.labels, self.share, self.label_smoothing = labels, share, label_smoothing
        self.weights = {"words": 1.0}

    def batch(self, rows: Taken, draw: Draw | None) -> Batch:
        targets = [example.target for example in rows.examples]
        tags = np.full(rows.row.ids.size, -1, np.int32)
        for start, target in zip(rows.row.starts, targets, strict=True):
            tags[start:][target.places] = target.tags
        inputs = row_inputs(self.encoder, rows.row, noise_of(rows, draw))
        firsts = tags >= 0
        # The slots depend on the row's length alone. The rare row with more words is computed whole.
        words = int(firsts.sum())
        slots = 8 * math.ceil((self.share * len(tags) + math.sqrt(len(tags))) / 8)
        if words <= slots < len(tags):
            inputs = inputs._replace(selection=Selection.of(firsts[None], slots, slots))
            tags = np.pad(tags[firsts], (0, slots - words), constant_values=-1)
        arrays = Arrays(inputs, mx.array(tags))
        return Batch(arrays if draw else (arrays, targets), {"words": words}, rows.row.tokens)

    def _loss(self, scores: mx.array, tags: mx.array, smoothing: float) -> mx.array:
        count = len(self.labels)
        wanted = (1 - smoothing) * (tags[:, None] == mx.arange(count)) + smoothing / count
        return ((mx.logsumexp(scores, axis=-1) - (scores * wanted).sum(axis=-1)) * (tags >= 0)).sum()

    def sums(self, arrays: Arrays, *, training: bool) -> dict[str, mx.array]:
        scores = tag_scores(arrays.inputs, self.encoder)
        return {"words": self._loss(scores, arrays.tags, self.label_smoothing if training else 0.0)}

    def _scores_and_loss(self, arrays: Arrays) -> tuple[mx.array, mx.array]:
        scores = tag_scores(arrays.inputs, self.encoder)
        return scores, self._loss(scores, arrays.tags, 0.0)

    def tally(self, batches: Iterable[Batch]) -> tuple[float, list[Any]]:
        """The summed loss; and for each window its sentence and start, and the tags predicted and expected."""
        total, found = 0.0, []
        for batch in batches:
            arrays, targets = batch.arrays
            scores, loss = self.forward(self._scores_and_loss, arrays)
            total += float(loss)
            best = iter(np.array(scores)[np.array(arrays.tags) >= 0].argmax(axis=-1).tolist())
            found += [(each.sentence, each.start, [next(best) for _ in each.tags], each.tags) for each in targets]
        return total, found

    def evaluation(self, tallies: Sequence[Any]) -> dict[str, float]:
        predicted: list[str] = []
        expected: list[str] = []
        words = 0
        for _, start, ours, theirs in sorted(tuple(window) for _, found in tallies for window in found):
            between = [] if start else [OUTSIDE]  # No entity goes on into the next sentence.
            predicted += [*between, *(self.labels[tag] for tag in ours)]
            expected += [*between, *(self.labels[tag] for tag in theirs)]
            words += len(theirs)
        return {"loss": sum(total for total, _ in tallies) / words, **entity_metrics(predicted, expected)}


_MIN_WINDOW = 64


class Ner(Finetuning[NerSettings]):
    """Each window of a long sentence is an example of its own, so that every batch fits the memory plan."""

    wording = Wording(
        name="fine-tuning as a tagger of named entities",
        pipeline_tag="token-classification",
        python=(
            "from transformers import pipeline",
            "",
            'tag = pipeline("token-classification", model="path/to/this/folder", aggregation_strategy="first")',
        ),
        command="mlx-mlm predict --model {} 'A text to find entities in.'",
        text="example",
        row="example",
        best="the best held-out F1",
    )

    def starting_model(self) -> Pretrained:
        types = sorted({span.type for item in self.items.given for span in item.value})
        if not types:
            raise MlxMlmError("The training data has no entities. Check --label-field.")
        pretrained = self.load((OUTSIDE, *(f"{place}-{kind}" for kind in types for place in "BI")))
        return _with_word_tokenizer(pretrained)

    def trained_model(self) -> Pretrained:
        return _with_word_tokenizer(super().trained_model())

    def resolved(self, pretrained: Pretrained) -> NerSettings:
        self.labels = {label: index for index, label in enumerate(pretrained.labels)}
        self.types = [label[2:] for label in self.labels if label[:2] == "B-" and f"I{label[1:]}" in self.labels]
        return self.settings

    def read(self, pretrained: Pretrained) -> Labelled:
        assert self.settings.max_seq_length
        data = super().read(pretrained)
        # A tagger does worse on longer text than it has seen.
        longest = max(data.train.length, data.valid.length if data.valid else 0, _MIN_WINDOW)
        preprocessing = TaggerPreprocessing.learned(
            [item.texts for item in self.items.given], min(longest, self.settings.max_seq_length)
        )
        pretrained.config_keys |= preprocessing.as_keys()
        return data

    def examples(self, pretrained: Pretrained, items: Sequence[Item], *, training: bool) -> list[Example]:
        items = self._with_own_types(items)
        length, examples, long = self.settings.max_seq_length, [], 0
        assert length
        for number, text in enumerate(encode_words(pretrained.tokenizer, [item.texts for item in items])):
            tags = self._tags(items[number])
            parts = list(windows(pretrained.tokenizer, text, length))
            if len(parts) > 1:
                long += 1
            for piece, words, places in parts:
                examples.append(Example((piece,), Target(number, words.start, places.tolist(), tags[words])))
        if long:
            texts = counted(long, "training text" if training else "held-out text")
            made = counted(len(examples) - len(items) + long, "example")
            logger.info("Read in overlapping windows of %s tokens: %s, as %s.", f"{length:,}", texts, made)
        if not training and not any(item.value for item in items):
            logger.warning("The held-out examples have no entities, so their F1 is 0. Give other --valid-data.")
        return examples

    def _with_own_types(self, items: Sequence[Item]) -> list[Item]:
        """The items, with each type spelled as the model spells it."""
        own = functools.cache(LabelNames(self.types).own_spelling)
        return [item._replace(value=[span._replace(type=own(span.type)) for span in item.value]) for item in items]

    def _tags(self, item: Item) -> list[int]:
        if unseen := next((span for span in item.value if span.type not in self.types), None):
            known = listing([printable(kind, 40) for kind in self.types], limit=20)
            raise item.file.error(
                unseen.line,
                f'the type "{printable(unseen.type, 60)}" is not in the training data, whose types are {known}. '
                "Correct the tag, or add training examples of it.",
            )
        return [self.labels[tag] for tag in tags_of(item.value, len(item.texts))]

    def objective(self, pretrained: Pretrained, data: Labelled) -> Objective:
        words = sum(len(example.target.tags) for example in data.train.examples)
        share = words / sum(len(example.pieces[0].ids) for example in data.train.examples)
        return Tagging(pretrained.model, data.labels, share, self.settings.label_smoothing)

    def describe(self) -> str:
        return f"finding {counted(len(self.types), 'type')} of entity"

    @classmethod
    def read_inputs(cls, file: File, notes: Notes, settings: InputSettings) -> Iterator[Input]:
        return texts_to_tag(file, notes, settings)

    @classmethod
    def predict(cls, pretrained: Pretrained, inputs: Iterable[Texts], settings: InputSettings) -> Iterator[Tagged]:
        return find_entities(pretrained, inputs, settings)


def _with_word_tokenizer(pretrained: Pretrained) -> Pretrained:
    pretrained.tokenizer = with_leading_space(pretrained.tokenizer)
    return pretrained
