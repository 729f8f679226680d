import json

import pytest
from click.testing import CliRunner

from mlx_mlm.cli import main
from mlx_mlm.inference.score import score, score_pairs

TEXTS = ["The cat sat.", "The dog unhappily ran."]


@pytest.fixture
def run(tiny_bert):
    def invoke(*arguments, stdin=None):
        return CliRunner().invoke(main, ["score", "--model", str(tiny_bert), *map(str, arguments)], input=stdin)

    return invoke


def test_arguments_a_file_and_standard_input_give_a_line_for_each_text(run, tiny_bert, tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(TEXTS)))
    expected = [
        {"text": item.text, "score": item.score, "tokens": item.tokens, "pseudo_perplexity": item.pseudo_perplexity}
        for item in score(TEXTS, model=tiny_bert)
    ]
    for arguments in (TEXTS, ["--data", tmp_path / "a.csv"], ["-"], []):
        printed = run("--json", *arguments, stdin="\r\n\r\n".join(TEXTS)).stdout
        assert list(map(json.loads, printed.splitlines())) == expected


def test_the_totals_hold_the_pseudo_perplexity_of_all_the_texts(run, tiny_bert):
    expected = score(TEXTS, model=tiny_bert)
    printed = json.loads(run("--json", "--summary", *TEXTS).stdout)
    assert (printed["texts"], printed["tokens"], printed["pseudo_perplexity"]) == (2, 10, expected.pseudo_perplexity)
    assert f"Pseudo-perplexity {expected.pseudo_perplexity:.2f} over 10 tokens in 2 texts" in run(*TEXTS).stdout
    assert "erplexity" not in run("--method", "aul", *TEXTS).stdout


def test_token_scores_add_up_and_a_text_cannot_drive_the_terminal(run):
    printed = json.loads(run("--json", "--per-token", TEXTS[0]).stdout)
    assert [token["token"] for token in printed["token_scores"]] == ["the", "cat", "sat", "."]
    assert sum(token["score"] for token in printed["token_scores"]) == pytest.approx(printed["score"])
    assert "The\\x1b[2J\\ncat" in run("The\x1b[2J\ncat").stdout


def test_a_path_in_place_of_a_text_gets_a_warning(run, tmp_path):
    (tmp_path / "a.txt").write_text(TEXTS[0])
    assert "give --data" in run(tmp_path / "a.txt").stderr
    assert "--data" not in run(*TEXTS).stderr


def test_pairs_are_broken_down_by_paradigm(run, tiny_bert, tmp_path):
    better, worse = TEXTS if score_pairs([TEXTS], model=tiny_bert).accuracy else TEXTS[::-1]
    for name, pairs in {"won": [(better, worse)] * 3, "lost": [(worse, better)]}.items():
        records = [{"sentence_good": good, "sentence_bad": bad, "UID": name} for good, bad in pairs]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert json.loads(run("--json", "--pairs", *tmp_path.iterdir()).stdout) == {
        "accuracy": 0.75,
        "pairs": 4,
        "ties": 0,
        "groups": {"lost": {"accuracy": 0, "pairs": 1, "ties": 0}, "won": {"accuracy": 1, "pairs": 3, "ties": 0}},
    }
    assert run("--pairs", tmp_path).stdout.splitlines()[-1].split() == ["75.00%", "4", "0", "all"]
    (pair,) = json.loads(run("--json", "--per-pair", "--pairs", "-", stdin=f"{worse}\t{better}").stdout)["results"]
    assert pair["first"]["text"] == worse
    assert pair["first"]["score"] < pair["second"]["score"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "crows", "a"], "Give --pairs FILE"),
        (["--method", "pl", "a"], "pll-word-l2r"),
        (["a text", "--pairs", "a.csv"], "either texts or --pairs"),
        (["--data", "a.txt", "--pairs", "a.csv"], "either --data or --pairs"),
        (["--pairs", "missing.csv"], "no file or folder missing.csv"),
        (["--per-pair", "a"], "needs --pairs"),
        (["--summary", "--per-token", "a"], "Keep one"),
        (["a", ""], "Text 2"),
        ([], "no text on standard input"),
    ],
)
def test_a_mistake_gets_one_message_and_no_result(run, arguments, message):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr
