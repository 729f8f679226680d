import json
import re
import shlex

import pytest
from click.testing import CliRunner

from mlx_mlm.cli import main
from tests.support.runs import Job, column


@pytest.fixture
def job(tiny_bert, corpus, tmp_path):
    return Job(tiny_bert, corpus, tmp_path)


def run(*arguments):
    return CliRunner().invoke(main, list(arguments))


def test_it_ends_with_the_loss_before_and_after_and_a_command_that_works(job, tmp_path):
    result = run(*job.flags("my model"))
    before, after = column(tmp_path / "my model", "eval_loss")
    assert f"{before:.4f} before, {after:.4f} after" in result.stdout
    assert "tokens/s" in result.stderr
    assert "\x1b" not in result.output
    program, *arguments = shlex.split(result.stdout.splitlines()[-1])
    assert (program, run(*arguments).exit_code) == ("mlx-mlm", 0)


def test_json_is_all_that_it_prints_and_hugging_face_flags_work(tiny_bert, corpus, tmp_path):
    flags = {"model_name_or_path": tiny_bert, "train_file": corpus, "output_dir": tmp_path, "max_steps": 2}
    result = run("train", "--json", "--max-seq-length=32", *(f"--{name}={value}" for name, value in flags.items()))
    printed = json.loads(result.stdout)
    assert (printed["steps"], printed["output"]) == (2, str(tmp_path))
    assert printed["after"]["loss"] == column(tmp_path, "eval_loss")[-1]


def test_a_dry_run_prints_steps_times_memory_and_the_plan(job, tmp_path):
    flags = job.flags(dry_run=True, steps=1200, micro_batch_size=2)
    printed = json.loads(run(*flags, "--json").stdout)
    assert list(printed) == ["steps", "step_seconds", "seconds", "peak_memory", "plan"]
    assert (printed["steps"], printed["plan"]["micro_batch_size"]) == (1200, 2)
    lines = run(*flags).stdout.splitlines()
    assert [line.partition(":")[0] for line in lines[:4]] == ["Steps", "One step", "Whole run", "Peak memory"]
    assert (lines[0].split()[-1], len(lines) > 4) == ("1,200", True)
    assert not (tmp_path / "run").exists()


def test_a_mistake_is_one_line(job):
    result = run(*job.flags(epochs=2))
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr == "Error: --steps and --epochs each say how long to train. Keep one.\n"


@pytest.mark.parametrize(
    ("command", "first"),
    [
        ("train", "--data --model --output --epochs --time --resume"),
        ("finetune ner", "--data --valid-data --model --output --epochs --learning-rate"),
    ],
)
def test_help_begins_with_six_flags_and_gives_every_other_setting_a_group(command, first):
    parts = re.split(r"^(\w[\w ]*):$", run(*command.split(), "--help").stdout, flags=re.MULTILINE)
    # click keeps the help option of a command's first context, which lacks -h if another test made it with no parent.
    flags = [re.findall(r"^  (--(?!help)[\w-]+)", text, re.MULTILINE) for text in parts[2::2]]
    assert (parts[1], flags[0]) == ("Main options", first.split())
    assert (parts[-2], flags[-1]) == ("Other options", ["--config", "--json"])


def test_flags_of_two_tasks_are_refused_before_the_model_is_looked_for():
    result = run("predict", "--model", "absent", "--pair", "one", "--query", "two", "A text.")
    assert "No task takes --pair with --query" in result.stderr
