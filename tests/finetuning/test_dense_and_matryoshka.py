"""Dense modules, Matryoshka training and vectors cut short, against sentence-transformers."""

import json
import os

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import ENCODER
from tests.finetuning.test_embed import ASKED, first_step, write
from tests.support.checkpoints import copy, edit_json, read_tensors, write_tensors
from tests.support.exports import run_onnx
from tests.support.runs import Job, assert_same_weights
from tests.support.sentences import TEXTS, assert_same_vectors, make_embedder, their_vectors

PAIRS = [(f"{anchor} {number}", f"{positive} {number}") for number, (anchor, positive) in enumerate(ASKED[:12])]
SCORES = [number % 5 / 4 for number in range(len(PAIRS))]


@pytest.fixture(scope="module")
def dense(tiny_of, tmp_path_factory):
    """Two poolings, a module with a projected residual, and a linear one with no bias."""
    torch.manual_seed(0)
    first = {"in_features": 64, "out_features": 24, "use_residual": True}
    second = {"in_features": 24, "out_features": 16, "bias": False, "activation_function": None}
    return make_embedder(tiny_of("gte"), tmp_path_factory.mktemp("dense"), ["cls", "mean"], first, second, "Normalize")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("pairs")
    scored = [{"sentence1": a, "sentence2": b, "score": score} for (a, b), score in zip(PAIRS, SCORES, strict=True)]
    pairs = [{"anchor": anchor, "positive": positive} for anchor, positive in PAIRS]
    return {"pairs": write(root / "pairs.jsonl", pairs), "scored": write(root / "scored.jsonl", scored)}


@pytest.fixture
def job(dense, files, tmp_path):
    return Job(dense, files["pairs"], tmp_path, "embed", valid_fraction=0, max_seq_length=None, steps=4)


def test_dense_modules_give_the_librarys_vectors_in_either_layout_and_in_onnx(dense, path, tmp_path):
    expected = assert_same_vectors(dense)
    converted = mlx_mlm.convert(dense, tmp_path / "mlx")
    np.testing.assert_array_equal(mlx_mlm.load(converted).embed(TEXTS), expected)
    np.testing.assert_allclose(their_vectors(mlx_mlm.convert(converted, tmp_path / "hf", to="hf")), expected, atol=2e-5)
    np.testing.assert_allclose(mlx_mlm.embed(TEXTS, model=dense, dtype="bfloat16"), expected, atol=0.05)
    np.testing.assert_allclose(mlx_mlm.embed(TEXTS, model=dense, quantize=8), expected, atol=0.05)
    assert mlx_mlm.export(dense, tmp_path / "onnx", to="onnx").checked
    inputs = SentenceTransformer(str(dense), device="cpu").preprocess(TEXTS)
    np.testing.assert_allclose(run_onnx(tmp_path / "onnx", inputs)["sentence_embedding"], expected, atol=2e-5)


def test_every_activation_is_followed_and_older_weights_are_read(tiny_bert, tmp_path):
    kinds = (torch.nn.Sigmoid, torch.nn.GELU, torch.nn.SiLU, torch.nn.ReLU)
    sizes = {"in_features": 32, "out_features": 32, "use_residual": True}
    folder = make_embedder(
        tiny_bert, tmp_path / "model", "mean", *(sizes | {"activation_function": k()} for k in kinds)
    )
    torch.save(read_tensors(folder / "2_Dense"), folder / "2_Dense/pytorch_model.bin")
    (folder / "2_Dense/model.safetensors").unlink()
    assert_same_vectors(folder)
    assert mlx_mlm.export(folder, tmp_path / "onnx", to="onnx").checked


def test_the_pickle_of_a_module_is_never_executed(dense, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = copy(dense, tmp_path / "model")
    (folder / "3_Dense/model.safetensors").unlink()
    torch.save({"linear.weight": MakesFolder()}, folder / "3_Dense/pytorch_model.bin")
    with pytest.raises(MlxMlmError, match="mkdir' to be run"):
        mlx_mlm.load(folder).embed(TEXTS)
    with pytest.raises(MlxMlmError, match="mkdir' to be run"):
        mlx_mlm.merge(folder, folder, output=tmp_path / "merged")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation_function": "os.system"}, 'activation_function of 3_Dense is "os.system"'),
        ({"in_features": 32}, "3_Dense .* takes 32 numbers, and what comes before it gives 24"),
        ({"out_features": None}, "out_features of 3_Dense is null"),
        ({"out_features": 8}, "does not fit the config.json beside it, in 'linear.weight'"),
        ({"bias": True}, "in 'linear.bias'"),
        ({"module_input_name": "token_embeddings"}, "module_input_name"),
        (None, "lacks 3_Dense/model.safetensors"),
    ],
)
def test_a_faulty_module_is_refused_by_name(dense, changes, message, tmp_path):
    place = copy(dense, tmp_path / "model") / "3_Dense"
    edit_json(place / "config.json", **changes) if changes else (place / "model.safetensors").unlink()
    with pytest.raises(MlxMlmError, match=message):
        mlx_mlm.embed(TEXTS, model=place.parent)


