"""TinyBERT's and MiniLM's distillation: the losses against brute force in PyTorch, and whole runs."""

import json

import mlx.core as mx
import numpy as np
import pytest
import torch
from torch.nn import functional

from mlx_mlm import MlxMlmError
from mlx_mlm.ops import pair_loss
from mlx_mlm.ops.dispatch import reference_path
from mlx_mlm.ops.layout import Layout
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import ENCODER
from tests.objectives.packed import DRAW, packed_rows, spans_of
from tests.support import objectives as shared
from tests.support.exports import with_head
from tests.support.runs import Job, weights
from tests.support.steps import gradients, ready
from tests.support.tiny import make_tiny

BOTH = ["tinybert", "minilm"]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Wider and deeper than the tiny BERT, with dropout in its config."""
    return make_tiny("bert", tmp_path_factory.mktemp("teacher"), hidden_size=48, num_hidden_layers=4)


@pytest.fixture
def job(tiny_bert, teacher, corpus, tmp_path):
    return Job(tiny_bert, corpus, tmp_path, teacher=teacher, steps=2, valid_fraction=0.02)


def scores_of(q, k, heads):
    q, k = (x.view(len(x), heads, -1).transpose(0, 1) for x in (q, k))
    return q @ k.mT / q.shape[2] ** 0.5


def squared_error(ours, theirs):
    return (ours - theirs).square().mean(0).sum()


def divergence(ours, theirs):
    return functional.kl_div(ours.log_softmax(2), theirs.log_softmax(2), reduction="batchmean", log_target=True)


def alone(model, ids):
    """A document's hidden states in transformers, and the outputs of every layer for queries, keys and values."""
    found = {"query": [], "key": [], "value": [], "Wqkv": []}
    hooks = [
        module.register_forward_hook(lambda _module, _inputs, output, kind=kind: found[kind].append(output[0]))
        for name, module in model.named_modules()
        if (kind := name.rpartition(".")[2]) in found
    ]
    states = model(torch.tensor(ids)[None], output_hidden_states=True).hidden_states
    for hook in hooks:
        hook.remove()
    layers = [x.chunk(3, 1) for x in found.pop("Wqkv")] or list(zip(*found.values(), strict=True))
    return [x[0] for x in states], layers


def compared(job, student, teacher, **options):
    """Our metrics and gradients on packed and padded rows; and both models' values for each document alone."""
    run = ready(job, model=student, teacher=teacher, dropout=0.0, max_seq_length=48, **options)[0]
    rows = packed_rows(run.pretrained.tokenizer)
    models = shared.in_transformers(student).base_model, shared.in_transformers(teacher).requires_grad_(False)
    documents = [[alone(model, rows.ids[row, part]) for model in models] for row, part in spans_of(rows.documents)]
    assert len(documents) > len(rows)
    return run, *gradients(run, run.objective.batch(rows, DRAW)), models[0], documents


def assert_same_slopes(slopes, student, extras):
    assert len(slopes) == len([*student.parameters(), *extras])
    name_of = FAMILIES[student.config.model_type].hf_name
    for name, slope in slopes.items():
        leaf = (
            extras[name] if name in extras else student.get_parameter(name_of(name.removeprefix("encoder."), ENCODER))
        )
        wanted = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        np.testing.assert_allclose(slope, wanted, atol=1e-5 + 1e-4 * wanted.abs().max().item(), err_msg=name)


