"""Joint fills and words of several pieces, against exhaustive search with transformers on tiny vocabularies."""

import functools
import itertools
import math
import re
from unittest import mock

import pytest

from mlx_mlm import MlxMlmError
from mlx_mlm.inference import beam_search
from mlx_mlm.inference import fill_mask as module
from mlx_mlm.inference.fill_mask import fill_mask
from mlx_mlm.ops import device
from mlx_mlm.pretrained.loading import load
from tests.support.tiny import make_tiny

WIDE = 1024  # beams, which is more than these vocabularies can fill


def small_tokenizer(family):
    """WordPiece, byte-level BPE or SentencePiece, each of which can cut some words in two ways."""
    import transformers

    if family == "bert":
        tokens = "[PAD] [UNK] [CLS] [SEP] [MASK] a b c ab ca . ##a ##b ##c ##bc"
        return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens.split())})
    if family == "roberta":
        tokens = "<s> <pad> </s> <unk> <mask> Ġ a b c . Ġa Ġb Ġab bc Ã ©"  # the last two are the bytes of é
        merges = [("Ġ", "a"), ("Ġ", "b"), ("Ġa", "b"), ("b", "c")]
        return transformers.RobertaTokenizer(vocab={t: i for i, t in enumerate(tokens.split())}, merges=merges)
    pieces = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces += [(piece, -3 - n / 7) for n, piece in enumerate(["▁a", "▁b", "▁ab", "▁", "a", "b", "c", "bc", "."])]
    return transformers.XLMRobertaTokenizer(vocab=[*pieces, ("<mask>", 0.0)])


