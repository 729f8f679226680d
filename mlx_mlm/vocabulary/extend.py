"""Add tokens to a model for the words of a domain that its tokenizer splits most.

The new tokens must match only whole words, and each kind of tokenizer needs its own way to ensure that. WordPiece and
Unigram would also match an ordinary entry at the start of a longer word, and so would the merges that lead to it in
BPE. All three ways use only the features of tokenizer.json, so transformers gives the same ids.
"""

import collections
import dataclasses
import itertools
import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import tokenizers
from mlx.utils import tree_unflatten
from tokenizers import AddedToken

from mlx_mlm import keywords
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.outputs import checked_folder, expanded, is_same
from mlx_mlm.common.settings import PathLike
from mlx_mlm.data.sources import check_sources
from mlx_mlm.keywords import Unpack
from mlx_mlm.pretrained.companion_files import with_sentence_files
from mlx_mlm.pretrained.loading import Pretrained, as_masked_lm, load_for, named_parameters
from mlx_mlm.pretrained.matrices import make_plain, quantization_of
from mlx_mlm.pretrained.model_folder import writing_model
from mlx_mlm.pretrained.saving import save
from mlx_mlm.pretrained.sentence_files import MODULES
from mlx_mlm.pretrained.tensor_names import BIAS, DECODER, EMBEDDING
from mlx_mlm.pretrained.tokenizer import Tokenizer, is_word_character
from mlx_mlm.vocabulary.settings import ExtendSettings
from mlx_mlm.vocabulary.train import read_sample, tokens_per_word

LONGEST_WORD = 48
SPACE = "▁"
MARK = "\ufdd0"  # a noncharacter, which Unicode reserves for internal use
log = logging.getLogger(__name__)

_BATCH = 10_000  # words tokenized at once
_REST = "head.rest.weight"  # see MaskedLM.output_parts


def _is_word(text: str) -> bool:
    return len(text) <= LONGEST_WORD and all(map(is_word_character, text)) and any(map(str.isalpha, text))


