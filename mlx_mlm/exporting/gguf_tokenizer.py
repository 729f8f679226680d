"""A tokenizer as the keys of a GGUF file. llama.cpp has three fixed algorithms, so other tokenizers are refused."""

import base64
import json
from typing import Any

from gguf import TokenType

from mlx_mlm.pretrained.tokenizer import Tokenizer

Keys = dict[str, Any]

SPACE = "▁"
_UNUSED_SCORE = -1e9
# Steps of a normalizer that only trim or merge white space, as llama.cpp's Unigram does anyway.
_SPACE_PATTERNS = (r"\s+", " {2,}")
_EXTENDED = "its tokenizer has added words that match only as whole words, and llama.cpp has no such rule"


class Inexpressible(Exception):
    """The message is a clause that says what llama.cpp would get wrong."""


def tokenizer_keys(tokenizer: Tokenizer, rows: int) -> Keys:
    """The keys under ``tokenizer.ggml.``, for a model whose table of tokens has ``rows`` rows."""
    file = json.loads(tokenizer.backend.to_str())
    kind = file["model"]["type"]
    if kind not in _ALGORITHMS:
        raise Inexpressible(f"llama.cpp has no {kind} tokenizer")
    normalizers, splitters = _steps(file["normalizer"]), _steps(file["pre_tokenizer"])
    keys = _ALGORITHMS[kind](file["model"], normalizers, splitters) | _template(tokenizer)
    if kind == "WordPiece":
        texts = {index: _respelt(text) for text, index in file["model"]["vocab"].items()}
    else:
        texts = {index: text for text, index in tokenizer.backend.get_vocab(with_added_tokens=False).items()}
    types = dict.fromkeys(texts, TokenType.NORMAL)
    for token in file["added_tokens"]:
        _check_added(token, tokenizer)
        texts[token["id"]] = token["content"]
        types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    if kind == "Unigram":
        scores = [float(score) for _, score in file["model"]["vocab"]]
        keys["scores"] = (scores + [_UNUSED_SCORE] * rows)[:rows]
        keys["unknown_token_id"] = file["model"]["unk_id"]
    elif kind == "WordPiece":
        keys["unknown_token_id"] = file["model"]["vocab"][file["model"]["unk_token"]]
    # llama.cpp needs a distinct text for every row. An added token is matched first, so it hides a piece of its text.
    owners = {text: index for index, text in texts.items() if text}
    owners |= {token["content"]: token["id"] for token in file["added_tokens"]}
    used = {index: text for text, index in owners.items()}
    keys["tokens"] = [used.get(index, f"[unused row {index}]") for index in range(rows)]
    keys["token_type"] = [int(types[index] if index in used else TokenType.UNUSED) for index in range(rows)]
    return keys


def _steps(part: Keys | None) -> list[Keys]:
    """The steps of a normalizer or a pre-tokenizer, out of any sequences."""
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    parts = part["normalizers"] if "normalizers" in part else part["pretokenizers"]
    return [step for inner in parts for step in _steps(inner)]


def _lacking(steps: list[Keys], algorithm: str) -> Inexpressible:
    names = ", ".join(step["type"] for step in steps) or "none"
    return Inexpressible(f"llama.cpp's {algorithm} cannot follow the steps of its tokenizer ({names})")


def _respelt(piece: str) -> str:
    """llama.cpp marks the pieces that start a word, where WordPiece marks the others."""
    return piece.removeprefix("##") if piece.startswith("##") else SPACE + piece


def _wordpiece(model: Keys, normalizers: list[Keys], splitters: list[Keys]) -> Keys:
    others = [step for step in normalizers if step["type"] != "Lowercase"]
    if [step["type"] for step in others + splitters] != ["BertNormalizer", "BertPreTokenizer"]:
        raise _lacking(normalizers + splitters, "WordPiece")
    bert = others[0]
    if model["continuing_subword_prefix"] != "##":
        raise Inexpressible("llama.cpp's WordPiece needs the prefix ##")
    if not (bert["clean_text"] and bert["handle_chinese_chars"]):
        raise Inexpressible("llama.cpp always drops control characters and splits Chinese, and its tokenizer does not")
    return {
        "model": "bert",
        "normalizer.lowercase": bert["lowercase"] or len(others) < len(normalizers),
        "normalizer.strip_accents": bert["lowercase"] if bert["strip_accents"] is None else bert["strip_accents"],
    }


