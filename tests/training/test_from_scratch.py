import io
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from mlx_mlm.tasks import scratch
from mlx_mlm.tasks.presets import ARCHITECTURES
from mlx_mlm.tasks.train_settings import ENCODERS, TrainSettings
from mlx_mlm.training.train import read_config_file, recipes
from tests.support.checkpoints import read_json
from tests.support.runs import Job, assert_same_weights, column, weights


@pytest.fixture
def job(corpus, tmp_path):
    return Job(None, corpus, tmp_path, from_scratch="tiny", learning_rate=None, steps=2, valid_fraction=0)


@pytest.mark.parametrize("architecture", ENCODERS)
def test_each_architecture_fills_masks_in_transformers_as_it_does_here(architecture, job):
    import transformers

    folder = job(architecture=architecture, steps=1).output
    fill = transformers.pipeline("fill-mask", model=str(folder), top_k=3, device="cpu")
    config, tokenizer = fill.model.config, fill.tokenizer
    assert (config.model_type, config.vocab_size) == (architecture, len(tokenizer))
    assert (config.pad_token_id, config.bos_token_id) == (tokenizer.pad_token_id, tokenizer.cls_token_id)
    assert type(tokenizer.backend_tokenizer.model).__name__.lower() == ARCHITECTURES[architecture]
    assert tokenizer.model_max_length == {"modernbert": 8192, "gte": 8192, "nomic_bert": 2048}.get(architecture, 512)
    text = f"The cat {tokenizer.mask_token} on the mat."
    ours = mlx_mlm.fill_mask(text, model=folder, top_k=3)[0].masks[0]
    theirs = [(f["token"], f["score"]) for f in fill(text, top_k=10) if f["token"] not in tokenizer.all_special_ids]
    assert {f.token_id: f.score for f in ours} == pytest.approx(dict(theirs[:3]), rel=1e-3)


@pytest.mark.parametrize(("size", "architecture"), [("base", "modernbert"), ("base", "bert")])
def test_the_base_size_has_the_published_shape(size, architecture):
    import transformers

    ours, theirs = scratch.preset_config(size, architecture, 0), transformers.AutoConfig.for_model(architecture)
    for name in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"):
        assert getattr(ours, name) == getattr(theirs, name)


def test_the_defaults_learn_from_context_and_the_records_say_there_was_no_base_model(job, corpus):
    result = job(steps=50, batch_size=6, valid_fraction=0.1)
    backend = mlx_mlm.load(result.output).tokenizer.backend
    _, counts = np.unique(backend.encode(corpus.read_text().replace("\n", " ")).ids, return_counts=True)
    assert result.after["loss"] < -(counts / counts.sum() * np.log(counts / counts.sum())).sum() - 0.3
    settings, card = read_json(result.output / "run.json")["settings"], (result.output / "README.md").read_text()
    assert (settings["model"], settings["from_scratch"], settings["architecture"]) == (None, "tiny", "modernbert")
    assert settings["learning_rate"] == max(column(result.output, "learning_rate")) == 3e-3
    assert "from random weights" in card and "was trained on the same text" in card
    for page in (card, (result.output / "report.html").read_text()):
        assert not any(claim in page for claim in ("base_model", "answerdotai", "adapted to", "licence applies"))


def test_a_given_rate_wins_and_adapting_keeps_its_own_default():
    assert TrainSettings.build({"data": "x", "from-scratch": "tiny", "learning-rate": 5e-5}).learning_rate == 5e-5
    adapting = TrainSettings.build({"data": "x"})
    assert (adapting.learning_rate, adapting.model) == (None, "answerdotai/ModernBERT-base")


@pytest.mark.parametrize("architecture", ["modernbert", "mobilebert", "electra"])
def test_a_discriminator_takes_berts_rate_in_every_architecture(architecture):
    given = {"data": "x", "from_scratch": "tiny", "objective": "electra", "architecture": architecture}
    assert TrainSettings.build(given).learning_rate == 1e-3