class WholeWords(ABC):
    """How one kind of tokenizer splits text into words, and how new words are added to it."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        self.file: dict[str, Any] = json.loads(backend.to_str())

    def words(self, chunk: str) -> list[str]:
        """The normalised words that could become tokens, in some text that follows a space."""
        return [word for unit in self._units(f" {chunk}") if _is_word(word := self._word(unit))]

    def _units(self, text: str) -> list[str]:
        """The pre-tokenizer's output for the normalised text."""
        normalizer = self.backend.normalizer
        text = normalizer.normalize_str(text) if normalizer else text
        return [unit for unit, _ in self.backend.pre_tokenizer.pre_tokenize_str(text)]

    @abstractmethod
    def _word(self, unit: str) -> str:
        """The word in one piece of the pre-tokenizer's output, or "" if it has none."""

    @abstractmethod
    def extended(self, words: Sequence[str]) -> tokenizers.Tokenizer:
        """A new tokenizer, in which ``words`` have the ids after the last old one, in order. Call it once."""

    def _built(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(json.dumps(self.file))


class _WordPiece(WholeWords):
    """Its tokens hold no spaces, so an added token with ``single_word`` matches only whole words."""

    def _word(self, unit: str) -> str:
        return unit

    def extended(self, words: Sequence[str]) -> tokenizers.Tokenizer:
        backend = self._built()
        backend.add_tokens([AddedToken(word, single_word=True, normalized=True) for word in words])
        return backend


class _Bpe(WholeWords):
    """With ``ignore_merges``, an entry that no merge produces is used only for a whole word that equals it."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        super().__init__(backend)
        self.byte_level = '"ByteLevel"' in json.dumps(self.file["pre_tokenizer"])

    def _text(self, unit: str) -> str:
        return tokenizers.decoders.ByteLevel().decode([unit]) if self.byte_level else unit.replace(SPACE, " ")

    def _word(self, unit: str) -> str:
        text = self._text(unit)
        return text[1:] if text.startswith(" ") else ""

    def extended(self, words: Sequence[str]) -> tokenizers.Tokenizer:
        model, added = self.file["model"], {token["content"]: token["id"] for token in self.file["added_tokens"]}
        if not model.get("ignore_merges"):
            self._make_unreachable(
                {token for token in model["vocab"].keys() - added.keys() if self._would_become_reachable(token)}
            )
        # An added token that is not in the model is numbered after the model's last, so it would move.
        model["vocab"] |= added
        first = max(model["vocab"].values()) + 1
        model["vocab"] |= {self._units(f" {word}")[-1]: index for index, word in enumerate(words, first)}
        model["ignore_merges"] = True
        return self._built()

    def _would_become_reachable(self, token: str) -> bool:
        """Whether ``token`` is an old entry that no merge produces, but that ``ignore_merges`` would start to use."""
        return len(self.backend.model.tokenize(token)) > 1 and self._units(self._text(token)) == [token]

    def _make_unreachable(self, tokens: set[str]) -> None:
        """Rename these tokens so that no text produces them. They keep their ids."""
        model = self.file["model"]
        for token in tokens:
            index = model["vocab"].pop(token)
            model["vocab"][f"[unreachable{index}]"] = index
        model["merges"] = [pair for pair in model["merges"] if tokens.isdisjoint((*pair, "".join(pair)))]


class _Unigram(WholeWords):
    """The normaliser puts a mark before each whole new word, and only the new pieces hold that mark."""

    def _word(self, unit: str) -> str:
        # A unit runs up to the next space, so punctuation may follow the word.
        if not unit.startswith(SPACE):
            return ""
        word = "".join(itertools.takewhile(is_word_character, unit[1:]))
        return "" if unit.startswith("_", 1 + len(word)) else word

    def extended(self, words: Sequence[str]) -> tokenizers.Tokenizer:
        file, pieces = self.file, self.file["model"]["vocab"]
        lowest = min(score for _, score in pieces)
        # An added token that is not in the model is numbered after the model's last, so it would move.
        pieces += [[token["content"], lowest] for token in file["added_tokens"] if token["id"] >= len(pieces)]
        pieces += [[SPACE + MARK + word, 0.0] for word in words]
        # The first word of a text counts only if the tokenizer gives it a space.
        before = rf"(?<![^\s{SPACE}])" if '"always"' in json.dumps(file["pre_tokenizer"]) else rf"(?<=[\s{SPACE}])"
        pattern = rf"{before}(?={_any_of(sorted(words))}(?![\p{{L}}\p{{M}}\p{{N}}_]))"
        marking = {"type": "Replace", "pattern": {"Regex": pattern}, "content": MARK}
        unmarking = {"type": "Replace", "pattern": {"String": MARK}, "content": ""}
        file["normalizer"] = {"type": "Sequence", "normalizers": [*filter(None, [file["normalizer"]]), marking]}
        file["decoder"] = {"type": "Sequence", "decoders": [unmarking, *filter(None, [file["decoder"]])]}
        return self._built()


def _any_of(words: Sequence[str]) -> str:
    """A regular expression for sorted words, as a prefix tree, so that its cost does not grow with their number."""
    if len(words) == 1:
        return re.escape(words[0])
    groups = itertools.groupby(words, lambda word: word[:1])
    return f"(?:{'|'.join(re.escape(first) + _any_of([word[1:] for word in group]) for first, group in groups)})"


_KINDS: dict[str, type[WholeWords]] = {"WordPiece": _WordPiece, "BPE": _Bpe, "Unigram": _Unigram}


def whole_words(backend: tokenizers.Tokenizer, name: str) -> WholeWords:
    model = backend.model
    kind = _KINDS.get(type(model).__name__)
    affixed = kind is _Bpe and (model.continuing_subword_prefix or model.end_of_word_suffix)
    if kind is None or affixed or backend.pre_tokenizer is None:
        raise MlxMlmError(
            f"The tokenizer of {name} cannot be extended: it is not the WordPiece, byte-level BPE or Unigram that "
            "splits text into words first. Choose another --model."
        )
    return kind(backend)


@dataclass(frozen=True)
class Extension:
    """``words`` are the new tokens in the order of their ids, with those that save the most tokens first."""

    output: Path
    words: tuple[str, ...]
    vocab_size: int
    tokens_per_word_before: float
    tokens_per_word_after: float


def extend_tokenizer(data: PathLike | Sequence[PathLike], **options: Unpack[keywords.ExtendTokenizer]) -> Extension:
    """Write ``model`` to ``output`` with up to ``add`` more words, whose rows start as the mean of their old pieces'.

    The options are the flags of ``mlx-mlm tokenizer extend``, with underscores.
    """
    settings = ExtendSettings.build({"data": data, **options})
    check_sources(settings.data)
    folder = checked_folder(settings.output)
    model = settings.locate(settings.model)
    if is_same(folder, expanded(model)):
        raise MlxMlmError(f"{folder} is the model to extend. Choose another --output.")
    with writing_model(folder, overwrite=settings.overwrite, models=[model], data=settings.data) as staging:
        extension = _write_extended(staging, settings)
    return dataclasses.replace(extension, output=folder)


def _write_extended(folder: Path, settings: ExtendSettings) -> Extension:
    pretrained = load_for(settings.locate(settings.model), None, prefer_masked_lm=True, whole=True)
    if "head" not in pretrained.model or (pretrained.folder / MODULES).is_file():
        with_sentence_files(pretrained)
    if not pretrained.carried.files:  # An embedder needs no masked-LM head.
        as_masked_lm(pretrained)
    old = pretrained.tokenizer
    rules = whole_words(old.backend, settings.model)
    sample = read_sample(settings.data, settings, settings.sample_size)
    pieces = _most_split_words(sample, old, rules, settings)
    new = old.with_backend(rules.extended(list(pieces)))
    first = max(old.backend.get_vocab().values()) + 1
    _check(old, new, list(pieces), first, settings.model)

    if quantization_of(pretrained.model):
        log.info("%s is quantised. The extended model is not.", settings.model)
    make_plain(pretrained.model)
    extended = dataclasses.replace(_with_rows(pretrained, first, list(pieces.values())), tokenizer=new)
    save(extended, folder)
    before, after = (tokens_per_word(tokenizer, sample) for tokenizer in (old, new))
    return Extension(folder, tuple(pieces), extended.config.vocab_size, before, after)


def _ids(tokenizer: Tokenizer, words: Sequence[str]) -> list[list[int]]:
    """Each word's ids, when it follows a space."""
    ids = []
    for start in range(0, len(words), _BATCH):
        spaced = [f" {word}" for word in words[start : start + _BATCH]]
        ids += [encoding.ids for encoding in tokenizer.backend.encode_batch_fast(spaced, add_special_tokens=False)]
    return ids


def _most_split_words(
    sample: Sequence[str], tokenizer: Tokenizer, rules: WholeWords, settings: ExtendSettings
) -> dict[str, list[int]]:
    """The words that would save most tokens, with their current ids."""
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
    """Check that the new words got the expected ids, and that no added token moved."""
    added = old.backend.get_added_tokens_decoder()
    moved = any(new.backend.token_to_id(token.content) != index for index, token in added.items())
    if moved or _ids(new, words) != [[index] for index in range(first, first + len(words))]:
        raise MlxMlmError(f"The tokenizer of {name} gives new words unexpected ids. Choose another --model.")


def _with_rows(pretrained: Pretrained, first: int, pieces: Sequence[list[int]]) -> Pretrained:
    """Put the mean of each list of rows at the ids from ``first`` on. Spare rows are used before a table grows."""
    parameters: Mapping[str, mx.array] = named_parameters(pretrained.model)
    for name in parameters.keys() & {EMBEDDING, DECODER, BIAS, _REST}:
        # BART's bias and the rest of MobileBERT's output matrix have a column for each token.
        transposed = name in (BIAS, _REST) and parameters[name].ndim == 2
        table = parameters[name].T if transposed else parameters[name]
        rows = mx.stack([table[mx.array(ids)].astype(mx.float32).mean(axis=0) for ids in pieces]).astype(table.dtype)
        grown = mx.concatenate([table[:first], rows, table[first + len(pieces) :]])
        grown = mx.contiguous(grown.T) if transposed else grown
        mx.eval(grown)
        pretrained.model.update(tree_unflatten([(name, grown)]))
    size = max(pretrained.config.vocab_size, first + len(pieces))
    return dataclasses.replace(pretrained, config=dataclasses.replace(pretrained.config, vocab_size=size))
