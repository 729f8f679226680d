"""Loads the sources of ``--data`` as documents for training and validation."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.documents import Documents, among, hold_out, join, resize
from mlx_mlm.data.duplicates import find_copies
from mlx_mlm.data.files import listing, printable
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.sources import check_sources, held_out_files, open_source, training_files
from mlx_mlm.data.store import tokenized
from mlx_mlm.pretrained.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# The automatic split: a share of the tokens, within bounds that keep evaluation meaningful and quick.
VALID_SHARE, MAX_VALID_SHARE = 0.05, 0.25
MIN_VALID_TOKENS, MAX_VALID_TOKENS = 20, 50_000
MAX_REPEATS = 1000
MIN_DEDUPLICATED_TOKENS = 512  # By default, duplicates stay if less than one full row would be left.


@dataclass(frozen=True)
class Corpus:
    """Documents to train on, and documents held out. No document is in both."""

    train: Documents
    valid: Documents | None
    terms: tuple[str, ...] = ()
    """The glossary's terms, which are masked more often than other words."""

    @property
    def fingerprint(self) -> str:
        """Changes with the documents, their mixture, the split and the terms, but not with paths or times."""
        valid = "" if self.valid is None else self.valid.fingerprint
        return hashlib.sha256("\n".join([f"{self.train.fingerprint} {valid}", *self.terms]).encode()).hexdigest()


def load_documents(sources: Sequence[str], tokenizer: Tokenizer, options: ReadOptions) -> Documents:
    """Documents to evaluate on. If a source has splits, its test split is used, or else its validation split."""
    check_sources(sources)
    return join([_held_out_part(source, ("test", "valid"), tokenizer, options) for source in sources])


def load_corpus(
    sources: Sequence[str],
    tokenizer: Tokenizer,
    options: ReadOptions,
    *,
    valid_sources: Sequence[str] = (),
    valid_fraction: float | None = None,
    weights: Sequence[float] = (),
    deduplicate: bool | None = None,
    near_copies: bool = True,
) -> Corpus:
    """Read and tokenize ``sources``, or find them in the token store.

    Validation is ``valid_sources``; or ``valid_fraction`` of the tokens (0: none); or a source's own validation split;
    or a small automatic share. ``weights`` are the sources' shares of the training tokens: an epoch is then one pass
    over the first source, and the others are sampled or repeated to match.

    ``deduplicate`` removes exact and near copies, before any repeats; None does so unless too little would be left.
    In any case, no near copy of a validation document is trained on. Without ``near_copies``, as in the runs of
    earlier releases, nothing is removed or kept apart but the exact copies of validation documents.
    """
    check_sources(sources)
    check_sources([*sources, *valid_sources])
    _check_settings(sources, valid_sources, valid_fraction, weights)
    parts, valid_parts = [], []
    for name in sources:
        with open_source(name) as source:
            train_files, valid_files = training_files(source, validate=valid_fraction is None and not valid_sources)
            parts.append(tokenized(train_files, name, tokenizer, options))
            if valid_files:
                valid_parts.append(tokenized(valid_files, f"the validation split of {name}", tokenizer, options))
    if valid_fraction != 0:
        valid_parts += [_held_out_part(name, ("valid", "test"), tokenizer, options) for name in valid_sources]

    shares = [weight / sum(weights) for weight in weights]
    if not shares:
        parts = [join(parts)]
    names = list(sources) if shares else [listing(sources)]
    valid = join(valid_parts) if valid_parts else None
    if valid is not None:
        parts = _without_held_out(parts, valid)
    has_copies = True
    if near_copies and (deduplicate is not False or valid is not None):
        results = [_without_copies(name, part, valid, deduplicate) for name, part in zip(names, parts, strict=True)]
        parts = [part for part, _ in results]
        has_copies = len(parts) > 1 or results[0][1]  # Weighted sources may hold copies of each other.
    if valid is None and valid_fraction != 0:
        groups = _grouped(parts) if near_copies and has_copies else parts
        if len(hashes := _held_out_hashes(groups, shares or [1.0], valid_fraction)):
            chosen = [among(group, hashes) for group in groups]
            valid = join([part.select(mask) for part, mask in zip(parts, chosen, strict=True)])
            parts = [part.select(~mask) for part, mask in zip(parts, chosen, strict=True)]
            _check_text_is_left(parts)
    return Corpus(_mixed(sources, parts, shares) if shares else parts[0], valid)


def _check_text_is_left(parts: Sequence[Documents]) -> None:
    if not all(map(len, parts)):
        raise MlxMlmError(
            "Every document of a training source is also in the validation data, so nothing is left to train on. "
            "Validate on other text, or pass --valid-fraction 0."
        )


def _without_held_out(parts: Sequence[Documents], valid: Documents) -> list[Documents]:
    left = [part.select(~among(part, valid.hashes)) for part in parts]
    _check_text_is_left(left)
    if dropped := sum(map(len, parts)) - sum(map(len, left)):
        log.warning("Training documents left out because the validation data has them too: %s.", f"{dropped:,}")
    return left