def test_resuming_is_exact_and_trains_no_tokenizer_again(job, monkeypatch, tmp_path):
    options = {"steps": 4, "save_every": 2, "architecture": "bert", "vocab_size": 120}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").mkdir()  # not to be taken for the size
    whole, broken = job("whole", **options).output, job.halted(3, "broken", resume=True, **options)
    monkeypatch.setattr(scratch, "learn", None)
    job("broken", resume=True, **options)
    assert_same_weights(whole, broken)
    assert mlx_mlm.train(output=broken, resume=True, steps=5).steps == 5
    with pytest.raises(MlxMlmError, match="--vocab-size was 120 and is now 130"):
        job("broken", resume=True, **options | {"vocab_size": 130})


def test_a_config_file_gives_the_shape_and_a_tokenizer_its_ids_even_for_piped_text(job, corpus, tiny_of, monkeypatch):
    config, tokenizer = tiny_of("roberta") / "config.json", tiny_of("bert")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(corpus.read_bytes())))
    folder = job(from_scratch=config, tokenizer=tokenizer, data="-", learning_rate=0).output
    made, model = mlx_mlm.load(folder), mlx_mlm.load(config.parent)
    assert made.tokenizer.fingerprint == mlx_mlm.load(tokenizer).tokenizer.fingerprint
    assert (made.config.vocab_size, made.config.pad_token_id) == (made.tokenizer.size, made.tokenizer.pad_id)
    assert (made.config.hidden_size, made.config.max_length) == (32, model.config.max_length)
    assert weights(folder)["lm_head.dense.weight"].std() == pytest.approx(0.02, rel=0.15)
    card = (folder / "README.md").read_text()
    assert f"comes from `{tokenizer.name}`" in card and str(tokenizer.parent) not in card


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "answerdotai/ModernBERT-base"}, "--from-scratch starts from random weights, and --model"),
        ({"from_scratch": "huge"}, "one of tiny, small, base, large, or the path"),
        ({"from_scratch": "absent.json"}, "There is no file .*absent.json"),
        ({"from_scratch": "config.json", "architecture": "bert"}, "Leave out --architecture"),
        ({"from_scratch": None, "tokenizer": "folder"}, "--tokenizer is for --from-scratch"),
        ({"tokenizer": "folder", "vocab_size": 300}, "Keep one"),
        ({"tokenizer": __file__}, "is a file"),
        ({"data": "-"}, "can be read only once.*give a --tokenizer"),
    ],
)
def test_contradictions_are_refused_by_name(options, message, job, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"text")))
    with pytest.raises(MlxMlmError, match=message):
        job(**options)


@pytest.mark.parametrize("name", ["bert", "roberta", "modernbert", "dapt", "tapt", "bioclinical-1", "bioclinical-2"])
def test_each_recipe_says_how_it_is_scaled_and_trains_a_step(name, job, tiny_modernbert):
    recipe = read_config_file(name)
    TrainSettings.build(recipe | {"data": "x"})
    assert "Scaled to a laptop" in recipes()[name].read_text()
    start = {"from_scratch": "tiny"} if "from_scratch" in recipe else {"from_scratch": None, "model": tiny_modernbert}
    folder = job(config=name, steps=1, **start).output
    assert column(folder, "learning_rate") == [recipe["learning_rate"]] and column(folder, "grad_norm")[0] > 0
    assert read_json(folder / "run.json")["settings"]["mask_rate"] == recipe["mask_rate"]


def test_a_file_wins_over_a_recipe_but_a_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tapt").write_text("steps = 7")
    (tmp_path / "bert").mkdir()
    assert read_config_file("tapt") == {"steps": 7} and read_config_file("bert")["architecture"] == "bert"
    assert "or a recipe: bert, bioclinical-1" in CliRunner().invoke(main, ["train", "--config", "brt"]).stderr


def test_a_recipe_from_scratch_takes_another_shape_but_no_trained_model(job, tiny_modernbert):
    folder = job(config="bert", from_scratch=tiny_modernbert / "config.json", steps=1).output
    assert read_json(folder / "config.json")["model_type"] == "modernbert"
    with pytest.raises(MlxMlmError, match="--config bert trains from scratch"):
        mlx_mlm.train("notes.txt", config="bert", model=tiny_modernbert)


@pytest.mark.parametrize("frozen", [{"freeze_layers": 1}, {"freeze_embeddings": True}])
def test_random_weights_are_never_frozen(frozen):
    with pytest.raises(MlxMlmError, match="would freeze the random weights"):
        TrainSettings(data="notes.txt", from_scratch="tiny", **frozen)
