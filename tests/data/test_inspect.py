"""``inspect``: what a run would see."""

import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from mlx_mlm.data import observing
from mlx_mlm.data.corpus import load_corpus
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.tokenizing import as_tokenizer
from mlx_mlm.tasks import LABELLED_TASKS
from tests.support.finetuned import write_jsonl

TEXTS = [f"The cat saw {'many ' * (n % 7)}birds on day {n}." for n in range(30)]


def inspected(*flags, **options):
    return CliRunner().invoke(main, ["inspect", *map(str, flags)], **options)


def test_plain_text_is_counted_as_a_run_reads_it(tiny_bert, tmp_path):
    folder = tmp_path / "data"
    (folder / "train").mkdir(parents=True)
    (folder / "train" / "a.txt").write_text("\n".join([*TEXTS[:10], TEXTS[0], TEXTS[0]]))
    (folder / "train" / "b.tsv").write_text(f"id\ttext\n1\t{TEXTS[10]}\n2\t\n3\t{TEXTS[1]}\n")
    (folder / "README.md").write_text("About this data.")
    (folder / "train" / "c.png").write_bytes(bytes(range(256)))
    (folder / "valid.txt").write_text("\n".join(TEXTS[20:24]))
    (folder / "test.txt").write_text(TEXTS[25])
    found = json.loads(inspected("--data", folder, "--json").stdout)
    corpus = load_corpus([str(folder)], as_tokenizer(tiny_bert), ReadOptions())
    assert (found["examples"], found["held_out"]) == (len(corpus.train), len(corpus.valid)) == (14, 4)
    assert (found["labels"], found["duplicates"], found["error"]) == ({}, 3, None)
    assert found["skipped"] == {
        "skipped rows with no text": 1,
        "skipped, not being text": 1,
        "skipped read-me and licence files": 1,
    }
    assert [(file["name"][-5:], file["format"], file["use"], file["examples"]) for file in found["files"]] == [
        ("t.txt", None, "unread", 0),
        ("a.txt", "text", "training", 12),
        ("b.tsv", "tsv", "training", 2),
        ("c.png", None, "training", 0),
        ("d.txt", "text", "held out", 4),
        ("ME.md", None, "unread", 0),
    ]
    words = [len(text.split()) for text in [*TEXTS[:11], TEXTS[0], TEXTS[0], TEXTS[1]]]
    median, p95 = np.quantile(words, [0.5, 0.95], method="inverted_cdf")
    assert found["lengths"]["words"] == pytest.approx(
        {"min": min(words), "median": median, "mean": np.mean(words), "p95": p95, "max": max(words)}
    )
    assert mlx_mlm.inspect(folder).as_dict() == found
    assert [sample["texts"] for sample in found["samples"]] == [[TEXTS[0]], [TEXTS[4]], [TEXTS[8]]]


def test_duplicates_are_estimated_past_a_limit_on_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(observing, "MAX_HASHES", 1000)
    (tmp_path / "a.txt").write_text("".join(f"Line {n % 8000}.\n" for n in range(12_000)))
    found = mlx_mlm.inspect(tmp_path / "a.txt")
    assert (found.examples, found.duplicates_estimated) == (12_000, True)
    assert found.duplicates == pytest.approx(4000, rel=0.15)


def tagged(n, text):
    return {"text": f"Ann {text}", "entities": [[0, 3, "PER" if n % 3 else "ORG"]]}


RECORDS = {
    "one": ("classify", lambda n, text: {"text": text, "label": ("Yes", "no", "Yes", "yes")[n % 4]}, 30),
    "several": ("classify", lambda n, text: {"text": text, "labels": ["a", "b"][: n % 3]}, 30),
    "numbers": ("classify", lambda n, text: {"text": text, "label": n / 4}, 30),
    "ner": ("ner", tagged, 30),
    "embed": ("embed", lambda n, text: {"query": text, "positive": TEXTS[n - 1]}, 30),
    "rerank": ("rerank", lambda n, text: {"query": text, "pos": TEXTS[n - 1], "neg": ["no", "never"]}, 90),
    "qa": ("qa", lambda n, text: {"question": "who", "context": text, "answers": text.split()[1]}, 30),
    "relations": ("relations", lambda n, text: {"text": f"<< Ann >> met [[ Bo ]] {text}", "label": "ab"[n % 2]}, 30),
    "generate": ("generate", lambda n, text: {"source": text, "target": TEXTS[n - 1]}, 30),
    "few-shot": ("few-shot", lambda n, text: {"text": text, "label": "ab"[n % 2]}, 30),
}
LABELS = {
    "one": {"Yes": 22, "no": 8},
    "several": {"a": 20, "b": 10},
    "ner": {"PER": 20, "ORG": 10},
    "rerank": {"relevant": 30, "irrelevant": 60},
    "relations": {"a": 15, "b": 15},
    "few-shot": {"a": 15, "b": 15},
}


