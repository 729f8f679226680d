"""Train a BPE, WordPiece or Unigram tokenizer on a sample of text. The same text always gives the same tokenizer."""

import collections
import heapq
import io
import json
import logging
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers

from mlx_mlm import keywords
from mlx_mlm.common import ownership
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import write_text
from mlx_mlm.common.outputs import checked_folder, writing_folder
from mlx_mlm.common.progress import progress
from mlx_mlm.common.settings import PathLike
from mlx_mlm.data.files import Notes
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import read_texts
from mlx_mlm.data.sources import check_sources, open_source, training_files
from mlx_mlm.keywords import Unpack
from mlx_mlm.pretrained.config_files import CONFIG
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.t5 import ROLES
from mlx_mlm.pretrained.model_folder import refuse_side_files
from mlx_mlm.pretrained.text_files import to_json
from mlx_mlm.pretrained.tokenizer import SENTINELS, Tokenizer, with_sentinels
from mlx_mlm.pretrained.tokenizer_files import TOKENIZER, TOKENIZER_CONFIG, tokenizer_config_json
from mlx_mlm.vocabulary.settings import MIN_VOCABULARY, TokenizerSettings

# The family whose special tokens each kind takes.
_FAMILY_OF_KIND = {"bpe": "modernbert", "wordpiece": "bert", "unigram": "xlm-roberta"}
log = logging.getLogger(__name__)

# The order of the first ids. RoBERTa counts positions from its padding id, which is 1.
_BRACKET_ORDER = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
_ANGLE_ORDER = ("cls_token", "pad_token", "sep_token", "unk_token", "mask_token")
_BYTES = 256
_THREADS = 4  # Fixed, because SentencePiece's result depends on the number of threads.
_COMMON_COUNT = 5  # A word is common if it occurs this often.
_UNUSED = -1000.0  # a Unigram score so low that a special token typed in a text is always spelled out instead
PART_CHARACTERS = 1000
MIN_PART_COST = 32  # A shorter part still counts as this many characters, because of its overhead in memory.
MEASURED_PARTS = 5000


@dataclass(frozen=True)
class TrainedTokenizer:
    output: Path
    kind: str
    vocab_size: int
    tokens_per_word: float


def train_tokenizer(
    data: PathLike | Sequence[PathLike], **options: Unpack[keywords.TrainTokenizer]
) -> TrainedTokenizer:
    """Learn a vocabulary from ``data``, and write a folder that transformers and ``train(tokenizer=...)`` load.

    The options are the flags of ``mlx-mlm tokenizer train``, with underscores: ``output``, ``kind``, ``vocab_size``...
    """
    settings = TokenizerSettings.build({"data": data, **options})
    folder = checked_folder(settings.output)
    roles = FAMILIES[_FAMILY_OF_KIND[settings.kind]].special_tokens
    with writing_folder(folder, ownership.TOKENIZER, overwrite=settings.overwrite, reads=settings.data) as staging:
        if (folder / CONFIG).exists():
            raise MlxMlmError(f"{folder} holds a model, which another tokenizer would ruin. Choose another --output.")
        refuse_side_files(ownership.OwnFiles(folder))
        sample = read_sample(settings.data, settings, settings.sample_size)
        tokenizer = learn(sample, settings.kind, settings.vocab_size, roles, lowercase=settings.lowercase)
        write_text(staging / TOKENIZER, tokenizer.backend.to_str())
        write_text(staging / TOKENIZER_CONFIG, to_json(tokenizer_config_json(tokenizer)))
    return TrainedTokenizer(folder, settings.kind, tokenizer.size, tokens_per_word(tokenizer, sample))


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
        log.info("The text gives only %s of the %s tokens asked for.", f"{tokenizer.size:,}", f"{size:,}")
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


