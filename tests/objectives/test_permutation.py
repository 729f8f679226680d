"""Permutation language modelling: against transformers, against its definition, and as whole runs."""

import itertools
import math

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from mlx.utils import tree_flatten

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.data.masking import Masked, TokenMasker
from mlx_mlm.data.masking.strategies import NgramMasker
from mlx_mlm.data.packing import Rows, pack
from mlx_mlm.objectives.base import Draw
from mlx_mlm.objectives.permutation import PermutationLanguageModelling, two_streams
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.loading import load
from mlx_mlm.tasks.train_settings import OBJECTIVES
from tests.objectives.packed import DRAW, gradients, packed_rows, spans_of, tokenized
from tests.support.corpus import lines
from tests.support.objectives import (
    assert_beats,
    assert_loads_in_transformers,
    assert_machines_change_nothing,
    assert_micro_batches_change_nothing,
    assert_resumes_exactly,
    in_transformers,
    prose_job,
    unigram_entropy,
)
from tests.support.runs import Job, column
from tests.support.tiny import make_tiny
from tests.support.xlnet import make_xlnet


@pytest.fixture(scope="module")
def xlnet(tmp_path_factory):
    return make_xlnet(tmp_path_factory.mktemp("xlnet"))


@pytest.fixture
def folder_of(xlnet, tiny_of):
    return lambda family: xlnet if family == "xlnet" else tiny_of(family)


def drawn(pretrained):
    """An objective, packed rows, their training batch, and the order of its targets."""
    objective = PermutationLanguageModelling(pretrained.model, pretrained.tokenizer, rate=0.3)
    rows = packed_rows(pretrained.tokenizer, 112)
    order = objective.order(rows, objective.mask(rows, DRAW).targets, DRAW)
    return objective, rows, objective.batch(rows, DRAW), order


def xlnet_logits(reference, ids, order):
    """transformers' logits for the targets of one document."""
    order = torch.tensor(order)
    hidden = (order[None] > 0) & (order[None] >= order[:, None])
    types = torch.tensor([[0] * (len(ids) - 1) + [2]])
    mapping = torch.eye(len(ids))[order > 0][None]
    return reference(
        torch.tensor(ids)[None], perm_mask=hidden[None].float(), target_mapping=mapping, token_type_ids=types
    ).logits[0]


@pytest.mark.parametrize("options", [{}, {"clamp_len": 3, "tie_word_embeddings": False, "ff_activation": "gelu"}])
def test_packed_documents_have_the_logits_and_gradients_of_xlnet_in_transformers(options, path, tmp_path):
    folder = make_xlnet(tmp_path, **options)
    pretrained, reference = load(folder, dropout=0.0), in_transformers(folder, "XLNetLMHeadModel")
    objective, rows, batch, order = drawn(pretrained)
    spans = list(spans_of(rows.documents))
    assert len(spans) > len(rows)
    each = [xlnet_logits(reference, rows.ids[span], order[span]) for span in spans]
    expected = torch.cat(each)
    np.testing.assert_allclose(pretrained.model.logits(batch.arrays[0])[: len(expected)], expected.detach(), atol=1e-4)
    alone = Rows(*(array[spans[0]][None] for array in (rows.ids, rows.documents, rows.keys)))
    inputs = two_streams(alone, order[spans[0]][None], pretrained.tokenizer.mask_id, alone.ids.size + len(each[0]))
    np.testing.assert_allclose(pretrained.model.logits(inputs), each[0].detach(), atol=1e-4)

    loss = torch.nn.functional.cross_entropy(expected, torch.tensor(rows.ids[order > 0]).long())
    loss.backward()
    value, ours = gradients(objective, batch)
    assert value == pytest.approx(loss.item(), abs=1e-5)
    assert len(ours) == len(list(reference.parameters()))
    theirs = dict(reference.named_parameters(remove_duplicate=False))
    for name, gradient in ours.items():
        name = FAMILIES["xlnet"].hf_name(name)
        wanted = theirs[name if name in theirs else name.removesuffix(".weight")].grad
        gradient = gradient.T if name.endswith((".q.weight", ".k.weight", ".v.weight", ".r.weight")) else gradient
        assert wanted.any()
        np.testing.assert_allclose(gradient.reshape(wanted.shape), wanted, atol=2e-5, rtol=1e-3, err_msg=name)