@pytest.mark.parametrize("family", ["bert", "mobilebert"])
@pytest.mark.usefixtures("in_float32")
def test_tinybert_on_packed_rows_equals_brute_force_on_each_document(job, teacher, tiny_of, family):
    run, metrics, slopes, student, documents = compared(job, tiny_of(family), teacher, objective="tinybert")
    extras = {
        f"extras.{key}": torch.tensor(np.array(run.objective.extras[key]), requires_grad=True)
        for key in ("weight", "bias")
    }
    sizes = np.array([len(states[0]) for (states, _), _ in documents])
    errors, attention = [0, 0, 0], 0
    for (states, layers), (their_states, their_layers) in documents:
        for depth, x in enumerate(states):
            difference = functional.linear(x, *extras.values()) - their_states[2 * depth]
            errors[depth] += difference.square().mean(1).sum() / sizes.sum()
        for ours, theirs in zip(layers, their_layers[1::2], strict=True):
            attention += squared_error(scores_of(*ours[:2], 4), scores_of(*theirs[:2], 4)) / np.square(sizes).sum()
    expected = {"embedding_loss": errors[0], "hidden_loss": errors[1] + errors[2], "attention_loss": attention}
    expected["loss"] = sum(expected.values())
    expected["loss"].backward()
    assert metrics == pytest.approx({name: value.item() for name, value in expected.items()}, rel=1e-4)
    assert_same_slopes(slopes, student, extras)


@pytest.mark.parametrize(
    ("family", "options", "heads", "layer"),
    [
        ("bert", {}, 4, 3),
        ("mobilebert", {"relation_heads": 8, "teacher_layer": 0}, 8, 0),
        ("modernbert", {"teacher_layer": 1}, 4, 1),
    ],
)
@pytest.mark.usefixtures("in_float32")
def test_minilm_on_packed_rows_equals_brute_force_on_each_document(
    job, teacher, tiny_of, family, options, heads, layer
):
    teacher = tiny_of(family) if family == "modernbert" else teacher
    _, metrics, slopes, student, documents = compared(job, tiny_of(family), teacher, objective="minilm", **options)
    loss = sum(
        divergence(scores_of(ours, ours, heads), scores_of(theirs, theirs, heads))
        for (_, layers), (_, their_layers) in documents
        for ours, theirs in zip(layers[-1], their_layers[layer], strict=True)
    ) / sum(len(states[0]) for (states, _), _ in documents)
    loss.backward()
    assert metrics == pytest.approx({"loss": loss.item()}, rel=1e-4)
    assert_same_slopes(slopes, student, {})


@pytest.mark.parametrize("compare", [squared_error, divergence])
@pytest.mark.parametrize(("sizes", "length", "scores"), [([100, 3, 120, 1, 90, 128], 512, 256), ([40, 9], 50, 30)])
@pytest.mark.usefixtures("path")
def test_blocks_of_windows_and_of_parts_of_rows_add_up_to_the_whole(compare, sizes, length, scores, monkeypatch):
    monkeypatch.setattr(pair_loss, "BLOCK_SCORES", scores)
    documents = np.full((2, length), -1)
    documents[:, : sum(sizes)] = [np.repeat(np.arange(len(sizes)), each) for each in (sizes, sizes[::-1])]
    torch.manual_seed(0)
    ours, theirs = ([3 * torch.randn(documents.size, width) for _ in range(2)] for width in (6, 15))
    arrays, wanted = ([mx.array(x.numpy()) for x in side] for side in (ours, theirs))
    rest = wanted, Layout.of(documents), mx.array(documents.reshape(-1) >= 0), 3
    function = getattr(pair_loss, compare.__name__)
    loss, slopes = mx.value_and_grad(lambda arrays: pair_loss.pair_loss(function, arrays, *rest))(arrays)

    ours, expected = [x.requires_grad_() for x in ours], 0
    for row, part in spans_of(documents):
        expected += compare(*(scores_of(*(x[row * length :][part] for x in side), 3) for side in (ours, theirs)))
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    for slope, x in zip(slopes, ours, strict=True):
        np.testing.assert_allclose(slope, x.grad, atol=1e-4 * x.grad.abs().max().item())


@pytest.mark.parametrize(("objective", "family"), [("tinybert", "albert"), ("minilm", "deberta-v2")])
def test_a_copy_of_the_teacher_has_nothing_to_learn_from_it(job, tiny_of, objective, family):
    run, _, batch = ready(job, objective=objective, model=tiny_of(family), teacher=tiny_of(family), dropout=0.0)
    metrics, slopes = gradients(run, batch)
    assert max(*map(abs, metrics.values()), *(mx.abs(slope).max().item() for slope in slopes.values())) < 1e-6


