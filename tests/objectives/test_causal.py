"""--objective causal, and a causal phase before a masked one."""

import json
import logging
import re

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.data.packing import Rows
from mlx_mlm.objectives.causal import CausalLanguageModelling, CausalThenMasked, causal_batch
from mlx_mlm.objectives.mlm import MaskedLanguageModelling
from mlx_mlm.pretrained.families.base import MASKED_LM
from mlx_mlm.pretrained.generation_kind import CAUSAL_CLASSES, GENERATION_KEY
from mlx_mlm.training import divergence
from mlx_mlm.training.checkpoints import Checkpoints
from tests.objectives.packed import DRAW, assert_same_gradients, gradients, packed_rows, spans_of
from tests.support.checkpoints import IDS
from tests.support.corpus import lines
from tests.support.objectives import assert_beats, assert_same_run, in_transformers, prose_job, unigram_entropy
from tests.support.runs import Job, column, metrics
from tests.support.tiny import FAMILIES, make_tiny

HELD_OUT = [line for line in lines(12, seed=1) if len(line) < 90]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    (folder / "text.txt").write_text("\n".join(lines(60)))
    (folder / "held.txt").write_text("\n".join(HELD_OUT))
    return {"data": folder / "text.txt", "valid_data": folder / "held.txt", "split_by": "line", "report_examples": 0}


@pytest.fixture(scope="module")
def causal_bert(tiny_of, texts, tmp_path_factory):
    return Job(tiny_of("bert"), root=tmp_path_factory.mktemp("causal"), objective="causal", steps=1, **texts)().output


def keys_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("family", [*FAMILIES, "with a convolution"])
def test_logits_ignore_later_tokens_and_other_documents(tiny_of, family, tmp_path):
    folder = tiny_of(family) if family in FAMILIES else make_tiny("deberta-v2", tmp_path, conv_kernel_size=3)
    pretrained = mlx_mlm.load(folder)
    rows = packed_rows(pretrained.tokenizer)
    row, span = list(spans_of(rows.documents))[1]
    kept = np.zeros(rows.ids.shape, bool)
    kept[row, span.start : span.start + 4] = True
    changed = Rows(np.where(kept, rows.ids, 20 + rows.ids % 7), rows.documents, rows.keys)
    before, after = (np.array(pretrained.model.logits(causal_batch(each, None).arrays[0])) for each in (rows, changed))
    moved = np.abs(before - after).max(axis=1).reshape(kept.shape)
    assert moved[kept].max() == 0 and moved[~kept].min() > 0.01


@pytest.mark.pretend_gpu
def test_the_loss_and_its_gradients_are_those_of_berts_causal_class_on_each_document_alone(tiny_bert):
    pretrained = mlx_mlm.load(tiny_bert, dropout=0.0)
    rows = packed_rows(pretrained.tokenizer)
    objective = CausalLanguageModelling(pretrained.model, pretrained.tokenizer)
    loss, ours = gradients(objective, objective.batch(rows, DRAW))

    model = transformers.BertLMHeadModel.from_pretrained(tiny_bert, is_decoder=True)
    documents = [torch.tensor(rows.ids[None, row, span]).long() for row, span in spans_of(rows.documents)]
    counts = [ids.numel() - 1 for ids in documents]
    losses = [count * model(ids, labels=ids).loss for ids, count in zip(documents, counts, strict=True)]
    expected = sum(losses) / sum(counts)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(ours, "bert", MASKED_LM, model)


