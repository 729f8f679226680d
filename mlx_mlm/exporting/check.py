"""The check of an export: the texts, our own outputs for them, and how well the export's agree."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import declarations
from mlx_mlm.data.files import File, Notes
from mlx_mlm.data.general import SAMPLE
from mlx_mlm.data.labelled.examples import Piece, Row
from mlx_mlm.data.labelled.reading import read_files
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import read_texts
from mlx_mlm.data.sources import held_out_files, open_source
from mlx_mlm.exporting import ExportSettings
from mlx_mlm.exporting.base import Outputs, Sample
from mlx_mlm.exporting.source import Kind, Source
from mlx_mlm.inference.embed import embed
from mlx_mlm.inference.forward import finite
from mlx_mlm.inference.inputs import Texts
from mlx_mlm.objectives.pooling import Pooled, row_inputs
from mlx_mlm.tasks import PredictSettings
from mlx_mlm.tasks.base import Finetuning
from mlx_mlm.tasks.finetuned import own_task

MASK_EVERY = 7  # tokens, which is about BERT's rate in training
_MAX_CHARACTERS_PER_TOKEN = 50


class Comparison(NamedTuple):
    agreement: float
    measure: str  # what the agreement is, in words that follow the number
    error: float  # the largest of any text, relative to the size of our outputs


def read_check_texts(source: Source, settings: ExportSettings, count: int) -> list[Texts]:
    """The first texts or pairs of each source of ``--data``, or the built-in texts."""
    if not settings.data:
        return [(line,) for line in SAMPLE.read_text("utf-8").splitlines()[:count]]

    def read(file: File, notes: Notes) -> Iterable[Texts]:
        pairs = _pairs_in(file, source, settings, count) if source.reads_pairs and not settings.text_field else []
        return pairs or ((text,) for text in read_texts([file], settings, notes))

    inputs: list[Texts] = []
    for name in settings.data:
        with open_source(name) as opened:
            files, shown = held_out_files(opened, () if opened.is_pattern else ("test", "valid"))
            with closing(read_files(files, shown, read, "is no text")) as found:  # type: ignore[type-var]
                inputs += itertools.islice(found, max(1, count // len(settings.data)))
    return inputs


def _pairs_in(file: File, source: Source, settings: ExportSettings, count: int) -> list[Texts]:
    """The first pairs that ``predict`` would read. There are none if it finds none, as in plain text."""
    spec = own_task(source.pretrained)
    task = spec.load() if spec else None
    assert task and issubclass(task, Finetuning)
    options = PredictSettings(**{name: getattr(settings, name) for name in declarations(ReadOptions)})
    with suppress(MlxMlmError):
        found = (each.texts for each in itertools.islice(task.read_inputs(file, Notes(), options), count))
        return [texts for texts in found if len(texts) == 2 and all(map(str.strip, texts))]
    return []


def samples_of(source: Source, given: Sequence[Texts], max_length: int) -> list[Sample]:
    """One for each text or pair. The last holds all the texts, so that long distances are checked too."""
    backend, prompt, paired = source.tokenizer.backend, source.recipe.prompt(), source.reads_pairs
    length = min(max_length, source.tokenizer.conventions.max_length or max_length)
    room = (length - backend.num_special_tokens_to_add(paired)) // (1 + paired)
    if paired:  # A text with itself gets a high score, and with another a low one.
        given = [
            texts if len(texts) == 2 else (*texts, given[index - index % 2][0]) for index, texts in enumerate(given)
        ]
    sides = zip(*reversed(given), strict=True)
    joined = tuple(" ".join(text[: _MAX_CHARACTERS_PER_TOKEN * room] for text in side) for side in sides)
    samples = []
    for index, (first, *rest) in enumerate([*given[:-1], joined]):
        inputs = [_cut(source, text, room) for text in (prompt + first, *rest)]
        encoding = backend.encode(inputs[0], inputs[1] if paired else None)
        ids = np.array(encoding.ids)
        types = np.array(encoding.type_ids) if source.takes_types else np.zeros_like(ids)
        masked = np.zeros(0, int)
        if source.kind is Kind.MASKED_LM:
            words = np.arange(len(source.tokenizer.prefix), len(ids) - len(source.tokenizer.suffix))
            masked = words[min(index % MASK_EVERY, len(words) // 2) :: MASK_EVERY]
            ids[masked] = source.tokenizer.mask_id
        samples.append(Sample(tuple(inputs), ids, types, masked))
    return samples


def _cut(source: Source, text: str, tokens: int) -> str:
    """The start of ``text``. The text itself is cut, since some runtimes tokenize it themselves."""
    text = text[: _MAX_CHARACTERS_PER_TOKEN * tokens]
    while len(offsets := source.tokenizer.backend.encode(text, add_special_tokens=False).offsets) > tokens:
        text = text[: min(offsets[tokens][0], len(text) - 1)].rstrip()
    return text


class Check:
    """Our outputs for the samples, in float32. Each text's is reduced to rows of scores, or to a vector."""

    def __init__(self, source: Source, samples: Sequence[Sample]) -> None:
        self.source, self.samples = source, samples
        self._problem = source.pretrained.config_keys.get("problem_type")
        self._expected = list(self._our_rows())

    def _our_rows(self) -> Iterator[np.ndarray]:
        source, model = self.source, self.source.model
        if source.pools:
            texts, pooling = [sample.texts[0] for sample in self.samples], None if source.pretrained.recipe else "mean"
            yield from embed(texts, model=source.pretrained, prompt="", pooling=pooling)[:, None]  # type: ignore[arg-type]
            return
        for sample in self.samples:
            row = Row.of([Piece(sample.ids.astype(np.int32), int(sample.types.argmax()))], source.tokenizer.pad_id)
            if source.kind in (Kind.CLASSIFIER, Kind.RERANKER):
                yield finite(Pooled.of(model, row, model.classifier.config.pooling).scores(model), source.name)
            elif source.kind is Kind.MASKED_LM:
                yield finite(model.logits(row_inputs(model, row)), source.name)[sample.masked]
            elif source.kind is Kind.EMBEDDER:
                yield finite(model(row_inputs(model, row)), source.name)
            else:
                logits = finite(model.classifier(model(row_inputs(model, row))), source.name)
                yield logits.T if source.kind is Kind.QA else logits

    def _their_rows(self, sample: Sample, outputs: Outputs) -> np.ndarray:
        if self.source.kind is Kind.QA:
            return np.stack([outputs["start_logits"], outputs["end_logits"]])
        if self.source.kind is Kind.EMBEDDER:
            return np.atleast_2d(outputs["sentence_embedding" if self.source.pools else "last_hidden_state"])
        logits = np.atleast_2d(outputs["logits"])
        return logits[sample.masked] if self.source.kind is Kind.MASKED_LM else logits

    def compare(self, outputs: Iterable[Outputs]) -> Comparison:
        """``outputs`` are the export's, for each sample."""
        found = (self._their_rows(*each).astype(np.float32) for each in zip(self.samples, outputs, strict=True))
        pairs = [(ours, theirs) for ours, theirs in zip(self._expected, found, strict=True) if ours.size]
        if not pairs:
            raise MlxMlmError("The texts for the check have no token to mask. Give other --data.")
        if self.source.kind is Kind.MASKED_LM:  # An offset that all tokens share is no part of the answer.
            pairs = [(ours - ours.mean(1)[:, None], theirs - theirs.mean(1)[:, None]) for ours, theirs in pairs]
        size = np.mean([np.square(ours).mean() for ours, _ in pairs])
        if self.source.kind in (Kind.CLASSIFIER, Kind.RERANKER) and self._problem != "regression":
            size = np.maximum(size, 1)  # The logits of a few texts may all be near 0, where little error is no fault.
        error = np.sqrt(np.max([np.square(ours - theirs).mean() for ours, theirs in pairs]) / max(size, 1e-30))
        return Comparison(*self._agreement(pairs), float(error))

    def _agreement(self, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[float, str]:
        kind, problem = self.source.kind, self._problem
        if kind is Kind.EMBEDDER:
            ours, theirs = (np.concatenate(side).astype(np.float64) for side in zip(*pairs, strict=True))
            lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
            return min(float(np.min((ours * theirs).sum(axis=1) / lengths)), 1.0), "lowest cosine"
        if kind is Kind.RERANKER or (kind is Kind.CLASSIFIER and problem == "regression"):
            ours, theirs = (np.concatenate(side) for side in zip(*pairs, strict=True))
            same = (ours[:, None] > ours) == (theirs[:, None] > theirs)
            different_texts = ~np.eye(len(ours), dtype=bool) if len(ours) > 1 else [[True]]
            return float(same[different_texts].mean()), "same order of scores"
        if kind is Kind.CLASSIFIER and problem == "multi_label_classification":
            return float(np.mean([(ours > 0) == (theirs > 0) for ours, theirs in pairs])), "same labels"
        same = np.concatenate([ours.argmax(axis=1) == theirs.argmax(axis=1) for ours, theirs in pairs])
        noun = {Kind.MASKED_LM: "top fills", Kind.TAGGER: "tags", Kind.QA: "starts and ends"}.get(kind, "labels")
        return float(same.mean()), f"same {noun}"
