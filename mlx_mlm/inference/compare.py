"""Compare two models on the same masks: overall, with a confidence interval, and word by word."""

import bisect
import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm import keywords
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import PathLike
from mlx_mlm.data.corpus import load_documents
from mlx_mlm.data.documents import Documents
from mlx_mlm.data.general import general_documents
from mlx_mlm.data.packing import pack
from mlx_mlm.data.sources import check_sources
from mlx_mlm.inference.evaluate import Evaluation, evaluation_batches, objective_for, row_groups, summarize
from mlx_mlm.inference.forward import Forward, in_numpy
from mlx_mlm.inference.masked_text import SPACE_MARKS
from mlx_mlm.inference.settings import CompareSettings
from mlx_mlm.keywords import Unpack
from mlx_mlm.models.config import Ability
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.ops import device
from mlx_mlm.ops.masked_loss import Targets, score_targets
from mlx_mlm.pretrained.families import require
from mlx_mlm.pretrained.generation_kind import refuse_causal
from mlx_mlm.pretrained.loading import Pretrained, as_masked_lm
from mlx_mlm.pretrained.tokenizer import Tokenizer, is_word_character

CONFIDENCE = 0.95
REACH = 16  # A word must end within this many tokens of its masked token.
MAX_WORDS = 200_000  # that a WordTally keeps
MAX_TOKENS = 2**31 - 1  # rows hold int32
# Text on which tokenizers with one vocabulary disagree, if they differ over case, accents, spaces or scripts.
_PROBE = "The  Doctor's CAFÉ in Paris,\tnaïve cafe\u0301: 1234.5 ﬁne X-rays (東京)!\nIt unhappily is."


@dataclass(frozen=True)
class Change:
    """After minus before, and the ends of its 95% confidence interval. One document gives no interval."""

    value: float
    low: float | None
    high: float | None


def change_over_documents(differences: np.ndarray, targets: np.ndarray) -> Change:
    """The mean change, from each document's summed difference and its number of targets, both (documents,).

    The variance is the jackknife's, leaving out a document at a time. Unlike the usual clustered estimate, it does
    not shrink when a few long documents hold most of the targets.
    """
    differences, targets = differences[targets > 0], targets[targets > 0]
    count, value = len(targets), float(differences.sum() / targets.sum())
    if count < 2:
        return Change(value, None, None)
    shifts = (differences - value * targets) / (targets.sum() - targets)
    margin = student_quantile(count - 1) * math.sqrt((count - 1) / count * np.square(shifts).sum())
    return Change(value, value - margin, value + margin)


def student_quantile(degrees: int) -> float:
    """The two-sided quantile of Student's t for ``CONFIDENCE``."""
    # With t = sqrt(degrees) tan(angle), the density of the angle is a power of its cosine.
    degrees = min(degrees, 10_000)  # beyond this it equals the normal quantile to four digits
    angles = np.linspace(0, math.pi / 2, 20_001)
    mass = np.append(0, np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1)))
    return math.sqrt(degrees) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, angles))


def _may_be_in_word(character: str) -> bool:
    """A token that holds only some bytes of a character decodes as U+FFFD, so that counts too."""
    return character == "\ufffd" or (character != "" and is_word_character(character))


class _Edges(NamedTuple):
    joins: bool  # it can continue the previous word
    open: bool  # the next token can continue it


