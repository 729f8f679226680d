"""Labelled files, and what a run reads from them before it loads a model."""

import csv
import io
import json

from mlx_mlm.data.labelled.checks import checked
from mlx_mlm.data.labelled.reading import read_held_out, read_training
from mlx_mlm.tasks import TASKS

THINGS = ("kettle", "lamp", "printer", "router", "fridge", "camera", "heater", "toaster")
COMPLAINTS = {
    "billing": "I was charged twice for the {}.",
    "delivery": "The {} has still not arrived here.",
    "repair": "My {} stopped working last night.",
}
TICKETS = [(text.format(thing), label) for thing in THINGS for label, text in COMPLAINTS.items()]
# A query, its answer, and two passages that do not answer it.
QUERIES = [
    (
        f"how do I reset the {x}",
        f"Hold the button of the {x} down.",
        f"The {x} is sold in red.",
        f"Our {x} ships today.",
    )
    for x in THINGS
]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8")
    return path


def table(*rows, delimiter=","):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return file.getvalue()


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def training_items(task, data, **options):
    settings = TASKS[task].settings.build({"data": data, **options})
    reading = TASKS[task].reading(settings)
    found = read_training(reading, settings.data, settings.valid_data, settings.valid_fraction)
    return checked(reading, found, stop=settings.data_checks)


def held_out_items(task, data, **options):
    settings = TASKS[task].settings.build({"data": data, **options})
    return read_held_out(settings.data, TASKS[task].reading(settings)).items.valid
