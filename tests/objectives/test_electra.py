"""Replaced-token detection: its definition, against PyTorch, and whole runs."""

import math

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten
from torch.nn import functional

from mlx_mlm import MlxMlmError, fill_mask, predict
from mlx_mlm.objectives.base import Draw
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.saving import save
from mlx_mlm.training.step import StepBatch
from tests.support import objectives as shared
from tests.support.runs import Job, assert_same_weights, weights
from tests.support.steps import gradients, ready
from tests.support.tiny import make_tiny

TABLE = "electra.embeddings.word_embeddings.weight"
TABLES = {"tokens": "word_embeddings", "positions": "position_embeddings", "types": "token_type_embeddings"}


@pytest.fixture
def job(tiny_of, corpus, tmp_path):
    return Job(tiny_of("electra"), corpus, tmp_path, objective="electra", steps=2, valid_fraction=0.02)


@pytest.fixture(scope="module")
def other_generator(tmp_path_factory):
    """Tables of the same shape as the tiny ELECTRA's, with other values."""
    folder = make_tiny("electra", tmp_path_factory.mktemp("generator"), hidden_size=16, num_hidden_layers=1)
    model = shared.in_transformers(folder)
    with torch.no_grad():
        model.get_input_embeddings().weight.copy_(model.get_input_embeddings().weight.flip(0))
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("sharing", ["shared", "disentangled", "none"])
@pytest.mark.usefixtures("in_float32")
def test_loss_metrics_and_gradients_equal_pytorch(job, tmp_path, other_generator, sharing):
    given = {} if sharing == "shared" else {"generator": other_generator}
    run, rows, batch = ready(job, embedding_sharing=sharing, packing="none", dropout=0.0, **given)
    objective, head = run.objective, run.pretrained.model.classifier.out
    assert mx.sigmoid(head.bias).item() == pytest.approx(0.15)
    head.bias -= np.median(objective.discriminate(batch.arrays.original)).item() + 1e-4  # so that some are flagged
    metrics, slopes = gradients(run, batch)
    objective.write_back_weights()
    save(run.pretrained, tmp_path / "start")
    run.task.save_beside(run.pretrained, objective, tmp_path / "start")
    judge = shared.in_transformers(tmp_path / "start", "ElectraForPreTraining")
    generator = shared.in_transformers(tmp_path / "start" / "generator")
    for name in TABLES.values():
        ours, theirs = (getattr(model.electra.embeddings, name) for model in (judge, generator))
        ours.padding_idx = theirs.padding_idx = None
        if sharing == "shared":
            ours.weight = theirs.weight

    original, real = torch.tensor(rows.ids).long(), torch.tensor(rows.documents >= 0)
    masked, filled, slots = (
        torch.tensor(np.array(ids)).long().view(original.shape)
        for ids in (batch.arrays.masked.ids, objective.generate(batch.arrays, training=True)[1], batch.arrays.slots)
    )
    assert (filled == original)[slots < 0].all() and not real.all()
    generated = generator(masked, real, labels=torch.where(slots >= 0, original, -100))
    replaced = filled != original
    judged = judge(filled, real, labels=replaced.long())
    (generated.loss + 50 * judged.loss).backward()
    flagged = (judged.logits > 0) & real
    expected = {
        "loss": generated.loss + 50 * judged.loss,
        "discriminator_loss": judged.loss,
        "precision": replaced[flagged].float().mean(),
        "recall": flagged[replaced].float().mean(),
        "replaced": replaced[real].float().mean(),
        "generator_loss": generated.loss,
        "generator_accuracy": (generated.logits.argmax(-1) == original)[slots >= 0].float().mean(),
    }
    assert metrics == pytest.approx({name: value.item() for name, value in expected.items()}, rel=1e-4)

    family, compared = FAMILIES["electra"], set()
    for name, slope in slopes.items():
        if name.startswith("extras.generator."):
            parameter = generator.get_parameter(family.hf_name(name.removeprefix("extras.generator.")))
        else:  # A difference has the gradient that the discriminator's own table would.
            own = name.removeprefix("encoder.") if "differences" not in name else f"embeddings.{name[19:]}.weight"
            parameter = judge.get_parameter(family.hf_name(own, run.pretrained.task))
        np.testing.assert_allclose(slope, parameter.grad, atol=2e-5, rtol=1e-3, err_msg=name)
        compared.add(parameter)
    assert compared == {*judge.parameters(), *generator.parameters()}


