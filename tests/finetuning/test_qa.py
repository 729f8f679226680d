import csv
import json
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm import MlxMlmError, evaluate_task, predict
from mlx_mlm.cli import main
from mlx_mlm.data.labelled.reading import read_held_out
from mlx_mlm.tasks.qa import QaSettings
from mlx_mlm.tasks.qa.reading import reading
from mlx_mlm.tasks.qa.task import squad_scores
from tests.support.corpus import SCENES, lines
from tests.support.runs import Job, assert_same_weights
from tests.support.tiny import FAMILIES

WHO, WHERE = "who is it", "what is the capital"


def record(question, context, *answers):
    starts = [context.index(answer) for answer in answers]
    return {"question": question, "context": context, "answers": {"text": list(answers), "answer_start": starts}}


def write(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def story(rng):
    """One sentence among fillers names somebody. A quarter of the stories have no such sentence."""
    sentences = ["It was good." for _ in range(rng.randint(1, 9))]
    if rng.random() < 0.25:
        return record(WHO, " ".join([*sentences, f"It was {rng.randint(0, 99)}."]))
    subject, verb, _ = rng.choice(SCENES)
    answer = f"{rng.choice(['old', 'young'])} {subject}"
    sentences.insert(rng.randint(0, len(sentences)), f"The {answer} {verb}.")
    return record(WHO, " ".join(sentences), answer)


def their_windows(folder, question, context, length, overlap):
    """For each window: transformers' start and end logits, and the characters of each context token by position."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, loading = transformers.AutoModelForQuestionAnswering.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]
    whole = tokenizer(question, context, return_offsets_mapping=True)
    offsets = whole.pop("offset_mapping")
    inside = [place for place, sequence in enumerate(whole.sequence_ids()) if sequence == 1]
    before, after = list(range(inside[0])), list(range(inside[-1] + 1, len(offsets)))
    size = length - len(before) - len(after)
    while True:
        kept = before + inside[:size] + after
        with torch.no_grad():
            output = model(**{name: torch.tensor([values])[:, kept] for name, values in whole.items()})
        characters = {len(before) + index: offsets[place] for index, place in enumerate(inside[:size])}
        yield output.start_logits[0], output.end_logits[0], characters
        if len(inside) <= size:
            return
        inside = inside[size - overlap :]


def brute_force(folder, question, context, length, overlap, max_tokens=30):
    """The best answer and its probability, and by how much "no answer" beats it."""
    spans, nulls = [], []
    for starts, ends, characters in their_windows(folder, question, context, length, overlap):
        words = [place for place, (start, end) in characters.items() if context[start:end].strip()]
        total = float(starts[[0, *words]].logsumexp(0) + ends[[0, *words]].logsumexp(0))
        starts, ends = starts.tolist(), ends.tolist()
        nulls.append(starts[0] + ends[0])
        pairs = [(first, last) for first in words for last in words if 0 <= last - first < max_tokens]
        spans += [(starts[i] + ends[j], total, characters[i][0], characters[j][1]) for i, j in pairs]
    logit, total, start, end = max(spans)
    answer = context[start:end]
    start += len(answer) - len(answer.lstrip())
    return (answer.strip(), start, pytest.approx(np.exp(logit - total), rel=2e-3)), min(nulls) - logit


@pytest.fixture(scope="module")
def job(tiny_modernbert, tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("qa"), random.Random(0)
    train = write(root / "train.jsonl", [story(rng) for _ in range(200)])
    valid = write(root / "valid.jsonl", [story(rng) for _ in range(40)])
    return Job(tiny_modernbert, train, root, "qa", valid_data=valid, max_seq_length=40, window_overlap=6)


@pytest.fixture(scope="module")
def trained(job):
    return job(steps=60, batch_size=16)


def test_a_model_learns_to_answer_and_to_abstain_and_its_score_is_that_of_predict(job, trained):
    assert trained.before["f1"] < 0.5 < 0.9 < trained.after["exact_match"]
    valid = job.root / "valid.jsonl"
    records = [json.loads(line) for line in valid.read_text().splitlines()]
    model = mlx_mlm.load(trained.output)
    assert model.predict("It was good. It was 7.", question=WHO)[0].answer == ""
    assert model.predict("It was good. " * 30 + "The old dog ran.", question=WHO)[0].answer == "old dog"

    for options in ({}, {"abstain": False, "max_answer_length": 1}):
        answers = model.predict(data=valid, **options)
        scores = [squad_scores(a.answer, r["answers"]["text"]) for a, r in zip(answers, records, strict=True)]
        expected = dict(zip(("exact_match", "f1"), np.mean(scores, axis=0), strict=True))
        found = evaluate_task(valid, model=trained.output, **options)
        assert found == pytest.approx({"loss": trained.after["loss"], "examples": 40, **expected}, abs=1e-4)
        assert (found["f1"] == pytest.approx(trained.after["f1"])) == (not options)


def test_the_commands_print_a_line_for_each_context_and_fractions(job, trained, tmp_path):
    contexts = ["  It was good.\tThe young cook stood.", "It was good. It was 12."]
    (tmp_path / "contexts.txt").write_text("\n".join(contexts))
    flags = ["predict", "--model", str(trained.output), "--question", WHO]
    for source in (contexts, ["--data", str(tmp_path / "contexts.txt")]):
        found = map(json.loads, CliRunner().invoke(main, [*flags, *source, "--json"]).stdout.splitlines())
        assert [(each["answer"], each["start"], each["end"]) for each in found] == [("young cook", 19, 29), ("", 0, 0)]
    assert CliRunner().invoke(main, [*flags, *contexts]).stdout.splitlines()[1].endswith("(no answer)")

    flags = ["eval", "--model", str(trained.output), "--data", str(job.root / "valid.jsonl"), "--json"]
    assert json.loads(CliRunner().invoke(main, flags).stdout) == pytest.approx(
        trained.after | {"examples": 40}, abs=1e-4
    )


def test_a_resumed_run_ends_with_the_weights_and_the_config_of_an_unbroken_one(job):
    options = {"steps": 4, "save_every": 2, "dropout": 0.1, "max_answer_length": 7}
    whole = job("whole", **options)
    folder = job.halted(3, "broken", **options)
    mlx_mlm.finetune("qa", output=folder, resume=True)
    assert_same_weights(whole.output, folder)
    assert (folder / "config.json").read_text() == (whole.output / "config.json").read_text()


# transformers has no class for these two to answer questions.
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ("nomic_bert", "gte")])
def test_checkpoints_go_to_and_from_transformers_with_the_same_answers(family, tiny_of, tmp_path):
    tiny = tiny_of(family)
    torch.manual_seed(0)
    theirs = transformers.AutoModelForQuestionAnswering.from_pretrained(tiny, initializer_range=0.5)
    theirs.save_pretrained(tmp_path / "theirs")
    transformers.AutoTokenizer.from_pretrained(tiny).save_pretrained(tmp_path / "theirs")
    context = "The café  is in Paris. " + " ".join(lines(4))
    data = write(tmp_path / "train.jsonl", [record(WHERE, context, "Paris")])
    ours = Job(tiny, data, tmp_path, "qa", steps=1, valid_fraction=0, max_seq_length=48, window_overlap=9)().output

    for folder, options in ((tmp_path / "theirs", {"max_seq_length": 48, "window_overlap": 9}), (ours, {})):
        expected, margin = brute_force(folder, WHERE, context, 48, 9, max_tokens=5)
        model, options = mlx_mlm.load(folder), options | {"question": WHERE, "max_answer_length": 5}
        (found,) = model.predict(context, abstain_threshold=margin + 0.01, **options)
        assert (found.answer, found.start, found.score) == expected
        assert model.predict(context, abstain_threshold=margin - 0.01, **options)[0].answer == ""


def test_the_loss_is_the_cross_entropy_of_each_window_alone(trained, tmp_path):
    context = "The old cat sat. " + "It was good. " * 9 + "The young dog ran."
    losses, answered = [], 0
    for starts, ends, characters in their_windows(trained.output, WHO, context, 40, 6):
        first = [place for place, (_, end) in characters.items() if context[:end].endswith("good. The")]
        last = [place for place, (_, end) in characters.items() if context[:end].endswith("ran")]
        first, last = (first[0], last[0]) if first and last else (0, 0)
        answered += first > 0
        losses.append(-float(starts.log_softmax(0)[first] + ends.log_softmax(0)[last]) / 2)
    assert 0 < answered < len(losses)
    data = write(tmp_path / "one.jsonl", [record(WHO, context, "The young dog ran")])
    assert evaluate_task(data, model=trained.output)["loss"] == pytest.approx(np.mean(losses), abs=1e-4)


@pytest.mark.parametrize(
    ("answer", "references", "scores"),
    [
        ("The  U.S.A!", ["usa"], (1, 1)),
        ("old old cat", ["an old cat sat down", "dog"], (0, 4 / 7)),
        ("cat old", ["dog", "old cat"], (0, 1)),
        ("theatre", ["atre"], (0, 0)),
        ("“cat”", ["cat"], (0, 0)),
        ("", ["the", "cat"], (0, 0)),
        ("", [], (1, 1)),
        ("cat", [], (0, 0)),
    ],
)
def test_exact_match_and_f1_follow_squad(answer, references, scores):
    assert squad_scores(answer, references) == pytest.approx(scores)


def read(path, **options):
    settings = QaSettings(data=path, **options)
    items = read_held_out([str(path)], reading(settings)).items.valid
    return [(*item.texts, *item.value) for item in items]


def test_every_layout_gives_the_same_questions(tmp_path):
    import datasets

    context = ' Cafe\u0301 "Paris" is in Paris.'
    expected = [(WHERE, context, ("Paris", "in Paris"), (21, 26)), (WHO, context, (), None)]
    answers = [{"text": "Paris", "answer_start": 21}, {"text": "in Paris", "answer_start": 18}]
    qas = [
        {"id": "1", "question": WHERE, "answers": answers, "is_impossible": False},
        {"id": "2", "question": WHO, "answers": [], "plausible_answers": answers, "is_impossible": True},
    ]
    nested = {"version": "v2.0", "data": [{"title": "A", "paragraphs": [{"context": context, "qas": qas}]}]}
    flat = [record(WHERE, context), record(WHO, context)]
    flat[0]["answers"] = {"text": ["Paris", "in Paris"], "answer_start": [21, 18]}
    (tmp_path / "nested.json").write_text(json.dumps(nested, indent=1))
    (tmp_path / "flat.json").write_text(json.dumps({"data": flat}))
    write(tmp_path / "nested.jsonl", [nested])
    write(tmp_path / "paragraphs.jsonl", nested["data"][0]["paragraphs"])
    write(tmp_path / "lists.jsonl", [{"context": context, **each} for each in qas])
    write(tmp_path / "flat.jsonl", flat)
    table = datasets.Dataset.from_list(flat)
    table.to_parquet(tmp_path / "flat.parquet")
    table.to_csv(tmp_path / "flat.csv")
    table.flatten().to_csv(tmp_path / "columns.csv")
    for path in tmp_path.iterdir():
        assert read(path) == expected, path.name

    with (tmp_path / "own.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("q", "body", "gold", "answer_start"), (WHERE, context, "Paris", 21)])
    with pytest.raises(MlxMlmError, match="Choose one with --question-field"):
        read(tmp_path / "own.csv")
    found = read(tmp_path / "own.csv", question_field="q", text_field="body", label_field="gold")
    assert found == [(WHERE, context, ("Paris",), (21, 26))]


@pytest.mark.parametrize(
    ("answers", "span", "warning"),
    [
        ({"text": ["cat"], "answer_start": [25]}, (23, 26), "moved answers"),
        ({"text": ["cat"], "answer_start": [1]}, (11, 14), "moved answers"),
        ({"text": ["Old cat"], "answer_start": [18]}, (18, 26), "moved answers"),
        ("cat", (11, 14), "first of several"),
        ({"text": ["dog"], "answer_start": [11]}, None, "not in their context"),
    ],
)
def test_an_answer_that_is_not_at_its_offset_is_moved_or_reported(tmp_path, caplog, answers, span, warning):
    row = {"question": WHO, "context": "cattle, my cat, a old  cat", "answers": answers}
    assert read(write(tmp_path / "data.jsonl", [row]))[0][-1] == span
    assert warning in caplog.text


def test_an_answer_that_cannot_be_learned_is_left_out_and_is_not_taught_as_unanswerable(job, tmp_path, caplog):
    good = [record(WHO, f"The {subject} {verb}.", subject) for subject, verb, _ in SCENES]
    long = "It was good. " * 20
    bad = [record("which one", long, long.strip()), good[0] | {"answers": "dog"}, good[0] | {"answers": None}]
    options = {"steps": 2, "valid_data": None, "valid_fraction": 0}
    clean = job("clean", data=write(tmp_path / "clean.jsonl", good), **options)
    mixed = job("mixed", data=write(tmp_path / "mixed.jsonl", good + bad), **options)
    assert_same_weights(clean.output, mixed.output)
    assert 'Left out of training: 2 questions, such as "which one"' in caplog.text
    assert "answers are missing" in caplog.text

    caplog.clear()
    scored = write(tmp_path / "scored.jsonl", [*bad[:2], record(WHO, long)])
    assert evaluate_task(scored, model=mixed.output)["examples"] == 3
    assert "Add --abstain" in caplog.text


def test_mistakes_are_explained(trained, tiny_bert, tmp_path):
    long = "It was good. " * 20
    for texts, options, message in [
        (long, {}, "Give one with --question"),
        (long, {"question": " "}, "--question is empty"),
        ([(WHO, long)], {"question": WHO}, "either --question, or pairs"),
        (long, {"question": WHO, "window_overlap": 39}, "Lower --window-overlap"),
        (long, {"question": WHO, "max_seq_length": 4}, "Raise --max-seq-length"),
        (long, {"query": WHO}, "Leave out --query"),
        (long, {"question": WHO, "model": tiny_bert}, "question-answering model"),
    ]:
        with pytest.raises(MlxMlmError, match=message):
            predict(texts, **{"model": trained.output} | options)

    config = shutil.copytree(trained.output, tmp_path / "changed") / "config.json"
    keys = json.loads(config.read_text())
    for stored, message in [({"version": 2}, "Upgrade"), ({"version": 1, "window_overlap": "9"}, "is damaged")]:
        config.write_text(json.dumps(keys | {"mlx_mlm_qa": stored}))
        with pytest.raises(MlxMlmError, match=message):
            predict(long, question=WHO, model=config.parent)


@pytest.mark.hub
def test_a_published_model_finds_the_answer_in_a_later_window_as_transformers_does():
    name, question = "distilbert/distilbert-base-cased-distilled-squad", "Who repaired the lighthouse?"
    context = " ".join(lines(4)) + " The lighthouse was repaired by Zoë Marchetti in 1974."
    (found,) = predict(context, model=name, question=question, max_seq_length=64)
    assert found.answer == "Zoë Marchetti"
    assert (found.answer, found.start, found.score) == brute_force(name, question, context, 64, 21)[0]
