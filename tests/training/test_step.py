"""The compiled step against PyTorch, and against itself when it is computed another way."""

import itertools
import logging
import sys

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers

from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training.cluster import Cluster
from mlx_mlm.training.preparing import prepare
from mlx_mlm.training.run_folder import RunFolder
from mlx_mlm.training.step import step_batches
from tests.support.corpus import lines
from tests.support.fusion import enable_compile
from tests.support.tiny import FAMILIES as TINY_FAMILIES
from tests.support.tiny import make_tiny


@pytest.fixture
def start(corpus, tmp_path):
    def start(model, data=corpus, **options):
        options = {"max_seq_length": 48, "batch_size": 4, "valid_fraction": 0, "dtype": "float32"} | options
        settings = TrainSettings(model=model, data=data, output=tmp_path / "run", **options)
        run = prepare(settings, Cluster(), RunFolder(tmp_path / "run"), None, 0.0)
        size = run.plan.micro_batch_size
        return run, step_batches(
            run.objective, run.train_rows, seed=0, batch_size=run.batch_size, micro_batch_size=size
        )

    return start


@pytest.fixture
def either_path(path):
    """On Linux, compiling the plain path runs g++ for each fused kernel, so one test does that for all."""
    if path == "reference" and sys.platform == "linux":
        mx.disable_compile()
    yield
    enable_compile()


def loss_in_transformers(reference, batch):
    """The batch's documents, unpacked and padded."""
    ids, labels = [], []
    for inputs, targets in (part.arrays for part in batch.parts):
        real, wanted = np.array(targets.weights) > 0, np.full(inputs.ids.size, -100)
        wanted[np.array(inputs.selection.index)[real]] = np.array(targets.ids)[real]
        for first, end in set(zip(inputs.layout.starts.tolist(), inputs.layout.ends.tolist(), strict=True)):
            ids.append(torch.tensor(inputs.ids[first:end].tolist()))
            labels.append(torch.tensor(wanted[first:end]))
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence(x, True, pad)
        for x, pad in [(ids, reference.config.pad_token_id), (labels, -100)]
    )
    seen = ids != reference.config.pad_token_id
    return reference(ids, attention_mask=seen | ~seen.any(1, keepdim=True), labels=labels).loss


def check_against_pytorch(start, folder, steps):
    options = {"adam_beta2": 0.95, "adam_epsilon": 1e-5, "weight_decay": 0.3, "max_grad_norm": 0.8}
    run, batches = start(folder, dropout=0.0, micro_batch_size=2, **options)
    reference = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    names = FAMILIES[reference.config.model_type].hf_name
    theirs = {name: reference.get_parameter(names(name)) for name in run.stepper.parameters()}
    assert {*map(id, theirs.values())} == {*map(id, reference.parameters())}
    groups = [{"params": [p], "weight_decay": 0.3 * (p.ndim > 1)} for p in reference.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=2e-3, betas=(0.9, 0.95), eps=1e-5)
    for step, batch in enumerate(itertools.islice(batches, steps)):
        optimizer.zero_grad()
        loss = loss_in_transformers(reference, batch)
        loss.backward()
        if step == 0:
            for name, gradient in run.stepper.gradients(batch)[1].items():
                np.testing.assert_allclose(gradient, theirs[name].grad, atol=1e-5, err_msg=name)
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.8)
        optimizer.step()
        outcome = run.stepper(batch, 2e-3, run.state)
        assert (outcome.metrics["loss"], outcome.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=2e-4)
    for name, value in run.stepper.parameters().items():
        np.testing.assert_allclose(value, theirs[name].detach(), atol=1e-4, err_msg=name)


