"""The tokenizer classes of transformers, and the steps that each puts around a vocabulary.

Under a named class, transformers 5 takes only the vocabulary from tokenizer.json. It builds the normalizer, the
pre-tokenizer and the template again, from the class and tokenizer_config.json. We do the same, to get the same ids.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.tokenizer import set_cls_last, set_end_token

log = logging.getLogger(__name__)

GENERIC = "PreTrainedTokenizerFast"
_GENERIC_NAMES = (GENERIC, "PreTrainedTokenizer", "TokenizersBackend", "PythonBackend")
# A key of tokenizer_config.json -> the attribute of BERT's normalizer that it sets.
BERT_FLAGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


class TokenizerClass(NamedTuple):
    family: str  # the family whose steps and special tokens it has
    model: type[models.Model]
    files: tuple[str, ...]  # its vocabulary, where there is no tokenizer.json
    token_types: bool = False  # whether transformers 5 gives token_type_ids by default


_BERT = TokenizerClass("bert", models.WordPiece, ("vocab.txt",), token_types=True)
# By the class's name, without "Tokenizer" and "Fast".
CLASSES = {
    **dict.fromkeys(("Bert", "Electra", "ConvBert", "MobileBert", "SqueezeBert"), _BERT),
    "DistilBert": _BERT._replace(token_types=False),
    "MPNet": _BERT._replace(family="mpnet", token_types=False),
    **dict.fromkeys(("Roberta", "Bart"), TokenizerClass("roberta", models.BPE, ("vocab.json", "merges.txt"))),
    "XLMRoberta": TokenizerClass("xlm-roberta", models.Unigram, ("sentencepiece.bpe.model",)),
    "Camembert": TokenizerClass("camembert", models.Unigram, ("sentencepiece.bpe.model",)),
    "DebertaV2": TokenizerClass("deberta-v2", models.Unigram, ("spm.model",), token_types=True),
    "Albert": TokenizerClass("albert", models.Unigram, ("spiece.model",)),
    "XLNet": TokenizerClass("xlnet", models.Unigram, ("spiece.model",)),
    "T5": TokenizerClass("t5", models.Unigram, ("spiece.model",)),
}
_BY_MODEL_TYPE = {name.lower(): name for name in CLASSES} | {"xlm-roberta": "XLMRoberta", "deberta-v2": "DebertaV2"}
_BY_MODEL_TYPE |= {"nomic_bert": "Bert", "gte": "XLMRoberta"}
# These split text in Python, so no tokenizer.json describes them.
_IN_PYTHON = (
    *("BertJapanese", "Phobert", "Bertweet", "Bartpho", "Flaubert", "XLM"),
    *("RoCBert", "RoFormer", "Esm", "ByT5", "Canine", "Tapas"),
)


class ChosenClass(NamedTuple):
    """The class that AutoTokenizer would take. ``known`` is None for the generic class and for any other."""

    name: str
    known: TokenizerClass | None
    stated: bool  # by a file, and not only implied by the model's type

    @property
    def is_generic(self) -> bool:
        return self.name in _GENERIC_NAMES


def _stem(name: str) -> str:
    return name.removesuffix("Fast").removesuffix("Tokenizer")


def choose_class(options: Mapping[str, Any], model_keys: Mapping[str, Any]) -> ChosenClass:
    """From tokenizer_config.json, or else from config.json's tokenizer_class, or else from its model_type."""
    model_type = str(model_keys.get("model_type"))
    stated = options.get("tokenizer_class") or model_keys.get("tokenizer_class")
    implied = f"{_BY_MODEL_TYPE[model_type]}Tokenizer" if model_type in _BY_MODEL_TYPE else GENERIC
    name = str(stated or implied)
    return ChosenClass(name, CLASSES.get(_stem(name)), bool(stated))


def check_class(chosen: ChosenClass, folder: Path, *, has_json: bool) -> None:
    if _stem(chosen.name) in _IN_PYTHON or not (has_json or chosen.known or chosen.is_generic):
        raise MlxMlmError(
            f"The tokenizer_class of {folder} is {chosen.name[:80]!r}, which splits text by rules that are not in its "
            "files. Choose a checkpoint with another tokenizer."
        )


def set_wordpiece_steps(backend: tokenizers.Tokenizer, options: Mapping[str, Any], lowercase: bool) -> None:
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase,
        strip_accents=options.get("strip_accents"),
        handle_chinese_chars=options.get("tokenize_chinese_chars") is not False,
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()


def set_byte_level_steps(backend: tokenizers.Tokenizer, options: Mapping[str, Any]) -> None:
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(options.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()


def set_unigram_steps(
    backend: tokenizers.Tokenizer, family: str, table: list[normalizers.Normalizer], options: Mapping[str, Any]
) -> None:
    """``table`` holds SentencePiece's normalisation table, if there is one."""
    deberta = family == "deberta-v2"
    if family == "xlnet":  # ALBERT's steps. It keeps case by default, and its class ignores these two settings.
        options = {"do_lower_case": False, **options, "keep_accents": False, "add_prefix_space": True}
    if deberta or family in ("albert", "xlnet"):
        backend.normalizer = normalizers.Sequence((_deberta_steps if deberta else _albert_steps)(table, options))
    else:
        backend.normalizer = next(iter(table), None)
    scheme = "always" if options.get("add_prefix_space", True) or family == "t5" else "first" if deberta else "never"
    splitters: list[pre_tokenizers.PreTokenizer] = [] if deberta else [pre_tokenizers.WhitespaceSplit()]
    if deberta and options.get("split_by_punct"):
        splitters.append(pre_tokenizers.Punctuation())
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splitters, pre_tokenizers.Metaspace(prepend_scheme=scheme)])
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)


