"""Where sentences begin, told from token ids; and documents cut there into pieces that fit a row."""

import re

import numpy as np

from mlx_mlm.data.documents import Documents
from mlx_mlm.pretrained.tokenizer import Tokenizer

SHORTEST = 4  # tokens in a sentence; fewer are an abbreviation or the number of an item
_STOP = re.compile(r"""[.!?…؟।][\"'”’»)\]]*\s*$""")
_UNSPACED_STOP = re.compile(r"[。！？][”』」]*\s*$")
_OPENING = re.compile(r"\s+($|[^.,;:!?)\]”’»])")
_AT_ONCE = 2**22  # tokens


def sentence_starts(documents: Documents, tokenizer: Tokenizer) -> np.ndarray:
    """The first token of every sentence but a document's first, counted through the documents end to end."""
    backend, vocabulary = tokenizer.backend, range(max(tokenizer.backend.get_vocab().values()) + 1)
    # Only after another token does a decoder show whether there is a space.
    lead = backend.decode([tokenizer.mask_id], skip_special_tokens=False)
    texts = backend.decode_batch([[tokenizer.mask_id, token] for token in vocabulary], skip_special_tokens=False)
    texts = [text.removeprefix(lead) for text in texts]
    stop, unspaced = (np.array([bool(kind.search(text)) for text in texts]) for kind in (_STOP, _UNSPACED_STOP))
    opening = np.array([bool(_OPENING.match(text)) for text in texts])
    number = np.array([text.strip().isdigit() for text in texts])

    bounds, found = document_bounds(documents), []
    for first in range(0, documents.tokens, _AT_ONCE):
        places = np.arange(max(0, first - 2), min(first + _AT_ONCE, documents.tokens))
        owners = np.searchsorted(bounds, places, side="right") - 1
        ids = documents.gather(documents.starts[owners] + places - bounds[owners])
        earlier, last, following = ids[:-2], ids[1:-1], ids[2:]
        # WordPiece spells "3.5" as it does "3. 5".
        ends = (stop[last] & opening[following] & ~(number[earlier] & number[following])) | unspaced[last]
        places, owners = places[2:][ends], owners[2:][ends]
        found.append(places[(places - bounds[owners] >= SHORTEST) & (bounds[owners + 1] - places >= SHORTEST)])
    starts = np.concatenate(found)
    return starts[np.diff(starts, prepend=-SHORTEST) >= SHORTEST]


def document_bounds(documents: Documents) -> np.ndarray:
    """Each document's first token, counted through them end to end, and then the number of tokens."""
    return np.concatenate([[0], np.cumsum(documents.lengths, dtype=np.int64)])


def cut_at_sentences(documents: np.ndarray, sentences: np.ndarray, room: int) -> np.ndarray:
    """The bounds of pieces of as many whole sentences as fit ``room``. A longer sentence is cut where it has to be.

    ``documents`` are as :func:`document_bounds` gives them, and ``sentences`` as :func:`sentence_starts` does.
    """
    cuts, places, ends = [documents], documents[:-1], documents[1:]
    sentences = np.concatenate([[0], sentences])
    while (going := ends - places > room).any():
        places, ends = places[going], ends[going]
        last = sentences[np.searchsorted(sentences, places + room, side="right") - 1]
        places = np.where(last > places, last, places + room)
        cuts.append(places)
    return np.sort(np.concatenate(cuts))
