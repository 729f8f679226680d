import logging

import mlx.core as mx
import numpy as np
import pytest

from mlx_mlm import MlxMlmError
from mlx_mlm.inference import fill_mask as module
from mlx_mlm.inference.fill_mask import fill_mask
from mlx_mlm.ops import device
from mlx_mlm.pretrained.hub import find_model
from mlx_mlm.pretrained.loading import load
from tests.support.corpus import lines
from tests.support.tiny import make_tiny


def reference(folder):
    """The tokenizer of transformers, and a function from ids to its model's probabilities at the masks.

    Those of special tokens are set to 0, since they are never fills.
    """
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder)

    def probabilities(ids):
        ids = torch.tensor([ids])
        with torch.no_grad():
            scores = model(ids).logits[ids == tokenizer.mask_token_id].softmax(-1).numpy()
        scores[:, tokenizer.all_special_ids] = 0
        return scores

    return tokenizer, probabilities


def assert_fills(masks, expected, tolerance=1e-5):
    for fills, scores in zip(masks, expected, strict=True):
        best = np.argsort(-scores)[:5]
        assert [fill.token_id for fill in fills] == best.tolist()
        np.testing.assert_allclose([fill.score for fill in fills], scores[best], atol=tolerance)


def test_texts_of_many_lengths_and_masks_get_the_fills_of_transformers(tiny, monkeypatch):
    monkeypatch.setattr(device, "efficient_tokens", lambda: 100)
    monkeypatch.setattr(module, "LOGIT_ROWS", 2)
    texts = ["[MASK]", "<mask> [MASK] sat on the [mask]", *(line.replace(" the ", " <mask> ") for line in lines(8))]
    tokenizer, probabilities = reference(tiny)
    for text, result in zip(texts, fill_mask(texts, model=tiny), strict=True):
        assert result.text == text
        for spelling in ("[MASK]", "[mask]", "<mask>"):
            text = text.replace(spelling, tokenizer.mask_token)
        assert_fills(result.masks, probabilities(tokenizer(text)["input_ids"]))


def test_a_mask_leaves_the_tokens_around_it_as_a_word_would(tiny):
    tokenizer, probabilities = reference(tiny)
    ids = tokenizer("The dog sat. It is old.")["input_ids"]
    words = tokenizer(" dog old", add_special_tokens=False)["input_ids"]
    expected = probabilities([tokenizer.mask_token_id if token in words else token for token in ids])
    assert_fills(fill_mask("The <mask> sat. It is <mask>.", model=tiny)[0].masks, expected)


def test_fills_are_spliced_into_the_text_as_it_was_typed(tiny):
    first, second = fill_mask("The  <mask> sat.\nIt is [MASK]. Café", model=tiny, targets="cat")[0].masks
    assert (first[0].token, first[0].sequence) == ("cat", "The  cat sat.\nIt is [MASK]. Café")
    assert second[0].sequence == "The  <mask> sat.\nIt is cat. Café"


@pytest.mark.parametrize(("family", "piece"), [("bert", "##e"), ("roberta", "e"), ("xlm-roberta", "e")])
def test_a_piece_of_a_word_joins_the_word_before_it(family, piece, tiny_of):
    pretrained = load(tiny_of(family))
    wanted = pretrained.tokenizer.backend.token_to_id(piece)
    fills = fill_mask("The dog [MASK] ran", model=pretrained, top_k=1000)[0].masks[0]
    assert [fill.sequence for fill in fills if fill.token_id == wanted] == ["The doge ran"]
    assert fill_mask("The dog[MASK] ran", model=pretrained, targets="e")[0].masks[0][0].token_id == wanted


