"""``predict --labels``: classifying with no training, by entailment (Yin et al. 2019) or by a masked LM's words."""

import logging
from collections.abc import Iterable, Iterator, Sequence

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.files import listing, printable
from mlx_mlm.data.labelled.examples import PieceEncoder
from mlx_mlm.inference.forward import Forward, packed
from mlx_mlm.inference.inputs import CHUNK, Texts, chunks
from mlx_mlm.inference.masked_text import check_text
from mlx_mlm.models.config import Ability
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.pretrained.families.base import SEQUENCE
from mlx_mlm.pretrained.generation_kind import refuse_causal
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.tasks.classify import ClassifyPredictSettings
from mlx_mlm.tasks.classify.task import Classify, Prediction, piece_logits, prediction_of, single_text

logger = logging.getLogger(__name__)

HYPOTHESIS = "This example is {}."  # as in transformers
PROMPT = "This text is about {}."
MAX_LABELS = 1000


def label_words(given: Sequence[str]) -> dict[str, str]:
    """Each label, with the words that stand for it. One value lists the labels, with commas between them."""
    words = {}
    for each in given[0].split(",") if len(given) == 1 else given:
        check_text(each)
        name, divided, described = (part.strip() for part in each.partition("="))
        if not name or (divided and not described):
            raise MlxMlmError('--labels has an empty label. Write, for example, --labels "refund,delivery".')
        if name in words:
            raise MlxMlmError(f'--labels has "{printable(name, 60)}" twice. Keep one.')
        words[name] = described or name
    if len(words) > MAX_LABELS:
        raise MlxMlmError(f"--labels has over {MAX_LABELS:,} labels, which is the limit. Give fewer.")
    return words


class Entailment:
    """A label's score is how far the text entails the template with that label in it."""

    def __init__(self, forward: Forward, words: Sequence[str], settings: ClassifyPredictSettings) -> None:
        pretrained = forward.pretrained
        names = [label.lower() for label in pretrained.labels]
        entails = [number for number, name in enumerate(names) if name.startswith("entail")]
        if len(entails) != 1 or len(names) < 2:
            raise MlxMlmError(
                f"--labels needs a masked LM, or a model of inference with the label entailment. {pretrained.name} "
                f"has the labels {listing([printable(name, 40) for name in pretrained.labels])}. Leave out --labels."
            )
        self.entails = entails[0]
        opposites = (number for number, name in enumerate(names) if name.startswith(("contradict", "not", "non")))
        self.contradicts = next(opposites, -1 if self.entails == 0 else 0)
        self.forward, self.each_alone = forward, settings.multi_label or len(words) == 1
        self.hypotheses = [(settings.template or HYPOTHESIS).replace("{}", each) for each in words]
        self.encode = PieceEncoder(pretrained.tokenizer, settings.length(pretrained))

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        pieces = self.encode([(text, hypothesis) for text in texts for hypothesis in self.hypotheses])
        logits = np.array(list(piece_logits(self.forward, pieces))).reshape(len(texts), len(self.hypotheses), -1)
        return logits[..., self.entails] - (logits[..., self.contradicts] if self.each_alone else 0)

    def warn(self) -> None:
        self.encode.warn()
        self.encode.unknown.warn()


def _log_probabilities(arrays: tuple[Inputs, mx.array], model: MaskedLM) -> mx.array:
    inputs, tokens = arrays
    logits = model.logits(inputs)
    return logits[:, tokens] - mx.logsumexp(logits, axis=-1, keepdims=True)


