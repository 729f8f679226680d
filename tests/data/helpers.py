"""Small tokenizers of the three kinds, and short ways to make and inspect documents."""

import functools
import itertools
import random
import string
from contextlib import contextmanager

import numpy as np
import pytest
import tokenizers
from hypothesis import HealthCheck, settings
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from mlx_mlm.common.files import cache_folder
from mlx_mlm.data.documents import Documents
from mlx_mlm.data.hashing import mix
from mlx_mlm.pretrained.tokenizer import Tokenizer

KINDS = ("wordpiece", "bpe", "unigram")
WORDS = ("the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran", "home", "unhappily", "today")
LETTERS = string.ascii_letters + string.digits + string.punctuation

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=HealthCheck)


@contextmanager
def empty_cache(tmp_path_factory):
    """A new cache that keeps only the native code, which is slow to build."""
    root, native = tmp_path_factory.mktemp("cache"), cache_folder("native")
    native.mkdir(parents=True, exist_ok=True)
    (root / "native").symlink_to(native)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLX_MLM_CACHE", str(root))
        yield root


@functools.cache
def make_tokenizer(kind):
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    if kind == "wordpiece":
        pieces = dict.fromkeys([*specials, *WORDS, *LETTERS, *("##" + letter for letter in LETTERS)])
        backend = tokenizers.Tokenizer(models.WordPiece({p: i for i, p in enumerate(pieces)}, unk_token="[UNK]"))
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif kind == "bpe":
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
        backend.train_from_iterator([" ".join(WORDS * 2)], trainer)
    else:
        # As in XLM-R, the special tokens are pieces of the model itself, with the best score.
        pieces = [(p, 0.0) for p in specials] + [("▁" + w, -2.0) for w in WORDS] + [(p, -5.0) for p in "▁" + LETTERS]
        backend = tokenizers.Tokenizer(models.Unigram(pieces, unk_id=1))
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.add_special_tokens(specials)
    backend.add_tokens(["|||EMAIL|||"])
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    return Tokenizer(backend, {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]"})


def sentences(count, tag="s"):
    """Distinct lines."""
    rng = random.Random(tag)
    return [f"{tag}{number} {' '.join(rng.choices(WORDS, k=rng.randint(3, 20)))}." for number in range(count)]


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return str(path)


def texts_of(documents, tokenizer):
    return [tokenizer.backend.decode(documents[i].tolist(), skip_special_tokens=False) for i in range(len(documents))]


def documents_of(lists):
    """Documents with exactly these ids."""
    lengths = np.array([len(ids) for ids in lists], np.int32)
    hashes = np.array([mix(np.arange(len(ids)), np.array(ids)).sum() for ids in lists], np.uint64)
    return Documents((np.concatenate(lists),), np.cumsum(lengths) - lengths, lengths, hashes, np.zeros_like(lengths))


def random_ids(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(5, 100, length).tolist() for length in lengths]


def everything(packed):
    return packed.take(np.arange(len(packed)))


def pieces_of(rows, values):
    """``values`` (rows, length) cut into a tuple for each piece."""
    found = []
    for numbers, row in zip(rows.documents.tolist(), values.tolist(), strict=True):
        for number, run in itertools.groupby(zip(numbers, row, strict=True), key=lambda pair: pair[0]):
            if number != -1:
                found.append(tuple(value for _, value in run))
    return found
