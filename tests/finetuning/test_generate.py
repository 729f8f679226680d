"""`finetune generate`: pairs of a source and a target."""

import itertools
import json
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from mlx_mlm.inference.generation import checkpoint_decoding
from mlx_mlm.objectives.base import Draw
from mlx_mlm.pretrained.generation_kind import GENERATION_KEY
from mlx_mlm.pretrained.loading import load
from mlx_mlm.tasks import settings_of, task_for
from mlx_mlm.tasks.generate import task
from mlx_mlm.tasks.generate.scoring import reference_for, rouge_l
from tests.support.bart import make_bart
from tests.support.checkpoints import edit_json
from tests.support.corpus import lines, sentence
from tests.support.finetuned import write_jsonl
from tests.support.objectives import (
    assert_machines_change_nothing,
    assert_micro_batches_change_nothing,
    assert_resumes_exactly,
    in_transformers,
)
from tests.support.runs import Job, column
from tests.support.t5 import make_t5

PAIRS = [(source, sentence(random.Random(source))) for source in lines(40) if len(source) < 130][:7]


def write_pairs(path, pairs):
    return write_jsonl(path, [{"source": source, "target": target} for source, target in pairs])


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_bert, tiny_modernbert):
    root = tmp_path_factory.mktemp("writers")
    t5 = make_t5(root / "t5", "1.1", num_decoder_layers=2)  # The cache of transformers has the encoder's depth.
    found = {"bart": make_bart(root / "bart"), "t5": t5, "unilm": tiny_bert}
    edit_json(root / "bart" / "generation_config.json", min_length=30, num_beams=2)
    for kind in ("causal", "diffusion"):
        found[kind] = shutil.copytree(tiny_bert, root / kind)
        edit_json(root / kind / "config.json", **{GENERATION_KEY: {"format_version": 1, "kind": kind}})
    return found | {"modernbert": tiny_modernbert}


@pytest.fixture
def job_for(models, tmp_path):
    def job(name, pairs=PAIRS, **options):
        data = write_pairs(tmp_path / "pairs.jsonl", pairs)
        return Job(models[name], data, tmp_path, "generate", **{"max_seq_length": None, "valid_fraction": 0} | options)

    return job


def prepared(job):
    """The objective of a run, and its examples."""
    job = task_for(settings_of("generate").build(job.settings()))
    pretrained = job.starting_model()
    job.resolve_settings(pretrained)
    pretrained.config_keys[GENERATION_KEY] = {"format_version": 1, "kind": job.kind, "pairs": True}
    data = job.read(pretrained)
    return job.objective(pretrained, data), data.train


@pytest.mark.parametrize("name", ["bart", "t5"])
def test_a_decoders_loss_is_that_of_transformers(models, job_for, name, path, in_float32):
    sources, targets = map(list, zip(*PAIRS, strict=True))
    tokenizer = transformers.AutoTokenizer.from_pretrained(models[name])
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    model = in_transformers(models[name], "AutoModelForSeq2SeqLM")
    loss = model(**batch).loss
    loss.backward()
    norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm()

    output = job_for(name)(steps=1, batch_size=7, micro_batch_size=4, dropout=0.0).output
    assert column(output, "loss") == [pytest.approx(loss.item(), rel=1e-5)]
    assert column(output, "grad_norm") == [pytest.approx(norm.item(), rel=1e-3)]


@pytest.mark.parametrize("kind", ["causal", "unilm", "diffusion"])
def test_an_encoders_loss_is_that_of_transformers_with_the_same_masks(models, job_for, kind):
    objective, examples = prepared(job_for(kind))
    batch = objective.batch(examples.take(np.array([*range(7), -1])), None)
    inputs, targets, _ = batch.arrays
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(models["unilm"]), in_transformers(models["unilm"])
    read, total, count = iter(np.array(inputs.ids).tolist()), 0.0, 0
    for source, target in PAIRS:
        ids, types = (tokenizer(source, target)[name] for name in ("input_ids", "token_type_ids"))
        if kind == "diffusion":
            spare = objective.scorer.decoding.max_tokens + 1 - sum(types)
            ids, types = ids + [tokenizer.sep_token_id] * spare, types + [1] * spare
        ids, types, given = map(torch.tensor, (ids, types, list(itertools.islice(read, len(ids)))))
        masked = given == tokenizer.mask_token_id
        assert torch.equal(given[~masked], ids[~masked]) and not masked[types == 0].any()
        ranks = torch.arange(len(ids)) * {"causal": 1, "unilm": types, "diffusion": 0}[kind]
        mask = torch.where(ranks <= ranks[:, None], 0.0, -1e9)[None, None]
        with torch.no_grad():
            logits = model(given[None], attention_mask=mask, token_type_ids=types[None] * (kind != "causal")).logits[0]
        logits, chosen = (logits.roll(1, 0), types == 1) if kind == "causal" else (logits, masked)
        tokens = int(types.sum()) - 1 if kind == "diffusion" else int(chosen.sum())
        total += tokens * torch.nn.functional.cross_entropy(logits[chosen], ids[chosen]).item()
        count += tokens
    assert batch.counts == {"written": count}
    assert objective.sums((inputs, targets), training=False)["written"].item() == pytest.approx(total, rel=1e-5)


