"""GGUF files in llama.cpp, against transformers and sentence-transformers."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlparse

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.exporting import llama_cpp, to_gguf
from tests.support.checkpoints import edit_json
from tests.support.corpus import lines
from tests.support.exports import TEXTS, with_head
from tests.support.sentences import make_embedder, their_vectors
from tests.support.tiny import make_tiny

INSTALLED = Path(__file__).parents[2] / ".venv" / "llama.cpp" / "bin"  # by .ci/run
TEXT, QUESTION = "Mutations in BRCA1 raise the risk of breast cancer.", "What raises the risk of breast cancer?"
ODD = 'It\'s  5.00 ("ok") un-happily,\tCafé\nTHE cat?'


@pytest.fixture
def llama(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{INSTALLED}")
    if not llama_cpp.is_installed():
        pytest.skip("llama.cpp is not installed")
    monkeypatch.setattr(to_gguf.Gguf, "max_texts", 4)


@pytest.fixture
def no_llama(monkeypatch):
    monkeypatch.setattr(llama_cpp, "is_installed", lambda: False)


def answer_to_usage(result, **changes):
    """Start the server as the usage lines say, and send it their request, with any ``changes``."""
    serve, _, request = (shlex.split(line) for line in result.usage.splitlines()[:3])
    with llama_cpp.serving(serve) as server:
        return server.post(urlparse(request[1]).path, json.loads(request[3]) | changes)


def llama_vectors(result, texts):
    return np.array([each["embedding"] for each in answer_to_usage(result, input=texts)["data"]])


def assert_same_ids(path, model, text=ODD):
    command = ["llama-tokenize", "-m", path, "-p", text, "--ids", "--no-escape"]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    assert json.loads(printed) == transformers.AutoTokenizer.from_pretrained(model)(text)["input_ids"]


def lowest_cosine(a, b):
    return ((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min()


def with_tokenizer(model, folder, change):
    """A copy of ``model``. ``change`` gets its tokenizer.json, which transformers then takes as it is."""
    shutil.copytree(model, folder)
    config, file = (json.loads((folder / name).read_text()) for name in ("tokenizer_config.json", "tokenizer.json"))
    change(file)
    config = {key: value for key, value in config.items() if key.endswith("_token")}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "tokenizer.json").write_text(json.dumps(file))
    return folder


@pytest.mark.parametrize(
    ("family", "config", "pooling"),
    [
        ("bert", {}, "cls"),
        ("distilbert", {"activation": "gelu"}, "lasttoken"),
        ("roberta", {}, None),
        ("modernbert", {}, None),
        ("nomic_bert", {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}}, None),
        ("modernbert", {"global_attn_every_n_layers": 9, "local_attention": 7}, "cls"),
    ],
)
def test_llama_cpp_gives_our_ids_and_vectors(llama, family, config, pooling, tiny_of, tmp_path):
    """A masked LM goes without its head, and pools by the mean."""
    folder = make_tiny(family, tmp_path / "encoder", **config) if config else tiny_of(family)
    if pooling:
        folder = make_embedder(folder, tmp_path / "model", pooling, "Normalize", length=150, truncate_dim=20)
    result = mlx_mlm.export(folder, tmp_path / "model.gguf", to="gguf")
    assert result.checked and result.agreement > 0.9999 and result.bytes == result.path.stat().st_size
    assert_same_ids(result.path, folder)
    texts = [TEXTS[1], TEXTS[2][:300]]
    expected = their_vectors(folder, texts)
    assert lowest_cosine(llama_vectors(result, texts)[:, : expected.shape[1]], expected) > 0.9999


@pytest.mark.hub
def test_a_real_embedder_in_eight_bits(llama, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    result = mlx_mlm.export(name, tmp_path / "model.gguf", to="gguf", quantize=8)
    assert result.agreement > 0.999 and result.bytes < 25e6
    assert_same_ids(result.path, name, f"{ODD} Über 37°C, 中文。")
    assert lowest_cosine(llama_vectors(result, TEXTS[:2]), their_vectors(name, TEXTS[:2])) > 0.999


def test_a_unigram_tokenizer_that_we_trained_gives_the_same_ids(llama, corpus, tmp_path):
    folder = make_tiny("xlm-roberta", tmp_path / "model", vocab_size=400, pad_token_id=1)
    trained = mlx_mlm.train_tokenizer(corpus, output=tmp_path / "tokenizer", kind="unigram", vocab_size=300)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(trained.output / name, folder)
    assert mlx_mlm.export(folder, tmp_path / "model.gguf", to="gguf", quantize=8, data=corpus).agreement > 0.999
    assert_same_ids(tmp_path / "model.gguf", folder, f"{ODD} ﬁt ｃａｔ")


def test_added_tokens_are_kept(llama, tmp_path):
    """The last one has the text that llama.cpp gives the piece ##5."""
    folder = make_tiny("bert", tmp_path / "model", vocab_size=600)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["[E1]"], special_tokens=True)
    tokenizer.add_tokens([tokenizers.AddedToken("IL-6", normalized=False), "→", "5"])
    tokenizer.save_pretrained(folder)
    mlx_mlm.export(folder, tmp_path / "model.gguf", to="gguf")
    assert_same_ids(tmp_path / "model.gguf", folder, "[E1] IL-6→il-6, a5 aIL-6s")


