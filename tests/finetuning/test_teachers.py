"""``finetune TASK --teacher``. Each first step's loss is compared with one worked out from transformers' logits."""

import json

import pytest
import torch
import transformers
from click.testing import CliRunner
from sentence_transformers import SentenceTransformer
from sklearn.decomposition import TruncatedSVD
from torch.nn import functional

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from mlx_mlm.tasks.classify.task import Classify
from tests.support.corpus import lines
from tests.support.heads import QA, SEQUENCE, TOKEN, headed, write
from tests.support.objectives import assert_micro_batches_change_nothing, assert_resumes_exactly, in_transformers
from tests.support.runs import Job

pytestmark = pytest.mark.usefixtures("in_float32")

TEXTS = lines(12)
LABELLED, UNLABELLED, HELD_OUT = TEXTS[:4], TEXTS[4:7], TEXTS[7:]
WEIGHT, TEMPERATURE = 0.6, 3.0
WEIGHTS = [WEIGHT] * len(LABELLED) + [1.0] * len(UNLABELLED)
LABELS = ["zebra", "apple", "mango"]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("mlx_mlm.tasks.teaching.cache_folder", lambda name: tmp_path / "cache" / name)


@pytest.fixture
def pair(tiny_of, tmp_path):
    """A teacher and a student for a task. By default their tokenizers differ."""

    def make(kind, labels=None, teacher="xlm-roberta", **config):
        families = {"teacher": teacher, "student": "bert"}
        return [headed(tiny_of(family), tmp_path / name, kind, labels, **config) for name, family in families.items()]

    return make


def first_loss(task, teacher, student, folder, labelled, unlabelled, **options):
    """The loss of a step over all the examples, before any weight has changed."""
    entries = []
    mlx_mlm.finetune(
        task,
        write(folder / "labelled.jsonl", labelled) if labelled else None,
        unlabelled=write(folder / "unlabelled.jsonl", unlabelled),
        **{"teacher": teacher, "model": student, "output": folder / "run", "callback": entries.append},
        **{"steps": 1, "batch_size": 64, "dropout": 0.0, "valid_fraction": 0, "teacher_weight": WEIGHT} | options,
    )
    return entries[0]["loss"]


