"""Training a tagger: a tag for each word, learned at its first token. Long texts are read in windows."""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.common.settings import TAGGER_KEY
from mlx_mlm.common.units import counted
from mlx_mlm.data.files import File, Notes, listing, printable
from mlx_mlm.data.labelled.examples import Example, Examples, Labelled, Taken
from mlx_mlm.data.labelled.reading import Item
from mlx_mlm.data.tagged.tags import OUTSIDE
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.inputs import Input, Texts
from mlx_mlm.inference.settings import InputSettings
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Batch, Draw, Objective
from mlx_mlm.objectives.breakdown import Breakdown
from mlx_mlm.objectives.pooling import noise_of, row_inputs
from mlx_mlm.objectives.soft_targets import SoftTargets
from mlx_mlm.ops.layout import Selection
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.tasks.base import Wording
from mlx_mlm.tasks.classify.task import unknown_to_teacher
from mlx_mlm.tasks.ner import NerSettings
from mlx_mlm.tasks.ner.encoding import Part, Text, TextEncoder
from mlx_mlm.tasks.ner.examples import Annotation, Scheme, inner_cuts, training_bounds, training_words
from mlx_mlm.tasks.ner.prediction import (
    Entity,
    Tagged,
    best_tags,
    entities_of,
    find_entities,
    tag_scores,
    texts_to_tag,
    window_length,
)
from mlx_mlm.tasks.ner.preprocessing import TaggerPreprocessing
from mlx_mlm.tasks.ner.scoring import Compared, entity_breakdown, entity_metrics
from mlx_mlm.tasks.ner.teacher import tag_probabilities
from mlx_mlm.tasks.ner.windows import windows, with_leading_space
from mlx_mlm.tasks.ner.words import Bounds, Splitter, as_bounds, words_at
from mlx_mlm.tasks.teaching import Student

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
    soft: SoftTargets | None = None


HeldOut = Sequence[tuple[Item, list[Bounds]]]  # each text, with the words of its parts


class Tagging(Objective):
    """Cross-entropy, as a mean over words. Evaluation puts each text together again from its windows.

    The last layer computes only the first pieces of words, which are about ``share`` of all tokens.
    """

    selection_metrics = ("f1",)

    def __init__(
        self, model: MaskedLM, scheme: Scheme, held_out: HeldOut, share: float, label_smoothing: float
    ) -> None:
        super().__init__(model)
        self.scheme, self.held_out = scheme, held_out
        self.share, self.label_smoothing = share, label_smoothing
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
        arrays = Arrays(inputs, mx.array(tags), SoftTargets.of(rows.examples, tags >= 0))
        return Batch(arrays if draw else (arrays, targets), {"words": words}, rows.row.tokens)

    def _loss(self, scores: mx.array, arrays: Arrays, smoothing: float) -> mx.array:
        count = len(self.scheme.tags)
        wanted = (1 - smoothing) * (arrays.tags[:, None] == mx.arange(count)) + smoothing / count
        losses = _cross_entropy(scores, wanted)
        if arrays.soft:
            losses = arrays.soft.mixed(losses, scores, _cross_entropy)
        return (losses * (arrays.tags >= 0)).sum()

    def sums(self, arrays: Arrays, *, training: bool) -> dict[str, mx.array]:
        scores = tag_scores(arrays.inputs, self.encoder)
        return {"words": self._loss(scores, arrays, self.label_smoothing if training else 0.0)}

    def _scores_and_loss(self, arrays: Arrays) -> tuple[mx.array, mx.array]:
        scores = tag_scores(arrays.inputs, self.encoder)
        return scores, self._loss(scores, arrays, 0.0)

    def tally(self, batches: Iterable[Batch]) -> tuple[float, list[Any]]:
        """The summed loss; and for each window its sentence and start, and the best tags and their probabilities."""
        total, found = 0.0, []
        for batch in batches:
            arrays, targets = batch.arrays
            scores, loss = self.forward(self._scores_and_loss, arrays)
            total += float(loss)
            best, probs = best_tags(np.array(scores.astype(mx.float32))[np.array(arrays.tags) >= 0])
            ends = itertools.accumulate(len(each.tags) for each in targets)
            for each, (first, last) in zip(targets, itertools.pairwise([0, *ends]), strict=True):
                found.append((each.sentence, each.start, best[first:last].tolist(), probs[first:last].tolist()))
        return total, found

    def compared(self, tallies: Sequence[Any]) -> list[Compared]:
        """Each held-out text, with the entities that ``predict`` finds in it."""
        ordered = sorted(tuple(window) for _, found in tallies for window in found)
        best = np.array([tag for _, _, tags, _ in ordered for tag in tags], np.int32)
        probs = np.array([prob for _, _, _, own in ordered for prob in own], np.float32)
        texts = []
        end = 0
        for item, parts in self.held_out:
            first = end
            found: list[Entity] = []
            for bounds in parts:
                start, end = end, end + len(bounds)
                found += entities_of(item.texts[0], bounds, best[start:end], probs[start:end], self.scheme.tags)
            expected = [self.scheme.own_spelling(span) for span in item.value.entities]
            texts.append(Compared(item, expected, found, _joined(parts), probs[first:end]))
        return texts

    def evaluation(self, tallies: Sequence[Any]) -> dict[str, float]:
        texts = self.compared(tallies)
        words = sum(len(text.bounds) for text in texts)
        return {"loss": sum(total for total, _ in tallies) / words, **entity_metrics(texts)}


