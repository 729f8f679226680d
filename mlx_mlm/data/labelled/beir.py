"""BEIR's layout: ``corpus.jsonl``, ``queries.jsonl``, and judgements that refer to their ids in ``qrels/SPLIT.tsv``."""

import dataclasses
import logging
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import cell_text, field
from mlx_mlm.data.files import File, Notes, printable
from mlx_mlm.data.labelled.cells import as_number
from mlx_mlm.data.labelled.negatives import mined_negatives
from mlx_mlm.data.labelled.pairs import Query, titled
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import cleaned, records
from mlx_mlm.data.sources import Source
from mlx_mlm.data.splits import split_named

log = logging.getLogger(__name__)

MAX_UNJUDGED = 200_000  # the documents without a judgement that are kept, to take negatives from
_COLUMNS = ("query-id", "corpus-id", "score")
_MISSING = "skipped judgements whose query or document is missing or empty"

Texts = dict[str, str]  # by id


class Collection(NamedTuple):
    queries: File
    corpus: File


class _Judgement(NamedTuple):
    line: int
    query: str
    document: str
    relevance: float


def collection_of(file: File) -> Collection | None:
    """The files that hold the texts, if ``file`` holds the judgements of a collection."""
    path = file.path.absolute()
    if path.parent.name != "qrels" and not path.name.startswith("qrels"):
        return None
    folder = path.parent.parent if path.parent.name == "qrels" else path.parent
    found = [min(folder.glob(f"{name}.*"), default=None) for name in Collection._fields]
    files = [File(each, printable(str(each))) for each in found if each]
    return Collection(*files) if len(files) == len(found) else None


def judgements_only(source: Source) -> Source:
    """If the source is a collection, its files of judgements and their splits. Otherwise it is returned as it is."""
    files = [file for file in source.files if collection_of(file)]
    if not files or len(source.files) == 1:
        return source
    splits: dict[str, list[File]] = {}
    for file in files:
        splits.setdefault(split_named(file.path.name) or "other", []).append(file)
    if len(splits) == 1:
        return dataclasses.replace(source, files=files, splits={}, parts={})
    # Many collections have only dev and test. The test split is then not trained on.
    training = next(splits[name] for name in ("train", "other", "valid") if name in splits)
    return dataclasses.replace(source, files=files if "train" in splits else training, splits=splits, parts={})


def read_queries(
    file: File, collection: Collection, notes: Notes, options: ReadOptions, *, mine_negatives: bool
) -> Iterator[Query]:
    """Each query with its judged documents.

    With ``mine_negatives``, a file that lists only relevant documents gets negatives from the corpus.
    """
    options = ReadOptions(encoding=options.encoding)
    notes.add("read as BEIR's judgements, with the texts of its queries and its corpus", warning=False)
    judgements = list(_judgements(file, options, notes))
    mine_negatives = mine_negatives and all(each.relevance > 0 for each in judgements)
    queries = _texts(collection.queries, options, {each.query for each in judgements}, 0)
    judged = {each.document for each in judgements}
    documents = _texts(collection.corpus, options, judged, MAX_UNJUDGED if mine_negatives else 0)
    _check_ids(file, collection, judgements, queries, documents)
    found: dict[str, Query] = {}
    for line, query, document, relevance in judgements:
        if query in queries and document in documents:
            found.setdefault(query, Query(line, queries[query], [])).passages.append((documents[document], relevance))
        else:
            notes.add(_MISSING, line=line)
    if mine_negatives:
        notes.add("took negatives from the corpus, since only relevant documents are listed", warning=False)
        return mined_negatives(list(found.values()), list(documents.values()))
    return iter(found.values())


def read_collection(file: File, options: ReadOptions) -> tuple[Texts, Texts, dict[str, dict[str, float]]]:
    """All the documents, the queries that ``file`` judges, and each of those queries' grades by document."""
    collection, notes, options = collection_of(file), Notes(), ReadOptions(encoding=options.encoding)
    assert collection
    judgements = list(_judgements(file, options, notes))
    if not judgements:
        raise MlxMlmError(f"{file.name} holds no judgements. Add some, or remove the file.")
    queries = _texts(collection.queries, options, {each.query for each in judgements}, 0)
    documents = _texts(collection.corpus, options, set(), sys.maxsize)
    _check_ids(file, collection, judgements, queries, documents)
    grades: dict[str, dict[str, float]] = {}
    for line, query, document, relevance in judgements:
        if query not in queries:
            notes.add("skipped judgements whose query is missing or empty", line=line)
            continue
        grades.setdefault(query, {})[document] = relevance
        if document not in documents:
            notes.add("judgements whose document is missing or empty, and so is never found", line=line)
    notes.show([file], file.name)
    return documents, queries, grades


def _check_ids(
    file: File, collection: Collection, judgements: list[_Judgement], queries: Texts, documents: Texts
) -> None:
    unknown = [each for each in judgements if each.query not in queries or each.document not in documents]
    if len(unknown) > len(judgements) / 2:
        first = unknown[0]
        name = printable(first.document if first.query in queries else first.query, 40)
        raise MlxMlmError(
            f"{file.name}: {len(unknown):,} of {len(judgements):,} judgements name an id that has no text in "
            f'{collection.queries.name} or {collection.corpus.name}, such as "{name}" on line {first.line}. '
            "Give the files of one collection."
        )


def _judgements(file: File, options: ReadOptions, notes: Notes) -> Iterator[_Judgement]:
    """TREC's own layout is read too: query, iteration, document and relevance, with spaces between them."""
    for number, (line, record) in enumerate(records(file, options, notes, column=_COLUMNS[0], expect="rows")):
        cells: list[Any] = [record]
        may_be_header = number == 0  # with other names
        if isinstance(record, dict):
            cells = [field(record, (name,)) for name in _COLUMNS]
            may_be_header &= None in cells
            cells = list(record.values()) if None in cells else cells
        cells = str(cells[0]).split() if len(cells) == 1 else cells
        relevance = as_number(cells[-1]) if len(cells) in (3, 4) else None
        if relevance is not None:
            yield _Judgement(line, str(cells[0]).strip(), str(cells[-2]).strip(), max(0.0, relevance))
        elif not may_be_header or len(cells) not in (3, 4) or any(as_number(each) is not None for each in cells):
            raise file.error(line, "this is not a query's id, a document's id and a score. Correct or remove it.")


def _texts(file: File, options: ReadOptions, wanted: set[str], others: int) -> dict[str, str]:
    """The texts with the ``wanted`` ids, and the first few ``others``."""
    notes = Notes()
    texts = {}
    for line, record in records(file, options, notes, expect="table"):
        name = record.get("_id", record.get("id")) if isinstance(record, dict) else None
        if name is None or "text" not in record:
            raise file.error(line, 'this record has no "_id" or no "text". Give it both.')
        name = str(name).strip()
        if name not in wanted:
            if others == 0:
                continue
            others -= 1
        for text in cleaned(iter([cell_text(file, line, titled(record), notes)]), notes):
            texts[name] = text
    notes.show([file], file.name)
    return texts
