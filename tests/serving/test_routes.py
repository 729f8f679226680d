"""The answers of each route, through the real clients, against transformers and sentence-transformers."""

import base64

import numpy as np
import openai
import pytest
import transformers
from huggingface_hub import InferenceClient

import mlx_mlm
from mlx_mlm.common.settings import RELATIONS_KEY, TAGGER_KEY
from mlx_mlm.pretrained.families.base import TOKEN
from tests.support.checkpoints import edit_json
from tests.support.finetuned import untrained
from tests.support.sentences import make_embedder, their_vectors

TEXTS = ["The cat sat.", "I eat pizza in France.", "ok"]
LONG = "the cat " * 7 + "is not a pizza"


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def expected(embedder):
    return their_vectors(embedder, TEXTS, normalize_embeddings=True)


@pytest.fixture(scope="module")
def their_client(client):
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0) as found:
        yield found


@pytest.mark.parametrize("encoding", [openai.omit, "float", "base64"])
def test_openais_client_gets_the_vectors_of_sentence_transformers(encoding, their_client, embedder, expected):
    answer = their_client.embeddings.create(model="any", input=TEXTS, encoding_format=encoding)
    vectors = [each.embedding for each in answer.data]
    if encoding == "base64":
        vectors = [np.frombuffer(base64.b64decode(each), "<f4") for each in vectors]
    assert_close(vectors, expected)
    tokens = sum(map(len, transformers.AutoTokenizer.from_pretrained(embedder)(TEXTS).input_ids))
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (tokens, tokens)
    assert [each.index for each in answer.data] == [0, 1, 2]
    assert answer.model == their_client.models.list().data[0].id == "embedder"


def test_openais_client_can_send_token_ids_and_ask_for_fewer_dimensions(their_client, client, embedder, expected):
    ids = transformers.AutoTokenizer.from_pretrained(embedder)(TEXTS).input_ids
    answer = their_client.embeddings.create(model="any", input=[ids[0], ids[1][1:-1], ids[2]], dimensions=8)
    short = expected[:, :8] / np.linalg.norm(expected[:, :8], axis=1, keepdims=True)
    assert_close([each.embedding for each in answer.data], short)
    assert_close(their_client.embeddings.create(model="any", input=ids[0]).data[0].embedding, expected[0])
    assert client.post("/embed", inputs=ids, prompt_name="query") == client.post(
        "/embed", inputs=TEXTS, prompt_name="query"
    )


def test_openais_client_understands_the_errors(their_client):
    with pytest.raises(openai.BadRequestError, match="from 1 to 32") as caught:
        their_client.embeddings.create(model="any", input="a", dimensions=33)
    assert (caught.value.param, caught.value.type) == ("dimensions", "invalid_request_error")
    with pytest.raises(openai.BadRequestError, match="tiktoken"):
        their_client.embeddings.create(model="any", input=[5, 100_000])


def test_the_hubs_client_embeds_with_each_option(client, embedder, expected):
    hub = InferenceClient(client.url, api_key="none")
    assert_close(hub.feature_extraction(TEXTS), expected)
    found = hub.feature_extraction(TEXTS, normalize=False, prompt_name="query")
    assert_close(found, their_vectors(embedder, TEXTS, prompt_name="query"))
    assert_close(hub.feature_extraction(LONG, truncate=True, normalize=False), their_vectors(embedder, [LONG]))
    left = hub.feature_extraction(LONG, truncate=True, truncation_direction="left")
    assert_close(left, hub.feature_extraction(" ".join(LONG.split()[-14:])))
    assert_close(hub.sentence_similarity(TEXTS[0], TEXTS[1:]), expected[1:] @ expected[0])


def test_the_servers_flags_are_the_defaults_of_requests(serving, embedder):
    options = {"pooling": "max", "normalize": False, "prompt_name": "query", "max_seq_length": 8, "dtype": "bfloat16"}
    with serving(embedder, auto_truncate=True, **options) as client:
        assert_close(client.post("/embed", inputs=[LONG]), mlx_mlm.load(embedder).embed([LONG], **options))
        assert client.call("/embed", {"inputs": LONG, "truncate": False})[0] == 413
        info = client.call("/info")[1]
    assert (info["max_input_length"], info["model_type"]) == (8, {"embedding": {"pooling": "max"}})


