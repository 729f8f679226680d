"""T5's fills, against exhaustive search with transformers' logits."""

import itertools
import json
import math

import pytest
import torch
import transformers
from click.testing import CliRunner

from mlx_mlm import fill_mask
from mlx_mlm.cli import main
from mlx_mlm.common.errors import MlxMlmError
from tests.support.t5 import make_t5, their_t5

PIECES = ["▁a", "▁b", "▁c", "x"]  # ids 3 to 6. No text can be spelled in two ways.
IDS = range(3, 3 + len(PIECES))


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return make_t5(tmp_path_factory.mktemp("t5"), "1.1", [(piece, -1.0) for piece in PIECES], n_positions=16)


def exhaustive(folder, text, choices):
    """The probability of every way to give each gap one of ``choices``, the likeliest first."""
    model, tokenizer = their_t5(folder), transformers.AutoTokenizer.from_pretrained(folder)
    gaps = text.count("<extra_id_")
    *marks, further = tokenizer.convert_tokens_to_ids([f"<extra_id_{number}>" for number in range(gaps + 1)])
    fills = list(itertools.product(choices, repeat=gaps))
    written = [[token for mark, fill in zip(marks, own, strict=True) for token in (mark, *fill)] for own in fills]
    labels = torch.tensor([[*own, *[0] * (1 + max(map(len, written)) - len(own))] for own in written])
    with torch.no_grad():
        logits = model(torch.tensor([tokenizer(text).input_ids] * len(fills)), labels=labels).logits
    scores = {
        fill: math.prod(rows[place, own[place]].item() for place in range(1, len(own)))
        * rows[len(own), [further, tokenizer.eos_token_id]].sum().item()
        for fill, own, rows in zip(fills, written, logits.softmax(-1), strict=True)
    }
    return sorted(scores.items(), key=lambda item: -item[1])


def up_to(most):
    return [ids for size in range(1, most + 1) for ids in itertools.product(IDS, repeat=size)]


def assert_same(result, expected):
    sentences = list(zip(*result.masks, strict=True))
    assert [tuple(tuple(fill.token_ids) for fill in own) for own in sentences] == [fills for fills, _ in expected]
    assert [own[-1].score for own in sentences] == pytest.approx([score for _, score in expected], rel=1e-3)


def test_a_gap_gets_the_likeliest_texts_of_any_length(t5):
    (result,) = fill_mask("a [MASK] b c", model=t5, top_k=30, max_pieces=4, beams=256)
    assert_same(result, exhaustive(t5, "a <extra_id_0> b c", up_to(4))[:30])
    assert {len(fill.token_ids) for fill in result.masks[0]} >= {1, 2, 3}
    for fill in result.masks[0]:
        assert fill.sequence == "a" + "".join(PIECES[i - 3] for i in fill.token_ids).replace("▁", " ") + " b c"


def test_several_gaps_are_always_filled_together(t5):
    expected = exhaustive(t5, "<extra_id_0> a <extra_id_1> c", up_to(2))[:40]
    for text, joint in (("[MASK] a <mask> c", False), ("<extra_id_0> a <extra_id_1> c", True)):
        assert_same(fill_mask(text, model=t5, top_k=40, max_pieces=2, beams=64, joint=joint)[0], expected)


def test_targets_are_scored_to_their_ends(t5):
    targets = {"a": (3,), "a b": (3, 4), "cx a b": (5, 6, 3, 4)}
    one, two = fill_mask(["b [MASK] c", "b [MASK] c [MASK]"], model=t5, targets=targets, top_k=9)
    assert_same(one, exhaustive(t5, "b <extra_id_0> c", targets.values()))
    assert_same(two, exhaustive(t5, "b <extra_id_0> c <extra_id_1>", targets.values()))


def test_a_lone_space_takes_no_beam_from_a_fill(tmp_path):
    folder = make_t5(tmp_path, pieces=[(piece, -1.0) for piece in ["▁", *PIECES[1:]]])
    (result,) = fill_mask("b [MASK] c", model=folder, top_k=3, max_pieces=1, beams=1)
    assert_same(result, exhaustive(folder, "b <extra_id_0> c", [(4,), (5,), (6,)]))


def test_a_long_text_is_cut_to_a_window_around_its_gaps(t5):
    (result,) = fill_mask("a " * 30 + "b " * 7 + "[MASK]" + " c" * 30, model=t5, top_k=4, max_pieces=1)
    assert_same(result, exhaustive(t5, "b " * 7 + "<extra_id_0>" + " c" * 7, up_to(1)))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("[MASK] " * 21, {}, "sentinels for only 20"),
        ("[MASK]" + " a" * 20 + " [MASK]", {}, "spread over 22 tokens"),
        ("[MASK]", {"beams": 1024, "max_pieces": 64}, "lower --max-pieces"),
    ],
)
def test_a_search_past_a_limit_is_refused(t5, text, options, message):
    with pytest.raises(MlxMlmError, match=message):
        fill_mask(text, model=t5, **options)


@pytest.mark.hub
def test_t5_small_fills_a_gap_with_a_phrase():
    text = "Thank you [MASK] me to your party [MASK] week."
    result = CliRunner().invoke(main, ["fill-mask", "--model", "google-t5/t5-small", "--json", text])
    assert "Thank you for inviting me to your party this week." in [
        fill["sequence"] for fill in json.loads(result.stdout)["masks"][0]
    ]