@pytest.mark.parametrize("sharing", ["shared", "disentangled"])
def test_the_discriminators_loss_reaches_nothing_of_the_generator_but_shared_tables(job, sharing):
    run, _, batch = ready(job, embedding_sharing=sharing)
    run.objective.weights["generator"] = 0.0
    slopes = gradients(run, batch)[1]
    reached = {name for name, slope in slopes.items() if name.startswith("extras.") and mx.any(slope)}
    owner = "extras.generator.embeddings.{}.weight" if sharing == "shared" else "extras.differences.{}"
    assert reached == set(map(owner.format, TABLES))
    assert not any(mx.any(difference) for difference in run.objective.pairing.differences.values())


def test_a_perfect_generator_replaces_nothing(job, monkeypatch):
    run, _, batch = ready(job)
    generator, size = run.objective.generator, run.pretrained.config.vocab_size
    assert run.objective.sums(batch.arrays, training=False)["replaced"] > 0.9 * batch.counts["generator"]
    monkeypatch.setattr(type(generator), "features", lambda *_: 100 * mx.eye(size)[batch.arrays.targets.ids])
    monkeypatch.setattr(type(generator), "vocabulary", lambda _: (mx.eye(size), None))
    sums = run.objective.sums(batch.arrays, training=False)
    assert (sums["replaced"], sums["correct"]) == (0, batch.counts["generator"])


def test_the_generator_reads_masks_or_the_original_and_samples_change_with_the_epoch(job):
    run, _, _ = ready(job)
    rows = run.train_rows.take(np.arange(200))
    arrays = run.objective.batch(rows, Draw(0, np.zeros((200, 1), int))).arrays
    chosen = np.array(arrays.slots) >= 0
    seen, original = np.array(arrays.masked.ids)[chosen], rows.ids.reshape(-1)[chosen]
    hidden = seen == run.pretrained.tokenizer.mask_id
    assert (hidden | (seen == original)).all()
    assert abs(hidden.mean() - 0.85) < 4 * math.sqrt(0.85 * 0.15 / len(seen))
    later = run.objective.batch(rows, Draw(0, np.ones((200, 1), int))).arrays
    assert set(arrays.seeds.tolist()) & set(later.seeds.tolist()) <= {0}
    assert not mx.any(arrays.masked.noise == arrays.original.noise)


@pytest.mark.usefixtures("in_float32")
def test_the_exported_discriminator_scores_as_it_did_with_its_differences(job, tmp_path):
    run, rows, batch = ready(job, embedding_sharing="disentangled", packing="none")
    run.stepper(StepBatch([batch], batch.counts, batch.tokens, 4), 0.05, run.state)
    ours = run.objective.discriminate(batch.arrays.original._replace(noise=None))
    run.objective.write_back_weights()
    save(run.pretrained, tmp_path / "out")
    real = rows.documents >= 0
    theirs = shared.in_transformers(tmp_path / "out", "ElectraForPreTraining")(
        torch.tensor(rows.ids), torch.tensor(real)
    )
    np.testing.assert_allclose(np.array(ours).reshape(real.shape)[real], theirs.logits.detach()[real], atol=1e-4)


def test_on_real_text_both_models_beat_the_trivial_predictors(tmp_path):
    job = shared.prose_job(tmp_path, objective="electra", discriminator_weight=10)
    result = job()
    share = torch.tensor(result.after["replaced"])
    shared.assert_beats(result, "discriminator_loss", functional.binary_cross_entropy(share, share).item())
    shared.assert_beats(result, "generator_loss", shared.unigram_entropy(job, result))
    shared.assert_loads_in_transformers(result.output, "AutoModelForTokenClassification")
    shared.assert_loads_in_transformers(result.output / "generator")


@pytest.mark.parametrize("options", [{"embedding_sharing": "disentangled"}, {"lora_rank": 2, "quantize": 8}], ids=str)
@pytest.mark.pretend_gpu
def test_a_resumed_run_ends_with_both_models_of_an_unbroken_one(job, options):
    whole = shared.assert_resumes_exactly(job, **options)
    assert_same_weights(whole.output / "generator", job.root / "broken" / "generator")
    shared.assert_loads_in_transformers(whole.output, "AutoModelForPreTraining")
    shared.assert_loads_in_transformers(whole.output / "generator")
    alike = np.array_equal(weights(whole.output)[TABLE], weights(whole.output / "generator")[TABLE])
    assert alike == ("lora_rank" in options)


def test_micro_batches_change_nothing(job):
    shared.assert_micro_batches_change_nothing(job)


