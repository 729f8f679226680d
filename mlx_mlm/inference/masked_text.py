"""Text with masks in it: from characters to ids, and from a predicted id back into the text."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.inference.settings import MAX_PIECES
from mlx_mlm.pretrained.tokenizer import Tokenizer

MAX_CHARACTERS = 1_000_000  # in one text
_MASK = r"\[MASK\]|<mask>"
SPACE_MARKS = ("Ġ", "▁")  # how byte-level and SentencePiece vocabularies spell a token's leading space
_ANCHOR = "\U0010fffd"  # a private-use character, which no vocabulary joins to what follows it
_CONTEXT = 50  # characters before a mask that can affect how a word that replaces it is split


class Word(NamedTuple):
    """The fill of one mask. ``token`` is shown in lists, and ``text`` is inserted into the text."""

    ids: tuple[int, ...]
    token: str
    text: str
    joins: bool = False  # it continues the previous word, so the space before the mask is removed


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def check_text(text: object, most: int = MAX_CHARACTERS) -> None:
    if not isinstance(text, str):
        raise MlxMlmError(f"A text must be a string, not {type(text).__name__}.")
    if len(text) > most:
        raise MlxMlmError(f"The text {excerpt(text)} has over {most:,} characters. Split it.")
    if re.search("[\ud800-\udfff]", text):
        raise MlxMlmError(f"The text {excerpt(text)} is not valid Unicode. Pass it as UTF-8.")


class MaskedText:
    """``ids`` are the text's tokens, without [CLS] and [SEP] or the like. ``positions`` are the indices of the masks.

    ``spelling`` is a regular expression for the model's mask tokens, if it has several.
    """

    def __init__(self, text: str, tokenizer: Tokenizer, spelling: str | None = None) -> None:
        self.text, self.tokenizer = text, tokenizer
        self.subword_prefix = tokenizer.subword_prefix
        pattern = f"{spelling or re.escape(tokenizer.special_tokens['mask_token'])}|(?i:{_MASK})"
        self.spans = [match.span() for match in re.finditer(pattern, text)]
        if not self.spans:
            raise MlxMlmError(f"The text {excerpt(text)} has no mask. Put [MASK] or <mask> where a word should go.")
        starts = [0, *(end for _, end in self.spans)]
        self._before = [text[start:end] for start, (end, _) in zip(starts, self.spans, strict=False)]
        self.ids: list[int] = []
        self.positions: list[int] = []
        for index, before in enumerate(self._before):
            # A word's token includes the space before it, so the mask that stands for the token takes the space too.
            self.ids += self._encode(before.rstrip(), continuing=index > 0)
            self.positions.append(len(self.ids))
            self.ids.append(tokenizer.mask_id)
        self.ids += self._encode(text[starts[-1] :], continuing=True)

    def _encode(self, text: str, *, continuing: bool = False) -> list[int]:
        """With ``continuing``, the text follows a token, so it must not be given a space that it does not have."""
        backend, text = self.tokenizer.backend, unicodedata.normalize("NFC", text)
        encoding = backend.encode(text, add_special_tokens=False)
        if not (continuing and encoding.ids and not text[0].isspace() and encoding.tokens[0].startswith(SPACE_MARKS)):
            return encoding.ids
        encoding = backend.encode(_ANCHOR + text, add_special_tokens=False)
        # Trimmed offsets can leave a token empty, so the anchor's tokens are counted by where they end.
        ends = [end for _, end in encoding.offsets]
        return encoding.ids[next((index for index, end in enumerate(ends) if end > 1), len(ends)) :]

    def spaced(self, mask: int) -> bool:
        """Whether a mask is typed after a space."""
        return self._before[mask].endswith(" ")

    def pieces(self, mask: int, word: str) -> tuple[int, ...]:
        """The tokens that ``word`` would be in the place of a mask."""
        backend, before = self.tokenizer.backend, self._before[mask]
        context = ("a" if mask else "") + before.rstrip()[-_CONTEXT:]
        known = self._encode(context)
        ids = self._encode(context + (" " if before[-1:].isspace() else "") + word)
        if ids[: len(known)] == known:
            return tuple(ids[len(known) :])
        # The word is attached to the previous one, as in walk[MASK].
        ids = self._encode(word, continuing=True)
        if self.subword_prefix:
            ending = backend.model.tokenize(self.subword_prefix + word)
            if ending[0].value.startswith(self.subword_prefix) and (len(ending) == 1 or len(ids) > 1):
                return tuple(piece.id for piece in ending)
        return tuple(ids)

    def targets(self, mask: int, targets: Sequence[str]) -> list[Word]:
        """The targets as fills of this mask. If several become the same tokens, only the first is kept."""
        words: dict[tuple[int, ...], Word] = {}
        for target in targets:
            word = self._target(mask, target)
            words.setdefault(word.ids, word)
        return list(words.values())

    def _target(self, mask: int, target: str) -> Word:
        backend, text = self.tokenizer.backend, target.strip()
        spelled = backend.token_to_id(text)
        if spelled is not None and text.startswith(self.subword_prefix or SPACE_MARKS):
            return self.word((spelled,))
        ids = self.pieces(mask, text) if text else ()
        if len(ids) > MAX_PIECES:
            raise MlxMlmError(
                f"The target {excerpt(target)} is {len(ids):,} tokens, and a fill may have {MAX_PIECES}. Shorten it."
            )
        if not ids or self.tokenizer.unk_id in ids or (len(ids) > 1 and self.tokenizer.special_ids.intersection(ids)):
            pieces = ", ".join(repr(backend.id_to_token(piece)) for piece in ids[:8]) or "nothing"
            raise MlxMlmError(
                f"The target {excerpt(target)} is not one token of this model, nor several ordinary ones: in "
                f"{excerpt(self.text)} it becomes {pieces}. Choose another word."
            )
        return self.word(ids) if len(ids) == 1 else Word(ids, text, text)

    def word(self, ids: tuple[int, ...]) -> Word:
        """Decode token ids into a fill."""
        backend = self.tokenizer.backend
        piece, token = backend.id_to_token(ids[0]) or "", backend.decode(list(ids), skip_special_tokens=False)
        token = text = token.strip(" ") or token or " "
        if self.subword_prefix:
            joins = piece.startswith(self.subword_prefix) and piece != self.subword_prefix
            text = token.removeprefix(self.subword_prefix) if joins else token
        else:
            joins = not piece.startswith((*SPACE_MARKS, " ")) and ids[0] not in self.tokenizer.special_ids
        return Word(ids, token, text, joins)

    def filled(self, words: Mapping[int, Word]) -> str:
        """The text with the masks replaced by ``words``, which are keyed by mask number. The rest is unchanged."""
        parts, done = [], 0
        for mask, word in sorted(words.items()):
            start, end = self.spans[mask]
            before = self.text[done:start]
            parts += [before.rstrip(" ") if word.joins else before, word.text]
            done = end
        return "".join([*parts, self.text[done:]])


def window_start(first: int, last: int, length: int, window: int) -> int:
    """The start of the ``window`` tokens, out of ``length``, that are centred on tokens ``first`` to ``last``."""
    return max(0, min((first + last + 1) // 2 - window // 2, length - window))


def windows(ids: Sequence[int], positions: Sequence[int], window: int) -> dict[int, list[int]]:
    """The start of each window, and the numbers of its masks. Each mask is as central as it can be."""
    found: dict[int, list[int]] = {}
    for mask, position in enumerate(positions):
        found.setdefault(window_start(position, position, len(ids), window), []).append(mask)
    return found
