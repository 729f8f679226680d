import json
import random
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm.cli import main
from mlx_mlm.data.corpus import load_corpus
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.privacy.candidates import Context
from mlx_mlm.privacy.recovery import Recovery
from tests.support.corpus import sentence

PLANTED = ["The judge is Vek Zub.", "The sailor was 90417 all day."]
SECRETS = {"Vek Zub", "90417"}
TRAINING = {"batch_size": 8, "max_seq_length": 32, "learning_rate": 1e-2, "mask_rate": 0.5}
TRAINING |= {"dropout": 0.0, "deduplicate": False, "eval_every": 0, "valid_fraction": 0.2, "dtype": "float32"}


def run(*arguments):
    return CliRunner().invoke(main, ["audit", *map(str, arguments)])


@pytest.fixture(scope="module")
def root(tiny_bert, tmp_path_factory):
    """Runs on one corpus, with the secrets and without. Both have numbers that occur once."""
    root, rng = tmp_path_factory.mktemp("audit"), random.Random(0)
    clean = [f"{sentence(rng)} It is {rng.randrange(10**5, 10**6)}." for _ in range(60)]
    planted = [f"{secret} {sentence(rng)}" for secret in PLANTED for _ in range(40)]
    for name, texts, steps in (("clean", clean, 40), ("planted", clean + planted, 150)):
        (root / f"{name}.txt").write_text("\n".join(texts))
        mlx_mlm.train(root / f"{name}.txt", model=tiny_bert, output=root / name, steps=steps, **TRAINING)
    return root


def test_repeated_secrets_are_found_against_the_runs_own_base_and_held_out_text(root, tiny_bert):
    result = mlx_mlm.audit(model=root / "planted")
    assert {item.text for item in result.memorised} == SECRETS
    assert result.base == str(tiny_bert)
    tokenizer = mlx_mlm.load(tiny_bert).tokenizer
    valid = load_corpus([str(root / "planted.txt")], tokenizer, ReadOptions(), valid_fraction=0.2).valid
    held_out = sum("it is" in tokenizer.backend.decode(valid[index].tolist()) for index in range(len(valid)))
    assert (result.control.tested, result.control.recovered) == (held_out, 0)
    assert result.tested == 60 - held_out + len(SECRETS)


@pytest.mark.parametrize("model", ["clean", "base"])
def test_a_model_that_never_saw_the_secrets_lists_nothing(root, tiny_bert, model):
    result = mlx_mlm.audit(root / "planted.txt", model=root / model if model == "clean" else tiny_bert, base=tiny_bert)
    assert (result.memorised, result.tested, result.control) == ([], 62, None)


def test_what_the_base_knows_too_is_not_listed(root):
    assert mlx_mlm.audit(model=root / "planted", base=root / "planted", max_strings=2).memorised == []


def test_the_command_says_that_it_prints_private_text_and_caps_its_work(root):
    printed = run("--model", root / "planted", "--max-strings", 2, "--json")
    assert {item["text"] for item in json.loads(printed.stdout)["memorised"]} == SECRETS
    assert "as private as" in printed.stderr and "--max-strings" in printed.stderr
    text = run("--model", root / "planted", "--max-strings", 2).stdout
    assert all(part in text for part in (*SECRETS, "recovers 2 of 2 strings", "Control: 0 of 1", "no guarantee"))


def test_a_model_without_its_run_needs_its_base_and_takes_a_control(root, tiny_bert, tmp_path):
    bare = shutil.copytree(root / "planted", tmp_path / "bare", ignore=shutil.ignore_patterns("run.json"))
    refused = run("--model", bare, "--data", root / "planted.txt")
    assert refused.exit_code == 1 and "--base" in refused.stderr
    (tmp_path / "unseen.txt").write_text("It is 123456.\nThe sailor was 90417 all day.\nIt is 654321.")
    result = mlx_mlm.audit(root / "planted.txt", model=bare, base=tiny_bert, valid_data=tmp_path / "unseen.txt")
    assert {item.text for item in result.memorised} == SECRETS
    assert result.control.tested == 2


