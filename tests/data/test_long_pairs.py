import dataclasses
import itertools

import pytest
import transformers

import mlx_mlm
from mlx_mlm.data.labelled.examples import PieceEncoder
from tests.support.corpus import lines


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["bert", "modernbert", "xlm-roberta"])
def test_a_long_pair_gets_the_ids_of_transformers_and_little_is_tokenized_twice(family, side, tiny_of):
    theirs = transformers.AutoTokenizer.from_pretrained(tiny_of(family), truncation_side=side)
    tokenizer, words = mlx_mlm.load(tiny_of(family)).tokenizer, " ".join(lines()).split()
    tokenizer.conventions = dataclasses.replace(tokenizer.conventions, truncation_side=side)
    pairs = list(itertools.product([" ".join(words[:count]) for count in (3, 9, 60, 61, 150, 151)], repeat=2))
    for length in (24, 25):
        encode = PieceEncoder(tokenizer, length)
        expected = [theirs(*pair, truncation=True, max_length=length).input_ids for pair in pairs]
        assert [piece.ids.tolist() for piece in encode(pairs)] == expected
    assert sum(len(text.split()) for text in encode._shortened(pairs[-1])) <= 3 * (25 + 32) + 2