def _bpe(model: Keys, normalizers: list[Keys], splitters: list[Keys]) -> Keys:
    """llama.cpp leaves out NFC, which changes only text whose accents are separate characters."""
    if model["ignore_merges"]:
        raise Inexpressible(_EXTENDED)
    steps = [step for step in normalizers if step["type"] != "NFC"] + splitters
    if [step["type"] for step in steps] != ["ByteLevel"] or not steps[0]["use_regex"]:
        raise _lacking(normalizers + splitters, "BPE")
    if steps[0]["add_prefix_space"]:
        raise Inexpressible("its tokenizer puts a space before each text, and llama.cpp's BPE does not")
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"] or not model["merges"]:
        raise Inexpressible("llama.cpp's BPE needs merges, and pieces with no prefix or suffix")
    # Every name of GPT-2's way of splitting words would do. This is the oldest.
    return {"model": "gpt2", "pre": "gpt-2", "merges": [" ".join(pair) for pair in model["merges"]]}


def _unigram(model: Keys, normalizers: list[Keys], splitters: list[Keys]) -> Keys:
    if any("\ufdd0" in step.get("content", "") for step in normalizers):  # the mark of `tokenizer extend`
        raise Inexpressible(_EXTENDED)
    tables = [step for step in normalizers if not _only_trims(step)]
    spacing = [step for step in splitters if step["type"] != "WhitespaceSplit"]
    if (
        [step["type"] for step in tables] not in ([], ["Precompiled"], ["NFKC"])
        or [(step["type"], step.get("replacement")) for step in spacing] != [("Metaspace", SPACE)]
        or spacing[0]["prepend_scheme"] == "never"
    ):
        raise _lacking(normalizers + splitters, "Unigram")
    if model["byte_fallback"] or model["unk_id"] is None:
        raise Inexpressible(
            "llama.cpp's Unigram gives an unknown token for a new character, and its tokenizer does not"
        )
    keys = {"model": "t5", "add_space_prefix": True, "remove_extra_whitespaces": True}
    return keys | {"precompiled_charsmap": _character_table(tables[0])} if tables else keys


def _only_trims(step: Keys) -> bool:
    if step["type"] == "Replace":
        return step["pattern"].get("Regex") in _SPACE_PATTERNS and step["content"] == " "
    return bool(step["type"] == "Strip")


def _character_table(step: Keys) -> bytes:
    """SentencePiece's table of replacements. Its nmt_nfkc also makes a space of each tab and line break."""
    if step["type"] == "Precompiled":
        return base64.b64decode(step["precompiled_charsmap"])
    from sentencepiece import SentencePieceNormalizer
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model = ModelProto.FromString(SentencePieceNormalizer(rule_name="nmt_nfkc").serialized_model_proto())
    return bytes(model.normalizer_spec.precompiled_charsmap)


_ALGORITHMS = {"WordPiece": _wordpiece, "BPE": _bpe, "Unigram": _unigram}


def _template(tokenizer: Tokenizer) -> Keys:
    """llama.cpp puts its end token between the texts of a pair, and with ``add_sep_token`` a separator too."""
    if len(tokenizer.prefix) != 1 or len(tokenizer.suffix) != 1:
        raise Inexpressible("llama.cpp puts one special token on each side of a text, and its tokenizer does not")
    (start,), (end,) = tokenizer.prefix, tokenizer.suffix
    return {
        "bos_token_id": start,
        "eos_token_id": end,
        "seperator_token_id": end,  # llama.cpp's spelling
        "padding_token_id": tokenizer.pad_id,
        "mask_token_id": tokenizer.mask_id,
        "add_bos_token": True,
        "add_eos_token": True,
        "add_sep_token": tokenizer.pair_ids[2:4] == [end, end],
    }


def _check_added(token: Keys, tokenizer: Tokenizer) -> None:
    """llama.cpp finds an added token anywhere in the raw text, and leaves the spaces around it."""
    text, normalizer = token["content"], tokenizer.backend.normalizer
    if text in tokenizer.special_tokens.values():
        return
    if token["single_word"]:
        raise Inexpressible(_EXTENDED)
    ignores_case = normalizer is not None and normalizer.normalize_str("A") == "a"
    if token["normalized"] and ignores_case and text.lower() != text.upper():
        raise Inexpressible(f"its added token {text[:40]!r} matches in any case, and in llama.cpp it would not")
    if (token["lstrip"] or token["rstrip"]) and "ByteLevel" in str(tokenizer.backend.pre_tokenizer):
        raise Inexpressible(
            f"its added token {text[:40]!r} takes in the space beside it, and in llama.cpp it would not"
        )
