"""A tokenizer's files: read as transformers 4 or 5 wrote them, and written so that both give the same ids."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.text_files import GET_AGAIN, read_object, read_text, split_lines
from mlx_mlm.pretrained.tokenizer import Tokenizer, sentinel, set_end_token

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
OLD_SIDE_FILES = ("special_tokens_map.json", "added_tokens.json")
SIDE_FILES = (TOKENIZER_CONFIG, *OLD_SIDE_FILES)
# In order of preference; any one group is enough.
VOCABULARY_FILES = (
    *((TOKENIZER,), ("vocab.txt",), ("vocab.json", "merges.txt")),
    *(("sentencepiece.bpe.model",), ("spm.model",), ("spiece.model",)),
)

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "cls", "sep", "pad", "unk", "mask"))
# A key of tokenizer_config.json -> the attribute of BERT's normalizer that it sets.
_BERT_FLAGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
# The classes whose pipelines can be built here from a vocabulary alone.
_UNIGRAM_CLASSES = {
    "XLMRoberta": "xlm-roberta",
    "Camembert": "camembert",
    "Albert": "albert",
    "DebertaV2": "deberta-v2",
    "T5": "t5",
}
_VOCABULARY_CLASSES = ("Bert", "DistilBert", "Electra", "Roberta", *_UNIGRAM_CLASSES)
log = logging.getLogger(__name__)


def vocabulary_files(folder: Path) -> list[Path]:
    """The files that the tokenizer of ``folder`` is built from; none if it has no tokenizer."""
    groups = ([folder / name for name in group] for group in VOCABULARY_FILES)
    return next((group for group in groups if all(path.is_file() for path in group)), [])


def read_tokenizer(folder: Path, model_type: str) -> tuple[Tokenizer, list[Path]]:
    """The tokenizer of a folder, and the files that were read."""
    sources = vocabulary_files(folder)
    if not sources:
        raise MlxMlmError(
            f"{folder} has no tokenizer. It needs {', or '.join(' with '.join(group) for group in VOCABULARY_FILES)}. "
            "Copy those of the model that it was trained from."
        )
    sides = {name: read_object(folder / name) for name in SIDE_FILES if (folder / name).is_file()}
    given = {key: value for key, value in sides.get(TOKENIZER_CONFIG, {}).items() if value is not None}
    options = sides.get("special_tokens_map.json", {}) | given
    for key in (*_BERT_FLAGS, "add_prefix_space", "keep_accents", "split_by_punct"):
        if not isinstance(options.get(key, False), bool):
            raise MlxMlmError(f"{folder / TOKENIZER_CONFIG}: {key} is {options[key]!r}. Make it true or false.")
    named = {role: _content(options[role], folder) for role in _ROLES if options.get(role)}

    if sources[0].name == TOKENIZER:
        backend = _from_json(sources[0], options)
    else:
        backend = _from_vocabulary(sources, options, named, model_type)
        _add_tokens(backend, options.get("added_tokens_decoder"), sides.get("added_tokens.json", {}), folder)
    roles = _roles(backend, named, model_type, sources[0])
    extra = [
        _content(token, folder)
        for key in ("additional_special_tokens", "extra_special_tokens")
        if isinstance(listed := options.get(key), list | dict)
        for token in (listed.values() if isinstance(listed, dict) else listed)
    ]
    known = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    # Where a space is part of the next token, the mask stands for that space too.
    spaced_mask = None if isinstance(backend.model, models.WordPiece) else roles["mask_token"]
    for token in dict.fromkeys([*roles.values(), *extra]):
        if token not in known and backend.token_to_id(token) is not None:
            backend.add_special_tokens([AddedToken(token, normalized=False, special=True, lstrip=token == spaced_mask)])
    if sources[0].name != TOKENIZER:
        _set_template(backend, roles, sources[0])
    return Tokenizer(backend, roles), [*sources, *(folder / name for name in sides)]


def _content(token: Any, folder: Path) -> str:
    content = token.get("content") if isinstance(token, dict) else token
    if not isinstance(content, str):
        raise MlxMlmError(f"The tokenizer in {folder} has {token!r} where a token's text should be. {GET_AGAIN}")
    return content


def _from_json(path: Path, options: Mapping[str, Any]) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise MlxMlmError(f"{path} cannot be read: {str(error)[:200]!r}. {GET_AGAIN}") from None
    if options.get("tokenizer_class") not in _GENERIC_CLASSES:
        # Under a named class, both releases of transformers let these settings overrule the file.
        for key, attribute in _BERT_FLAGS.items():
            if key in options and isinstance(backend.normalizer, normalizers.BertNormalizer):
                setattr(backend.normalizer, attribute, options[key])
        if "add_prefix_space" in options and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
            backend.pre_tokenizer.add_prefix_space = options["add_prefix_space"]
    return backend


def _from_vocabulary(
    sources: list[Path], options: Mapping[str, Any], named: Mapping[str, str], model_type: str
) -> tokenizers.Tokenizer:
    kind = str(options.get("tokenizer_class", "Bert"))
    if kind not in _GENERIC_CLASSES and kind.removesuffix("Fast").removesuffix("Tokenizer") not in _VOCABULARY_CLASSES:
        raise MlxMlmError(
            f"The tokenizer in {sources[0].parent} is a {kind!r}, which splits text by rules that are not in its "
            "files. Choose a checkpoint that has a tokenizer.json."
        )
    if sources[0].suffix == ".model":
        from mlx_mlm.pretrained.sentencepiece_files import unigram

        # The class decides the numbering: some checkpoints of type roberta carry one of these tokenizers.
        family = _UNIGRAM_CLASSES.get(kind.partition("Tokenizer")[0], model_type)
        return unigram(sources[0], family, options, named.get("mask_token", "[MASK]"))
    if len(sources) == 2:
        return byte_level(sources[0], sources[1], options)
    if options.get("do_basic_tokenize") is False or options.get("never_split"):
        raise MlxMlmError(
            f"{sources[0].with_name(TOKENIZER_CONFIG)} sets do_basic_tokenize or never_split, which are not "
            "supported. Remove them, or add a tokenizer.json."
        )
    return wordpiece(sources[0], options, named.get("unk_token", "[UNK]"))


def _add_tokens(backend: tokenizers.Tokenizer, described: Any, listed: Mapping[str, Any], folder: Path) -> None:
    """Add the tokens that only the tokenizer's config files list, each at its listed id."""
    try:
        entries = {int(index): {"content": token} for token, index in listed.items()}
        entries |= {int(index): dict(entry) for index, entry in (described or {}).items()}
    except (TypeError, ValueError, AttributeError):
        raise MlxMlmError(f"The list of added tokens in {folder} cannot be read. {GET_AGAIN}") from None
    for index, entry in sorted(entries.items()):
        content = _content(entry, folder)
        flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
        backend.add_tokens([AddedToken(content, **{flag: bool(entry[flag]) for flag in flags if flag in entry})])
        if backend.token_to_id(content) != index:
            raise MlxMlmError(
                f"The tokenizer in {folder} adds {content!r} as id {index}, but its vocabulary makes it "
                f"{backend.token_to_id(content)}. Check that its files come from the same model."
            )


