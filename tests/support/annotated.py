"""Reads labelled files as a task does, with no model."""

import json

from mlx_mlm.data.labelled.reading import read_held_out
from mlx_mlm.tasks import TASKS, settings_of


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def items_of(task, path, content=None, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    settings = settings_of(task).build({"data": [str(path)], **options})
    return read_held_out(settings.data, TASKS[task].reading(settings)).items.valid
