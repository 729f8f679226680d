import json
import random

import pytest
from click.testing import CliRunner

from mlx_mlm import MlxMlmError, evaluate_task
from mlx_mlm.cli import main
from mlx_mlm.ops import dispatch
from tests.support.corpus import SCENES, sentence
from tests.support.runs import Job


def tagged(rng):
    words = sentence(rng).split()
    return {"tokens": words, "tags": ["B-WHO" if word in [scene[0] for scene in SCENES] else "O" for word in words]}


RECORDS = {
    "one label": ("classify", lambda rng: {"text": sentence(rng), "label": rng.choice("abc")}),
    "several": ("classify", lambda rng: {"text": sentence(rng), "labels": rng.sample("abc", 2)}),
    # No text comes twice, since rounding would decide whether its two scores tie.
    "a number": ("classify", lambda rng: {"text": f"{sentence(rng)} {sentence(rng)}", "label": rng.random()}),
    "ner": ("ner", tagged),
    "embed": ("embed", lambda rng: {"sentence1": sentence(rng), "sentence2": sentence(rng), "score": rng.random()}),
    "rerank": ("rerank", lambda rng: {"query": sentence(rng), "pos": sentence(rng), "neg": sentence(rng)}),
    "qa": ("qa", lambda rng: {"question": "who", "context": (text := sentence(rng)), "answers": text.split()[1]}),
}


@pytest.mark.parametrize(("task", "record"), RECORDS.values(), ids=RECORDS)
@pytest.mark.pretend_gpu
def test_eval_tells_the_task_and_repeats_the_figures_of_the_run(tiny_of, tmp_path, task, record):
    rng = random.Random(0)
    for name in ("train", "valid"):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(record(rng)) + "\n" for _ in range(20)))
    job = Job(tiny_of("roberta"), tmp_path / "train.jsonl", tmp_path, task, valid_data=tmp_path / "valid.jsonl")
    dtype = "bfloat16" if dispatch.pretend_gpu else "float32"
    result = job(steps=2, max_seq_length=None, dtype=dtype)
    flags = ["eval", "--model", str(result.output), "--data", str(tmp_path / "valid.jsonl"), "--json"]
    flags += ["--dtype", dtype]
    expected = result.after | {"examples": 40 if task == "rerank" else 20}
    found = json.loads(CliRunner().invoke(main, flags).stdout)
    by_class = [found.pop(key, None) for key in ("per_class", "confusion_matrix", "confusions", "mistakes")]
    assert (None not in by_class) == ("macro_f1" in found or task == "ner")
    if dtype == "float32":
        assert found == pytest.approx(expected, abs=1e-4)
    else:  # Rounding can change a ranking.
        assert (found.keys(), found["loss"]) == (expected.keys(), pytest.approx(expected["loss"], rel=1e-2))


def test_a_masked_lm_has_no_task(tiny_bert, corpus):
    with pytest.raises(MlxMlmError, match="not fine-tuned for a task"):
        evaluate_task(corpus, model=tiny_bert)
    with pytest.raises(MlxMlmError, match="--tag-names means nothing to the task embed"):
        evaluate_task(corpus, model=tiny_bert, task="embed", tag_names="O")


def test_a_test_set_may_number_the_classes_that_a_model_names(tiny_bert, tmp_path):
    rng = random.Random(0)
    rows = [(sentence(rng), rng.choice([0, 0, 1])) for _ in range(20)]
    for name, labels in {"named": ["no", "yes"], "numbered": [0, 1], "from one": [1, 2]}.items():
        (tmp_path / f"{name}.tsv").write_text("text\tlabel\n" + "".join(f"{t}\t{labels[n]}\n" for t, n in rows))
    model = Job(tiny_bert, tmp_path / "named.tsv", tmp_path, "classify")(steps=1).output
    assert evaluate_task(tmp_path / "numbered.tsv", model=model) == evaluate_task(tmp_path / "named.tsv", model=model)
    with pytest.raises(MlxMlmError, match="is not in the training data"):
        evaluate_task(tmp_path / "from one.tsv", model=model)


def test_what_a_tagger_noted_of_its_data_is_not_passed_on_to_another_task(tiny_bert, tmp_path, caplog):
    rng = random.Random(0)
    for task in ("ner", "embed"):
        (tmp_path / f"{task}.jsonl").write_text("".join(json.dumps(RECORDS[task][1](rng)) + "\n" for _ in range(20)))
    tagger = Job(tiny_bert, tmp_path / "ner.jsonl", tmp_path, "ner")("tagger", steps=1).output
    embedder = Job(tagger, tmp_path / "embed.jsonl", tmp_path, "embed")(steps=1, temperature=0.1).output
    assert ["mlx_mlm_tagger" in (folder / "config.json").read_text() for folder in (tagger, embedder)] == [True, False]
    assert "--temperature plays no part in training with the loss cosine" in caplog.text
    named = CliRunner().invoke(main, ["predict", "--model", str(tagger), str(tmp_path / "ner.jsonl")])
    assert "To read the file, give --data" in named.stderr
