"""LoRA and frozen layers, against PEFT and transformers."""

import io
import logging
import re
import shutil
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten
from safetensors.numpy import load_file

from mlx_mlm import MlxMlmError, convert
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.objectives.mlm import MaskedLanguageModelling
from mlx_mlm.ops import dispatch
from mlx_mlm.ops.masked_loss import Targets
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.loading import load
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training.adapters import adapted, save_result, save_snapshot
from mlx_mlm.training.step import Stepper
from tests.support.checkpoints import IDS, copy, our_logits, read_json, read_tensors, their_logits, write_tensors
from tests.support.runs import Job, assert_same_weights, checkpoints, column, weights
from tests.support.tiny import make_tiny


@pytest.fixture
def job(tiny_modernbert, corpus, tmp_path):
    return Job(tiny_modernbert, corpus, tmp_path, lora_rank=4, learning_rate=1e-2, valid_fraction=0)


def with_peft(run):
    import peft
    import transformers

    base = read_json(run / "adapter" / "adapter_config.json")["base_model_name_or_path"]
    model = transformers.AutoModelForMaskedLM.from_pretrained(base)
    return peft.PeftModel.from_pretrained(model, run / "adapter", is_trainable=True).eval()


def logits_of(model):
    import torch

    return model(input_ids=torch.tensor(IDS)).logits


def last_checkpoint(run):
    return run / "checkpoints" / f"step-{checkpoints(run)[-1]:07}"


def assert_all_agree(run):
    """The merged folder in transformers, the adapter in PEFT, and the unmerged checkpoint here."""
    merged, adapter = their_logits(run), with_peft(run)
    np.testing.assert_allclose(logits_of(adapter).detach(), merged, atol=1e-4)
    np.testing.assert_allclose(our_logits(load(last_checkpoint(run))), merged, atol=1e-4)
    with adapter.disable_adapter():
        assert np.abs(logits_of(adapter).detach().numpy() - merged).max() > 0.05


def changed(first, second):
    before, after = weights(first), weights(second)
    return {name for name in before if not np.array_equal(before[name], after[name])}


def saved_state(run):
    return load_file(last_checkpoint(run) / "optimizer.safetensors")


@pytest.mark.parametrize(
    ("family", "bits"),
    [("modernbert", None), ("modernbert", 4), ("bert", 8), ("distilbert", None), ("roberta", None), ("deberta-v2", 8)],
)
def test_logits_and_gradients_are_peft_s(tiny_of, family, bits, path, tmp_path):
    import torch

    tiny = tiny_of(family)
    options = {"lora_rank": 3, "lora_alpha": 4.5, "lora_targets": "attention, mlp,head", "quantize": bits}
    settings = TrainSettings(model=tiny, data="unread", **options)
    pretrained = adapted(load(tiny, training=True), settings)
    model, random = pretrained.model, np.random.default_rng(0)
    if not bits:
        np.testing.assert_allclose(our_logits(pretrained), their_logits(tiny), atol=1e-4)
    trained = tree_flatten(model.trainable_parameters())
    model.update(tree_unflatten([(name, mx.array(0.1 * random.normal(size=x.shape))) for name, x in trained]))
    save_result(pretrained, tmp_path, tmp_path, settings)

    selected = random.random(IDS.shape) < 0.3
    theirs = with_peft(tmp_path)
    expected = logits_of(theirs)
    np.testing.assert_allclose(our_logits(pretrained), expected.detach(), atol=1e-4)
    np.testing.assert_allclose(their_logits(tmp_path), expected.detach(), atol=1e-4)
    expected[torch.tensor(selected)].square().mean().backward()
    wanted = {name: value.grad for name, value in theirs.named_parameters() if value.requires_grad}

    def loss(parameters):
        model.update(parameters)
        return model.logits(Inputs.of(IDS, selected=selected)).square().mean()

    for name, gradient in tree_flatten(mx.grad(loss)(model.trainable_parameters())):
        module = FAMILIES[model.config.model_type].hf_name(name).rpartition(".")[0]
        their_name = f"base_model.model.{module}.lora_{name[-1].upper()}.default.weight"
        np.testing.assert_allclose(gradient, wanted.pop(their_name), rtol=1e-3, atol=1e-5)
    assert not wanted


