"""What each route answers, in the shapes of OpenAI's API, text-embeddings-inference and huggingface_hub's client."""

import asyncio
import base64
import dataclasses
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from mlx_mlm import __version__
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.inputs import Texts
from mlx_mlm.inference.masked_text import MaskedText
from mlx_mlm.inference.settings import FillMaskSettings
from mlx_mlm.models.config import Ability
from mlx_mlm.pretrained.families.base import SEQUENCE
from mlx_mlm.pretrained.generation_kind import refuse_causal
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.tokenizer import SENTINEL_PATTERN
from mlx_mlm.serving.batching import Batcher, Work
from mlx_mlm.serving.bodies import Body, Refusal, checked_text
from mlx_mlm.serving.served import (
    Embedder,
    Prepared,
    RelationScorer,
    Scorer,
    choosing_labels,
    filling,
    predicting,
    size_of,
)
from mlx_mlm.serving.settings import ServeSettings
from mlx_mlm.tasks import PredictSettings, qa, relations
from mlx_mlm.tasks.base import Finetuning
from mlx_mlm.tasks.classify.task import sigmoid
from mlx_mlm.tasks.finetuned import own_task
from mlx_mlm.tasks.ner.prediction import Tagged

T = TypeVar("T")
Route = Callable[[Body], Awaitable[Any]]

OPENAI_PATHS = ("/v1/embeddings", "/embeddings")
MODEL_PATHS = (*OPENAI_PATHS, "/embed", "/similarity", "/rerank", "/predict", "/fill-mask")
MAX_FILLS = 100  # top_k, or targets
MAX_MASKS = 64  # in one text
MAX_FILLED_CHARACTERS = 20_000_000  # in one answer, where each fill repeats its text
MAX_LABEL_CHARACTERS = 1000  # of a candidate label, or of the template
_MASK = re.compile(r"\[mask]|<mask>|<extra_id_", re.IGNORECASE)
_SMALL_BODY = 8192  # bytes. A larger one is tokenized on another thread, so that the event loop goes on.


