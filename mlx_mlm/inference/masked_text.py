"""Text with masks in it: from characters to ids, and from a predicted id back into the text."""

import re
import unicodedata
from collections.abc import Sequence

from tokenizers import models

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.tokenizer import Tokenizer

MAX_CHARACTERS = 1_000_000  # in one text
_MASK = r"\[MASK\]|<mask>"
_SPACE_MARKS = ("Ġ", "▁")  # how byte-level and SentencePiece vocabularies spell a token's leading space
_ANCHOR = "\U0010fffd"  # a private-use character, which no vocabulary joins to what follows it
_CONTEXT = 50  # characters before a mask that can affect how a word in its place is split


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def check_text(text: object) -> None:
    if not isinstance(text, str):
        raise MlxMlmError(f"A text must be a string, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise MlxMlmError(f"The text {excerpt(text)} has over {MAX_CHARACTERS:,} characters. Split it.")
    if re.search("[\ud800-\udfff]", text):
        raise MlxMlmError(f"The text {excerpt(text)} is not valid Unicode. Pass it as UTF-8.")


class MaskedText:
    """``ids`` are the text's tokens without the template's, and ``places`` says which of them are the masks."""

    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        self.text, self.tokenizer = text, tokenizer
        model = tokenizer.backend.model
        self._glue = model.continuing_subword_prefix if isinstance(model, models.WordPiece) else None
        pattern = f"{re.escape(tokenizer.special_tokens['mask_token'])}|(?i:{_MASK})"
        self.spans = [match.span() for match in re.finditer(pattern, text)]
        if not self.spans:
            raise MlxMlmError(f"The text {excerpt(text)} has no mask. Put [MASK] or <mask> where a word should go.")
        starts = [0, *(end for _, end in self.spans)]
        self._before = [text[start:end] for start, (end, _) in zip(starts, self.spans, strict=False)]
        self.ids: list[int] = []
        self.places: list[int] = []
        for index, before in enumerate(self._before):
            # A word's token includes the space before it, so the mask that stands for the token takes the space too.
            self.ids += self._encode(before.rstrip(), continuing=index > 0)
            self.places.append(len(self.ids))
            self.ids.append(tokenizer.mask_id)
        self.ids += self._encode(text[starts[-1] :], continuing=True)

    def _encode(self, text: str, *, continuing: bool = False) -> list[int]:
        """With ``continuing``, the text follows a token, so it must not be given a space that it does not have."""
        backend, text = self.tokenizer.backend, unicodedata.normalize("NFC", text)
        encoding = backend.encode(text, add_special_tokens=False)
        if not (continuing and encoding.ids and not text[0].isspace() and encoding.tokens[0].startswith(_SPACE_MARKS)):
            return encoding.ids
        encoding = backend.encode(_ANCHOR + text, add_special_tokens=False)
        # Trimmed offsets can leave a token empty, so the anchor's tokens are counted by where they end.
        ends = [end for _, end in encoding.offsets]
        return encoding.ids[next((index for index, end in enumerate(ends) if end > 1), len(ends)) :]

    def target_id(self, mask: int, target: str) -> int:
        """The one token that ``target`` would be in the place of a mask."""
        backend, word, before = self.tokenizer.backend, target.strip(), self._before[mask]
        spelled = backend.token_to_id(word)
        if spelled is not None and word.startswith(self._glue or _SPACE_MARKS):
            return spelled
        context = ("a" if mask else "") + before.rstrip()[-_CONTEXT:]
        known = self._encode(context)
        ids = self._encode(context + " " * before[-1:].isspace() + word)
        if ids[: len(known)] == known:
            ids = ids[len(known) :]
        elif self._glue and (piece := backend.token_to_id(self._glue + word)) is not None:
            ids = [piece]  # the word runs into the one before it, as in walk[MASK]
        else:
            ids = self._encode(word, continuing=True)
        if word and len(ids) == 1 and ids[0] != self.tokenizer.unk_id:
            return ids[0]
        pieces = ", ".join(repr(backend.id_to_token(piece)) for piece in ids[:8]) or "nothing"
        raise MlxMlmError(
            f"The target {excerpt(target)} is not one token of this model: in {excerpt(self.text)} it becomes "
            f"{pieces}. A mask stands for one token, so choose another word."
        )

    def filled(self, mask: int, token_id: int) -> tuple[str, str]:
        """A token as text, and the whole text with it in the place of a mask. The rest stays as it was typed."""
        backend = self.tokenizer.backend
        piece, token = backend.id_to_token(token_id) or "", backend.decode([token_id], skip_special_tokens=False)
        token = word = token.strip(" ") or token or " "
        if self._glue:
            joins = piece.startswith(self._glue) and piece != self._glue
            word = token.removeprefix(self._glue) if joins else token
        else:
            joins = not piece.startswith((*_SPACE_MARKS, " ")) and token_id not in self.tokenizer.special_ids
        start, end = self.spans[mask]
        before = self.text[:start]
        return token, (before.rstrip(" ") if joins else before) + word + self.text[end:]


def windows(ids: Sequence[int], places: Sequence[int], room: int) -> dict[int, list[int]]:
    """Where each window of ``room`` tokens starts, and its masks by number. Each mask is as central as it can be."""
    found: dict[int, list[int]] = {}
    for mask, place in enumerate(places):
        found.setdefault(max(0, min(place - room // 2, len(ids) - room)), []).append(mask)
    return found