def test_a_dense_module_is_applied_before_vectors_are_cut(serving, tiny_bert, tmp_path):
    folder = make_embedder(tiny_bert, tmp_path, "mean", "Dense", "Normalize")
    with serving(folder, truncate_dim=4, normalize=True) as client:
        found = client.post("/embed", inputs=TEXTS)
    assert_close(found, their_vectors(folder, TEXTS, truncate_dim=4, normalize_embeddings=True))


def test_a_masked_lm_fills_masks_as_the_pipeline_does(serving, tiny_bert):
    theirs = transformers.pipeline("fill-mask", model=str(tiny_bert), device="cpu")
    with serving(mlx_mlm.load(tiny_bert)) as client:
        fills = InferenceClient(client.url, api_key="none").fill_mask("the [MASK] sat", targets=["cat", "pizza"])
        one, two = client.post("/fill-mask", inputs=["a [MASK]", "[MASK] is [MASK]"], top_k=3)
        assert client.call("/fill-mask", {"inputs": "no gap"})[0] == 422
        assert client.call("/fill-mask", {"inputs": "[MASK] " * 65})[0] == 413
        hub, vectors = InferenceClient(client.url, api_key="none"), np.array(client.post("/embed", inputs=TEXTS))
        assert_close(hub.feature_extraction(TEXTS), vectors)
        assert_close(hub.sentence_similarity(TEXTS[0], TEXTS[1:]), vectors[1:] @ vectors[0])
        assert client.post("/", inputs="a [MASK]", top_k=3)[0]["token"] == one[0]["token"]
        assert client.call("/", {"inputs": "no gap", "parameters": {}})[0] == 422
        chosen = hub.zero_shot_classification(TEXTS[0], ["cat", "pizza"])
    (expected,) = mlx_mlm.predict(TEXTS[0], model=tiny_bert, labels="cat,pizza")
    assert (chosen[0].label, chosen[0].score) == (expected.label, pytest.approx(expected.score, abs=1e-5))
    for fill, other in zip(fills, theirs("the [MASK] sat", targets=["cat", "pizza"]), strict=True):
        assert (fill.token, fill.token_str, fill.sequence) == (other["token"], other["token_str"], other["sequence"])
        assert_close(fill.score, other["score"])
    assert np.shape(one) == (3,) and np.shape(two) == (2, 3)


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_a_classifier_scores_as_the_pipeline_does(problem, serving, tiny_bert, tmp_path):
    folder = untrained(tiny_bert, tmp_path, ["a", "b", "c"], problem)
    theirs = transformers.pipeline("text-classification", model=str(folder), top_k=None, device="cpu")

    def assert_same(found, text, **options):
        (other,) = theirs([text], **options)
        assert [each["label"] for each in found] == [each["label"] for each in other]
        np.testing.assert_allclose([each["score"] for each in found], [each["score"] for each in other], atol=1e-3)

    pair = {"text": TEXTS[0], "text_pair": TEXTS[1]}
    with serving(folder) as client:
        assert_same(client.post("/predict", inputs=TEXTS[0]), TEXTS[0])
        assert_same(client.post("/predict", inputs=TEXTS[:2]), pair)
        first, second = client.post("/predict", inputs=[[TEXTS[2]], TEXTS[:2]], raw_scores=True)
        assert_same(first, TEXTS[2], function_to_apply="none")
        assert_same(second, pair, function_to_apply="none")
        assert_same(InferenceClient(client.url, api_key="none").text_classification(TEXTS[0]), TEXTS[0])
        assert client.call("/predict", {"inputs": TEXTS})[0] == 422
        status, answer = client.call("/embed", {"inputs": "a"})
    assert status == 424 and "classifier answers POST /predict" in answer["error"]


def test_a_model_of_inference_chooses_among_labels_as_the_pipeline_does(serving, tiny_bert, tmp_path):
    folder = untrained(tiny_bert, tmp_path, ["contradiction", "neutral", "entailment"])
    theirs = transformers.pipeline("zero-shot-classification", model=str(folder), device="cpu")
    labels = ["cat", "pizza", "France"]
    with serving(folder, max_texts=5) as client:
        hub = InferenceClient(client.url, api_key="none")
        for options in ({}, {"multi_label": True, "hypothesis_template": "it is {}"}):
            found, other = hub.zero_shot_classification(LONG, labels, **options), theirs(LONG, labels, **options)
            expected = dict(zip(other["labels"], other["scores"], strict=True))
            assert {each.label: each.score for each in found} == pytest.approx(expected, abs=1e-3)
            assert found[0].score >= found[1].score >= found[2].score
        assert np.shape(client.post("/predict", inputs=TEXTS[:2], candidate_labels="a,b")) == (2, 2)
        assert client.call("/", {"inputs": TEXTS, "candidate_labels": "a,b"})[0] == 413
        status, answer = client.call("/", {"inputs": "a", "candidate_labels": labels, "hypothesis_template": "it"})
    assert status == 422 and '"hypothesis_template" needs {}' in answer["error"]