@pytest.mark.parametrize("name", ["bart", "t5", "modernbert", "causal", "diffusion"])
def test_a_model_learns_to_reverse_words_and_generate_writes_them(job_for, tmp_path, name):
    words = [each for size in (1, 2) for each in itertools.permutations(["cat", "dog", "judge"], size)]
    pairs = [(" ".join(each), " ".join(reversed(each))) for each in words]
    valid = write_pairs(tmp_path / "valid.jsonl", pairs)
    options = {"batch_size": 18, "learning_rate": 1e-2, "dropout": 0.0, "max_target_length": 7}
    job = job_for(name, 2 * pairs, valid_fraction=None, valid_data=valid, **options)
    result = job(steps=200 if name == "diffusion" else 100)
    assert result.before["exact_match"] == 0 and result.after["exact_match"] == result.after["rouge_l"] == 1

    sources, targets = map(list, zip(*pairs, strict=True))
    written = mlx_mlm.generate(sources, model=result.output)
    assert [(each.text, each.finished) for each in written] == [(target, True) for target in targets]
    printed = CliRunner().invoke(main, ["eval", "--model", str(result.output), "--data", str(valid), "--json"]).stdout
    assert json.loads(printed) == pytest.approx(result.after | {"examples": 9}, abs=1e-3)
    assert "Held-out rouge l" in (result.output / "report.html").read_text()
    with pytest.raises(MlxMlmError, match="Use `mlx-mlm generate`"):
        mlx_mlm.predict("cat", model=result.output)
    if name in ("bart", "t5"):  # The code of the model card, with no rule left from the starting model.
        code = (result.output / "README.md").read_text().split("```")[1].removeprefix("python")
        code = code.replace("path/to/this/folder", str(result.output)).replace("A source text.", "cat dog")
        exec(code, {"print": (shown := []).append})
        assert shown == ["dog cat"]


@pytest.mark.pretend_gpu
@pytest.mark.parametrize(("name", "options"), [("bart", {"lora_rank": 2}), ("diffusion", {})])
def test_a_run_resumes_exactly(job_for, name, options):
    output = assert_resumes_exactly(job_for(name, valid_fraction=0.3, max_target_length=6), **options).output
    assert mlx_mlm.task_of(output) == "generate"
    assert json.loads((output.with_name("broken") / "generation_config.json").read_text())["max_new_tokens"] == 6


@pytest.mark.parametrize("name", ["t5", "unilm"])
def test_micro_batches_change_nothing(job_for, name, in_float32):
    assert_micro_batches_change_nothing(job_for(name))


def test_two_machines_take_the_steps_of_one_and_write_the_same_texts(job_for):
    assert_machines_change_nothing(job_for("t5", valid_fraction=0.3, max_target_length=6))


@pytest.mark.parametrize("name", ["bart", "unilm", "diffusion"])
def test_batches_have_few_shapes_and_little_padding(job_for, name):
    texts = [text[:200] for text in lines(400)]
    objective, examples = prepared(job_for(name, zip(texts, reversed(texts), strict=True)))
    shapes, used, slots = set(), 0, 0
    for indices in examples.order(0, 0).reshape(-1, 16):
        inputs, targets = objective.batch(examples.take(indices), Draw(0, np.zeros((16, 1), int))).arrays
        shapes.add(((inputs.source if name == "bart" else inputs).ids.size, targets.ids.size))
        used, slots = used + np.count_nonzero(targets.weights), slots + targets.ids.size
    assert len(shapes) <= 6 and used > 0.8 * slots