def _cross_entropy(scores: mx.array, wanted: mx.array) -> mx.array:
    return mx.logsumexp(scores, axis=-1) - (scores * wanted).sum(axis=-1)


def _text_of(item: Item) -> Text:
    return Text.of(item.value.words) if item.value.words else Text(item.texts[0])


def _joined(parts: Sequence[Bounds]) -> Bounds:
    return np.concatenate([as_bounds(()), *parts])


# A run that was begun with format version 1 of the preprocessing goes on with the examples of that release.
_EARLY_RUN = "early_tagger"
_MIN_WINDOW = 64


class Ner(Student[NerSettings]):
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

    has_classes = True
    held_out: HeldOut = ()
    _length: int | None = None  # of the windows of ``eval``

    def starting_model(self) -> Pretrained:
        types = sorted({span.type for item in self.items.given for span in item.value.entities})
        labels = (OUTSIDE, *(f"{place}-{kind}" for kind in types for place in "BI"))
        pretrained = self.load(self._teachers_labels() if self.settings.teacher else labels)
        pretrained.tokenizer = with_leading_space(pretrained.tokenizer)
        pretrained.config_keys.pop(TAGGER_KEY, None)
        return pretrained

    def _teachers_labels(self) -> tuple[str, ...]:
        scheme = self.teacher.task.scheme
        for item in self.items.given:
            for span in item.value.entities:
                if scheme.own_spelling(span).type not in scheme.types:
                    raise unknown_to_teacher(item._replace(line=span.line), span.type, scheme.types)
        return self.teacher.pretrained.labels

    def trained_model(self) -> Pretrained:
        pretrained = super().trained_model()
        preprocessing = TaggerPreprocessing.from_keys(pretrained.config_keys, pretrained.name)
        self.encoder = TextEncoder(pretrained.tokenizer, preprocessing)
        settings = InputSettings(max_seq_length=self.settings.max_seq_length)
        self._length = window_length(pretrained, preprocessing, settings)
        return pretrained

    def row_length(self, pretrained: Pretrained) -> int:
        return self._length or super().row_length(pretrained)

    def resolved(self, pretrained: Pretrained) -> NerSettings:
        if self._length is None and "exceptions" in pretrained.config_keys.get(TAGGER_KEY, ()):
            self.resume_state[_EARLY_RUN] = True
        self.scheme = Scheme(pretrained.labels, "BI" if _EARLY_RUN in self.resume_state else "BIES")
        return self.settings

    def read(self, pretrained: Pretrained) -> Labelled:
        length = self.settings.max_seq_length
        assert length
        given = self.items.given
        is_early = _EARLY_RUN in self.resume_state
        cuts = set() if is_early else inner_cuts(given)
        preprocessing = TaggerPreprocessing.learned([training_words(item) for item in given], length, cuts)
        if not given:
            preprocessing = self.teacher.task.encoder.preprocessing or preprocessing
        self.encoder = TextEncoder(pretrained.tokenizer, preprocessing)
        data = super().read(pretrained)
        if is_early and data.valid:
            as_trained = self.examples(pretrained, self.items.valid, training=True)
            data.valid.fingerprint = Examples(as_trained, pretrained.tokenizer).fingerprint
        # A tagger does worse on longer text than it has seen.
        longest = max(data.train.length, data.valid.length if data.valid else 0, _MIN_WINDOW)
        pretrained.config_keys |= preprocessing._replace(window=min(longest, length)).as_keys()
        return data

    def examples(self, pretrained: Pretrained, items: Sequence[Item], *, training: bool) -> list[Example]:
        """Held-out texts are read as ``predict`` reads them, which does not know where the entities are."""
        length = self.settings.max_seq_length
        assert length
        parts = self._training_parts(items) if training else self._held_out_parts(items)
        examples = []
        long = 0
        numbers = itertools.count()
        for item, own in zip(items, parts, strict=True):
            tags = iter(self.scheme.numbers(_joined([part.bounds for part in own]), item.value.entities))
            for part, number in zip(own, numbers, strict=False):
                found = list(windows(pretrained.tokenizer, part.encoded, length))
                long += len(found) > 1
                for piece, words, places in found:
                    target = Target(number, words.start, places.tolist(), list(itertools.islice(tags, len(places))))
                    examples.append(Example((piece,), target))
        if long:
            texts = counted(long, "training text" if training else "held-out text")
            made = counted(len(examples) - sum(map(len, parts)) + long, "example")
            logger.info("Read in overlapping windows of %s tokens: %s, as %s.", f"{length:,}", texts, made)
        return examples

    def unlabelled_items(self, file: File, line: int, texts: Text) -> Iterator[Item]:
        """A text is cut into words and sentences as ``predict`` will cut it."""
        assert self.encoder.preprocessing
        for bounds in self.encoder.preprocessing.cut(texts.text) if texts.words is None else [texts.words]:
            if words := tuple(words_at(texts.text, bounds)):
                yield Item(file, line, (" ".join(words),), Annotation([], words))

    def as_unlabelled(self, item: Item) -> list[Item]:
        return [item, *self.unlabelled_items(item.file, item.line, Text(item.texts[0]))]

    def soft_targets(
        self, teacher: "Ner", forward: Forward, items: Sequence[Item], examples: Sequence[Example]
    ) -> Iterator[np.ndarray]:
        assert teacher.settings.max_seq_length
        texts = [
            (_text_of(item), part.bounds) for item, (part,) in zip(items, self._training_parts(items), strict=True)
        ]
        found = tag_probabilities(forward, teacher.encoder, teacher.settings.max_seq_length, texts, self.temperature)
        number, probabilities = -1, np.empty(0)
        for target in (example.target for example in examples):
            while number < target.sentence:
                number, probabilities = number + 1, next(found)
            yield probabilities[target.start :][: len(target.places)]

    def _training_parts(self, items: Sequence[Item]) -> list[list[Part]]:
        assert self.encoder.preprocessing
        splitter = Splitter(cuts=self.encoder.preprocessing.splitter.cuts)
        texts = [(item.texts[0], training_bounds(item, splitter)) for item in items]
        return [[part] for part in self.encoder.by_words(texts)]

    def _held_out_parts(self, items: Sequence[Item]) -> list[list[Part]]:
        self._check_types(items)
        parts = self.encoder.parts([_text_of(item) for item in items])
        self.held_out = [(item, [part.bounds for part in own]) for item, own in zip(items, parts, strict=True)]
        inside = 0
        for item, own in self.held_out:
            starts, ends = (set(edges) for edges in _joined(own).T.tolist())
            inside += sum(span.start not in starts or span.end not in ends for span in item.value.entities)
        if inside:
            logger.warning("Held-out entities that begin or end inside a word, and count as missed: %s.", f"{inside:,}")
        return parts

    def _check_types(self, items: Sequence[Item]) -> None:
        spans = [(item, self.scheme.own_spelling(span)) for item in items for span in item.value.entities]
        if not spans:
            logger.warning("The held-out examples have no entities, so their F1 is 0. Give other --valid-data.")
        unseen = [(item, span) for item, span in spans if span.type not in self.scheme.types]
        if not unseen:
            return
        item, span = unseen[0]
        if len(unseen) == len(spans):
            known = listing([printable(kind, 40) for kind in self.scheme.types], limit=20)
            raise item.file.error(
                span.line,
                f'the type "{printable(span.type, 60)}" is not in the training data, whose types are {known}. '
                "Correct the tag, or add training examples of it.",
            )
        types = listing([printable(kind, 40) for kind in dict.fromkeys(span.type for _, span in unseen)], limit=20)
        logger.warning(
            "Held-out entities of types that the model does not know (%s) count as missed: %s, such as in %s, line %s.",
            *(types, f"{len(unseen):,}", item.file.name, span.line),
        )

    def objective(self, pretrained: Pretrained, data: Labelled) -> Objective:
        words = sum(len(example.target.tags) for example in data.train.examples)
        share = words / sum(len(example.pieces[0].ids) for example in data.train.examples)
        return Tagging(pretrained.model, self.scheme, self.held_out, share, self.settings.label_smoothing)

    def describe(self) -> str:
        return f"finding {counted(len(self.scheme.types), 'type')} of entity"

    def breakdown(self, objective: Tagging, tallies: Sequence[Any], mistakes: int) -> Breakdown:
        return entity_breakdown(objective.compared(tallies), self.scheme.types, mistakes)

    @classmethod
    def read_inputs(cls, file: File, notes: Notes, settings: InputSettings) -> Iterator[Input]:
        return texts_to_tag(file, notes, settings)

    @classmethod
    def predict(cls, pretrained: Pretrained, inputs: Iterable[Texts], settings: InputSettings) -> Iterator[Tagged]:
        return find_entities(pretrained, inputs, settings)