@pytest.mark.parametrize("case", RECORDS)
def test_each_task_gives_its_examples_and_labels(tmp_path, case):
    assert {task for task, *_ in RECORDS.values()} == set(LABELLED_TASKS)
    task, record, count = RECORDS[case]
    data = write_jsonl(tmp_path / "data.jsonl", [record(n, text) for n, text in enumerate(TEXTS)])
    found = json.loads(inspected("--data", data, "--task", task, "--json").stdout)
    assert (found["examples"], found["labels"], found["skipped"]) == (count, LABELS.get(case, {}), {})
    held_out = 0 if task == "few-shot" else count // 10
    assert (found["files"][0]["format"], found["held_out"], found["error"]) == ("jsonl", held_out, None)
    assert case != "numbers" or (found["amounts"]["min"], found["amounts"]["max"]) == (0, 7.25)
    shown = inspected("--data", data, "--task", task)
    assert shown.exit_code == 0 and TEXTS[0] in shown.stdout and f"{count} examples to train on" in shown.stdout


@pytest.mark.parametrize(
    ("name", "content", "seen"),
    [
        ("a.csv", "topic,mood,text\nx,y,the cat sat down\n", ["columns: topic, mood, text", "x | y | the cat sat"]),
        ("a.jsonl", '{"text": "the \\u001b[2J cat", "label": 1}\n{"text"\n', ["jsonl", r"the \x1b[2J cat | 1"]),
        ("a.jsonl", "{text: cat}\n", ["{text: cat}"]),
        ("a.csv", "text,label\n" + "DOC-1,a\nDOC-2,b\n" * 9, ["2 labels", "18 examples"]),
    ],
)
def test_a_refused_file_is_shown_before_the_error_of_a_run(tiny_bert, tmp_path, name, content, seen):
    (tmp_path / name).write_text(content)
    with pytest.raises(MlxMlmError) as refusal:
        mlx_mlm.finetune("classify", tmp_path / name, model=tiny_bert, output=tmp_path / "run")
    shown = inspected("--data", tmp_path / name, "--task", "classify")
    assert shown.exit_code == 1 and shown.stderr.endswith(f"Error: {refusal.value}\n")
    assert all(part in shown.stdout for part in seen) and "\x1b" not in shown.stdout
    as_json = inspected("--data", tmp_path / name, "--task", "classify", "--json")
    assert (as_json.exit_code, json.loads(as_json.stdout)["error"]) == (1, str(refusal.value))


@pytest.mark.parametrize(("task", "content"), [("ner", "No tags here.\n"), ("classify", "text,label\na b c,x\n")])
def test_an_error_of_reading_points_to_inspect(tiny_bert, tmp_path, task, content):
    (tmp_path / "a.txt").write_text(content)
    flags = ["--data", tmp_path / "a.txt", "--model", tiny_bert, "--output", tmp_path / "run"]
    assert "mlx-mlm inspect" in CliRunner().invoke(main, ["finetune", task, *map(str, flags)]).stderr


def test_what_only_one_task_refuses_or_warns_of_is_shown_too(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"query": "who", "passage": text, "label": 1} for text in TEXTS])
    assert "equally relevant" in mlx_mlm.inspect(data, task="rerank").error
    assert "the same score" in mlx_mlm.inspect(data, task="embed").error
    write_jsonl(data, [{"text": text, "label": n % 4 - 1} for n, text in enumerate(TEXTS)])
    valid = write_jsonl(tmp_path / "b.jsonl", [{"text": "A new text here.", "label": 7}])
    found = mlx_mlm.inspect(data, task="classify", valid_data=valid)
    assert found.warnings == ["-1 is read as a class. If it marks rows that have no label, remove them."]
    assert [finding.examples for finding in found.findings if "lacks: 7." in finding.message] == [1]


def test_reading_flags_apply_and_those_of_another_task_are_refused():
    table = "topic;mood;text\n" + "".join(f"{n % 2};{n % 3};{text}\n" for n, text in enumerate(TEXTS))
    flags = ["--data", "-", "--label-field", "mood", "--json"]
    found = json.loads(inspected(*flags, "--task", "classify", "--valid-fraction", 0.2, input=table).stdout)
    assert (found["labels"], found["held_out"]) == ({"0": 10, "1": 10, "2": 10}, 6)
    assert "Add --task" in inspected(*flags, input=table).stderr
    assert "nothing to the task ner" in inspected(*flags, "--task", "ner", "--problem", "regression").stderr


def test_it_needs_no_mlx(tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [{"text": text} for text in TEXTS])
    program = f"""
import sys, mlx_mlm.cli
sys.modules["mlx"] = None
for task in {list(LABELLED_TASKS)}:
    mlx_mlm.inspect({str(data)!r}, task=task)
mlx_mlm.cli.main(["inspect", "--data", {str(data)!r}])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "30 documents to train on" in done.stdout, done.stderr
