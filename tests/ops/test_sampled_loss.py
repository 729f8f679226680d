"""Tokens drawn from the fused loss's own logits."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_mlm.ops.dispatch import reference_path
from mlx_mlm.ops.masked_loss import Targets, masked_loss, sampled_loss


def case(rows, size, width=8):
    rng = np.random.default_rng(0)
    arrays = [mx.array(rng.standard_normal(shape, np.float32)) for shape in [(rows, width), (size, width), (size,)]]
    targets = Targets(mx.array(rng.integers(0, size, rows)), mx.array((np.arange(rows) % 7 > 0).astype(np.float32)))
    return *arrays, targets, mx.array(rng.integers(0, 2**32, rows, dtype=np.uint32))


def test_samples_follow_the_distribution_across_and_within_blocks(path):
    rows, size = 4000, 520
    tokens, shares = [0, 7, 255, 256, 263, 519], np.array([0.3, 0.02, 0.1, 0.25, 0.08, 0.15])
    wanted = np.full(size, 0.1 / (size - len(tokens)))
    wanted[tokens] = shares
    targets = Targets(mx.zeros(rows, mx.int32), mx.ones(rows))
    arrays = mx.zeros((rows, 2)), mx.zeros((size, 2)), mx.array(np.log(wanted))
    samples = sampled_loss(*arrays, targets, case(rows, 2)[-1], gradients="none")[1]
    seen = np.bincount(np.array(samples), minlength=size) / rows
    assert len(seen) == size
    assert (np.abs(seen[tokens] - shares) < 4 * np.sqrt(shares * (1 - shares) / rows)).all()
    assert (seen > 0).sum() > 230  # 400 draws among 514 tokens reach about 278


def test_a_sample_depends_on_its_row_and_seed_alone():
    hidden, vocabulary, bias, targets, seeds = case(40, 700)
    whole = np.array(sampled_loss(hidden, vocabulary, bias, targets, seeds)[1])
    assert ((whole == -1) == (np.array(targets.weights) == 0)).all()
    with reference_path():
        assert np.array_equal(sampled_loss(hidden, vocabulary, bias, targets, seeds, chunk_rows=9)[1], whole)
    part = Targets(targets.ids[25:], targets.weights[25:])
    assert np.array_equal(sampled_loss(hidden[25:], vocabulary, bias, part, seeds[25:], chunk_rows=4)[1], whole[25:])
    assert (np.array(sampled_loss(hidden, vocabulary, bias, targets, seeds + 1)[1]) != whole).mean() > 0.4


def test_sampling_changes_neither_the_loss_nor_its_gradients(path):
    *arrays, targets, seeds = case(20, 300)
    plain = mx.value_and_grad(lambda arrays: masked_loss(*arrays, targets).loss)(arrays)
    drawing = mx.value_and_grad(lambda arrays: sampled_loss(*arrays, targets, seeds)[0].loss)(arrays)
    assert float(drawing[0]) == pytest.approx(float(plain[0]))
    for got, expected in zip(drawing[1], plain[1], strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-6)


def test_logits_that_are_not_finite_still_give_tokens_of_the_vocabulary(path):
    hidden, vocabulary, bias, targets, seeds = case(6, 300)
    sums, samples = sampled_loss(hidden * mx.nan, vocabulary, bias, targets, seeds)
    assert np.isnan(float(sums.loss))
    assert all(0 <= token < 300 for token in samples[1:].tolist())
