import json
import random

import pytest
from click.testing import CliRunner

from mlx_mlm import MlxMlmError, evaluate_task
from mlx_mlm.cli import main
from tests.support.corpus import SCENES, sentence
from tests.support.runs import Job


def tagged(rng):
    words = sentence(rng).split()
    return {"tokens": words, "tags": ["B-WHO" if word in [scene[0] for scene in SCENES] else "O" for word in words]}


RECORDS = {
    "one label": ("classify", lambda rng: {"text": sentence(rng), "label": rng.choice("abc")}),
    "several": ("classify", lambda rng: {"text": sentence(rng), "labels": rng.sample("abc", 2)}),
    "a number": ("classify", lambda rng: {"text": sentence(rng), "label": rng.random()}),
    "ner": ("ner", tagged),
    "embed": ("embed", lambda rng: {"sentence1": sentence(rng), "sentence2": sentence(rng), "score": rng.random()}),
    "rerank": ("rerank", lambda rng: {"query": sentence(rng), "pos": sentence(rng), "neg": sentence(rng)}),
}


@pytest.mark.parametrize(("task", "record"), RECORDS.values(), ids=RECORDS)
def test_eval_tells_the_task_and_repeats_the_figures_of_the_run(tiny_of, tmp_path, task, record):
    rng = random.Random(0)
    for name in ("train", "valid"):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(record(rng)) + "\n" for _ in range(20)))
    job = Job(tiny_of("roberta"), tmp_path / "train.jsonl", tmp_path, task, valid_data=tmp_path / "valid.jsonl")
    result = job(steps=2, max_seq_length=None)
    flags = ["eval", "--model", str(result.output), "--data", str(tmp_path / "valid.jsonl"), "--json"]
    expected = result.after | {"examples": 40 if task == "rerank" else 20}
    assert json.loads(CliRunner().invoke(main, flags).stdout) == pytest.approx(expected, abs=1e-4)


def test_a_masked_lm_has_no_task(tiny_bert, corpus):
    with pytest.raises(MlxMlmError, match="not fine-tuned for a task"):
        evaluate_task(corpus, model=tiny_bert)
    with pytest.raises(MlxMlmError, match="--tag-names means nothing to the task embed"):
        evaluate_task(corpus, model=tiny_bert, task="embed", tag_names="O")