@pytest.mark.parametrize(
    ("family", "head", "config"),
    [
        ("roberta", "reranker", {}),
        ("modernbert", "reranker", {"classifier_pooling": "mean"}),
        ("bert", "classifier", {}),
    ],
)
def test_a_head_gives_the_scores_of_transformers(llama, tiny_of, family, head, config, tmp_path, caplog):
    model = with_head(tiny_of(family), head, tmp_path / "model", **config)
    result = mlx_mlm.export(tmp_path / "model", tmp_path / "it's.gguf", to="gguf")
    assert result.checked and ("only for single texts" in caplog.text) == (family == "bert")
    texts = (QUESTION, TEXT) if head == "reranker" else (TEXT,)
    with torch.no_grad():
        expected = model(**transformers.AutoTokenizer.from_pretrained(tmp_path / "model")(*texts, return_tensors="pt"))
    if head == "reranker":
        scores = [answer_to_usage(result)["results"][0]["relevance_score"]]
    else:  # Its usage is llama-embedding, which on a busy machine may exit before it has printed.
        with llama_cpp.serving(["llama-server", "-m", result.path, "--embeddings"]) as server:
            scores = server.vector(*texts, normalize=False)[:3]
    np.testing.assert_allclose(scores, expected.logits[0], atol=0.02)


def test_a_classifier_of_pairs_is_checked_on_pairs(llama, tiny_of, tmp_path, monkeypatch):
    with_head(tiny_of("roberta"), "classifier", tmp_path / "model")
    edit_json(tmp_path / "model" / "config.json", finetuning_task="mnli")
    result = mlx_mlm.export(tmp_path / "model", tmp_path / "model.gguf")
    assert result.checked and shlex.split(result.usage)[-1] == rf"{TEXT}\tSome cancers are inherited."
    monkeypatch.setattr(to_gguf.Gguf, "_compare_ids", lambda *_: None)
    monkeypatch.setattr(to_gguf.Gguf, "_as_one_text", lambda _, sample: sample.texts[0])
    with pytest.raises(MlxMlmError, match="disagrees"):
        mlx_mlm.export(tmp_path / "model", tmp_path / "first-text.gguf")


def test_a_file_that_llama_cpp_cannot_load_is_not_kept(llama, tiny_bert, tmp_path, monkeypatch):
    monkeypatch.delitem(to_gguf._OUTSIDE_LAYERS, "position_embd")
    with pytest.raises(MlxMlmError, match="llama-server could not run the export"):
        mlx_mlm.export(tiny_bert, tmp_path / "model.gguf", to="gguf")
    assert not list(tmp_path.iterdir())


