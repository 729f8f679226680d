"""T5 against transformers, and its files."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
import transformers
from mlx.utils import tree_flatten

import mlx_mlm
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.hashing import mix
from mlx_mlm.data.packing import Rows
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.t5 import CachedDecoder, buckets
from mlx_mlm.objectives.base import Draw
from mlx_mlm.objectives.span_corruption import SpanCorruption
from mlx_mlm.ops.linear import linear
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.hub import find_model
from mlx_mlm.pretrained.loading import load
from mlx_mlm.pretrained.tokenizer_files import read_tokenizer
from tests.support.checkpoints import assert_same_parameters, copy, edit_json
from tests.support.t5 import VERSIONS, documents_of, make_t5, their_output, their_t5

SIZES = [[61, 9, 2, 28], [5], [], [100]]  # of the documents in each row of 100
DRAW = Draw(3, np.zeros((len(SIZES), 1), int))
TEXTS = ["Naïve ﬁsh  cost 3½ €, <extra_id_0> and <extra_id_99>.", "Привет\tthere"]


@pytest.fixture(scope="module", params=VERSIONS)
def t5(request, tmp_path_factory):
    return make_t5(tmp_path_factory.mktemp("t5"), request.param)


def packed():
    documents, ids = np.full((len(SIZES), 100), -1), np.random.default_rng(0).integers(3, 150, (len(SIZES), 100))
    for row, sizes in enumerate(SIZES):
        documents[row, : sum(sizes)] = np.repeat(np.arange(len(sizes)), sizes)
        ids[row, np.cumsum(sizes, dtype=int) - 1] = 1
    return Rows(ids.astype(np.int32), documents, mix(np.arange(ids.size).reshape(ids.shape)))


def case(folder):
    """Our objective and batch, and the pairs in it. The rate is high so that targets outgrow the farthest bucket."""
    pretrained = load(folder, dropout=0.0)
    objective = SpanCorruption(pretrained.model, pretrained.tokenizer, rates=(0.4, 0.4))
    pairs = list(zip(*map(documents_of, objective.corrupted(packed(), DRAW)), strict=True))
    return objective, objective.batch(packed(), DRAW), pairs


def our_logits(folder):
    objective, batch, _ = case(folder)
    logits = linear(objective.encoder.decoded(batch.arrays.pairs), *objective.encoder.vocabulary())
    return np.array(logits)[: batch.counts["written"]]


def check_logits(folder, theirs=None, tolerance=2e-4):
    reference = their_t5(theirs or folder)
    with torch.no_grad():
        expected = np.concatenate([their_output(reference, *pair).logits[0] for pair in case(folder)[2]])
    np.testing.assert_allclose(our_logits(folder), expected, atol=tolerance)


def check_gradients(folder, checkpointing=False):
    (objective, batch, pairs), reference = case(folder), their_t5(folder)
    expected = sum(their_output(reference, source, target).loss * len(target) for source, target in pairs)
    expected.backward()
    model, theirs = objective.encoder, dict(reference.named_parameters())
    model.checkpointing = checkpointing
    loss, gradients = nn.value_and_grad(model, lambda: objective.sums(batch.arrays, training=True)["written"])()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    ours = {FAMILIES["t5"].hf_name(name): np.array(value) for name, value in tree_flatten(gradients)}
    assert ours.keys() == theirs.keys()
    for name, gradient in ours.items():
        assert np.linalg.norm(gradient - theirs[name].grad.numpy()) < 2e-3 * theirs[name].grad.norm().item(), name


def test_packed_pairs_score_as_they_do_alone_in_transformers(t5, path):
    check_logits(t5)


def test_the_loss_and_every_gradient_are_those_of_transformers(t5, path):
    check_gradients(t5, checkpointing=path == "reference")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("count", "farthest"), [(32, 128), (12, 20), (64, 256), (33, 100), (4, 3)])
def test_distances_fall_in_the_buckets_of_transformers(count, farthest, causal):
    theirs = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket
    expected = theirs(torch.arange(-600, 601), not causal, count, farthest)
    ours = buckets(farthest, count, farthest, causal=causal)
    assert np.pad(ours, 600 - farthest, mode="edge").tolist() == expected.tolist()


def test_writing_a_token_at_a_time_gives_the_logits_of_transformers(t5, path):
    model, reference, source = load(t5).model, their_t5(t5), [7, 30, 9, 1]
    writer = CachedDecoder(model, model(Inputs.of(np.array([source]))))
    for runs in ([(), (5,)], [(5, 6), (8,), (5, 7), (9, 9, 9)], [(9, 9, 9, 4), (5, 6, 3), (5, 4)]):
        expected = [their_output(reference, source, [*run, 1]).logits[0, -1].detach() for run in runs]
        np.testing.assert_allclose(linear(writer.features(runs), *model.vocabulary()), np.stack(expected), atol=2e-4)


def test_converting_there_and_back_changes_nothing(t5, tmp_path):
    back = mlx_mlm.convert(mlx_mlm.convert(t5, tmp_path / "mlx"), tmp_path / "hf", to="hf")
    assert_same_parameters(load(back), load(t5))
    check_logits(t5, theirs=back)
    expected = transformers.AutoTokenizer.from_pretrained(t5)(TEXTS).input_ids
    assert transformers.AutoTokenizer.from_pretrained(back)(TEXTS).input_ids == expected


def test_a_model_that_transformers_5_saved_again_is_the_same(t5, tmp_path):
    their_t5(t5).save_pretrained(copy(t5, tmp_path / "again"))
    np.testing.assert_array_equal(our_logits(tmp_path / "again"), our_logits(t5))


def test_a_quantised_model_computes_what_its_export_does_in_transformers(t5, tmp_path):
    small = mlx_mlm.convert(t5, tmp_path / "small", quantize=8)
    model = load(small).model
    assert model.decoder_layers[0].cross_key.weight.dtype == model.layers[0].mlp_out.weight.dtype == mx.uint32
    check_logits(small, theirs=mlx_mlm.convert(small, tmp_path / "hf", to="hf"), tolerance=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        {"feed_forward_proj": "gated-tanh"},
        {"relative_attention_num_buckets": 2},
        {"relative_attention_max_distance": 6},
        {"decoder_start_token_id": 10**6},
        {"num_decoder_layers": "six"},
    ],
)
def test_an_impossible_config_is_refused_by_its_key(t5, change, tmp_path):
    edit_json(copy(t5, tmp_path / "bad") / "config.json", **change)
    with pytest.raises(MlxMlmError, match=f"{next(iter(change))} is"):
        load(tmp_path / "bad")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_published_models_match_transformers(name):
    check_logits(find_model(name), tolerance=5e-3)
    check_gradients(find_model(name))


@pytest.mark.hub
def test_spiece_model_alone_gives_the_ids_of_transformers(tmp_path):
    from huggingface_hub import hf_hub_download

    (tmp_path / "spiece.model").symlink_to(hf_hub_download("google-t5/t5-small", "spiece.model"))
    backend = read_tokenizer(tmp_path, "t5")[0].backend
    expected = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")(TEXTS).input_ids
    assert [backend.encode(text).ids for text in TEXTS] == expected