def test_a_relation_extractor_reads_marked_text_as_predict_does(serving, tiny_bert, tmp_path):
    folder = untrained(tiny_bert, tmp_path, ["none", "eats", "has"])
    pairing = {"format_version": 1, "none_label": "none", "sentences": 1, "text_order": False, "type_pairs": None}
    edit_json(folder / "config.json", **{RELATIONS_KEY: pairing})
    texts = ["<e1>the cat</e1> is not <e2>a pizza</e2>", LONG * 9 + " << cat >> eat [[ pizza ]]"]
    with serving(folder, max_seq_length=24) as client:
        found = client.post("/predict", inputs=[[text] for text in texts])
        status, answer = client.call("/predict", {"inputs": "the cat"})
    assert status == 422 and "marks two entities" in answer["error"]
    for own, expected in zip(found, mlx_mlm.predict(texts, model=folder, top_k=3, max_seq_length=24), strict=True):
        assert {each["label"]: each["score"] for each in own} == pytest.approx(expected.scores, abs=1e-4)


def test_a_reranker_sorts_as_a_cross_encoder_does(serving, tiny_bert, tmp_path):
    from sentence_transformers import CrossEncoder

    folder = untrained(tiny_bert, tmp_path, ["relevance"])
    theirs = CrossEncoder(str(folder), device="cpu").rank("a cat", TEXTS)
    edit_json(folder / "config.json", sentence_transformers={"activation_fn": "torch.nn.Identity"})  # as in MS MARCO's
    with serving(folder) as client:
        ranks = client.post("/rerank", query="a cat", texts=TEXTS, return_text=True)
        raw = client.post("/", query="a cat", texts=TEXTS, raw_scores=True)
        assert client.call("/rerank", {"query": "a" * 2000, "texts": ["a"] * 2000})[0] == 413
    order, scores = [each["corpus_id"] for each in theirs], [each["score"] for each in theirs]
    assert [(each["index"], each["text"]) for each in ranks] == [(index, TEXTS[index]) for index in order]
    np.testing.assert_allclose([each["score"] for each in ranks], scores, atol=1e-3)
    np.testing.assert_allclose([1 / (1 + np.exp(-each["score"])) for each in raw], scores, atol=1e-3)
    assert "text" not in raw[0]


@pytest.mark.parametrize("quantize", [None, 8])
def test_a_tagger_finds_the_entities_of_predict(quantize, serving, tiny_bert, tmp_path):
    folder = untrained(tiny_bert, tmp_path, ["O", "B-X", "B-Y"], head=TOKEN)
    with pytest.raises(mlx_mlm.MlxMlmError, match="Leave out --pooling"), serving(folder, pooling="cls"):
        pass
    with serving(folder, quantize=quantize) as client:
        found = InferenceClient(client.url, api_key="none").token_classification(LONG * 9)
    entities = mlx_mlm.predict(LONG * 9, model=folder, quantize=quantize)[0].entities
    assert_close([each.score for each in found], [each.score for each in entities])
    assert entities and [(each.entity_group, each.word, each.start, each.end) for each in found] == [
        (each.label, each.text, each.start, each.end) for each in entities
    ]


def test_a_tagger_with_damaged_rules_does_not_start(serving, tiny_bert, tmp_path):
    edit_json(untrained(tiny_bert, tmp_path, ["O", "B-X"], head=TOKEN) / "config.json", **{TAGGER_KEY: {}})
    with pytest.raises(mlx_mlm.MlxMlmError, match="is damaged"), serving(tmp_path):
        pass


def test_a_question_gets_the_answer_of_predict(serving, tiny_bert, tmp_path):
    folder = untrained(tiny_bert, tmp_path, None, head="question answering")
    with serving(folder) as client:
        found = InferenceClient(client.url, api_key="none").question_answering("is it a cat", LONG)
        for inputs in (LONG, {"context": LONG}, {"question": "is it a cat"}):
            assert '"context"' in client.call("/predict", {"inputs": inputs})[1]["error"]
    (answer,) = mlx_mlm.predict(LONG, model=folder, question="is it a cat")
    assert (found.answer, found.start, found.end) == (answer.answer, answer.start, answer.end)
