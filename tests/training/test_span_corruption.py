"""Training a T5, and what the other commands make of one."""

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
from mlx_mlm.objectives.span_corruption import SpanCorruption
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
from tests.support.t5 import VERSIONS, documents_of, make_t5, their_output, their_t5

PAIR = ([9, 40, 12, 77, 1], [30, 31, 8, 1])


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return make_t5(tmp_path_factory.mktemp("t5"), "1.1", num_layers=1, num_decoder_layers=1)


@pytest.fixture
def job(t5, corpus, tmp_path):
    return Job(t5, corpus, tmp_path, objective="span-corruption")


def assert_evaluates_as_transformers_does(folder, data, length):
    pretrained, reference = mlx_mlm.load(folder), their_t5(folder)
    documents = load_documents([str(data)], pretrained.tokenizer, ReadOptions(split_by="line"))
    rows = pack(documents, pretrained.tokenizer, length, "documents")
    sides = SpanCorruption(pretrained.model, pretrained.tokenizer).corrupted(rows.take(np.arange(len(rows))), None)
    pairs = list(zip(*map(documents_of, sides), strict=True))
    with torch.no_grad():
        total = sum(their_output(reference, source, target).loss.item() * len(target) for source, target in pairs)
    result = mlx_mlm.evaluate(data, model=folder, max_seq_length=length, split_by="line")
    assert result.targets == sum(len(target) for _, target in pairs)
    assert result.loss == pytest.approx(total / result.targets, rel=1e-4)


@pytest.fixture
def few_lines(tmp_path):
    (tmp_path / "few.txt").write_text("\n".join(lines()[:12]))
    return tmp_path / "few.txt"


def test_a_new_model_learns_real_text_and_loads_in_transformers(tmp_path, few_lines):
    shape = {"num_hidden_layers": 1, "num_layers": 1, "d_kv": 16, "vocab_size": 500}
    shape |= VERSIONS["1.1"]
    job = prose_job(tmp_path, "t5", shape, objective="span-corruption")
    result = job(learning_rate=1e-2, steps=400, batch_size=32, max_seq_length=16)
    # Sentinels and closing tokens are easy, so they are left out of this comparison.
    assert_beats(result, "span_loss", unigram_entropy(job, result))
    assert_evaluates_as_transformers_does(result.output, few_lines, 32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.output)
    assert tokenizer("<extra_id_0><extra_id_99>").input_ids == [len(tokenizer) - 1, len(tokenizer) - 100, 1]


def test_a_size_from_scratch_gives_any_tokenizer_sentinels(job, tiny_bert, few_lines):
    result = job(model=None, from_scratch="tiny", tokenizer=tiny_bert, steps=1)
    assert mlx_mlm.load(result.output).tokenizer.size == mlx_mlm.load(tiny_bert).tokenizer.size + 100
    assert_evaluates_as_transformers_does(result.output, few_lines, 32)


@pytest.mark.pretend_gpu
def test_a_run_resumes_exactly(job):
    assert_resumes_exactly(job, mask_rate="0.3:0.15")


def test_micro_batches_change_nothing(job):
    assert_micro_batches_change_nothing(job)


def test_machines_change_nothing(job):
    assert_machines_change_nothing(job)


def test_adapters_reach_both_stacks_and_load_in_peft(job, t5):
    import peft

    output = job(lora_rank=2, steps=2, learning_rate=0.05).output
    targets = json.loads((output / "adapter/adapter_config.json").read_text())["target_modules"]
    assert {"encoder.block.0.layer.0.SelfAttention.q", "decoder.block.0.layer.1.EncDecAttention.k"} <= set(targets)
    adapted = peft.PeftModel.from_pretrained(their_t5(t5), output / "adapter")
    before, apart, merged = (their_output(m, *PAIR).logits.detach() for m in (their_t5(t5), adapted, their_t5(output)))
    np.testing.assert_allclose(apart, merged, atol=1e-4)
    assert (merged - before).abs().max() > 0.1


def test_no_target_is_dropped_and_there_are_few_shapes(t5, tmp_path):
    random = np.random.default_rng(0)
    sizes = [*random.integers(1, 6, 600), *random.integers(1, 500, 60)]
    (tmp_path / "a.txt").write_text("\n".join(" ".join(random.choice(["a", "of", "is"], size)) for size in sizes))
    pretrained = mlx_mlm.load(t5)
    documents = load_documents([str(tmp_path / "a.txt")], pretrained.tokenizer, ReadOptions(split_by="line"))
    rows, shapes = pack(documents, pretrained.tokenizer, 384, "documents"), set()
    objective, draw = SpanCorruption(pretrained.model, pretrained.tokenizer), Draw(0, np.zeros((1, 1), int))
    for index in [*range(len(rows)), -1]:
        arrays = objective.batch(rows.take([index]), draw).arrays
        target = objective.corrupted(rows.take([index]), draw)[1]
        assert np.array(arrays.targets.ids)[np.array(arrays.targets.weights) == 1].tolist() == target.ids.tolist()
        shapes.add(tuple(getattr(leaf, "shape", leaf) for _, leaf in tree_flatten(arrays)))
    assert 2 < len(shapes) <= 8
    heaviest = objective.batch(rows.take(rows.heaviest(1)), draw).arrays
    assert objective.passes(heaviest)[1].tokens == max(shape[-2][0] for shape in shapes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": None}, "For t5, choose --objective span-corruption"),
        ({"masking": "word"}, "It takes --masking span"),
        ({"mask_rate": 0.5, "mean_span_length": 1, "max_seq_length": 128}, "63 spans, and .* sentinels for 20"),
        ({"masker": lambda *_: None}, "takes no masker"),
        ({"model": None, "from_scratch": "tiny", "vocab_size": 100}, "must be at least 132"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(job, options, message):
    with pytest.raises(MlxMlmError, match=message):
        job(**options)
    assert not (job.root / "run").exists()


def test_text_with_no_span_to_lose_is_refused(job, t5, tmp_path):
    (tmp_path / "words.txt").write_text("a\nof\nis\n")
    with pytest.raises(MlxMlmError, match="a single token"):
        job(data=tmp_path / "words.txt", split_by="line", valid_fraction=0)
    with pytest.raises(MlxMlmError, match="a single token"):
        mlx_mlm.evaluate(tmp_path / "words.txt", model=t5, split_by="line")


@pytest.mark.parametrize("command", ["mask --model T5 text", "score --model T5 text", "compare T5 T5 --data DATA"])
def test_commands_about_single_masks_refuse_a_t5(t5, corpus, command):
    result = CliRunner().invoke(
        main, [{"T5": str(t5), "DATA": str(corpus)}.get(word, word) for word in command.split()]
    )
    assert result.exit_code == 1
    assert re.search("Error: .* is a t5 model, which cannot score a masked token", result.output)


def test_an_extended_vocabulary_keeps_its_sentinels(t5, tmp_path):
    (tmp_path / "a.txt").write_text("the zygote is a zygote of it\n" * 9)
    extended = mlx_mlm.extend_tokenizer(tmp_path / "a.txt", model=t5, output=tmp_path / "more", add=1)
    assert extended.words == ("zygote",)
    before, after = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (t5, extended.output))
    assert after("zygote <extra_id_3>").input_ids == [len(before), *before("<extra_id_3>").input_ids]
    assert_evaluates_as_transformers_does(extended.output, tmp_path / "a.txt", 32)