def test_bert_agrees_with_transformers_given_a_mask_for_each_target_after_the_text(tiny_bert):
    pretrained = load(tiny_bert, dropout=0.0)
    reference = transformers.AutoModelForMaskedLM.from_pretrained(tiny_bert)
    _, rows, batch, orders = drawn(pretrained)
    expected = []
    for span in spans_of(rows.documents):
        ids, order = rows.ids[span], orders[span]
        places = np.flatnonzero(order)
        sees = np.zeros((len(ids) + len(places),) * 2, bool)
        sees[:, : len(ids)] = np.vstack([order <= order[:, None], order < order[places, None]])
        logits = reference(
            torch.tensor([[*ids, *[pretrained.tokenizer.mask_id] * len(places)]]),
            position_ids=torch.tensor([[*range(len(ids)), *places]]),
            attention_mask=torch.tensor(np.where(sees, 0, -1e9), dtype=torch.float32)[None, None],
        ).logits
        expected += logits[0, len(ids) :].tolist()
    np.testing.assert_allclose(pretrained.model.logits(batch.arrays[0])[: len(expected)], expected, atol=1e-4)


def log_probabilities(pretrained, ids, order):
    """(rows, targets, vocabulary), for rows that are one document each and have the same ``order``."""
    rows = Rows(ids.astype(np.int32), np.zeros(ids.shape, np.int32), np.zeros(ids.shape, np.uint64))
    count = np.count_nonzero(order)
    inputs = two_streams(rows, np.tile(order, (len(ids), 1)), pretrained.tokenizer.mask_id, len(order) + count)
    logits = pretrained.model.logits(inputs)
    return np.array(logits - mx.logsumexp(logits, axis=1, keepdims=True)).reshape(len(ids), count, -1)


def assert_sees_only_earlier_targets(pretrained):
    order = np.array([0, 0, 3, 1, 4, 0, 2, 0])
    places = np.flatnonzero(order)
    ids = np.tile(np.arange(20, 28), (1 + len(places), 1))
    ids[1 + np.arange(len(places)), places] = 40
    first, *changed = log_probabilities(pretrained, ids, order)
    moved = np.abs(np.array(changed) - first).max(axis=2) > 1e-5  # (the target that changed, the one predicted)
    np.testing.assert_array_equal(moved, order[places, None] < order[places])


@pytest.mark.parametrize("family", OBJECTIVES["permutation"].architectures)
def test_a_targets_logits_depend_on_earlier_targets_and_ignore_itself_and_later_ones(family, folder_of):
    assert_sees_only_earlier_targets(load(folder_of(family)))


def test_debertas_convolution_reads_no_hidden_token(tmp_path):
    assert_sees_only_earlier_targets(load(make_tiny("deberta-v2", tmp_path, conv_kernel_size=3)))


@pytest.mark.parametrize("family", ["xlnet", "bert"])
def test_the_probabilities_of_all_fills_of_two_targets_sum_to_1(family, tmp_path):
    """The model is cut to 30 tokens, so that every pair can be tried."""
    pretrained = load(make_xlnet(tmp_path) if family == "xlnet" else make_tiny(family, tmp_path))
    model = pretrained.model
    model.embeddings.tokens.weight, model.head.bias = model.embeddings.tokens.weight[:30], model.head.bias[:30]
    fills = np.array(list(itertools.product(range(30), repeat=2)))
    ids = np.tile(np.arange(20, 25), (len(fills), 1))
    ids[:, 1:3] = fills
    found = log_probabilities(pretrained, ids, np.array([0, 2, 1, 0, 0]))
    joint = np.take_along_axis(found, fills[:, :, None], axis=2).sum(axis=(1, 2))
    assert np.exp(joint).sum() == pytest.approx(1, abs=1e-5)


def test_every_order_of_three_targets_is_equally_likely(xlnet):
    objective, rows, _, _ = drawn(load(xlnet))
    targets = np.zeros(rows.ids.shape, bool)
    targets[0, :3] = True
    orders = [
        objective.order(rows, targets, DRAW._replace(epochs=DRAW.epochs + n))[0, :3].argsort() for n in range(1200)
    ]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 6 and np.abs(counts - 200).max() < 4 * math.sqrt(200)


@pytest.mark.parametrize("family", ["xlnet", "modernbert"])
def test_a_masker_may_choose_every_token(family, folder_of):
    pretrained = load(folder_of(family))
    objective = PermutationLanguageModelling(
        pretrained.model, pretrained.tokenizer, lambda rows, seed, epochs: Masked(rows.ids, rows.documents >= 0)
    )
    rows = packed_rows(pretrained.tokenizer)
    batch = objective.batch(rows, DRAW)
    assert batch.counts["mlm"] == batch.tokens - len(list(spans_of(rows.documents)))
    loss, found = gradients(objective, batch)
    assert all(np.isfinite(each).all() for each in (loss, *found.values()))


