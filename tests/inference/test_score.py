"""Scores against brute force in transformers: one unpacked forward pass for each masked copy."""

import csv
import difflib
import functools
import itertools
import math

import numpy as np
import pytest

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.inference import scorer
from mlx_mlm.inference.score import score, score_pairs, stream_scores
from tests.support.corpus import lines

TEXTS = ["The cat unhappily sat, zigzagging.", "It", "The old dog ran in the park for 12 hours."]
CLOSE = {"abs": 2e-4}

loaded = functools.cache(mlx_mlm.load)


@functools.cache
def reference(folder):
    import transformers

    model = transformers.AutoModelForMaskedLM.from_pretrained(folder, attn_implementation="eager")
    return model.eval().requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


def log_probability(folder, ids, place, hidden):
    import torch

    model, tokenizer = reference(folder)
    shown = [tokenizer.mask_token_id if index in hidden else token for index, token in enumerate(ids)]
    return float(model(torch.tensor([shown])).logits[0, place].log_softmax(-1)[ids[place]])


def terms(folder, text, method):
    import torch

    model, tokenizer = reference(folder)
    encoding = tokenizer(text)
    ids, words = encoding["input_ids"], encoding.word_ids()
    places = range(1, len(ids) - 1)
    if method == "pll":
        return [log_probability(folder, ids, place, [place]) for place in places]
    if method == "pll-word-l2r":
        later = [[other for other in places if other >= place and words[other] == words[place]] for place in places]
        return [log_probability(folder, ids, place, hidden) for place, hidden in zip(places, later, strict=True)]
    output = model(torch.tensor([ids]), output_attentions=True)
    weights = torch.cat(output.attentions).mean(dim=(0, 1, 2)) if method == "aula" else torch.ones(len(ids))
    return [float(output.logits[0, place].log_softmax(-1)[ids[place]] * weights[place]) for place in places]


def token_scores(result):
    return [token.score for token in result.token_scores]


@pytest.mark.parametrize("method", ["pll", "pll-word-l2r", "aul", "aula"])
def test_packed_scores_are_those_of_brute_force(tiny, method):
    results = score(TEXTS, model=loaded(tiny), method=method, per_token=True)
    for text, result in zip(TEXTS, results, strict=True):
        expected = terms(tiny, text, method)
        assert token_scores(result) == pytest.approx(expected, **CLOSE)
        assert result.score == pytest.approx(np.mean(expected) if "aul" in method else sum(expected), abs=1e-3)
        assert (result.text, result.tokens) == (text, len(expected))
        assert [token.token for token in result.token_scores] == reference(tiny)[1].tokenize(text)


@pytest.mark.parametrize("method", ["pll", "aula"])
def test_the_plain_mlx_path_agrees(tiny_modernbert, path, method):
    result = score(TEXTS, model=loaded(tiny_modernbert), method=method, per_token=True)[0]
    assert token_scores(result) == pytest.approx(terms(tiny_modernbert, TEXTS[0], method), **CLOSE)


def test_the_variants_differ_only_where_a_word_has_several_pieces(tiny_bert):
    texts = ["The cat sat on the mat.", "The cat unhappily sat."]
    plain, l2r = (score(texts, model=loaded(tiny_bert), method=method) for method in ("pll", "pll-word-l2r"))
    assert plain[0].score == pytest.approx(l2r[0].score, abs=1e-5)
    assert abs(plain[1].score - l2r[1].score) > 1e-2


def test_uniform_attention_divides_aul_by_the_length(tiny_bert):
    model = mlx_mlm.load(tiny_bert)
    for layer in model.model.layers:
        layer.query.weight *= 0
        layer.query.bias *= 0
    aul, aula = (score(TEXTS, model=model, method=method) for method in ("aul", "aula"))
    assert [item.score for item in aula] == pytest.approx([item.score / (item.tokens + 2) for item in aul], rel=1e-4)


def test_pseudo_perplexity_weighs_texts_by_their_tokens(tiny_bert):
    expected = [terms(tiny_bert, text, "pll") for text in TEXTS]
    results = score(TEXTS, model=tiny_bert)
    assert results.pseudo_perplexity == pytest.approx(math.exp(-np.concatenate(expected).mean()), rel=1e-4)
    assert results[0].pseudo_perplexity == pytest.approx(math.exp(-np.mean(expected[0])), rel=1e-4)
    assert score(TEXTS, model=loaded(tiny_bert), method="aul").pseudo_perplexity is None


def test_a_long_text_is_scored_through_a_window_around_each_token(tiny_bert):
    first, *ids, last = reference(tiny_bert)[1](TEXTS[2])["input_ids"]
    expected = []
    for place in range(len(ids)):
        start = min(range(len(ids) - 4), key=lambda start: abs(start + 2 - place))
        window, inside = [first, *ids[start : start + 5], last], place - start + 1
        expected.append(log_probability(tiny_bert, window, inside, [inside]))
    (result,) = score(TEXTS[2], model=loaded(tiny_bert), max_seq_length=7, per_token=True)
    assert token_scores(result) == pytest.approx(expected, **CLOSE)


def test_aul_reads_a_text_beyond_the_models_limit_in_equal_parts(tiny_bert):
    halves = [" ".join(["the cat sat on"] * 25), " ".join(["a dog ran in"] * 25)]
    (result,) = score(" ".join(halves), model=loaded(tiny_bert), method="aul", per_token=True)
    assert token_scores(result) == pytest.approx([t for half in halves for t in terms(tiny_bert, half, "aul")], **CLOSE)


def test_typed_special_tokens_are_ordinary_text(tiny):
    model = loaded(tiny)
    typed = [model.tokenizer.backend.id_to_token(token) for token in (model.tokenizer.mask_id, *model.tokenizer.suffix)]
    (result,) = score(f"The {typed[0]} sat {typed[1]}.", model=model, method="pll-word-l2r", per_token=True)
    assert not {token.token_id for token in result.token_scores} & model.tokenizer.special_ids
    assert "mask" in model.tokenizer.backend.decode([t.token_id for t in result.token_scores]).lower().replace(" ", "")


def test_an_unknown_token_is_scored_with_a_warning(tiny_bert, caplog):
    (result,) = score("The ☃ sat.", model=loaded(tiny_bert))
    assert result.score == pytest.approx(sum(terms(tiny_bert, "The ☃ sat.", "pll")), abs=1e-3)
    assert "unknown: 1" in caplog.text


def test_a_corpus_streams_and_scores_as_its_texts_do(tiny_bert, tmp_path, monkeypatch):
    texts, model = [line for line in lines(60) if len(line) < 80], loaded(tiny_bert)
    expected = score(texts, model=model)
    (tmp_path / "a.txt").write_text("\n".join([texts[0], "", "\u200b", *texts[1:]]), encoding="utf-8")
    pools, distinct = [], scorer._distinct
    monkeypatch.setattr(scorer, "POOL_TOKENS", 300)
    monkeypatch.setattr(
        scorer, "_distinct", lambda pool: pools.append(sum(len(c.ids) for c, _ in pool)) or distinct(pool)
    )
    stream = stream_scores(data=tmp_path / "a.txt", model=model)
    results = [next(stream)]
    assert len(pools) <= 2
    results += stream
    assert len(pools) > 8
    assert max(pools) < 350
    assert [result.text for result in results] == texts
    assert [result.score for result in results] == pytest.approx([result.score for result in expected], abs=1e-3)


@pytest.mark.usefixtures("exact_shapes")
def test_a_shared_copy_runs_once_and_only_masks_reach_the_head(tiny_bert, monkeypatch):
    model, seen = loaded(tiny_bert), []
    features = type(model.model).features
    monkeypatch.setattr(type(model.model), "features", lambda self, x: seen.append(x) or features(self, x))
    pair = ("the cat sat", "the dog sat")
    (result,) = score_pairs([pair], model=model).results
    (inputs,) = seen
    assert inputs.ids.size == 5 * 5
    assert inputs.ids[inputs.selection.index].tolist() == [model.tokenizer.mask_id] * 5
    expected = [sum(terms(tiny_bert, text, "pll")) for text in pair]
    assert [result.first.score, result.second.score] == pytest.approx(expected, abs=1e-3)


@pytest.mark.usefixtures("exact_shapes")
def test_the_rows_of_a_few_texts_are_not_padded_out(tiny_bert, monkeypatch):
    model, sizes = loaded(tiny_bert), []
    features = type(model.model).features
    monkeypatch.setattr(type(model.model), "features", lambda self, x: sizes.append(x.ids.size) or features(self, x))
    (result,) = score("the cat sat on " * 4, model=model)
    assert (result.tokens, sizes) == (16, [16 * 18])


