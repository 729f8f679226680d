import json
import math

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from scipy.stats import spearmanr

from mlx_mlm import MlxMlmError
from mlx_mlm.inference.embed import embed
from mlx_mlm.objectives.pooling import unit
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import ENCODER
from mlx_mlm.tasks.embed import EmbedStudentSettings
from mlx_mlm.tasks.embed.task import contrastive_loss
from mlx_mlm.training.cluster import Cluster
from mlx_mlm.training.preparing import prepare
from mlx_mlm.training.run_folder import RunFolder
from mlx_mlm.training.step import step_batches
from tests.support import objectives
from tests.support.checkpoints import read_json
from tests.support.corpus import QUALITIES, SCENES, lines
from tests.support.fusion import enable_compile
from tests.support.runs import Job
from tests.support.sentences import TEXTS, assert_same_vectors, make_embedder, their_vectors

ASKED = [(f"The {quality} {who}", f"{verb} in the {place}") for quality in QUALITIES for who, verb, place in SCENES]
# The first two share an anchor, the third has the first's positive, and the last has another's anchor as its positive.
TANGLED = [
    {"anchor": "the cat", "positive": "sat on the mat", "negatives": ["a dog ran", "the judge"]},
    {"anchor": "the cat", "positive": "slept", "negatives": []},
    {"anchor": "an old cat", "positive": "sat on the mat", "negatives": ["slept"]},
    {"anchor": "the doctor worked", "positive": "in the hospital all day", "negatives": []},
    {"anchor": "a bird", "positive": "the doctor worked", "negatives": ["sat on the mat"]},
]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("similar")
    pairs = [{"anchor": anchor, "positive": positive} for anchor, positive in ASKED]
    scored = [
        {"sentence1": anchor, "sentence2": ASKED[n - n % 3][1], "score": 5 * (ASKED[n - n % 3][1] == positive)}
        for n, (anchor, positive) in enumerate(ASKED)
    ]
    made = {"pairs": pairs[:60], "held": pairs[60:], "scored": scored, "tangled": TANGLED, "plain": lines(40)}
    return {name: write(root / f"{name}.jsonl", records) for name, records in made.items()}


@pytest.fixture
def job(tiny_bert, files, tmp_path):
    return Job(tiny_bert, files["pairs"], tmp_path, "embed", valid_data=files["held"], steps=2)


@pytest.fixture
def uncompiled():
    """On Linux, each new graph runs g++."""
    mx.disable_compile()
    yield
    enable_compile()


def first_step(job, **changes):
    """The run, and the mean loss and gradients of a step over all the data."""
    settings = EmbedStudentSettings(**job.settings(batch_size=1000, dtype="float32", **changes))
    run = prepare(settings, Cluster(), RunFolder(settings.output), None, 0.0)
    sizes = {"batch_size": run.batch_size, "micro_batch_size": run.plan.micro_batch_size}
    batch = next(step_batches(run.objective, run.train_rows, seed=0, **sizes))
    sums, gradients, _ = run.stepper.gradients(batch)
    return run, sums["examples"] / run.batch_size, gradients


def assert_equals_pytorch(job, loss_of, pooling="mean", **changes):
    """``loss_of`` is given a function from a text to its unit vector."""
    folder = job.options["model"]
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )

    def vector(text):
        states = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]
        pooled = {"mean": states.mean(0), "max": states.max(0).values, "cls": states[0]}[pooling]
        return pooled / pooled.norm()

    expected = loss_of(vector)
    expected.backward()
    _, loss, gradients = first_step(job, pooling=pooling, dropout=0.0, **changes)
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    for name, gradient in gradients.items():
        theirs = model.get_parameter(FAMILIES["bert"].hf_name(name, ENCODER)).grad
        np.testing.assert_allclose(gradient, theirs, atol=3e-5, rtol=1e-3, err_msg=name)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(("pooling", "size"), [("mean", 5), ("mean", 1), ("max", 2), ("cls", 3)])
