import json
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from mlx_mlm.data.masking.lexicon import lexicon_of
from mlx_mlm.data.tokenizing import load_tokenizer
from mlx_mlm.vocabulary.extend import extend_tokenizer, whole_words
from tests.support.checkpoints import read_json
from tests.support.corpus import lines
from tests.support.tiny import make_tiny

WORDS = ("zymurgy", "zymurg", "qvx")
NEAR_MISSES = "the zymurgyx, azymurgy zymur qvxqvx zymurgs zymurgé xqvx."
# Each kind of tokenizer, tied and untied, with tables that are exact, have room for all, and have room for some.
CASES = {
    "bert": ("bert", True, 0),
    "bert-untied-padded": ("bert", False, 9),
    "modernbert-padded": ("modernbert", True, 2),
    "roberta-untied": ("roberta", False, 0),
    "xlm-roberta": ("xlm-roberta", True, 0),
    "camembert-untied": ("camembert", False, 0),
}


@pytest.fixture(scope="module")
def domain(tmp_path_factory):
    path = tmp_path_factory.mktemp("domain") / "domain.txt"
    special = [*["The cat is zymurgy."] * 30, *["A dog is zymurg, ok"] * 20, *["I eat qvx with pizza"] * 15]
    path.write_text("\n".join([*special, "It is kjwh"]), encoding="utf-8")
    return path


@pytest.fixture(scope="module", params=CASES)
def case(request, domain, tiny_of, tmp_path_factory):
    family, tied, spare = CASES[request.param]
    folder, root = tiny_of(family), tmp_path_factory.mktemp("extend")
    size = read_json(folder / "config.json")["vocab_size"]
    if spare or not tied:
        folder = make_tiny(family, root / "old", tie_word_embeddings=tied, vocab_size=size + spare)
    result = extend_tokenizer(domain, model=folder, output=root / "new", add=3)
    old, new = (load_tokenizer(str(path))[0] for path in (folder, result.output))
    return SimpleNamespace(folder=folder, result=result, old=old, new=new, size=size, spare=spare, tied=tied)


def ids(tokenizer, text):
    return tokenizer.backend.encode(text, add_special_tokens=False).ids


def test_the_words_that_save_most_become_one_token_each(case, domain):
    assert case.result.words == WORDS
    for index, word in enumerate(WORDS, case.size):
        assert ids(case.new, f"It is {word}, ok") == [*ids(case.old, "It is"), index, *ids(case.old, "It, ok")[1:]]
    texts = domain.read_text().split("\n")
    counted = [sum(len(ids(t, text)) for text in texts) / len(" ".join(texts).split()) for t in (case.old, case.new)]
    assert [case.result.tokens_per_word_before, case.result.tokens_per_word_after] == pytest.approx(counted)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*NEAR_MISSES.split(), "cat", "\n", " ", "[MASK]", "<mask>", "|||EMAIL|||", "東"])))
def test_text_without_the_new_words_tokenizes_as_before(case, parts):
    for text in (" ".join(parts), "".join(parts), NEAR_MISSES, *lines(3)):
        assert ids(case.new, text) == ids(case.old, text)


def test_transformers_gives_the_same_ids_old_logits_and_rows_from_the_pieces(case):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(case.result.output)
    texts = [NEAR_MISSES, "zymurgy is (qvx) a zymurg, qvx.", f"It is {tokenizer.mask_token} qvx"]
    assert tokenizer(texts, add_special_tokens=False)["input_ids"] == [ids(case.new, text) for text in texts]
    assert tokenizer.decode(ids(case.new, "a zymurg is qvx")) == "a zymurg is qvx"

    old = transformers.AutoModelForMaskedLM.from_pretrained(case.folder)
    new, report = transformers.AutoModelForMaskedLM.from_pretrained(case.result.output, output_loading_info=True)
    assert not any(report.values())
    assert new.config.vocab_size == case.result.vocab_size == case.size + max(3, case.spare)
    assert (new.get_input_embeddings().weight is new.get_output_embeddings().weight) == case.tied
    with torch.no_grad():
        before, after = (model(**tokenizer(NEAR_MISSES, return_tensors="pt")).logits[0] for model in (old, new))
    torch.testing.assert_close(after[:, : case.size], before[:, : case.size])
    for index, word in enumerate(WORDS, case.size):
        pieces = ids(case.old, f" {word}")
        torch.testing.assert_close(after[:, index], before[:, pieces].mean(1))
        torch.testing.assert_close(
            new.get_input_embeddings().weight[index], old.get_input_embeddings().weight[pieces].mean(0)
        )