def test_flags_that_do_not_fit_the_vectors_are_refused(dense, job):
    with pytest.raises(MlxMlmError, match=r"reads the poolings cls and mean\. Leave out --pooling"):
        mlx_mlm.embed(TEXTS, model=dense, pooling="mean")
    with pytest.raises(MlxMlmError, match="--truncate-dim is 17, and the vectors have 16"):
        mlx_mlm.embed(TEXTS, model=dense, truncate_dim=17)
    with pytest.raises(MlxMlmError, match="--matryoshka has the width 32, and the vectors have 16"):
        job(matryoshka="8,32")
    with pytest.raises(MlxMlmError, match="--matryoshka cannot be '8,0'"):
        job(matryoshka="8,0")


def test_vectors_are_cut_as_the_library_cuts_them(dense):
    assert assert_same_vectors(dense, truncate_dim=5).shape == (len(TEXTS), 5)
    expected = their_vectors(dense, truncate_dim=5, normalize_embeddings=True)
    np.testing.assert_allclose(mlx_mlm.embed(TEXTS, model=dense, truncate_dim=5, normalize=True), expected, atol=2e-5)


def test_a_run_says_that_its_shorter_vectors_are_not_of_length_1(job, caplog):
    output = job(truncate_dim=5, normalize=True, steps=1).output
    assert "--normalize" in caplog.text
    assert np.linalg.norm(assert_same_vectors(output), axis=1).max() < 0.99
    np.testing.assert_allclose(np.linalg.norm(mlx_mlm.embed(TEXTS, model=output, normalize=True), axis=1), 1, 1e-5)


@pytest.mark.parametrize(
    ("data", "loss"), [("pairs", losses.MultipleNegativesRankingLoss), ("scored", losses.CosineSimilarityLoss)]
)
def test_a_split_step_has_the_librarys_matryoshka_loss_and_gradients(dense, job, files, data, loss, path):
    model = SentenceTransformer(str(dense), device="cpu").eval()
    features = [model.preprocess(list(texts)) for texts in zip(*PAIRS, strict=True)]
    expected = losses.MatryoshkaLoss(model, loss(model), [16, 8, 3], [1 / 3] * 3)(features, torch.tensor(SCORES))
    expected.backward()
    _, found, gradients = first_step(job, data=files[data], matryoshka=[3, 16, 8], micro_batch_size=6, dropout=0.0)
    assert found == pytest.approx(expected.item(), rel=1e-4)
    assert len(gradients) == sum(each.grad is not None for each in model.parameters())
    for name, gradient in gradients.items():
        if name.startswith("dense."):
            theirs = model[2 + int(name[6])].get_parameter(name[8:])
        else:
            theirs = model[0].auto_model.get_parameter(FAMILIES["gte"].hf_name(name, ENCODER))
        np.testing.assert_allclose(gradient, theirs.grad, atol=1e-4, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_dense_modules_are_trained_resumed_and_written(dense, job, lora_rank):
    options = {"save_every": 2, "matryoshka": "4", "lora_rank": lora_rank}
    whole = job("whole", **options).output
    resumed = job.halted(3, "broken", **options)
    mlx_mlm.finetune("embed", output=resumed, resume=True)
    for place in ("", "2_Dense", "3_Dense"):
        assert_same_weights(whole / place, resumed / place)
    before, after = (read_tensors(folder / "3_Dense")["linear.weight"] for folder in (dense, whole))
    assert (after - before).abs().max() > 1e-3
    assert_same_vectors(whole)


def test_merging_takes_the_mean_of_dense_modules_that_were_written_by_either_library(dense, job, tmp_path):
    trained = job().output
    expected = copy(trained, tmp_path / "expected")
    for place in ("", "2_Dense", "3_Dense"):
        a, b = read_tensors(dense / place), read_tensors(trained / place)
        write_tensors(expected / place, {name: (a[name] + b[name]) / 2 for name in b})
    merged = mlx_mlm.merge(dense, trained, output=tmp_path / "merged").output
    np.testing.assert_allclose(their_vectors(merged), their_vectors(expected), atol=1e-5)


@pytest.mark.usefixtures("in_float32")
@pytest.mark.parametrize(("data", "metric"), [("pairs", "mrr"), ("scored", "spearman")])
def test_a_run_and_eval_measure_the_shorter_vectors(job, files, data, metric):
    result = job(data=files[data], valid_data=files[data], valid_fraction=None, matryoshka="3")
    first, second = (
        their_vectors(result.output, list(texts), truncate_dim=3, normalize_embeddings=True)
        for texts in zip(*PAIRS, strict=True)
    )
    cosines = first @ second.T
    expected = {
        "mrr": np.mean(1 / (cosines >= cosines.diagonal()[:, None]).sum(axis=1)),
        "spearman": spearmanr(cosines.diagonal(), SCORES).statistic,
    }[metric]
    assert result.after[f"{metric}_3"] == pytest.approx(expected) != result.after[metric]
    flags = ["eval", "--model", str(result.output), "--data", str(files[data]), "--truncate-dim", "3", "--json"]
    assert json.loads(CliRunner().invoke(main, flags).stdout)[metric] == pytest.approx(expected)
