"""A tokenizer's files: read as transformers 4 or 5 wrote them, and written so that both give the same ids."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.pretrained import added_tokens, tokenizer_classes
from mlx_mlm.pretrained.config_files import CONFIG
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.text_files import GET_AGAIN, read_object, read_text, split_lines
from mlx_mlm.pretrained.tokenizer import SENTINELS, Conventions, Tokenizer, sentinel
from mlx_mlm.pretrained.tokenizer_classes import BERT_FLAGS, GENERIC, ChosenClass

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
OLD_SIDE_FILES = ("special_tokens_map.json", "added_tokens.json")
SIDE_FILES = (TOKENIZER_CONFIG, *OLD_SIDE_FILES)
MODULES = "modules.json"  # A model that sentence-transformers saved has it.
# In order of preference; any one group is enough.
VOCABULARY_FILES = (
    *((TOKENIZER,), ("vocab.txt",), ("vocab.json", "merges.txt")),
    *(("sentencepiece.bpe.model",), ("spm.model",), ("spiece.model",)),
)

_SWITCHES = (*BERT_FLAGS, "add_prefix_space", "keep_accents", "split_by_punct", "split_special_tokens")
# These keys change the ids in ways that are not implemented. Each must be absent or empty.
_UNSUPPORTED = ("fast_tokenizer_files", "init_inputs")
# The tokens that a family's class makes special without being told.
_IMPLIED_SPECIALS = {
    "camembert": ["<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED"],
    "xlnet": ["<s>", "</s>", "<eod>"],
    "t5": [sentinel(number) for number in range(SENTINELS)],
}
_TYPES = "token_type_ids"
log = logging.getLogger(__name__)


def _keys(path: Path) -> dict[str, Any]:
    """The keys of a file that may be absent, without those that are null."""
    return {key: value for key, value in read_object(path).items() if value is not None} if path.is_file() else {}


def _class_of(folder: Path) -> ChosenClass:
    return tokenizer_classes.choose_class(_keys(folder / TOKENIZER_CONFIG), _keys(folder / CONFIG))


def vocabulary_groups(folder: Path) -> list[tuple[str, ...]]:
    """``VOCABULARY_FILES``, with the files of the folder's tokenizer class next after tokenizer.json."""
    known = _class_of(folder).known
    return list(dict.fromkeys([(TOKENIZER,), *([known.files] if known else []), *VOCABULARY_FILES]))


def vocabulary_files(folder: Path) -> list[Path]:
    """The files that the tokenizer of ``folder`` is built from; none if it has no tokenizer."""
    if (folder / TOKENIZER).is_file():
        return [folder / TOKENIZER]
    groups = ([folder / name for name in group] for group in vocabulary_groups(folder))
    return next((group for group in groups if all(path.is_file() for path in group)), [])


def read_tokenizer(folder: Path, model_type: str, config: EncoderConfig | None = None) -> tuple[Tokenizer, list[Path]]:
    """The tokenizer of a folder, and the files that were read. ``config`` is that of the model that will use it."""
    sources = vocabulary_files(folder)
    if not sources:
        raise MlxMlmError(
            f"{folder} has no tokenizer. It needs {', or '.join(' with '.join(group) for group in VOCABULARY_FILES)}. "
            "Copy those of the model that it was trained from."
        )
    options, chosen, has_json = _options(folder), _class_of(folder), sources[0].name == TOKENIZER
    if has_json and model_type == "modernbert":  # AutoTokenizer ignores the class that a ModernBERT names.
        chosen = ChosenClass(GENERIC, None, stated=True)
    tokenizer_classes.check_class(chosen, folder, has_json=has_json)
    named = {role: added_tokens.content(options[role], folder) for role in added_tokens.ROLES if options.get(role)}
    listed = added_tokens.listed_tokens(options, _keys(folder / "added_tokens.json"), folder)
    specials = list(added_tokens.named_specials(options))

    # The family is that of the tokenizer, which need not be the model's. None: the file's own steps are kept.
    family: str | None
    if has_json:
        backend, family = _from_json(sources[0], chosen, options)
        if backend.truncation:
            options.setdefault("truncation_side", backend.truncation["direction"])
        has_decoder = added_tokens.DECODER in options
        if family and has_decoder:
            keep = {token.content for token in listed.values()}
            backend = added_tokens.without_unlisted(backend, keep, folder)
        added_tokens.add_to_json(backend, listed, folder, wins=has_decoder)
    else:
        backend, family = _from_vocabulary(sources, chosen, options, named, model_type)
        added_tokens.add_to_vocabulary(backend, listed, folder)
    backend.no_padding()
    backend.no_truncation()
    added_tokens.add_specials(backend, specials, folder, rows=config.vocab_size if config else None)
    roles = _roles(backend, named, family or model_type, sources[0])
    specials += [*roles.values(), *_IMPLIED_SPECIALS.get(family or "", ())]
    added_tokens.mark_special(backend, specials, folder, mask=roles["mask_token"])
    if family:
        tokenizer_classes.set_template(backend, family, roles, sources[0])
        if FAMILIES[family].cls_last:
            options.setdefault("padding_side", "left")
    sides = [folder / name for name in SIDE_FILES if (folder / name).is_file()]
    return Tokenizer(backend, roles, _conventions(options, chosen, config, folder)), [*sources, *sides]


