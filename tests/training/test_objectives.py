"""SpanBERT, MAE-LM, ExLM and the sentence tasks, as whole runs."""

import json
import logging

import numpy as np
import pytest
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from mlx_mlm.data.masking.strategies import SpanMasker
from mlx_mlm.data.segment_pairs import PairedRows
from mlx_mlm.objectives.mlm import EVALUATION_SEED
from tests.objectives.packed import tokenized
from tests.support.corpus import lines
from tests.support.objectives import (
    assert_beats,
    assert_loads_in_transformers,
    assert_machines_change_nothing,
    assert_micro_batches_change_nothing,
    assert_resumes_exactly,
    majority_share,
    prose,
    prose_job,
    unigram_entropy,
)
from tests.support.runs import Job, column, weights
from tests.support.tiny import make_tiny

# The family, the options, and the class that loads the result.
KINDS = {
    "spanbert": ("roberta", {"objective": "spanbert"}, "AutoModelForMaskedLM"),
    "mae-lm": ("modernbert", {"objective": "mae-lm"}, "AutoModel"),
    "exlm": ("modernbert", {"objective": "exlm"}, "AutoModelForMaskedLM"),
    "diffusion": ("bert", {"objective": "diffusion"}, "AutoModelForMaskedLM"),
    "causal": ("bert", {"objective": "causal"}, "AutoModelForCausalLM"),
    "causal first": ("modernbert", {"causal_share": 0.7}, "AutoModelForMaskedLM"),
    "unilm": ("bert", {"objective": "unilm"}, "AutoModelForMaskedLM"),
    "nsp": ("bert", {"sentence_task": "nsp"}, "AutoModelForPreTraining"),
    "sop": ("distilbert", {"sentence_task": "sop"}, "AutoModelForMaskedLM"),
}
HUB_MODEL = "google/bert_uncased_L-2_H-128_A-2"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("\n".join(lines(100)))
    return path


@pytest.fixture
def job_of(tiny_of, text, tmp_path):
    def job_of(name, **changes):
        family, options, _ = KINDS[name]
        usual = {"model": tiny_of(family), "data": text, "dropout": 0.1, "report_examples": 0, "valid_fraction": 0.06}
        return Job(root=tmp_path, **usual | options | changes)

    return job_of


@pytest.mark.parametrize(
    ("objective", "metrics"),
    [("spanbert", ["mlm_loss", "boundary_loss"]), ("mae-lm", ["loss"]), ("exlm", ["token_loss"])],
)
def test_a_new_model_learns_real_text_beyond_its_unigram_entropy(objective, metrics, tmp_path):
    shape = {"hidden_size": 64, "num_hidden_layers": 1}
    job = prose_job(tmp_path, config=shape, objective=objective, steps=400, learning_rate=3e-3, mask_rate=0.3)
    result = job()
    for metric in metrics:
        assert_beats(result, metric, unigram_entropy(job, result))


def test_a_new_model_learns_the_order_of_sentences_that_show_it(tmp_path):
    """Unmarked, the order of so little prose is beyond a model of this size."""
    job = prose_job(tmp_path, config={"num_hidden_layers": 1}, sentence_task="sop", steps=100, learning_rate=3e-3)
    for path in (job.options["data"], job.options["valid_data"]):
        words = [line.replace(".", "").split() for line in path.read_text(encoding="utf-8").split("\n")]
        marked = (f"first {' '.join(each[:3])}. then {' '.join(each[3:6])}." for each in words)
        path.write_text("\n".join(marked), encoding="utf-8")
    assert_beats(job(), "sop_accuracy", 0.8)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.pretend_gpu
def test_a_run_resumes_exactly_and_its_result_loads_in_transformers(job_of, name):
    assert_loads_in_transformers(assert_resumes_exactly(job_of(name)).output, KINDS[name][2])


@pytest.mark.parametrize("name", KINDS)
def test_a_step_is_the_same_in_micro_batches_and_with_checkpointed_activations(job_of, name):
    assert_micro_batches_change_nothing(job_of(name))


