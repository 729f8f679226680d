"""Builds the tokenizer of XLM-R, CamemBERT, ALBERT, DeBERTa, XLNet or T5 from a SentencePiece model file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import models, normalizers

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.text_files import read_bytes
from mlx_mlm.pretrained.tokenizer_classes import set_unigram_steps
from mlx_mlm.pretrained.weight_files import damaged

# These models renumber SentencePiece's ids: (their first tokens, how many of the first pieces those replace).
_FIRST_TOKENS = {
    "xlm-roberta": (["<s>", "<pad>", "</s>", "<unk>"], 3),
    "camembert": (["<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>", "<unk>NOTUSED"], 1),
}


class _Model(NamedTuple):
    pieces: list[tuple[str, float]]
    controls: list[str]
    unknown_id: int
    is_unigram: bool
    byte_fallback: bool
    normalizer: list[normalizers.Normalizer]  # empty if the model has no normalisation table


def _read(path: Path) -> _Model:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    data = read_bytes(path)
    try:
        model = ModelProto.FromString(data)
        trainer = model.trainer_spec
        table = model.normalizer_spec.precompiled_charsmap
        complete = model.HasField("trainer_spec") and model.HasField("normalizer_spec")
        # protobuf gives bytes for a piece that is not valid UTF-8.
        valid = all(isinstance(piece.piece, str) for piece in model.pieces)
        if not (complete and valid and 0 <= trainer.unk_id < len(model.pieces)):
            raise ValueError("a part of the model is missing")
        return _Model(
            pieces=[(piece.piece, piece.score) for piece in model.pieces],
            controls=[piece.piece for piece in model.pieces if piece.type == piece.CONTROL],
            unknown_id=trainer.unk_id,
            is_unigram=trainer.model_type == trainer.UNIGRAM,
            byte_fallback=trainer.byte_fallback,
            normalizer=[normalizers.Precompiled(table)] if table else [],
        )
    except Exception:  # tokenizers raises nothing narrower
        raise damaged(path, "it is not a complete SentencePiece model") from None


def unigram(path: Path, model_type: str, options: Mapping[str, Any], mask: str) -> tokenizers.Tokenizer:
    """``options`` are the keys of tokenizer_config.json. ALBERT, DeBERTa and XLNet add ``mask`` if it is missing."""
    model = _read(path)
    deberta, extra_pieces = model_type == "deberta-v2", FAMILIES[model_type].extra_pieces
    # DeBERTa-v3 declares byte fallback, but transformers ignores it, and so does this.
    unsupported = not model.is_unigram or (model.byte_fallback and not deberta)
    if unsupported or not (extra_pieces or model_type in (*_FIRST_TOKENS, "albert", "deberta-v2", "xlnet")):
        raise MlxMlmError(
            f"{path} can be read only as the unigram model of an XLM-R, a CamemBERT, an ALBERT, a DeBERTa, an XLNet "
            "or a T5. To get a tokenizer.json, load the tokenizer in transformers and call save_pretrained."
        )
    if model_type in _FIRST_TOKENS:
        first, replaced = _FIRST_TOKENS[model_type]
        vocabulary = [*((token, 0.0) for token in first), *model.pieces[replaced:], ("<mask>", 0.0)]
        backend = tokenizers.Tokenizer(models.Unigram(vocabulary, unk_id=first.index("<unk>")))
        backend.add_special_tokens([token for token in first if token.endswith("NOTUSED")])
    elif extra_pieces:
        extra = extra_pieces(options, path.parent)
        vocabulary = [*model.pieces, *((token, 0.0) for token in extra)]
        backend = tokenizers.Tokenizer(models.Unigram(vocabulary, unk_id=model.unknown_id))
        backend.add_special_tokens([*model.controls, *extra])
    else:
        backend = tokenizers.Tokenizer(models.Unigram(model.pieces, unk_id=model.unknown_id))
        backend.add_special_tokens([*model.controls, mask])
    set_unigram_steps(backend, model_type, model.normalizer, options)
    return backend