def _roles(backend: tokenizers.Tokenizer, named: Mapping[str, str], model_type: str, path: Path) -> dict[str, str]:
    """Role -> special token. A role that the files do not name gets the family's usual token."""
    roles: dict[str, str] = {}
    for family in (FAMILIES[model_type], *FAMILIES.values()):  # some models borrow another family's tokenizer
        if backend.token_to_id(named.get("mask_token", family.special_tokens["mask_token"])) is not None:
            roles = dict(family.special_tokens)
            break
    roles = {role: token for role, token in (roles | dict(named)).items() if backend.token_to_id(token) is not None}
    for role in ("mask_token", "pad_token"):
        if role not in roles:
            token = named.get(role, FAMILIES[model_type].special_tokens[role])
            raise MlxMlmError(f"{path} has no token {token!r}. Name its {role} in {TOKENIZER_CONFIG}.")
    return roles


def _set_template(backend: tokenizers.Tokenizer, roles: Mapping[str, str], path: Path) -> None:
    def with_id(role: str) -> tuple[str, int]:
        if role not in roles or (index := backend.token_to_id(roles[role])) is None:
            raise MlxMlmError(f"{path} has no {role}. Name it in {TOKENIZER_CONFIG}.")
        return roles[role], index

    if "cls_token" not in roles and backend.token_to_id(sentinel(0)) is not None:
        set_end_token(backend, with_id("eos_token")[0])
        return
    sep, cls = with_id("sep_token"), with_id("cls_token")
    splitter = backend.pre_tokenizer
    if isinstance(splitter, pre_tokenizers.ByteLevel):
        backend.post_processor = processors.RobertaProcessing(sep, cls, add_prefix_space=splitter.add_prefix_space)
    elif isinstance(backend.model, models.WordPiece) or path.name in ("spm.model", "spiece.model"):
        backend.post_processor = processors.BertProcessing(sep, cls)
    else:
        backend.post_processor = processors.RobertaProcessing(sep, cls, trim_offsets=False, add_prefix_space=False)


