import json
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from mlx_mlm.cli import main
from mlx_mlm.data.masking.strategies import SpanMasker

TEXT = "The cat unhappily sat, ok."
ALL_MASKED = ("--mask-rate", 1, "--mask-share", 1, "--random-share", 0)


def run(model, *arguments, **options):
    return CliRunner().invoke(main, ["mask", "--model", *map(str, (model, *arguments))], **options)


def results(*arguments, **options):
    return [json.loads(line) for line in run(*arguments, "--json", **options).stdout.splitlines()]


def test_it_is_readable_without_colour_and_coloured_on_a_terminal(tiny_bert):
    assert run(tiny_bert, TEXT, *ALL_MASKED).stdout.splitlines() == [
        "Targets  {The} {cat} {un}{happily} {sat}{,} {ok}{.}",
        "Input    [MASK] [MASK] [MASK][MASK] [MASK][MASK] [MASK][MASK]",
        "         8 of 8 tokens: 8 mask, 0 random, 0 kept",
    ]
    assert "\x1b[31m[MASK]" in run(tiny_bert, TEXT, *ALL_MASKED, color=True).stdout


@pytest.mark.parametrize("family", ["bert", "modernbert", "xlm-roberta"])
def test_the_text_is_shown_as_typed_and_cannot_drive_the_terminal(tiny_of, family):
    shown = run(tiny_of(family), "Été  東京 \x1b[2J sat.", "--mask-rate", 0.6).stdout.splitlines()[0]
    assert shown.replace("{", "").replace("}", "") == r"Targets  Été  東京 \x1b[2J sat."


def test_json_has_what_the_masker_gives(tiny_modernbert):
    [result] = results(tiny_modernbert, TEXT * 3, "--masking", "span", "--seed", 4, "--epoch", 2)
    batch = SpanMasker(tiny_modernbert, rate=0.3).collate([TEXT * 3], seed=4, epoch=2)
    assert result["input_ids"] == batch["input_ids"][0].tolist()
    assert result["targets"] == (batch["labels"][0] >= 0).nonzero()[0].tolist() != []


def test_piped_lines_get_a_result_for_each_copy(tiny_bert):
    found = results(tiny_bert, "--mask-rate", 0.5, "--predict-rate", 1, input=f"{TEXT}\r\n\r\ndog ran\r\n")
    assert [(one["text"], one["copy"]) for one in found] == [(TEXT, 0), (TEXT, 1), ("dog ran", 0), ("dog ran", 1)]
    assert sorted(found[0]["targets"] + found[1]["targets"]) == list(range(1, 9))


def test_glossaries_and_mined_collocations_are_masked_whole(tiny_bert, corpus, tmp_path):
    (tmp_path / "terms.txt").write_text("before noon\n")
    for options in (["terms", "--terms", tmp_path / "terms.txt"], ["pmi", "--data", corpus]):
        texts = [f"{subject} before noon" for subject in "abcdefghijklmnop"]
        found = results(tiny_bert, *texts, "--mask-rate", 0.4, "--masking", *options)
        assert {(2 in one["targets"], 3 in one["targets"]) for one in found} == {(False, False), (True, True)}


def test_it_needs_neither_weights_nor_mlx(tiny_bert, tmp_path):
    shutil.copytree(tiny_bert, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    code = "import sys; sys.modules.update(mlx=None, torch=None); import mlx_mlm.masking, mlx_mlm.cli as c; c.main()"
    command = [sys.executable, "-c", code, "mask", "--model", tmp_path / "model", "--masking", "word", TEXT]
    assert subprocess.check_output(command, text=True) == run(tiny_bert, "--masking", "word", TEXT).stdout


@pytest.mark.hub
def test_it_downloads_no_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert results("google/bert_uncased_L-2_H-128_A-2", "Paris")[0]["tokens"] == ["[CLS]", "paris", "[SEP]"]
    assert not [path for path in tmp_path.rglob("*") if path.suffix in (".safetensors", ".bin")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "holds no text"),
        ([" "], "is empty"),
        (["caf\udce9"], "not valid UTF-8"),
        ([TEXT, "--mask-rate", "15"], "between 0 and 1"),
        ([TEXT, "--masking", "terms", "--terms", "absent.txt"], "no glossary file absent.txt"),
        ([TEXT, "--data", "notes.txt"], "--data is for --masking pmi"),
        ([TEXT, "--model", "./no/such/folder"], "There is no folder"),
    ],
)
def test_mistakes_get_one_message(tiny_bert, arguments, message):
    result = run(tiny_bert, *arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr
