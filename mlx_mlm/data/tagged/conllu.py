"""CoNLL-U and CoNLL-U Plus, with the tags of entities in a column or under a key of MISC."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.fields import named_column, simplified
from mlx_mlm.data.files import File, Notes, Record, listing, printable
from mlx_mlm.data.tagged.conll import TAGS, Sentence, Word, entity_layer, holds_tags
from mlx_mlm.data.tagged.tags import OUTSIDE, is_typed_tag

_COLUMNS = ("ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC")
_DECLARATION = re.compile(r"#\s*global\.columns\s*=(.*)")
_ID = re.compile(r"(\d{1,9})(?:-(\d{1,9})|\.\d+)?")
_ENTITY_NAMES = (*TAGS, "ne", "name", "entity", "named entity", "namedentity")
_UNSET = ("", "_", "*")
_SAMPLE_SENTENCES = 2000

Token = tuple[int, dict[str, str]]  # a line, and its cells and the entries of its MISC, by name


def is_conllu(sample: Sequence[str]) -> bool:
    """Whether the columns are declared; or there is no header, and most lines have ten, with an ID and a word."""
    if any(_DECLARATION.match(line) for line in sample[:20]):
        return True
    rows = [line.split("\t") for line in sample if line.strip() and not line.startswith("#")]
    fitting = [len(row) >= len(_COLUMNS) and bool(_ID.fullmatch(row[0])) and not row[1].isdecimal() for row in rows]
    return 2 * sum(fitting) > len(rows) and bool(_ID.fullmatch(rows[0][0]))


def read_conllu(
    file: File, lines: Iterable[str], word: str | None, tag: str | None, notes: Notes, *, labelled: bool
) -> Iterator[Record]:
    """``word`` and ``tag`` are the user's choices. Only ``labelled`` data must have tags."""
    sentences = _sentences(file, lines)
    sample = list(itertools.islice(sentences, _SAMPLE_SENTENCES))
    tokens = [cells for sentence in sample for _, cells in sentence]
    if not tokens:
        return
    names = list(dict.fromkeys(name for cells in tokens for name in cells))
    word = _named(file, names, word or "FORM", "--text-field")
    if labelled:
        tag = _named(file, names, tag, "--label-field") if tag else _tag_source(file, names, tokens, word, notes)
        notes.add(f"read the words from {printable(word)}, the tags from {printable(tag)}", warning=False)
    for sentence in itertools.chain(sample, sentences):
        if words := list(_words(sentence, word, tag or "")):
            yield words[0][0], Sentence(words)


def _sentences(file: File, lines: Iterable[str]) -> Iterator[list[Token]]:
    names: list[str] = []
    tokens: list[Token] = []
    for number, line in enumerate(itertools.chain(lines, [""]), 1):
        if not line.strip():
            if tokens:
                yield tokens
            tokens = []
        elif declared := _DECLARATION.match(line):
            names = declared[1].split()
        elif not line.startswith("#") or (names[:1] == ["FORM"] and line.count("\t") == len(names) - 1):
            cells = [cell.strip() for cell in line.rstrip().split("\t")]
            names = names or [*_COLUMNS, *map(str, range(len(_COLUMNS) + 1, len(cells) + 1))]
            if len(cells) != len(names):
                raise file.error(
                    number,
                    f"this line has {counted(len(cells), 'column')} where this CoNLL-U file has {len(names)}. "
                    "Put a tab between the columns, and _ in those that are empty.",
                )
            named = dict(zip(names, cells, strict=True))
            entries = (entry.partition("=") for entry in named.get("MISC", "").split("|"))
            tokens.append((number, named | {key: value for key, _, value in entries if value and key not in named}))


def _named(file: File, names: list[str], given: str, flag: str) -> str:
    if (key := named_column([(name,) for name in names], given.removeprefix("MISC."))) is None:
        raise MlxMlmError(
            f'{file.name} has no column or key of MISC called "{printable(given)}". '
            f"Give {flag} one of {printable(listing(names, limit=30), 600)}."
        )
    return key[0]


def _tag_source(file: File, names: list[str], tokens: list[dict[str, str]], word: str, notes: Notes) -> str:
    layers = {}
    for name in names:
        tags = [_tag(cells, name) for cells in tokens]
        written = [cells[name] for cells in tokens if cells.get(name, "") not in _UNSET]
        has_usual_name = simplified(name.rpartition(":")[2]) in _ENTITY_NAMES
        is_marked = OUTSIDE in written or any(map(is_typed_tag, written))
        if name != word and written and (has_usual_name or (is_marked and holds_tags(written))):
            layers[name] = tags
    if not layers:
        raise MlxMlmError(
            f"{file.name} is CoNLL-U with no tags of entities. Add them in a column, or in MISC as in NER=B-PER; "
            f"or give --label-field one of {printable(listing(names, limit=30), 600)}."
        )
    return entity_layer(file, layers, notes)


def _tag(cells: dict[str, str], name: str) -> str:
    return OUTSIDE if cells.get(name, "") in _UNSET else cells[name]


def _words(sentence: list[Token], word: str, tag: str) -> Iterator[Word]:
    """The words as the text has them. Empty nodes, such as 5.1, are not in the text.

    A multiword token is read as its words if they spell it ("do", "n't"), and otherwise whole ("zum", not "zu dem").
    """
    tokens = [(line, cells) for line, cells in sentence if "." not in cells.get("ID", "")]
    at = 0
    while at < len(tokens):
        line, cells = tokens[at]
        at += 1
        own = _tag(cells, tag)
        found = _ID.fullmatch(cells.get("ID", ""))
        count = max(0, int(found[2]) - int(found[1]) + 1) if found and found[2] else 0
        parts = [(number, part.get(word, ""), _tag(part, tag)) for number, part in tokens[at : at + count]]
        at += count
        inner = [each for _, _, each in parts if each != OUTSIDE]
        if parts and "".join(form for _, form, _ in parts) == cells.get(word) and (inner or own == OUTSIDE):
            yield from parts
        else:
            yield line, cells.get(word, ""), inner[0] if inner else own
