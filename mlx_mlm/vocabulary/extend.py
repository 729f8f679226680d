"""Give a model tokens for the words of a domain that its tokenizer splits worst."""

import collections
import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_unflatten

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.sources import check_sources
from mlx_mlm.pretrained.loading import Pretrained, load, named_parameters
from mlx_mlm.pretrained.matching import BIAS, DECODER, EMBEDDING
from mlx_mlm.pretrained.quantization import make_plain, quantization_of
from mlx_mlm.pretrained.saving import save
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.vocabulary.output import output_folder, remove_side_files
from mlx_mlm.vocabulary.sample import read_sample, tokens_per_word
from mlx_mlm.vocabulary.settings import ExtendSettings
from mlx_mlm.vocabulary.whole_words import WholeWords, whole_words

log = logging.getLogger(__name__)

_BATCH = 10_000  # words tokenized at once


@dataclass(frozen=True)
class Extension:
    """``words`` are the new tokens in the order of their ids, those that save most first."""

    output: Path
    words: tuple[str, ...]
    vocab_size: int
    tokens_per_word_before: float
    tokens_per_word_after: float


def extend_tokenizer(data: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], **options: Any) -> Extension:
    """Write ``model`` to ``output`` with up to ``add`` more words, whose rows start as the mean of their old pieces'.

    The options are the flags of ``mlx-mlm tokenizer extend``, with underscores.
    """
    settings = ExtendSettings.build({"data": data, **options})
    check_sources(settings.data)
    folder = output_folder(settings.output, overwrite=settings.overwrite)
    pretrained = load(settings.model)
    if folder.exists() and folder.samefile(pretrained.folder):
        raise MlxMlmError(f"{folder} is the model to extend. Choose another --output.")
    old = pretrained.tokenizer
    rules = whole_words(old.backend, settings.model)
    sample = read_sample(settings.data, settings, settings.sample_size)
    pieces = _worst_split(sample, old, rules, settings)
    new = Tokenizer(rules.extended(list(pieces)), old.special_tokens)
    first = max(old.backend.get_vocab().values()) + 1
    _check(old, new, list(pieces), first, settings.model)

    if quantization_of(pretrained.model):
        logging.getLogger(__name__).info("%s is quantised. The extended model is not.", settings.model)
    make_plain(pretrained.model)
    extended = dataclasses.replace(_with_rows(pretrained, first, list(pieces.values())), tokenizer=new)
    save(extended, folder)
    remove_side_files(folder)
    before, after = (tokens_per_word(tokenizer, sample) for tokenizer in (old, new))
    return Extension(folder, tuple(pieces), extended.config.vocab_size, before, after)


def _ids(tokenizer: Tokenizer, words: Sequence[str]) -> list[list[int]]:
    """Each word's ids, as it stands after a space."""
    ids = []
    for start in range(0, len(words), _BATCH):
        spaced = [f" {word}" for word in words[start : start + _BATCH]]
        ids += [encoding.ids for encoding in tokenizer.backend.encode_batch_fast(spaced, add_special_tokens=False)]
    return ids


def _worst_split(
    sample: Sequence[str], tokenizer: Tokenizer, rules: WholeWords, settings: ExtendSettings
) -> dict[str, list[int]]:
    """The words that would save most tokens, with their present ids."""
    counts: collections.Counter[str] = collections.Counter()
    for chunk, count in collections.Counter(chunk for part in sample for chunk in part.split()).items():
        for word in rules.words(chunk):
            counts[word] += count
    common = [word for word, count in counts.items() if count >= settings.min_count]
    pieces = {
        word: ids
        for word, ids in zip(common, _ids(tokenizer, common), strict=True)
        if len(ids) > 1 and tokenizer.special_ids.isdisjoint(ids)
    }
    if not pieces:
        raise MlxMlmError(
            f"There is nothing to add: {settings.model} splits no word that occurs {settings.min_count} times or more "
            "in this text. Add text, or lower --min-count."
        )
    if len(pieces) < settings.add:
        log.info("Only %s words are split and occur often enough to be added.", f"{len(pieces):,}")
    ranked = sorted(pieces, key=lambda word: (-counts[word] * (len(pieces[word]) - 1), word))
    return {word: pieces[word] for word in ranked[: settings.add]}


def _check(old: Tokenizer, new: Tokenizer, words: Sequence[str], first: int, name: str) -> None:
    """A pipeline can hold rules that nobody has foreseen, and rows at the wrong ids would go unnoticed."""
    added = old.backend.get_added_tokens_decoder()
    moved = any(new.backend.token_to_id(token.content) != index for index, token in added.items())
    if moved or _ids(new, words) != [[index] for index in range(first, first + len(words))]:
        raise MlxMlmError(f"The tokenizer of {name} does not take new words as it should. Choose another --model.")


def _with_rows(pretrained: Pretrained, first: int, pieces: Sequence[list[int]]) -> Pretrained:
    """Put the mean of each list of rows at the ids from ``first`` on. Spare rows are used before a table grows."""
    parameters: Mapping[str, mx.array] = named_parameters(pretrained.model)
    for name in parameters.keys() & {EMBEDDING, DECODER, BIAS}:
        table = parameters[name]
        rows = mx.stack([table[mx.array(ids)].astype(mx.float32).mean(axis=0) for ids in pieces]).astype(table.dtype)
        grown = mx.concatenate([table[:first], rows, table[first + len(pieces) :]])
        mx.eval(grown)
        pretrained.model.update(tree_unflatten([(name, grown)]))
    size = max(pretrained.config.vocab_size, first + len(pieces))
    return dataclasses.replace(pretrained, config=dataclasses.replace(pretrained.config, vocab_size=size))
