"""BM25 search, by Tantivy, in memory or in a folder."""

import re
import tempfile
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.tokenizer import is_word_character
from mlx_mlm.retrieval.libraries import require
from mlx_mlm.retrieval.ranking import DEPTH, Ranking
from mlx_mlm.retrieval.settings import LANGUAGES

_WITHOUT_STOP_WORDS = ("arabic", "greek", "romanian", "tamil", "turkish")
# Tantivy's English list lacks the words of questions. Documents seldom have them, so they would weigh much.
_QUESTION_WORDS = "what which when where why how do does did has have had been were"
# Thai and Lao, Myanmar, Khmer, Japanese kana, Chinese characters, and Korean, whose words carry their particles.
_UNSPACED = re.compile(
    r"[\u0e01-\u0eff\u1000-\u109f\u1780-\u17d3\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7a3\U00020000-\U0003134f]+"
)
# Vowel points of Hebrew and Arabic, which most writers leave out, the tatweel, and the dot that folding İ leaves.
_OPTIONAL_MARKS = re.compile(r"[\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u064b-\u0652\u0640\u0670\u0307\u00ad]")
_LONGEST_WORD = 100  # bytes
_QUERY_WORDS = 1024  # The rest of a longer query is not read.
_WRITER_BYTES = 200_000_000
LANGUAGE_SAMPLE = 200  # texts


def detect_language(texts: Sequence[str]) -> str:
    """The language that most of an even sample of ``texts`` is in, or "none" if it has no stemmer."""
    import chardet

    sample = texts[:: max(1, len(texts) // LANGUAGE_SAMPLE)]
    votes: dict[str, int] = {}
    for text in sample:
        language = LANGUAGES.get(chardet.detect(text[:1000].encode())["language"] or "", "none")
        votes[language] = votes.get(language, 0) + len(text[:1000])
    return max(votes, key=votes.__getitem__, default="none")


class LexicalIndex:
    """Texts are numbered from 0 in the order that they were given. ``language`` is a value of LANGUAGES, or "none"."""

    def __init__(self, index: Any, language: str) -> None:
        index.config_reader(reload_policy="manual")
        self._schema, self._searcher, self._analyzer = index.schema, index.searcher(), _analyzer(language)

    @classmethod
    def of(cls, texts: Sequence[str], language: str = "auto") -> "LexicalIndex":
        """An index in memory."""
        return cls.build(texts, detect_language(texts) if language == "auto" else language, None)

    @classmethod
    def build(cls, texts: Iterable[str], language: str, folder: Path | None) -> "LexicalIndex":
        tantivy = require("tantivy")
        schema = tantivy.SchemaBuilder()
        schema.add_text_field("text", tokenizer_name="words", index_option="freq")
        schema.add_integer_field("number", fast=True)
        try:
            index = tantivy.Index(schema.build(), path=str(folder) if folder else None)
            index.register_tokenizer("words", _analyzer(language))
            writer = index.writer(_WRITER_BYTES, num_threads=1)  # One thread keeps the texts in order.
            for number, text in enumerate(texts):
                writer.add_document(tantivy.Document(text=_normalised(text), number=number))
            writer.commit()
            writer.wait_merging_threads()
        except ValueError as error:  # This is how Tantivy reports a full disk.
            raise MlxMlmError(f"The index of words cannot be written: {error}. Check the disk's free space.") from None
        return cls(index, language)

    @classmethod
    def open(cls, folder: Path, language: str) -> "LexicalIndex":
        """Tantivy writes a lock file even to read. It is given links, so that ``folder`` may be read-only."""
        with tempfile.TemporaryDirectory(prefix="mlx-mlm-") as links:
            for path in folder.absolute().glob("[!.]*"):
                Path(links, path.name).symlink_to(path)
            return cls(require("tantivy").Index.open(links), language)

    def search(self, query: str, count: int = DEPTH) -> Ranking:
        """The best texts among those that share a word with ``query``. No character of it has a special meaning."""
        tantivy = require("tantivy")
        words = self._analyzer.analyze(_normalised(query))[:_QUERY_WORDS]
        terms = [tantivy.Query.term_query(self._schema, "text", word, index_option="freq") for word in words]
        any_term = tantivy.Query.boolean_query([(tantivy.Occur.Should, term) for term in terms])
        hits = self._searcher.search(any_term, max(1, min(count, self._searcher.num_docs)), count=False).hits
        numbers = self._searcher.fast_field_values("number", [address for _, address in hits])
        return Ranking.of(np.array(numbers, np.int64), np.array([score for score, _ in hits], np.float32))


def _analyzer(language: str) -> Any:
    tantivy = require("tantivy")
    filters = [tantivy.Filter.remove_long(_LONGEST_WORD)]
    if language != "none":
        if language not in _WITHOUT_STOP_WORDS:
            filters.append(tantivy.Filter.stopword(language))
        if language == "english":
            filters.append(tantivy.Filter.custom_stopword(_QUESTION_WORDS.split()))
        filters.append(tantivy.Filter.stemmer(language))
    builder = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.whitespace())
    for each in (*filters, tantivy.Filter.ascii_fold()):
        builder = builder.filter(each)
    return builder.build()


class _Separators(dict[int, int]):
    """A table for ``str.translate``, with a space for every character that is no part of a word."""

    def __missing__(self, code: int) -> int:
        self[code] = code if is_word_character(chr(code)) else ord(" ")
        return self[code]


# Tantivy's simple tokenizer cuts words at combining marks, and its regular expressions take twice as long as this.
_SEPARATORS = _Separators()


def _normalised(text: str) -> str:
    """Words in lower case, between spaces. In a script without spaces, each character and each pair is a word."""
    if not text.isascii():
        text = _OPTIONAL_MARKS.sub("", unicodedata.normalize("NFKC", text).lower())
        text = _UNSPACED.sub(lambda run: " ".join(["", *run[0], *map(str.__add__, run[0], run[0][1:]), ""]), text)
    return text.lower().translate(_SEPARATORS)
