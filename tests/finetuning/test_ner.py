import json
import random
import re
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from click.testing import CliRunner
from seqeval import metrics
from seqeval.metrics.sequence_labeling import get_entities

import mlx_mlm
from mlx_mlm import MlxMlmError, predict
from mlx_mlm.cli import main
from mlx_mlm.inference.forward import Forward
from mlx_mlm.objectives.base import Draw
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import TOKEN
from mlx_mlm.pretrained.loading import load_for
from mlx_mlm.pretrained.saving import save
from mlx_mlm.tasks.ner import NerSettings, encoding
from mlx_mlm.tasks.ner.encoding import Text, TextEncoder, by_tokenizer
from mlx_mlm.tasks.ner.prediction import window_logits
from mlx_mlm.tasks.ner.preprocessing import TaggerPreprocessing
from mlx_mlm.training.cluster import Cluster
from mlx_mlm.training.preparing import prepare
from mlx_mlm.training.run_folder import RunFolder
from tests.support.annotated import jsonl
from tests.support.corpus import QUALITIES, SCENES
from tests.support.objectives import (
    assert_machines_change_nothing,
    assert_micro_batches_change_nothing,
    assert_resumes_exactly,
    in_transformers,
)
from tests.support.runs import Job
from tests.support.steps import gradients
from tests.support.tiny import FAMILIES as TINY

KIND = "AutoModelForTokenClassification"


def sentences(count, seed=0):
    """Lists of (word, tag), cut as the Penn Treebank is."""
    rng, made = random.Random(seed), []

    def entity(kind, words):
        return [(word, f"{'I' if index else 'B'}-{kind}") for index, word in enumerate(words.split())]

    def plain(words):
        return [(word, "O") for word in words.split()]

    for _ in range(count):
        subject, verb, place = rng.choice(SCENES)
        who = entity("WHO", rng.choice([subject, f"{rng.choice(QUALITIES)} {subject}", f"Mr. {subject}", "Zoë"]))
        where = entity("AT", rng.choice([place, "Paris", "U.S.", f"{place}-side"]))
        middle = rng.choice([f"{verb} in", f", unhappily , {verb} in", f"'s cat-like one {verb} in", "is n't in"])
        made.append([*plain("The"), *who, *plain(middle), *where, *plain(rng.choice([".", ", ok .", "( 1.5 ) ."]))])
    return made


def write(path, made):
    path.write_text("\n".join("".join(f"{w}\t{tag}\n" for w, tag in each) for each in made), encoding="utf-8")
    return path


def words_of(made):
    return [[word for word, _ in each] for each in made]


def running(words):
    return re.sub(r" (?=[.,)]|'s|n't)|(?<=\() ", "", " ".join(words))


def spans(result):
    return [(each.label, each.start, each.end) for each in result.entities]


@pytest.fixture
def job(tiny_bert, tmp_path):
    return Job(tiny_bert, write(tmp_path / "data.conll", sentences(60)), tmp_path, "ner", max_seq_length=16)


