"""Distillation: its loss against PyTorch, students made of a teacher's layers, and whole runs."""

import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional

from mlx_mlm import MlxMlmError
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.new_models import spread
from mlx_mlm.pretrained.saving import save
from tests.support import objectives as shared
from tests.support.checkpoints import IDS
from tests.support.runs import Job, weights
from tests.support.steps import gradients, ready
from tests.support.tiny import make_tiny


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, tiny_bert):
    """Wider and deeper than the tiny BERT, with dropout in its config and a padded table."""
    size = len(weights(tiny_bert)["cls.predictions.bias"]) + 3
    return make_tiny("bert", tmp_path_factory.mktemp("teacher"), hidden_size=48, num_hidden_layers=4, vocab_size=size)


@pytest.fixture
def job(tiny_bert, teacher, corpus, tmp_path):
    return Job(tiny_bert, corpus, tmp_path, teacher=teacher, steps=2, valid_fraction=0.02)


@pytest.mark.parametrize(("hidden_weight", "swapped"), [(0.0, False), (1.5, False), (1.5, True)])
@pytest.mark.usefixtures("in_float32")
def test_loss_metrics_and_gradients_equal_pytorch(job, tiny_bert, teacher, hidden_weight, swapped):
    folders = (teacher, tiny_bert) if swapped else (tiny_bert, teacher)
    options = {"hidden_weight": hidden_weight, "temperature": 3, "teacher_weight": 0.6, "label_smoothing": 0.1}
    run, rows, batch = ready(job, model=folders[0], teacher=folders[1], packing="none", dropout=0.0, **options)
    metrics, slopes = gradients(run, batch)

    student, master = map(shared.in_transformers, folders)
    inputs, count = batch.arrays[0], batch.counts["tokens"]
    masked, real = torch.tensor(np.array(inputs.ids)).view(rows.ids.shape), torch.tensor(rows.documents >= 0)
    ours, theirs = (model(masked, real, output_hidden_states=True) for model in (student, master.requires_grad_(False)))
    places = np.array(inputs.selection.index)[:count]
    logits, taught, ids = (t.flatten(0, 1)[places] for t in (ours.logits, theirs.logits, torch.tensor(rows.ids).long()))
    wanted = functional.pad((taught[:, : logits.shape[1]] / 3).softmax(1), (0, 3 * swapped))
    expected = {
        "mlm_loss": functional.cross_entropy(logits, ids, label_smoothing=0.1),
        "teacher_loss": 9 * functional.kl_div((logits / 3).log_softmax(1), wanted, reduction="batchmean"),
        "accuracy": (logits.argmax(1) == ids).float().mean(),
        "agreement": (logits.argmax(1) == wanted.argmax(1)).float().mean(),
    }
    expected["loss"] = 0.4 * expected["mlm_loss"] + 0.6 * expected["teacher_loss"]
    leaves = {}
    if hidden_weight:
        leaves = {
            f"extras.{key}": torch.tensor(np.array(run.objective.extras[key]), requires_grad=True)
            for key in ("weight", "bias")
        }
        errors = []
        for state, depth in zip(ours.hidden_states, [0, 1, 1, 2, 2] if swapped else [0, 2, 4], strict=True):
            pair = functional.linear(state, *leaves.values()), theirs.hidden_states[depth]
            errors.append(functional.mse_loss(*(functional.layer_norm(x[real], x.shape[-1:]) for x in pair)))
        expected["hidden_loss"] = torch.stack(errors).mean()
        expected["loss"] = expected["loss"] + hidden_weight * expected["hidden_loss"]
    expected["loss"].backward()

    assert metrics == pytest.approx({name: value.item() for name, value in expected.items()}, rel=1e-4)
    assert len(slopes) == len([*student.parameters(), *leaves])
    for name, slope in slopes.items():
        leaf = (
            leaves[name]
            if name in leaves
            else student.get_parameter(FAMILIES["bert"].hf_name(name.removeprefix("encoder.")))
        )
        np.testing.assert_allclose(slope, leaf.grad, atol=2e-5, rtol=1e-3, err_msg=name)


def test_a_copy_of_the_teacher_has_nothing_to_learn_from_it(job, tiny_modernbert):
    run, _, batch = ready(job, model=tiny_modernbert, teacher=tiny_modernbert, hidden_weight=1)
    metrics = gradients(run, batch)[0]
    assert (metrics["teacher_loss"], metrics["hidden_loss"]) == pytest.approx((0, 0), abs=1e-5)
    assert (metrics["agreement"], run.objective.extras) == (1, None)


