"""``index``: read documents, cut them into passages, embed those that are new, and write the index."""

import dataclasses
import hashlib
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlx_mlm import keywords
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.outputs import checked_folder, is_empty, is_within, locked_folder, places_of
from mlx_mlm.common.ownership import INDEX, INDEX_RECORD, OwnFiles
from mlx_mlm.common.progress import progress
from mlx_mlm.common.settings import PathLike, declarations
from mlx_mlm.common.units import counted
from mlx_mlm.data.sources import check_sources
from mlx_mlm.indexing import folder as folders
from mlx_mlm.indexing.folder import LEXICAL, Record
from mlx_mlm.indexing.passage_files import StoredPassages, write_passages
from mlx_mlm.indexing.vectors import EXACT_VECTORS, STORED, KnownVectors, append_vectors, key_of, write_codes
from mlx_mlm.inference.inputs import chunks
from mlx_mlm.inference.settings import DEFAULT_EMBEDDER
from mlx_mlm.keywords import Unpack
from mlx_mlm.pretrained.families.base import ENCODER
from mlx_mlm.pretrained.generation_kind import refuse_causal
from mlx_mlm.pretrained.loading import Pretrained, load_for, settings_and_model
from mlx_mlm.pretrained.model_names import is_folder
from mlx_mlm.retrieval.documents import read_documents
from mlx_mlm.retrieval.embedder import Embedder
from mlx_mlm.retrieval.lexical import LANGUAGE_SAMPLE, LexicalIndex, detect_language
from mlx_mlm.retrieval.libraries import require
from mlx_mlm.retrieval.passages import cut_documents
from mlx_mlm.retrieval.settings import IndexSettings, RetrievalOptions

log = logging.getLogger(__name__)

_SAVED_TOGETHER = 512  # vectors


@dataclass(frozen=True)
class Indexed:
    """Of the ``passages``, ``embedded`` were new to the index. ``language`` is that of lexical search."""

    output: str
    documents: int
    passages: int
    embedded: int
    model: str
    language: str


def index(data: PathLike | Sequence[PathLike], **options: Unpack[keywords.Index]) -> Indexed:
    """Make the index in ``output`` hold the documents of ``data``, and no others.

    The options are the flags of ``mlx-mlm index``, with underscores. ``model`` may also be a loaded model.
    """
    settings, loaded = settings_and_model(IndexSettings, {"data": data, **options})
    require("tantivy")
    check_sources(settings.data)
    folder = checked_folder(settings.output)
    with locked_folder(folder):
        old = _old_record(folder, settings)
        embedder, record = _embedder_and_record(settings, loaded, old, folder)
        if old is None:
            record.write(folder)  # It marks the folder as ours, in case this run is killed.
        for unfinished in folders.data_folders(folder):
            if old is None or unfinished.name != old.data:
                folders.remove_data(unfinished, keep_vectors=True)
        known = KnownVectors(folders.data_folders(folder), embedder.width)
        data_folder = folders.new_data_folder(folder)
        try:
            record, embedded = _write_data(data_folder, record, settings, embedder, known)
        except BaseException:
            folders.remove_data(data_folder, keep_vectors=True)
            if old is None and not folders.data_folders(folder):
                (folder / INDEX_RECORD).unlink()
            raise
        record.write(folder)
        del known
        folders.remove_unused(folder, record)
    return Indexed(str(folder), record.documents, record.passages, embedded, record.model, record.language)


def _old_record(folder: Path, settings: IndexSettings) -> Record | None:
    """The index that is in the folder, if any. A folder that holds anything else is refused."""
    if is_empty(folder):
        return None
    kind = OwnFiles(folder).kind
    if kind != INDEX:
        holds = f"holds a {kind}" if kind else "is not empty, and holds no index"
        raise MlxMlmError(f"{folder} {holds}. Choose a new or empty folder for --output.")
    for source in settings.data:
        if is_within(next(places_of(source)), folder):
            raise MlxMlmError(f"{source} is in the folder of the index. Point --data at the documents.")
    return Record.read(folder)


def model_of(record: Record, folder: Path) -> str:
    """The name of the model that made the index in ``folder``."""
    if not record.relative_model:
        return record.model
    for name in (record.model, os.path.normpath(folder.resolve() / record.relative_model)):
        if is_folder(name):
            return name
    raise MlxMlmError(
        f"The index in {folder} was made with the model in {record.model}, which is no longer there. "
        "Say where it is with --model."
    )