def test_a_split_step_has_the_loss_and_gradients_of_the_whole_batch_in_pytorch(job, files, pooling, size):
    def loss_of(vector):
        offered = [text for row in TANGLED for text in (row["positive"], *row["negatives"])]
        losses = []
        for row in TANGLED:
            related = {row["anchor"], *(other["positive"] for other in TANGLED if other["anchor"] == row["anchor"])}
            candidates = [row["positive"], *(text for text in offered if text not in related)]
            logits = torch.stack([*map(vector, candidates)]) @ vector(row["anchor"]) / 0.05
            losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(0), label_smoothing=0.1))
        return torch.stack(losses).mean()

    assert_equals_pytorch(job, loss_of, pooling, data=files["tangled"], micro_batch_size=size, label_smoothing=0.1)


@pytest.mark.usefixtures("uncompiled")
def test_scores_are_scaled_and_fitted_as_in_pytorch(job, tmp_path):
    rows = [(*ASKED[0], 5), (*ASKED[1], 0.5), (*ASKED[2], 3)]
    (tmp_path / "sts.csv").write_text("".join(f"{a},{b},{score}\n" for a, b, score in rows))

    def loss_of(vector):
        return torch.stack([(vector(a) @ vector(b) - score / 5) ** 2 for a, b, score in rows]).mean()

    assert_equals_pytorch(job, loss_of, data=tmp_path / "sts.csv", micro_batch_size=2)


def test_identical_embeddings_give_the_log_of_the_batch_size_and_rescaling_changes_nothing():
    texts = mx.repeat(mx.arange(7)[:, None], 2, axis=1)
    assert float(contrastive_loss(unit(mx.ones((7, 2, 5))), texts, 0.05)) / 7 == pytest.approx(math.log(7), rel=1e-5)
    vectors, scales = mx.random.normal((7, 2, 5), key=mx.random.key(0)), mx.arange(1, 15).reshape(7, 2, 1)
    plain, scaled = (float(contrastive_loss(unit(each), texts, 0.05)) for each in (vectors, vectors * scales))
    assert scaled == pytest.approx(plain, rel=1e-5)


@pytest.mark.usefixtures("uncompiled")
def test_simcse_sees_two_dropouts_of_a_text_even_where_the_model_has_none(job, files, tiny_modernbert):
    options = {"model": tiny_modernbert, "data": files["plain"], "pooling": "cls", "temperature": 0.5}
    run, loss, whole = first_step(job, **options)
    batch = next(step_batches(run.objective, run.train_rows, seed=0, batch_size=4, micro_batch_size=4))
    views = np.array(run.objective.features(batch.parts[0].arrays)[0])
    assert ((views[:, 0] * views[:, 1]).sum(axis=1) < 0.999).all()
    assert np.abs(whole["extras.weight"]).max() > 0
    _, split_loss, split = first_step(job, micro_batch_size=16, grad_checkpoint=True, **options)
    assert split_loss == pytest.approx(loss, rel=1e-5)
    for name, gradient in whole.items():
        np.testing.assert_allclose(split[name], gradient, atol=1e-5, err_msg=name)


