"""Training a BART, and what the other commands make of one."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from mlx.utils import tree_flatten

import mlx_mlm
from mlx_mlm.cli import main
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.corpus import load_documents
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.packing import pack
from mlx_mlm.objectives.base import Draw
from mlx_mlm.objectives.infilling import Infilling
from tests.support.bart import make_bart, their_bart
from tests.support.checkpoints import edit_json
from tests.support.corpus import lines
from tests.support.objectives import (
    assert_beats,
    assert_machines_change_nothing,
    assert_micro_batches_change_nothing,
    assert_resumes_exactly,
    prose_job,
    unigram_entropy,
)
from tests.support.runs import Job
from tests.support.t5 import documents_of, their_output

PAIR = ([0, 9, 40, 12, 77, 1], [0, 30, 31, 8, 1])


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    folder = make_bart(tmp_path_factory.mktemp("bart"), encoder_layers=1, decoder_layers=1, activation_dropout=0.1)
    edit_json(folder / "generation_config.json", num_beams=4)
    return folder


@pytest.fixture
def job(bart, corpus, tmp_path):
    return Job(bart, corpus, tmp_path, objective="infilling")


@pytest.fixture
def few_lines(tmp_path):
    (tmp_path / "few.txt").write_text("\n".join(" ".join(lines()[first : first + first % 4 + 1]) for first in range(8)))
    return tmp_path / "few.txt"


def assert_evaluates_as_transformers_does(folder, data):
    pretrained, reference = mlx_mlm.load(folder), their_bart(folder)
    documents = load_documents([str(data)], pretrained.tokenizer, ReadOptions(split_by="line"))
    rows = pack(documents, pretrained.tokenizer, 64, "documents")
    sides = Infilling(pretrained.model, pretrained.tokenizer).corrupted(rows.take(np.arange(len(rows))), None)
    pairs = list(zip(*map(documents_of, sides), strict=True))
    with torch.no_grad():
        total = sum(their_output(reference, source, target).loss.item() * len(target) for source, target in pairs)
    result = mlx_mlm.evaluate(data, model=folder, max_seq_length=64, split_by="line")
    assert result.targets == result.tokens + 2 * len(pairs)
    assert result.loss == pytest.approx(total / result.targets, rel=1e-4)


def test_a_new_model_learns_real_text_and_loads_in_transformers(tmp_path, few_lines):
    shape = {"num_hidden_layers": 1, "decoder_layers": 1, "vocab_size": 500}
    job = prose_job(tmp_path, "bart", shape, objective="infilling")
    result = job(learning_rate=1e-2, steps=200, batch_size=32, max_seq_length=16)
    # Words that the encoder reads are easy, so they are left out of this comparison.
    assert_beats(result, "span_loss", unigram_entropy(job, result))
    assert result.after["loss"] < result.after["span_loss"]
    assert_evaluates_as_transformers_does(result.output, few_lines)


def test_a_size_from_scratch_starts_and_ends_with_its_tokenizers_end_token(job, tiny_bert, few_lines):
    output = job(model=None, from_scratch="tiny", tokenizer=tiny_bert, steps=1, packing="concat").output
    end = transformers.AutoTokenizer.from_pretrained(tiny_bert).sep_token_id
    theirs = their_bart(output).generation_config
    assert theirs.decoder_start_token_id == theirs.eos_token_id == theirs.forced_eos_token_id == end != 2
    assert_evaluates_as_transformers_does(output, few_lines)


@pytest.mark.pretend_gpu
def test_a_run_resumes_exactly_and_keeps_how_the_model_generates(job, bart):
    result = assert_resumes_exactly(job, mask_rate="0.4:0.2", mean_span_length=2)
    name = "generation_config.json"
    assert (job.root / "broken" / name).read_bytes() == (bart / name).read_bytes()
    assert "span_loss" in result.after and "<svg" in (job.root / "broken/report.html").read_text(encoding="utf-8")


def test_micro_batches_change_nothing(job):
    assert_micro_batches_change_nothing(job)


def test_machines_change_nothing(job):
    assert_machines_change_nothing(job)


def test_adapters_reach_both_stacks_and_load_in_peft(job, bart):
    import peft

    output = job(lora_rank=2, steps=2, learning_rate=0.05).output
    targets = json.loads((output / "adapter/adapter_config.json").read_text())["target_modules"]
    assert {"model.encoder.layers.0.self_attn.q_proj", "model.decoder.layers.0.encoder_attn.k_proj"} <= set(targets)
    models = their_bart(bart), peft.PeftModel.from_pretrained(their_bart(bart), output / "adapter"), their_bart(output)
    before, apart, merged = (their_output(model, *PAIR).logits.detach() for model in models)
    np.testing.assert_allclose(apart, merged, atol=1e-4)
    assert (merged - before).abs().max() > 0.1


def test_every_token_is_a_target_and_there_are_few_shapes(bart, tmp_path):
    random = np.random.default_rng(0)
    sizes = [*random.integers(1, 6, 600), *random.integers(1, 500, 30)]
    (tmp_path / "a.txt").write_text("\n".join(" ".join(random.choice(["a", "of", "is."], size)) for size in sizes))
    pretrained = mlx_mlm.load(bart)
    documents = load_documents([str(tmp_path / "a.txt")], pretrained.tokenizer, ReadOptions(split_by="line"))
    rows, shapes = pack(documents, pretrained.tokenizer, 160, "documents"), set()
    objective, draw = Infilling(pretrained.model, pretrained.tokenizer), Draw(0, np.zeros((1, 1), int))
    for index in [*range(len(rows)), -1]:
        row = rows.take([index])
        arrays = objective.batch(row, draw).arrays
        targets = np.array(arrays.targets.ids)[np.array(arrays.targets.weights) == 1]
        assert targets.tolist() == row.ids[row.documents >= 0].tolist()
        shapes.add(tuple(getattr(leaf, "shape", leaf) for _, leaf in tree_flatten(arrays)))
    assert 2 < len(shapes) <= 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": None}, "For bart, choose --objective infilling"),
        ({"objective": None, "mean_span_length": 2}, "is for --objective span-corruption or infilling, not mlm"),
        ({"masking": "word"}, "It takes --masking span"),
        ({"masker": lambda *_: None}, "takes no masker"),
        ({"model": None, "from_scratch": "tiny", "architecture": "t5"}, "for infilling, a model of type bart"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(job, options, message):
    with pytest.raises(MlxMlmError, match=message):
        job(**options)
    assert not (job.root / "run").exists()


@pytest.mark.parametrize(
    "command",
    ["mask --model BART text", "score --model BART text", "compare BART BART --data DATA", "export BART OUT --to onnx"],
)
def test_commands_for_encoders_refuse_a_bart(bart, corpus, tmp_path, command):
    names = {"BART": str(bart), "DATA": str(corpus), "OUT": str(tmp_path / "out")}
    result = CliRunner().invoke(main, [names.get(word, word) for word in command.split()])
    assert result.exit_code == 1
    assert re.search("Error: .* (is a bart model|is of type bart), which cannot", result.output)


def test_an_extended_vocabulary_loads_in_transformers(bart, tmp_path):
    (tmp_path / "a.txt").write_text("the zygote is a zygote of it\n" * 9)
    extended = mlx_mlm.extend_tokenizer(tmp_path / "a.txt", model=bart, output=tmp_path / "more", add=1)
    assert extended.words == ("zygote",)
    assert_evaluates_as_transformers_does(extended.output, tmp_path / "a.txt")