@pytest.mark.usefixtures("in_float32")
@pytest.mark.parametrize("family", [*CAUSAL_CLASSES, "modernbert"])
def test_a_run_reports_the_loss_that_eval_and_transformers_measure_on_its_result(tiny_of, family, texts, tmp_path):
    result = Job(tiny_of(family), root=tmp_path, objective="causal", steps=1, max_seq_length=128, **texts)()
    measured = mlx_mlm.evaluate(texts["valid_data"], model=result.output, split_by="line")

    has_class = family in CAUSAL_CLASSES
    model = in_transformers(result.output, "AutoModelForCausalLM" if has_class else "AutoModelForMaskedLM")
    losses = []
    for ids in map(torch.tensor, transformers.AutoTokenizer.from_pretrained(result.output)(HELD_OUT).input_ids):
        masks = None
        if not has_class:
            back = torch.arange(len(ids))[None, None, :, None] - torch.arange(len(ids))
            masks = {"full_attention": back >= 0, "sliding_attention": (back >= 0) & (back <= 4)}
        logits = model(ids[None], attention_mask=masks).logits[0, :-1]
        losses += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none").tolist()
    assert [result.after["loss"], measured.loss] == pytest.approx([np.mean(losses)] * 2, rel=1e-5)
    assert measured.targets == len(losses)
    card = (result.output / "README.md").read_text()
    assert ("AutoModelForCausalLM" in card) == has_class and "mask-share" not in card


def test_convert_keeps_a_model_causal_and_other_training_ends_that(causal_bert, texts, tmp_path, caplog):
    mlx_mlm.convert(causal_bert, tmp_path / "mlx", to="mlx")
    mlx_mlm.convert(tmp_path / "mlx", tmp_path / "back", to="hf")
    assert keys_of(tmp_path / "back") == keys_of(causal_bert)
    assert keys_of(causal_bert)["architectures"] == ["BertLMHeadModel"]

    masked = keys_of(Job(causal_bert, root=tmp_path, steps=1, **texts)().output)
    assert masked["architectures"] == ["BertForMaskedLM"] and not masked["is_decoder"] and GENERATION_KEY not in masked
    assert "To keep that, use --objective causal" in caplog.text


def test_an_adapter_is_causal_exactly_if_its_run_was_here_and_in_peft(causal_bert, tiny_bert, texts, tmp_path):
    import peft

    job, ids = Job(None, root=tmp_path, steps=1, lora_rank=2, **texts), torch.tensor(IDS)
    for objective, start, kind in (("causal", tiny_bert, "CausalLM"), ("mlm", causal_bert, "MaskedLM")):
        run = job(objective, objective=objective, model=start).output
        merged, adapted = (mlx_mlm.evaluate(texts["valid_data"], model=each) for each in (run, run / "adapter"))
        assert (adapted.loss, adapted.targets) == pytest.approx((merged.loss, merged.targets), rel=1e-4)
        expected = in_transformers(run, f"AutoModelFor{kind}")
        theirs = peft.AutoPeftModel.from_pretrained(run / "adapter").eval()
        assert type(theirs.get_base_model()) is type(expected)
        torch.testing.assert_close(theirs(ids).logits, expected(ids).logits, atol=1e-3, rtol=0)


def test_what_reads_both_ways_refuses_a_causal_model(causal_bert, tiny_bert, texts, tmp_path):
    for call in (
        lambda: mlx_mlm.fill_mask("The [MASK] sat.", model=causal_bert),
        lambda: mlx_mlm.score(["The cat sat."], model=causal_bert),
        lambda: mlx_mlm.embed(["The cat sat."], model=causal_bert),
        lambda: mlx_mlm.hidden_states(["The cat sat."], model=causal_bert),
        lambda: mlx_mlm.predict(["The cat sat."], model=causal_bert, labels=["cat", "dog"]),
        lambda: mlx_mlm.predict(["The cat sat."], model=causal_bert),
        lambda: mlx_mlm.merge(causal_bert, tiny_bert, output=tmp_path / "merged"),
        lambda: mlx_mlm.compare(tiny_bert, causal_bert, texts["data"]),
        lambda: mlx_mlm.export(causal_bert, tmp_path / "onnx", to="onnx"),
        lambda: Job(tiny_bert, root=tmp_path, teacher=causal_bert, **texts)(),
    ):
        with pytest.raises(MlxMlmError, match="is a causal model"):
            call()


def test_a_new_model_learns_real_text_beyond_its_unigram_entropy(tmp_path):
    job = prose_job(tmp_path, config={"num_hidden_layers": 1}, objective="causal", steps=80)
    result = job()
    assert_beats(result, "loss", unigram_entropy(job, result))


