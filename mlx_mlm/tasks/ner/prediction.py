"""A tagger's entities, as spans of the text that it was given."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import cell_text, field
from mlx_mlm.data.files import File, Notes, printable
from mlx_mlm.data.labelled.columns import Table, listed, text_columns
from mlx_mlm.data.unknown import UnknownTokens
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.inputs import Input, Texts, chunks, rows_of
from mlx_mlm.inference.settings import InputSettings
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.pooling import row_inputs
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.tasks.base import SHOWN, Result
from mlx_mlm.tasks.ner import conll
from mlx_mlm.tasks.ner.conll import spans_of
from mlx_mlm.tasks.ner.reading import text_lines
from mlx_mlm.tasks.ner.windows import Encoded, encode_words, windows
from mlx_mlm.tasks.ner.words import Bounds, TaggerPreprocessing, is_blank, normalized_word

_Part = tuple[Bounds, Encoded]


@dataclass(frozen=True, kw_only=True)
class Entity:
    """``text`` is the input from ``start`` up to ``end``. ``score`` is the mean probability of its words' tags."""

    label: str
    score: float
    text: str
    start: int
    end: int


@dataclass(frozen=True, kw_only=True)
class Tagged(Result):
    """A text and its entities."""

    text: str
    entities: list[Entity]

    def lines(self) -> Iterator[str]:
        yield printable(self.text, SHOWN)
        for entity in self.entities:
            place = f"{entity.start}:{entity.end}"
            yield f"  {place:9}  {entity.score:.4f}  {printable(entity.label)}  {printable(entity.text, SHOWN)}"
        if not self.entities:
            yield "  (no entities)"

    def columns(self) -> dict[str, Any]:
        lowest = min((entity.score for entity in self.entities), default=None)
        return {"": [dataclasses.asdict(entity) for entity in self.entities], "_score": lowest}


class _Input(NamedTuple):
    text: str
    words: Bounds | None = None  # if the file already splits it into words

    @classmethod
    def of(cls, words: Sequence[str]) -> "_Input":
        ends = itertools.accumulate(len(word) + 1 for word in words)
        bounds = [(end - 1 - len(word), end - 1) for word, end in zip(words, ends, strict=True) if not is_blank(word)]
        return cls(" ".join(words), bounds)


def _as_input(texts: Texts | _Input, model: str) -> _Input:
    if isinstance(texts, _Input):
        return texts
    if len(texts) > 1:
        raise MlxMlmError(f"{model} finds the entities of single texts. Leave out the second text of each pair.")
    return _Input(texts[0])


def find_entities(pretrained: Pretrained, given: Iterable[Texts], settings: InputSettings) -> Iterator[Tagged]:
    preprocessing = TaggerPreprocessing.from_keys(pretrained.config_keys, pretrained.name)
    labels = pretrained.labels
    length = settings.length(pretrained)
    if preprocessing and not settings.max_seq_length:
        length = min(length, preprocessing.window)
    inputs = (_as_input(texts, pretrained.name) for texts in given)
    forward = Forward(pretrained, settings.dtype)
    unknown = UnknownTokens(pretrained.tokenizer)
    for chunk in chunks(inputs):
        parts = _parts(pretrained.tokenizer, chunk, preprocessing)
        unknown.add([encoded.ids for own in parts for _, encoded in own])
        logits = word_logits(forward, [encoded for own in parts for _, encoded in own], length)
        for (text, _), own in zip(chunk, parts, strict=True):
            found = [entity for words, _ in own for entity in _entities(text, words, next(logits), labels)]
            yield Tagged(text=text, entities=found)
    unknown.warn()


def _entities(text: str, words: Bounds, logits: np.ndarray, labels: Sequence[str]) -> Iterator[Entity]:
    probs = 1 / np.exp(logits - logits.max(axis=-1, keepdims=True)).sum(axis=-1)
    for first, last, kind, _ in spans_of(labels[index] for index in logits.argmax(axis=-1).tolist()):
        start = words[first][0]
        end = words[last - 1][1]
        yield Entity(label=kind, score=float(probs[first:last].mean()), text=text[start:end], start=start, end=end)