def test_a_text_that_llama_cpp_splits_differently_fails_the_check(llama, tiny_bert, tmp_path):
    """WordPiece gives up on a word of over 100 letters, and llama.cpp does not."""
    (tmp_path / "texts.txt").write_text(f"It is.\nThe cat {'a' * 101} is.\nIt sat.\n")
    with pytest.raises(MlxMlmError, match=r"splits the text near .the cat .* into other tokens"):
        mlx_mlm.export(tiny_bert, tmp_path / "model.gguf", to="gguf", data=tmp_path / "texts.txt")
    assert [path.name for path in tmp_path.iterdir()] == ["texts.txt"]


def test_a_file_that_gives_other_vectors_fails_the_check(llama, tiny_bert, tmp_path, monkeypatch):
    monkeypatch.setitem(to_gguf._POOLINGS, "mean", gguf.PoolingType.CLS)
    monkeypatch.setenv("LLAMA_ARG_POOLING", "mean")  # It must not hide the fault.
    with pytest.raises(MlxMlmError, match="disagrees"):
        mlx_mlm.export(tiny_bert, tmp_path / "model.gguf", to="gguf")
    assert not list(tmp_path.iterdir())


def test_a_cased_wordpiece_is_exported_only_if_the_installed_build_keeps_case(llama, tiny_bert, tmp_path):
    folder = with_tokenizer(tiny_bert, tmp_path / "model", lambda file: file["normalizer"].update(lowercase=False))
    try:
        mlx_mlm.export(folder, tmp_path / "model.gguf", to="gguf")
    except MlxMlmError as error:
        assert "capitals or accents, which the installed llama.cpp removes" in str(error)
    else:
        assert_same_ids(tmp_path / "model.gguf", folder)


def test_without_llama_cpp_the_file_is_not_checked_and_only_ours_is_replaced(no_llama, tiny_bert, tmp_path):
    path = tmp_path / "model.gguf"
    result = mlx_mlm.export(tiny_bert, path, to="gguf")
    assert not result.checked and result.agreement is None and "llama-server" in result.reason
    assert str(tiny_bert).encode() not in path.read_bytes()
    with pytest.raises(MlxMlmError, match="--overwrite"):
        mlx_mlm.export(tiny_bert, path, to="gguf")
    mlx_mlm.export(tiny_bert, path, to="gguf", quantize=8, overwrite=True)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    # The MLP's width is no multiple of Q8_0's block.
    assert [types[f"{name}.weight"] for name in ("blk.0.ffn_up", "blk.0.ffn_down", "position_embd")] == [
        "Q8_0",
        "F16",
        "F32",
    ]
    path.write_bytes(b"GGUF from another program")
    with pytest.raises(MlxMlmError, match="not a result of this command"):
        mlx_mlm.export(tiny_bert, path, to="gguf", overwrite=True)


@pytest.fixture
def assert_refused(no_llama, tmp_path, monkeypatch):
    def check(model, message):
        monkeypatch.setattr(to_gguf.Source, "weights", None)  # None may be read.
        with pytest.raises(MlxMlmError, match=f"cannot be exported to GGUF: .*{message}"):
            mlx_mlm.export(model, tmp_path / "model.gguf", to="gguf")
        assert not list(tmp_path.glob("*.gguf*"))

    return check


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("deberta-v2", {}, "no deberta-v2"),
        ("mpnet", {}, "no mpnet"),
        ("gte", {}, "no gte"),
        ("albert", {}, "no projection"),
        ("camembert", {}, "activation is relu"),
        ("modernbert", {"mlp_bias": True}, "biases"),
        ("modernbert", {"layer_types": ["sliding_attention", "full_attention"] * 2}, "global attention"),
    ],
)
def test_an_architecture_that_llama_cpp_lacks_is_refused(assert_refused, tiny_of, family, config, message, tmp_path):
    assert_refused(make_tiny(family, tmp_path / "model", **config) if config else tiny_of(family), message)


