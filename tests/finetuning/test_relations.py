"""``finetune relations``, on sentences in which one person gives something to another."""

import csv
import json
import random
import shlex
import shutil

import pytest
import transformers
from click.testing import CliRunner
from sklearn import metrics

import mlx_mlm
from mlx_mlm import MlxMlmError, predict
from mlx_mlm.cli import main
from mlx_mlm.data.files import File, Notes
from mlx_mlm.tasks.relations import RelationSettings
from mlx_mlm.tasks.relations.reading import reading
from tests.support.heads import SEQUENCE, TOKEN, headed, write
from tests.support.objectives import assert_resumes_exactly
from tests.support.runs import Job

pytestmark = pytest.mark.usefixtures("in_float32")

ANIMALS, PLACES = ("cat", "dog", "bird"), ("Paris", "France")
VERBS = {"is": "lives_in", "eat": "eats_in", "not": None}


def document(*sentences):
    """Each sentence is an animal, a verb and a place. The relation's head is the place, which comes second."""
    text, entities, relations = "", [], []
    for animal, verb, place in sentences:
        start = len(text)
        text += f"The {animal} {verb} with {place} ok. "
        for word, kind in ((animal, "pizza"), (place, "capital")):  # types that the tiny vocabulary has
            entities.append(
                {"start": text.index(word, start), "end": text.index(word, start) + len(word), "label": kind}
            )
        if VERBS[verb]:
            relations.append({"head": len(entities) - 1, "tail": len(entities) - 2, "label": VERBS[verb]})
    return {"text": text.strip(), "entities": entities, "relations": relations}


def documents(count, seed=0):
    rng = random.Random(seed)
    return [document(*(tuple(map(rng.choice, (ANIMALS, list(VERBS), PLACES))) for _ in range(2))) for _ in range(count)]


def triples(record):
    starts = [entity["start"] for entity in record["entities"]]
    return {(starts[each["head"]], each["label"], starts[each["tail"]]) for each in record["relations"]}


def found_triples(result):
    return {(each.head.start, each.label, each.tail.start) for each in result.relations}


@pytest.fixture(scope="module")
def trained(tiny_bert, tmp_path_factory):
    root = tmp_path_factory.mktemp("relations")
    data = write(root / "train.jsonl", documents(40))
    options = {
        "model": tiny_bert,
        "steps": 100,
        "learning_rate": 4e-3,
        "dropout": 0.0,
        "dtype": "float32",
        "valid_fraction": 0,
    }
    mlx_mlm.finetune("ner", data, output=root / "tagger", **options)
    return mlx_mlm.finetune("relations", data, output=root / "relations", **options)