@pytest.mark.parametrize(("kind", "rate", "most"), [(NgramMasker, 0.15, 3), (TokenMasker, (0.4, 0.1), 5)])
def test_a_run_has_few_graphs(xlnet, kind, rate, most):
    pretrained = load(xlnet)
    tokenizer = pretrained.tokenizer
    objective = PermutationLanguageModelling(pretrained.model, tokenizer, kind(tokenizer, rate=rate))
    rows, rng, graphs = (
        pack(tokenized(tokenizer, lines()), tokenizer, 128, "documents"),
        np.random.default_rng(0),
        set(),
    )
    for step in range(100):
        batch = objective.batch(
            rows.take(rng.integers(len(rows), size=4)), Draw(step, np.zeros((4, 1), int), step / 99)
        )
        graphs.add(tuple(getattr(leaf, "shape", leaf) for _, leaf in tree_flatten(batch.arrays)))
    assert len(graphs) <= most


@pytest.fixture
def job_of(folder_of, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(lines(100)))
    usual = {"objective": "permutation", "dropout": 0.1, "report_examples": 0, "valid_fraction": 0.06}
    return lambda family, **changes: Job(folder_of(family), tmp_path / "text.txt", tmp_path, **usual | changes)


@pytest.mark.pretend_gpu
def test_a_modernbert_resumes_exactly_and_is_still_a_masked_lm(job_of):
    assert_loads_in_transformers(assert_resumes_exactly(job_of("modernbert")).output)


@pytest.mark.pretend_gpu
@pytest.mark.usefixtures("in_float32")
def test_an_xlnet_resumes_exactly_and_reports_what_eval_and_transformers_measure(job_of, tmp_path):
    held = tmp_path / "held.txt"
    held.write_text("\n".join(lines(10, seed=1)))
    result = assert_resumes_exactly(job_of("xlnet", valid_data=held, valid_fraction=None, report_examples=None))
    assert mlx_mlm.evaluate(held, model=result.output, max_seq_length=32).loss == pytest.approx(result.after["loss"])
    card, report = ((result.output / name).read_text() for name in ("README.md", "report.html"))
    assert "permutation language modelling" in card and "fill-mask" not in card and "<svg" in report
    pretrained, order = load(result.output), np.array([0, 2, 1, 0, 0, 0])
    ids = np.array([20, 21, 22, 23, *pretrained.tokenizer.suffix])
    expected = xlnet_logits(in_transformers(result.output, "AutoModelForCausalLM"), ids, order).log_softmax(1)
    np.testing.assert_allclose(log_probabilities(pretrained, ids[None], order)[0], expected.detach(), atol=1e-4)


def test_a_step_is_the_same_in_micro_batches_and_on_two_machines(job_of):
    assert_micro_batches_change_nothing(job_of("xlnet"))
    assert_machines_change_nothing(job_of("xlnet"))


def test_half_precision_follows_float32_with_a_users_masker_that_copies_rows(job_of, xlnet):
    job = job_of("xlnet", steps=2, valid_fraction=0, masker=NgramMasker(xlnet, rate=0.2, predict_rate=0.3))
    wide, narrow = (column(job(dtype, dtype=dtype).output, "loss") for dtype in ("float32", "bfloat16"))
    assert narrow == pytest.approx(wide, rel=0.01) and narrow != wide


def test_a_new_xlnet_learns_real_text_beyond_its_unigram_entropy(tmp_path):
    job = prose_job(
        tmp_path, "xlnet", {"num_hidden_layers": 1}, objective="permutation", mask_rate=0.3, masking="token"
    )
    result = job()
    assert_beats(result, "loss", unigram_entropy(job, result))
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.output)
    batch = tokenizer(["a", "a class of objects"], padding=True)
    assert tokenizer.convert_ids_to_tokens(batch.input_ids[0])[-4:] == ["<pad>", "▁a", "<sep>", "<cls>"]
    assert batch.token_type_ids[0][-3:] == [0, 0, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"objective": None}, "For xlnet, choose --objective permutation;"), ({"mask_share": 0.8}, "can only be 1")],
)
def test_an_impossible_run_is_refused_with_what_is_possible(job_of, changes, message):
    with pytest.raises(MlxMlmError, match=message):
        job_of("xlnet", **changes)()