@pytest.mark.parametrize(
    ("family", "head", "config", "message"),
    [
        ("bert", "reranker", {}, "token types"),
        ("nomic_bert", "classifier", {}, "has no head"),
        ("bert", "classifier", {"id2label": {0: "ENTAILMENT", 1: "NEUTRAL", 2: "CONTRADICTION"}}, "token types"),
        ("bert", "tagger", {}, "scores each token"),
        ("roberta", "qa", {}, "scores each token"),
        ("distilbert", "classifier", {"activation": "gelu"}, "cls pooling and relu"),
        ("modernbert", "classifier", {"classifier_pooling": "cls"}, "has cls pooling"),
    ],
)
def test_a_head_that_llama_cpp_would_get_wrong_is_refused(
    assert_refused, tiny_of, family, head, config, message, tmp_path
):
    with_head(tiny_of(family), head, tmp_path / "model", **config)
    assert_refused(tmp_path / "model", message)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"pooling": "max"}, "pools by max"), ({"include_prompt": False, "prompts": {"query": "It "}}, "the prompt")],
)
def test_a_pooling_that_llama_cpp_lacks_is_refused(assert_refused, tiny_bert, options, message, tmp_path):
    assert_refused(make_embedder(tiny_bert, tmp_path / "model", **options), message)


def test_a_bert_that_we_trained_on_pairs_is_refused(assert_refused, tiny_bert, tmp_path):
    rows = [{"text": text, "text_pair": TEXTS[1], "label": "ab"[index % 2]} for index, text in enumerate(lines(20))]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    mlx_mlm.finetune("classify", model=tiny_bert, data=tmp_path / "pairs.jsonl", output=tmp_path / "model", steps=1)
    assert_refused(tmp_path / "model", "token types")


def test_a_dense_module_is_refused(assert_refused, tiny_bert, tmp_path):
    assert_refused(make_embedder(tiny_bert, tmp_path / "model", "mean", "Dense"), "Dense module")


def added(content, **flags):
    def change(file):
        plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        file["added_tokens"].append({"id": file["model"]["vocab"][content], "content": content} | plain | flags)

    return change


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("bert", lambda file: file["normalizer"].update(strip_accents=False), "none is installed"),
        ("bert", lambda file: file["normalizer"].update(handle_chinese_chars=False), "Chinese"),
        ("bert", lambda file: file.update(pre_tokenizer={"type": "Whitespace"}), "Whitespace"),
        ("bert", lambda file: file.update(post_processor=None), "one special token on each side"),
        ("bert", added("cat", normalized=True), "in any case"),
        ("roberta", lambda file: file["pre_tokenizer"].update(add_prefix_space=True), "space before each text"),
        ("roberta", lambda file: file.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        ("roberta", added("cat", lstrip=True), "space beside it"),
        ("xlm-roberta", lambda file: file.update(normalizer={"type": "NFD"}), "NFD"),
    ],
)
def test_a_tokenizer_that_llama_cpp_cannot_follow_is_refused(
    assert_refused, tiny_of, family, change, message, tmp_path
):
    assert_refused(with_tokenizer(tiny_of(family), tmp_path / "model", change), message)


@pytest.mark.parametrize("family", ["bert", "modernbert", "xlm-roberta"])
def test_an_extended_vocabulary_is_refused(assert_refused, tiny_of, family, tmp_path):
    (tmp_path / "texts.txt").write_text("".join(f"The tumour is {number}.\n" for number in range(30)))
    mlx_mlm.extend_tokenizer(tmp_path / "texts.txt", model=tiny_of(family), output=tmp_path / "model", add=1)
    assert_refused(tmp_path / "model", "whole words")