# After one step, the padding's embedding is not zero, and transformers' MobileBERT reads it as a neighbour.
@pytest.mark.parametrize("family", [family for family in TINY_FAMILIES if family != "mobilebert"])
def test_gradients_and_steps_equal_pytorch(start, tiny_of, family, path, either_path):
    """The plain path is slow, and its optimizer is the same for every family, so only two take all its steps."""
    check_against_pytorch(start, tiny_of(family), 20 if path == "fast" or family in ("bert", "modernbert") else 4)


def test_an_untied_decoder_trains_as_in_pytorch(start, tmp_path_factory):
    check_against_pytorch(
        start, make_tiny("modernbert", tmp_path_factory.mktemp("untied"), tie_word_embeddings=False), 3
    )


def first_gradients(start, model, **options):
    run, batches = start(model, dropout=0.2, **options)
    return {name: np.array(value) for name, value in run.stepper.gradients(next(batches))[1].items()}


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@pytest.mark.parametrize("options", [{"grad_checkpoint": True}, {"micro_batch_size": 1}, {"micro_batch_size": 3}])
def test_checkpointing_and_accumulation_leave_the_gradients_as_they_are_with_dropout_on(
    start, tiny_of, family, options, either_path
):
    plain = first_gradients(start, tiny_of(family), batch_size=5)
    other = first_gradients(start, tiny_of(family), batch_size=5, **options)
    for name in plain:
        np.testing.assert_allclose(other[name], plain[name], atol=2e-6, err_msg=name)
    assert all(gradient.any() for gradient in other.values())


def test_a_compiled_step_draws_new_dropout_from_new_noise(start, tiny_bert, path):
    run, batches = start(tiny_bert, dropout=0.2)
    batch = next(batches)
    (part,) = batch.parts
    inputs, targets = part.arrays
    other = batch._replace(parts=[part._replace(arrays=(inputs._replace(noise=inputs.noise + 1), targets))])
    first, again, second = (run.stepper.gradients(each)[0]["mlm"] for each in (batch, batch, other))
    mx.disable_compile()
    try:
        assert run.stepper.gradients(other)[0]["mlm"] == pytest.approx(second, rel=1e-5)
    finally:
        enable_compile()
    assert first == pytest.approx(again, rel=1e-6) and first != pytest.approx(second, rel=1e-3)


def test_the_gradient_of_a_much_used_embedding_is_summed_in_float32(start, tiny_bert, either_path):
    """Every token adds to row 0 of the table of types; in bfloat16 such a sum stalls."""
    wide, narrow = (
        first_gradients(start, tiny_bert, batch_size=64, micro_batch_size=64, dtype=dtype)["embeddings.types.weight"]
        for dtype in ("float32", "bfloat16")
    )
    assert narrow.dtype == np.float32
    assert 0 < np.linalg.norm(narrow - wide) < 0.03 * np.linalg.norm(wide)


def test_a_run_over_documents_of_every_length_compiles_at_most_eight_graphs(
    start, tmp_path_factory, monkeypatch, caplog
):
    caplog.set_level(logging.ERROR)
    folder = tmp_path_factory.mktemp("long")
    make_tiny("modernbert", folder / "model", max_position_embeddings=2048, num_hidden_layers=2)
    words = " ".join(lines()).split()
    documents = [" ".join(words[size : 2 * size]) for size in range(1, 2500, 37)] + lines(900, seed=1)
    (folder / "text.txt").write_text("\n".join(documents))
    traces = []

    def counted(function):
        return lambda *args, **options: traces.append(function) or function(*args, **options)

    compile_, spans = mx.compile, set()
    monkeypatch.setattr(mx, "compile", lambda function: compile_(counted(function)))
    run, batches = start(folder / "model", folder / "text.txt", max_seq_length=2048, batch_size=1)
    for batch in itertools.islice(batches, len(run.train_rows)):
        run.stepper(batch, 1e-4 * (1 + len(spans)), run.state)
        spans.add(batch.parts[0].arrays[0].layout.longest)
    assert len(spans) > 1 and len(set(traces)) == 2  # the gradient and the update
    assert len(traces) <= 8