def _embedder_and_record(
    settings: IndexSettings, loaded: Pretrained | None, old: Record | None, folder: Path
) -> tuple[Embedder, Record]:
    """With the index's own model, an option that is not given stays as it was."""
    name = settings.locate(settings.model) if settings.model else None
    pretrained = loaded or load_for(name or (model_of(old, folder) if old else DEFAULT_EMBEDDER), ENCODER, mapped=True)
    refuse_causal(pretrained.config_keys, pretrained.name, "give vectors")
    embedder = Embedder(pretrained, settings, dtype=settings.dtype, quantize=settings.quantize)
    options = {name: value for name in declarations(RetrievalOptions) if (value := getattr(settings, name)) is not None}
    if old and old.fingerprint == embedder.fingerprint and old.options.keys() - options.keys():
        options = old.options | options
        embedder = Embedder(pretrained, RetrievalOptions(**options), dtype=settings.dtype, quantize=settings.quantize)
    elif old and old.data and old.fingerprint != embedder.fingerprint:
        log.warning("This is not the model that made the index, so every passage is embedded again.")
    model, relative_model = pretrained.name, ""
    if is_folder(model):
        model = str(pretrained.folder.resolve())
        relative_model = os.path.relpath(model, folder.resolve())
    return embedder, Record(
        model=model,
        relative_model=relative_model,
        fingerprint=embedder.fingerprint,
        options=options,
        query_prompt=embedder.query_prompt,
        width=embedder.width,
    )


def _write_data(
    data: Path, record: Record, settings: IndexSettings, embedder: Embedder, known: KnownVectors
) -> tuple[Record, int]:
    """Return the finished record, and the number of passages that were embedded."""
    read = read_documents(settings.data, settings, outside=data.parent)
    documents, count = write_passages(data, cut_documents(read, embedder.pretrained.tokenizer, embedder.passage_tokens))
    if count > EXACT_VECTORS:
        require("faiss")  # before the long wait
    passages = StoredPassages(data)
    embedded = _write_vectors(data, passages, embedder, known)
    write_codes(data, embedder.width)
    sample = [passages[number].titled for number in range(0, count, max(1, count // LANGUAGE_SAMPLE))]
    language = record.options.get("language") or detect_language(sample)
    LexicalIndex.build(_with_progress(passages), language, data / LEXICAL)
    finished = dataclasses.replace(record, documents=documents, passages=count, language=language)
    return folders.with_data(finished, data), embedded


def _with_progress(passages: StoredPassages) -> Iterator[str]:
    with progress("Indexing the words", len(passages)) as advance:
        for batch in chunks(passages.texts()):
            yield from batch
            advance(len(batch))


def _write_vectors(data: Path, passages: StoredPassages, embedder: Embedder, known: KnownVectors) -> int:
    salt = hashlib.sha256(
        json.dumps([embedder.fingerprint, embedder.document_prompt, embedder.width]).encode()
    ).digest()
    new = sum(key_of(text, salt) not in known for text in passages.texts())
    embedded = 0
    with progress(f"Embedding {counted(new, 'passage')}", new) as advance, _warning_once():
        for texts in chunks(passages.texts(), _SAVED_TOGETHER):
            keys = [key_of(text, salt) for text in texts]
            found = {key: row for key in keys if (row := known.get(key))}
            missing = [(key, text) for key, text in zip(keys, texts, strict=True) if key not in found]
            if distinct := dict(missing):
                found.update(zip(distinct, _stored_rows(embedder, list(distinct.values())), strict=True))
            append_vectors(data, keys, [found[key] for key in keys])
            embedded += len(missing)
            advance(len(missing))
    return embedded


def _stored_rows(embedder: Embedder, texts: Sequence[str]) -> list[bytes]:
    vectors = np.concatenate(list(embedder.stream_documents(texts)))
    if np.abs(vectors).max() > np.finfo(STORED).max:
        raise MlxMlmError(f"The vectors of {embedder.pretrained.name} are too large for 16 bits. Choose another model.")
    return [row.tobytes() for row in vectors.astype(STORED)]


@contextmanager
def _warning_once() -> Iterator[None]:
    """The warning about unknown tokens would otherwise come again for every batch."""
    logger, seen = logging.getLogger("mlx_mlm.data.unknown"), []

    def is_first(record: logging.LogRecord) -> bool:
        seen.append(record.levelno)
        return len(seen) == 1

    logger.addFilter(is_first)
    try:
        yield
    finally:
        logger.removeFilter(is_first)
