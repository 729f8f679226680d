"""The three ways to learn a vocabulary. Each gives the same tokenizer whenever it is given the same text."""

import collections
import io
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.families.t5 import ROLES
from mlx_mlm.pretrained.sentinels import SENTINELS, with_sentinels
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.vocabulary.settings import MIN_VOCABULARY

log = logging.getLogger(__name__)

# The order of the first ids. RoBERTa counts positions from its padding id, which is 1.
_BRACKET_ORDER = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
_ANGLE_ORDER = ("cls_token", "pad_token", "sep_token", "unk_token", "mask_token")
_BYTES = 256
_THREADS = 4  # SentencePiece's sums depend on how the text is shared out, so this does not follow the machine
_COMMON = 5  # occurrences of a word
_NEVER = -1000.0  # a Unigram score so low that a special token typed in a text is always spelled out instead


def learn(sample: Sequence[str], kind: str, size: int, roles: Mapping[str, str], *, lowercase: bool) -> Tokenizer:
    """A tokenizer of at most ``size`` tokens, whose first five are the special tokens of ``roles``."""
    angles = "bos_token" in roles
    specials = [roles[role] for role in (_ANGLE_ORDER if angles else _BRACKET_ORDER)]
    backend = _LEARNERS[kind](sample, size, specials, roles["unk_token"], lowercase)
    # Where a space is part of the next token, the mask stands for that space too.
    spaced = None if kind == "wordpiece" else roles["mask_token"]
    backend.add_special_tokens([AddedToken(t, normalized=False, special=True, lstrip=t == spaced) for t in specials])
    sep, cls = ((roles[role], specials.index(roles[role])) for role in ("sep_token", "cls_token"))
    if angles:
        backend.post_processor = processors.RobertaProcessing(sep, cls, trim_offsets=False, add_prefix_space=False)
    else:
        backend.post_processor = processors.BertProcessing(sep, cls)
    tokenizer = Tokenizer(backend, roles)
    if tokenizer.size == len(specials):
        raise _no_words()
    if tokenizer.size < size:
        log.info("The text fills only %s of the %s tokens asked for.", f"{tokenizer.size:,}", f"{size:,}")
    return tokenizer


def learn_with_sentinels(sample: Sequence[str], size: int) -> Tokenizer:
    """A Unigram tokenizer of at most ``size`` tokens, laid out as T5's: the last of them are its sentinels."""
    if size < (least := SENTINELS + MIN_VOCABULARY):
        raise MlxMlmError(f"T5 has {SENTINELS} sentinels among its tokens, so --vocab-size must be at least {least}.")
    specials = [ROLES[role] for role in ("pad_token", "eos_token", "unk_token")]
    backend = _unigram(sample, size - SENTINELS, specials, ROLES["unk_token"], lowercase=False)
    backend.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in specials])
    return with_sentinels(backend, ROLES)


def _no_words() -> MlxMlmError:
    return MlxMlmError("The text has no characters to make tokens of. Point --data at files that hold words.")


def _normalizer(form: normalizers.Normalizer, lowercase: bool) -> normalizers.Normalizer:
    return normalizers.Sequence([form, normalizers.Lowercase()]) if lowercase else form


def _merged(backend: tokenizers.Tokenizer, sample: Sequence[str], **options: Any) -> dict[str, Any]:
    """The model that merging the commonest pairs gives, as in tokenizer.json. ``backend`` splits the words."""
    scratch = tokenizers.Tokenizer(models.BPE())
    scratch.normalizer, scratch.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    scratch.train_from_iterator(sample, trainers.BpeTrainer(min_frequency=2, show_progress=False, **options))
    return json.loads(scratch.to_str())["model"]


def _bpe(sample: Sequence[str], size: int, specials: list[str], unknown: str, lowercase: bool) -> tokenizers.Tokenizer:
    if size < (least := _BYTES + len(specials)):
        raise MlxMlmError(f"Byte-level BPE has a token for every byte, so --vocab-size must be at least {least}.")
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = _normalizer(normalizers.NFC(), lowercase)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    learned = _merged(backend, sample, vocab_size=size, special_tokens=specials, initial_alphabet=alphabet)
    backend.model = models.BPE(learned["vocab"], [tuple(pair) for pair in learned["merges"]])
    return backend


