"""Word boundaries, against the tokenizers' own ``word_ids``."""

import itertools

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import models, pre_tokenizers

from mlx_mlm.data.masking.lexicon import lexicon_of
from mlx_mlm.data.masking.strategies import WordMasker
from mlx_mlm.data.packing import pack
from mlx_mlm.data.tokenizing import load_tokenizer
from mlx_mlm.pretrained.tokenizer import Tokenizer
from tests.data.helpers import documents_of, everything, make_tokenizer, pieces_of, seeded

ENGLISH = ["the", "cat", "unhappily", "Zebra", "b12", "3.5", "ok.", "(cat)", "x-ray,", "...", "|||EMAIL|||"]
FOREIGN = ["Été", "naïve", "«булок»", "ψυχή—да", "😀😀a", "한국어!", "5€", "𝔘𝔫ß½"]


def sizes_of(tokenizer, text):
    """The tokens in each word: ours, and the tokenizer's."""
    encoding = tokenizer.backend.encode(text, add_special_tokens=False)
    ids = np.array(encoding.ids)
    ours = lexicon_of(tokenizer).words(ids, np.zeros_like(ids), np.ones(len(ids), bool)).sizes.tolist()
    return ours, [len(list(run)) for _, run in itertools.groupby(encoding.word_ids)]


def words_of(tokenizer, text):
    tokens = iter(tokenizer.backend.encode(text, add_special_tokens=False).tokens)
    words = ("".join(itertools.islice(tokens, size)) for size in sizes_of(tokenizer, text)[0])
    return [word.replace("##", "").lstrip("Ġ▁") for word in words]


def test_a_sentence_has_the_same_words_under_every_kind_of_tokenizer(any_tokenizer):
    words = words_of(any_tokenizer, "the cat unhappily sat, zebras ok.")
    assert words == ["the", "cat", "unhappily", "sat", ",", "zebras", "ok", "."]


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
@seeded
@given(
    words=st.lists(st.sampled_from(ENGLISH + FOREIGN), min_size=1, max_size=12), gap=st.sampled_from([" ", "", "\n"])
)
def test_words_are_those_of_the_pre_tokenizer(kind, words, gap):
    ours, theirs = sizes_of(make_tokenizer(kind), gap.join(words))
    assert ours == theirs


def test_byte_level_tokens_that_straddle_characters_and_contractions_give_the_pre_tokenizers_words():
    text = " ".join([*FOREIGN, "it's", "we'll", "булка«да»", "ψυχή€€да"])
    for size in (270, 285, 300, 330):
        backend = tokenizers.ByteLevelBPETokenizer()
        texts = [text, *["it's we'll"] * 50]
        backend.train_from_iterator(texts, size, min_frequency=1, special_tokens=["<p>", "<m>"], show_progress=False)
        roles = {"pad_token": "<p>", "mask_token": "<m>"}
        ours, theirs = sizes_of(Tokenizer(tokenizers.Tokenizer.from_str(backend.to_str()), roles), text)
        assert ours == theirs


def test_sentencepiece_words_are_split_from_their_punctuation_as_berts_are():
    text = "(cat) x-ray, b12... it's 3.5"
    assert words_of(make_tokenizer("unigram"), text) == words_of(make_tokenizer("wordpiece"), text)


def test_characters_spelled_in_fallback_bytes_stay_in_their_word():
    pieces = ["<p>", "<m>", "▁", "t", ",", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.add_special_tokens(pieces[:2])
    assert sizes_of(Tokenizer(backend, {"pad_token": "<p>", "mask_token": "<m>"}), "été, t»")[0] == [6, 1, 2, 2]


def test_a_script_without_spaces_has_a_word_for_each_character(tokenizer):
    assert sizes_of(tokenizer, "東京です。") == ([3, 3, 3, 3, 3], [12, 3])


@pytest.mark.parametrize("packing", ["documents", "concat"])
def test_the_parts_of_a_word_that_is_cut_between_rows_are_each_masked_whole(any_tokenizer, packing):
    ids = any_tokenizer.backend.encode("z" * 40, add_special_tokens=False).ids
    rows = everything(pack(documents_of([ids]), any_tokenizer, 8, packing))
    masker = WordMasker(any_tokenizer, rate=0.5)
    draws = [[set(piece[1:-1]) for piece in pieces_of(rows, masker(rows, seed).targets)] for seed in range(20)]
    assert all(len(piece) == 1 for draw in draws for piece in draw)
    assert all(set.union(*piece) == {False, True} for piece in zip(*draws, strict=True))


@pytest.mark.hub
@pytest.mark.parametrize("model", ["google-bert/bert-base-cased", "answerdotai/ModernBERT-base"])
def test_real_tokenizers_agree(model):
    ours, theirs = sizes_of(load_tokenizer(model)[0], " ".join([*ENGLISH, *FOREIGN, "They've thrombocytopenia."]))
    assert ours == theirs
