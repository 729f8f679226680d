"""What MobileBERT has that other families lack. The tests that run over every family cover the rest."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.ops.layout import Layout
from mlx_mlm.pretrained.loading import load, load_for, named_parameters
from mlx_mlm.pretrained.saving import convert
from mlx_mlm.tasks.scratch import preset_config
from tests.support import objectives as shared
from tests.support.checkpoints import IDS
from tests.support.exports import TEXTS, run_onnx, with_head
from tests.support.gradients import assert_same_logits_and_gradients
from tests.support.runs import Job, weights
from tests.support.tiny import make_tiny

OTHER_OPTIONS = {"trigram_input": False, "normalization_type": "layer_norm", "num_feedforward_networks": 1}
OTHER_OPTIONS |= {"tie_word_embeddings": False, "hidden_act": "gelu"}


@pytest.fixture
def mobile(tiny_of):
    return tiny_of("mobilebert")


@pytest.fixture
def job(mobile, corpus, tmp_path):
    return Job(mobile, corpus, tmp_path, steps=2, valid_fraction=0.02, report_examples=0)


@pytest.mark.parametrize("options", [{"num_feedforward_networks": 4}, OTHER_OPTIONS])
def test_packed_documents_get_the_logits_and_gradients_that_they_have_alone(options, path, tmp_path):
    folder = make_tiny("mobilebert", tmp_path, **options)
    ids = np.random.default_rng(0).integers(5, 100, (3, 11))
    assert_same_logits_and_gradients(load(folder, training=True), shared.in_transformers(folder), ids)


def test_a_token_that_was_deleted_is_no_neighbour(mobile):
    ids, positions = np.array([[7, 8, 9, 10, 11]]), np.array([[0, 1, 3, 4, 5]])
    inputs = Inputs.of(ids)._replace(layout=Layout.of(np.zeros_like(ids)).with_positions(positions))
    theirs = shared.in_transformers(mobile).mobilebert.embeddings
    with torch.no_grad():
        parts = [
            theirs(torch.tensor(ids[:, part]), position_ids=torch.tensor(positions[:, part]))[0]
            for part in (slice(2), slice(2, 5))
        ]
    np.testing.assert_allclose(load(mobile).model.embeddings(inputs), torch.cat(parts), atol=1e-5)


def test_the_base_size_from_scratch_is_the_published_shape():
    ours, theirs = preset_config("base", "mobilebert", 512), transformers.MobileBertConfig()
    assert vars(ours) == {name: getattr(theirs, name) for name in vars(ours)}


def test_a_checkpoint_like_the_published_one_is_trained_with_both_heads_and_converted_both_ways(job, mobile, tmp_path):
    """It is a MobileBertForPreTraining in pytorch_model.bin, and its pooler has no layer."""
    source = shutil.copytree(mobile, tmp_path / "source")
    theirs = transformers.MobileBertForPreTraining.from_pretrained(mobile, classifier_activation=False).eval()
    theirs.save_pretrained(source)
    (source / "model.safetensors").unlink()
    torch.save(theirs.state_dict(), source / "pytorch_model.bin")
    back = convert(convert(source, tmp_path / "mlx", to="mlx"), tmp_path / "hf", to="hf")
    for name, value in shared.in_transformers(back, "AutoModelForPreTraining").state_dict().items():
        assert torch.equal(value, theirs.state_dict()[name]), name

    pairs = tmp_path / "pairs.txt"
    pairs.write_text("\n".join(f"It is {n}. We eat {n}. I eat it." for n in range(40)))
    result = job(model=source, data=pairs, sentence_task="nsp", valid_fraction=0, deduplicate=False).output
    model = load_for(result, "masked-lm with sentences").model
    with torch.no_grad():
        expected = shared.in_transformers(result, "AutoModelForPreTraining")(torch.tensor(IDS)).seq_relationship_logits
    np.testing.assert_allclose(model.classifier(model(Inputs.of(IDS))[:: IDS.shape[1]]), expected, atol=1e-4)


@pytest.mark.parametrize("head", ["classifier", "tagger", "qa"])
def test_an_export_gives_padded_texts_the_results_that_they_have_alone(mobile, head, tmp_path):
    cut = {"truncation": True, "max_length": 60}
    reference = with_head(mobile, head, tmp_path / "model", classifier_activation=False)
    reference.get_input_embeddings().weight.data[0] = 1  # The published model's padding has no row of zeros.
    reference.save_pretrained(tmp_path / "model")
    mlx_mlm.export(tmp_path / "model", tmp_path / "export", to="onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(mobile)
    ours = next(iter(run_onnx(tmp_path / "export", tokenizer(TEXTS, padding=True, **cut)).values()))
    for text, row in zip(TEXTS, ours, strict=True):
        expected = reference(**tokenizer(text, return_tensors="pt", **cut))[0][0].detach()
        np.testing.assert_allclose(row[: len(expected)], expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"objective": "spanbert"}, "AutoModelForMaskedLM"),
        ({"objective": "mae-lm"}, "AutoModel"),
        ({"objective": "electra"}, "AutoModelForTokenClassification"),
        ({"objective": "electra", "generator_size": 0.25}, "AutoModelForTokenClassification"),
        ({"model": None, "student_layers": 1, "hidden_weight": 1}, "AutoModelForMaskedLM"),
    ],
)
def test_other_objectives_give_models_that_transformers_runs(job, mobile, options, kind):
    result = job(teacher=mobile if "student_layers" in options else None, **options).output
    shared.assert_loads_in_transformers(result, kind, **{"add_pooling_layer": False} if kind == "AutoModel" else {})
    if options.get("objective") == "electra":
        shared.assert_loads_in_transformers(result / "generator")


def test_lora_on_a_quantised_model_adapts_every_mlp(job, tmp_path):
    sizes = {"hidden_size": 64, "embedding_size": 32, "intra_bottleneck_size": 64, "intermediate_size": 64}
    model = make_tiny("mobilebert", tmp_path / "wide", **sizes)
    result = job(model=model, lora_rank=2, lora_targets="mlp", quantize=8).output
    targets = json.loads((result / "adapter" / "adapter_config.json").read_text())["target_modules"]
    theirs = [name for name, _ in shared.in_transformers(result).named_modules()]
    assert targets == sorted(
        name for name in theirs if name.endswith(("intermediate.dense", "output.dense")) and "attention" not in name
    )
    shared.assert_loads_in_transformers(result)
    rounded = load(convert(model, tmp_path / "8bit", quantize=8)).model
    exact = np.array(load(model).model.logits(Inputs.of(IDS)))
    assert named_parameters(rounded).keys() >= {"layers.0.mlps.0.mlp_out.scales", "layers.0.query.scales"}
    assert 0 < np.abs(np.array(rounded.logits(Inputs.of(IDS))) - exact).max() < 0.05 * np.abs(exact).max()


def test_a_new_word_gets_the_mean_of_its_pieces_in_both_parts_of_the_output_matrix(mobile, tmp_path):
    (tmp_path / "text.txt").write_text("It is zq.\n")
    folder = mlx_mlm.extend_tokenizer(tmp_path / "text.txt", model=mobile, output=tmp_path / "more", min_count=1).output
    pieces = transformers.AutoTokenizer.from_pretrained(mobile)("zq", add_special_tokens=False).input_ids
    logits = shared.in_transformers(folder)(torch.tensor(IDS)).logits.detach()
    assert logits.shape[2] == len(weights(mobile)["cls.predictions.bias"]) + 1
    np.testing.assert_allclose(logits[..., -1], logits[..., pieces].mean(2), atol=1e-5)


@pytest.mark.pretend_gpu
def test_a_resumed_run_ends_as_an_unbroken_one(job):
    shared.assert_resumes_exactly(job)


def test_micro_batches_change_nothing(job):
    shared.assert_micro_batches_change_nothing(job, dropout=0.1)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_bottleneck", False),
        ("use_bottleneck_attention", True),
        ("key_query_shared_bottleneck", False),
        ("normalization_type", "rms"),
        ("embedding_size", 32),
        ("num_attention_heads", 32),
    ],
)
def test_a_config_that_would_be_misread_is_refused_by_its_key(mobile, key, value, tmp_path):
    path = shutil.copytree(mobile, tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    with pytest.raises(MlxMlmError, match=f"{key} is"):
        load(path.parent)


@pytest.mark.parametrize(("to", "reason"), [("coreml", "float16"), ("gguf", "llama.cpp has no mobilebert")])
def test_formats_that_cannot_hold_it_say_why(mobile, to, reason, tmp_path):
    pytest.importorskip({"coreml": "coremltools", "gguf": "gguf"}[to])
    with pytest.raises(MlxMlmError, match=reason):
        mlx_mlm.export(mobile, tmp_path / "export", to=to)


def test_two_machines_take_the_steps_of_one(job):
    shared.assert_machines_change_nothing(job)
