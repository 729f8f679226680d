"""A model's label for a pair of entities, and the relations of a whole text."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.files import listing, printable
from mlx_mlm.data.labelled.examples import Piece
from mlx_mlm.data.tagged.tags import Span
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.inputs import chunks
from mlx_mlm.inference.settings import InputSettings
from mlx_mlm.pretrained.families.base import TOKEN
from mlx_mlm.pretrained.loading import Pretrained, head_of, load_for
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.tasks.base import SHOWN, Result
from mlx_mlm.tasks.classify.task import Prediction, piece_logits, prediction_of
from mlx_mlm.tasks.ner.examples import Scheme
from mlx_mlm.tasks.ner.prediction import Entity, find_entities
from mlx_mlm.tasks.relations import RelationPredictSettings, RelationSettings
from mlx_mlm.tasks.relations.pairs import HOW_TO_MARK, Document, Pair, Pairing, parse_marked
from mlx_mlm.tasks.relations.reading import Annotated, none_label_among
from mlx_mlm.tasks.teaching import softmax

logger = logging.getLogger(__name__)

_CHUNK_TEXTS = 256
_ADVICE = f"{HOW_TO_MARK} Or have them found, with --tagger MODEL."


@dataclass(frozen=True, kw_only=True)
class Relation:
    """``score`` is the probability of the label, given the two entities."""

    head: Entity
    tail: Entity
    label: str
    score: float


@dataclass(frozen=True, kw_only=True)
class Related(Result):
    """A text, its entities and their relations. An entity that was given, and not found, has the score 1."""

    text: str
    entities: list[Entity]
    relations: list[Relation]

    def lines(self) -> Iterator[str]:
        yield printable(self.text, SHOWN)
        for each in self.relations:
            triple = (printable(part, SHOWN) for part in (each.head.text, each.label, each.tail.text))
            yield f"  {each.score:.4f}  " + "\t".join(triple)
        if not self.relations:
            yield "  (no relations)"

    def columns(self) -> dict[str, Any]:
        lowest = min((each.score for each in self.relations), default=None)
        return {"": [dataclasses.asdict(each) for each in self.relations], "_score": lowest}


def pairing_of(pretrained: Pretrained, settings: RelationSettings | RelationPredictSettings) -> Pairing:
    """As the model was trained, except for the flags that are given."""
    if len(pretrained.labels) < 2 or pretrained.config_keys.get("problem_type") not in (
        None,
        "single_label_classification",
    ):
        raise MlxMlmError(f"{pretrained.name} does not choose one label, so it cannot name relations.")
    stored = Pairing.from_keys(pretrained.config_keys, pretrained.name)
    none_label = none_label_among(pretrained.labels, settings.none_label or stored.none_label)
    return dataclasses.replace(stored, none_label=none_label, sentences=settings.sentences or stored.sentences)


class PairEncoder:
    """A text that is too long loses the tokens that are farthest from any marker, so no marker is lost."""

    def __init__(self, tokenizer: Tokenizer, pairing: Pairing, length: int) -> None:
        self.tokenizer, self.pairing, self.length = tokenizer, pairing, length
        self._room = length - len(tokenizer.prefix) - len(tokenizer.suffix)
        self._cut = 0

    def marked(self, pair: Pair) -> tuple[str, list[tuple[int, int]]]:
        return self.pairing.as_trained(pair).marked(typed=self.pairing.type_pairs is not None)

    def __call__(self, pairs: Iterable[Pair]) -> list[Piece]:
        tokenizer, pieces = self.tokenizer, []
        for marked in chunks(map(self.marked, pairs)):
            encodings = tokenizer.backend.encode_batch_fast([text for text, _ in marked], add_special_tokens=False)
            for (text, markers), encoding in zip(marked, encodings, strict=True):
                ids = encoding.ids if len(encoding) <= self._room else self._near_markers(text, markers)
                pieces.append(Piece(np.array([*tokenizer.prefix, *ids, *tokenizer.suffix], np.int32)))
        return pieces

    def _near_markers(self, text: str, markers: Sequence[tuple[int, int]]) -> list[int]:
        encoding = self.tokenizer.backend.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets).T
        tokens = np.flatnonzero(np.any([(starts < end) & (ends > start) for start, end in markers], axis=0))
        if len(tokens) + 2 > self._room:
            raise MlxMlmError(f"{self.length} tokens leave no room for two marked entities. Raise --max-seq-length.")
        distances = np.abs(np.arange(len(starts))[:, None] - tokens).min(axis=1)
        self._cut += 1
        return list(np.array(encoding.ids)[np.sort(np.argsort(distances, kind="stable")[: self._room])])

    def warn(self) -> None:
        if self._cut:
            logger.warning("Cut to %s tokens round the entities: %s.", f"{self.length:,}", counted(self._cut, "text"))
        self._cut = 0


def pair_logits(forward: Forward, encode: PairEncoder, pairs: Iterable[Pair]) -> Iterator[np.ndarray]:
    for chunk in chunks(pairs):
        yield from piece_logits(forward, encode(chunk))


def find_relations(
    pretrained: Pretrained, inputs: Iterable[Any], settings: RelationPredictSettings
) -> Iterator[Prediction | Related]:
    """A given pair gets its label, as from a classifier. A text with entities gets all its relations."""
    pairing, labels = pairing_of(pretrained, settings), pretrained.labels
    encode = PairEncoder(pretrained.tokenizer, pairing, settings.length(pretrained))
    forward = Forward(pretrained, settings.dtype, settings.quantize)
    given = _tagged(inputs, pairing, settings) if settings.tagger else (parsed(each, _ADVICE) for each in inputs)
    has_documents = False
    for chunk in chunks(given, _CHUNK_TEXTS):
        candidates = [Candidates(each, pairing) if isinstance(each, Related) else each for each in chunk]
        pairs = (pair for each in candidates for pair in (each.pairs() if isinstance(each, Candidates) else [each]))
        logits = pair_logits(forward, encode, pairs)
        for each in candidates:
            if isinstance(each, Pair):
                yield prediction_of(encode.marked(each)[:1], labels, next(logits), settings.top_k)
                continue
            has_documents |= bool(each.ends)
            entities = each.related.entities
            for (head, tail), own in zip(each.ends, map(softmax, logits), strict=False):
                if (label := labels[own.argmax()]) != pairing.none_label:
                    relation = Relation(head=entities[head], tail=entities[tail], label=label, score=float(own.max()))
                    each.related.relations.append(relation)
            yield each.related
    encode.warn()
    if has_documents and pairing.none_label is None:
        logger.warning("%s has no label for unrelated entities, so every pair gets a relation.", pretrained.name)


class Candidates:
    """The pairs of a text that the model is asked about."""

    def __init__(self, related: Related, pairing: Pairing) -> None:
        self.related = related
        spans = [Span(entity.start, entity.end, entity.label) for entity in related.entities]
        self._document = Document(related.text, spans)
        nearby = self._document.nearby(pairing.sentences)
        ordered = nearby if pairing.text_order else (ends for pair in nearby for ends in (pair, pair[::-1]))
        self.ends = [(head, tail) for head, tail in ordered if pairing.may_be_related(spans[head], spans[tail])]

    def pairs(self) -> Iterator[Pair]:
        return itertools.starmap(self._document.pair, self.ends)


def _text_of(texts: Sequence[str]) -> str:
    if len(texts) > 1:
        raise MlxMlmError("Relations are found in single texts. Leave out the second text of each pair.")
    return texts[0]


def parsed(given: Any, advice: str) -> Pair | Related:
    """An input as one pair, or as a text with entities whose relations are still to be found."""
    if isinstance(given, Pair):
        return given
    if isinstance(given, Annotated):
        text = given.text
        entities = [
            Entity(label=span.type, score=1.0, text=text[span.start : span.end], start=span.start, end=span.end)
            for span in given.entities
        ]
        return Related(text=text, entities=entities, relations=[])
    text = _text_of(given)
    if not text.strip():
        return Related(text=text, entities=[], relations=[])
    if (pair := parse_marked(text)) is None:
        raise MlxMlmError(f'"{printable(text, 60)}" does not mark the two entities to relate. {advice}')
    return pair


def _tagged(inputs: Iterable[Any], pairing: Pairing, settings: RelationPredictSettings) -> Iterator[Related]:
    name = str(settings.tagger)
    if head_of(name) != TOKEN:
        raise MlxMlmError(f"--tagger must find entities, and {name} does not. Make one with `mlx-mlm finetune ner`.")
    tagger = load_for(name, TOKEN, mapped=True)
    types = Scheme(tagger.labels).types
    spans = [Span(0, 0, kind) for kind in types]
    if not any(pairing.may_be_related(head, tail) for head in spans for tail in spans):
        theirs, ours = (
            listing([printable(kind, 40) for kind in own], limit=20) for own in (types, sorted(pairing.types.labels))
        )
        raise MlxMlmError(
            f"{name} finds entities of the types {theirs}, and the relations are between {ours}. "
            "Train the tagger on the same data, with `mlx-mlm finetune ner`."
        )
    texts = ((_text_of(each),) for each in inputs)
    for tagged in find_entities(tagger, texts, InputSettings(dtype=settings.dtype, quantize=settings.quantize)):
        yield Related(text=tagged.text, entities=tagged.entities, relations=[])