@pytest.mark.parametrize("name", ["spanbert", "mae-lm", "exlm", "diffusion", "causal first", "unilm", "nsp"])
def test_two_machines_take_the_steps_of_one(job_of, name):
    assert_machines_change_nothing(job_of(name))


@pytest.mark.parametrize("name", ["spanbert", "mae-lm", "exlm", "causal", "nsp"])
def test_lora_resumes_and_changes_only_what_it_adapts(job_of, name):
    job = job_of(name, lora_rank=2, packing="none")
    folder = assert_resumes_exactly(job).output
    assert_loads_in_transformers(folder, KINDS[name][2])
    before, after = (
        {n.removeprefix("model."): w for n, w in weights(f).items()} for f in (job.options["model"], folder)
    )
    changed = {name for name in before.keys() & after.keys() if not np.array_equal(before[name], after[name])}
    assert changed and all(after[name].ndim == 2 and "embeddings" not in name for name in changed)


@pytest.mark.parametrize("name", ["spanbert", "mae-lm", "exlm", "nsp"])
def test_half_precision_follows_float32_with_a_users_masker_that_copies_rows(job_of, name):
    job = job_of(name, steps=2, valid_fraction=0)
    masker = SpanMasker(job.options["model"], rate=0.2, predict_rate=0.3)
    wide, narrow = (column(job(dtype, dtype=dtype, masker=masker).output, "loss") for dtype in ("float32", "bfloat16"))
    assert narrow == pytest.approx(wide, rel=0.01) and narrow != wide


def test_mae_lm_says_that_its_result_fills_no_masks_and_train_gives_it_a_new_head(job_of, caplog):
    job = job_of("mae-lm", steps=2, report_examples=None)
    done = CliRunner().invoke(main, job.flags())
    folder = job.root / "run"
    assert done.exit_code == 0 and "fill-mask" not in done.output
    card = (folder / "README.md").read_text()
    assert (
        "pipeline_tag: feature-extraction" in card and "cannot fill masks" in card and "| decoder-layers | `1`" in card
    )
    assert "marked word masked" not in (folder / "report.html").read_text()
    for model in (folder, folder / "checkpoints" / "step-0000002"):
        refused = CliRunner().invoke(main, ["fill-mask", "--model", str(model), "The [MASK] sat."])
        assert refused.exit_code == 1 and "has no masked-LM head" in refused.output
    job("headed", model=folder, objective=None)
    assert "Training starts a new one" in caplog.text


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "quantize": 8}])
def test_mae_lm_resumes_with_an_untied_matrix_and_narrow_embeddings(text, tmp_path, options):
    model = make_tiny("electra", tmp_path / "model", tie_word_embeddings=False, hidden_size=64)
    job = Job(model, text, tmp_path, objective="mae-lm", decoder_layers=2, **options)
    assert_loads_in_transformers(assert_resumes_exactly(job).output, "AutoModel")