def _albert_steps(table: list[normalizers.Normalizer], options: Mapping[str, Any]) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = [normalizers.Replace(quotes, '"') for quotes in ("``", "''")]
    if not options.get("keep_accents"):
        steps += [normalizers.NFKD(), normalizers.StripAccents()]
    if options.get("do_lower_case", True):
        steps.append(normalizers.Lowercase())
    return steps + table


def _deberta_steps(table: list[normalizers.Normalizer], options: Mapping[str, Any]) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = [normalizers.Lowercase()] if options.get("do_lower_case") else []
    strip = normalizers.Strip(left=False, right=True)
    if table:
        return [*steps, *table, strip, normalizers.Replace(Regex(" {2,}"), " ")]
    return [*steps, normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]


def _tables(normalizer: Any) -> Iterator[normalizers.Normalizer]:
    """SentencePiece's normalisation tables among the steps of ``normalizer``."""
    steps: Any = normalizer if isinstance(normalizer, normalizers.Sequence) else [normalizer]
    return (step for step in steps if isinstance(step, normalizers.Precompiled))


def fits(known: TokenizerClass, backend: tokenizers.Tokenizer) -> bool:
    """Whether the vocabulary is of the class's kind. With any other, the class's steps would garble every text."""
    model = backend.model
    if not isinstance(model, known.model):
        return False
    if isinstance(model, models.WordPiece):
        return bool(model.continuing_subword_prefix == "##")
    return not isinstance(model, models.BPE) or "ByteLevel" in str(backend.pre_tokenizer)


def rebuilt(backend: tokenizers.Tokenizer, chosen: ChosenClass, options: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """A tokenizer.json with the steps of a known class that :func:`fits` it. The template is set later."""
    assert chosen.known
    model = backend.model
    if isinstance(model, models.WordPiece):
        model.max_input_chars_per_word = 100
        set_wordpiece_steps(backend, options, _lowercase(backend, chosen, options))
    elif isinstance(model, models.BPE):
        model.dropout = None
        model.ignore_merges = False
        set_byte_level_steps(backend, options)
    else:
        if backend.token_to_id("<0x00>") is not None:  # The classes never fall back to bytes.
            described = json.loads(backend.to_str())
            described["model"]["byte_fallback"] = False
            backend = tokenizers.Tokenizer.from_str(json.dumps(described))
        set_unigram_steps(backend, chosen.known.family, list(_tables(backend.normalizer))[:1], options)
    return backend


def _lowercase(backend: tokenizers.Tokenizer, chosen: ChosenClass, options: Mapping[str, Any]) -> bool:
    if "do_lower_case" in options:
        return bool(options["do_lower_case"])
    if backend.normalizer is not None and backend.normalizer.normalize_str("A") == "a":
        return True
    if chosen.stated:
        log.warning(
            "tokenizer.json keeps case, but %s lower-cases text, here as in transformers. "
            "For a cased model, set do_lower_case to false in tokenizer_config.json.",
            chosen.name,
        )
        return True
    log.info("The tokenizer does not set do_lower_case. Its tokenizer.json is cased, so text keeps its case.")
    return False


def apply_flags(backend: tokenizers.Tokenizer, options: Mapping[str, Any]) -> None:
    """Under any other named class, these settings overrule tokenizer.json, whose steps are kept."""
    for key, attribute in BERT_FLAGS.items():
        if key in options and isinstance(backend.normalizer, normalizers.BertNormalizer):
            setattr(backend.normalizer, attribute, options[key])
    if "add_prefix_space" in options and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        backend.pre_tokenizer.add_prefix_space = options["add_prefix_space"]


def set_template(backend: tokenizers.Tokenizer, family: str, roles: Mapping[str, str], path: Path) -> None:
    """Put the special tokens of ``family`` around a text and a pair. A template that does that already is kept."""

    def with_id(*choices: str) -> tuple[str, int]:
        role = next((role for role in choices if role in roles), None)
        if role is None or (index := backend.token_to_id(roles[role])) is None:
            raise MlxMlmError(f"{path} has no {choices[-1]}. Name it in tokenizer_config.json.")
        return roles[role], index

    def probe() -> list[list[int]]:
        mask = roles["mask_token"]
        pair = backend.encode(mask, mask)
        return [backend.encode(mask).ids, pair.ids, pair.type_ids]

    own, before = backend.post_processor, probe()
    if family == "t5":
        set_end_token(backend, with_id("eos_token")[0])
    elif family == "xlnet":
        set_cls_last(backend, with_id("sep_token")[0], with_id("cls_token")[0])
    elif family in ("roberta", "mpnet"):
        spaced = getattr(backend.pre_tokenizer, "add_prefix_space", False)
        ends = with_id("sep_token"), with_id("cls_token")
        backend.post_processor = processors.RobertaProcessing(*ends, add_prefix_space=spaced)
    elif family in ("xlm-roberta", "camembert"):
        ends = with_id("eos_token", "sep_token"), with_id("bos_token", "cls_token")
        backend.post_processor = processors.RobertaProcessing(*ends, trim_offsets=False, add_prefix_space=False)
    else:
        backend.post_processor = processors.BertProcessing(with_id("sep_token"), with_id("cls_token"))
    # ALBERT's class is the only one that takes the template from the file.
    if own is not None and (probe() == before or family == "albert"):
        backend.post_processor = own