def outputs(folder, kind, inputs, **options):
    """For each text or pair: transformers' encoding, and the model's output."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), in_transformers(folder, kind)
    encodings = [tokenizer(*each, return_tensors="pt", **options) for each in inputs]
    with torch.no_grad():
        return [(encoding, model(**encoding)) for encoding in encodings]


def logits(folder, inputs):
    return torch.cat([output.logits for _, output in outputs(folder, SEQUENCE, inputs)])


def mixed(hard, soft, weights=WEIGHTS, temperature=TEMPERATURE):
    weights = torch.tensor(weights)
    return pytest.approx(((1 - weights) * hard + weights * temperature**2 * soft).mean().item(), rel=1e-4)


def binary(scores, targets):
    return functional.binary_cross_entropy_with_logits(scores, targets, reduction="none").mean(dim=1)


def cross_entropy(scores, targets):
    return functional.cross_entropy(scores, targets, reduction="none")


@pytest.mark.parametrize("problem", ["single_label_classification", "multi_label_classification", "regression"])
def test_a_classifier_follows_its_teacher_and_its_labels(pair, tmp_path, problem):
    teacher, student = pair(SEQUENCE, ["score"] if problem == "regression" else LABELS, problem_type=problem)
    ours, theirs = (logits(model, [[text] for text in LABELLED + UNLABELLED]) for model in (student, teacher))
    classes = torch.tensor([1, 0, 1, 2, 0, 0, 0])
    options = {"temperature": TEMPERATURE}
    if problem == "regression":  # The teacher's problem decides: alone, these labels would be classes.
        labels, options = classes.tolist(), {}
        expected = mixed((ours[:, 0] - classes) ** 2, (ours - theirs)[:, 0] ** 2, temperature=1)
    elif problem == "multi_label_classification":
        labels = [[LABELS[each]] for each in classes]
        soft = binary(ours / TEMPERATURE, torch.sigmoid(theirs / TEMPERATURE))
        expected = mixed(binary(ours, functional.one_hot(classes).float()), soft)
    else:
        labels = [LABELS[each].upper() for each in classes]
        soft = cross_entropy(ours / TEMPERATURE, (theirs / TEMPERATURE).softmax(dim=1))
        expected = mixed(cross_entropy(ours, classes), soft)
    labelled = [{"text": text, "label": label} for text, label in zip(LABELLED, labels, strict=False)]
    unlabelled = [{"text": text} for text in UNLABELLED]
    assert first_loss("classify", teacher, student, tmp_path, labelled, unlabelled, **options) == expected


def test_a_reranker_follows_its_teacher_and_its_labels(pair, tmp_path):
    teacher, student = pair(SEQUENCE, ["relevance"])
    pairs = [("where is the cat", text) for text in LABELLED + UNLABELLED]
    ours, theirs = logits(student, pairs), logits(teacher, pairs)
    relevance = [1, 0, 0, 1, 0, 0, 0]
    records = [{"query": query, "passage": text} for query, text in pairs]
    labelled = [record | {"label": label} for record, label in zip(records[:4], relevance, strict=False)]
    soft = binary(ours / TEMPERATURE, torch.sigmoid(theirs / TEMPERATURE))
    expected = mixed(binary(ours, torch.tensor(relevance).float()[:, None]), soft)
    assert first_loss("rerank", teacher, student, tmp_path, labelled, records[4:], temperature=TEMPERATURE) == expected


def test_a_tagger_follows_its_teacher_word_by_word(pair, tmp_path):
    tags = ["B-WHO", "O", "I-WHO"]
    teacher, student = pair(TOKEN, tags)
    sentences = [[*text.rstrip(".").split(), "unhappily", "xyzzy"] for text in LABELLED + UNLABELLED]

    def by_word(folder):
        found = outputs(folder, TOKEN, [[words] for words in sentences], is_split_into_words=True)
        return torch.cat(
            [
                output.logits[0, [encoding.word_to_tokens(word).start for word in range(len(words))]]
                for (encoding, output), words in zip(found, sentences, strict=True)
            ]
        )

    ours, theirs = by_word(student), by_word(teacher)
    gold = [["O", "B-WHO", "I-WHO", *["O"] * (len(words) - 3)] for words in sentences]
    expected = mixed(
        cross_entropy(ours, torch.tensor([tags.index(tag) for own in gold for tag in own])),
        cross_entropy(ours / TEMPERATURE, (theirs / TEMPERATURE).softmax(dim=1)),
        [weight for weight, words in zip(WEIGHTS, sentences, strict=True) for _ in words],
    )
    labelled = [{"tokens": words, "tags": own} for words, own in zip(sentences[:4], gold, strict=False)]
    unlabelled = [{"text": " ".join(words)} for words in sentences[4:]]
    assert first_loss("ner", teacher, student, tmp_path, labelled, unlabelled, temperature=TEMPERATURE) == expected


def test_a_word_inside_one_of_the_teachers_begins_no_entity(pair, tmp_path):
    """The teacher's tokenizer keeps 50mg whole, and the student's data divides it."""
    teacher, student = pair(TOKEN, ["O", "B-DOSE", "I-DOSE"], teacher="bert")
    ((encoding, theirs),) = outputs(teacher, TOKEN, [["eat 50mg"]])
    ((split, ours),) = outputs(student, TOKEN, [[["eat", "50", "mg"]]], is_split_into_words=True)
    eat, dose = theirs.logits[0, [encoding.word_to_tokens(word).start for word in (0, 1)]].softmax(dim=1)
    targets = torch.stack([eat, dose, torch.tensor([dose[0], 0, dose[1] + dose[2]])])
    expected = cross_entropy(ours.logits[0, [split.word_to_tokens(word).start for word in range(3)]], targets).mean()
    labelled = [{"text": "eat 50mg", "entities": [[4, 6, "DOSE"]]}]
    options = {"teacher_weight": 1, "temperature": 1}
    found = first_loss("ner", teacher, student, tmp_path, labelled, [{"text": "eat 50mg"}], **options)
    assert found == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("family", ["xlm-roberta", "roberta"])
def test_an_answers_start_and_end_are_matched_by_characters_in_each_window(pair, tmp_path, family):
    teacher, student = pair(QA, teacher=family)
    question, context = "who is it", " ".join(f"{text.rstrip('.')} unhappily" for text in UNLABELLED)
    cutting = {"truncation": "only_second", "max_length": 24, "stride": 0, "return_overflowing_tokens": True}
    windows = transformers.AutoTokenizer.from_pretrained(student)(question, context, **cutting).encodings
    model, teachers_tokenizer = in_transformers(student, QA), transformers.AutoTokenizer.from_pretrained(teacher)
    whole = teachers_tokenizer(question, context).encodings[0]
    inside = [token for token, text in enumerate(whole.sequence_ids) if text == 1]
    losses = []
    for window in windows:
        own = {token: span for token, span in enumerate(window.offsets) if window.sequence_ids[token] == 1}
        first, last = min(own.values())[0], max(own.values())[1]
        spans = {token: whole.offsets[token] for token in inside}
        spans = {token: (end - len(context[start:end].lstrip()), end) for token, (start, end) in spans.items()}
        spans = {token: (start, end) for token, (start, end) in spans.items() if first < end > start < last}
        read = [*range(inside[0]), *range(min(spans), max(spans) + 1), len(whole.ids) - 1]
        with torch.no_grad():
            ours = model(torch.tensor([window.ids]), token_type_ids=torch.tensor([window.type_ids]))
            theirs = in_transformers(teacher, QA)(torch.tensor([[whole.ids[token] for token in read]]))
        for side, name in enumerate(("start_logits", "end_logits")):
            shares = (theirs[name][0, [0, *map(read.index, spans)]] / TEMPERATURE).softmax(dim=0)
            characters = [min(max(span[side] - side, first), last - 1) for span in spans.values()]
            places = torch.tensor([0, *(window.char_to_token(character, 1) for character in characters)])
            targets = torch.zeros_like(ours[name]).index_add(1, places, shares[None])
            losses.append(cross_entropy(ours[name] / TEMPERATURE, targets))
    options = {"temperature": TEMPERATURE, "max_seq_length": 24, "window_overlap": 0}
    found = first_loss("qa", teacher, student, tmp_path, [], [{"question": question, "context": context}], **options)
    assert len(windows) > 1 and found == mixed(0, torch.cat(losses), [1.0])


def test_a_copy_of_a_tagger_has_nothing_to_learn_from_it_in_any_window(tiny_bert, tmp_path):
    teacher = headed(tiny_bert, tmp_path / "teacher", TOKEN, ["O", "B-WHO", "I-WHO"])
    transformers.AutoTokenizer.from_pretrained(teacher, model_max_length=32).save_pretrained(teacher)
    data = write(tmp_path / "long.jsonl", [{"text": " ".join(TEXTS).replace(".", "").lower()}])
    entries = []
    options = {"steps": 1, "batch_size": 64, "dropout": 0.0, "callback": entries.append}
    mlx_mlm.finetune("ner", unlabelled=data, teacher=teacher, model=teacher, output=tmp_path / "copy", **options)
    assert entries[0]["rows"] > 2 and entries[0]["grad_norm"] < 1e-4


@pytest.mark.parametrize("width", [32, 4])
def test_an_embedder_is_drawn_to_its_teachers_vectors_or_their_main_directions(tiny_of, tmp_path, width):
    teacher, student = (SentenceTransformer(str(tiny_of(family)), device="cpu") for family in ("roberta", "bert"))
    teacher.save(str(tmp_path / "teacher"))
    texts = LABELLED + UNLABELLED
    theirs = teacher.encode(texts, normalize_embeddings=True)
    if width < 32:
        theirs = TruncatedSVD(width, algorithm="arpack").fit_transform(theirs)
    cosines = functional.cosine_similarity(torch.tensor(student.encode(texts)[:, :width]), torch.tensor(theirs))
    labelled = [{"query": LABELLED[0], "positive": text} for text in LABELLED[1:]]
    unlabelled = [{"text": text} for text in UNLABELLED]
    options = {"teacher_weight": None, "truncate_dim": width}
    found = first_loss("embed", tmp_path / "teacher", tiny_of("bert"), tmp_path, labelled, unlabelled, **options)
    assert found == pytest.approx(1 - cosines.mean().item(), abs=1e-3)
    assert SentenceTransformer(str(tmp_path / "run"), device="cpu").encode(texts).shape == (len(texts), width)


@pytest.fixture(scope="module")
def classifier(tiny_of, tmp_path_factory):
    return headed(tiny_of("modernbert"), tmp_path_factory.mktemp("teachers") / "classifier", SEQUENCE, LABELS)


@pytest.fixture
def job(classifier, tiny_bert, tmp_path):
    def records(texts):
        return [{"body": text, "label": LABELS[number % 3]} for number, text in enumerate(texts)]

    (tmp_path / "more.txt").write_text("\n".join([*UNLABELLED, HELD_OUT[0].upper(), LABELLED[0]]))
    options = {"unlabelled": tmp_path / "more.txt", "valid_data": write(tmp_path / "valid.jsonl", records(HELD_OUT))}
    data = write(tmp_path / "data.jsonl", records(LABELLED))
    return Job(tiny_bert, data, tmp_path, "classify", teacher=classifier, text_field="body", **options)


def test_the_command_sets_the_student_beside_its_teacher(job, classifier):
    printed = CliRunner().invoke(main, job.flags())
    assert printed.exit_code == 0, printed.output
    report = json.loads((job.root / "run" / "run.json").read_text())["result"]["distillation"]
    sizes = [in_transformers(folder, SEQUENCE).num_parameters() for folder in (classifier, job.root / "run")]
    assert [report[side]["parameters"] for side in ("teacher", "student")] == sizes
    assert [report[side]["bytes"] for side in ("teacher", "student")] == [4 * size for size in sizes]
    rows = [line.split() for line in printed.stdout.splitlines()]
    assert ["Parameters", *(f"{size:,}" for size in sizes)] in rows and "Examples a second" in printed.stdout
    scores = logits(classifier, [[text] for text in HELD_OUT])
    loss = cross_entropy(scores, torch.arange(len(HELD_OUT)) % 3).mean().item()
    assert report["teacher_metrics"]["loss"] == pytest.approx(loss, rel=1e-4)
    assert list(mlx_mlm.load(job.root / "run").labels) == LABELS
    card = (job.root / "run" / "README.md").read_text()
    assert "7 examples" in card and str(job.root) not in card  # Two lines of more.txt are labelled or held out.


def test_the_teacher_reads_each_example_once_for_all_epochs_and_seeds(job, monkeypatch):
    read, real = [], Classify.soft_targets

    def counting(self, teacher, forward, items, examples):
        read.extend(item.texts[0] for item in items)
        return real(self, teacher, forward, items, examples)

    monkeypatch.setattr(Classify, "soft_targets", counting)
    first = job(seeds=2)
    assert read == LABELLED + UNLABELLED
    for entry in (job.root / "cache" / "teachers").iterdir():
        entry.write_bytes(entry.read_bytes()[:-40])
    assert job("again").after == first.after and len(read) == 2 * 7


def test_a_student_resumes_and_is_split_exactly(job):
    assert_resumes_exactly(job)
    assert_micro_batches_change_nothing(job)


def test_a_run_does_not_resume_with_other_unlabelled_text_or_replace_its_teacher(job, classifier):
    job.halted(3, save_every=2)
    (job.root / "more.txt").write_text(UNLABELLED[0])
    with pytest.raises(MlxMlmError, match="The data has changed"):
        job(resume=True, save_every=2)
    job("big", teacher=None, unlabelled=None, steps=1)
    weights = (job.root / "big" / "model.safetensors").read_bytes()
    with pytest.raises(MlxMlmError, match="another --output"):
        job("big", teacher=job.root / "big", overwrite=True)
    assert (job.root / "big" / "model.safetensors").read_bytes() == weights


def test_a_student_learns_from_unlabelled_text_alone(tiny_bert, classifier, tmp_path):
    texts = lines(60)
    (tmp_path / "notes.txt").write_text("\n".join(texts))
    options = {"steps": 80, "learning_rate": 5e-3, "dropout": 0.0, "output": tmp_path / "run"}
    mlx_mlm.finetune("classify", unlabelled=tmp_path / "notes.txt", teacher=classifier, model=tiny_bert, **options)
    ours, theirs = (logits(folder, [[text] for text in texts]) for folder in (tmp_path / "run", classifier))
    wanted = theirs.softmax(dim=1)
    assert (ours.softmax(dim=1) - wanted).abs().mean() < (wanted.mean(dim=0) - wanted).abs().mean() / 2
    assert "trained on <b>notes.txt</b>" in (tmp_path / "run" / "report.html").read_text("utf-8")


@pytest.mark.parametrize("task", ["embed", "ner"])
def test_a_part_of_a_held_out_example_is_not_trained_on_as_unlabelled(tiny_bert, tmp_path, task):
    first, second, other = "The cat is ok.", "The dog is ok.", "The bird is ok."
    teacher = tmp_path / "teacher"
    if task == "embed":
        SentenceTransformer(str(tiny_bert), device="cpu").save(str(teacher))
        held_out = [{"query": first, "positive": second}, {"query": TEXTS[0], "positive": TEXTS[1]}]
        unlabelled = [first, second]
    else:
        headed(tiny_bert, teacher, TOKEN, ["O", "B-WHO", "I-WHO"])
        held_out, unlabelled = [{"text": f"{first} {second}", "entities": [[4, 7, "WHO"]]}], [f"{first} {second}"]
    entries = []
    mlx_mlm.finetune(
        task,
        unlabelled=write(tmp_path / "more.jsonl", [{"text": text} for text in (*unlabelled, other)]),
        valid_data=write(tmp_path / "valid.jsonl", held_out),
        **{"teacher": teacher, "model": tiny_bert, "epochs": 1, "output": tmp_path / "run"},
        callback=entries.append,
    )
    assert sum(entry.get("rows", 0) for entry in entries) == 1


def test_what_cannot_be_distilled_is_refused(job, tiny_bert):
    other = write(job.root / "other.jsonl", [{"body": text, "label": text.split()[1]} for text in TEXTS])
    cases = [
        ({"teacher": None}, "--unlabelled is for distillation"),
        ({"teacher": tiny_bert}, "must be a fine-tuned classifier, and .* is not fine-tuned"),
        ({"data": other, "data_checks": False}, "line 1: the teacher has no label .* zebra"),
        ({"problem": "multi-label"}, "Leave out --problem"),
        ({"unlabelled": job.root / "missing.txt"}, "missing.txt"),
    ]
    for changes, message in cases:
        with pytest.raises(MlxMlmError, match=message):
            job(**changes)
    assert not (job.root / "run").exists()