def test_six_layers_of_twelve_are_those_of_distilbert():
    assert spread(6, 12) == [0, 2, 4, 7, 9, 11]
    assert all(len(set(spread(count, 22))) == count for count in range(1, 23))


@pytest.mark.parametrize(
    ("family", "layers", "chosen"),
    [("modernbert", "0,1,3", [0, 1, 3]), ("bert", "1", [0]), ("albert", "0,1", [0, 1]), ("albert", "2", [0, 2])],
)
def test_a_student_of_some_layers_is_the_teacher_with_the_others_skipped(
    job, tiny_of, tmp_path, family, layers, chosen
):
    run = ready(job, model=None, teacher=tiny_of(family), student_layers=layers)[0]
    save(run.pretrained, tmp_path / "student")
    master, depth = shared.in_transformers(tiny_of(family)), iter(range(100))

    def skip(_module, arguments, output):
        return output if next(depth) in chosen else arguments[0]

    for module in master.modules():
        if type(module).__name__ in ("ModernBertEncoderLayer", "BertLayer", "AlbertLayerGroup"):
            module.register_forward_hook(skip)
    with torch.no_grad():
        ours, theirs = (
            model(torch.tensor(IDS)).logits for model in (shared.in_transformers(tmp_path / "student"), master)
        )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_on_real_text_a_student_that_only_follows_its_teacher_beats_the_unigrams(tmp_path):
    job = shared.prose_job(tmp_path)
    master = job("teacher", steps=200).output
    result = job(teacher=master, teacher_weight=1, temperature=1, hidden_weight=1, steps=100, seed=1)
    shared.assert_beats(result, "mlm_loss", shared.unigram_entropy(job, result))
    shared.assert_loads_in_transformers(result.output)
    assert "comes from `teacher`" in (result.output / "README.md").read_text()


@pytest.mark.pretend_gpu
def test_a_resumed_run_ends_as_an_unbroken_one_and_stores_no_teacher(job):
    output = shared.assert_resumes_exactly(job, hidden_weight=1).output
    size = sum(array.nbytes for array in weights(output).values()) + 4 * 48 * 33  # and the projection
    stored = sum(path.stat().st_size for path in (output / "checkpoints" / "step-0000004").glob("*.safetensors"))
    assert 3 * size < stored < 3.15 * size  # with Adam's two moments


def test_micro_batches_change_nothing(job):
    shared.assert_micro_batches_change_nothing(job, hidden_weight=1)


def test_a_run_resumes_with_its_own_teacher_and_no_other(job, teacher, tiny_bert, tmp_path, monkeypatch):
    shutil.copytree(teacher, tmp_path / "teacher")
    monkeypatch.chdir(tmp_path)
    options = {"model": None, "teacher": "teacher", "student_layers": 2, "lora_rank": 2, "save_every": 1}
    job.halted(2, **options)
    shared.assert_loads_in_transformers(job(resume=True, **options).output)
    job.halted(2, "other", teacher="teacher", save_every=1)
    shutil.copytree(tiny_bert, tmp_path / "teacher", dirs_exist_ok=True)
    with pytest.raises(MlxMlmError, match="The teacher, teacher, has changed"):
        job("other", teacher="teacher", resume=True)


def test_the_plan_counts_the_teacher(job, teacher):
    plan, alone = job(dry_run=True).estimate.plan, ready(job, teacher=None)[0].plan
    assert plan.memory["teacher"] >= sum(array.nbytes for array in weights(teacher).values())
    assert plan.memory["optimizer"] == alone.memory["optimizer"]
    assert plan.memory["activations"] > alone.memory["activations"]


def test_what_cannot_work_is_refused_before_any_step(job, tiny_modernbert):
    for options, message in [
        ({"teacher": tiny_modernbert}, "another vocabulary"),
        ({"model": None, "student_layers": 5}, "from 1 to 4"),
        ({"model": None, "student_layers": "2,1"}, "once and in order"),
        ({"model": None, "student_layers": "0,4"}, "layers are 0 to 3"),
        ({"model": None, "student_layers": "1,2", "teacher": tiny_modernbert}, "Begin --student-layers with 0"),
        ({"model": None, "from_scratch": "tiny", "vocab_size": 500}, "Leave out --vocab-size"),
        ({"model": None, "from_scratch": "tiny", "max_seq_length": 256}, "reads at most 160"),
    ]:
        with pytest.raises(MlxMlmError, match=message):
            job(**options)
        assert not (job.root / "run").exists()
