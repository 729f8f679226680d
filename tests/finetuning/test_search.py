"""``finetune search``: its targets, what it reads, and that its result is never worse on the held-out queries."""

import json
import random
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from mlx_mlm.common import cached_arrays
from mlx_mlm.retrieval.lexical import LexicalIndex
from mlx_mlm.retrieval.passages import Passage
from mlx_mlm.retrieval.queries import Query, hold_out, training_queries
from mlx_mlm.retrieval.ranking import Ranking
from mlx_mlm.tasks.search import queries as query_making
from mlx_mlm.tasks.search import task
from mlx_mlm.tasks.search.objective import QueryTargets
from mlx_mlm.tasks.search.targets import judged, mined
from tests.support.corpus import MANNERS, QUALITIES, SCENES
from tests.support.finetuned import untrained, write_jsonl
from tests.support.runs import Job, assert_same_weights, column, weights
from tests.support.sentences import make_embedder, their_vectors
from tests.support.t5 import make_t5

PROMPTS = {"query": "the judge ", "document": "the cook "}


def documents(count=40):
    """Each is about one subject, quality and place."""
    rng, made = random.Random(0), []
    for number in range(count):
        who, quality, place = SCENES[number % 10][0], QUALITIES[number % 7], SCENES[number // 4][2]
        verbs = rng.sample([verb for _, verb, _ in SCENES], 3)
        text = " ".join(f"The {quality} {who} {rng.choice(MANNERS)} {verb} in the {place}." for verb in verbs)
        made.append({"_id": f"d{number}", "title": f"{quality} {who}", "text": text})
    return made


PASSAGES = [Passage(number, each["_id"], each["title"], each["text"]) for number, each in enumerate(documents())]


@pytest.fixture(scope="module")
def embedder(tiny_bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    return make_embedder(tiny_bert, folder, "mean", "Dense", "Normalize", length=60, prompts=PROMPTS)


@pytest.fixture
def job(embedder, tmp_path, monkeypatch):
    monkeypatch.setattr(cached_arrays, "cache_folder", lambda name: tmp_path / "cache" / name)
    data = write_jsonl(tmp_path / "documents.jsonl", documents())
    return Job(embedder, data, tmp_path, "search", max_seq_length=None, batch_size=16, learning_rate=1e-3)


def held_out_ndcg(model, count):
    """By sentence-transformers."""
    pairs = hold_out(PASSAGES, count).values()
    queries = their_vectors(model, [query for query, _ in pairs], prompt_name="query")
    scores = queries @ their_vectors(model, [rest.titled for _, rest in pairs], prompt_name="document").T
    ranks = (scores >= np.diag(scores)[:, None]).sum(axis=1)
    return np.mean((ranks <= 10) / np.log2(ranks + 1))


@pytest.mark.pretend_gpu
def test_the_command_improves_the_held_out_search_that_it_reports(job, embedder, in_float32):
    done = CliRunner().invoke(main, [*job.flags(steps=40, valid_fraction=0.25), "--json"])
    assert done.exit_code == 0, done.output
    result = json.loads(done.stdout)
    assert result["weight"] == 1 and result["ndcg_at_10"] > result["before"]["ndcg_at_10"] + 0.05
    assert result["before"]["ndcg_at_10"] == pytest.approx(held_out_ndcg(embedder, 30), abs=1e-6)
    assert result["ndcg_at_10"] == pytest.approx(held_out_ndcg(job.root / "run", 30), abs=1e-6)
    assert "proxy" in (job.root / "run/README.md").read_text()


def test_the_first_loss_is_the_distance_to_rocchios_targets(job, embedder, in_float32):
    job(steps=1, batch_size=200, micro_batch_size=48, valid_fraction=0)
    texts, queries = [passage.titled for passage in PASSAGES], training_queries(PASSAGES)
    passages, lexical = their_vectors(embedder, texts, prompt_name="document"), LexicalIndex.of(texts)
    vectors = their_vectors(embedder, [query.text for query in queries], prompt_name="query")
    mean, losses, negative_counts = passages.mean(axis=0), [], set()
    for (text, own), vector in zip(queries, vectors, strict=True):
        best = dict(zip(*lexical.search(text, 20), strict=True))
        others = [number for number in best if number != own]
        leads = np.array([best[number] for number in others[:5]]) - (best[others[5]] if others[5:] else 0)
        related = leads @ passages[others[:5]] / leads.sum() if leads.any() else passages[own]
        cosines = passages @ vector
        negatives = [n for n in np.argsort(-cosines) if n not in best and cosines[n] < 0.95 * cosines[own]][:8]
        away = (mean + passages[negatives].mean(axis=0)) / 2 if negatives else mean
        target = vector + 2 * (0.7 * passages[own] + 0.3 * related - away)
        losses.append(1 - vector @ target / np.linalg.norm(target))
        negative_counts.add(len(negatives))
    assert 8 in negative_counts
    assert column(job.root / "run", "loss") == pytest.approx([np.mean(losses)], rel=5e-3)


def ranking(scores):
    return Ranking.of(np.array([*scores]), np.array([*scores.values()], float))


def test_a_passage_that_may_be_relevant_is_no_negative():
    dense = ranking({1: 0.9, 0: 0.8, 2: 0.79, 3: 0.7, 4: 0.6, 5: 0.5, 6: 0.4})
    related, negatives = mined(0, 0.8, dense, ranking({0: 9, 3: 3, 7: 1}), 2)
    assert negatives.tolist() == [4, 5]
    assert (related.numbers.tolist(), related.scores.tolist()) == ([3, 7], [0.75, 0.25])


def test_a_teacher_turns_a_negative_that_it_scores_well_into_a_related_passage():
    related, negatives = judged(np.arange(8), np.array([-9.0, -2, -2, -1, -2, -5, -2, 1]), 2)
    assert (related.numbers.tolist(), related.scores.tolist()) == ([7, 3], [0.75, 0.25])
    assert negatives.tolist() == [0, 5]


def test_queries_are_titles_and_sentences_that_are_not_repeated():
    footer, spoken = "All rights are reserved by the publisher.", " ".join(f"word{n}" for n in range(100))
    first, second = "The first sentence is long enough to ask.", "这是一个足够长的中文句子。"
    passages = [Passage(0, "a", "Title", f"{first} Short. {footer}"), Passage(0, "a", "Title", f"{footer} {second}")]
    assert training_queries(passages) == [Query("Title", 0), Query(first, 0), Query(second, 1)]
    assert training_queries(passages, 1) == [Query("Title", 0), Query(second, 1)]
    pieces = [query.text for query in training_queries([Passage(0, "a", "", spoken)])]
    assert len(pieces) == 4 and " ".join(pieces) == spoken


def test_a_sentence_that_repeats_the_title_is_not_held_out():
    title, other = "The flow over a flat plate in a slipstream", "Its lift was measured at several angles."
    for seed in range(8):
        assert hold_out([Passage(0, "a", title, f"{title}. {other}")], seed=seed)[0][0] == other


def cached_queries(job):
    (entry,) = (job.root / "cache/queries").iterdir()
    with np.load(entry) as stored:
        return json.loads(stored["queries"].tobytes()), stored["targets"]


def test_neither_a_collections_queries_nor_the_held_out_ones_are_trained_on(job):
    folder = job.root / "beir"
    (folder / "qrels").mkdir(parents=True)
    shutil.copy(job.options["data"], folder / "corpus.jsonl")
    write_jsonl(folder / "queries.jsonl", [{"_id": "q", "text": "Where did the old cat sit for all of the day?"}])
    for split in ("train", "test"):
        (folder / f"qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\nq\td0\t1\n")
    job(data=folder, steps=1)
    held_out = {query for query, _ in hold_out(PASSAGES, 12).values()}
    assert len(held_out) == 12
    assert set(cached_queries(job)[0]) == {query.text for query in training_queries(PASSAGES)} - held_out


def test_a_large_collection_gives_the_first_queries_of_a_sample_of_its_passages(job, monkeypatch):
    monkeypatch.setattr(task, "MAX_PASSAGES", 20)
    monkeypatch.setattr(task, "MAX_QUERIES", 50)
    assert job(steps=None, batch_size=25, valid_fraction=0).steps == 4
    kept = set(cached_queries(job)[0])
    own = [[each.text in kept for each in training_queries([passage])] for passage in PASSAGES]
    assert sorted(each for each in own if any(each)) == [[True, True, False, False]] * 10 + [[True] * 3 + [False]] * 10


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=["whole", "lora"])
def test_a_resumed_run_ends_as_an_unbroken_one_even_with_a_damaged_cache(job, options):
    options |= {"weight": 0.8, "save_every": "2"}
    whole = job("whole", **options)
    job.halted(5, **options)
    (entry,) = (job.root / "cache/queries").iterdir()
    entry.write_bytes(entry.read_bytes()[:-200])
    resumed = mlx_mlm.finetune("search", output=job.root / "run", resume=True)
    assert (resumed.after, resumed.weight) == (whole.after, whole.weight) and whole.weight
    assert_same_weights(job.root / "whole", job.root / "run")


def test_a_run_does_not_resume_with_other_documents(job):
    job.halted(3, save_every="2")
    write_jsonl(job.options["data"], documents(39))
    with pytest.raises(MlxMlmError, match="The data has changed"):
        job(resume=True)


def test_the_result_is_the_first_mix_with_the_start_that_is_no_worse(job, embedder, monkeypatch):
    job("trained", valid_fraction=0)
    job("mixed", valid_fraction=0, weight=0.25)
    start, trained = weights(embedder), weights(job.root / "trained")
    for name, value in weights(job.root / "mixed").items():
        np.testing.assert_allclose(value, 0.75 * start[name] + 0.25 * trained[name], atol=1e-6)

    scores = iter([0.5, 0.4, 0.6])  # before, after, and of the mix
    monkeypatch.setattr(QueryTargets, "evaluation", lambda *_: {"loss": 1.0, "ndcg_at_10": next(scores)})
    result = job("halved")
    assert (result.weight, result.after["ndcg_at_10"]) == (0.5, 0.6)


@pytest.mark.pretend_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_reported_metrics_are_those_of_the_mix(job, dtype):
    result = job(steps=20, valid_fraction=0.25, weight=0.5, dtype=dtype)
    assert result.weight == 0.5 and result.after["loss"] != column(result.output, "eval_loss")[-1]
    tolerance = 1e-6 if dtype == "float32" else 0.03
    assert result.after["ndcg_at_10"] == pytest.approx(held_out_ndcg(result.output, 30), abs=tolerance)


def test_a_run_that_ruins_the_model_returns_the_starting_one(job, embedder, caplog):
    result = job(learning_rate=1.0, valid_fraction=0.3, recover=False)
    assert column(result.output, "eval_ndcg_at_10")[-1] < result.before["ndcg_at_10"]
    assert (result.weight, result.after) == (0, result.before)
    assert "has the starting weights" in caplog.text
    assert_same_weights(embedder, result.output)
    assert_same_weights(embedder / "2_Dense", result.output / "2_Dense")


def test_the_word_embeddings_learn_faster(job, embedder):
    job(steps=1, valid_fraction=0, weight_decay=0.0)
    start = weights(embedder)
    moved = {name: np.abs(value - start[name]).max() for name, value in weights(job.root / "run").items()}
    assert moved.pop("embeddings.word_embeddings.weight") == pytest.approx(1e-2, rel=1e-2)
    assert max(moved.values()) == pytest.approx(1e-3, rel=1e-2)


def test_a_generator_writes_the_queries_and_a_teacher_changes_their_targets(job, tiny_bert, monkeypatch):
    monkeypatch.setattr(query_making, "QUERY_TOKENS", 6)
    options = {"generator": make_t5(job.root / "t5"), "queries_per_passage": 2, "steps": 1, "max_passages": 30}
    job("generated", **options)
    queries, targets = cached_queries(job)
    assert 50 < len(queries) <= 60 and not set(queries) & {query.text for query in training_queries(PASSAGES)}
    shutil.rmtree(job.root / "cache")
    job("taught", teacher=untrained(tiny_bert, job.root / "teacher", ["relevance"]), **options)
    assert cached_queries(job)[0] == queries and not np.allclose(cached_queries(job)[1], targets, atol=1e-2)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["One text. It has a second sentence, which is long enough."], {}, "only one passage"),
        (["the cat sat", "the dog ran"], {}, "--valid-fraction 0"),
        (["the cat sat", "the dog ran"], {"valid_fraction": 0}, "no title or sentence"),
        (None, {"teacher": "MODEL"}, "needs a cross-encoder"),
        (None, {"generator": "MODEL"}, "--generator needs a model that writes"),
        (None, {"generator_prompt": "Ask: "}, "Name one with --generator"),
    ],
)
def test_what_cannot_be_trained_is_refused(job, embedder, texts, options, message):
    if texts:
        write_jsonl(job.options["data"], [{"text": text} for text in texts])
    with pytest.raises(MlxMlmError, match=message):
        job(**{name: embedder if value == "MODEL" else value for name, value in options.items()})
