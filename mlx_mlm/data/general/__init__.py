"""Text from outside the user's domain, on which to measure what a model forgot. CREDITS.md describes the sample."""

import logging
from collections.abc import Sequence
from pathlib import Path

from mlx_mlm.data.corpus import load_documents
from mlx_mlm.data.documents import Documents, join
from mlx_mlm.data.fields import MissingColumn
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.sources import check_sources, held_out_files, open_source
from mlx_mlm.data.store import tokenized
from mlx_mlm.data.unknown import UNKNOWN_SHARE_TO_WARN
from mlx_mlm.pretrained.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

SAMPLE = Path(__file__).with_name("english.txt")
MAX_TOKENS_PER_WORD = 1.7  # English and multilingual vocabularies need 1.2 to 1.4, and German BERT's needs 2.1.


def general_documents(sources: Sequence[str], tokenizer: Tokenizer, options: ReadOptions) -> Documents | None:
    """The user's ``sources``, or else the built-in sample. None, with a notice, if the vocabulary does not cover it."""
    if sources:
        check_sources(sources)
        return join([_source_documents(source, tokenizer, options) for source in sources])
    words = SAMPLE.read_text("utf-8").split()
    ids = tokenizer.backend.encode(" ".join(words), add_special_tokens=False).ids
    unknown = sum(token == tokenizer.unk_id for token in ids)
    if len(ids) > MAX_TOKENS_PER_WORD * len(words) or unknown > UNKNOWN_SHARE_TO_WARN * len(ids):
        logger.info(
            "The model's vocabulary does not cover the built-in English sample, so the change on general text is "
            "not measured. To measure it, name text in the model's language with --general-data."
        )
        return None
    return load_documents([str(SAMPLE)], tokenizer, ReadOptions(format="text", split_by="line", encoding="utf-8"))


def _source_documents(name: str, tokenizer: Tokenizer, options: ReadOptions) -> Documents:
    """``options`` describe the main data. A source without its column has another layout, which is detected."""
    with open_source(name) as source:
        files, name = held_out_files(source, ("test", "valid"))
        try:
            return tokenized(files, name, tokenizer, options)
        except MissingColumn:
            if options.text_field is None:
                raise
        return tokenized(files, name, tokenizer, ReadOptions(split_by=options.split_by, encoding=options.encoding))
