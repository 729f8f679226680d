import json

import pytest
from click.testing import CliRunner

from mlx_mlm import train
from mlx_mlm.cli import main


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture(scope="module")
def adapted(tiny_bert, corpus, tmp_path_factory):
    output = tmp_path_factory.mktemp("adapted")
    return train(corpus, model=tiny_bert, output=output, steps=8, learning_rate=1e-2, max_seq_length=32).output


def test_json_holds_both_evaluations_and_the_table_shows_it(tiny_bert, adapted, corpus, tmp_path):
    (tmp_path / "general.txt").write_text("\n".join(f"quizzing {number} jumpy oxbow" for number in range(40)))
    command = ("compare", tiny_bert, adapted, "--data", corpus, "--general-data", tmp_path / "general.txt")
    printed = json.loads(run(*command, "--json").stdout)
    assert list(printed) == ["before", "after", "loss_change", "accuracy_change", "gained", "lost", "general"]
    for key, model in (("before", tiny_bert), ("after", adapted)):
        alone = json.loads(run("eval", "--model", model, "--data", corpus, "--json").stdout)
        assert printed[key] == pytest.approx(alone, rel=1e-5)

    own, general = run(*command).stdout.split("General text")
    assert "{value:+.4f}  {low:+.4f} to {high:+.4f}".format(**printed["loss_change"]) in own
    assert own.split("Gained most\n")[1].splitlines()[0].endswith(printed["gained"][0]["word"])
    assert "second model is better" in own
    assert f"{printed['general']['after']['loss']:.4f}" in general
    assert "second model is worse" in run("compare", adapted, tiny_bert, "--data", corpus).stdout


def test_the_table_says_when_it_cannot_tell(tiny_bert, adapted, corpus):
    assert "no clear difference" in run("compare", tiny_bert, tiny_bert, "--data", corpus).stdout
    assert "two or more distinct" in run("compare", tiny_bert, adapted, "--data", corpus, "--split-by", "file").stdout


def test_missing_general_text_is_refused_before_a_model_is_looked_for(corpus, tmp_path):
    result = run("compare", tmp_path / "a", tmp_path / "b", "--data", corpus, "--general-data", tmp_path / "gone.txt")
    assert result.exit_code == 1
    assert "There is no file or folder" in result.stderr
