"""Models with a task's head and random weights, and files for them to read."""

import json

from mlx_mlm.pretrained.families.base import SEQUENCE
from mlx_mlm.pretrained.loading import load_for
from mlx_mlm.pretrained.saving import save


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def untrained(base, folder, labels, problem=None, head=SEQUENCE):
    """A model whose large random weights give varied predictions."""
    pretrained = load_for(base, head, labels=labels, training=True)
    if problem:
        pretrained.config_keys["problem_type"] = problem
    pretrained.model.apply(lambda weight: 20 * weight if weight.ndim == 2 else weight)
    save(pretrained, folder)
    return folder