def test_a_new_word_is_one_maskable_word_and_is_filled_in_with_its_space(case):
    row = np.array([ids(case.new, "I eat qvx with pizza")])
    lexicon = lexicon_of(case.new)
    assert lexicon.words(row, np.zeros_like(row), lexicon.ordinary[row]).sizes.tolist() == [1] * 5
    fill = mlx_mlm.fill_mask("I eat [MASK], ok", model=case.result.output, targets="qvx")[0].masks[0][0]
    assert (fill.token, fill.token_id, fill.sequence) == ("qvx", case.size + 2, "I eat qvx, ok")


def test_an_extended_tokenizer_can_be_extended_again(case):
    twice = whole_words(case.new.backend, "model").extended(["kjwh"])
    assert twice.encode("a kjwh qvx", add_special_tokens=False).ids[-2:] == [case.size + 3, case.size + 2]
    assert twice.encode(NEAR_MISSES, add_special_tokens=False).ids == ids(case.old, NEAR_MISSES)


def test_training_teaches_the_model_to_predict_a_new_word(tiny_modernbert, domain, tmp_path):
    flags = ["--model", tiny_modernbert, "--data", domain, "--output", tmp_path / "new", "--add", 3]
    done = CliRunner().invoke(main, ["tokenizer", "extend", *map(str, flags)])
    assert "Words added: 3 (zymurgy, zymurg, qvx)" in done.stdout and "before" in done.stdout
    options = {"steps": 100, "learning_rate": 1e-2, "max_seq_length": 32, "batch_size": 4, "valid_fraction": 0}
    mlx_mlm.train(domain, model=tmp_path / "new", output=tmp_path / "run", **options)
    best = mlx_mlm.fill_mask("The cat is [MASK].", model=tmp_path / "run")[0].masks[0][0]
    assert best.sequence == "The cat is zymurgy."


def test_a_quantised_model_is_extended_as_its_dequantised_self(domain, tmp_path):
    source = make_tiny("bert", tmp_path / "source", hidden_size=64, intermediate_size=64)
    small = mlx_mlm.convert(source, tmp_path / "small", quantize=8)
    wide = mlx_mlm.convert(small, tmp_path / "wide", to="hf")
    results = [extend_tokenizer(domain, model=model, add=2, output=f"{model}-more").output for model in (small, wide)]
    assert len({(folder / "model.safetensors").read_bytes() for folder in results}) == 1


def test_an_old_entry_that_no_merge_leads_to_stays_unused():
    vocabulary = {token: index for index, token in enumerate(["Ġ", "a", "b", "c", "ab", "bc", "abc"])}
    old = Tokenizer(models.BPE(vocabulary, [("a", "b"), ("b", "c"), ("a", "bc")]))
    old.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    assert whole_words(old, "model").extended(["cab"]).encode("abc cab").ids == [*old.encode("abc").ids, 7] == [4, 3, 7]


def test_bad_requests_are_refused_and_nothing_is_written(tiny_bert, domain, tmp_path):
    for options, message in [
        ({"min_count": 1000}, "nothing to add"),
        ({"output": tiny_bert}, "is the model to extend"),
        ({"output": tiny_bert, "overwrite": True}, "is the model to extend"),
        ({"add": 0}, "--add must be at least 1"),
    ]:
        with pytest.raises(MlxMlmError, match=message):
            extend_tokenizer(domain, **{"model": tiny_bert, "output": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "answerdotai/ModernBERT-base", "FacebookAI/roberta-base"]
)
def test_real_tokenizers_keep_every_id(name):
    old = load_tokenizer(name)[0].backend
    new, size = whole_words(old, name).extended(WORDS), old.get_vocab_size()
    assert old.get_vocab().items() <= new.get_vocab().items()
    text = json.dumps(lines(20), indent=4) + NEAR_MISSES
    assert new.encode(text).ids == old.encode(text).ids
    assert new.encode(" " + " ".join(WORDS), add_special_tokens=False).ids == [size, size + 1, size + 2]