def _train_merges(backend: tokenizers.Tokenizer, sample: Sequence[str], **options: Any) -> dict[str, Any]:
    """Train BPE merges, and return the model as tokenizer.json holds it. ``backend`` splits text into words."""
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
    learned = _train_merges(backend, sample, vocab_size=size, special_tokens=specials, initial_alphabet=alphabet)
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
    learned = _train_merges(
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
    # SentencePiece considers only strings with two different continuations, so it misses common words like "avec".
    # One extra occurrence with another ending makes each a candidate, and hardly changes its probability.
    variants = [(word + word[-1], 1) for word, count in counts.most_common(size) if count >= _COMMON_COUNT]
    written = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(f"{word}\t{count}" for word, count in [*sorted(counts.items()), *variants]),
            input_format="tsv",
            model_writer=written,
            vocab_size=size - len(specials) + 1,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            max_sentence_length=2**20,
            unk_piece="\ufdd1",  # SentencePiece ignores this string in its input, and "<unk>" must not be ignored.
            bos_id=-1,
            eos_id=-1,
            num_threads=_THREADS,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise MlxMlmError(f"SentencePiece cannot learn from this text: {error}. Add text, or try --kind bpe.") from None
    model = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    pieces = [(model.id_to_piece(index), model.get_score(index)) for index in range(1, len(model))]
    vocabulary = [(token, _UNUSED) for token in specials] + sorted(pieces, key=lambda piece: (-piece[1], piece[0]))
    backend = tokenizers.Tokenizer(models.Unigram(vocabulary, unk_id=specials.index(unknown)))
    spaces = [normalizers.Replace(tokenizers.Regex(r"\s+"), " "), normalizers.Strip(left=False)]
    backend.normalizer = normalizers.Sequence([normalizer, *spaces])
    # Only the start of a text is given a space. XLM-R also puts one between a mask and the full stop after it.
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    return backend


_LEARNERS = {"bpe": _bpe, "wordpiece": _wordpiece, "unigram": _unigram}


def read_sample(sources: Sequence[str], options: ReadOptions, characters: int, *, notices: bool = True) -> list[str]:
    """A sample of parts of documents, up to ``characters`` in all. Its random order is the same every time.

    If a source has splits, only the training split is read. With ``notices``, log what was assumed or skipped.
    """
    check_sources(sources)
    uniform = random.Random(0).random
    kept: list[tuple[float, str]] = []
    size, threshold = 0, -1.0
    for part in _parts(_texts(sources, options, notices)):
        if (rank := uniform()) > threshold:
            heapq.heappush(kept, (rank, part))
            size += max(len(part), MIN_PART_COST)
            while size > characters:
                threshold, dropped = heapq.heappop(kept)
                size -= max(len(dropped), MIN_PART_COST)
    if not kept:
        raise MlxMlmError(f"There is no text in {', '.join(sources)}. Point --data at files that hold some.")
    return [part for _, part in sorted(kept)]


def _texts(sources: Sequence[str], options: ReadOptions, notices: bool) -> Iterator[str]:
    for name in sources:
        with open_source(name) as source:
            files, _ = training_files(source, validate=False, notices=notices)
            notes = Notes()
            with progress(f"Reading {name}", sum(file.stat().st_size for file in files)) as advance:
                yield from read_texts(files, options, notes, advance)
            if notices:
                notes.show(files, name)


def _parts(texts: Iterable[str]) -> Iterator[str]:
    """Split texts into short parts, before a space if possible, since a space belongs to the next word."""
    for text in texts:
        start = 0
        while len(text) - start > PART_CHARACTERS:
            space = text.rfind(" ", start + 1, start + PART_CHARACTERS)
            end = space if space > 0 else start + PART_CHARACTERS
            yield text[start:end]
            start = end
        yield text[start:]


def tokens_per_word(tokenizer: Tokenizer, sample: Sequence[str]) -> float:
    """Measured on the first parts of a sample. Words are split at spaces, so that tokenizers can be compared."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.encode_special_tokens = True
    parts = list(sample[:MEASURED_PARTS])
    tokens = sum(map(len, backend.encode_batch_fast(parts, add_special_tokens=False)))
    return tokens / max(1, sum(len(part.split()) for part in parts))