class Oracle:
    """Texts are lists: a string is typed as it is, and None is a mask that follows a space."""

    def __init__(self, folder):
        import transformers

        self.ours = load(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForMaskedLM.from_pretrained(folder)
        self.ordinary = sorted(set(range(len(self.tokenizer))) - set(self.tokenizer.all_special_ids))
        self.predict = functools.cache(self._predict)

    def _predict(self, ids, place):
        import torch

        with torch.no_grad():
            row = torch.tensor([[self.tokenizer.cls_token_id, *ids, self.tokenizer.sep_token_id]])
            return self.model(row).logits[0, 1 + place].softmax(-1).tolist()

    def cut(self, word):
        return tuple(self.tokenizer(" " + word, add_special_tokens=False)["input_ids"])

    def words(self, most):
        """Every string of letters that is cut into at most so many tokens."""
        runs = (run for size in range(1, most + 1) for run in itertools.product(self.ordinary, repeat=size))
        texts = {self.tokenizer.decode(run).strip() for run in runs}
        cuts = {self.cut(text): text for text in texts if re.fullmatch("[abcé]+", text)}
        return {ids: text for ids, text in cuts.items() if len(ids) <= most}

    def probability(self, text, fills, room=100):
        """Of ``fills``, which maps the numbers of some masks to tokens, by the chain rule."""
        mask, total = self.tokenizer.mask_token_id, 1.0
        parts = [(mask,) if part is None else self.cut(part) for part in text]
        slots = [index for index, part in enumerate(text) if part is None]
        for number, ids in fills.items():
            first = sum(map(len, parts[: slots[number]]))
            for done, piece in enumerate(ids):
                parts[slots[number]] = ids[:done] + (mask,) * (len(ids) - done)
                row = sum(parts, ())
                start = max(0, min(first + len(ids) // 2 - room // 2, len(row) - room))
                total *= self.predict(row[start : start + room], first + done - start)[piece]
            parts[slots[number]] = ids
        return total

    def ranked(self, text, masks, words, room=100):
        every = itertools.product(words, repeat=len(masks))
        scores = {fills: self.probability(text, dict(zip(masks, fills, strict=True)), room) for fills in every}
        return sorted(scores.items(), key=lambda item: -item[1])

    def fill(self, text, **options):
        return fill_mask("".join(f" {part or '[MASK]'}" for part in text), model=self.ours, **options)[0].masks


@pytest.fixture(scope="module", params=["bert", "roberta", "xlm-roberta"])
def oracle(request, tmp_path_factory):
    with mock.patch("tests.support.tiny._tokenizer", small_tokenizer):
        return Oracle(make_tiny(request.param, tmp_path_factory.mktemp("small")))


def assert_ranked(masks, expected):
    found = [tuple(tuple(fill.token_ids) for fill in fills) for fills in zip(*masks, strict=True)]
    assert dict(zip(found, (fill.score for fill in masks[0]), strict=True)) == pytest.approx(dict(expected), rel=1e-4)
    assert [fill.score for fill in masks[-1]] == pytest.approx([score for _, score in expected], rel=1e-4)
    assert all(fill.token_id == fill.token_ids[0] for fills in masks for fill in fills)


TWO, THREE = ["a", None, "b", None, "ab"], ["b", None, None, "a", None]


def test_joint_fills_are_the_best_of_all_sentences(oracle):
    expected = oracle.ranked(THREE, [0, 1, 2], [(token,) for token in oracle.ordinary])
    assert_ranked(oracle.fill(THREE, joint=True, top_k=40, beams=WIDE), expected[:40])


def test_a_narrow_beam_keeps_the_best_beginnings_and_no_others(oracle):
    kept = [()]
    for _ in range(3):
        grown = [(*fills, (token,)) for fills in kept for token in oracle.ordinary]
        scores = {fills: oracle.probability(THREE, dict(enumerate(fills))) for fills in grown}
        kept = sorted(grown, key=scores.get, reverse=True)[:2]
    assert_ranked(oracle.fill(THREE, joint=True, top_k=2, beams=2), [(fills, scores[fills]) for fills in kept])


@pytest.mark.parametrize("top_k", [6, WIDE])
def test_a_mask_becomes_the_best_of_all_whole_words(top_k, oracle):
    words = oracle.words(3)
    assert {len(ids) for ids in words} == {1, 2, 3}
    for number, fills in enumerate(oracle.fill(TWO, max_pieces=3, top_k=top_k, beams=WIDE)):
        assert_ranked([fills], oracle.ranked(TWO, [number], words)[:top_k])
        assert [fill.token for fill in fills] == [words[tuple(fill.token_ids)] for fill in fills]
    assert fills[0].sequence == f" a [MASK] b {fills[0].token} ab"


def test_whole_words_are_filled_jointly(oracle):
    first, second = masks = oracle.fill(TWO, joint=True, max_pieces=2, top_k=60, beams=WIDE)
    assert_ranked(masks, oracle.ranked(TWO, [0, 1], oracle.words(2))[:60])
    for one, other in zip(first, second, strict=True):
        assert one.sequence == other.sequence == f" a {one.token} b {other.token} ab"


def test_targets_of_several_pieces_get_the_chain_rule_alone_and_jointly(oracle):
    targets = ["b", "bcc", "bca", "bcacb", "b a"]
    words = {oracle.cut(target): target for target in targets}
    for number, fills in enumerate(oracle.fill(TWO, targets=[*targets, " bcc"], top_k=1, beams=1)):
        assert_ranked([fills], oracle.ranked(TWO, [number], words))
        assert {tuple(fill.token_ids): fill.token for fill in fills} == words
    masks = oracle.fill(TWO, targets=targets, joint=True, top_k=12, max_pieces=2)
    assert_ranked(masks, oracle.ranked(TWO, [0, 1], words)[:12])


def test_a_text_that_outgrows_the_model_is_windowed_around_each_word(oracle):
    room = oracle.ours.config.max_length - 2
    words = [oracle.cut(target) for target in ("b", "bcacb")]
    for gaps in ([room - 4, 1, 1], [2 * room, 9, room], [1, 2 * room, 1]):
        runs = [" ".join("ab"[n * n % 7 % 2] for n in range(gap)) for gap in gaps]
        text = [runs[0], None, runs[1], None, runs[2]]
        masks = oracle.fill(text, targets=["b", "bcacb"], joint=True)
        assert_ranked(masks, oracle.ranked(text, [0, 1], words, room))


def test_texts_share_a_pass_for_each_step_and_get_what_they_get_alone(tiny_modernbert, monkeypatch):
    pretrained, texts = load(tiny_modernbert), ["The [MASK] sat in the [MASK].", "[MASK] [MASK] ran", "It [MASK]"]
    alone = [fill_mask(text, model=pretrained, joint=True)[0] for text in texts]
    with mock.patch.object(module, "features", wraps=module.features) as passes:
        together = fill_mask(texts, model=pretrained, joint=True)
    first = pretrained.tokenizer.prefix[0]
    assert [call.args[0].ids.tolist().count(first) for call in passes.call_args_list] == [3, 32]
    monkeypatch.setattr(beam_search, "SEARCHES", 2)
    monkeypatch.setattr(device, "efficient_tokens", lambda: 40)
    for results in (together, fill_mask(texts, model=pretrained, joint=True)):
        for result, expected in zip(results, alone, strict=True):
            scores = {fill.sequence: fill.score for fill in expected.masks[0]}
            assert {fill.sequence: fill.score for fill in result.masks[0]} == pytest.approx(scores, rel=1e-4)


@pytest.mark.parametrize("family", ["bert", "modernbert", "xlm-roberta"])
@pytest.mark.parametrize("text", ["[MASK] sat.", "The ([MASK]) sat.", "It walk[MASK] in."])
def test_a_found_word_is_written_in_place_and_scores_the_same_as_a_target(family, text, tiny_of):
    pretrained = load(tiny_of(family))
    (fills,) = fill_mask(text, model=pretrained, max_pieces=2, top_k=200, beams=4)[0].masks
    assert {len(fill.token_ids) for fill in fills} == {1, 2}
    words = [fill.token.removeprefix("##") for fill in fills]
    assert [fill.sequence for fill in fills] == [text.replace("[MASK]", word) for word in words]
    (named,) = fill_mask(text, model=pretrained, targets=words)[0].masks
    assert {f.sequence: f.score for f in named} == pytest.approx({f.sequence: f.score for f in fills}, rel=1e-4)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("[MASK]", {"beams": 1025}, "--beams must be at most 1024"),
        ("[MASK]", {"max_pieces": 65}, "--max-pieces must be at most 64"),
        ("[MASK]", {"joint": True, "top_k": 1025}, "at most 1,024 fills"),
        ("[MASK] " * 33, {"joint": True}, "33 masks, and at most 32"),
        ("[MASK]", {"max_pieces": 64, "beams": 100}, "limit is 2,000,000. Shorten the text, lower --max-pieces"),
        ("[MASK] " * 500, {"targets": ["a " * 40]}, "give fewer targets"),
        ("[MASK]", {"targets": ["a " * 65]}, "is 65 tokens, and a fill may have 64"),
        ("[MASK]", {"targets": ["old [MASK]"]}, "nor several ordinary ones"),
    ],
    ids=["beams", "pieces", "top-k", "masks", "work", "work of targets", "long target", "mask in target"],
)
def test_a_search_past_a_limit_is_refused_before_the_model_runs(text, options, message, tiny_bert, monkeypatch):
    monkeypatch.delattr(module, "_logits")
    with pytest.raises(MlxMlmError, match=message):
        fill_mask(["[MASK]", text], model=tiny_bert, **options)


def test_a_word_longer_than_the_model_reads_is_refused(tmp_path):
    with pytest.raises(MlxMlmError, match="could be 9 tokens, and the model reads only 8"):
        fill_mask("[MASK]", model=make_tiny("bert", tmp_path, max_position_embeddings=10), max_pieces=9)


@pytest.mark.hub
def test_the_examples_in_the_manual_hold():
    pretrained, text = load("answerdotai/ModernBERT-base"), "[MASK] is the capital of [MASK]."
    assert [fills[0].token for fills in fill_mask(text, model=pretrained)[0].masks] == ["London", "India"]
    assert fill_mask(text, model=pretrained, joint=True)[0].masks[0][0].sequence == "Paris is the capital of France."
    text = "The tallest animal, with its long neck, is the [MASK]."
    giraffe = fill_mask(text, model=pretrained, max_pieces=4)[0].masks[0][1]
    assert giraffe.token == "giraffe" and len(giraffe.token_ids) > 1
    assert math.isclose(giraffe.score, 0.1225, abs_tol=1e-3)
