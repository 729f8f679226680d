"""What T5 and BART write, against transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import mlx_mlm
from mlx_mlm.data.labelled.examples import Piece
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.generation import Decoding, generate_ids
from mlx_mlm.pretrained.loading import load
from tests.support.bart import make_bart, their_bart
from tests.support.t5 import VERSIONS, make_t5, their_t5

END = 1
SOURCES = [[*np.random.default_rng(size).integers(3, 30, size).tolist(), END] for size in (17, 1, 40, 5, 9, 2)]


@pytest.fixture(scope="module", params=VERSIONS)
def t5(request, tmp_path_factory):
    """Its vocabulary is small, so that outputs end at different steps."""
    pieces = [(piece, -3.0) for piece in "▁abcdefg"]
    return make_t5(tmp_path_factory.mktemp("t5"), request.param, pieces)


def ours(folder, sources, decoding):
    return generate_ids(Forward(load(folder)), [Piece(np.array(ids, np.int32)) for ids in sources], decoding)


@pytest.mark.pretend_gpu
def test_greedy_outputs_of_a_batch_are_those_of_transformers_one_by_one(t5, path):
    model = their_t5(t5)
    # Its cache has no room for a decoder that is deeper than the encoder.
    expected = [model.generate(torch.tensor([ids]), max_new_tokens=24, use_cache=False)[0, 1:] for ids in SOURCES]
    assert ours(t5, SOURCES, Decoding(24)) == [[ids[ids != END].tolist()] for ids in expected]


@pytest.mark.pretend_gpu
@pytest.mark.parametrize(
    "rules",
    [
        {"length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 2},
        {"length_penalty": 0.5, "early_stopping": "never", "repetition_penalty": 1.5},
        {"length_penalty": 1.0, "no_repeat_ngram_size": 1},
    ],
)
def test_beams_of_a_batch_are_those_of_transformers(t5, rules):
    model, ids = their_t5(t5), torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, SOURCES)], batch_first=True)
    expected = model.generate(ids, attention_mask=ids > 0, max_new_tokens=10, num_beams=3, use_cache=False, **rules)
    written = [row[: [*row, END].index(END)] for row in expected[:, 1:].tolist()]
    assert ours(t5, SOURCES, Decoding(10, beams=3, **rules)) == [[ids] for ids in written]


PROMPTS = ["The cat sat on the mat.", "A", "It rained all day, and the dog slept."]
SUMMARISER = {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 2}
SUMMARISER |= {"min_length": 6, "max_length": 12, "forced_bos_token_id": 0}


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    """It has a summariser's generation config, and is keen to end, so that the minimum length matters."""
    folder = make_bart(tmp_path_factory.mktemp("bart"))
    model = their_bart(folder)
    model.final_logits_bias[0, END] += 2
    model.generation_config.update(**SUMMARISER)
    model.save_pretrained(folder)
    return folder


@pytest.mark.pretend_gpu
@pytest.mark.parametrize(
    ("flags", "theirs"),
    [
        ({}, {}),
        ({"beams": 1}, {"num_beams": 1}),
        ({"beams": 1, "max_tokens": 5, "min_tokens": 5}, {"num_beams": 1, "max_new_tokens": 5, "min_new_tokens": 5}),
        ({"min_tokens": 2, "no_repeat_ngram_size": 0}, {"min_new_tokens": 2, "no_repeat_ngram_size": 0}),
    ],
)
def test_bart_follows_its_generation_config_as_transformers_does_unless_a_flag_differs(bart, flags, theirs):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bart)
    ids = their_bart(bart).generate(**tokenizer(PROMPTS, padding=True, return_tensors="pt"), **theirs)
    expected = [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]
    results = mlx_mlm.generate(PROMPTS, model=bart, **flags)
    assert [result.text for result in results] == expected
    assert [result.tokens for result in results] == [row.index(END) for row in ids[:, 1:].tolist()]


def test_an_old_checkpoint_has_its_generation_config_in_config_json_and_a_bad_one_is_refused(bart, tmp_path, caplog):
    folder = shutil.copytree(bart, tmp_path / "old")
    (folder / "generation_config.json").unlink()
    keys = json.loads((folder / "config.json").read_text()) | SUMMARISER | {"forced_eos_token_id": END}
    (folder / "config.json").write_text(json.dumps(keys | {"bad_words_ids": [[7]]}))
    assert mlx_mlm.generate(PROMPTS, model=folder) == mlx_mlm.generate(PROMPTS, model=bart)
    assert "ignored in the generation config" in caplog.text and "bad_words_ids" in caplog.text
    for key, value in [("num_beams", "4"), ("forced_bos_token_id", 10**6), ("min_length", -1), ("early_stopping", "")]:
        (folder / "generation_config.json").write_text(json.dumps({key: value}))
        with pytest.raises(mlx_mlm.MlxMlmError, match=f"{key} cannot be"):
            mlx_mlm.generate("A", model=folder)


def test_samples_follow_the_distribution_of_transformers(t5):
    count, source = 2000, SOURCES[3]
    logits = their_t5(t5)(input_ids=torch.tensor([source]), decoder_input_ids=torch.tensor([[0]])).logits[:, -1]
    kept = transformers.TopPLogitsWarper(0.7)(None, transformers.TopKLogitsWarper(8)(None, logits / 2))
    expected = kept.softmax(-1)[0].detach().numpy()
    assert 1 < np.count_nonzero(expected) < 8
    (samples,) = ours(t5, [source], Decoding(1, temperature=2.0, top_k=8, top_p=0.7, samples=count))
    shares = np.bincount([ids[0] if ids else END for ids in samples], minlength=len(expected)) / count
    assert not shares[expected == 0].any()
    np.testing.assert_allclose(shares, expected, atol=0.03)


def test_samples_depend_on_the_seed_and_not_on_the_batch(t5):
    decoding = Decoding(20, temperature=5.0, samples=3)
    together = ours(t5, SOURCES, decoding)
    assert len({len(ids) for samples in together for ids in samples}) > 2  # Some end while others go on.
    assert together == [ours(t5, [source], decoding)[0] for source in SOURCES]
    assert together != ours(t5, SOURCES, decoding._replace(seed=1))


@pytest.mark.hub
def test_flan_t5_writes_what_it_does_in_transformers():
    name = "google/flan-t5-small"
    texts = ["Write a question about this: Aspirin lowers the risk of a stroke.", "Translate to German: Good morning."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.T5ForConditionalGeneration.from_pretrained(name)
    ids = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=16)
    results = mlx_mlm.generate(texts, model=name, max_tokens=16)
    assert [result.text for result in results] == tokenizer.batch_decode(ids, skip_special_tokens=True)
    assert [result.tokens for result in results] == [[*row, END].index(END) for row in ids[:, 1:].tolist()]