class Routes:
    """``posts`` has the routes of this model, by path. The first is its own."""

    def __init__(self, pretrained: Pretrained, settings: ServeSettings, batcher: Batcher) -> None:
        self._pretrained, self._settings, self._batcher = pretrained, settings, batcher
        self.posts: dict[str, Route] = {}
        refuse_causal(pretrained.config_keys, pretrained.name, "be served")
        task = own_task(pretrained)
        if task and (flags := settings.embedding_flags()):
            raise MlxMlmError(f"{pretrained.name} is a {task.noun}. Leave out {flags[0]}, which is for vectors.")
        is_embedder = task is None and pretrained.recipe is not None  # Reading the recipe completes the model.
        forward = Forward(pretrained, settings.dtype, settings.quantize)
        self.noun = task.noun if task else "masked LM" if pretrained.fills_masks else "embedder"
        self._length = settings.of(PredictSettings).length(pretrained)
        self._model_type: dict[str, Any] = {}
        if task is None:
            self._add_embedder(forward)
        elif task.head == SEQUENCE:
            self._add_scorer((RelationScorer if task is relations.TASK else Scorer)(forward, settings))
        else:
            kind = task.load()
            assert issubclass(kind, Finetuning)
            self._predict = Work(predicting(kind, forward, settings))
            self.posts["/predict"] = self.predict_task
            self._asks = task is qa.TASK
            self._predict.function([("a", "a") if self._asks else ("a",)])  # A damaged model fails now.
        self._choose = choosing_labels(forward, settings)
        if task is None and pretrained.fills_masks:
            self._fill = filling(forward, settings)
            fill_mask = {"/fill-mask": self.fill_mask}
            self.posts = self.posts | fill_mask if is_embedder else fill_mask | self.posts

    def _add_embedder(self, forward: Forward) -> None:
        self._embedder = embedder = Embedder(forward, self._settings)
        self._length = embedder.tokenizing.length
        self._model_type = {"embedding": {"pooling": ",".join(embedder.recipe.pooling)}}
        self.posts |= {"/embed": self.embed, "/similarity": self.similarity}
        self.posts |= dict.fromkeys(OPENAI_PATHS, self.openai_embeddings)
        embedder.vectors([("a",)], 0)  # The first pass builds the kernels.

    def _add_scorer(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._length, self._labels = scorer.tokenizing.length, self._pretrained.labels
        numbers = {label: number for number, label in enumerate(self._labels)}
        kind = "reranker" if self.noun == "reranker" else "classifier"  # text-embeddings-inference has no others
        self._model_type = {kind: {"id2label": dict(enumerate(self._labels)), "label2id": numbers}}
        self.posts["/predict"] = self.predict
        if len(self._labels) == 1:
            rerank: dict[str, Route] = {"/rerank": self.rerank}
            self.posts = rerank | self.posts if self.noun == "reranker" else self.posts | rerank
        scorer.logits([("a",)])

    def info(self) -> dict[str, Any]:
        settings = self._settings
        return {
            "model_id": self._pretrained.name,
            "model_dtype": settings.dtype,
            "model_type": self._model_type,
            "max_concurrent_requests": settings.max_requests,
            "max_input_length": self._length,
            "max_batch_tokens": self._batcher.tokens,
            "max_client_batch_size": settings.max_texts,
            "auto_truncate": settings.auto_truncate,
            "tokenization_workers": 1,
            "version": __version__,
            "routes": list(self.posts),
        }

    def openai_models(self) -> dict[str, Any]:
        model = {"id": self._pretrained.name, "object": "model", "created": 0, "owned_by": "mlx-mlm"}
        return {"object": "list", "data": [model]}

    async def _run(self, work: Work, inputs: Sequence[Prepared]) -> list[Any]:
        return await self._batcher.results(work, inputs, [size_of(each) for each in inputs])

    async def root(self, body: Body) -> Any:
        """huggingface_hub's client posts every task to /, so the body must say which one it is."""
        if "candidate_labels" in body.fields:
            return await self.zero_shot(body)
        own = next(iter(self.posts.values()))
        if own == self.fill_mask and not _asks_for_fills(body):
            return await self.embed(body)
        return await own(body)

    async def _vectors(self, body: Body, name: str, value: Any, *, normalize: bool) -> tuple[np.ndarray, int]:
        """The vectors of texts or lists of token ids, and the number of tokens that were read."""
        embedder = self._embedder
        is_ids = isinstance(value, list) and value and type(value[0]) is int
        inputs = body.listed(name, [value] if is_ids else value)
        texts = [(checked_text(name, each),) for each in inputs if not isinstance(each, list)]
        width, truncation = body.count("dimensions", embedder.width, embedder.width), body.truncation()
        prompt, skipped = embedder.prompt(body.get("prompt_name", str))

        def prepare() -> list[Prepared]:
            of_texts, of_ids = iter(embedder.tokenizing.prepare(texts, prompt, truncation)), embedder.tokenizing.of_ids
            return [of_ids(each, prompt, truncation) if isinstance(each, list) else next(of_texts) for each in inputs]

        results = await self._run(Work(embedder.vectors, (skipped,)), await _prepared(body, prepare))
        vectors = np.array([vector[:width] for vector, _ in results])
        if normalize:
            vectors /= np.sqrt(np.maximum(np.square(vectors).sum(axis=1, keepdims=True), 1e-24))
        return vectors, sum(tokens for _, tokens in results)

    def _normalizes(self, body: Body) -> bool:
        """Both APIs give vectors of length 1 by default, whatever the model's own way is."""
        return bool(body.get("normalize", bool, self._settings.normalize is not False))

    async def embed(self, body: Body) -> Any:
        inputs = body.fields.get("inputs")
        if isinstance(inputs, dict):  # huggingface_hub's client posts this to / too.
            return await self.similarity(body)
        return (await self._vectors(body, "inputs", inputs, normalize=self._normalizes(body)))[0]

    async def openai_embeddings(self, body: Body) -> Any:
        as_base64 = body.choice("encoding_format", ("float", "base64")) == "base64"
        vectors, tokens = await self._vectors(body, "input", body.fields.get("input"), normalize=self._normalizes(body))
        embeddings = [base64.b64encode(vector.data).decode() for vector in vectors] if as_base64 else vectors
        data = [{"object": "embedding", "embedding": each, "index": index} for index, each in enumerate(embeddings)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": self._pretrained.name, "usage": usage}

    async def similarity(self, body: Body) -> Any:
        inputs = body.get("inputs", dict, {})
        source = checked_text("source_sentence", inputs.get("source_sentence"))
        texts = [source, *body.texts("sentences", inputs.get("sentences"))]
        vectors, _ = await self._vectors(body, "inputs", texts, normalize=True)
        return (vectors[1:] * vectors[0]).sum(axis=1)

    async def _logits(self, body: Body, inputs: Sequence[Texts]) -> np.ndarray:
        scorer, truncation = self._scorer, body.truncation()
        prepared = await _prepared(body, lambda: scorer.prepare(inputs, truncation))
        return np.array(await self._run(Work(scorer.logits), prepared))

    async def rerank(self, body: Body) -> Any:
        query, texts = checked_text("query", body.fields.get("query")), body.texts("texts", body.get("texts", list))
        is_raw, with_text = body.get("raw_scores", bool), body.get("return_text", bool)
        body.check_repeated(query, len(texts))
        logits = (await self._logits(body, [(query, text) for text in texts]))[:, 0]
        # Clients expect scores from 0 to 1, whatever activation a model names for sentence-transformers.
        is_number = self._pretrained.config_keys.get("problem_type") == "regression"
        scores = (logits if is_raw or is_number else sigmoid(logits)).tolist()
        return [
            {"index": index, "score": scores[index]} | ({"text": texts[index]} if with_text else {})
            for index in np.argsort(-logits, kind="stable").tolist()
        ]

    async def predict(self, body: Body) -> Any:
        """huggingface_hub's client expects a list of lists even for one text."""
        if "candidate_labels" in body.fields:
            return await self.zero_shot(body)
        form = "a text, a pair [text, text], or a batch such as [[text], [text], [text, text]]"
        inputs, is_batch = _texts_or_pairs(body, (1, 2), form)
        problem = self._pretrained.config_keys.get("problem_type")
        function = body.choice("function_to_apply", ("none", "sigmoid", "softmax"))
        if body.get("raw_scores", bool) or (function is None and problem == "regression"):
            function = "none"
        elif function is None:
            is_multi_label = problem == "multi_label_classification" or len(self._labels) == 1
            function = "sigmoid" if is_multi_label else "softmax"
        top_k = body.count("top_k", 2**31, len(self._labels))
        scores = logits = await self._logits(body, inputs)
        if function == "sigmoid":
            scores = sigmoid(logits)
        elif function == "softmax":
            scores = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        orders = np.argsort(-logits, axis=1, kind="stable")[:, :top_k].tolist()
        results = [
            [{"score": row[index], "label": self._labels[index]} for index in order]
            for row, order in zip(scores.tolist(), orders, strict=True)
        ]
        return results if is_batch or body.has_parameters else results[0]

    async def zero_shot(self, body: Body) -> Any:
        given, template = body.fields.get("inputs"), body.get("hypothesis_template", str)
        texts, labels = body.texts("inputs", given), body.texts("candidate_labels", body.fields["candidate_labels"])
        if len(labels) == 1:  # As in transformers, one string may list them.
            labels = labels[0].split(",")
        if max(map(len, [*labels, template or ""])) > MAX_LABEL_CHARACTERS:
            raise Refusal(413, f"A label or the template has over {MAX_LABEL_CHARACTERS:,} characters. Shorten it.")
        if len(texts) * len(labels) > (most := self._settings.max_texts):
            raise Refusal(413, f"With each text once for each label, there are over {most:,} inputs (--max-texts).")
        work = Work(self._choose, (tuple(labels), template, body.get("multi_label", bool, False)))
        inputs = [(text,) for text in texts]
        found = await self._batcher.results(work, inputs, [len(labels) * size_of(each) for each in inputs])
        results = [[{"label": label, "score": score} for label, score in scores.items()] for scores in found]
        return results if isinstance(given, list) else results[0]

    async def predict_task(self, body: Body) -> Any:
        """A tagger's entities have the keys of transformers' pipeline. Other results are those of ``predict``."""
        form = '{"question": ..., "context": ...}' if self._asks else "a text, or a batch such as [[text], [text]]"
        inputs, is_batch = _texts_or_pairs(body, (2,) if self._asks else (1,), form)
        results = [
            _entities(result) if isinstance(result, Tagged) else dataclasses.asdict(result)
            for result in await self._run(self._predict, inputs)
        ]
        return results if is_batch else results[0]

    async def fill_mask(self, body: Body) -> Any:
        """As in transformers' pipeline, the list of texts and the list of masks are left out where there is one."""
        given = body.fields.get("inputs")
        texts = body.texts("inputs", given)
        top_k = body.count("top_k", MAX_FILLS, FillMaskSettings.top_k)
        targets = tuple(body.texts("targets", body.fields["targets"])) if body.fields.get("targets") else ()
        if len(targets) > MAX_FILLS or any(len(target) > MAX_FILLS for target in targets):
            raise Refusal(413, f'"targets" may have {MAX_FILLS} words, of {MAX_FILLS} characters each.', "targets")
        tokenizer, abilities = self._pretrained.tokenizer, self._pretrained.config.abilities
        spelling = SENTINEL_PATTERN if Ability.FILLS_SPANS in abilities else None
        masked = await _prepared(body, lambda: [MaskedText(text, tokenizer, spelling) for text in texts])
        if any(len(each.positions) > MAX_MASKS for each in masked):
            raise Refusal(413, f"A text has over {MAX_MASKS} masks. Split it.", "inputs")
        if (
            sum(len(each.text) * len(each.positions) for each in masked) * (len(targets) or top_k)
            > MAX_FILLED_CHARACTERS
        ):
            raise Refusal(413, f"The answer would have over {MAX_FILLED_CHARACTERS:,} characters. Send less text.")
        work, results = Work(self._fill, (top_k, targets)), []
        for filled in await self._batcher.results(work, texts, [len(each.ids) for each in masked]):
            masks = [
                [{"score": f.score, "token": f.token_id, "token_str": f.token, "sequence": f.sequence} for f in fills]
                for fills in filled.masks
            ]
            results.append(masks if len(masks) > 1 else masks[0])
        return results if isinstance(given, list) else results[0]


async def _prepared(body: Body, prepare: Callable[[], T]) -> T:
    return prepare() if body.size <= _SMALL_BODY else await asyncio.to_thread(prepare)


def _asks_for_fills(body: Body) -> bool:
    """huggingface_hub's client sends "parameters" to fill masks, and an object of texts to compare them."""
    given = body.fields.get("inputs")
    first = given[0] if given and isinstance(given, list) else given
    return isinstance(first, str) and (body.has_parameters or _MASK.search(first) is not None)


def _texts_or_pairs(body: Body, counts: Sequence[int], form: str) -> tuple[list[Texts], bool]:
    """The inputs of /predict, and whether they are a batch. Each has one of the ``counts`` of texts, as ``form`` says.

    In text-embeddings-inference a list of two strings is one pair. With "parameters", a list is always a batch.
    """
    given = body.fields.get("inputs")
    inputs = body.listed("inputs", given)
    is_batch = isinstance(given, list) and (body.has_parameters or not isinstance(given[0], str))
    found = []
    for each in inputs if is_batch else [given]:
        if isinstance(each, dict):
            names = ("question", "context") if "question" in each else ("text", "text_pair")
            each = [each[name] for name in names if name in each]
        texts = each if isinstance(each, list) else [each]
        if len(texts) not in counts:
            raise Refusal(422, f'"inputs" must be {form}.', "inputs")
        found.append(tuple(checked_text("inputs", text) for text in texts))
    return found, is_batch


def _entities(tagged: Tagged) -> list[dict[str, Any]]:
    return [
        {"entity_group": each.label, "score": each.score, "word": each.text, "start": each.start, "end": each.end}
        for each in tagged.entities
    ]
