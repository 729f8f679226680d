"""The records of a labelled file, and which of their columns has which role."""

import ast
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import PROSE, SAMPLE, Key, cell_text, field, leaves, named_column, simplified
from mlx_mlm.data.files import File, Notes, Record, listing, printable
from mlx_mlm.data.labelled.annotations import Wanted, plain_records
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import cleaned, records
from mlx_mlm.data.splits import split_named

# What data sets usually call their columns, the likeliest first.
TEXT = ("text", "sentence", "sentence1", "text1", "text a", "premise", "question1", "question", "query", "anchor")
PAIR = ("text pair", "sentence2", "text2", "text b", "hypothesis", "question2")
LABEL = (
    *("label", "labels", "gold label", "class", "category", "target"),
    *("score", "sentiment", "relevance", "is duplicate"),
)
# Of a text that a model reads, and of the one that it writes for it.
SOURCES = (
    *("source", "src", "source text", "input", "inputs", "input text", "prompt", "instruction"),
    *("question", "context", "article", "document", "dialogue", "text"),
)
TARGETS = (
    *("target", "targets", "tgt", "target text", "output", "output text", "completion", "response"),
    *("answer", "summary", "highlights", "translation"),
)
# The second text of a pair, where the name of the first shows which it is.
_PASSAGES = ("passage", "document", "doc", "paragraph", "context")
_SECOND_TEXTS = {
    "question": ("sentence", "answer", *_PASSAGES),
    "query": (*_PASSAGES, "answer"),
    "sentence": ("question",),
}
_LABELLED_SAMPLE = 10_000  # The first rows of a file may all be unlabelled.
_IDENTIFIER = re.compile(r"(.*[ .])?(u?id|idx|index|guid)|unnamed: \d+")
_LABEL_STUDIO_COLUMNS = ("annotator", "created at", "updated at", "lead time")
_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "data split", "data type")
UNREAD_PROSE = "did not read the prose in"
# One word with a digit in it, such as DOC-12 or a hash; or only numbers, such as token ids. A URL may be classified.
_ID = re.compile(r"(?!https?://)(?=\D*\d)[\w:#./-]{1,80}|[\d ,\[\]]+", re.ASCII)
IDS_ADVICE = (
    "Name the columns that hold the texts with --text-field and --pair-field. "
    "For judgements of relevance, give a folder in BEIR's layout: corpus.jsonl, queries.jsonl and qrels/train.tsv."
)
_ENTRY = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d[\d.]*|True|False"""
_ARRAY = re.compile(rf"\[\s*(?:{_ENTRY})(?:\s+(?:{_ENTRY}))+\s*\]")  # NumPy writes no commas.


class Table:
    """One file's records. Columns are chosen from a sample of the first records, each for at most one role.

    A file whose name shows neither JSON nor a table is still read as a table. With ``plain``, it is read as
    documents in a column called ``text``. ``header`` is a name that the header row is likely to have.
    With ``tagged``, the file may be one of text with entities, such as CoNLL.
    """

    def __init__(
        self, file: File, options: ReadOptions, notes: Notes, header: str, *, plain: bool = False, tagged: bool = False
    ) -> None:
        self.file, self.notes = file, notes
        self._has_columns = False  # Plain text has none.
        found = records(file, options, notes, column=header, expect="documents" if plain else "table", tagged=tagged)
        wanted: Wanted = "texts" if plain else "entities" if tagged else "labels"
        found = plain_records(file, found, options, notes, wanted)
        if not plain and (options.format == "jsonl" or file.suffix in (".jsonl", ".ndjson")):
            found = _arrays_as_rows(found)
        if wanted == "labels":
            found = ((line, _with_listed_texts(record)) for line, record in found)
        objects = map(self._as_object, found)
        self._sample = list(itertools.islice(objects, SAMPLE if plain else _LABELLED_SAMPLE))
        self._rest = objects
        self.columns: dict[Key, list[Any]] = {}  # each column's first values that are not empty
        self._filled: Counter[Key] = Counter()
        self._is_labelled = not plain
        for _, record in self._sample:
            for key, value in leaves(record):
                values = self.columns.setdefault(key, [])
                if not is_empty(value):
                    self._filled[key] += 1
                    if len(values) < SAMPLE:
                        values.append(value)
        self.is_headerless = all(key[-1].isdecimal() for key in self.columns)
        self._chosen: dict[Key, str] = {}
        self._warns_of_unread = not plain and options.text_field is None

    def _as_object(self, record: Record) -> tuple[int, dict[str, Any]]:
        line, value = record
        self._has_columns |= isinstance(value, dict)
        return line, value if isinstance(value, dict) else {"text": value}

    def __bool__(self) -> bool:
        return any(self.columns.values())

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each record with its line, once."""
        if self._chosen and self._has_columns:
            roles = {role: [key for key in self._chosen if self._chosen[key] == role] for role in self._chosen.values()}
            described = (f"the {role} from {_quoted(keys)}" for role, keys in roles.items())
            self.notes.add(f"read {', '.join(described)}", warning=False)
            if unread := self._unread_prose():
                self.notes.add(f"{UNREAD_PROSE} {_quoted(unread)}", warning=self._warns_of_unread)
        rows = itertools.chain(self._sample, self._rest)
        splits = [key for key in self.free() if simplified(key[-1]) in _SPLIT_COLUMNS]
        return self._noting_splits(rows, splits[0]) if splits and self._chosen and self._is_labelled else rows

    def _noting_splits(self, rows: Iterable[Record], key: Key) -> Iterator[Record]:
        """Warn if a column says that some rows are for training and others are not."""
        names: set[str] = set()
        for line, record in rows:
            if len(names) < SAMPLE:
                names.add(str(field(record, key))[:40])
            yield line, record
        if "train" in (splits := set(map(split_named, names))) and splits & {"valid", "test"}:
            self.notes.add(
                f"read every row, though the column {_quoted([key])} marks some as test or validation data "
                "(to keep them apart, give each split a file of its own)"
            )

    def _unread_prose(self) -> list[Key]:
        """The unused columns of prose, except those that repeat a used one, as a sentence repeats its words."""

        def letters(key: Key) -> str:
            first = listed(next(iter(self.columns.get(key, ())), ""))
            return "".join(("".join(map(str, first)) if isinstance(first, list) else str(first)).split())

        used = set(map(letters, self._chosen))
        return [key for key, values in self.columns.items() if is_prose(values) and letters(key) not in used]

    def exact_text(self, line: int, record: dict[str, Any], key: Key) -> str:
        """A cell's text with no characters removed, because offsets into it count them."""
        value = field(record, key)
        text = cell_text(self.file, line, value, self.notes)
        return re.sub("[\ud800-\udfff]", "\ufffd", value) if isinstance(value, str) and "\r" in value else text

    def named(self, role: str, flag: str, given: str | None, usual: Sequence[str] = ()) -> Key | None:
        """Choose the column that the user has ``given`` with ``flag``, or else an unused one with a ``usual`` name."""
        if given is not None:
            if (key := named_column(list(self.columns), given)) is None:
                raise self.missing(f'column "{printable(given)}"', flag)
            if key in self._chosen:
                raise MlxMlmError(f'"{printable(given)}" cannot be both the {self._chosen[key]} and the {role}.')
            return self.choose(role, key)
        unused = (key for key, values in self.columns.items() if values and key not in self._chosen)
        free = {simplified(".".join(key)): key for key in unused}
        return next((self.choose(role, free[name]) for name in usual if name in free), None)

    def choose(self, role: str, key: Key) -> Key:
        self._chosen[key] = role
        return key

    def role_of(self, key: Key) -> str:
        return self._chosen[key]

    def free(self, accepts: Callable[[list[Any]], bool] = bool) -> list[Key]:
        """The unused columns whose values pass ``accepts``.

        Empty columns and identifiers are left out. So are the nameless columns into which a few rows run over.
        """
        return [
            key
            for number, (key, values) in enumerate(self.columns.items(), 1)
            if values and key not in self._chosen and not self._is_bookkeeping(key)
            if (self.is_headerless or key != (str(number),) or self._is_mostly_filled(key)) and accepts(values)
        ]

    def free_named(self, names: Sequence[str]) -> list[Key]:
        """The unused columns that have one of these names."""
        return [key for key in self.free() if simplified(".".join(key)) in names]

    def _is_bookkeeping(self, key: Key) -> bool:
        name = simplified(".".join(key))
        from_label_studio = name in _LABEL_STUDIO_COLUMNS and ("annotation_id",) in self.columns
        return from_label_studio or bool(_IDENTIFIER.fullmatch(name))

    def _is_mostly_filled(self, key: Key) -> bool:
        return 2 * self._filled[key] >= len(self._sample)

    def mostly_filled(self, keys: Sequence[Key]) -> list[Key]:
        """Those of the columns that most rows fill; or all of them, if there are no such."""
        return [key for key in keys if self._is_mostly_filled(key)] or list(keys)

    def only(self, role: str, flag: str, candidates: Sequence[Key]) -> Key:
        if len(candidates) != 1:
            raise self.missing(f"obvious column for the {role}", flag)
        return self.choose(role, candidates[0])

    def missing(self, what: str, flag: str) -> MlxMlmError:
        shown = [printable(".".join(key), 40) + ("" if values else " (empty)") for key, values in self.columns.items()]
        names = listing(shown, limit=30)
        if len(self.columns) > 1 and all(are_ids(values) for values in self.columns.values()):
            return MlxMlmError(f"{self.file.name} has only ids and numbers, in the columns {names}. {IDS_ADVICE}")
        return MlxMlmError(f"{self.file.name} has no {what}. Its columns are {names}. Choose one with {flag} NAME.")

    def text(self, line: int, record: dict[str, Any], key: Key) -> str:
        """A cell, cleaned as a document of a corpus is. It may be empty."""
        return self.clean(line, field(record, key))

    def clean(self, line: int, value: Any) -> str:
        return next(cleaned(iter([cell_text(self.file, line, value, self.notes)]), self.notes), "")


