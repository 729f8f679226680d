import dataclasses
import json

from click.testing import CliRunner

from mlx_mlm import evaluate
from mlx_mlm.cli import main


def run(*arguments, stdin=None):
    return CliRunner().invoke(main, ["eval", *map(str, arguments)], input=stdin)


def test_json_is_the_evaluation_and_nothing_else(tiny_bert, corpus):
    printed = json.loads(run("--model", tiny_bert, "--data", corpus, "--json").stdout)
    assert list(printed) == ["loss", "perplexity", "accuracy", "documents", "tokens", "targets"]
    assert printed == dataclasses.asdict(evaluate(corpus, model=tiny_bert))


def test_standard_input_gives_the_figures_of_the_file(tiny_bert, corpus):
    expected = evaluate(corpus, model=tiny_bert)
    shown = run("--model", tiny_bert, "--data", "-", stdin=corpus.read_bytes()).stdout
    for figure in (f"{expected.loss:.4f}", f"{expected.accuracy:.2%}", f"{expected.targets:,} targets"):
        assert figure in shown


def test_rows_longer_than_the_model_reads_are_refused(tiny_bert, corpus):
    result = run("--model", tiny_bert, "--data", corpus, "--max-seq-length", 161)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "reads at most 160 tokens" in result.stderr