def test_the_masked_phase_has_the_batches_of_a_masked_run_with_the_whole_schedule_of_rates(tiny_bert):
    pretrained = mlx_mlm.load(tiny_bert)
    arguments, rows = (pretrained.model, pretrained.tokenizer), packed_rows(pretrained.tokenizer)
    both = CausalThenMasked(*arguments, rate=(0.6, 0.1), share=0.75)
    plain = MaskedLanguageModelling(*arguments, rate=(0.6, 0.1))
    for late, early in ((0.75, 0.0), (1.0, 1.0)):
        ours, theirs = both.batch(rows, DRAW._replace(progress=late)), plain.batch(rows, DRAW._replace(progress=early))
        assert ours.counts == theirs.counts and mx.array_equal(ours.arrays[0].ids, theirs.arrays[0].ids)
        assert ours.arrays[0].layout.key_ends is None


@pytest.mark.usefixtures("in_float32")
def test_two_phases_are_a_causal_run_whose_weights_and_moments_go_on_into_a_masked_lm(tiny_bert, texts, tmp_path):
    options = {"schedule": "constant", "warmup": 0, "save_every": 1, "keep_checkpoints": 9, "adam_beta2": 0.99}
    job = Job(tiny_bert, root=tmp_path, **options, **texts)
    causal, both = job("causal", objective="causal", steps=3), job("both", causal_share=0.7, steps=5)
    assert column(both.output, "causal_loss") == column(causal.output, "loss") == column(both.output, "loss")[:3]

    before, after = (
        Checkpoints(run.output / "checkpoints").verified(step).optimizer_state()
        for run, step in ((causal, 3), (both, 4))
    )
    squares = [name for name, moment in before.items() if moment.min() >= 0 and moment.max() > 0]
    # Moments that began again would hold only the masked step's gradient.
    assert squares and all((after[name] >= 0.9899 * before[name]).all() for name in squares)

    assert keys_of(both.output) == keys_of(job("masked", steps=1).output)
    measured = mlx_mlm.evaluate(texts["valid_data"], model=both.output, split_by="line", max_seq_length=32)
    assert both.after["loss"] == pytest.approx(measured.loss)


def test_a_run_resumes_exactly_at_the_change_of_phase_and_after_it_and_reports_it(tiny_bert, texts, tmp_path, caplog):
    options = {"causal_share": 0.5, "steps": 4, "eval_every": 1, "save_every": 1, "keep_best": True}
    job = Job(tiny_bert, root=tmp_path, **options, **texts)
    whole = job("whole")
    job.halted(3)
    with caplog.at_level(logging.INFO, "mlx_mlm"):
        job.halted(4, resume=True)
        resumed = job(resume=True)
    assert_same_run(resumed.output, whole.output)
    assert re.findall("The causal phase ended.*", caplog.text) == ["The causal phase ended with step 2."]
    assert "Up to step 2, training was causal" in (resumed.output / "report.html").read_text()


def test_the_change_of_phase_is_no_divergence_and_the_best_weights_are_masked(tiny_bert, texts, tmp_path, monkeypatch):
    """The run learns to predict well causally, and its masked losses begin far higher."""
    monkeypatch.setattr(divergence, "go_back", None)
    losses = iter([2.0, 1.0, 6.0, 7.0, 8.0, 5.0, 4.0, 4.5])  # held out: at the start, and after each step

    def evaluation(_objective, _tallies):
        return {"loss": next(losses)}

    def step_metrics(_objective, _sums, counts):
        return {"loss": 0.5 if "causal" in counts else 9.0}

    monkeypatch.setattr(CausalThenMasked, "evaluation", evaluation)
    monkeypatch.setattr(CausalThenMasked, "metrics", step_metrics)
    result = Job(tiny_bert, root=tmp_path, causal_share=0.4, steps=7, eval_every=1, patience=2, **texts)(keep_best=True)
    assert (result.steps, result.result_step) == (7, 6)


def test_a_run_too_short_for_its_masked_phase_says_so(tiny_bert, texts, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        result = Job(tiny_bert, root=tmp_path, causal_share=0.5, steps=1, **texts)()
    assert "ended in its causal phase" in caplog.text and "causal_loss" in metrics(result.output)[1]
