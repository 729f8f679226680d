import json

import numpy as np
import pytest
from click.testing import CliRunner

from mlx_mlm import MlxMlmError, convert, load
from mlx_mlm.cli import main
from mlx_mlm.inference.embed import embed
from mlx_mlm.pretrained.settings import POOLINGS
from tests.support.checkpoints import copy, edit_json
from tests.support.corpus import lines
from tests.support.sentences import TEXTS, assert_same_vectors, make_embedder, their_vectors

PROMPTS = {"prompts": {"query": "Is it: ", "other": "a "}, "default_prompt_name": "other"}


@pytest.fixture(scope="module")
def embedder(tiny_bert, tmp_path_factory):
    return make_embedder(tiny_bert, tmp_path_factory.mktemp("embedder"), "cls", "Normalize", **PROMPTS)


def run(*arguments, **options):
    return CliRunner().invoke(main, ["embed", *map(str, arguments)], **options)


def test_a_plain_encoder_gets_the_mean_as_in_sentence_transformers(tiny):
    assert_same_vectors(tiny)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_and_prompt_is_followed(tiny_bert, tmp_path, include_prompt):
    make_embedder(tiny_bert, tmp_path, list(POOLINGS)[::-1], include_prompt=include_prompt, truncate_dim=190, **PROMPTS)
    for options in ({}, {"prompt_name": "query"}, {"prompt": ""}):
        assert assert_same_vectors(tmp_path, **options).shape == (len(TEXTS), 190)


def test_the_older_files_are_followed_with_their_length_and_lower_case(tiny_modernbert, tmp_path):
    folder = make_embedder(tiny_modernbert, tmp_path, "mean", "Normalize", length=100)
    cased = embed(TEXTS, model=folder)
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    older = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(older))
    (folder / "2_Normalize/config.json").unlink()
    assert assert_same_vectors(folder).shape == (len(cased), 64)
    np.testing.assert_array_equal(embed("IT", model=folder), embed("it", model=folder))


def test_a_loaded_model_follows_the_length_of_each_call(tiny_bert):
    model = load(tiny_bert)
    for length in (6, 6, 30, 6):
        expected = embed(TEXTS, model=tiny_bert, max_seq_length=length)
        np.testing.assert_array_equal(embed(TEXTS, model=model, max_seq_length=length), expected)
    assert not np.allclose(embed(TEXTS, model=model), expected)


def test_flags_override_the_folder(embedder, tiny_bert):
    assert_same_vectors(embedder)
    ours = embed(TEXTS, model=embedder, pooling="mean", normalize=False, prompt="", max_seq_length=160)
    np.testing.assert_allclose(ours, their_vectors(tiny_bert), atol=2e-5)
    with pytest.raises(MlxMlmError, match=r'no prompt "qeury". Its prompts are .*query'):
        embed(TEXTS, model=embedder, prompt_name="qeury")
    with pytest.raises(MlxMlmError, match="The prompt fills all 24 tokens"):
        embed(TEXTS, model=embedder, prompt="cat " * 30)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, 'pooling_mode is "median"'),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length is 8"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("config_sentence_transformers.json", {"default_prompt_name": "gone"}, "default_prompt_name"),
        ("modules.json", '[{"type": "mine.Pooling", "path": "1_Pooling"}]', "the modules mine.Pooling"),
        ("modules.json", '[{"type": "Pooling", "path": "../elsewhere"}]', "must list modules"),
        ("modules.json", "[1", "must list modules"),
        ("1_Pooling/config.json", "{}", "says how it pools"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(embedder, tmp_path, file, changes, message):
    folder = copy(embedder, tmp_path / "changed")
    edit_json(folder / file, **changes) if isinstance(changes, dict) else (folder / file).write_text(changes)
    with pytest.raises(MlxMlmError, match=message):
        embed(TEXTS, model=folder)


def test_converting_keeps_the_side_files_and_overwriting_drops_stale_ones(embedder, tiny_bert, tmp_path):
    expected = their_vectors(embedder)
    np.testing.assert_allclose(embed(TEXTS, model=convert(embedder, tmp_path / "mlx")), expected, atol=2e-5)
    np.testing.assert_array_equal(their_vectors(convert(tmp_path / "mlx", tmp_path / "hf", to="hf")), expected)
    convert(tiny_bert, tmp_path / "mlx", overwrite=True)
    np.testing.assert_array_equal(embed(TEXTS, model=tmp_path / "mlx"), embed(TEXTS, model=tiny_bert))


def test_files_and_json_hold_a_vector_for_each_record_in_order(embedder, tmp_path):
    texts = [*(f"{number} cat" for number in range(2100)), "", 'a "quoted" é']  # more than are held at once
    data = tmp_path / "texts.jsonl"
    data.write_text("".join(json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(texts)))
    assert run("--model", embedder, "--data", data, "--output", tmp_path / "new/out.npy").stdout == ""
    vectors = np.load(tmp_path / "new/out.npy")
    assert vectors.shape == (len(texts), 32)
    np.testing.assert_allclose(vectors[2040:], their_vectors(embedder, texts[2040:]), atol=2e-5)

    printed = run("--model", embedder, "--json", "--output", tmp_path / "out.jsonl", input="\n".join(TEXTS)).stdout
    assert printed == (tmp_path / "out.jsonl").read_text()
    records = [json.loads(line) for line in printed.splitlines()]
    assert [record["text"] for record in records] == TEXTS
    np.testing.assert_array_equal(np.float32([each["embedding"] for each in records]), embed(TEXTS, model=embedder))
    assert embed([], model=embedder).shape == (0, 32)


def test_a_failure_leaves_the_earlier_file_and_the_input_is_never_replaced(embedder, tmp_path):
    data, output = tmp_path / "texts.jsonl", tmp_path / "out.npy"
    data.write_text('{"text": "a"}\n' * 2100 + '{"text": ["b"]}\n')
    output.write_text("earlier")
    assert "line 2101" in run("--model", embedder, "--data", data, "--output", output).stderr
    assert (output.read_text(), sorted(tmp_path.iterdir())) == ("earlier", [output, data])
    assert "is part of the data" in run("--model", embedder, "--data", data, "--output", data).stderr
    assert "must end in .npy or .jsonl" in run("a", "--output", "out.csv").stderr


@pytest.mark.hub
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_published_embedders_match_sentence_transformers(name):
    assert_same_vectors(name, [" ".join(lines(12))])  # beyond MiniLM's 256 tokens
    assert_same_vectors(name, ["Où est la gare?", "How much protein should I eat?"], prompt="query: ")
