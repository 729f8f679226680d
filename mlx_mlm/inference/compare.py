"""Two models on the same masks: what one gained over the other, and what it lost."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.corpus import Documents, check_sources, load_documents
from mlx_mlm.data.packing import pack
from mlx_mlm.inference.compare_interval import Change, change_over_documents
from mlx_mlm.inference.compare_words import REACH, WordChange, Words, WordTally
from mlx_mlm.inference.evaluate import Evaluation, PathLike, evaluation_batches, objective_for, row_groups, summarize
from mlx_mlm.inference.evaluation_settings import CompareSettings
from mlx_mlm.inference.forward import Forward, in_numpy
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.ops import device
from mlx_mlm.ops.masked_loss import Targets, score_targets
from mlx_mlm.pretrained.loading import Pretrained, load

MOST_TOKENS = 2**31 - 1  # rows hold int32
# Text on which tokenizers with one vocabulary disagree, if they differ over case, accents, spaces or scripts.
_PROBE = "The  Doctor's CAFÉ in Paris,\tnaïve cafe\u0301: 1234.5 ﬁne X-rays (東京)!\nIt unhappily is."


@dataclass(frozen=True)
class Comparison:
    """``gained`` and ``lost`` start with the largest change. ``general`` is the same for the general corpus."""

    before: Evaluation
    after: Evaluation
    loss_change: Change
    accuracy_change: Change
    gained: list[WordChange]
    lost: list[WordChange]
    general: "Comparison | None" = None


def compare(
    before: PathLike | Pretrained, after: PathLike | Pretrained, data: PathLike | Sequence[PathLike], **options: Any
) -> Comparison:
    """Evaluate two models that share a vocabulary on the same masks of ``data``, as :func:`evaluate` would.

    Each model is a Hub id, a folder, or what ``load`` returned. The options are the flags of ``mlx-mlm compare``,
    with underscores: ``general_data``, ``min_count``, and so on.
    """
    settings = CompareSettings.build({"data": data, **options})
    check_sources([*settings.data, *settings.general_data])
    pair = [model if isinstance(model, Pretrained) else load(model) for model in (before, after)]
    for model in pair:
        if model.config.model_type == "t5":
            raise MlxMlmError(
                f"{model.name} is a T5 model, and a comparison needs a score for each masked word. "
                "Run `mlx-mlm eval` on each model instead: it removes the same spans every time."
            )
    _check_tokenizers(*pair)
    length = settings.row_length(min(model.config.max_length for model in pair))
    # Both are read first, so that a fault in the second does not wait for an evaluation of the first.
    corpora = [
        load_documents(sources, pair[0].tokenizer, settings)
        for sources in (settings.data, settings.general_data)
        if sources
    ]
    if any(documents.tokens > MOST_TOKENS for documents in corpora):
        raise MlxMlmError(f"A comparison reads at most {MOST_TOKENS:,} tokens. Give it a sample of the text.")
    with device.working_memory():
        own, *general = (_compare_on(documents, pair, length, settings) for documents in corpora)
    return dataclasses.replace(own, general=general[0]) if general else own


def _check_tokenizers(before: Pretrained, after: Pretrained) -> None:
    first, second = before.tokenizer, after.tokenizer
    ours, theirs = first.backend.get_vocab(), second.backend.get_vocab()
    if ours != theirs:
        shared = sum(theirs.get(token) == number for token, number in ours.items())
        reason = f"different vocabularies: {len(ours):,} and {len(theirs):,} tokens, of which {shared:,} share an id"
    elif (first.mask_id, first.special_ids) != (second.mask_id, second.special_ids):
        reason = "different special tokens"
    elif first.backend.encode(_PROBE).ids != second.backend.encode(_PROBE).ids:
        reason = "tokenizers that split the same text differently"
    else:
        return
    raise MlxMlmError(
        f"{before.name} and {after.name} have {reason}. They cannot be given the same masks, and losses over "
        "different tokens are not comparable. Compare a model with one that was trained from it, on the same "
        "tokenizer; after `tokenizer extend`, the extended model is the one before."
    )


class _Places(Documents):
    """Documents in which each token is its own number in the corpus. Packed, they show where every token went."""

    def gather(self, positions: np.ndarray) -> np.ndarray:
        return positions.astype(np.int32)


def _target_scores(arrays: tuple[Inputs, Targets], model: MaskedLM) -> tuple[mx.array, mx.array]:
    inputs, targets = arrays
    return score_targets(model.features(inputs), *model.vocabulary(), targets)


def _compare_on(documents: Documents, pair: list[Pretrained], length: int, settings: CompareSettings) -> Comparison:
    tokenizer, lengths = pair[0].tokenizer, documents.lengths
    firsts = np.cumsum(lengths, dtype=np.int64) - lengths
    rows = pack(documents, tokenizer, length, "documents")
    numbered = pack(_Places((), firsts, lengths, documents.hashes, documents.unknowns), tokenizer, length, "documents")
    # Copies of a document are no new evidence, so they count as one.
    distinct, groups = np.unique(documents.hashes, return_inverse=True)
    counts = np.zeros(len(distinct), np.int64)
    sums = np.zeros((len(distinct), 2, 2))  # by document, by model: loss and correct
    words, tally = Words(tokenizer), WordTally(documents.tokens)

    forwards = [Forward(pretrained) for pretrained in pair]
    batches = evaluation_batches(objective_for(forwards[0], rows), rows, settings.batch_size)
    for batch, indices in zip(batches, row_groups(rows, settings.batch_size), strict=True):
        (inputs, targets), count = batch.arrays, batch.counts["mlm"]
        scores = np.empty((count, 2, 2))
        for which, forward in enumerate(forwards):
            losses, best = forward(_target_scores, (inputs, targets))
            scores[:, which] = np.stack([in_numpy(losses), in_numpy(best == targets.ids)], axis=1)[:count]
        places = numbered.take(indices).ids.ravel()[np.array(inputs.selection.index)[:count]]
        owners = np.searchsorted(firsts, places, side="right") - 1
        np.add.at(sums, groups[owners], scores)
        np.add.at(counts, groups[owners], 1)
        if not settings.words:
            continue
        # Words are read from the document and not the row, whose end may cut one in two.
        offsets = (places - firsts[owners])[:, None] + np.arange(-REACH, REACH + 1)
        inside = (offsets >= 0) & (offsets < lengths[owners, None])
        near = np.where(inside, documents.gather(documents.starts[owners, None] + offsets * inside), tokenizer.pad_id)
        for ids, place, both in zip(near.tolist(), places.tolist(), scores[:, :, 0].tolist(), strict=True):
            if found := words.around(ids, REACH):
                tally.add(found[0], place - REACH + found[1], *both)

    before, after = (
        summarize(pretrained, documents, loss, correct, int(counts.sum()))
        for pretrained, (loss, correct) in zip(pair, sums.sum(axis=0).tolist(), strict=True)
    )
    loss, accuracy = (change_over_documents(column, counts) for column in (sums[:, 1] - sums[:, 0]).T)
    return Comparison(before, after, loss, accuracy, *tally.extremes(settings.words, settings.min_count))