def test_a_run_writes_a_sample_of_the_held_out_texts_and_eval_writes_all(job_for, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(task, "WRITTEN_IN_A_RUN", 3)
    seen = []
    monkeypatch.setattr(task.Scorer, "__call__", lambda _, pairs: [seen.append(each) or (1, 1) for _, each in pairs])
    job = job_for("unilm", valid_fraction=None, valid_data=tmp_path / "pairs.jsonl")
    output = job(steps=1, batch_size=2, max_target_length=4).output
    assert "Cut to 4 tokens: 7 targets" in caplog.text
    mlx_mlm.evaluate_task(tmp_path / "pairs.jsonl", model=output, batch_size=2)
    whole = [reference_for(target, load(output).tokenizer) for _, target in PAIRS]
    assert seen == 2 * whole[:5:2] + whole


def test_a_reference_is_what_the_tokenizer_can_write_unless_it_has_unknown_tokens(tiny_bert):
    tokenizer = load(tiny_bert).tokenizer
    assert [reference_for(text, tokenizer) for text in ("The  Cat", "The ☃")] == ["the cat", "The ☃"]


def test_rouge_l_counts_the_longest_common_subsequence():
    rng = random.Random(0)
    for _ in range(100):
        first, second = (rng.choices(["a", "bé", "c3"], k=rng.randrange(1, 8)) for _ in range(2))
        own, other = (
            {each for size in range(8) for each in itertools.combinations(words, size)} for words in (first, second)
        )
        expected = 2 * max(map(len, own & other)) / (len(first) + len(second))
        assert rouge_l(", ".join(first).upper(), " ".join(second)) == pytest.approx(expected)
    assert rouge_l("", "a") == rouge_l("!", "!") == 0


@pytest.mark.parametrize(
    ("name", "header", "options"),
    [
        ("a.csv", "id,summary,article", {}),
        ("a.csv", "id,title,text", {}),
        ("a.csv", "id,de,en", {"text_field": "en"}),
        ("a.csv", "input,output,prompt", {"text_field": "prompt"}),
        ("a.jsonl", "id,completion,prompt", {}),
        ("a.jsonl", "notes,de,en", {"text_field": "en", "label_field": "de"}),
        ("a.tsv", None, {}),
    ],
)
def test_columns_are_found_by_name_by_flag_or_by_order(tmp_path, name, header, options):
    rows = [(str(number), target, source) for number, (source, target) in enumerate([*PAIRS, ("No target.", "")])]
    if header is None:
        (tmp_path / name).write_text("".join(f"{source}\t{target}\n" for _, target, source in rows))
    elif name == "a.csv":
        (tmp_path / name).write_text("\n".join([header, *(",".join(map(json.dumps, row)) for row in rows)]))
    else:
        write_jsonl(tmp_path / name, [dict(zip(header.split(","), row, strict=True)) for row in rows])
    found = mlx_mlm.inspect(tmp_path / name, task="generate", samples=7, **options)
    assert [(*each["texts"], each["label"]) for each in found.samples] == PAIRS
    assert found.skipped == {"skipped rows with no label": 1}


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ("en de", {}, "no obvious column for the source.*--text-field"),
        ("instruction input output", {}, "no obvious column for the source"),
        ("source de fr", {}, "no obvious column for the target.*--label-field"),
        ("source target", {"max_target_length": 80}, "writes at most 79 tokens"),
    ],
)
def test_what_is_unclear_or_cannot_work_is_refused(tiny_bert, tmp_path, columns, options, message):
    data = write_jsonl(tmp_path / "a.jsonl", [dict.fromkeys(columns.split(), text) for text, _ in PAIRS])
    with pytest.raises(MlxMlmError, match=message):
        mlx_mlm.finetune("generate", data, model=tiny_bert, output=tmp_path / "run", **options)
    assert not (tmp_path / "run" / "run.json").exists()


def test_eval_refuses_an_encoder_that_never_saw_pairs(models, tmp_path):
    with pytest.raises(MlxMlmError, match="not trained on pairs"):
        mlx_mlm.evaluate_task(write_pairs(tmp_path / "a.jsonl", PAIRS), model=models["causal"], task="generate")


@pytest.mark.parametrize("name", ["t5", "diffusion"])
def test_the_length_that_a_model_learned_stays_with_its_adapter_and_its_merges(job_for, models, tmp_path, name):
    def limit(folder):
        return checkpoint_decoding(load(folder)).max_tokens

    job = job_for(name, steps=1, lora_rank=2)
    first = job("first", max_target_length=6).output
    second = job("second", model=first, max_target_length=5).output
    merged = mlx_mlm.merge(first, models[name], output=tmp_path / "merged").output
    assert [limit(each) for each in (first / "adapter", merged, second / "adapter")] == [6, 6, 5]
    if name == "diffusion":
        (tmp_path / "text.txt").write_text("\n".join(lines(20)))
        plain = Job(first, tmp_path / "text.txt", tmp_path)("plain", objective="diffusion", steps=1).output
        assert not (plain / "generation_config.json").exists()


def test_targets_that_the_model_cannot_spell_get_a_warning(job_for, caplog):
    prepared(job_for("unilm", [(source, "the ☃") for source, _ in PAIRS]))
    assert "7 of their 14 tokens are outside its vocabulary" in caplog.text