def _refusal(folder: Path, key: str, value: Any, remedy: str) -> MlxMlmError:
    return MlxMlmError(f"{folder / TOKENIZER_CONFIG}: {key} is {repr(value)[:80]}. {remedy}")


def _options(folder: Path) -> dict[str, Any]:
    """The keys of tokenizer_config.json and special_tokens_map.json, merged as transformers merges them."""
    given, older = _keys(folder / TOKENIZER_CONFIG), _keys(folder / "special_tokens_map.json")
    if added_tokens.DECODER in given:
        options = {role: older[role] for role in added_tokens.ROLES if role in older} | given
    else:
        options = given | older
    for key in _SWITCHES:
        if not isinstance(options.get(key, False), bool):
            raise _refusal(folder, key, options[key], "Make it true or false.")
    for key in _UNSUPPORTED:
        if options.get(key):
            raise _refusal(folder, key, options[key], "That is not supported. Remove it, or choose another model.")
    if options.get("auto_map"):
        log.warning("%s names custom code (auto_map). It is not run: only the files are read.", TOKENIZER_CONFIG)
    has_template = options.get("chat_template") or (folder / "chat_template.jinja").is_file()
    if has_template and not (folder / MODULES).is_file():  # With that file, modality_config says whether it applies.
        log.warning(
            "The tokenizer's chat_template is not applied, as in transformers. sentence-transformers would apply it, "
            "and give other results."
        )
    return options


def _conventions(
    options: Mapping[str, Any], chosen: ChosenClass, config: EncoderConfig | None, folder: Path
) -> Conventions:
    sides = {key: options.get(key, "right") for key in ("truncation_side", "padding_side")}
    for key, side in sides.items():
        if side not in ("left", "right"):
            raise _refusal(folder, key, side, 'Make it "left" or "right".')
    length = options.get("model_max_length", options.get("max_len", 0))
    if isinstance(length, bool) or not isinstance(length, int | float):
        raise _refusal(folder, "model_max_length", length, "Make it a number of tokens.")
    # Where the model has no embedding for a second text, token types change nothing.
    reads_types = config is None or _has_token_types(config)
    return Conventions(
        max_length=max(4, int(length)) if 0 < length < 10**9 else None,  # transformers writes 1e30 for no limit
        token_types=_gives_token_types(options, chosen, folder) or not reads_types,
        split_special_tokens=options.get("split_special_tokens", False),
        **sides,
    )


def _has_token_types(config: EncoderConfig) -> bool:
    return getattr(config, "type_vocab_size", 0) > 1


def _gives_token_types(options: Mapping[str, Any], chosen: ChosenClass, folder: Path) -> bool:
    if "model_input_names" in options:
        names = options["model_input_names"]
        if not isinstance(names, list):
            raise _refusal(folder, "model_input_names", names, "Make it a list of names.")
        return _TYPES in names
    known = chosen.known
    if known and known.family not in ("albert", "xlnet"):
        return known.token_types
    # For those two classes and the generic one, transformers 4 gives token types and 5 does not. The model was trained
    # with the release that saved it, and only 5 writes this key.
    return "backend" not in options


def _from_json(path: Path, chosen: ChosenClass, options: Mapping[str, Any]) -> tuple[tokenizers.Tokenizer, str | None]:
    """The tokenizer, and the family whose steps it was given, if any."""
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise MlxMlmError(f"{path} cannot be read: {str(error)[:200]!r}. {GET_AGAIN}") from None
    if chosen.known and tokenizer_classes.fits(chosen.known, backend):
        return tokenizer_classes.rebuilt(backend, chosen, options), chosen.known.family
    if chosen.known and chosen.stated:
        log.warning("%s is not a vocabulary for its tokenizer_class, %s. It is used as it is.", path, chosen.name)
    if not (chosen.is_generic and chosen.stated):
        tokenizer_classes.apply_flags(backend, options)
    return backend, None


def _from_vocabulary(
    sources: list[Path], chosen: ChosenClass, options: Mapping[str, Any], named: Mapping[str, str], model_type: str
) -> tuple[tokenizers.Tokenizer, str]:
    """The tokenizer, and the family whose steps it has."""
    if sources[0].suffix == ".model":
        from mlx_mlm.pretrained.sentencepiece_files import unigram

        # The class decides the numbering: some checkpoints of type roberta carry one of these tokenizers.
        family = chosen.known.family if chosen.known and chosen.known.model is models.Unigram else model_type
        mask = named.get("mask_token", FAMILIES[family].special_tokens["mask_token"])
        return unigram(sources[0], family, options, mask), family
    if len(sources) == 2:
        return byte_level(sources[0], sources[1], options), "roberta"
    if options.get("do_basic_tokenize") is False or options.get("never_split"):
        raise MlxMlmError(
            f"{sources[0].with_name(TOKENIZER_CONFIG)} sets do_basic_tokenize or never_split, which are not "
            "supported. Remove them, or add a tokenizer.json."
        )
    family = chosen.known.family if chosen.known and chosen.known.model is models.WordPiece else "bert"
    return wordpiece(sources[0], options, named.get("unk_token", "[UNK]")), family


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


def tokenizer_config_json(tokenizer: Tokenizer, config: EncoderConfig | None = None) -> dict[str, Any]:
    """The keys to write beside tokenizer.json, with or without a model.

    They name the generic class, the only one that takes tokenizer.json as it is. The flags repeat what that file
    says, for users who load the folder with a named class.
    """
    backend, conventions = tokenizer.backend, tokenizer.conventions
    keys: dict[str, Any] = {"tokenizer_class": GENERIC, **tokenizer.special_tokens}
    for key in ("truncation_side", "padding_side", "split_special_tokens"):
        if getattr(conventions, key) != getattr(Conventions, key):
            keys[key] = getattr(conventions, key)
    if config:
        keys["model_max_length"] = min(config.max_length, conventions.max_length or config.max_length)
        keys["model_input_names"] = _input_names(tokenizer, config)
    added = backend.get_added_tokens_decoder()
    special = [added[index].content for index in sorted(added) if added[index].special]
    # T5's own class counts the sentinels in this list, so the one that serves as the mask stays in it.
    in_roles = set(tokenizer.special_tokens.values()) - {sentinel(0)}
    if extra := [token for token in special if token not in in_roles]:
        keys["additional_special_tokens"] = extra
    if isinstance(backend.normalizer, normalizers.BertNormalizer):
        keys |= {key: getattr(backend.normalizer, attribute) for key, attribute in BERT_FLAGS.items()}
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        keys["add_prefix_space"] = backend.pre_tokenizer.add_prefix_space
    return keys


def _input_names(tokenizer: Tokenizer, config: EncoderConfig) -> list[str]:
    """The family's, with token types only if we give them to the model."""
    names = list(FAMILIES[config.model_type].input_names)
    if not tokenizer.conventions.token_types:
        return [name for name in names if name != _TYPES]
    if _TYPES not in names and _has_token_types(config) and any(tokenizer.pair_types):
        names.append(_TYPES)
    return names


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
    tokenizer_classes.set_wordpiece_steps(backend, options, lowercase)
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
    tokenizer_classes.set_byte_level_steps(backend, options)
    return backend
