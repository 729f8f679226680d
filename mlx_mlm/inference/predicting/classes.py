"""A classifier's answers, and a cross-encoder's order of passages."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.labelled.columns import text_columns
from mlx_mlm.data.labelled.pieces import PieceEncoder, Row
from mlx_mlm.data.labelled.rankings import passage_columns
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.predicting.inputs import Texts, chunks, file_texts, rows_of
from mlx_mlm.inference.predicting.settings import PredictSettings
from mlx_mlm.objectives.pooled import Pooled
from mlx_mlm.objectives.vectors import slots_for
from mlx_mlm.pretrained.loading import Pretrained


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The likeliest ``label`` and its probability; or from a regression, the number alone as ``score``.

    A multi-label model adds ``labels``: all that are likelier than not. ``scores`` come with ``top_k``.
    """

    text: str
    text_pair: str | None = None
    label: str | None = None
    score: float
    labels: list[str] | None = None
    scores: dict[str, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Passage:
    """``rank`` counts from 1 within a query, and ``index`` from 0 through the inputs."""

    query: str
    text: str
    rank: int
    index: int
    score: float
    logit: float


def _logits(
    pretrained: Pretrained, inputs: Iterable[Texts], settings: PredictSettings
) -> Iterator[tuple[Texts, np.ndarray]]:
    forward, tokenizer = Forward(pretrained, settings.dtype), pretrained.tokenizer
    encode = PieceEncoder(tokenizer, settings.length(pretrained.config.max_length))
    for some in chunks(inputs):
        found = (each for row in rows_of(encode(some), tokenizer.pad_id) for each in _row_logits(forward, row))
        yield from zip(some, found, strict=True)
    encode.warn()


def _row_logits(forward: Forward, row: Row) -> np.ndarray:
    pooled = Pooled.of(forward.model, row, forward.model.classifier.config.pooling, slots_for(row))
    return forward.values(Pooled.scores, pooled)[: len(row.starts)].astype(np.float64)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def classify(pretrained: Pretrained, given: list[Texts] | None, settings: PredictSettings) -> Iterator[Prediction]:
    inputs: Iterable[Texts] = given or ()
    if given is None:
        inputs = file_texts(settings, lambda table: text_columns(table, settings.text_field, settings.pair_field))
    if settings.pair is not None:
        inputs = ((_single(texts, "--pair"), settings.pair) for texts in inputs)
    labels, problem = pretrained.labels, pretrained.config_keys.get("problem_type")
    for texts, logits in _logits(pretrained, inputs, settings):
        text, pair = texts[0], texts[1] if len(texts) > 1 else None
        if problem == "regression":
            scores = dict(zip(labels, logits.tolist(), strict=True)) if len(labels) > 1 else None
            yield Prediction(text=text, text_pair=pair, score=float(logits[0]), scores=scores)
            continue
        several = problem == "multi_label_classification" or len(labels) == 1
        shares = _sigmoid(logits) if several else np.exp(logits - np.logaddexp.reduce(logits))
        order = np.argsort(-logits, kind="stable")
        yield Prediction(
            text=text,
            text_pair=pair,
            label=labels[order[0]],
            score=float(shares[order[0]]),
            labels=[labels[index] for index in order if logits[index] > 0] if several else None,
            scores={labels[i]: float(shares[i]) for i in order[: settings.top_k]} if settings.top_k else None,
        )


def _single(texts: Texts, flag: str) -> str:
    if len(texts) > 1:
        raise MlxMlmError(f"{flag} completes single texts, and these are pairs. Leave it out, or give --text-field.")
    return texts[0]


def rank(pretrained: Pretrained, given: list[Texts] | None, settings: PredictSettings) -> Iterator[Passage]:
    """Each query's passages, the best first. The queries keep the order in which they first come."""
    query = settings.query
    inputs: Iterable[Texts] = given or ()
    if given is None:
        fields = (settings.text_field, settings.pair_field)
        inputs = file_texts(settings, lambda table: passage_columns(table, *fields, with_query=query is None))
    pairs = list(inputs) if query is None else [(query, _single(texts, "--query")) for texts in inputs]
    if any(len(texts) < 2 for texts in pairs):
        raise MlxMlmError(f"{pretrained.name} scores passages for a query. Give one with --query TEXT.")
    groups: dict[str, list[tuple[float, int, str]]] = {}
    for index, (texts, logits) in enumerate(_logits(pretrained, pairs, settings)):
        groups.setdefault(texts[0], []).append((-float(logits[0]), index, texts[1]))
    raw = _gives_logits(pretrained)
    for asked, found in groups.items():
        for place, (negated, index, text) in enumerate(sorted(found)[: settings.top_k], 1):
            score = -negated if raw else float(_sigmoid(np.array(-negated)))
            yield Passage(query=asked, text=text, rank=place, index=index, score=score, logit=-negated)


def _gives_logits(pretrained: Pretrained) -> bool:
    """sentence-transformers applies a sigmoid unless config.json names another function, which is only read here."""
    keys = pretrained.config_keys
    newer = keys.get("sentence_transformers")
    named = newer.get("activation_fn") if isinstance(newer, dict) else keys.get("sbert_ce_default_activation_function")
    return keys.get("problem_type") == "regression" or str(named).endswith(".Identity")