@pytest.mark.parametrize("family", ["roberta", "modernbert"])
def test_a_target_is_the_token_that_it_would_be_in_its_place(family, tiny_of):
    tokenizer, probabilities = reference(tiny_of(family))
    assert len(tokenizer.tokenize("pizza")) > 1
    text = f"I eat {tokenizer.mask_token}."
    (fills,) = fill_mask(text, model=tiny_of(family), targets=["pizza", "cat", " cat"], top_k=1)[0].masks
    ids = tokenizer.convert_tokens_to_ids(["Ġpizza", "Ġcat"])
    expected = probabilities(tokenizer(text)["input_ids"])[0]
    assert {fill.token_id: fill.score for fill in fills} == pytest.approx({i: expected[i] for i in ids}, rel=1e-3)
    assert [fill.score for fill in fills] == sorted((fill.score for fill in fills), reverse=True)
    ((opening,),) = fill_mask("[MASK] sat.", model=tiny_of(family), targets="cat")[0].masks
    assert opening.token_id == tokenizer.convert_tokens_to_ids("cat")


@pytest.mark.parametrize("target", ["東", "old 東", ""])
def test_a_target_that_the_model_cannot_spell_is_refused(target, tiny_bert):
    with pytest.raises(MlxMlmError, match=f"{target!r} is not one token"):
        fill_mask("I eat [MASK].", model=tiny_bert, targets=[target])


def test_a_long_text_is_windowed_around_each_mask(tiny, caplog):
    tokenizer, probabilities = reference(tiny)
    limit = {"modernbert": 512, "xlm-roberta": 161, "camembert": 161, "gte": 164}.get(load(tiny).config.model_type, 160)
    mask, filler, room = tokenizer.mask_token, " ".join(lines(30)), limit - 2
    text = f"The {mask} {filler} {mask} {filler} {mask}"
    first, *ids, last = tokenizer(text)["input_ids"]
    middle = np.flatnonzero(np.equal(ids, tokenizer.mask_token_id))[1]
    assert middle > room
    cuts = [ids[:room], ids[middle - room // 2 :][:room], ids[-room:]]
    with caplog.at_level(logging.INFO, "mlx_mlm"):
        assert_fills(fill_mask(text, model=tiny)[0].masks, [probabilities([first, *cut, last])[0] for cut in cuts])
    assert f"longer than the model's {limit} tokens" in caplog.text


def test_spare_rows_of_a_padded_table_are_never_fills(tmp_path):
    pretrained = load(make_tiny("bert", tmp_path, vocab_size=400))
    (fills,) = fill_mask("[MASK]", model=pretrained, top_k=10**9)[0].masks
    assert sorted(fill.token_id for fill in fills) == list(range(5, pretrained.tokenizer.size))  # not the special ones
    assert fill_mask("[MASK]", model=pretrained, top_k=20)[0].masks[0] == fills[:20]


@pytest.mark.parametrize(
    ("texts", "settings", "message"),
    [
        (["[MASK]", "Nothing here"], {}, "'Nothing here' has no mask"),
        ([None], {}, "must be a string"),
        ("caf\udce9 [MASK]", {}, "not valid Unicode"),
        (["[MASK]" + "a " * 500_000], {}, "over 1,000,000 characters"),
        (["[MASK] " * 5000], {}, "Split it, or lower --top-k"),
        ("[MASK]", {"top_k": 0}, "--top-k must be at least 1"),
    ],
)
def test_bad_input_is_refused_with_its_cause(texts, settings, message, tiny_bert):
    with pytest.raises(MlxMlmError, match=message):
        fill_mask(texts, model=tiny_bert, **settings)


def test_damaged_weights_give_an_error_and_no_fills(tiny_bert):
    pretrained = load(tiny_bert)
    pretrained.model.layers[0].key.weight[0, 0] = mx.nan
    with pytest.raises(MlxMlmError, match="NaN"):
        fill_mask("The [MASK] sat.", model=pretrained)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "answerdotai/ModernBERT-base",
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "distilbert/distilbert-base-uncased",
        "google/bert_uncased_L-2_H-128_A-2",
    ],
)
def test_published_models_give_the_top_five_of_transformers(name):
    tokenizer, probabilities = reference(find_model(name))
    texts = ["The capital of France is {}.", "{} was given 40 mg of {}, twice a day.", " ".join(lines(6)) + " It {}."]
    texts = [text.replace("{}", tokenizer.mask_token) for text in texts]
    for text, result in zip(texts, fill_mask(texts, model=name), strict=True):
        assert_fills(result.masks, probabilities(tokenizer(text)["input_ids"]), tolerance=1e-3)
