"""XLNet's files and fine-tuning heads, against transformers. The tests of its objective cover the query stream."""

import json
import shutil

import mlx.core as mx
import numpy as np
import peft
import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.pretrained.loading import load, load_for
from mlx_mlm.pretrained.tokenizer_files import read_tokenizer
from tests.support.corpus import lines
from tests.support.heads import QA, SEQUENCE, TOKEN, headed, write
from tests.support.objectives import assert_resumes_exactly, in_transformers
from tests.support.runs import Job
from tests.support.xlnet import make_xlnet, their_inputs

TEXTS = ["The cat sat.", "An old dog ran to the market, and it was good.", "ok"]


@pytest.fixture(scope="module")
def xlnet(tmp_path_factory):
    return make_xlnet(tmp_path_factory.mktemp("xlnet"))


def with_keys(source, folder, **keys):
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | keys))
    return folder


def test_the_tokenizer_gives_the_ids_of_transformers_from_either_file_and_once_saved(xlnet, tmp_path):
    theirs = transformers.AutoTokenizer.from_pretrained(xlnet)
    theirs.save_pretrained(tmp_path / "json")
    texts = ["The Cat (in Paris), ok.", "  Café naïve ﬁn ① 東京\t12 \n", "``It's'' the  <mask>. dog<sep>cat<eop>", ""]
    for folder in (xlnet, tmp_path / "json"):
        ours = read_tokenizer(folder, "xlnet")[0]
        assert (ours.size, ours.special_ids) == (len(theirs), {*theirs.all_special_ids})
        for text in texts:
            for parts in ([text], [text, "A dog."]):
                expected, found = theirs(*parts, return_token_type_ids=True), ours.backend.encode(*parts)
                assert (found.ids, found.type_ids) == (expected.input_ids, expected.token_type_ids)
    saved = transformers.AutoTokenizer.from_pretrained(mlx_mlm.convert(xlnet, tmp_path / "saved", to="hf"))
    assert saved(texts, padding=True).input_ids == theirs(texts, padding=True).input_ids


def test_to_mlx_and_back_returns_every_tensor_even_from_a_pickle(xlnet, tmp_path):
    tensors = load_file(xlnet / "model.safetensors")
    pickled = with_keys(xlnet, tmp_path / "pickled", untie_r=True, mem_len=None)
    (pickled / "model.safetensors").unlink()
    torch.save(in_transformers(xlnet, "XLNetLMHeadModel").state_dict(), pickled / "pytorch_model.bin")
    for number, source in enumerate((xlnet, pickled)):
        converted = mlx_mlm.convert(source, tmp_path / f"mlx{number}", to="mlx")
        back = mlx_mlm.convert(converted, tmp_path / f"hf{number}", to="hf")
        torch.testing.assert_close(load_file(back / "model.safetensors"), tensors, rtol=0, atol=0)
    in_transformers(back, "XLNetLMHeadModel")


def test_vectors_are_the_mean_of_transformers_states_and_8_bits_stay_close(xlnet, path, tmp_path):
    inputs = their_inputs(xlnet, TEXTS)
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(xlnet)(**inputs)[0]
    real = inputs.attention_mask[:, :, None]
    expected = (states * real).sum(1) / real.sum(1)
    np.testing.assert_allclose(mlx_mlm.load(xlnet).embed(TEXTS, normalize=False), expected, atol=1e-4)
    small = mlx_mlm.convert(xlnet, tmp_path / "small", quantize=8)
    for found in (
        mlx_mlm.load(small).embed(TEXTS, normalize=False),
        mlx_mlm.load(xlnet).embed(TEXTS, normalize=False, quantize=8),
    ):
        assert 0 < np.abs(found - expected.numpy()).max() < 0.1


def assert_same_classes(folder, inputs):
    """Each of ``inputs`` is a text, or each is a pair."""
    columns = [inputs] if isinstance(inputs[0], str) else map(list, zip(*inputs, strict=True))
    reference = in_transformers(folder, SEQUENCE)
    with torch.no_grad():
        expected = reference(**their_inputs(folder, *columns)).logits.softmax(1)
    found = [
        [each.scores[label] for label in reference.config.label2id]
        for each in mlx_mlm.load(folder).predict(inputs, top_k=3)
    ]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("types", [True, False])
def test_a_classifier_of_transformers_gives_the_same_scores_with_or_without_token_types(xlnet, types, tmp_path):
    folder = headed(xlnet, tmp_path / "classifier", SEQUENCE, ["a", "b", "c"])
    if types:
        (folder / "tokenizer_config.json").unlink()
    assert ("token_type_ids" in their_inputs(folder, TEXTS)) == types
    assert_same_classes(folder, TEXTS)
    assert_same_classes(folder, list(zip(TEXTS, reversed(TEXTS), strict=True)))


@pytest.mark.pretend_gpu
@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}, {"lora_rank": 2, "lora_targets": "mlp"}])
def test_a_classifier_resumes_and_loads_in_transformers_and_peft(xlnet, options, tmp_path):
    records = [{"text": text, "label": "ab"[len(text) % 2]} for text in lines(16)]
    job = Job(xlnet, write(tmp_path / "train.jsonl", records), tmp_path, "classify", valid_fraction=0, **options)
    folder = assert_resumes_exactly(job).output
    assert_same_classes(folder, TEXTS)
    name = "transformer.layer.0.rel_attn.q"
    before, after = (load_file(each / "model.safetensors")[name] for each in (xlnet, folder))
    assert torch.equal(before, after) == (folder / "adapter").exists() == ("lora_targets" in options)
    if "lora_targets" in options:
        adapted = peft.PeftModel.from_pretrained(
            in_transformers(folder / "adapter" / "base", SEQUENCE), folder / "adapter"
        )
        inputs = their_inputs(folder, TEXTS)
        torch.testing.assert_close(adapted.eval()(**inputs).logits, in_transformers(folder, SEQUENCE)(**inputs).logits)
        ours, merged = (mlx_mlm.load(each).predict(TEXTS)[0].score for each in (folder / "adapter", folder))
        assert ours == pytest.approx(merged, abs=1e-5)