@pytest.mark.usefixtures("in_float32")
def test_training_learns_to_retrieve_and_reports_what_sentence_transformers_would_find(job):
    result = job(steps=60, batch_size=12, dropout=0.0)
    objectives.assert_beats(result, "accuracy", 0.5)
    anchors, positives = (their_vectors(result.output, list(texts)) for texts in zip(*ASKED[60:], strict=True))
    logits = torch.tensor(anchors @ positives.T) / 0.05
    assert result.after["loss"] == pytest.approx(-logits.log_softmax(1).diag().mean().item(), rel=1e-2, abs=1e-5)
    anchors, positives = (
        their_vectors(job.options["model"], list(texts), normalize_embeddings=True)
        for texts in zip(*ASKED[60:], strict=True)
    )
    cosines = anchors @ positives.T
    ranks = (cosines >= cosines.diagonal()[:, None]).sum(axis=1)
    assert (result.before["accuracy"], result.before["mrr"]) == pytest.approx((np.mean(ranks == 1), np.mean(1 / ranks)))
    assert_same_vectors(result.output)
    report = transformers.AutoModel.from_pretrained(result.output, add_pooling_layer=False, output_loading_info=True)[1]
    assert not any(report.values())


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("loss", ["simcse", "contrastive", None])
@pytest.mark.usefixtures("in_float32")
def test_scored_pairs_can_train_with_any_loss_and_are_judged_by_spearman(job, files, loss):
    result = job(data=files["scored"], valid_data=files["scored"], loss=loss)
    rows = [json.loads(line) for line in files["scored"].read_text().splitlines()]
    first, second = (embed([row[key] for row in rows], model=result.output) for key in ("sentence1", "sentence2"))
    expected = spearmanr((first * second).sum(axis=1), [row["score"] for row in rows]).statistic
    assert result.after["spearman"] == pytest.approx(expected, abs=1e-3)
    assert result.after != result.before


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("data", ["tangled", "plain"])
def test_micro_batches_change_neither_steps_nor_metrics(job, files, data):
    objectives.assert_micro_batches_change_nothing(job, data=files[data], valid_data=files[data])


def test_two_machines_keep_all_the_negatives(job, files):
    objectives.assert_machines_change_nothing(job, data=files["tangled"], batch_size=3, micro_batch_size=1)


@pytest.mark.usefixtures("uncompiled")
def test_simcse_resumes_exactly_with_its_projection_and_dropout(job, files, tiny_modernbert):
    whole = objectives.assert_resumes_exactly(job, model=tiny_modernbert, data=files["plain"], pooling="cls")
    assert_same_vectors(whole.output)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.usefixtures("in_float32")
def test_a_continued_embedder_keeps_its_recipe_through_lora_and_resuming(job, tiny_bert, tmp_path):
    prompts = {"query": "is it ", "document": "it is "}
    base = make_embedder(tiny_bert, tmp_path / "base", ["mean", "cls"], include_prompt=False, length=9, prompts=prompts)
    whole = objectives.assert_resumes_exactly(job, model=base, max_seq_length=None, lora_rank=2)
    anchors, positives = (
        their_vectors(base, list(texts), prompt_name=name, normalize_embeddings=True)
        for texts, name in zip(zip(*ASKED[60:], strict=True), prompts, strict=True)
    )
    logits = torch.tensor(anchors @ positives.T) / 0.05
    assert whole.before["loss"] == pytest.approx(-logits.log_softmax(1).diag().mean().item(), rel=1e-4)

    resumed = tmp_path / "broken"
    ours = assert_same_vectors(resumed, prompt_name="query")
    assert np.abs(ours - their_vectors(base, prompt_name="query")).max() > 1e-3
    (base / "model.safetensors").write_bytes((resumed / "model.safetensors").read_bytes())
    np.testing.assert_allclose(ours, their_vectors(base, TEXTS, prompt_name="query"), atol=2e-5)


@pytest.mark.usefixtures("uncompiled")
def test_prompts_given_in_training_are_saved(job):
    result = job(steps=1, prompt="a ", query_prompt="is it ")
    saved = read_json(result.output / "config_sentence_transformers.json")
    assert saved["prompts"] == {"default": "a ", "query": "is it ", "document": "a "}
    np.testing.assert_allclose(assert_same_vectors(result.output), their_vectors(result.output, prompt="a "), atol=2e-5)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (["pairs"], {"loss": "cosine"}, "needs scores"),
        (["plain"], {"loss": "contrastive"}, "second column of text"),
        (["plain"], {"dropout": 0}, "dropout alone"),
        (["pairs"], {"batch_size": 1}, "no negatives"),
        (["pairs", "scored"], {}, "scored.jsonl, line 1: this is a scored pair"),
    ],
)
def test_a_run_that_could_not_learn_is_refused(job, files, data, options, message):
    with pytest.raises(MlxMlmError, match=message):
        job(data=[files[name] for name in data], **options)