@pytest.mark.usefixtures("in_float32")
def test_exlm_reports_what_its_export_scores(job_of, tmp_path):
    held = tmp_path / "held.txt"
    held.write_text("\n".join(lines(10, seed=1)))
    result = job_of("exlm", steps=2, valid_data=held, valid_fraction=None)()
    measured = mlx_mlm.evaluate(held, model=result.output, max_seq_length=32)
    assert (result.after["mlm_loss"], result.after["accuracy"]) == pytest.approx((measured.loss, measured.accuracy))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("spanbert", {"masking": "token"}, "It takes --masking span, word, ngram, pmi, terms"),
        (
            "spanbert",
            {"objective": "exlm"},
            "For roberta, choose --objective mlm, .*mae-lm, .*spanbert.*; .* modernbert",
        ),
        ("exlm", {"model": None, "from_scratch": "tiny", "architecture": "bert"}, "cannot train a model of type bert"),
        ("exlm", {"label_smoothing": 0.1}, "--label-smoothing can only be 0"),
        ("exlm", {"decoder_layers": 2}, "--decoder-layers is for --objective mae-lm"),
        ("diffusion", {"mask_rate": 0.3}, "--mask-rate"),
        ("mae-lm", {"mask_share": 0.8}, "--mask-share can only be 1"),
        ("mae-lm", {"sentence_task": "nsp"}, "--sentence-task is for --objective mlm"),
        ("causal", {"masking": "span"}, "masks nothing, so it takes no --masking.* --causal-share"),
        ("causal", {"masker": len}, "takes no masker="),
        ("causal first", {"objective": "causal"}, "--causal-share is for --objective mlm"),
        ("causal first", {"causal_share": 1}, "less than 1"),
        ("causal first", {"predict_rate": 0.1}, "--causal-share and --predict-rate cannot be combined"),
        ("nsp", {"packing": "concat"}, "It takes --packing documents, none"),
        ("nsp", {"max_seq_length": 8}, "no room for a pair"),
        ("nsp", {"split_by": "file", "valid_fraction": 0}, "it is one document, .* use sop"),
    ],
)
def test_an_impossible_run_is_refused_with_what_is_possible(job_of, name, changes, message):
    job = job_of(name, **changes)
    with pytest.raises(MlxMlmError, match=message):
        job()
    assert not (job.root / "run" / "run.json").exists()


def test_text_of_single_sentences_gives_no_pairs_and_is_told_why(job_of, tmp_path, caplog):
    singles = [line for line in lines() if line.count(".") == 1]
    (tmp_path / "singles.txt").write_text("\n".join(singles[:50]))
    with pytest.raises(MlxMlmError, match=r"gives no pairs .* --split-by paragraph"):
        job_of("sop", data=tmp_path / "singles.txt")()
    with caplog.at_level(logging.WARNING):
        result = job_of("sop", steps=1, valid_data=tmp_path / "singles.txt", valid_fraction=None)()
    assert "sop is not evaluated" in caplog.text and "sop_loss" not in result.after
    assert column(result.output, "sop_loss")


@pytest.mark.hub
def test_berts_own_head_knows_the_next_sentence_before_any_step(tmp_path):
    # Of two subjects, since so small a model tells little more than the subject.
    (tmp_path / "held.txt").write_text("\n".join(prose()[::4] + lines(100)), encoding="utf-8")
    (tmp_path / "text.txt").write_text("\n".join(lines(20, seed=1)))
    options = {"steps": 1, "sentence_task": "nsp", "max_seq_length": 128, "split_by": "line", "report_examples": 0}
    result = Job(HUB_MODEL, tmp_path / "text.txt", tmp_path, valid_data=tmp_path / "held.txt", **options)()
    assert result.before["nsp_accuracy"] > 0.65
    assert json.loads((result.output / "config.json").read_text())["architectures"] == ["BertForPreTraining"]


@pytest.mark.hub
def test_training_on_real_text_improves_next_sentence_prediction_beyond_chance(tmp_path):
    for name, paragraphs in (("text.txt", prose()[::2]), ("held.txt", prose()[1::2])):
        (tmp_path / name).write_text("\n".join(paragraphs), encoding="utf-8")
    options = {"steps": 40, "learning_rate": 5e-4, "mask_rate": 0.03, "freeze_embeddings": True, "max_seq_length": 128}
    options |= {"sentence_task": "nsp", "valid_data": tmp_path / "held.txt", "split_by": "line", "report_examples": 0}
    result = Job(HUB_MODEL, tmp_path / "text.txt", tmp_path, **options)()
    tokenizer = mlx_mlm.load(result.output).tokenizer
    rows = PairedRows(tokenized(tokenizer, prose()[1::2]), tokenizer, 128, "nsp", share=True)
    labels = rows.take(np.arange(len(rows))).drawn(EVALUATION_SEED, 0).labels
    assert_beats(result, "nsp_accuracy", majority_share(labels[labels >= 0]) + 0.05)