def _without_copies(
    name: str, part: Documents, valid: Documents | None, deduplicate: bool | None
) -> tuple[Documents, bool]:
    """``part`` without near copies of ``valid``, and if asked without its own; and whether it still has its own."""
    name = printable(name)
    held_out = 0 if valid is None else len(valid)
    documents = part if valid is None else join([valid, part])
    original = find_copies(documents, held_out).original[held_out:] - held_out
    is_held_out = original < 0
    if is_held_out.all():
        log.warning("%s: every document is a near copy of a validation document, so scores will be too good.", name)
        return part, True
    if count := int(is_held_out.sum()):
        log.warning("Training documents left out because the validation data has near copies: %s.", f"{count:,}")

    is_kept = original == np.arange(len(part))
    is_copy = ~is_kept & ~is_held_out
    if is_copy.any() and deduplicate is not False:
        kept = part.select(is_kept)
        if deduplicate or kept.tokens >= MIN_DEDUPLICATED_TOKENS:
            copies = part.select(is_copy)
            near = len(np.unique(copies.hashes[copies.hashes != part.hashes[original[is_copy]]]))
            log.log(
                logging.WARNING if copies.tokens > kept.tokens else logging.INFO,
                "%s: removed %s and %s of %s, with %.3g%% of the tokens. --no-deduplicate keeps them.",
                *(name, counted(len(copies) - near, "exact duplicate"), counted(near, "near duplicate")),
                *(counted(len(part), "document"), 100 * copies.tokens / part.tokens),
            )
            return kept, False
        log.info(
            "%s: kept %s, since only %s would be left to train on. --deduplicate removes them.",
            *(name, counted(int(is_copy.sum()), "duplicate"), counted(kept.tokens, "token")),
        )
    return part.select(~is_held_out) if count else part, bool(is_copy.any())


def _grouped(parts: Sequence[Documents]) -> list[Documents]:
    """``parts``, with one hash for all the documents that are exact or near copies of each other."""
    documents = join(parts)
    hashes = documents.hashes[find_copies(documents).group]
    ends = np.cumsum([len(part) for part in parts])
    return [replace(part, hashes=hashes[end - len(part) : end]) for part, end in zip(parts, ends, strict=True)]


def _check_settings(
    sources: Sequence[str], valid_sources: Sequence[str], fraction: float | None, weights: Sequence[float]
) -> None:
    if fraction is not None and not 0 <= fraction < 1:
        raise MlxMlmError(f"--valid-fraction must be at least 0 and less than 1, not {fraction}.")
    if fraction and valid_sources:
        raise MlxMlmError("--valid-data and --valid-fraction both say what to validate on. Keep one.")
    if weights and len(weights) != len(sources):
        raise MlxMlmError(f"Give one weight for each --data, or none: got {len(weights)} for {len(sources)}.")
    if not all(0 < weight < math.inf for weight in weights):
        raise MlxMlmError(f"The weights of the sources must be more than 0, not {', '.join(map(str, weights))}.")


def _held_out_part(name: str, preferred: Sequence[str], tokenizer: Tokenizer, options: ReadOptions) -> Documents:
    with open_source(name) as source:
        return tokenized(*held_out_files(source, preferred), tokenizer, options)


def _held_out_hashes(parts: Sequence[Documents], shares: Sequence[float], fraction: float | None) -> np.ndarray:
    """Hashes to hold out from each part, in the proportions of training as far as the parts' sizes allow."""
    epoch_tokens = parts[0].tokens / shares[0]
    chosen = [np.empty(0, np.uint64)]
    for part, share in zip(parts, shares, strict=True):
        tokens = min(part.tokens, share * epoch_tokens)
        if fraction is None:
            budget = max(min(VALID_SHARE * tokens, share * MAX_VALID_TOKENS), MIN_VALID_TOKENS)
            limit = MAX_VALID_SHARE * part.tokens
            if limit >= MIN_VALID_TOKENS:
                chosen.append(hold_out(part, budget, limit))
        else:
            chosen.append(hold_out(part, fraction * tokens, part.tokens))
    if not any(map(len, chosen)):
        log.warning(
            "There are too few distinct documents to hold any out, so there will be no validation. "
            "To validate, add text or pass --valid-data."
        )
    return np.concatenate(chosen)


def _mixed(names: Sequence[str], parts: Sequence[Documents], shares: Sequence[float]) -> Documents:
    resized = []
    for name, part, share in zip(names, parts, shares, strict=True):
        passes = parts[0].tokens * (share / shares[0]) / part.tokens
        if passes > MAX_REPEATS:
            raise MlxMlmError(
                f"At these weights {name} would be repeated {passes:,.0f} times in one epoch; the limit is "
                f"{MAX_REPEATS:,}. Lower its weight, or name it first so that an epoch is one pass over it."
            )
        resized.append(resize(part, max(1, round(passes * part.tokens))))
        log.info("%s: %.3g%% of the training tokens, %.3g of its text in each epoch.", name, 100 * share, passes)
    return join(resized)