def _quoted(keys: Sequence[Key]) -> str:
    return listing([f'"{printable(".".join(key), 60)}"' for key in keys], limit=30)


def _arrays_as_rows(found: Iterable[Record]) -> Iterator[Record]:
    """The JSON reader yields the items of an array one by one. Those of one line are the cells of a row."""
    for (line, are_cells), group in itertools.groupby(found, lambda each: (each[0], not isinstance(each[1], dict))):
        values = [value for _, value in group]
        if are_cells and len(values) > 1:
            yield line, {str(number): value for number, value in enumerate(values, 1)}
        else:
            yield from ((line, value) for value in values)


def _with_listed_texts(record: Any) -> Any:
    """Give a column to each text of sentence-transformers' ``{"texts": [a, b, negative]}`` or ``{"set": [a, b]}``."""
    match record:
        case {"texts": [str(first), str(second), *negatives], **others}:
            pass
        case {"set": [str(first), str(second)], **others}:
            negatives = []
        case _:
            return record
    if not others.keys() <= {"guid", "label", "score"}:
        return record
    return {"text1": first, "text2": second} | ({"negatives": negatives} if negatives else {}) | others


def listed(value: Any) -> Any:
    """Parse a cell that holds a list as JSON, Python or NumPy writes it. Other values are returned unchanged."""
    if isinstance(value, str) and (cell := value.strip()).startswith("["):
        if _ARRAY.fullmatch(cell):
            cell = f"[{','.join(re.findall(_ENTRY, cell))}]"
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return found if isinstance(found := parse(cell), list) else value
    return value


