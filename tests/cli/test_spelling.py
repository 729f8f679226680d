import json
import shlex

import pytest
from click.testing import CliRunner

from mlx_mlm.cli import main
from mlx_mlm.cli.inference import fill_mask
from mlx_mlm.cli.spelling import respelled
from mlx_mlm.cli.tasks import train


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--learning_rate 1e-4 --max_seq_length=64", "--learning-rate 1e-4 --max-seq-length 64"),
        ("--overwrite_output_dir True --gradient_checkpointing=false", "--overwrite_output_dir --no-grad-checkpoint"),
        ("--data a b --valid-data c d --steps 1", "--data a --data b --valid-data c --valid-data d --steps 1"),
        ("--output --learning_rate --data -", "--output --learning_rate --data -"),
        ("--model a b", "--model a b"),
    ],
)
def test_flags_are_understood_as_they_were_meant(typed, meant):
    assert respelled(train, shlex.split(typed)) == shlex.split(meant)


def test_texts_are_never_taken_for_values():
    words = ["--target", "cat", "A [MASK].", "--json", "true", "--", "--top_k [MASK]"]
    assert respelled(fill_mask, words) == words


def test_a_flag_of_run_mlm_with_no_twin_gets_advice():
    result = CliRunner().invoke(main, ["train", "--gradient_accumulation_steps", "4"])
    assert result.exit_code == 2 and "--batch-size" in result.stderr


def test_an_expanded_glob_reads_every_file(tiny_bert, corpus, tmp_path):
    (tmp_path / "more.txt").write_text("The cat sat.\n")
    words = ["eval", "--model_name_or_path", tiny_bert, "--max_seq_length", 32, "--data", corpus, tmp_path / "more.txt"]
    assert json.loads(CliRunner().invoke(main, [*map(str, words), "--json"]).stdout)["documents"] == 401