def their_inputs(folder, words):
    """A padded batch, and where its words begin."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
    owners = [batch.word_ids(row) for row in range(len(words))]
    firsts = [[word is not None and own.index(word) == at for at, word in enumerate(own)] for own in owners]
    return batch, torch.tensor(firsts)


@pytest.mark.parametrize(("family", "selects"), [*((family, True) for family in TINY), ("bert", False)])
@pytest.mark.usefixtures("in_float32")
def test_a_step_and_its_export_give_the_loss_gradients_and_logits_of_transformers(
    job, tiny_of, family, selects, tmp_path
):
    options = {
        "model": tiny_of(family),
        "max_seq_length": 64,
        "valid_fraction": 0,
        "dropout": 0.0,
        "label_smoothing": 0.1,
    }
    settings = NerSettings.build(job.settings(**options))
    run = prepare(settings, Cluster(), RunFolder(settings.output), None, 0.0)
    pretrained, made = run.pretrained, sentences(4)
    pretrained.model.classifier.apply(lambda weight: 10 * weight)
    save(pretrained, tmp_path / "saved")
    reference = in_transformers(tmp_path / "saved", KIND)
    batch, firsts = their_inputs(tmp_path / "saved", words_of(made))
    logits = reference(**batch).logits[firsts]
    tags = torch.tensor([reference.config.label2id[tag] for each in made for _, tag in each])
    loss = torch.nn.functional.cross_entropy(logits, tags, label_smoothing=0.1)
    loss.backward()

    rows = run.train_rows.take(np.array([0, 1, 2, 3, -1]))
    run.objective.share *= selects  # With too few slots, every token is computed.
    step = run.objective.batch(rows, Draw(0, np.zeros((5, 1), int)))
    assert (step.arrays.inputs.selection is not None) == selects
    found, slopes = gradients(run, step)
    assert found["loss"] == pytest.approx(loss.item(), rel=1e-4)
    for name, slope in slopes.items():
        wanted = reference.get_parameter(FAMILIES[pretrained.config.model_type].hf_name(name, TOKEN)).grad
        np.testing.assert_allclose(slope, wanted, atol=1e-6 + 1e-3 * wanted.abs().max().item(), err_msg=name)
    loaded = mlx_mlm.load_finetuned(tmp_path / "saved")
    parts = TextEncoder(loaded.tokenizer, None).parts([Text.of(words) for words in words_of(made)])
    ours = window_logits(Forward(loaded), [part.encoded for (part,) in parts], 64)
    np.testing.assert_allclose(np.concatenate([scores for _, scores in ours]), logits.detach(), atol=2e-4)


HELD = sentences(40, seed=1)


@pytest.fixture(scope="module")
def trained(tiny_of, tmp_path_factory):
    """Half-trained, so that it errs, and errs otherwise if it is shown other tokens. Its tokenizer is byte-level."""
    root = tmp_path_factory.mktemp("ner")
    data, valid = write(root / "data.conll", sentences(200)), write(root / "valid.conll", HELD)
    options = {"steps": 30, "batch_size": 8, "learning_rate": 1e-2, "max_seq_length": 64}
    return Job(tiny_of("modernbert"), data, root, "ner", valid_data=valid, **options)()


def their_tags(folder, words):
    model, (batch, firsts) = in_transformers(folder, KIND), their_inputs(folder, words)
    with torch.no_grad():
        best = model(**batch).logits.argmax(2)
    return [[model.config.id2label[tag] for tag in row[own].tolist()] for row, own in zip(best, firsts, strict=True)]


def test_a_tagger_learns_and_its_metrics_are_those_of_seqeval(trained):
    expected, predicted = [[tag for _, tag in each] for each in HELD], their_tags(trained.output, words_of(HELD))
    assert trained.before["f1"] + 0.2 < trained.after["f1"] < 1
    for name in ("f1", "precision", "recall"):
        assert trained.after[name] == pytest.approx(getattr(metrics, f"{name}_score")(expected, predicted))


def test_running_text_gives_the_entities_of_its_words(trained):
    words = words_of(HELD)
    *results, together = predict([*map(running, words), " ".join(map(running, words[:15]))], model=trained.output)
    alone = [(each.text, pytest.approx(each.score, abs=1e-4)) for result in results[:15] for each in result.entities]
    assert [(each.text, each.score) for each in together.entities] == alone
    assert {"U.S.", "Zoë"} < {each.text for result in results for each in result.entities}
    for own, tags, result in zip(words, their_tags(trained.output, words), results, strict=True):
        theirs = [(kind, running(own[first : last + 1])) for kind, first, last in get_entities(tags)]
        assert [(each.label, result.text[each.start : each.end]) for each in result.entities] == theirs


def test_sentences_longer_than_the_window_are_scored_whole(trained, tmp_path):
    made = [[pair for each in HELD[first : first + 8] for pair in each] for first in range(0, 40, 8)]
    path = write(tmp_path / "long.conll", made)
    result = Job(trained.output, path, tmp_path, "ner", valid_data=path, steps=1, max_seq_length=14)()
    expected = {
        (number, kind, len(" ".join([*words[:first], ""])), len(" ".join(words[: last + 1])))
        for number, words in enumerate(words_of(made))
        for kind, first, last in get_entities([tag for _, tag in made[number]])
    }
    found = {(n, *span) for n, each in enumerate(predict(model=result.output, data=path)) for span in spans(each)}
    assert len(expected) == 80
    assert 0.2 < result.after["recall"] == pytest.approx(len(found & expected) / 80)
    assert result.after["precision"] == pytest.approx(len(found & expected) / len(found))


def test_offsets_count_the_characters_of_the_text_as_it_was_given(trained, tmp_path):
    clean = "The Zoë sat in Paris. The old dog ran in park."
    untidy = " \ufeff\t" + clean.replace("ë", "e\u0308").replace(" in ", "\xa0\0in \u200b").replace(". ", ".\r\n  ")
    (tmp_path / "a.jsonl").write_text(json.dumps({"id": 1, "text": untidy}, ensure_ascii=False), encoding="utf-8")
    plain, given, empty = predict([clean, untidy, " "], model=trained.output)
    (read,) = predict(model=trained.output, data=tmp_path / "a.jsonl")
    assert len(plain.entities) > 1
    assert [each.score for each in given.entities] == pytest.approx([each.score for each in plain.entities])
    for ours, other in zip(given.entities, plain.entities, strict=True):
        assert ours.text == untidy[ours.start : ours.end]
        assert re.findall("[A-Za-z]", ours.text) == re.findall("[A-Za-z]", other.text.replace("ë", "e"))
    assert (given.text, read.text, spans(read), empty.entities) == (untidy, untidy, spans(given), [])


def test_a_text_of_any_length_is_read_to_its_end(trained):
    text = " " * 1_000_000 + " ".join(map(running, words_of(sentences(150, seed=2)))).replace("The", "the")
    (result,) = predict(text, model=trained.output)
    starts = [1_000_000, *(each.start for each in result.entities), len(text)]
    assert 0 < min(np.diff(starts[1:])) <= max(np.diff(starts)) < 200


def test_texts_that_look_like_tags_are_not_taken_for_conll(trained, tmp_path):
    (tmp_path / "a.txt").write_text("Blood type O\nI eat pizza\n")
    found = predict(model=trained.output, data=tmp_path / "a.txt")
    assert [each.text for each in found] == ["Blood type O", "I eat pizza"]


def test_a_word_that_gives_no_token_keeps_its_tag(job, tmp_path):
    made = [[("a", "O"), ("\u0301", "B-X"), ("\ufffd", "B-X"), ("cat", "O")], [("a", "O"), ("dog", "O")]]
    path = write(tmp_path / "odd.conll", made)
    result = job(data=path, valid_data=path, steps=20, dropout=0.0)
    assert spans(predict("a \u0301 \ufffd cat", model=result.output)[0]) == [("X", 2, 3), ("X", 4, 5)]


def test_a_run_resumes_exactly(job):
    whole = assert_resumes_exactly(job).output
    assert (whole / "config.json").read_text() == (job.root / "broken" / "config.json").read_text()


def test_micro_batches_change_nothing(job):
    assert_micro_batches_change_nothing(job)


def test_machines_change_nothing(job):
    assert_machines_change_nothing(job)


def test_lora_resumes_and_peft_loads_its_adapter(job, tiny_of):
    output = assert_resumes_exactly(job, lora_rank=2, model=tiny_of("roberta")).output
    adapted = peft.AutoPeftModelForTokenClassification.from_pretrained(output / "adapter")
    batch, _ = their_inputs(output, words_of(HELD[:3]))
    with torch.no_grad():
        np.testing.assert_allclose(adapted(**batch).logits, in_transformers(output, KIND)(**batch).logits, atol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(output).tokenize("cat") == ["Ġcat"]


def test_a_type_unseen_in_training_names_its_line(job, tmp_path):
    valid = write(tmp_path / "valid.conll", [[("a", "O")], [("a", "O"), ("fish", "B-FOOD")]])
    with pytest.raises(MlxMlmError, match=r'valid.conll, line 4: the type "FOOD" is not in .* AT, WHO'):
        job(valid_data=valid)
    assert not (tmp_path / "run").exists()


def test_what_the_command_predicts_can_be_trained_on(trained, job, tmp_path):
    texts = [f"  {running(words)}" for words in words_of(HELD)]
    flags = ["predict", "--model", str(trained.output)]
    printed = CliRunner().invoke(main, [*flags, "--json"], input="\n".join(texts)).stdout
    records = [json.loads(line) for line in printed.splitlines()]
    assert [record["text"] for record in records] == texts
    first = records[0]["entities"][0]
    shown = CliRunner().invoke(main, [*flags, texts[0]]).stdout.splitlines()[1]
    assert shown.split(None, 3) == [
        "{start}:{end}".format(**first),
        f"{first['score']:.4f}",
        first["label"],
        first["text"],
    ]
    (tmp_path / "found.jsonl").write_text(printed)
    done = CliRunner().invoke(main, [*job.flags(data=tmp_path / "found.jsonl", steps=1), "--json"])
    assert mlx_mlm.load_finetuned(json.loads(done.stdout)["output"]).labels == ("O", "B-AT", "I-AT", "B-WHO", "I-WHO")
    assert "Leave out --top-k" in CliRunner().invoke(main, [*flags, "--top-k", "2", "A text."]).stderr


def test_a_tagger_from_elsewhere_has_the_words_of_its_tokenizer_without_their_punctuation(tiny):
    text, tokenizer = "The  unhappily (Zoë) ran in Paris, ok.", mlx_mlm.load(tiny).tokenizer
    bounds, encoded = by_tokenizer(tokenizer, text)
    assert [text[start:end] for start, end in bounds] == re.findall(r"\w+|\S", text)
    theirs = transformers.AutoTokenizer.from_pretrained(tiny)(text, add_special_tokens=False)
    assert encoded.ids.tolist() == theirs.input_ids
    assert encoded.firsts[1] <= theirs.char_to_token(5) < encoded.firsts[2]


def test_a_long_text_is_tokenized_in_blocks_as_it_would_be_whole(tiny, monkeypatch):
    text = " ".join(map(running, words_of(HELD))).replace(" in ", "  in\n")
    tokenizer = mlx_mlm.load(tiny).tokenizer
    whole = by_tokenizer(tokenizer, text)
    monkeypatch.setattr(encoding, "_BLOCK", re.compile(encoding._BLOCK.pattern.replace("50000", "60")))
    assert len(encoding._BLOCK.findall(text)) > 10
    np.testing.assert_equal(by_tokenizer(tokenizer, text), whole)


def annotated(count, seed):
    """Texts with entities inside words, and with some that no tagger can return."""
    rng = random.Random(seed)
    for _ in range(count):
        subject, verb, place = rng.choice(SCENES)
        amount = str(rng.choice([5, 12, 50]))
        text = f"The {subject} {verb} {amount}kg in the {place}s." + " It was Paris." * rng.randint(0, 9) * (seed > 0)
        marked = [(subject, "WHO"), (amount, "AMOUNT"), ("kg", "UNIT"), (place, "AT")]
        marked += rng.choice([[], [(subject, "OTHER")], [(subject[:2], "WHO")]]) if seed else []
        yield {
            "text": text,
            "entities": [[text.rindex(part), text.rindex(part) + len(part), kind] for part, kind in marked],
        }


def scores_of_predict(model, records):
    found = predict([record["text"] for record in records], model=model)
    ours = {(n, *span) for n, each in enumerate(found) for span in spans(each)}
    theirs = {(n, kind, start, end) for n, each in enumerate(records) for start, end, kind in each["entities"]}
    return {"precision": len(ours & theirs) / len(ours), "recall": len(ours & theirs) / len(theirs)}, ours, theirs


def test_every_reported_score_is_that_of_predict_on_the_raw_text(job, tmp_path):
    held = list(annotated(30, seed=1))
    data, valid = tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    data.write_text(jsonl(annotated(60, seed=0)))
    valid.write_text(jsonl(held))
    with pytest.raises(MlxMlmError, match=r"inside a word.*--offsets characters"):
        job(data=data, valid_data=valid)
    result = job(data=data, valid_data=valid, offsets="characters", steps=30, learning_rate=1e-2, max_seq_length=32)
    scores, ours, theirs = scores_of_predict(result.output, held)
    assert {"AMOUNT", "UNIT", "AT"} <= {kind for _, kind, _, _ in ours & theirs}
    evaluated = mlx_mlm.evaluate_task(valid, model=result.output, offsets="characters")
    for name, score in scores.items():
        assert result.after[name] == evaluated[name] == pytest.approx(score)
    for kind, own in evaluated.breakdown.per_class.items():
        counts = [sum(each[1] == kind for each in found) for found in (ours & theirs, ours - theirs, theirs - ours)]
        assert [own.true_positives, own.false_positives, own.false_negatives] == counts
    assert evaluated.breakdown.per_class["OTHER"].false_negatives > 0
    assert all(each.expected != each.predicted for each in evaluated.breakdown.mistakes)


@pytest.mark.parametrize("labels", [["I-WHO", "O", "B-AT", "I-AT"], ["O", "S-WHO", "E-AT", "AT"], ["WHO", "AT", "O"]])
def test_a_tagger_from_elsewhere_is_scored_as_it_predicts_whatever_labels_it_lacks(tiny_of, labels, tmp_path):
    pretrained = load_for(str(tiny_of("roberta")), TOKEN, labels=labels, training=True, seed=1)
    save(pretrained, tmp_path / "model")
    held = list(annotated(30, seed=1))
    (tmp_path / "a.jsonl").write_text(jsonl(held))
    evaluated = mlx_mlm.evaluate_task(tmp_path / "a.jsonl", model=tmp_path / "model", offsets="characters")
    scores, ours, _ = scores_of_predict(tmp_path / "model", held)
    assert {name: evaluated[name] for name in scores} == pytest.approx(scores)
    assert sum(own.true_positives + own.false_positives for own in evaluated.breakdown.per_class.values()) == len(ours)


def test_what_a_tagger_stores_does_not_depend_on_the_words_of_its_data(job, tmp_path):
    def stored(names):
        made = [
            [(name, "O"), ("met", "O"), ("us", "B-X"), ("at", "O"), (name[:3], "O"), (".", "O"), ("A", "O")]
            for name in names
        ]
        output = job(data=write(tmp_path / "a.conll", made), steps=1, valid_fraction=0, overwrite=True).output
        return (output / "config.json").read_text()

    assert stored(["Mr.", "Zab.", "Kel.", "d'Ury"]) == stored(["Dr.", "Qom.", "Wix.", "o'Hal"])


def test_an_early_tagger_splits_text_by_the_words_that_it_stored():
    stored = {"joins": ["a'a"], "exceptions": ["Zab.", "n't"], "abbreviations": ["Kel"], "window": 64}
    text = "We met Mr. Zab. and Kel. Then he didn't go away. So we all left."
    parts = TaggerPreprocessing.from_keys({"mlx_mlm_tagger": stored}, "model").cut(text)
    words = [" ".join(text[start:end] for start, end in part) for part in parts]
    assert words == ["We met Mr .", "Zab. and Kel . Then he did n't go away .", "So we all left ."]
    with pytest.raises(MlxMlmError, match=r"format version 3.*Upgrade"):
        TaggerPreprocessing.from_keys({"mlx_mlm_tagger": stored | {"format_version": 3}}, "model")


def test_damaged_habits_are_refused(trained, tmp_path):
    folder = shutil.copytree(trained.output, tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    config["mlx_mlm_tagger"]["joins"] = [1]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(MlxMlmError, match='"mlx_mlm_tagger" is damaged'):
        predict("A text.", model=folder)


@pytest.mark.hub
def test_a_published_tagger_gives_the_logits_and_entities_of_transformers():
    name = "dslim/bert-base-NER"
    texts = [
        "My name is Wolfgang Schäuble-Nakamura, and I live in Berlin (Germany).",
        "  The U.S. Navy didn't pay O'Brien's firm, AT&T, 5€ in São Paulo or 北京.",
        "nothing here",
    ]
    pipeline = transformers.pipeline("token-classification", model=name, aggregation_strategy="first", device="cpu")
    loaded = mlx_mlm.load_finetuned(name)
    for ours, theirs in zip(predict(texts, model=loaded), pipeline(texts), strict=True):
        assert spans(ours) == [(each["entity_group"], each["start"], each["end"]) for each in theirs]
        assert [each.score for each in ours.entities] == pytest.approx([each["score"] for each in theirs], abs=1e-4)
    encoded = by_tokenizer(loaded.tokenizer, texts[0])[1]
    with torch.no_grad():
        logits = pipeline.model(**pipeline.tokenizer(texts[0], return_tensors="pt")).logits[0, encoded.firsts + 1]
    np.testing.assert_allclose(next(window_logits(Forward(loaded), [encoded], 512))[1], logits, atol=2e-4)
