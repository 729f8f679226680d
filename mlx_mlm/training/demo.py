"""``mlx-mlm demo``: trains a tiny BERT on the Python language reference, so it needs no data from the user."""

import logging
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.inference.fill_mask import FilledText, fill_mask
from mlx_mlm.pretrained.hub import HubUnavailable, find_model
from mlx_mlm.tasks import task_for
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training.run import TrainResult
from mlx_mlm.training.run_folder import RunFolder
from mlx_mlm.training.train import train

log = logging.getLogger(__name__)

MODEL = "google/bert_uncased_L-2_H-128_A-2"
STEPS, SCRATCH_STEPS = 400, 800
SCRATCH_VOCABULARY = 2048
DATA = "python-reference.txt"
SENTENCES = (
    "If the key is not found, an [MASK] is raised.",
    "A class [MASK] is created by calling a class object.",
    "The function is called with two [MASK].",
    "The else clause is [MASK] when the loop ends.",
)


class Demo(NamedTuple):
    result: TrainResult
    before: list[FilledText]
    after: list[FilledText]


def _paragraphs() -> list[str]:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise MlxMlmError("This Python was installed without pydoc_data, which is the demo's text.") from None
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in re.split(r"\n\s*\n", text))
    # Topics repeat each other, and the lines under tables and headings are not prose.
    return list(dict.fromkeys(text for text in paragraphs if text and not re.search(r"[-=*~]{4}", text)))


def _choose_start() -> tuple[dict[str, Any], int]:
    """The settings that say what to start from, and the steps that take about a minute."""
    try:
        find_model(MODEL)
    except HubUnavailable as error:
        log.info("%s\nThe demo trains a new model from scratch instead.", error)
        return {"from_scratch": "tiny", "vocab_size": SCRATCH_VOCABULARY}, SCRATCH_STEPS
    return {"model": MODEL, "learning_rate": 1e-3}, STEPS


def demo(output: str, steps: int | None = None) -> Demo:
    """Train into ``output``, replacing an earlier demo there but nothing else."""
    record = RunFolder(output).read_record()
    is_earlier_demo = record is not None and [Path(path).name for path in record["settings"]["data"]] == [DATA]
    start, default_steps = _choose_start()
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / DATA
        data.write_text("\n".join(_paragraphs()), encoding="utf-8")
        options: dict[str, Any] = {"max_seq_length": 128, "log_every": 50, "split_by": "line", **start}
        result = train(data, output=output, steps=steps or default_steps, overwrite=is_earlier_demo, **options)
    if "model" not in start:
        start = {"from_scratch": start["from_scratch"], "tokenizer": result.output}
    untrained = task_for(TrainSettings.build({"data": DATA, **start})).starting_model()
    return Demo(
        result, fill_mask(SENTENCES, model=untrained, top_k=3), fill_mask(SENTENCES, model=result.output, top_k=3)
    )