def tag_scores(inputs: Inputs, model: MaskedLM) -> mx.array:
    """(tokens or selected tokens, tags)."""
    return model.classifier(model(inputs), inputs.selected_noise)


def word_logits(forward: Forward, texts: Sequence[Encoded], length: int) -> Iterator[np.ndarray]:
    """(words, tags) for each text."""
    tokenizer = forward.pretrained.tokenizer
    none = np.zeros((0, len(forward.pretrained.labels)), np.float32)
    parts = [list(windows(tokenizer, text, length)) for text in texts]
    pieces = (
        scores
        for row in rows_of([window.piece for own in parts for window in own], tokenizer.pad_id)
        for scores in np.split(forward.values(tag_scores, row_inputs(forward.model, row)), row.starts[1:])
    )
    for own in parts:
        yield np.concatenate([none, *(next(pieces)[window.places] for window in own)])


def _parts(
    tokenizer: Tokenizer, inputs: Sequence[_Input], preprocessing: TaggerPreprocessing | None
) -> list[list[_Part]]:
    """For each input, the parts (such as sentences) that the model reads separately."""
    cut = [
        [words] if words is not None else preprocessing.cut(text) if preprocessing else None for text, words in inputs
    ]
    pairs = [(each.text, own) for each, own in zip(inputs, cut, strict=True)]
    texts = [[normalized_word(text[a:b]) for a, b in words] for text, own in pairs for words in own or ()]
    encoded = iter(encode_words(tokenizer, texts))
    return [
        [_by_tokenizer(tokenizer, text)] if own is None else [(words, next(encoded)) for words in own]
        for text, own in pairs
    ]


def _by_tokenizer(tokenizer: Tokenizer, text: str) -> _Part:
    """The tokens that transformers' pipeline would give a model, with the tokenizer's word boundaries."""
    encoding = tokenizer.backend.encode(text, add_special_tokens=False)
    bounds: Bounds = []
    firsts, last, waiting = [], None, None
    for place, (word, (start, end)) in enumerate(zip(encoding.word_ids, encoding.offsets, strict=True)):
        shown = text[start:end].lstrip()
        if not shown:  # SentencePiece begins some words with a token for the space alone.
            waiting = (word, place)
            continue
        start = end - len(shown)
        end = end - len(shown) + len(shown.rstrip())
        # SentencePiece also treats a comma as part of the word before it.
        if word == last and (start < bounds[-1][1] or not _at_punctuation(text, start)):
            bounds[-1] = (bounds[-1][0], end)
        else:
            bounds.append((start, end))
            firsts.append(waiting[1] if waiting == (word, place - 1) else place)
        last = word
    return bounds, Encoded(np.array(encoding.ids, np.int32), np.array(firsts, np.int64))


def _at_punctuation(text: str, at: int) -> bool:
    return any(unicodedata.category(character)[0] == "P" for character in text[at - 1 : at + 1])


def texts_to_tag(file: File, notes: Notes, settings: InputSettings) -> Iterator[Input]:
    """Texts, or the words of sentences as ``finetune ner`` reads them."""
    found = text_lines(file, settings, notes) if settings.split_by == "auto" else None
    # A sentence may begin with "I" or end in "O", which are tags too.
    if found and sum(bool(re.search(r"(^|[\t ,;])O([\t,;]|$)", line.rstrip())) for line in found[0]) > 2:
        columns = conll.find_columns(file, found[0], settings.text_field, None, numbers=False)
        if columns:
            for sentence in conll.sentences(file, found[1], columns, notes):
                joined = _Input.of([word for _, word, _ in sentence])
                yield Input(sentence[0][0], {"text": joined.text, "tags": [tag for *_, tag in sentence]}, joined)
            return
    table = Table(dataclasses.replace(file, verbatim=True), settings, notes, settings.text_field or "text", plain=True)
    if not table:
        return
    key = table.named("text", "--text-field", settings.text_field, ("text", *conll.WORDS[:2]))
    key = key or text_columns(table, None, None)[0]
    for line, record in table:
        value = field(record, key)
        if isinstance(words := listed(value) if key[-1] in conll.WORDS else value, list):
            yield Input(line, record, _Input.of([cell_text(file, line, word, notes) for word in words]))
        else:
            yield Input(line, record, _Input(table.exact_text(line, record, key)))