def tokenizer_config_json(tokenizer: Tokenizer, config: EncoderConfig | None = None) -> dict[str, Any]:
    """The keys to write beside tokenizer.json, with or without a model.

    They name the generic class, the only one that takes tokenizer.json as it is. The flags repeat what that file
    says, for users who load the folder with a named class.
    """
    backend = tokenizer.backend
    keys: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.special_tokens}
    if config:
        keys |= {"model_max_length": config.max_length, "model_input_names": FAMILIES[config.model_type].input_names}
    added = backend.get_added_tokens_decoder()
    special = [added[index].content for index in sorted(added) if added[index].special]
    # T5's own class counts the sentinels in this list, so the one that serves as the mask stays in it.
    in_roles = set(tokenizer.special_tokens.values()) - {sentinel(0)}
    if extra := [token for token in special if token not in in_roles]:
        keys["additional_special_tokens"] = extra
    if isinstance(backend.normalizer, normalizers.BertNormalizer):
        keys |= {key: getattr(backend.normalizer, attribute) for key, attribute in _BERT_FLAGS.items()}
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        keys["add_prefix_space"] = backend.pre_tokenizer.add_prefix_space
    return keys


def _lines(path: Path) -> list[str]:
    lines = [line.strip(" \t") for line in split_lines(read_text(path))]
    while lines and not lines[-1]:
        lines.pop()
    return lines


def wordpiece(path: Path, options: Mapping[str, Any], unknown: str) -> tokenizers.Tokenizer:
    """BERT's pipeline, from a vocab.txt whose line numbers are the ids."""
    tokens = _lines(path)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    # A repeated token gets the id of its last line, as in transformers. Its other ids get names that no text
    # produces, because in a vocabulary with gaps, new tokens would get ids that are already used.
    vocabulary |= {f"[repeated{index}]": index for index, token in enumerate(tokens) if vocabulary[token] != index}
    if unknown not in vocabulary:
        raise MlxMlmError(f"{path} has no line {unknown!r}. It must hold one token on each line, and nothing else.")
    lowercase = options.get("do_lower_case")
    if lowercase is None:
        capitals = sum(token != token.lower() for token in tokens if not token.startswith(("[", "<")))
        lowercase = capitals < 0.01 * len(tokens)
        log.info(
            "The tokenizer does not set do_lower_case. Its vocabulary is %s.",
            "in lower case, so text is lower-cased" if lowercase else "cased, so text keeps its case",
        )
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase,
        strip_accents=options.get("strip_accents"),
        handle_chinese_chars=options.get("tokenize_chinese_chars") is not False,
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def byte_level(vocabulary_path: Path, merges_path: Path, options: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """RoBERTa's pipeline, from vocab.json and merges.txt."""
    vocabulary, merges = read_object(vocabulary_path), []
    for number, line in enumerate(_lines(merges_path), 1):
        if not line or (number == 1 and line.startswith("#version")):
            continue
        left, _, right = line.partition(" ")
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise MlxMlmError(f"{merges_path}, line {number}, is not a pair of tokens from vocab.json. {GET_AGAIN}")
        merges.append((left, right))
    if not all(type(index) is int and 0 <= index < 2**31 for index in vocabulary.values()):
        raise MlxMlmError(f"{vocabulary_path} must map each token to its id. {GET_AGAIN}")
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(options.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    return backend
