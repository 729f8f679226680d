"""The pipeline of XLM-R, CamemBERT, ALBERT or DeBERTa from a SentencePiece model, for checkpoints with nothing else.

The file is a protocol buffer. Its few fields are read here, since the ``sentencepiece`` package does not give out
the normalisation table without the ``protobuf`` package as well.
"""

import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.text_files import read_bytes
from mlx_mlm.pretrained.tokenizer import SENTINELS, sentinel
from mlx_mlm.pretrained.weight_files import damaged

# These models' ids are not SentencePiece's: these tokens take the place of so many of its first pieces.
_FIRST_TOKENS = {
    "xlm-roberta": (["<s>", "<pad>", "</s>", "<unk>"], 3),
    "camembert": (["<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>", "<unk>NOTUSED"], 1),
}
_MOST_SENTINELS = 10_000
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3  # fields of the model
_ALGORITHM, _BYTES, _UNKNOWN_ID = 3, 35, 40  # of the trainer
_UNIGRAM, _CONTROL = 1, 3  # an algorithm, and a kind of piece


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


class _Model(NamedTuple):
    pieces: list[tuple[str, float]]
    controls: list[str]
    trainer: dict[int, Any]
    normalizer: list[normalizers.Normalizer]  # its table, if it has one


def _read(path: Path) -> _Model:
    pieces, controls, parts = [], [], {}
    data = read_bytes(path)
    try:
        for number, message in _fields(data):
            if number == _PIECE:
                fields = dict(_fields(message))
                pieces.append((fields[1].decode(), struct.unpack("<f", fields.get(2, bytes(4)))[0]))
                if fields.get(3) == _CONTROL:
                    controls.append(pieces[-1][0])
            else:
                parts[number] = message
        trainer, table = dict(_fields(parts[_TRAINER])), dict(_fields(parts[_NORMALIZER])).get(2)
        if trainer.get(_UNKNOWN_ID, 0) >= len(pieces):
            raise ValueError("the unknown token is no piece")
        return _Model(pieces, controls, trainer, [normalizers.Precompiled(table)] if table else [])
    except Exception:  # tokenizers raises nothing narrower
        raise damaged(path, "it is no complete SentencePiece model") from None


def _albert_steps(model: _Model, options: Mapping[str, Any]) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = [normalizers.Replace(quotes, '"') for quotes in ("``", "''")]
    if not options.get("keep_accents"):
        steps += [normalizers.NFKD(), normalizers.StripAccents()]
    if options.get("do_lower_case", True):
        steps.append(normalizers.Lowercase())
    return steps + model.normalizer


def _deberta_steps(model: _Model, options: Mapping[str, Any]) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = [normalizers.Lowercase()] if options.get("do_lower_case") else []
    strip = normalizers.Strip(left=False, right=True)
    if model.normalizer:
        return [*steps, *model.normalizer, strip, normalizers.Replace(Regex(" {2,}"), " ")]
    return [*steps, normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]


def unigram(path: Path, model_type: str, options: Mapping[str, Any], mask: str) -> tokenizers.Tokenizer:
    """``options`` are the keys of tokenizer_config.json. ``mask`` follows the pieces where they keep their ids."""
    model, deberta = _read(path), model_type == "deberta-v2"
    # DeBERTa-v3 has pieces for bytes, to which transformers does not fall back either.
    unsupported = model.trainer.get(_ALGORITHM, _UNIGRAM) != _UNIGRAM or (model.trainer.get(_BYTES) and not deberta)
    if unsupported or model_type not in (*_FIRST_TOKENS, "albert", "deberta-v2", "t5"):
        raise MlxMlmError(
            f"{path} can be read only as the unigram model of an XLM-R, a CamemBERT, an ALBERT, a DeBERTa or a T5. "
            "To get a tokenizer.json, load the tokenizer in transformers and call save_pretrained."
        )
    if model_type in _FIRST_TOKENS:
        first, replaced = _FIRST_TOKENS[model_type]
        vocabulary = [*((token, 0.0) for token in first), *model.pieces[replaced:], ("<mask>", 0.0)]
        backend = tokenizers.Tokenizer(models.Unigram(vocabulary, unk_id=first.index("<unk>")))
        backend.normalizer = next(iter(model.normalizer), None)
        backend.add_special_tokens([token for token in first if token.endswith("NOTUSED")])
    elif model_type == "t5":
        count = options.get("extra_ids", SENTINELS)
        if type(count) is not int or not 0 <= count <= _MOST_SENTINELS:
            raise MlxMlmError(f"The tokenizer in {path.parent} has extra_ids {count!r}. Make it a number, such as 100.")
        sentinels = [sentinel(number) for number in reversed(range(count))]
        vocabulary = [*model.pieces, *((token, 0.0) for token in sentinels)]
        backend = tokenizers.Tokenizer(models.Unigram(vocabulary, unk_id=model.trainer.get(_UNKNOWN_ID, 0)))
        backend.normalizer = next(iter(model.normalizer), None)
        backend.add_special_tokens([*model.controls, *sentinels])
    else:
        backend = tokenizers.Tokenizer(models.Unigram(model.pieces, unk_id=model.trainer.get(_UNKNOWN_ID, 0)))
        backend.normalizer = normalizers.Sequence((_deberta_steps if deberta else _albert_steps)(model, options))
        backend.add_special_tokens([*model.controls, mask])
    scheme = "always" if options.get("add_prefix_space", True) else "first" if deberta else "never"
    splitters: list[pre_tokenizers.PreTokenizer] = [] if deberta else [pre_tokenizers.WhitespaceSplit()]
    if deberta and options.get("split_by_punct"):
        splitters.append(pre_tokenizers.Punctuation())
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splitters, pre_tokenizers.Metaspace(prepend_scheme=scheme)])
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return backend
