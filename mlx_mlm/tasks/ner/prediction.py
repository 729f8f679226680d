"""A tagger's entities, as spans of the text that it was given."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import cell_text, field
from mlx_mlm.data.files import File, Notes, printable
from mlx_mlm.data.labelled.columns import Table, listed, text_columns
from mlx_mlm.data.tagged import conll
from mlx_mlm.data.tagged.standoff import Document
from mlx_mlm.data.tagged.tags import spans_of
from mlx_mlm.data.unknown import UnknownTokens
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.inputs import CHUNK, Input, Texts, rows_of
from mlx_mlm.inference.settings import InputSettings
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.pooling import row_inputs
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.tasks.base import SHOWN, Result
from mlx_mlm.tasks.ner.encoding import Text, TextEncoder
from mlx_mlm.tasks.ner.examples import Scheme
from mlx_mlm.tasks.ner.preprocessing import TaggerPreprocessing
from mlx_mlm.tasks.ner.windows import Encoded, windows
from mlx_mlm.tasks.ner.words import Bounds

_CHUNK_CHARACTERS = 1_000_000  # of the texts that are held at once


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


def _as_text(texts: Texts | Text, model: str) -> Text:
    if isinstance(texts, Text):
        return texts
    if len(texts) > 1:
        raise MlxMlmError(f"{model} finds the entities of single texts. Leave out the second text of each pair.")
    return Text(texts[0])


def window_length(pretrained: Pretrained, preprocessing: TaggerPreprocessing | None, settings: InputSettings) -> int:
    length = settings.length(pretrained)
    return min(length, preprocessing.window) if preprocessing and not settings.max_seq_length else length


def find_entities(pretrained: Pretrained, given: Iterable[Texts], settings: InputSettings) -> Iterator[Tagged]:
    preprocessing = TaggerPreprocessing.from_keys(pretrained.config_keys, pretrained.name)
    encoder = TextEncoder(pretrained.tokenizer, preprocessing)
    tags = Scheme(pretrained.labels).tags
    length = window_length(pretrained, preprocessing, settings)
    forward = Forward(pretrained, settings.dtype, settings.quantize)
    unknown = UnknownTokens(pretrained.tokenizer)
    for chunk in _chunks(_as_text(texts, pretrained.name) for texts in given):
        parts = encoder.parts(chunk)
        encoded = [part.encoded for own in parts for part in own]
        unknown.add([each.ids for each in encoded])
        logits = window_logits(forward, encoded, length)
        for (text, _), own in zip(chunk, parts, strict=True):
            found: list[Entity] = []
            for bounds, _ in own:
                best = np.zeros(len(bounds), np.int32)
                probs = np.zeros(len(bounds), np.float32)
                done = 0
                while done < len(bounds):
                    words, scores = next(logits)
                    best[words], probs[words] = best_tags(scores)
                    done = words.stop
                found += entities_of(text, bounds, best, probs, tags)
            yield Tagged(text=text, entities=found)
    unknown.warn()


def _chunks(texts: Iterable[Text]) -> Iterator[list[Text]]:
    chunk: list[Text] = []
    size = 0
    for each in texts:
        chunk.append(each)
        size += len(each.text)
        if len(chunk) == CHUNK or size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def best_tags(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest label for each row of ``logits`` (words, labels), and its probability."""
    return logits.argmax(axis=-1), 1 / np.exp(logits - logits.max(axis=-1, keepdims=True)).sum(axis=-1)


def entities_of(text: str, words: Bounds, best: np.ndarray, probs: np.ndarray, tags: Sequence[str]) -> Iterator[Entity]:
    for first, last, kind, *_ in spans_of(tags[index] for index in best.tolist()):
        start = int(words[first, 0])
        end = int(words[last - 1, 1])
        yield Entity(label=kind, score=float(probs[first:last].mean()), text=text[start:end], start=start, end=end)


def tag_scores(inputs: Inputs, model: MaskedLM) -> mx.array:
    """(tokens or selected tokens, tags)."""
    return model.classifier(model(inputs), inputs.selected_noise)


def window_logits(forward: Forward, texts: Sequence[Encoded], length: int) -> Iterator[tuple[slice, np.ndarray]]:
    """For each window of each text in turn: the words that it tags, and their logits (words, labels)."""
    tokenizer = forward.pretrained.tokenizer
    found = [window for text in texts for window in windows(tokenizer, text, length)]
    pieces = (
        scores
        for row in rows_of([window.piece for window in found], tokenizer.pad_id)
        for scores in np.split(forward.values(tag_scores, row_inputs(forward.model, row)), row.starts[1:])
    )
    for window, scores in zip(found, pieces, strict=True):
        yield window.words, scores[window.places]


def texts_to_tag(file: File, notes: Notes, settings: InputSettings) -> Iterator[Input]:
    """Texts, or the words of sentences as ``finetune ner`` reads them."""
    file = dataclasses.replace(file, verbatim=True)
    table = Table(file, settings, notes, settings.text_field or "text", plain=True, tagged=settings.split_by == "auto")
    if not table:
        return
    if isinstance(next(iter(table))[1], conll.Sentence | Document):
        for line, record in table:
            if isinstance(record, conll.Sentence):
                yield Input(line, record, Text.of([word for _, word, _ in record.words]))
            else:
                yield Input(line, record, Text(record["text"]))
        return
    key = table.named("text", "--text-field", settings.text_field, ("text", *conll.WORDS[:2]))
    key = key or text_columns(table, None, None)[0]
    for line, record in table:
        value = field(record, key)
        if isinstance(words := listed(value) if key[-1] in conll.WORDS else value, list):
            yield Input(line, record, Text.of([cell_text(file, line, word, notes) for word in words]))
        else:
            yield Input(line, record, Text(table.exact_text(line, record, key)))
