"""Inference as a GPU runs it: in rounded shapes, under mx.compile."""

import gc
import random
import weakref

import mlx.core as mx
import numpy as np
import pytest

import mlx_mlm
from mlx_mlm.data.packing import Rows
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.mlm import MaskedLanguageModelling
from mlx_mlm.ops import compiling, dispatch
from mlx_mlm.ops.frozen_linear import LowRank
from tests.support.corpus import lines
from tests.support.inference import TEXTS, Jobs
from tests.support.runs import Job, column
from tests.support.sentences import their_vectors
from tests.support.t5 import make_t5

pytestmark = pytest.mark.usefixtures("as_on_gpu")


@pytest.fixture
def traces(monkeypatch):
    """A list that grows whenever MLX traces a function."""
    traced, compile = [], mx.compile

    def counting(function):
        return compile(lambda *arguments: traced.append(None) or function(*arguments))

    monkeypatch.setattr(mx, "compile", counting)
    return traced


@pytest.fixture
def passes(monkeypatch):
    """The inputs of every pass of an encoder, which computes nothing."""
    seen = []

    def states(self, inputs):
        seen.append(inputs)
        return mx.ones((inputs.ids.size if inputs.selection is None else inputs.selection.index.size, 32))

    monkeypatch.setattr(MaskedLM, "__call__", states)
    return seen


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(compiling, "UNCOMPILED_PASSES", 0)


def plainly(function, *arguments, **options):
    """Neither padded nor compiled, which is the path that other tests hold to transformers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiling, "on_gpu", lambda: False)
        return function(*arguments, **options)


@pytest.mark.parametrize("name", Jobs.NAMES)
def test_a_trace_is_reused_and_follows_weights_that_were_edited(jobs, name, traces, at_once):
    model = jobs.load(name)
    before = jobs.run(name, model)
    count = len(traces)
    np.testing.assert_allclose(before, plainly(jobs.run, name, model), atol=1e-4)

    layer = model.model.layers[0]
    layer.mlp_out.weight = 2 * layer.mlp_out.weight
    layer.qkv.weight[:16] = 0
    after = jobs.run(name, model)
    assert len(traces) == count > 0
    assert not np.allclose(after, before, atol=1e-4)
    np.testing.assert_allclose(after, plainly(jobs.run, name, model), atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "albert", "deberta-v2"])
def test_compiled_vectors_are_those_of_sentence_transformers(tiny_of, family, traces, at_once):
    ours = mlx_mlm.embed(TEXTS, model=tiny_of(family))
    assert traces
    np.testing.assert_allclose(ours, their_vectors(tiny_of(family), TEXTS), atol=2e-5, rtol=1e-4)


@pytest.mark.pretend_gpu
@pytest.mark.fused
@pytest.mark.skipif(not dispatch.on_gpu(), reason="building the kernels takes a Linux CPU several seconds")
def test_fused_kernels_give_the_same_vectors(tiny_bert, traces):
    ours, expected = mlx_mlm.embed(TEXTS, model=tiny_bert), plainly(mlx_mlm.embed, TEXTS, model=tiny_bert)
    assert traces
    np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_t5_fills_the_same_from_a_compiled_encoder(tmp_path, traces, at_once):
    options = {"model": make_t5(tmp_path), "max_pieces": 2, "beams": 2, "top_k": 2}
    (ours,) = mlx_mlm.fill_mask("The [MASK] sat.", **options)
    (expected,) = plainly(mlx_mlm.fill_mask, "The [MASK] sat.", **options)
    assert traces
    assert {fill.token: fill.score for fill in ours.masks[0]} == pytest.approx(
        {fill.token: fill.score for fill in expected.masks[0]}, rel=1e-4
    )


def test_a_trace_does_not_outlive_the_settings_that_it_was_made_with(jobs, at_once):
    model = jobs.load("embed")
    layer, found = model.model.layers[0].mlp_out, []
    for scale, options in [(1.0, {}), (3.0, {}), (3.0, {"normalize": True})]:
        layer.set_adapter(LowRank(dispatch.sample(2, 56), dispatch.sample(32, 2), scale))
        found.append(jobs.run("embed", model, **options))
        np.testing.assert_allclose(found[-1], plainly(jobs.run, "embed", model, **options), atol=1e-4)
    assert not np.allclose(found[0], found[1], atol=1e-3)


def test_one_short_text_is_not_compiled_until_it_recurs(jobs, traces):
    model = jobs.load("fill-mask")
    mlx_mlm.fill_mask("The [MASK] sat.", model=model)
    assert not traces
    for text in ("A [MASK].", "The old [MASK] ran in the [MASK].", "[MASK]", "It is a [MASK]."):
        mlx_mlm.fill_mask(text, model=model)
    assert len(traces) == 1


@pytest.mark.parametrize("name", ["embed", "fill-mask"])
def test_calls_of_many_sizes_share_a_few_traces(jobs, name, traces, passes, at_once):
    model, rng = jobs.load(name), random.Random(0)
    for _ in range(30):
        jobs.run(name, model, ["cat " * rng.randrange(1, 40) for _ in range(rng.randrange(1, 9))])
    assert 1 < len(traces) <= 9


def test_past_the_limit_new_shapes_run_uncompiled(jobs, traces, at_once, monkeypatch):
    monkeypatch.setattr(compiling, "MAX_TRACES", 2)
    model = jobs.load("embed")
    for texts in (["cat " * count] for count in (10, 40, 80, 160)):
        np.testing.assert_allclose(jobs.run("embed", model, texts), plainly(jobs.run, "embed", model, texts), atol=1e-4)
    assert len(traces) == 2


@pytest.mark.parametrize("name", ["embed", "fill-mask", "score"])
def test_padding_is_a_small_share_of_a_large_job(jobs, name, passes, monkeypatch):
    model = jobs.load(name)
    monkeypatch.setattr(compiling, "MAX_TRACES", 0)
    texts = lines(400)
    jobs.run(name, model, sorted(texts, key=len)[-60:] if name == "score" else texts)
    ids = np.concatenate([np.array(inputs.ids) for inputs in passes])
    assert len(ids) > 8192
    assert np.mean(ids == model.tokenizer.pad_id) < 0.15


def test_traces_do_not_keep_a_model_alive(jobs, at_once):
    model = jobs.load("embed")
    jobs.run("embed", model)
    kept, network = model.traces, weakref.ref(model.model)
    del model
    gc.collect()
    assert network() is None, kept


def test_a_run_evaluates_its_latest_weights(tiny_bert, corpus, tmp_path, at_once):
    job = Job(tiny_bert, corpus, tmp_path, steps=2, eval_every=1, dtype="float32")
    losses = column(job("compiled").output, "eval_loss")
    assert len(set(losses)) == 3
    assert losses == pytest.approx(column(plainly(job, "plain").output, "eval_loss"), abs=1e-4)


def test_an_evaluation_follows_a_change_of_dtype(jobs, at_once):
    model = jobs.load("eval")
    objective, ids = MaskedLanguageModelling(model.model, model.tokenizer), np.arange(10, 74, dtype=np.int32)[None]
    batches = [objective.batch(Rows(ids, np.zeros_like(ids), ids.astype(np.uint64)), None)]
    model.model.layers[0].mlp_out.weight *= 1e5
    losses = []
    for dtype in (mx.float16, mx.bfloat16):
        model.model.compute_in(dtype)
        losses.append(objective.tally(batches)[0]["mlm"])
    assert np.isfinite(losses).tolist() == [False, True]