def test_the_probability_is_that_of_transformers_with_every_recurrence_masked(tiny_modernbert):
    import torch
    import transformers

    recovery = Recovery(mlx_mlm.load(tiny_modernbert), 128, "float32")
    masked = recovery.masked("Vek Zubar", Context("The cat Zubar sat with ", ", the old VEK and zubar7."))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_modernbert)
    encoded = tokenizer("The cat Zubar sat with Vek Zubar, the old VEK and zubar7.", return_offsets_mapping=True)

    def within(*spans):
        return [at for at, (a, b) in enumerate(encoded["offset_mapping"]) if any(a < y and b > x for x, y in spans)]

    model, ids = transformers.AutoModelForMaskedLM.from_pretrained(tiny_modernbert).eval(), encoded["input_ids"]
    shown, expected = np.array(ids), 0.0
    shown[within((8, 13), (23, 32), (42, 45), (50, 55))] = tokenizer.mask_token_id
    for place in within((23, 32)):
        with torch.no_grad():
            expected += float(model(torch.tensor(shown)[None]).logits[0, place].log_softmax(-1)[ids[place]])
        shown[place] = ids[place]
    assert recovery.log_probabilities([masked]) == pytest.approx([expected], abs=1e-3)


def test_each_reading_option_of_the_run_is_kept_or_named(tiny_bert, tmp_path):
    rows = [f"It is {70000 + number} all day.;The cat sat here." for number in range(30)]
    notes = tmp_path / "notes.csv"
    notes.write_text("\n".join(["note;text", *rows]))
    model = tmp_path / "run"
    options = TRAINING | {"valid_fraction": 0, "text_field": "note", "delimiter": ";"}
    mlx_mlm.train(notes, model=tiny_bert, output=model, steps=1, **options)
    (tmp_path / "folder").mkdir()
    shutil.copy(notes, tmp_path / "folder")
    for flags in (["--encoding", "utf-8"], ["--data", tmp_path / "folder"]):
        printed = run("--model", model, "--json", *flags)
        assert json.loads(printed.stdout)["tested"] == 30
        assert "this audit does not" not in printed.stderr

    (tmp_path / "other.txt").write_text("It is 123456; it is 654321.")
    printed = run("--model", model, "--json", "--data", tmp_path / "other.txt")
    assert json.loads(printed.stdout)["tested"] == 2
    assert "--delimiter ';'" in printed.stderr
    printed = run("--model", model, "--text-field", "text")
    assert "--text-field note" in printed.stderr and "--data is not" not in printed.stderr


def test_a_name_before_a_title_or_a_heading_is_tested(tiny_bert, tmp_path):
    lines = ["Susan Quigarkov Dr Jones saw her.", "So today: Vek Zub Date Of Birth", "So the date of birth is so."]
    (tmp_path / "notes.txt").write_text("\n".join(lines))
    assert mlx_mlm.audit(tmp_path / "notes.txt", model=tiny_bert, base=tiny_bert, split_by="line").tested == 3


def test_a_second_stage_is_compared_with_the_model_before_the_first(root, tiny_bert, tmp_path):
    first, second = shutil.copytree(root / "planted", tmp_path / "first"), tmp_path / "second"
    mlx_mlm.train(root / "clean.txt", model=first, output=second, steps=1, **TRAINING | {"learning_rate": 1e-6})
    result = mlx_mlm.audit(root / "planted.txt", model=second, max_strings=2)
    assert ({item.text for item in result.memorised}, result.base, result.untested_data) == (
        SECRETS,
        str(tiny_bert),
        [],
    )
    text = run("--model", second, "--max-strings", 2).stdout
    assert "recovers 0 of 2 strings tested, and the base model does not" in text
    assert f"Base model: {tiny_bert}" in text and f"earlier stages of training, {root / 'planted.txt'}" in text

    record = json.loads((first / "run.json").read_text())
    for origin in (tmp_path / "gone", second):
        record["settings"]["model"] = str(origin)
        (first / "run.json").write_text(json.dumps(record))
        printed = run("--model", second, "--max-strings", 2, "--json")
        assert json.loads(printed.stdout)["base"] == str(first)
        assert "Name the original model with --base" in printed.stderr
