"""``load`` and the methods of ``Model``."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import mlx_mlm
from mlx_mlm import MlxMlmError
from tests.support.checkpoints import copy, edit_json, read_tensors, write_tensors
from tests.support.inference import with_head
from tests.support.sentences import make_embedder
from tests.support.t5 import make_t5

TEXTS = ["The cat sat.", "It", "The old dog ran in the park for 12 hours."]
RELEASED = Path(__file__).parent / "released"
CALLS = {
    "fill_mask": ["The [MASK] sat."],
    "score": TEXTS[:1],
    "embed": TEXTS,
    "predict": TEXTS,
    "hidden_states": TEXTS,
}
MASKED_LM = {"fill_mask", "score", "embed", "hidden_states"}
FINETUNED = {"predict", "embed", "hidden_states"}
# A kind of checkpoint -> the methods that it serves.
SERVES = {
    **dict.fromkeys(("masked-lm", "lora", "quantised"), MASKED_LM),
    **dict.fromkeys(("classifier", "tagger", "reranker"), FINETUNED),
    "embedder": {"embed", "hidden_states"},
    "t5": {"fill_mask", "embed", "hidden_states"},
}


@pytest.fixture(params=SERVES)
def checkpoint(request, tiny_bert, tmp_path):
    """Its kind, and a folder that the test may delete."""
    folder = tmp_path / "model"
    makers = {
        "masked-lm": lambda: copy(tiny_bert, folder),
        "lora": lambda: copy(RELEASED / "0.1.0/lora/checkpoints/step-0000002", folder),
        "quantised": lambda: copy(RELEASED / "0.1.0/quantised", folder),
        "classifier": lambda: with_head(tiny_bert, folder, "AutoModelForSequenceClassification"),
        "tagger": lambda: with_head(tiny_bert, folder, "AutoModelForTokenClassification"),
        "reranker": lambda: copy(RELEASED / "8cb962a/rerank/checkpoints/step-0000002", folder),
        "embedder": lambda: make_embedder(tiny_bert, folder, "cls", "Normalize"),
        "t5": lambda: make_t5(folder, num_layers=1, num_decoder_layers=1),
    }
    makers[request.param]()
    return request.param, folder


def test_methods_answer_as_the_functions_do_even_when_the_files_are_gone(checkpoint):
    kind, folder = checkpoint
    options = {name: {} for name in CALLS} | {"predict": {"query": "cat"} if kind == "reranker" else {}}
    if kind == "t5":
        options["fill_mask"] = {"max_pieces": 1}
    by_path = SERVES[kind] - ({"embed"} if kind == "t5" else set())
    expected = {name: getattr(mlx_mlm, name)(CALLS[name], model=folder, **options[name]) for name in by_path}
    model = mlx_mlm.load(folder)
    shutil.rmtree(folder)

    assert isinstance(model, mlx_mlm.Model)
    for name, texts in CALLS.items():
        if name not in SERVES[kind]:
            with pytest.raises(MlxMlmError, match=r"no masked-LM head|is no classifier|cannot score a masked token"):
                getattr(model, name)(texts)
            continue
        result = getattr(model, name)(texts, **options[name])
        assert len(result) == len(texts)
        np.testing.assert_equal(list(result), list(expected.get(name, result)))


def assert_states_are_those_of(theirs, folder, texts, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    found = mlx_mlm.load(folder).hidden_states(texts, **options)
    length = options.get("max_seq_length")
    for text, states in zip(texts, found, strict=True):
        parts = [text] if isinstance(text, str) else text
        inputs = tokenizer(*parts, return_tensors="pt", truncation=bool(length), max_length=length)
        with torch.no_grad():
            expected = theirs(**inputs).last_hidden_state[0].numpy()
        assert states.dtype == np.float32 and states.shape == expected.shape
        np.testing.assert_allclose(states, expected, atol=1e-4)


def test_hidden_states_are_those_of_transformers(tiny):
    assert_states_are_those_of(transformers.AutoModel.from_pretrained(tiny), tiny, TEXTS)


@pytest.mark.pretend_gpu
def test_hidden_states_of_pairs_and_of_cut_texts(tiny_bert, caplog):
    theirs = transformers.AutoModel.from_pretrained(tiny_bert)
    assert_states_are_those_of(theirs, tiny_bert, [*TEXTS, ("The cat.", "It sat.")], max_seq_length=10)
    assert "Cut to 10 tokens" in caplog.text


def test_hidden_states_of_t5_are_those_of_its_encoder(tmp_path):
    folder = make_t5(tmp_path)
    assert_states_are_those_of(transformers.T5EncoderModel.from_pretrained(folder), folder, TEXTS)


def test_hidden_states_come_for_one_text_for_none_and_for_a_file(tiny_bert, tmp_path):
    model = mlx_mlm.load(tiny_bert)
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": TEXTS[0]}))
    np.testing.assert_equal(model.hidden_states(data=tmp_path / "a.jsonl"), model.hidden_states(TEXTS[0]))
    assert len(model.hidden_states(TEXTS[0])) == 1
    assert model.hidden_states([]) == [] and model.embed([]).shape == (0, model.config.hidden_size)


def test_of_two_heads_load_takes_the_masked_lm_and_load_finetuned_the_classifier(tiny_bert, tmp_path):
    folder = with_head(tiny_bert, tmp_path / "model", "AutoModelForTokenClassification")
    write_tensors(folder, read_tensors(folder) | read_tensors(tiny_bert))
    assert mlx_mlm.load(folder).score(TEXTS) == mlx_mlm.score(TEXTS, model=tiny_bert)
    assert len(mlx_mlm.load_finetuned(folder).predict(TEXTS)) == len(TEXTS)


def test_faulty_pooling_files_stop_only_embed(tiny_bert, tmp_path):
    folder = make_embedder(tiny_bert, tmp_path, "mean")
    edit_json(folder / "1_Pooling/config.json", pooling_mode="median")
    model = mlx_mlm.load(folder)
    assert len(model.hidden_states(TEXTS)) == len(TEXTS)
    with pytest.raises(MlxMlmError, match="pooling_mode"):
        model.embed(TEXTS)
