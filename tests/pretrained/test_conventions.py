"""The settings that transformers and sentence-transformers read from a model's small files."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import normalizers, pre_tokenizers, processors

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.data.labelled.examples import PieceEncoder
from mlx_mlm.data.tokenizing import load_tokenizer
from mlx_mlm.pretrained.sentence_files import recipe_files, replace_files
from mlx_mlm.pretrained.settings import Recipe
from tests.support.checkpoints import copy, edit_json, read_json
from tests.support.corpus import lines
from tests.support.t5 import make_t5

LONG = " ".join(lines(3))
TEXTS = ["  The Cat  sat ", "Café ``naïve'' 東京,\tok.\n", "a Zebra zebras <e> [SEP] </s> <extra_id_0> x", LONG]
QUERY, PASSAGES = "Where is the Cat?", ["The cat sat in Paris.", "It is a Dog.", LONG]
ZEBRA = {"content": "zebra", "normalized": True, "single_word": True, "special": False}


def assert_same_ids(folder, reference):
    """Of single texts and of pairs, cut as with ``truncation=True``."""
    tokenizer, _ = load_tokenizer(str(folder))
    encode = PieceEncoder(tokenizer, tokenizer.conventions.max_length or 512)
    inputs = [*((text,) for text in TEXTS), *((QUERY, text) for text in TEXTS)]
    expected = [reference(*texts, truncation=True)["input_ids"] for texts in inputs]
    assert [piece.ids.tolist() for piece in encode(inputs)] == expected


def assert_follows_and_keeps(folder, tmp_path):
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    assert_same_ids(folder, reference)
    written = mlx_mlm.convert(folder, tmp_path / "written", to="hf")
    assert_same_ids(written, reference)
    assert_same_ids(folder, transformers.AutoTokenizer.from_pretrained(written))


def edit_backend(folder, **steps):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, step in steps.items():
        setattr(backend, name, step)
    backend.save(str(folder / "tokenizer.json"))


@pytest.fixture
def roomy(tiny_bert, tmp_path):
    """A BERT with embeddings to spare for added tokens."""
    folder = copy(tiny_bert, tmp_path / "roomy")
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    model.resize_token_embeddings(200, mean_resizing=False)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "family", ["bert", "electra", "roberta", "xlm-roberta", "camembert", "albert", "deberta-v2", "t5"]
)
def test_a_named_class_has_its_own_steps_whatever_tokenizer_json_says(family, tiny_of, tmp_path):
    folder = tmp_path / "model"
    if family == "t5":
        make_t5(folder)
    else:
        copy(tiny_of(family), folder)
    splitter = pre_tokenizers.ByteLevel() if family == "roberta" else pre_tokenizers.Metaspace()  # as in Flan-T5
    edit_backend(folder, normalizer=normalizers.NFKD(), pre_tokenizer=splitter, post_processor=processors.ByteLevel())
    if family == "albert":
        edit_backend(folder, post_processor=processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2)))
    if family == "electra":
        edit_json(folder / "tokenizer_config.json", tokenizer_class="ElectraTokenizerFast")
    assert_follows_and_keeps(folder, tmp_path)


@pytest.mark.parametrize("name", ["PreTrainedTokenizerFast", "BertTokenizerFast"])
def test_the_class_may_be_named_in_config_json(name, bert, tmp_path):
    edit_backend(
        bert, normalizer=normalizers.BertNormalizer(lowercase=False), pre_tokenizer=pre_tokenizers.Whitespace()
    )
    edit_json(bert / "tokenizer_config.json", drop=["tokenizer_class"], do_lower_case=True)
    edit_json(bert / "config.json", tokenizer_class=name)
    assert_follows_and_keeps(bert, tmp_path)
    reference = transformers.AutoTokenizer.from_pretrained(bert)
    assert_same_ids(mlx_mlm.convert(bert, bert, to="hf", overwrite=True), reference)


def test_a_chat_template_is_not_passed_over_in_silence(bert, caplog):
    edit_json(bert / "tokenizer_config.json", chat_template="Say: {{ messages[0]['content'] }}")
    assert_same_ids(bert, transformers.AutoTokenizer.from_pretrained(bert))
    assert "chat_template" in caplog.text


def test_the_class_chooses_between_vocabularies(tiny_of, tiny_bert, tmp_path):
    folder = copy(tiny_of("roberta"), tmp_path / "both")
    for source in (folder, tiny_bert):
        tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    for name in ("BertTokenizer", None):
        edit_json(folder / "config.json", tokenizer_class=name)
        assert_same_ids(folder, transformers.AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("tokenizer_config.json", {"truncation_side": "left", "model_max_length": 14}),
        ("tokenizer_config.json", {"split_special_tokens": True}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"183": ZEBRA, "184": {"content": "<e>", "special": True}}}),
        ("tokenizer_config.json", {"additional_special_tokens": ["<e>"], "animal_token": "Zebra"}),
        ("tokenizer_config.json", {"extra_special_tokens": {"entity_token": "<e>"}, "bos_token": "</s>"}),
        ("added_tokens.json", {"zebra": 183}),
        ("special_tokens_map.json", {"sep_token": {"content": "<e>", "lstrip": True}}),
    ],
)
def test_a_setting_changes_the_ids_as_in_transformers_and_is_written_back(file, keys, roomy, tmp_path):
    before = transformers.AutoTokenizer.from_pretrained(roomy)(TEXTS, truncation=True)
    (roomy / file).write_text(json.dumps((read_json(roomy / file) if (roomy / file).exists() else {}) | keys))
    assert transformers.AutoTokenizer.from_pretrained(roomy)(TEXTS, truncation=True) != before
    assert_follows_and_keeps(roomy, tmp_path)


@pytest.mark.parametrize("listed", [{}, {"183": ZEBRA}], ids=["leaves it out", "gives other flags"])
def test_the_configs_list_of_added_tokens_overrules_tokenizer_json(listed, roomy, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(roomy)
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(roomy)
    edit_json(roomy / "tokenizer_config.json", added_tokens_decoder=listed)
    assert_follows_and_keeps(roomy, tmp_path)


@pytest.mark.parametrize(
    ("file", "keys", "named"),
    [
        ("config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "tokenizer_class .* is 'BertJapaneseTokenizer'"),
        ("config.json", {"is_causal": True}, "is_causal"),
        ("tokenizer_config.json", {"truncation_side": "middle"}, "truncation_side"),
        ("tokenizer_config.json", {"model_max_length": "512"}, "model_max_length"),
        ("tokenizer_config.json", {"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}, "fast_tokenizer_files"),
        ("sentence_bert_config.json", {"model_args": {"hidden_act": "relu"}}, "model_args"),
        ("sentence_bert_config.json", {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
        (
            "sentence_bert_config.json",
            {"modality_config": {"text": {"method_output_name": "pooler_output"}}},
            "modality",
        ),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(file, keys, named, bert):
    replace_files(bert, recipe_files(Recipe(max_seq_length=20), 32))
    edit_json(bert / "tokenizer_config.json", drop=["tokenizer_class"])
    edit_json(bert / file, **keys)
    with pytest.raises(MlxMlmError, match=named):
        mlx_mlm.embed("a", model=bert)


def test_a_plain_encoder_embeds_at_its_tokenizers_length_and_side(bert):
    edit_json(bert / "tokenizer_config.json", drop=["model_max_length"], max_len=9, truncation_side="left")
    texts = [LONG, LONG * 20 + " The end."]
    expected = SentenceTransformer(str(bert), device="cpu").encode(texts)
    np.testing.assert_allclose(mlx_mlm.embed(texts, model=bert), expected, atol=1e-5)
    assert len(mlx_mlm.hidden_states(LONG, model=bert, max_seq_length=20)[0]) == 20


def with_scorer(source, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source, num_labels=1, initializer_range=0.3)
    model.save_pretrained(copy(source, folder))
    return folder


@pytest.fixture
def scorer(tiny_bert, tmp_path):
    return with_scorer(tiny_bert, tmp_path / "scorer")


def assert_scores(folder, reference):
    found = sorted(mlx_mlm.predict(PASSAGES, model=folder, query=QUERY), key=lambda each: each.index)
    expected = CrossEncoder(str(reference), device="cpu").predict([(QUERY, text) for text in PASSAGES])
    np.testing.assert_allclose([each.score for each in found], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("bert", {"model_input_names": ["input_ids", "attention_mask"], "model_max_length": 24}),
        ("bert", {"tokenizer_class": "DistilBertTokenizer"}),
        ("bert", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("albert", {}),
        ("albert", {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}),
    ],
)
def test_a_pair_has_token_types_only_if_transformers_gives_them(family, keys, tiny_of, tmp_path):
    folder = with_scorer(tiny_of(family), tmp_path / "scorer")
    edit_json(folder / "tokenizer_config.json", **keys)
    assert_scores(folder, folder)
    assert_scores(folder, mlx_mlm.convert(folder, tmp_path / "written", to="hf"))


@pytest.mark.parametrize("name", ["Sigmoid", "Tanh", "ReLU", "Softplus", "LogSigmoid", "Softsign", "Identity"])
def test_a_cross_encoders_own_activation_overrules_that_of_config_json(name, scorer):
    CrossEncoder(str(scorer), device="cpu", activation_fn=getattr(torch.nn, name)()).save(
        str(scorer), create_model_card=False
    )
    other = "torch.nn.Sigmoid" if name == "Identity" else "torch.nn.Identity"
    edit_json(scorer / "config.json", sbert_ce_default_activation_function=other)
    assert_scores(scorer, scorer)


def test_an_activation_is_never_imported(scorer, caplog):
    edit_json(scorer / "config.json", sentence_transformers={"activation_fn": "own_module.Identity"})
    assert_scores(scorer, scorer)
    assert "It is not run" in caplog.text
    edit_json(scorer / "config.json", sentence_transformers={"activation_fn": "torch.nn.Mish"})
    with pytest.raises(MlxMlmError, match=r"activation_fn .* is 'torch\.nn\.Mish'"):
        mlx_mlm.predict(PASSAGES, model=scorer, query=QUERY)


def test_a_cross_encoder_keeps_its_settings_when_converted_and_fine_tuned(scorer, tmp_path):
    prompts = {"prompts": {"rank": "It is good: ", "other": "a "}, "default_prompt_name": "rank"}
    CrossEncoder(str(scorer), activation_fn=torch.nn.Tanh(), **prompts).save(str(scorer), create_model_card=False)
    edit_json(scorer / "tokenizer_config.json", do_lower_case=False)
    edit_json(scorer / "sentence_bert_config.json", max_seq_length=30, do_lower_case=True)
    assert_scores(scorer, scorer)
    assert_scores(scorer, mlx_mlm.convert(scorer, tmp_path / "written", to="hf"))

    data, output = tmp_path / "pairs.jsonl", tmp_path / "run"
    rows = [{"query": QUERY, "passage": text, "label": number % 2} for number, text in enumerate(PASSAGES)]
    data.write_text("\n".join(map(json.dumps, rows)))
    mlx_mlm.finetune("rerank", data, model=scorer, output=output, steps=1, valid_fraction=0)
    mlx_mlm.finetune("rerank", output=output, steps=2, resume=True)
    tuned = CrossEncoder(str(output), device="cpu")
    assert (tuned.max_seq_length, type(tuned.activation_fn)) == (30, torch.nn.Tanh)
    assert (tuned.prompts["other"], tuned.default_prompt_name) == ("a ", "rank")
    assert_scores(output, output)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google/flan-t5-small", "albert/albert-base-v2", "FacebookAI/roberta-base"])
def test_a_published_tokenizer_gives_the_same_ids_when_written_back(name, tmp_path):
    from mlx_mlm.pretrained.hub import find_model
    from mlx_mlm.pretrained.tokenizer_files import tokenizer_config_json

    reference = transformers.AutoTokenizer.from_pretrained(find_model(name, weights=False))
    tokenizer, _ = load_tokenizer(name)
    tokenizer.backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer_config_json(tokenizer)))
    assert_same_ids(name, reference)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS)["input_ids"] == reference(TEXTS)["input_ids"]