def test_a_tagger_loads_in_transformers_with_the_same_logits(xlnet, tmp_path):
    records = [{"tokens": ["The", "cat", "sat"], "ner_tags": ["O", "B-PET", "O"]}]
    folder = Job(xlnet, write(tmp_path / "train.jsonl", records), tmp_path, "ner", valid_fraction=0, steps=20)().output
    assert [entity.text for entity in mlx_mlm.load(folder).predict("The cat sat")[0].entities] == ["cat"]
    model, inputs = load_for(folder, None).model, their_inputs(folder, TEXTS[1])
    expected = in_transformers(folder, TOKEN)(**inputs).logits[0].detach()
    np.testing.assert_allclose(model.classifier(model(Inputs.of(inputs.input_ids.numpy()))), expected, atol=1e-4)


def test_an_answer_comes_from_a_context_before_the_question_and_no_answer_from_the_last_token(xlnet, tmp_path):
    question, contexts = "Who ran?", ["The old dog ran.", "It was good, and the cat sat in the old market."]
    records = [
        {"question": question, "context": contexts[0], "answers": {"text": ["The"], "answer_start": [0]}},
        {"question": question, "context": contexts[1], "answers": {"text": [], "answer_start": []}},
    ]
    data = write(tmp_path / "train.jsonl", records)
    ours = Job(xlnet, data, tmp_path, "qa", valid_fraction=0, steps=30, max_seq_length=64, dropout=0.0)().output
    assert [each.answer for each in mlx_mlm.load(ours).predict(contexts, question=question)] == ["The", ""]
    assert mlx_mlm.evaluate_task(data, model=ours)["exact_match"] == 1
    for folder in (ours, headed(xlnet, tmp_path / "theirs", QA)):
        reference, losses = in_transformers(folder, QA), []
        for context, text in zip(contexts, ("The", None), strict=True):
            inputs = their_inputs(folder, context, question)
            start, end = (0, inputs.char_to_token(len(text) - 1)) if text else (inputs.input_ids.shape[1] - 1,) * 2
            positions = {"start_positions": torch.tensor([start]), "end_positions": torch.tensor([end])}
            losses.append(reference(**inputs, **positions).loss.item())
        assert mlx_mlm.evaluate_task(data, model=folder, abstain=True)["loss"] == pytest.approx(
            np.mean(losses), abs=1e-4
        )


def test_an_embedder_gives_the_same_vectors_in_sentence_transformers(xlnet, tmp_path):
    from sentence_transformers import SentenceTransformer

    data = write(
        tmp_path / "train.jsonl",
        [{"anchor": a, "positive": b} for a, b in zip(lines(8), lines(8, seed=1), strict=True)],
    )
    folder = Job(xlnet, data, tmp_path, "embed", valid_fraction=0, steps=2)().output
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(mlx_mlm.load(folder).embed(TEXTS), expected, atol=1e-4)


def test_dropout_disturbs_the_states_as_much_as_in_transformers(xlnet):
    """Except that of the table of distances, which is left out."""
    model, reference = load(xlnet).model, transformers.AutoModel.from_pretrained(xlnet).train()
    reference.dropout.register_forward_hook(lambda _, given, result: given[0] if len(result) == 24 else result)
    ids, types = np.tile(np.arange(20, 32), (400, 1)), np.tile([0] * 11 + [2], (400, 1))
    torch.manual_seed(0)
    with torch.no_grad():
        expected = reference(torch.tensor(ids), token_type_ids=torch.tensor(types))[0].var(dim=0).mean().item()
    ours = np.array(model(Inputs.of(ids)._replace(noise=mx.arange(ids.size, dtype=mx.uint32))))
    assert ours.reshape(*ids.shape, -1).var(axis=0).mean() == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("keys", [{"attn_type": "uni"}, {"bi_data": True}, {"d_head": 16}, {"summary_type": "attn"}])
def test_an_option_that_is_not_implemented_is_refused_by_name(xlnet, keys, tmp_path):
    with pytest.raises(MlxMlmError, match=f"{next(iter(keys))} is"):
        load_for(with_keys(xlnet, tmp_path / "model", **keys), "sequence classification", training=True)


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["fill-mask", "--model", "{}", "The <mask> sat."], "cannot score a masked token"),
        (["score", "--model", "{}", "The cat sat."], "cannot score a masked token"),
        (["predict", "--model", "{}", "--labels", "cat,dog", "The cat sat."], "needs a masked LM"),
        (["export", "{}", "{}-onnx", "--to", "onnx"], "cannot be exported. Choose one of bert"),
        (["export", "{}", "{}.gguf", "--to", "gguf"], "cannot be exported. Choose one of bert"),
    ],
)
def test_a_command_that_cannot_use_it_says_why(xlnet, command, reason):
    done = CliRunner().invoke(main, [word.format(xlnet) for word in command])
    assert done.exit_code == 1 and reason in done.output
