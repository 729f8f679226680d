"""Small task models made by transformers, and files of records for them."""

import json
import random

import torch
import transformers

SEQUENCE, TOKEN, QA = (
    f"AutoModelFor{kind}" for kind in ("SequenceClassification", "TokenClassification", "QuestionAnswering")
)


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def headed(base, folder, kind, labels=None, **config):
    """The model with a random head, large enough for its outputs to be far from uniform."""
    torch.manual_seed(random.Random(folder.name).randrange(1000))
    names = (
        {"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}}
        if labels
        else {}
    )
    model = getattr(transformers, kind).from_pretrained(base, **names, **config)
    with torch.no_grad():
        last = [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1]
        last.weight.normal_(0, 0.5)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return folder
