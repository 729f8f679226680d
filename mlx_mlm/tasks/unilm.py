"""UniLM (Dong et al. 2019): masked tokens are predicted in place, and each document gets one of three attentions."""

import copy
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.corpus import Corpus
from mlx_mlm.data.documents import Documents
from mlx_mlm.data.hashing import mix, uniform
from mlx_mlm.data.masking import Masked
from mlx_mlm.data.masking.lexicon import lexicon_of, ordinary_ids
from mlx_mlm.data.masking.sampling import changes, lengths
from mlx_mlm.data.packing import PADDING, Rows, RowSource, pack
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Batch, Draw, Objective
from mlx_mlm.objectives.mlm import EVALUATION_RATE, EVALUATION_SEED, MaskedLanguageModelling
from mlx_mlm.pretrained.generation_kind import UNILM, GenerationKind
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.tasks.mlm import MaskedLMTask
from mlx_mlm.tasks.train_settings import TrainSettings

BIDIRECTIONAL, LEFT_TO_RIGHT, SEQUENCE_TO_SEQUENCE = MODES = range(3)
_MODE, _CUT, _END = range(0x756E696C, 0x756E696C + 3)  # a random stream for each use


def with_spare_end(tokenizer: Tokenizer) -> Tokenizer:
    """A copy for packing, which ends each piece twice. That leaves room for the separator of a pair."""
    spare = copy.copy(tokenizer)
    spare.suffix = 2 * tokenizer.suffix
    return spare


class Arranged(NamedTuple):
    """Every array is (rows, length)."""

    rows: Rows
    modes: np.ndarray  # of each token's piece
    in_order: np.ndarray  # true for the tokens that see no later one, and that no earlier one sees


class UniLM(MaskedLanguageModelling):
    """Its rows must be packed :func:`with_spare_end`. Evaluation has the same modes and masks every time."""

    def __init__(self, model: MaskedLM, tokenizer: Tokenizer, **masking: Any) -> None:
        super().__init__(model, tokenizer, **masking)
        self._is_ordinary, self._lexicon = ordinary_ids(tokenizer), lexicon_of(tokenizer)

    def _cuts(self, rows: Rows, starts: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """For the pieces that begin at ``starts``: the start of a random word but the first, or -1 if there is none."""
        candidates = self._is_ordinary.take(rows.ids) & (rows.documents != PADDING)
        if not candidates.any():
            return np.full(len(starts), -1)
        words = self._lexicon.words(rows.ids, rows.documents, candidates)
        places = words.places[words.starts]
        firsts = np.searchsorted(places, starts)
        counts = lengths(firsts, len(places))
        chosen = firsts + 1 + (uniform(mix(_CUT, noise)) * (counts - 1)).astype(np.int64)
        return np.where(counts > 1, places.take(chosen, mode="clip"), -1)

    def arrange(self, rows: Rows, noise: np.ndarray) -> Arranged:
        """Draw each piece's mode. Its spare end moves between source and target, or else becomes padding."""
        shape, tokens = rows.ids.shape, np.arange(rows.ids.size)
        starts = np.flatnonzero(changes(rows.documents))
        sizes, piece_noise = lengths(starts, tokens.size), noise.take(starts)
        modes = (uniform(mix(_MODE, piece_noise)) * len(MODES)).astype(np.int64)
        cuts = self._cuts(rows, starts, piece_noise)
        modes[(modes == SEQUENCE_TO_SEQUENCE) & (cuts < 0)] = LEFT_TO_RIGHT

        modes, cuts, spares = (np.repeat(each, sizes) for each in (modes, cuts, starts + sizes - 1))
        is_pair = modes == SEQUENCE_TO_SEQUENCE
        is_target = is_pair & (tokens > cuts)
        sources = np.where(is_pair & (tokens == cuts), spares, tokens - is_target).reshape(shape)
        is_unused = (~is_pair & (tokens == spares)).reshape(shape)
        moved = Rows(
            np.where(is_unused, np.int32(self.tokenizer.pad_id), rows.ids.take(sources)),
            np.where(is_unused, np.int32(PADDING), rows.documents),
            rows.keys.take(sources),
        )
        return Arranged(moved, modes.reshape(shape), (is_target | (modes == LEFT_TO_RIGHT)).reshape(shape))

    def _mask_with_ends(self, arranged: Arranged, noise: np.ndarray, draw: Draw | None) -> Masked:
        """The end of a text that is read in order is masked like any token, so that the model learns to stop."""
        rows, rate = arranged.rows, EVALUATION_RATE
        if draw is not None:
            first, last = self.rate if isinstance(self.rate, tuple) else (self.rate, self.rate)
            rate = first + (last - first) * draw.progress
        is_end = np.roll(changes(rows.documents), -1, axis=1) & (rows.documents != PADDING)
        masked = self.mask(rows, draw)
        chosen = np.resize(is_end & arranged.in_order & (uniform(mix(_END, noise)) < rate), masked.ids.shape)
        return Masked(np.where(chosen, np.int32(self.tokenizer.mask_id), masked.ids), masked.targets | chosen)

    def batch(self, rows: Rows, draw: Draw | None) -> Batch:
        noise = mix(EVALUATION_SEED, rows.keys) if draw is None else mix(draw.seed, draw.epochs, rows.keys)
        arranged = self.arrange(rows, noise)
        masked = self._mask_with_ends(arranged, noise, draw)
        inputs, targets = self.in_slots(arranged.rows, masked, draw)
        shape = masked.ids.shape
        ranks = np.resize(arranged.in_order, shape) * np.arange(shape[1])
        types = np.resize(arranged.in_order & (arranged.modes == SEQUENCE_TO_SEQUENCE), shape)
        inputs = inputs._replace(
            layout=inputs.layout.with_ranks(ranks, ranks)._replace(whole=False),  # It has a mask in any case.
            types=mx.array(types.reshape(-1).astype(np.int32)),
        )
        counts = {"mlm": int(masked.targets.sum())}
        return Batch((inputs, targets), counts, int((arranged.rows.documents != PADDING).sum()))


class UniLMTask(MaskedLMTask):
    wording = MaskedLMTask.wording._replace(
        name="unified language modelling (UniLM)",
        command="mlx-mlm generate --model {} 'The start of a text'",
        held_out=", with the same kinds of attention and the same 15% masked",
    )

    def resolved(self, pretrained: Pretrained) -> TrainSettings:
        if len(pretrained.tokenizer.suffix) != 1:
            raise MlxMlmError(
                "--objective unilm needs a tokenizer that ends a text with one special token, such as [SEP], and that "
                f"of {self.settings.origin} does not. Choose another model or --tokenizer."
            )
        return super().resolved(pretrained)

    def generation_kind(self, pretrained: Pretrained) -> GenerationKind:
        return GenerationKind(UNILM)

    def rows(self, pretrained: Pretrained, texts: Documents, *, training: bool) -> RowSource:
        assert self.settings.max_seq_length
        packing = self.settings.packing if training else "documents"
        return pack(texts, with_spare_end(pretrained.tokenizer), self.settings.max_seq_length, packing)

    def objective(self, pretrained: Pretrained, data: Corpus) -> Objective:
        return UniLM(pretrained.model, pretrained.tokenizer, **self.masking(pretrained.tokenizer, data))

    def describe(self) -> str:
        return f"{super().describe()}, with attention both ways, left to right, or from a target to its source"