def is_empty(value: Any) -> bool:
    """Tables written by pandas have NaN where a cell was empty."""
    return value is None or value != value or value == [] or (isinstance(value, str) and not value.strip())


def is_prose(values: Iterable[Any]) -> bool:
    """Whether a column's values are mostly sentences. A few short phrases that are often repeated are labels."""
    values = list(values)
    sentences = [value for value in values if isinstance(value, str) and PROSE.search(value[:200])]
    repeated = len(set(sentences)) < len(sentences) / 4 and max(map(len, sentences)) < 30
    return len(sentences) > len(values) / 2 and not repeated


def has_words(values: Iterable[Any]) -> bool:
    return any(isinstance(value, str) and re.search(r"[^\W\d]", value) for value in values)


def are_ids(values: Sequence[Any]) -> bool:
    return sum(bool(_ID.fullmatch(str(value)[:200])) for value in values) > 0.9 * len(values)


def are_row_numbers(values: Sequence[Any]) -> bool:
    return len(values) > 2 and all(
        str(a).isdecimal() and len(str(a)) < 20 and str(b) == str(int(a) + 1) for a, b in itertools.pairwise(values)
    )


def text_columns(table: Table, text: str | None, pair: str | None) -> list[Key]:
    """The column of the text, and for pairs also that of the second text. By default, the columns of prose.

    Two columns of prose are a pair only if their names have numbers, as in a file with no header.
    """
    second = table.named("second text", "--pair-field", pair)
    first = table.named("text", "--text-field", text, TEXT)
    if first is None:
        # Short texts have more distinct values than labels do.
        with_words = sorted(table.free(has_words), key=lambda key: -len(set(map(str, table.columns[key]))))
        prose = table.mostly_filled(table.free(is_prose)) or with_words[:1]
        if not prose and ("text",) in table.columns:  # Its first rows are empty.
            prose = [("text",)]
        if len(prose) == 2 and second is None and all(re.search(r"\d", key[-1]) for key in prose):
            return [table.choose("text", prose[0]), table.choose("second text", prose[1])]
        first = table.only("text", "--text-field", prose)
    if second is None and text is None:
        second = table.named(
            "second text", "--pair-field", None, (*PAIR, *_SECOND_TEXTS.get(simplified(first[-1]), ()))
        )
        if second and simplified(second[-1]) == "question":  # It comes first.
            first, second = table.choose("text", second), table.choose("second text", first)
    return [first] if second is None else [first, second]