def test_a_pair_goes_on_sharing_and_the_best_pair_is_kept(job, monkeypatch):
    first = job("first").output
    assert np.array_equal(weights(first)[TABLE], weights(first / "generator")[TABLE])
    pair = {"model": first, "generator": first / "generator", "schedule": "constant", "warmup": 0, "eval_every": 1}
    assert ready(job, **pair)[0].settings.embedding_sharing == "shared"
    short = job("short", steps=1, **pair).output
    monkeypatch.setattr("mlx_mlm.objectives.base.Objective.selection_loss", lambda *_: 0.0)  # The first stays the best.
    best = job("best", steps=2, keep_best=True, **pair).output
    assert_same_weights(best, short)
    assert_same_weights(best / "generator", short / "generator")
    with pytest.raises(MlxMlmError, match="would replace it"):
        job("first", generator=first / "generator", overwrite=True)


@pytest.mark.parametrize("family", ["roberta", "distilbert", "albert"])
def test_other_families_give_a_token_classifier_and_a_narrow_generator(job, tiny_of, family):
    output = job(model=tiny_of(family), steps=1).output
    shared.assert_loads_in_transformers(output, "AutoModelForTokenClassification")
    shared.assert_loads_in_transformers(output / "generator")
    judge, generator = shared.in_transformers(output, "AutoModelForTokenClassification"), weights(output / "generator")
    assert np.array_equal(judge.get_input_embeddings().weight.detach(), generator[TABLE])
    assert generator["generator_predictions.dense.weight"].shape[1] == 8


def test_deberta_has_a_generator_of_half_the_depth_and_disentangled_embeddings(job, tiny_of):
    run = ready(job, model=tiny_of("deberta-v2"))[0]
    ours, theirs = run.pretrained.config, run.objective.generator.config
    assert (theirs.hidden_size, theirs.num_hidden_layers) == (ours.hidden_size, math.ceil(ours.num_hidden_layers / 2))
    assert "tokens" in run.objective.pairing.differences


def test_a_deberta_pair_goes_on_disentangled_and_its_discriminator_is_no_tagger(job, tiny_of):
    first = job("first", model=tiny_of("deberta-v2"), valid_fraction=0).output
    run = ready(job, model=first, generator=first / "generator")[0]
    assert run.settings.embedding_sharing == "disentangled"
    run.objective.write_back_weights()
    table = weights(first)["deberta.embeddings.word_embeddings.weight"]
    np.testing.assert_allclose(run.pretrained.model.embeddings.tokens.weight, table, atol=1e-6)
    with pytest.raises(MlxMlmError, match=r"is no classifier.*or use `mlx-mlm embed`"):
        predict("the cat", model=first)
    with pytest.raises(MlxMlmError, match=r"Choose its generator, .*first.generator,"):
        fill_mask("the [MASK]", model=first)


def test_a_trained_generator_keeps_its_embeddings(job, other_generator):
    table = weights(other_generator)[TABLE]
    for options, sharing in [
        ({}, "none"),
        ({"model": None, "from_scratch": job.options["model"] / "config.json"}, "disentangled"),
    ]:
        run = ready(job, generator=other_generator, **options)[0]
        assert run.settings.embedding_sharing == sharing
        assert np.array_equal(run.objective.generator.embeddings.tokens.weight, table)


@pytest.mark.usefixtures("in_float32")
def test_the_plan_counts_both_models(job):
    run = ready(job, embedding_sharing="none")[0]
    models = run.pretrained.model, run.objective.generator
    size = sum(array.nbytes for model in models for _, array in tree_flatten(model.parameters()))
    assert (run.plan.memory["weights"], run.plan.memory["optimizer"]) == (size, 2 * size)
    assert job(dry_run=True).estimate.step_seconds > 0


def test_what_cannot_work_is_refused_before_any_step(job, tiny_of, other_generator):
    for options, message in [
        ({"generator": other_generator, "embedding_sharing": "shared"}, "would ruin one of them"),
        ({"generator": other_generator, "generator_size": 0.5}, "Keep one"),
        ({"generator": tiny_of("roberta")}, "another vocabulary"),
        ({"generator": tiny_of("bert"), "embedding_sharing": "disentangled"}, "tables of one shape"),
        ({"model": tiny_of("modernbert"), "generator_size": 0.5, "embedding_sharing": "shared"}, "--generator-size"),
        ({"freeze_embeddings": True, "embedding_sharing": "disentangled"}, "freeze them"),
    ]:
        with pytest.raises(MlxMlmError, match=message):
            job(**options)
        assert not (job.root / "run").exists()