class LabelWords:
    """The template follows the text, with a mask for each token of a label. Labels of one length share a pass.

    A label's score is the mean log-probability of its tokens, less what they have with no text. Without that
    correction, the commonest word would win (Zhao et al. 2021).
    """

    each_alone = False

    def __init__(self, forward: Forward, words: Sequence[str], settings: ClassifyPredictSettings) -> None:
        if settings.multi_label or len(words) < 2:
            raise MlxMlmError(
                "A masked LM can only choose one of two or more --labels. "
                "To judge each label alone, use a model of inference, such as cross-encoder/nli-deberta-v3-xsmall."
            )
        self.forward, self.tokenizer = forward, forward.pretrained.tokenizer
        self.length, self.cut = settings.length(forward.pretrained), 0
        before, _, after = (settings.template or PROMPT).partition("{}")
        self.groups: dict[tuple[int, ...], list[int]] = {}  # the labels of each masked template
        self.tokens: list[list[int]] = []
        for number, each in enumerate(words):
            encoding = self.tokenizer.backend.encode(f" {before}{each}{after}", add_special_tokens=False)
            starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
            inside = (ends > 1 + len(before)) & (starts < 1 + len(before) + len(each))
            self.tokens.append(np.array(encoding.ids, int)[inside].tolist())
            if not self.tokens[-1] or self.tokenizer.special_ids.intersection(self.tokens[-1]):
                raise MlxMlmError(f'The model has no tokens for "{printable(each, 60)}". Give the label other words.')
            if self.tokenizer.mask_id in encoding.ids:
                raise MlxMlmError("--template has a mask. Write {} where the label goes.")
            self.groups.setdefault(tuple(np.where(inside, self.tokenizer.mask_id, encoding.ids)), []).append(number)
        self.room = self.length - len(self.tokenizer.prefix) - len(self.tokenizer.suffix) - max(map(len, self.groups))
        if self.room < 1:
            raise MlxMlmError(f"The template fills all {self.length} tokens. Shorten it, or raise --max-seq-length.")
        self.priors = self._scores([""])

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        return self._scores(texts) - self.priors

    def _scores(self, texts: Sequence[str]) -> np.ndarray:
        tokenizer = self.tokenizer
        encodings = tokenizer.backend.encode_batch_fast(list(texts), add_special_tokens=False)
        self.cut += sum(len(encoding) > self.room for encoding in encodings)
        starts = [[*tokenizer.prefix, *encoding.ids[: self.room]] for encoding in encodings]
        scores = np.zeros((len(texts), len(self.tokens)))
        for template, labels in self.groups.items():
            masks = np.flatnonzero(np.array(template) == tokenizer.mask_id)
            wanted = np.array([self.tokens[label] for label in labels])  # (labels, masks)
            columns = np.arange(wanted.size).reshape(wanted.shape)
            for batch in packed([[*start, *template, *tokenizer.suffix] for start in starts], tokenizer.pad_id):
                firsts = np.array([at + len(starts[n]) for n, at in zip(batch.numbers, batch.starts, strict=True)])
                inputs, slots = batch.selecting((firsts[:, None] + masks).ravel())
                found = self.forward.values(_log_probabilities, (inputs, mx.array(wanted.ravel())))
                scores[np.ix_(batch.numbers, labels)] = found[slots.reshape(-1, 1, len(masks)), columns].mean(axis=-1)
        return scores

    def warn(self) -> None:
        if self.cut:
            logger.warning("Cut to %s tokens: %s.", f"{self.length:,}", counted(self.cut, "text"))


class ZeroShot(Classify):
    """It reads its inputs as a classifier does."""

    @classmethod
    def predict(
        cls, pretrained: Pretrained, inputs: Iterable[Texts], settings: ClassifyPredictSettings
    ) -> Iterator[Prediction]:
        refuse_causal(pretrained.config_keys, pretrained.name, "choose among --labels")
        is_masked_lm = "head" in pretrained.model and Ability.SCORES_MASKS in pretrained.config.abilities
        if pretrained.task != SEQUENCE and not is_masked_lm:
            raise MlxMlmError(
                f"--labels needs a masked LM such as BERT, or a model of inference, and {pretrained.name} is neither. "
                "Choose another --model, such as cross-encoder/nli-deberta-v3-xsmall."
            )
        words = label_words(settings.labels)
        kind = Entailment if pretrained.task == SEQUENCE else LabelWords
        score = kind(Forward(pretrained, settings.dtype, settings.quantize), list(words.values()), settings)
        for texts in chunks((single_text(each, "--labels") for each in inputs), max(1, CHUNK // len(words))):
            for text, logits in zip(texts, score(texts), strict=True):
                yield prediction_of((text,), list(words), logits, settings.top_k, multi_label=score.each_alone)
        score.warn()
