"""T5's greedy and sampled outputs, against transformers."""

import numpy as np
import pytest
import torch
import transformers

from mlx_mlm.data.labelled.examples import Piece
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.generation import Decoding, generate, generate_ids
from mlx_mlm.pretrained.loading import load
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


def test_samples_follow_the_top_k_distribution_of_transformers(t5):
    count, source = 3000, SOURCES[3]
    logits = their_t5(t5)(input_ids=torch.tensor([source]), decoder_input_ids=torch.tensor([[0]])).logits[:, -1]
    expected = transformers.TopKLogitsWarper(5)(None, logits / 2).softmax(-1)[0].detach().numpy()
    (samples,) = ours(t5, [source], Decoding(1, temperature=2.0, top_k=5, samples=count))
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
    expected = [[text] for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]
    assert list(generate(Forward(load(name)), texts, Decoding(16))) == expected