def _alphabet(sample: Sequence[str], normalizer: normalizers.Normalizer, most: int) -> list[str]:
    """The commonest characters of the normalised text."""
    counts: collections.Counter[str] = collections.Counter()
    for part in sample:
        counts.update(part)
    normal: collections.Counter[str] = collections.Counter()
    for character, count in counts.items():
        normal.update(dict.fromkeys("".join(normalizer.normalize_str(character).split()), count))
    if not normal:
        raise _no_words()
    if len(normal) > most:
        log.warning(
            "At this --vocab-size there is room for %d of the text's %d characters. The rest will be unknown tokens.",
            *(most, len(normal)),
        )
    return sorted(sorted(normal, key=lambda character: (-normal[character], character))[:most])


def _wordpiece(
    sample: Sequence[str], size: int, specials: list[str], unknown: str, lowercase: bool
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.WordPiece())
    backend.normalizer = normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=False)
    backend.pre_tokenizer = splitter = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    alphabet = _alphabet(sample, normalizer, (size - len(specials)) // 2)
    inner = [f"##{c}" for c in alphabet if len(splitter.pre_tokenize_str(normalizer.normalize_str(f"a{c}"))) == 1]
    # The trainer breaks ties by id, and numbers the inner letters in no fixed order unless it is given them first.
    learned = _merged(
        backend,
        sample,
        vocab_size=size,
        special_tokens=specials + inner,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        continuing_subword_prefix="##",
    )
    backend.model = models.WordPiece(learned["vocab"], unk_token=unknown)
    return backend


def _unigram(
    sample: Sequence[str], size: int, specials: list[str], unknown: str, lowercase: bool
) -> tokenizers.Tokenizer:
    import sentencepiece

    normalizer = _normalizer(normalizers.NFKC(), lowercase)
    texts = [text for part in sample if (text := " ".join(normalizer.normalize_str(part).split()))]
    # SentencePiece refuses a text with more characters than it may have pieces.
    alphabet = _alphabet(texts, normalizer, size - len(specials) - 1)
    rare = dict.fromkeys(map(ord, set().union(*texts) - {*alphabet, " "}), " ")
    counts = collections.Counter(word for text in texts for word in (text.translate(rare) if rare else text).split())
    # SentencePiece considers only strings that go on in two ways, which leaves out common words such as "avec".
    # One sighting of each with another ending makes them candidates, and hardly changes their probabilities.
    twins = [(word + word[-1], 1) for word, count in counts.most_common(size) if count >= _COMMON]
    written = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(f"{word}\t{count}" for word, count in [*sorted(counts.items()), *twins]),
            input_format="tsv",
            model_writer=written,
            vocab_size=size - len(specials) + 1,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            max_sentence_length=2**20,
            unk_piece="\ufdd1",  # it leaves this piece's text out of what it reads, and "<unk>" is to stay text
            bos_id=-1,
            eos_id=-1,
            num_threads=_THREADS,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise MlxMlmError(f"SentencePiece cannot learn from this text: {error}. Add text, or try --kind bpe.") from None
    model = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    pieces = [(model.id_to_piece(index), model.get_score(index)) for index in range(1, len(model))]
    vocabulary = [(token, _NEVER) for token in specials] + sorted(pieces, key=lambda piece: (-piece[1], piece[0]))
    backend = tokenizers.Tokenizer(models.Unigram(vocabulary, unk_id=specials.index(unknown)))
    spaces = [normalizers.Replace(tokenizers.Regex(r"\s+"), " "), normalizers.Strip(left=False)]
    backend.normalizer = normalizers.Sequence([normalizer, *spaces])
    # Only the start of a text is given a space. XLM-R also puts one between a mask and the full stop after it.
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    return backend


_LEARNERS = {"bpe": _bpe, "wordpiece": _wordpiece, "unigram": _unigram}