def test_a_run_learns_and_changes_only_the_adapted_matrices(job, tiny_modernbert):
    import peft
    import transformers

    result = job(steps=12, valid_fraction=None, lora_targets=["qkv", "mlp"], freeze_layers=2)
    run = result.output
    assert result.after["loss"] < result.before["loss"] - 0.05
    assert_all_agree(run)
    parts = ("attn.Wqkv", "mlp.Wi", "mlp.Wo")
    assert changed(tiny_modernbert, run) == {f"model.layers.{i}.{part}.weight" for i in (2, 3) for part in parts}
    assert Counter(name.rpartition(".")[2] for name in saved_state(run)) == {"lora_a": 12, "lora_b": 12}
    assert sorted(path.name for path in (run / "adapter").iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    assert not (run / "adapter_config.json").exists()
    for loader in (peft.AutoPeftModel, transformers.AutoModelForMaskedLM):
        loaded = loader.from_pretrained(str(run / "adapter"))
        np.testing.assert_allclose(logits_of(loaded).detach(), their_logits(run), atol=1e-4)


@pytest.mark.parametrize(("options", "base"), [({}, "base"), ({"quantize": 8}, "run/adapter/base")])
def test_an_adapter_names_its_base_so_that_any_working_folder_finds_it(
    job, tiny_modernbert, tmp_path, monkeypatch, options, base
):
    copy(tiny_modernbert, tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    job(model="base", output="run", steps=1, **options)
    named = read_json(tmp_path / "run/adapter/adapter_config.json")["base_model_name_or_path"]
    assert named == str((tmp_path / base).resolve())


def test_quantising_first_or_at_the_start_is_the_same_run(job, tiny_modernbert, tmp_path):
    small = convert(tiny_modernbert, tmp_path / "small", quantize=4)
    first, second = job("first", model=small).output, job("second", quantize=4).output
    assert_same_weights(first, second)
    assert_same_weights(second / "adapter" / "base", convert(small, tmp_path / "back", to="hf"))
    assert weights(last_checkpoint(first))["layers.0.qkv.weight"].dtype == np.uint32
    assert_all_agree(first)
    assert_all_agree(second)


@pytest.mark.parametrize("tied", [True, False])
def test_a_new_head_is_trained_and_travels_with_the_adapter(job, tmp_path, tied):
    encoder = make_tiny("bert", tmp_path / "encoder", tie_word_embeddings=tied)
    write_tensors(encoder, {name: t for name, t in read_tensors(encoder).items() if not name.startswith("cls.")})
    options = {"model": encoder, "quantize": None if tied else 8, "save_every": 2}
    whole = job("whole", **options).output
    job.halted(5, **options)
    run = job(resume=True, **options).output
    assert_same_weights(run, whole)
    assert_all_agree(run)
    assert {"mean.head.dense.weight", "mean.head.norm.bias"} < saved_state(run).keys()
    assert ("mean.head.decoder.weight" in saved_state(run)) == ("mean.head.bias" in saved_state(run)) == (not tied)


@pytest.mark.parametrize("options", [{}, {"quantize": 8, "dropout": 0.1}, {"lora_rank": None, "freeze_layers": 1}])
@pytest.mark.pretend_gpu
def test_a_resumed_run_ends_bit_for_bit_as_an_unbroken_one(job, tiny_modernbert, tmp_path, options):
    options = options | {"model": copy(tiny_modernbert, tmp_path / "base"), "save_every": 2}
    whole = job("whole", **options).output
    job.halted(5, **options)
    shutil.rmtree(options["model"])
    run = job(resume=True, **options).output
    assert_same_weights(run, whole)
    assert (run / "adapter" / "base").exists() == ("quantize" in options)


@pytest.mark.parametrize(("option", "tolerance"), [({"grad_checkpoint": True}, 1e-4), ({"dtype": "bf16"}, 0.05)])
def test_checkpointing_and_half_precision_follow_the_same_curve(job, option, tolerance):
    plain, other = job("plain", quantize=8).output, job("other", quantize=8, **option).output
    for key in ("loss", "grad_norm"):
        assert column(other, key) == pytest.approx(column(plain, key), rel=tolerance)


def test_the_best_adapter_is_kept(job, monkeypatch):
    step = Stepper.__call__
    # The last two steps climb the loss.
    monkeypatch.setattr(Stepper, "__call__", lambda *a: step(*a[:2], 0.02 if a[3].step < 2 else -0.1, a[3]))
    result = job(steps=4, eval_every=2, valid_fraction=None, keep_best=True)
    assert 0 < result.result_step < result.steps
    best = our_logits(load(result.output / "checkpoints" / f"step-{result.result_step:07}"))
    np.testing.assert_allclose(their_logits(result.output), best, atol=1e-3)
    np.testing.assert_allclose(logits_of(with_peft(result.output)).detach(), best, atol=1e-3)


def test_a_checkpoint_converts_and_trains_on_as_the_adapted_model(job, tmp_path):
    run = job(quantize=8).output
    assert_same_weights(convert(last_checkpoint(run), tmp_path / "hf", to="hf"), run)
    np.testing.assert_allclose(
        our_logits(load(convert(last_checkpoint(run), tmp_path / "mlx"))), their_logits(run), atol=1e-4
    )
    assert_same_weights(job("on", model=last_checkpoint(run)).output, job("merged", model=run).output)
    assert_all_agree(tmp_path / "on")
    job(lora_rank=None, overwrite=True)
    assert not (run / "adapter").exists()


@pytest.mark.parametrize(
    ("lost", "message"),
    [("lora_scale", "no number for lora_scale"), ("layers.0.qkv.lora_a", "no place"), ("layers.0.qkv.lora_b", "lacks")],
)
def test_a_checkpoint_never_loads_without_its_adapters(tiny_modernbert, tmp_path, lost, message):
    settings = TrainSettings(model=tiny_modernbert, data="unread", lora_rank=2)
    save_snapshot(adapted(load(tiny_modernbert, training=True), settings), tmp_path / "whole")
    tensors, metadata = mx.load(str(tmp_path / "whole" / "model.safetensors"), return_metadata=True)
    (tensors if lost in tensors else metadata).pop(lost)
    mx.save_safetensors(str(copy(tmp_path / "whole", tmp_path / "spoilt") / "model.safetensors"), tensors, metadata)
    with pytest.raises(MlxMlmError, match=message):
        load(tmp_path / "spoilt")


def test_full_training_dequantises_and_says_so(job, tiny_modernbert, tmp_path, caplog):
    small = convert(tiny_modernbert, tmp_path / "small", quantize=4)
    with caplog.at_level(logging.INFO, "mlx_mlm"):
        run = job(model=small, lora_rank=None).output
    assert "dequantised" in caplog.text
    assert_same_weights(run, job("plain", model=convert(small, tmp_path / "back", to="hf"), lora_rank=None).output)


@pytest.mark.parametrize(
    ("options", "frozen"),
    [
        ({"freeze_embeddings": True}, ("model.embeddings.", "decoder.bias")),
        ({"freeze_layers": 2}, ("model.embeddings.", "decoder.bias", "model.layers.0.", "model.layers.1.")),
    ],
)
def test_frozen_weights_stay_and_have_no_optimizer_state(job, tiny_modernbert, options, frozen):
    run = job(lora_rank=None, **options).output
    trained = {name for name in weights(run) if not name.startswith(frozen)}
    assert changed(tiny_modernbert, run) == trained
    assert len(saved_state(run)) == 2 * len(trained)


@pytest.mark.skipif(dispatch.backend() != "native", reason="it counts the native kernels of a step")
@pytest.mark.parametrize("lora_rank", [None, 4])
def test_frozen_parts_cost_no_gradient_work(tiny_modernbert, lora_rank):
    settings = TrainSettings(model=tiny_modernbert, data="unread", lora_rank=lora_rank, freeze_layers=3)
    pretrained = adapted(load(tiny_modernbert, training=True), settings)
    model = pretrained.model
    arrays = Inputs.of(IDS), Targets(mx.array(IDS.reshape(-1)), mx.ones(IDS.size))

    def loss(parameters):
        model.update(parameters)
        return MaskedLanguageModelling(model, pretrained.tokenizer).sums(arrays, training=True)["mlm"]

    graph = io.StringIO()
    mx.export_to_dot(graph, *dict(tree_flatten(mx.grad(loss)(model.trainable_parameters()))).values())
    kernels = Counter(re.findall(r'label ="(\w+)"', graph.getvalue()))
    # A second pass of the loss is what the output matrix or its bias would cost.
    expected = {"attention": 4, "attention_backward": 1, "masked_loss": 1, "gather_backward": 0}
    assert {name: kernels[name] for name in expected} == expected
    assert not model.decoder.trainable_parameters()


def test_distilbert_s_sinusoidal_table_is_trained_exactly_if_transformers_trains_it(tmp_path):
    import transformers

    folder = make_tiny("distilbert", tmp_path, sinusoidal_pos_embds=True)
    table = transformers.AutoModelForMaskedLM.from_pretrained(folder).distilbert.embeddings.position_embeddings
    model = adapted(load(folder, training=True), TrainSettings(model=folder, data="unread")).model
    assert bool(model.embeddings.positions.trainable_parameters()) == table.weight.requires_grad


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_rank": None, "quantize": 4}, "--quantize is for LoRA"),
        ({"lora_rank": None, "lora_alpha": 4}, "--lora-alpha is for LoRA"),
        ({"model": None, "from_scratch": "tiny", "vocab_size": 400}, "would freeze the random weights"),
        ({"lora_rank": 33}, "more than the model's width, 32"),
        ({"lora_targets": "query"}, "cannot be 'query' for this model. Choose from attention, mlp, head, qkv,"),
        ({"freeze_layers": 5}, "--freeze-layers is 5, and .* has 4"),
        ({"freeze_layers": 4}, "No layer is left"),
    ],
)
def test_settings_that_do_not_fit_are_refused(job, tmp_path, options, message):
    with pytest.raises(MlxMlmError, match=message):
        job(**options)
    assert not (tmp_path / "run").exists()