@pytest.mark.pretend_gpu
@pytest.mark.parametrize("objective", BOTH)
def test_a_run_learns_from_a_classifier_resumes_exactly_and_gives_an_encoder(job, teacher, objective, tmp_path):
    with_head(teacher, "classifier", tmp_path / "classifier")
    result = shared.assert_resumes_exactly(job, objective=objective, teacher=tmp_path / "classifier")
    assert result.after["loss"] < result.before["loss"]
    shared.assert_loads_in_transformers(result.output, "AutoModel", add_pooling_layer=False)
    assert objective in (result.output / "report.html").read_text().lower()


@pytest.mark.parametrize("objective", BOTH)
def test_micro_batches_change_nothing(job, objective):
    shared.assert_micro_batches_change_nothing(job, objective=objective)


def test_two_machines_take_the_steps_of_one(job):
    shared.assert_machines_change_nothing(job, objective="tinybert")


@pytest.mark.parametrize(
    ("objective", "start", "shape"),
    [
        ("tinybert", {"from_scratch": "tiny"}, (2, 4)),  # That size has two heads, and the teacher four.
        ("minilm", {"from_scratch": "tiny"}, (2, 2)),
        ("minilm", {"student_layers": "1,2,3", "lora_rank": 2}, (3, 4)),
    ],
)
def test_a_student_starts_from_scratch_or_from_some_of_the_teachers_layers(job, objective, start, shape):
    output = job(objective=objective, model=None, **start).output
    keys = json.loads((output / "config.json").read_text())
    assert (keys["num_hidden_layers"], keys["num_attention_heads"]) == shape
    shared.assert_loads_in_transformers(output, "AutoModel", add_pooling_layer=False)


def test_the_plan_counts_the_teacher_and_the_scores(job, teacher):
    with reference_path("pair_loss"):  # The native kernel holds almost no scores.
        few, many = (ready(job, objective="minilm", relation_heads=heads)[0].plan.memory for heads in (1, 8))
    assert few["teacher"] == sum(array.nbytes for name, array in weights(teacher).items() if name.startswith("bert."))
    # Both models' scores, for seven more heads of three kinds, in four rows of 32.
    assert many["activations"] - few["activations"] > 2 * 4 * 7 * 3 * 4 * 32 * 32


def test_what_cannot_work_is_refused_before_any_step(job, tiny_of, tmp_path):
    three_heads = make_tiny("bert", tmp_path / "three", hidden_size=24, num_attention_heads=3)
    for objective, options, message in [
        ("minilm", {"teacher": None}, "Name a --teacher"),
        ("minilm", {"relation_heads": 3}, "Choose from 1, 2, 4, 8, 16"),
        ("minilm", {"teacher_layer": 4}, "layers are 0 to 3"),
        ("minilm", {"freeze_layers": 2}, "leaves nothing"),
        ("tinybert", {"freeze_layers": 2}, "leaves nothing"),
        ("minilm", {"mask_rate": 0.2}, "masks nothing"),
        ("minilm", {"label_smoothing": 0.1}, "--label-smoothing"),
        ("minilm", {"temperature": 2}, "--temperature is for --objective mlm"),
        ("minilm", {"teacher": tiny_of("modernbert")}, "another vocabulary"),
        ("tinybert", {"relation_heads": 4}, "--relation-heads is for --objective minilm"),
        ("tinybert", {"teacher": three_heads}, "has 4 heads and the teacher 3"),
        ("tinybert", {"teacher": three_heads, "model": None, "from_scratch": "tiny"}, "has 2 heads and the teacher 3"),
        ("tinybert", {"teacher": tiny_of("nomic_bert")}, "only products of queries and keys"),
        ("tinybert", {"model": tiny_of("nomic_bert")}, "cannot train a model of type nomic_bert"),
    ]:
        with pytest.raises(MlxMlmError, match=message):
            job(objective=objective, **options)
        assert not (job.root / "run").exists()
