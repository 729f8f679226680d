"""BART against transformers, and its files."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
import transformers
from mlx.utils import tree_flatten

import mlx_mlm
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.encoder_decoder import Pairs
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.ops.layout import CrossLayout
from mlx_mlm.ops.linear import linear
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.loading import load
from tests.support.bart import make_bart, their_bart
from tests.support.checkpoints import (
    assert_same_parameters,
    bits,
    copy,
    edit_json,
    our_logits,
    read_json,
    read_tensors,
    their_logits,
    write_tensors,
)
from tests.support.t5 import make_t5, their_output

# The lengths of the source and the target of each pair, in each row of 64.
ALONE = [[(64, 64)]]
PACKED = [[(30, 41), (9, 3), (2, 12)], [(5, 1)], [], [(64, 50)]]


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    return make_bart(tmp_path_factory.mktemp("bart"))


def case(rows, start_id):
    """Our inputs, and the pairs in them."""
    random = np.random.default_rng(0)
    ids, documents, pairs = np.full((2, len(rows), 64), 3), np.full((2, len(rows), 64), -1), []
    for row, lengths in enumerate(rows):
        for number, sizes in enumerate(lengths):
            source, target = (random.integers(5, 300, size).tolist() for size in sizes)
            pairs.append((source, target))
            for side, tokens in enumerate((source, [start_id, *target[:-1]])):
                places = (documents[side, row] >= 0).sum() + np.arange(len(tokens))
                ids[side, row, places], documents[side, row, places] = tokens, number
    source, target = Inputs.of(ids[0], documents[0]), Inputs.of(ids[1], documents[1], documents[1] >= 0)
    return Pairs(source, target, CrossLayout.of(documents[1], documents[0])), pairs


@pytest.mark.parametrize("rows", [ALONE, PACKED], ids=["alone", "packed"])
def test_the_loss_and_every_gradient_are_those_of_transformers(bart, rows, path):
    model, reference = load(bart).model, their_bart(bart)
    model.checkpointing = path == "reference"
    inputs, pairs = case(rows, model.config.start_id)
    expected = sum(their_output(reference, source, target).loss * len(target) for source, target in pairs)
    expected.backward()
    targets = mx.array([token for _, target in pairs for token in target])

    def summed_loss():
        return nn.losses.cross_entropy(linear(model.decoded(inputs), *model.vocabulary()), targets).sum()

    loss, gradients = nn.value_and_grad(model, summed_loss)()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    ours = {FAMILIES["bart"].hf_name(name): np.array(value) for name, value in tree_flatten(gradients)}
    theirs = {name: parameter.grad.numpy() for name, parameter in reference.named_parameters()}
    assert ours.keys() == theirs.keys()
    for name, gradient in ours.items():  # That of a key's bias is zero but for rounding.
        assert np.linalg.norm(gradient - theirs[name]) < 1e-4 + 1e-3 * np.linalg.norm(theirs[name]), name


def test_converting_there_and_back_changes_nothing(bart, tmp_path):
    edit_json(copy(bart, tmp_path / "start") / "generation_config.json", num_beams=4)
    back = mlx_mlm.convert(mlx_mlm.convert(tmp_path / "start", tmp_path / "mlx"), tmp_path / "hf", to="hf")
    assert bits(read_tensors(back)) == bits(read_tensors(bart))
    np.testing.assert_allclose(our_logits(load(bart)), their_logits(back), atol=2e-4)
    assert transformers.GenerationConfig.from_pretrained(back).num_beams == 4


def test_a_quantised_model_computes_what_its_export_does_in_transformers(bart, tmp_path):
    small = load(mlx_mlm.convert(bart, tmp_path / "small", quantize=8))
    assert small.model.decoder_layers[0].cross_key.weight.dtype == small.model.layers[0].key.weight.dtype == mx.uint32
    exported = mlx_mlm.convert(small.folder, tmp_path / "hf", to="hf")
    np.testing.assert_allclose(our_logits(small), their_logits(exported), atol=1e-3)


@pytest.mark.parametrize("prefix", ["model.", ""])
@pytest.mark.parametrize("tables", [["decoder.embed_tokens"], ["shared", "encoder.embed_tokens"]])
def test_files_as_they_were_published_load(bart, tmp_path, prefix, tables):
    """They have no bias for the logits, and hold the table under other names."""
    tensors = {name.removeprefix("model."): tensor for name, tensor in read_tensors(bart).items()}
    del tensors["final_logits_bias"]
    tensors |= dict.fromkeys([f"{name}.weight" for name in tables], tensors.pop("shared.weight"))
    tensors["encoder.version"] = torch.ones(1)
    folder = copy(bart, tmp_path / "old")
    write_tensors(folder, {prefix + name: tensor for name, tensor in tensors.items()})
    edit_json(folder / "config.json", architectures=["BartForConditionalGeneration" if prefix else "BartModel"])
    expected = load(bart)
    expected.model.head.bias *= 0
    assert_same_parameters(mlx_mlm.load(folder), expected)


def test_a_mask_token_with_no_embedding_is_read_as_text(bart, tmp_path):
    """As in bart-large-cnn."""
    folder = copy(bart, tmp_path / "cnn")
    size, described = read_json(folder / "config.json")["vocab_size"], read_json(folder / "tokenizer.json")
    described["model"]["vocab"] |= {"<spare>": described["model"]["vocab"]["<mask>"], "<mask>": size}
    added = [each | {"id": size} if each["content"] == "<mask>" else each for each in described["added_tokens"]]
    edit_json(folder / "tokenizer.json", model=described["model"], added_tokens=added)
    for each in (folder, mlx_mlm.convert(folder, tmp_path / "again", to="hf")):
        backend = load(each).tokenizer.backend
        ids = backend.encode("The <mask> sat.").ids
        assert max(ids) < size and backend.decode(ids) == "The <mask> sat."


def test_fill_mask_gives_what_the_pipeline_of_transformers_does(bart):
    text = "The cat <mask> on the mat."
    theirs = transformers.pipeline("fill-mask", model=str(bart))(text, top_k=3)
    (ours,) = mlx_mlm.fill_mask(text, model=bart, top_k=3)[0].masks
    assert [fill.score for fill in ours] == pytest.approx([each["score"] for each in theirs], rel=1e-3)
    for options in ({"max_pieces": 2}, {"targets": "zygote"}):
        with pytest.raises(MlxMlmError, match=r"only the first token .* `mlx-mlm generate`"):
            mlx_mlm.fill_mask(text, model=bart, **options)


@pytest.mark.parametrize(
    "change",
    [
        {"decoder_attention_heads": 2},
        {"decoder_ffn_dim": 8},
        {"decoder_start_token_id": 10**6},
        {"decoder_layers": "six"},
        {"tie_word_embeddings": False},
    ],
)
def test_an_impossible_config_is_refused_by_its_key(bart, change, tmp_path):
    edit_json(copy(bart, tmp_path / "bad") / "config.json", **change)
    with pytest.raises(MlxMlmError, match=f"{next(iter(change))} is"):
        load(tmp_path / "bad")


@pytest.mark.parametrize("kind", ["BartForQuestionAnswering", "T5ForSequenceClassification", "T5EncoderModel"])
def test_an_encoder_decoder_of_another_class_is_refused_with_a_reason(bart, kind, tmp_path):
    folder = copy(bart, tmp_path / "other") if "Bart" in kind else make_t5(tmp_path / "other")
    getattr(transformers, kind)(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    with pytest.raises(MlxMlmError, match=r"has no masked-LM head|it lacks"):
        mlx_mlm.fill_mask("The [MASK] sat.", model=folder)
    with pytest.raises(MlxMlmError, match=f"is a {kind}, which mlx-mlm cannot run"):
        mlx_mlm.convert(folder, tmp_path / "converted")
    with pytest.raises(MlxMlmError, match="cannot be used as an encoder"):
        mlx_mlm.embed(["The cat sat."], model=folder)