def test_raw_text_gives_triples_through_a_tagger(trained, tmp_path):
    records, tagger = documents(6, seed=1), trained.output.parent / "tagger"
    found = predict([record["text"] for record in records], model=trained.output, tagger=tagger)
    assert [found_triples(each) for each in found] == [triples(record) for record in records]
    text = "The cat is with Paris ok."
    flags = ["predict", "--model", str(trained.output), "--tagger", str(tagger), text]
    assert "Paris\tlives_in\tcat" in CliRunner().invoke(main, flags).stdout
    (relation,) = json.loads(CliRunner().invoke(main, [*flags, "--json"]).stdout)["relations"]
    assert (relation["head"]["text"], relation["label"], relation["tail"]["start"]) == ("Paris", "lives_in", 4)
    predict([text, ""], model=trained.output, tagger=tagger, output=tmp_path / "out.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert rows[0]["prediction"][0]["label"] == "lives_in" and rows[1]["prediction"] is None


def test_transformers_gives_the_same_scores_for_the_marked_text(trained, tmp_path):
    marked = "The [[ * pizza * dog ]] eat with << * capital * France >> ok."
    (theirs,) = transformers.pipeline("text-classification", model=str(trained.output), device="cpu")(marked)
    (given,) = predict(marked, model=trained.output)
    data = write(tmp_path / "one.jsonl", [document(("cat", "not", "Paris"), ("dog", "eat", "France"))])
    (relation,) = predict(data=data, model=trained.output)[0].relations
    assert theirs["label"] == given.label == relation.label == "eats_in"
    assert given.text == marked and [given.score, relation.score] == pytest.approx([theirs["score"]] * 2, abs=1e-5)
    assert CliRunner().invoke(main, shlex.split(trained.try_it)[1:]).exit_code == 0


def test_f1_is_that_of_the_triples_that_predict_gives(trained, tmp_path):
    """Some relations are wrong, missing, reversed or across sentences, so that each kind of error occurs."""
    records = documents(12, seed=2)
    records[0]["relations"] = []
    records[1]["relations"].append({"head": 3, "tail": 0, "label": "lives_in"})
    records[2]["relations"].append({"head": 0, "tail": 1, "label": "eats_in"})
    for record in records[3:6]:
        record["relations"] = [{"head": 1, "tail": 0, "label": "eats_in"}]
    data = write(tmp_path / "test.jsonl", records)
    results = predict(data=data, model=trained.output)
    found = {(n, *each) for n, result in enumerate(results) for each in found_triples(result)}
    wanted = {(n, *each) for n, record in enumerate(records) for each in triples(record)}
    scores = mlx_mlm.evaluate_task(data, model=trained.output)
    assert scores["precision"] == pytest.approx(len(found & wanted) / len(found)) and scores["precision"] < 1
    assert scores["recall"] == pytest.approx(len(found & wanted) / len(wanted))
    assert sum(each.support for each in scores.breakdown.per_class.values()) == len(wanted)


def test_f1_leaves_out_the_label_for_no_relation_as_scikit_learn_does(tiny_bert, tmp_path):
    labels = ["a", "Other", "b"]
    folder, rng = headed(tiny_bert, tmp_path / "model", SEQUENCE, labels), random.Random(0)
    texts = [f"<< {a} >> {verb} [[ {b} ]]" for a in ANIMALS for verb in VERBS for b in PLACES]
    rows = [{"text": text, "label": rng.choice(labels)} for text in texts]
    predicted = [
        each["label"] for each in transformers.pipeline("text-classification", model=str(folder), device="cpu")(texts)
    ]
    expected, data = [row["label"] for row in rows], write(tmp_path / "test.jsonl", rows)
    for none_label, kept in ((None, ["a", "b"]), ("b", ["a", "Other"])):
        scores = mlx_mlm.evaluate_task(data, model=folder, task="relations", none_label=none_label)
        for name, average in (("f1", "micro"), ("macro_f1", "macro")):
            assert scores[name] == pytest.approx(metrics.f1_score(expected, predicted, labels=kept, average=average))


TEXT = "Zoë gave 🎉 aspirin to Bob."
ROWS = {
    "marked": {"text": "Zoë gave 🎉 [[ aspirin ]] to << Bob >>.", "label": "takes"},
    "semeval": {"sentence": "Zoë gave 🎉 <e2>aspirin</e2> to <e1>Bob</e1>.", "label": "takes"},
    "lists": {"text": TEXT, "head": [22, 25], "tail": [11, 18], "label": "takes"},
    "objects": {
        "text": TEXT,
        "subject": {"start": 22, "end": 25},
        "object": {"start": 11, "end": 18},
        "relation": "takes",
    },
    "opennre": {"text": TEXT, "h": {"pos": [22, 25]}, "t": {"pos": [11, 18]}, "relation": "takes"},
    "columns": {"text": TEXT, "head_start": 22, "head_end": 25, "tail_start": 11, "tail_end": 18, "label": "takes"},
    "spaced": {"text": TEXT, "h_start": " 22", "h_end": " 25", "t_start": " 11", "t_end": " 18", "label": "takes"},
    "words": {"text": TEXT, "head": "Bob", "tail": "aspirin", "label": "takes"},
    "numbered": {"text": TEXT, "entity_1": "Bob ", "entity_2": "aspirin", "relation": "takes"},
    "marked among others": {
        "source": "web",
        "sentence": TEXT.replace("Bob", "<< Bob >>").replace("aspirin", "[[ aspirin ]]"),
        "relation": "takes",
    },
}


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize("layout", ROWS)
def test_every_layout_of_a_pair_gives_the_same_example(tmp_path, layout, suffix):
    row, path = ROWS[layout], tmp_path / f"data{suffix}"
    rows = [row, row | {list(row)[-1]: "no_relation"}]
    if suffix == ".jsonl":
        write(path, rows)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            cells = [[each if isinstance(each, str) else json.dumps(each) for each in own.values()] for own in rows]
            csv.writer(file).writerows([list(row), *cells])
    found = mlx_mlm.inspect(path, task="relations")
    assert (found.error, found.labels) == (None, {"no_relation": 1, "takes": 1})
    assert found.samples[0]["texts"] == [TEXT]
    assert found.samples[0]["label"] == {"head": "Bob", "tail": "aspirin", "label": "takes"}


def test_brat_and_doccano_give_every_ordered_pair_of_a_sentence(tmp_path):
    text = f"{TEXT} Then Ann went home alone."
    entities = {"T1": (0, 3, "PER"), "T7": (11, 18, "DRUG"), "T3": (22, 25, "PER"), "T4": (32, 35, "PER")}
    (tmp_path / "brat").mkdir()
    (tmp_path / "brat" / "a.txt").write_text(text, encoding="utf-8")
    lines = [f"{name}\t{kind} {start} {end}\t{text[start:end]}" for name, (start, end, kind) in entities.items()]
    (tmp_path / "brat" / "a.ann").write_text("\n".join([*lines, "R1\ttakes Arg1:T3 Arg2:T7\t"]), encoding="utf-8")
    spans = [  # in UTF-16 units, as JavaScript counts
        {"id": int(name[1]), "start_offset": start + (start > 9), "end_offset": end + (end > 9), "label": kind}
        for name, (start, end, kind) in entities.items()
    ]
    relations = [{"id": 1, "from_id": 3, "to_id": 7, "type": "takes"}]
    write(tmp_path / "doccano.jsonl", [{"id": 1, "text": text, "entities": spans, "relations": relations}])
    for name in ("brat", "doccano.jsonl"):
        found = mlx_mlm.inspect(tmp_path / name, task="relations", samples=9)
        assert (found.error, found.examples, found.labels) == (None, 6, {"no_relation": 5, "takes": 1})
        assert {"head": "Bob", "tail": "aspirin", "label": "takes"} in [sample["label"] for sample in found.samples]
        assert mlx_mlm.inspect(tmp_path / name, task="relations", sentences=2).examples == 12


def test_an_entity_that_is_given_by_its_words_is_a_whole_word_if_it_can_be(tmp_path):
    rows = [{"text": "catnip for a cat", "head": "cat", "tail": "catnip", "label": label} for label in "ab"]
    data = write(tmp_path / "data.jsonl", rows)
    found = reading(RelationSettings(data=(str(data),))).read(File(data, data.name), Notes())
    assert next(found).value.pair.marked(typed=False)[0] == "[[ catnip ]] for a << cat >>"


def test_a_relation_that_is_called_other_is_counted_apart_from_unrelated_pairs(tmp_path):
    record = document(("cat", "is", "Paris"))
    record["relations"][0]["label"] = "Other"
    found = mlx_mlm.inspect(write(tmp_path / "data.jsonl", [record]), task="relations")
    assert found.labels == {"Other": 1, "no_relation": 1}


def test_a_folder_of_brat_gives_a_result_for_each_text_and_none_for_its_settings(trained, tmp_path):
    record = document(("cat", "is", "Paris"))
    (tmp_path / "a.txt").write_text(record["text"])
    (tmp_path / "a.ann").write_text("T1\tpizza 4 7\tcat\nT2\tcapital 16 21\tParis\n")
    (tmp_path / "annotation.conf").write_text("[entities]\npizza\ncapital\n")
    for options in ({}, {"tagger": trained.output.parent / "tagger"}):
        found = predict(data=tmp_path, model=trained.output, **options)
        assert list(map(found_triples, found)) == [triples(record)]


@pytest.mark.parametrize("options", [{"quantize": 8}, {"dtype": "bfloat16"}])
def test_the_precision_reaches_both_the_tagger_and_the_relations(trained, options):
    record = document(("cat", "is", "Paris"))
    models = {"model": trained.output, "tagger": trained.output.parent / "tagger"}
    exact, rounded = (predict(record["text"], **models, **own)[0].relations[0] for own in ({}, options))
    assert 0 < abs(exact.score - rounded.score) < 0.05 and 0 < abs(exact.head.score - rounded.head.score) < 0.05


def test_no_pair_of_a_held_out_sentence_is_trained_on_as_unlabelled(trained, tiny_bert, tmp_path):
    held_out, other = document(("cat", "is", "Paris")), document(("dog", "is", "Paris"))
    another_pair = held_out | {"entities": [[0, 3, "pizza"], [16, 21, "capital"]]}
    entries = []
    mlx_mlm.finetune(
        "relations",
        unlabelled=write(tmp_path / "more.jsonl", [another_pair, other]),
        valid_data=write(tmp_path / "valid.jsonl", [held_out]),
        **{"teacher": trained.output, "model": tiny_bert, "epochs": 1, "output": tmp_path / "run"},
        callback=entries.append,
    )
    assert [entry["rows"] for entry in entries if "rows" in entry] == [1]


def test_a_long_text_loses_no_marker(tiny_bert, tmp_path):
    folder, filler = headed(tiny_bert, tmp_path / "model", SEQUENCE, ["a", "b"]), " ok" * 300
    long = f"{filler} we << cat >> is{filler} not [[ dog ]] you{filler}"
    (theirs,) = transformers.pipeline("text-classification", model=str(folder), device="cpu")(
        "we << cat >> is not [[ dog ]] you"
    )
    (ours,) = predict(long, model=folder, sentences=1, max_seq_length=16)
    assert (ours.label, ours.score) == (theirs["label"], pytest.approx(theirs["score"], abs=1e-5))
    with pytest.raises(MlxMlmError, match="no room for two marked entities"):
        predict(long, model=folder, sentences=1, max_seq_length=10)


def test_a_student_learns_relations_from_unlabelled_entities_and_resumes(trained, tiny_of, tmp_path):
    unlabelled = write(tmp_path / "tagged.jsonl", [each | {"relations": []} for each in documents(40)])
    job = Job(
        tiny_of("distilbert"),
        None,
        tmp_path,
        "relations",
        teacher=trained.output,
        unlabelled=unlabelled,
        max_seq_length=64,
    )
    assert_resumes_exactly(job)
    test = write(tmp_path / "test.jsonl", documents(6, seed=1))
    result = job(steps=100, batch_size=16, dropout=0.0)
    assert mlx_mlm.evaluate_task(test, model=result.output)["f1"] == 1


def test_faulty_data_is_refused_with_its_line(tmp_path):
    good = documents(1)[0]
    crowded = {
        "text": "a " * 300,
        "entities": [[2 * n, 2 * n + 1, "X"] for n in range(300)],
        "relations": [[0, 1, "r"]],
    }
    cases = [
        ({"text": "The << cat >> sat down.", "label": "a"}, "has no marked entities, and no columns called head"),
        (ROWS["words"] | {"tail": ""}, 'line 1: "tail" is empty'),
        ({"token": ["a", "b"], "subj_start": 0, "obj_start": 1, "relation": "r"}, 'lists of words in "token"'),
        (ROWS["words"] | {"head": "o"}, '"o" is in this text 3 times'),
        (ROWS["lists"] | {"head": [22, 99]}, "not a part of this text"),
        (good | {"relations": [{"head": 0, "tail": 9, "label": "r"}]}, "names the entity 9"),
        (good | {"relations": [{"head": 0, "tail": 0, "label": "r"}]}, "to itself"),
        (good | {"relations": [{"head": 0, "tail": 1}]}, "where a relation should be"),
        (good | {"relations": []}, "has no relations"),
        ({"text": good["text"], "entities": good["entities"]}, "no list of relations"),
        (crowded, "line 1: Over 200 entities"),
    ]
    for record, message in cases:
        assert message in mlx_mlm.inspect(write(tmp_path / "data.jsonl", [record]), task="relations").error
    partly = write(tmp_path / "data.jsonl", [{"text": text, "label": "a"} for text in ("<< a >> [[ b ]]", "<< a >> b")])
    assert "line 2: this text does not mark two entities" in mlx_mlm.inspect(partly, task="relations").error


def test_inputs_that_the_model_cannot_read_are_refused(trained, tiny_bert, tmp_path):
    other = headed(tiny_bert, tmp_path / "tagger", TOKEN, ["O", "B-GENE"])
    newer = shutil.copytree(trained.output, tmp_path / "newer")
    config = json.loads((newer / "config.json").read_text())
    (newer / "config.json").write_text(json.dumps(config | {"mlx_mlm_relations": {"format_version": 2}}))
    cases = [
        ("The cat sat.", {}, "does not mark the two entities.*--tagger"),
        ("<< cat >> in [[ Paris ]]", {}, r"write << \* capital \*"),
        ("The cat sat.", {"tagger": other}, "types GENE"),
        ("The cat sat.", {"tagger": tiny_bert}, "--tagger must find entities"),
        ("The cat sat.", {"model": newer}, "format version 2"),
    ]
    for text, options, message in cases:
        with pytest.raises(MlxMlmError, match=message):
            predict(text, **{"model": trained.output} | options)