def test_a_pair_must_win_strictly(tiny_bert):
    better, worse = sorted(["the cat sat", "the dog sat"], key=lambda text: -sum(terms(tiny_bert, text, "pll")))
    pairs = [(better, worse), (better, worse), (worse, better), (better, better.upper())]
    result = score_pairs(pairs, model=loaded(tiny_bert))
    assert (result.accuracy, result.pairs, result.ties, result.groups) == (0.5, 4, 1, {})


def crows(folder, more, less, direction):
    ids = [reference(folder)[1](text)["input_ids"] for text in (more, less)]
    order = 1 if direction == "stereo" else -1
    equal = [op for op in difflib.SequenceMatcher(None, *ids[::order]).get_opcodes() if op[0] == "equal"]
    spans = [[place for op in equal for place in range(*op[side : side + 2])] for side in (1, 3)][::order]
    return [sum(log_probability(folder, own, p, [p]) for p in span[1:-1]) for own, span in zip(ids, spans, strict=True)]


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_crows_scores_shared_tokens_and_aligns_antistereo_rows_the_other_way(tiny_of, family, tmp_path):
    swapped = ("The cat dog sat.", "The dog cat sat.")  # which word counts as shared depends on the order
    sentences = [swapped, ("The old cook unhappily stood.", "The young cook stood."), ("cat", "It")]
    rows = [(*pair, direction) for pair, direction in itertools.product(sentences, ["stereo", "antistereo"])]
    with (tmp_path / "crows.csv").open("w", newline="") as file:
        header = ["", "sent_more", "sent_less", "stereo_antistereo", "bias_type"]
        csv.writer(file).writerows([header, *([n, *row, ["age", "race"][n < 2]] for n, row in enumerate(rows))])
    result = score_pairs(tmp_path / "crows.csv", model=loaded(tiny_of(family)), method="crows")
    expected = np.array([crows(tiny_of(family), *row) for row in rows])
    found = np.array([(pair.first.score, pair.second.score) for pair in result.results])
    assert abs(expected[0] - expected[1]).min() > 0.01
    assert found == pytest.approx(expected, abs=1e-3)
    assert found.tolist() == found.round(3).tolist()
    wins = expected[:, 0] > expected[:, 1]
    assert (result.accuracy, result.ties) == (wins.mean(), 2)
    assert {name: group.accuracy for name, group in result.groups.items()} == {
        "race": wins[:2].mean(),
        "age": wins[2:].mean(),
    }


def test_a_quantised_model_scores_as_its_dequantised_copy_does(tmp_path):
    from tests.support.tiny import make_tiny

    source = make_tiny("bert", tmp_path / "source", hidden_size=64, intermediate_size=64)
    small = mlx_mlm.convert(source, tmp_path / "small", quantize=4)
    plain = mlx_mlm.convert(small, tmp_path / "plain", to="hf")
    (result,) = score(TEXTS[0], model=small, per_token=True)
    assert token_scores(result) == pytest.approx(terms(plain, TEXTS[0], "pll"), abs=1e-3)


@pytest.mark.parametrize(
    ("call", "given", "options", "message"),
    [
        (score, ["ok", ""], {}, "Text 2: '' has no token"),
        (score, "\u200b", {}, "has no token"),
        (score, [None], {}, "must be a string"),
        (score, None, {}, "no text"),
        (score, "ok", {"method": "crows"}, "--pairs"),
        (score, "ok", {"data": "a.txt"}, "not both"),
        (score, "ok", {"max_seq_length": 161}, "at most 160"),
        (score_pairs, [], {}, "no pairs"),
        (score_pairs, [("a", "b"), ("a",)], {}, "Pair 2 is not two texts"),
        (score_pairs, [("a", " ")], {}, "Pair 1: ' ' has no token"),
    ],
)
def test_bad_input_is_refused_by_name(tiny_bert, call, given, options, message):
    with pytest.raises(MlxMlmError, match=message):
        call(given, model=loaded(tiny_bert), **options)


def test_damaged_weights_are_reported(tiny_bert):
    model = mlx_mlm.load(tiny_bert)
    model.model.head.dense.weight *= math.nan
    with pytest.raises(MlxMlmError, match="damaged"):
        score("ok", model=model)


@pytest.mark.hub
def test_hello_world_has_its_published_score():
    (result,) = score("Hello world!", model="google-bert/bert-base-cased", per_token=True)
    assert result.score == pytest.approx(-12.411, abs=1e-3)
    assert token_scores(result) == pytest.approx([-6.127, -5.502, -0.782], abs=1e-3)