class Words:
    """Finds the word around a token. A word is a run of letters and digits, with at least one letter."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._known: dict[int, _Edges] = {}

    def _edges(self, token: int) -> _Edges:
        if token not in self._known:
            backend, prefix = self.tokenizer.backend, self.tokenizer.subword_prefix
            piece = backend.id_to_token(token) or ""
            text = backend.decode([token]).removeprefix(prefix or "")
            joins = piece.startswith(prefix) if prefix else not piece.startswith(SPACE_MARKS)
            self._known[token] = _Edges(joins and _may_be_in_word(text[:1]), _may_be_in_word(text[-1:]))
        return self._known[token]

    def joined(self, left: int, right: int) -> bool:
        """Whether two tokens in a row belong to one word."""
        return self._edges(left).open and self._edges(right).joins

    def around(self, ids: Sequence[int], position: int) -> tuple[str, int] | None:
        """The word that ``ids[position]`` is part of, if any, and its start. ``ids`` must reach past both ends."""
        first = last = position
        while first > 0 and self.joined(ids[first - 1], ids[first]):
            first -= 1
        while last + 1 < len(ids) and self.joined(ids[last], ids[last + 1]):
            last += 1
        if last - first >= REACH:
            return None
        decode = self.tokenizer.backend.decode
        text = decode(ids[first : last + 1])
        if (word := text.strip()).isalpha():
            return word, first
        # The run has more than letters, such as a quotation mark spelled in bytes. Use the token's last character.
        ends = [len(decode(ids[first : token + 1])) for token in range(first, last + 1)]
        start = 0
        for inside, characters in itertools.groupby(text, is_word_character):
            word = "".join(characters)
            if inside and start < ends[position - first] <= start + len(word) and any(map(str.isalpha, word)):
                return word, first + bisect.bisect_right(ends, start)
            start += len(word)
        return None


@dataclass(frozen=True)
class WordChange:
    """``count`` occurrences had a token masked. ``before`` and ``after`` are the mean loss of those tokens."""

    word: str
    count: int
    before: float
    after: float


@dataclass(slots=True)
class _Sums:
    occurrences: int = 0
    targets: int = 0
    before: float = 0.0
    after: float = 0.0


class WordTally:
    def __init__(self, tokens: int) -> None:
        self.sums: dict[str, _Sums] = {}
        # A bit for each token of the corpus, since the pieces of one occurrence may come in rows far apart.
        self._counted = bytearray(tokens // 8 + 1)

    def add(self, word: str, start: int, before: float, after: float) -> None:
        """Count one target, of the occurrence of ``word`` at ``start``."""
        if word not in self.sums:
            if len(self.sums) >= MAX_WORDS:
                self.sums = dict(heapq.nlargest(MAX_WORDS // 2, self.sums.items(), lambda item: item[1].occurrences))
            self.sums[word] = _Sums()
        sums = self.sums[word]
        byte, bit = start // 8, 1 << start % 8
        sums.occurrences += not self._counted[byte] & bit
        self._counted[byte] |= bit
        sums.targets += 1
        sums.before += before
        sums.after += after

    def extremes(self, count: int, min_count: int) -> tuple[list[WordChange], list[WordChange]]:
        """The words whose loss fell most, and those whose loss rose most."""
        changes = sorted(
            (
                WordChange(word, sums.occurrences, sums.before / sums.targets, sums.after / sums.targets)
                for word, sums in self.sums.items()
                if sums.occurrences >= min_count
            ),
            key=lambda change: (change.after - change.before, change.word),
        )
        gained = [change for change in changes if change.after < change.before]
        lost = [change for change in reversed(changes) if change.after > change.before]
        return gained[:count], lost[:count]


@dataclass(frozen=True)
class Comparison:
    """``gained`` and ``lost`` start with the largest change. ``general`` is the same for general text."""

    before: Evaluation
    after: Evaluation
    loss_change: Change
    accuracy_change: Change
    gained: list[WordChange]
    lost: list[WordChange]
    general: "Comparison | None" = None


def compare(
    before: PathLike | Pretrained,
    after: PathLike | Pretrained,
    data: PathLike | Sequence[PathLike],
    **options: Unpack[keywords.Compare],
) -> Comparison:
    """Evaluate two models that share a vocabulary on the same masks of ``data``, as :func:`evaluate` would.

    Each model is a Hub id, a folder, or what ``load`` returned. The options are the flags of ``mlx-mlm compare``,
    with underscores: ``general_data``, ``min_count``, and so on.
    """
    settings = CompareSettings.build({"data": data, **options})
    check_sources([*settings.data, *settings.general_data])
    pair = [as_masked_lm(model) for model in settings.locate_each(before, after)]
    for model in pair:
        advice = "Or run `mlx-mlm eval` on each model: it masks the same text every time."
        require(Ability.SCORES_MASKS, model.config.model_type, model.name, advice)
        refuse_causal(model.config_keys, model.name, "score a masked token")
    _check_tokenizers(*pair)
    length = settings.row_length(min(model.config.max_length for model in pair))
    # Read both corpora first, so that an error in the second is reported before any slow work.
    tokenizer = pair[0].tokenizer
    corpora = [load_documents(settings.data, tokenizer, settings)]
    if settings.general and (found := general_documents(settings.general_data, tokenizer, settings)):
        corpora.append(found)
    if any(documents.tokens > MAX_TOKENS for documents in corpora):
        raise MlxMlmError(f"A comparison reads at most {MAX_TOKENS:,} tokens. Give it a sample of the text.")
    with device.working_memory():
        own, *general = (_compare_on(documents, pair, length, settings) for documents in corpora)
    return dataclasses.replace(own, general=general[0]) if general else own


def tokenizer_difference(first: Tokenizer, second: Tokenizer) -> str | None:
    """How two tokenizers differ, in words that follow "they have". None if they give the same ids."""
    ours, theirs = first.backend.get_vocab(), second.backend.get_vocab()
    if ours != theirs:
        shared = sum(theirs.get(token) == number for token, number in ours.items())
        return f"different vocabularies: {len(ours):,} and {len(theirs):,} tokens, of which {shared:,} share an id"
    if (first.mask_id, first.special_ids) != (second.mask_id, second.special_ids):
        return "different special tokens"
    if first.backend.encode(_PROBE).ids != second.backend.encode(_PROBE).ids:
        return "tokenizers that split the same text differently"
    return None


def _check_tokenizers(before: Pretrained, after: Pretrained) -> None:
    reason = tokenizer_difference(before.tokenizer, after.tokenizer)
    if reason is None:
        return
    raise MlxMlmError(
        f"{before.name} and {after.name} have {reason}. They cannot be given the same masks, and losses over "
        "different tokens are not comparable. Compare a model with one that was trained from it, on the same "
        "tokenizer; after `tokenizer extend`, the extended model is the one before."
    )


class _Positions(Documents):
    """Documents whose token ids are positions in the corpus. Packing them shows where each token ends up."""

    def gather(self, positions: np.ndarray) -> np.ndarray:
        return positions.astype(np.int32)


def _target_scores(arrays: tuple[Inputs, Targets], model: MaskedLM) -> tuple[mx.array, mx.array]:
    inputs, targets = arrays
    return score_targets(model.features(inputs), *model.vocabulary(), targets)


class _Scored(NamedTuple):
    """The targets of one batch."""

    documents: np.ndarray  # the index of each one's document
    places: np.ndarray  # among that document's tokens
    scores: np.ndarray  # (targets, models, 2): the loss, and whether the model was correct


def _scored(documents: Documents, models: list[Pretrained], length: int, batch_size: int | None) -> Iterator[_Scored]:
    tokenizer, lengths = models[0].tokenizer, documents.lengths
    firsts = np.cumsum(lengths, dtype=np.int64) - lengths
    rows = pack(documents, tokenizer, length, "documents")
    numbered = pack(
        _Positions((), firsts, lengths, documents.hashes, documents.unknowns), tokenizer, length, "documents"
    )
    forwards = [Forward(pretrained) for pretrained in models]
    batches = evaluation_batches(objective_for(forwards[0], rows), rows, batch_size)
    for batch, indices in zip(batches, row_groups(rows, batch_size), strict=True):
        (inputs, targets), count = batch.arrays, batch.counts["mlm"]
        scores = np.empty((count, len(models), 2))
        for which, forward in enumerate(forwards):
            losses, best = forward(_target_scores, (inputs, targets))
            scores[:, which] = np.stack([in_numpy(losses), in_numpy(best == targets.ids)], axis=1)[:count]
        positions = numbered.take(indices).ids.ravel()[np.array(inputs.selection.index)[:count]]
        owners = np.searchsorted(firsts, positions, side="right") - 1
        yield _Scored(owners, positions - firsts[owners], scores)


def sums_by_document(documents: Documents, model: Pretrained, length: int, batch_size: int | None) -> np.ndarray:
    """(documents, 3): the summed loss, the correct targets and the targets, on the masks of ``evaluate``."""
    sums = np.zeros((len(documents), 3))
    for owners, _, scores in _scored(documents, [model], length, batch_size):
        np.add.at(sums[:, :2], owners, scores[:, 0])
        np.add.at(sums[:, 2], owners, 1)
    return sums


def _compare_on(documents: Documents, pair: list[Pretrained], length: int, settings: CompareSettings) -> Comparison:
    tokenizer, lengths = pair[0].tokenizer, documents.lengths
    firsts = np.cumsum(lengths, dtype=np.int64) - lengths
    # Duplicate documents are not independent samples, so they count as one.
    distinct, groups = np.unique(documents.hashes, return_inverse=True)
    counts = np.zeros(len(distinct), np.int64)
    sums = np.zeros((len(distinct), 2, 2))  # by document, by model: loss and correct
    words, tally = Words(tokenizer), WordTally(documents.tokens)

    for owners, places, scores in _scored(documents, pair, length, settings.batch_size):
        np.add.at(sums, groups[owners], scores)
        np.add.at(counts, groups[owners], 1)
        if not settings.words:
            continue
        # Words are read from the document and not the row, whose end may cut one in two.
        positions = firsts[owners] + places
        offsets = places[:, None] + np.arange(-REACH, REACH + 1)
        inside = (offsets >= 0) & (offsets < lengths[owners, None])
        near = np.where(inside, documents.gather(documents.starts[owners, None] + offsets * inside), tokenizer.pad_id)
        for ids, position, both in zip(near.tolist(), positions.tolist(), scores[:, :, 0].tolist(), strict=True):
            if found := words.around(ids, REACH):
                tally.add(found[0], position - REACH + found[1], *both)

    before, after = (
        summarize(pretrained, documents, loss, correct, int(counts.sum()))
        for pretrained, (loss, correct) in zip(pair, sums.sum(axis=0).tolist(), strict=True)
    )
    loss, accuracy = (change_over_documents(column, counts) for column in (sums[:, 1] - sums[:, 0]).T)
    return Comparison(before, after, loss, accuracy, *tally.extremes(settings.words, settings.min_count))
