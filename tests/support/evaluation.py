"""What transformers makes of the evaluation's masks, one unpacked piece at a time."""

import itertools
from typing import NamedTuple

import numpy as np

import mlx_mlm
from mlx_mlm.data.corpus import load_documents
from mlx_mlm.data.masking import TokenMasker
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.packing import pack
from mlx_mlm.objectives.mlm import EVALUATION_SEED


class Target(NamedTuple):
    document: int
    place: int  # among the document's tokens
    loss: float
    correct: bool


def reference_targets(folder, data, length):
    import torch
    import transformers

    model = transformers.AutoModelForMaskedLM.from_pretrained(folder).eval()
    tokenizer = mlx_mlm.load(folder).tokenizer
    documents = load_documents([str(data)], tokenizer, ReadOptions())
    rows = pack(documents, tokenizer, length, "none")
    pieces = ((number, start) for number, size in enumerate(documents.lengths) for start in range(0, size, length - 2))
    taken = rows.take(np.arange(len(rows)))
    masked = TokenMasker(tokenizer, rate=0.15)(taken, EVALUATION_SEED)
    with torch.no_grad():
        logits = model(torch.tensor(masked.ids).long(), attention_mask=torch.tensor(taken.documents >= 0).long()).logits
    found = []
    for row, (number, start) in enumerate(pieces):
        for column in itertools.compress(itertools.count(), masked.targets[row]):
            right, scores = taken.ids[row, column], logits[row, column].log_softmax(-1)
            found.append(Target(number, start + column - 1, -float(scores[right]), int(scores.argmax()) == right))
    return found
