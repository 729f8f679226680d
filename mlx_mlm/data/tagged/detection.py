"""Tells by structure which format a file of tagged text has, and opens it."""

import re
from collections.abc import Iterable, Iterator, Sequence

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import simplified
from mlx_mlm.data.files import File, Notes, NotText, Record, lines
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.tagged import conll, conllu, standoff

SPANS = ("entities", "spans", "ents", "annotations")
_SAMPLE_LINES, _TITLE_LINES = 2000, 10
_SPAN_LIST = re.compile(r"""\[\s*(?:[\[(]\s*\d+\s*,\s*\d+\s*,|\{\s*['"])""")
_TAG = r"(?:O|[BIESLU]-[^\s,;|]+)"
_TAG_LIST = re.compile(rf'[,;\t|]"?(?:{_TAG} ){{2,}}{_TAG}"?(?:[,;\t|]|$)')
_TAGGED_WORD = re.compile(rf"(?:\S+[\t ]+){{1,3}}({_TAG})\s*")
_OUTSIDE_CELL = re.compile(r"(^|[\t ,;])O([\t,;]|$)")

Opened = tuple[str, Iterator[Record]]  # a format and its records


def open_brat(file: File, options: ReadOptions, notes: Notes, *, labelled: bool) -> Opened | None:
    """None if the file is neither a text nor the annotations of brat."""
    annotations = standoff.brat_annotations(file) if options.format in (None, "brat") else None
    if annotations is None and options.format == "brat":
        if not file.optional:
            raise MlxMlmError(f"{file.name} has no .ann file beside it, as --format brat needs. Name brat's folder.")
        notes.add("skipped, having no .ann file of brat")
        return "brat", iter(())
    if annotations is None:
        is_settings = file.optional and options.format is None and file.path.name in standoff.BRAT_SETTINGS
        return ("brat", iter(())) if is_settings else None
    if not labelled and file.optional and annotations is file:
        return "brat", iter(())  # It is read with its text.
    return "brat", standoff.read_brat(annotations, options.encoding, notes)


def annotated_format(file: File, head: str) -> str | None:
    """The format of a file in a corpus, if it is plainly one that holds texts among their annotations."""
    sample = head.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    if standoff.is_pubtator(sample):
        return "pubtator"
    if file.suffix.startswith(".conll") and conllu.is_conllu(sample):
        return "conllu"
    filled = [line for line in sample if line.strip()]
    tags = [found[1] for line in filled if (found := _TAGGED_WORD.fullmatch(line))]
    return "conll" if len(tags) > 0.9 * len(filled) and "O" in tags and len(set(tags)) > 1 else None


def open_tagged(
    file: File, head: str, blocks: Iterable[str], options: ReadOptions, notes: Notes, *, labelled: bool
) -> Opened | None:
    """None for a table with a text in each row; and unless the file is to be ``labelled`` data, for plain text.

    ``head`` is the start of ``blocks``, which are left unread if the result is None.
    """
    sample = head.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    detects = options.format in (None, "text")
    label_field = getattr(options, "label_field", None)
    if options.format == "pubtator" or (detects and standoff.is_pubtator(sample)):
        return "pubtator", standoff.read_pubtator(file, lines(file, blocks), notes)
    if options.format == "conllu" or (detects and conllu.is_conllu(sample)):
        source = lines(file, blocks)
        return "conllu", conllu.read_conllu(file, source, options.text_field, label_field, notes, labelled=labelled)
    if options.format is None and _has_lists(sample):
        return None
    # A line of plain text may begin with "I" or end in "O", which are tags too.
    if detects and not labelled and sum(bool(_OUTSIDE_CELL.search(line.rstrip())) for line in sample) <= 2:
        return None
    if columns := conll.find_columns(file, sample, options.text_field, label_field, notes, labelled=labelled):
        is_numbered = all(tag.isdecimal() for tag in columns.tags - {*(columns.header or ())})
        if not (detects and is_numbered and columns.header is None and _names_columns(sample, label_field)):
            return "conll", conll.read_conll(file, lines(file, blocks), columns, notes)
    if detects and (not labelled or _names_columns(sample, label_field) or not head.strip()):
        return None
    if file.optional:
        notes.add("skipped, having no tags and no .ann file of brat")
        return "text", iter(())
    raise NotText(
        f"{file.name} has no column of tags such as O and B-PER. Give a word and its tag on each line, "
        'JSON Lines with "tokens" and "tags" or with "text" and "entities", or the export of an annotation tool.'
    )


def _has_lists(sample: Sequence[str]) -> bool:
    """Whether the cells hold lists: in most lines; or of spans in any, since a text may take many lines."""
    filled = sum(map(bool, sample))
    lists = sum(("[" in line and "]" in line) or bool(_TAG_LIST.search(line)) for line in sample)
    return lists >= max(1, filled / 2) or any(map(_SPAN_LIST.search, sample))


def _names_columns(sample: Sequence[str], label_field: str | None) -> bool:
    """Whether a line near the top is the header of a table, with a column of tags or spans."""
    wanted = {*SPANS, *conll.TAGS, simplified(label_field or "tags")}
    rows = (re.split("[,;\t|]", line) for line in sample[:_TITLE_LINES])
    return any(len(row) > 1 and wanted & {simplified(cell.strip('"')) for cell in row} for row in rows)
