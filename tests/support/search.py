"""What the tests of search share: the command line, and answers that are found independently."""

import json
import math
import re
from collections import Counter

import numpy as np
from click.testing import CliRunner

from mlx_mlm.cli import main


def run(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), **options)


def json_of(*arguments, **options):
    """The lines that a command prints with --json."""
    result = run(*arguments, "--json", **options)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def their_cosines(model, queries, documents):
    from sentence_transformers import SentenceTransformer

    theirs = SentenceTransformer(str(model), device="cpu")
    return theirs.similarity(theirs.encode_query(queries), theirs.encode_document(documents)).numpy()


def bm25(queries, documents):
    """Lucene's formula. Tantivy rounds the lengths of texts of over 40 words."""
    words = [Counter(re.findall(r"\w+", text.lower())) for text in documents]
    mean = np.mean([each.total() for each in words])
    scores = np.zeros((len(queries), len(documents)))
    for row, query in zip(scores, queries, strict=True):
        for word in re.findall(r"\w+", query.lower()):
            holders = sum(word in each for each in words)
            rarity = math.log(1 + (len(words) - holders + 0.5) / (holders + 0.5))
            row += [rarity * 2.2 * each[word] / (each[word] + 0.3 + 0.9 * each.total() / mean) for each in words]
    return scores


def mixed(cosines, lexical):
    cosines = cosines - cosines.min(1, keepdims=True)
    return (cosines / cosines.max(1, keepdims=True) + lexical / lexical.max(1, keepdims=True)) / 2
