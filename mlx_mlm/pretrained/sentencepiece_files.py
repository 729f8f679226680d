"""The pipeline of XLM-R or CamemBERT from sentencepiece.bpe.model, for checkpoints that ship nothing else.

The file is a protocol buffer. Its few fields are read here, since the ``sentencepiece`` package does not give out
the normalisation table without the ``protobuf`` package as well.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.stored import damaged
from mlx_mlm.pretrained.text_files import read_bytes

# The models' ids are not SentencePiece's: these tokens take the place of so many of its first pieces.
_FIRST_TOKENS = {
    "xlm-roberta": (["<s>", "<pad>", "</s>", "<unk>"], 3),
    "camembert": (["<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>", "<unk>NOTUSED"], 1),
}
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3  # fields of the model
_ALGORITHM, _UNIGRAM, _BYTE_FALLBACK = 3, 1, 35  # of the trainer


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        value |= (data[at + count] & 127) << 7 * count
        if data[at + count] < 128:
            return value, at + count + 1
    raise ValueError("a number has no end")


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, with a whole number or bytes."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        number, kind = divmod(tag, 8)
        if kind == 0:
            value, at = _varint(data, at)
            yield number, value
            continue
        size, at = _varint(data, at) if kind == 2 else ({1: 8, 5: 4}[kind], at)
        if at + size > len(data):
            raise ValueError("a field reaches past the end")
        yield number, data[at : at + size]
        at += size


def unigram(path: Path, model_type: str, *, add_prefix_space: bool) -> tokenizers.Tokenizer:
    pieces, parts = [], {}
    data = read_bytes(path)
    try:
        for number, message in _fields(data):
            if number == _PIECE:
                fields = dict(_fields(message))
                pieces.append((fields[1].decode(), struct.unpack("<f", fields.get(2, bytes(4)))[0]))
            else:
                parts[number] = message
        trainer, table = dict(_fields(parts[_TRAINER])), dict(_fields(parts[_NORMALIZER])).get(2)
        normalizer = normalizers.Precompiled(table) if table else None
    except Exception:  # tokenizers raises nothing narrower
        raise damaged(path, "it is no complete SentencePiece model") from None
    if model_type not in _FIRST_TOKENS or trainer.get(_ALGORITHM, _UNIGRAM) != _UNIGRAM or trainer.get(_BYTE_FALLBACK):
        raise MlxMlmError(
            f"{path} can be read only as the unigram model of an XLM-R or a CamemBERT. To get a tokenizer.json, "
            "load the tokenizer in transformers and call save_pretrained."
        )
    first, replaced = _FIRST_TOKENS[model_type]
    vocabulary = [*((token, 0.0) for token in first), *pieces[replaced:], ("<mask>", 0.0)]
    backend = tokenizers.Tokenizer(models.Unigram(vocabulary, unk_id=first.index("<unk>")))
    scheme = "always" if add_prefix_space else "never"
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    backend.add_special_tokens([token for token in first if token.endswith("NOTUSED")])
    return backend
