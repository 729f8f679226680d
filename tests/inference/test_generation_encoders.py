"""What causal, UniLM and diffusion encoders write."""

import numpy as np
import pytest
import torch
import transformers

import mlx_mlm
from mlx_mlm.data.labelled.examples import Piece
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.generation import Decoding, generate_ids
from mlx_mlm.pretrained.generation_kind import GenerationKind, with_generation_kind
from mlx_mlm.pretrained.loading import load
from tests.support.objectives import in_transformers

WORDS = [np.random.default_rng(size).integers(30, 130, size).tolist() for size in (9, 1, 20)]


def writer(folder, kind, *, pairs=False):
    loaded = load(folder)
    loaded.config_keys = with_generation_kind(loaded.config_keys, GenerationKind(kind, pairs))
    return loaded


def prompts_of(loaded, *, closed):
    return [[*loaded.tokenizer.prefix, *words, *(loaded.tokenizer.suffix if closed else ())] for words in WORDS]


def written(loaded, prompts, decoding):
    pieces = [Piece(np.array(ids, np.int32)) for ids in prompts]
    return [ids for (ids,) in generate_ids(Forward(loaded), pieces, decoding)]


def their_logits(model, ids, source, *, in_order):
    """The tokens after the ``source`` have type 1. If ``in_order``, no token sees a later one of them."""
    is_target = np.arange(len(ids)) >= source
    ranks = np.arange(len(ids)) * is_target * in_order
    mask = torch.tensor(np.where(ranks <= ranks[:, None], 0, -1e9), dtype=torch.float32)[None, None]
    with torch.no_grad():
        return model(torch.tensor([ids]), attention_mask=mask, token_type_ids=torch.tensor(is_target[None]).long())[0][
            0
        ]


@pytest.mark.pretend_gpu
@pytest.mark.parametrize("kind", ["causal", "unilm"])
@pytest.mark.parametrize("family", ["modernbert", "albert", "roberta", "mpnet", "nomic_bert"])
def test_a_cache_changes_neither_samples_nor_beams(tiny_of, family, kind, path):
    cached, uncached = writer(tiny_of(family), kind), writer(tiny_of(family), kind)
    uncached.model.caches_keys = False
    prompts = prompts_of(cached, closed=kind == "unilm")
    for decoding in (Decoding(8, temperature=0.5), Decoding(6, beams=3, no_repeat_ngram_size=1)):
        assert written(cached, prompts, decoding) == written(uncached, prompts, decoding)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_causal_bert_of_transformers_writes_what_it_does_there(tiny_bert, tmp_path, beams):
    model = transformers.BertLMHeadModel.from_pretrained(tiny_bert, is_decoder=True)
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tiny_bert).save_pretrained(tmp_path)
    loaded, rules = load(tmp_path), {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3}
    prompts, (end,) = prompts_of(loaded, closed=False), loaded.tokenizer.suffix
    for ids, ours in zip(prompts, written(loaded, prompts, Decoding(8, beams=beams, **rules)), strict=True):
        theirs = model.generate(torch.tensor([ids]), max_new_tokens=8, num_beams=beams, eos_token_id=end, **rules)
        assert ours == [token for token in theirs[0, len(ids) :].tolist() if token != end]


def test_unilm_writes_what_transformers_predicts_for_a_mask_at_the_end(tiny_bert):
    loaded, model = writer(tiny_bert, "unilm"), in_transformers(tiny_bert)
    prompts = prompts_of(loaded, closed=True)
    for ids, ours in zip(prompts, written(loaded, prompts, Decoding(6, no_repeat_ngram_size=1)), strict=True):
        text = list(ids)
        for _ in range(6):
            logits = their_logits(model, [*text, loaded.tokenizer.mask_id], len(ids), in_order=True)[-1]
            logits[text[: len(ids) - 1] + text[len(ids) :]] = -torch.inf
            text.append(int(logits.argmax()))
        assert ours == text[len(ids) :]


@pytest.mark.pretend_gpu
@pytest.mark.parametrize("pairs", [False, True])
def test_diffusion_keeps_the_likeliest_predictions_of_transformers_block_by_block(tiny_bert, pairs):
    loaded, model = writer(tiny_bert, "diffusion", pairs=pairs), in_transformers(tiny_bert)
    tokenizer, prompts = loaded.tokenizer, prompts_of(loaded, closed=pairs)[:2]
    mask, (end,) = tokenizer.mask_id, tokenizer.suffix
    for ids, ours in zip(prompts, written(loaded, prompts, Decoding(40, tokens_per_step=5)), strict=True):
        text = np.array([*ids, *[mask] * 40, end])
        while len(places := np.flatnonzero(text == mask)):
            block = (places - len(ids)) // 32
            places = places[block == block[0]]
            logits = their_logits(model, text.tolist(), len(ids) if pairs else len(text), in_order=False)[places]
            logits[:, sorted(tokenizer.special_ids - ({end} if pairs else set()))] = -torch.inf
            confidence, tokens = logits.log_softmax(1).max(1)
            best = confidence.argsort(descending=True)[:5].numpy()
            text[places[best]] = tokens.numpy()[best]
        target = text[len(ids) :].tolist()
        assert ours == target[: target.index(end)]


def test_diffusion_stops_at_the_first_end_token_only_if_it_was_trained_on_pairs(tiny_bert):
    for pairs, expected in [(True, (0, True)), (False, (5, False))]:
        loaded = writer(tiny_bert, "diffusion", pairs=pairs)
        loaded.model.head.bias[loaded.tokenizer.suffix[0]] = 100
        (result,) = mlx_mlm.generate("the cat", model=loaded, max_tokens=5)
        assert (result.tokens, result.finished) == expected


@pytest.mark.pretend_gpu
@pytest.mark.parametrize(
    ("family", "kind"), [("bert", "causal"), ("bert", "unilm"), ("bert", "diffusion"), ("deberta-v2", "causal")]
)
def test_a_long_prompt_keeps_its_end_and_leaves_other_prompts_their_room(tiny_of, family, kind, caplog):
    loaded = writer(tiny_of(family), kind)
    loaded.config = type(loaded.config)(**vars(loaded.config) | {"max_position_embeddings": 16})
    loaded.model.head.bias[loaded.tokenizer.suffix[0]] = -100
    prompts, options = ["the cat " * 20, "dog " * 20 + "the cat " * 10, "the", *["a cat"] * 7], {"temperature": 1.0}
    results = mlx_mlm.generate(prompts, model=loaded, **options)
    assert "Cut to 8 tokens: 2 texts" in caplog.text and results[0].text == results[1].text
    assert [each.tokens for each in results[1:3]] == {"causal": [8, 14], "unilm": [8, 13], "diffusion": [7, 13]}[kind]
    assert results[1:3] == [mlx_mlm.generate(prompt, model=loaded, **options)[0] for prompt in prompts[1:3]]
