"""With the native kernels, the pass of a short text is recorded, and replayed for others of its length."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mlx_mlm
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.ops import compiling, dispatch
from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.frozen_linear import LowRank
from tests.support.inference import Jobs
from tests.support.sentences import their_vectors

pytestmark = pytest.mark.skipif(dispatch.backend() != "native", reason="Only the native kernels record passes.")

TEXTS = [f"The {word} sat." for word in ("cat", "dog", "park", "old", "cat")]


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], native.record
    monkeypatch.setattr(native, "record", lambda *arguments: made.append(None) or record(*arguments))
    return made


def each_alone(jobs, name, model, **options):
    return np.concatenate([jobs.run(name, model, [text], **options).reshape(-1) for text in TEXTS * 2])


def unrecorded(*arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiling, "MAX_RECORDED_SIZE", 0)
        return each_alone(*arguments, **options)


@pytest.mark.parametrize("name", [name for name in Jobs.NAMES if name != "eval"])
def test_a_replay_follows_new_texts_and_edited_weights(jobs, name, recordings):
    model = jobs.load(name)
    before = each_alone(jobs, name, model)
    np.testing.assert_array_equal(before, unrecorded(jobs, name, model))
    assert recordings

    layer = model.model.layers[0]
    layer.mlp_out.weight = 2 * layer.mlp_out.weight
    layer.qkv.weight[:16] = 0
    after = each_alone(jobs, name, model)
    assert not np.array_equal(after, before)
    np.testing.assert_array_equal(after, unrecorded(jobs, name, model))


def test_replayed_vectors_are_those_of_sentence_transformers(tiny, recordings):
    model = mlx_mlm.load(tiny)
    ours = [model.embed(text) for text in TEXTS * 2]
    assert recordings
    np.testing.assert_allclose(ours, their_vectors(tiny, TEXTS * 2), atol=2e-5, rtol=1e-4)


def test_a_recording_does_not_outlive_the_settings_that_it_was_made_with(jobs):
    model = jobs.load("embed")
    others = [{"normalize": True}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantize": 8}]
    for scale, options in [(1.0, {}), (3.0, {}), *((3.0, options) for options in others)]:
        model.model.layers[0].mlp_out.set_adapter(LowRank(dispatch.sample(2, 56), dispatch.sample(32, 2), scale))
        ours = each_alone(jobs, "embed", model, **options)
        np.testing.assert_array_equal(ours, unrecorded(jobs, "embed", model, **options))


@pytest.mark.parametrize("name", ["embed", "fill-mask", "eval"])
@pytest.mark.parametrize("compiled", [False, True])
def test_another_thread_can_use_a_model_while_it_is_traced(jobs, name, compiled, monkeypatch):
    monkeypatch.setattr(dispatch, "pretend_gpu", compiled)
    model, meanwhile, states = jobs.load(name), [], MaskedLM.states
    expected, alone = model.embed(TEXTS[0]), jobs.run(name, model, TEXTS[:1])

    def interrupted(self, inputs):
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                meanwhile.append(pool.submit(model.embed, TEXTS[0]).result())
        return states(self, inputs)

    monkeypatch.setattr(MaskedLM, "states", interrupted)
    monkeypatch.setattr(compiling, "UNCOMPILED_PASSES", 0)
    monkeypatch.setattr(compiling, "MAX_RECORDED_SIZE", 10_000)
    np.testing.assert_allclose(jobs.run(name, model, TEXTS[:1]), alone, atol=1e-5)
    np.testing.assert_allclose(meanwhile[0], expected, atol=1e-5)
