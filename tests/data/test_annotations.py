"""The exports of annotation tools, and the offsets of their entities."""

import csv
import io
import json

import pytest

import mlx_mlm
from mlx_mlm import MlxMlmError
from tests.support.annotated import items_of, jsonl

TEXTS = ["Zoë van Dam left Paris.", "It rained all day in Rome.", "Nobody came to see it."]
MARKED = [[("Zoë van Dam", "PER"), ("Paris", "LOC")], [("Rome", "LOC")], []]
LABELS = ["travel", "weather", "travel"]


def spans_in(text, marked):
    return [(text.index(part), text.index(part) + len(part), kind) for part, kind in marked]


ROWS = [(text, spans_in(text, marked), label) for text, marked, label in zip(TEXTS, MARKED, LABELS, strict=True)]


def entities(path, content=None, **options):
    items = items_of("ner", path, content, **options)
    return [[(item.texts[0][span.start : span.end], span.type) for span in item.value.entities] for item in items]


def labels(path, content=None, **options):
    return [(item.texts[0], item.value) for item in items_of("classify", path, content, **options)]


def objects(spans, start="start", end="end", **more):
    return [{start: a, end: b, "label": kind, **more} for a, b, kind in spans]


def result(text, spans=(), label=None, name="topic"):
    regions = [{"start": a, "end": b, "text": text[a:b], "labels": [kind]} for a, b, kind in spans]
    found = [{"from_name": "label", "to_name": "text", "type": "labels", "value": value} for value in regions]
    found.append({"type": "relation", "from_id": "a", "to_id": "b"})
    return [*found, {"from_name": name, "type": "choices", "value": {"choices": [label]}}] if label else found


def label_studio(text, spans, label, key="annotations"):
    cancelled = {"was_cancelled": True, "result": result(text, [(0, 1, "X")], "wrong")}
    annotations = [cancelled, *({"completed_by": who, "result": result(text, spans, label)} for who in (1, 2))]
    predictions = [{"result": result(text, [(0, 2, "X")], "wrong")}]
    return {"id": 1, "data": {"report": text, "site": "web"}, key: annotations, "predictions": predictions}


def spacy_paragraph(text, spans, label, raw=True):
    words = text.replace(".", " .").split()
    tags = ["O"] * len(words)
    for start, end, kind in spans:
        first, count = words.index(text[start:end].split()[0]), len(text[start:end].split())
        tags[first : first + count] = [f"{place}-{kind}" for place in ("U" if count == 1 else "BIL")]
    tokens = [
        {"orth": word, "ner": tag, "space": at < len(words) - 2}
        for at, (word, tag) in enumerate(zip(words, tags, strict=True))
    ]
    categories = [{"label": name, "value": value} for name, value in cats(label).items()]
    return {"raw": text if raw else None, "sentences": [{"tokens": tokens}], "cats": categories}


def cats(label):
    return {name: float(name == label) for name in LABELS}


def pair(text, spans, label):
    return [text, {"entities": spans, "cats": cats(label)}]


def each(make):
    return [make(*row) for row in ROWS]


OPTIONS = [{"id": 0, "text": "travel"}, {"id": 1, "text": "weather"}]
EXPORTS = {
    "label-studio.json": each(label_studio),
    "label-studio-0.json": each(lambda *row: label_studio(*row, key="completions")),
    "label-studio-storage.jsonl": each(lambda t, s, c: {"result": result(t, s, c), "task": {"data": {"text": t}}}),
    "prodigy.jsonl": each(
        lambda t, s, c: {
            "text": t,
            "tokens": [{"text": t[:1], "start": 0, "end": 1, "id": 0}],
            "spans": objects(s) + objects([(0, 1, "X")], answer="reject"),
            "options": OPTIONS,
            "accept": [LABELS.index(c)],
            "answer": "accept",
        }
    ),
    "doccano-early.jsonl": each(
        lambda t, s, c: {
            "text": t,
            "annotations": [
                *objects(s, "start_offset", "end_offset", user=1),
                {"label": 7, "label_name": c, "user": 1},
            ],
        }
    ),
    "doccano-intents.jsonl": each(lambda t, s, c: {"id": 1, "text": t, "entities": s, "cats": [c]}),
    "spacy-2.json": [{"id": 0, "paragraphs": each(spacy_paragraph)}],
    "spacy-2-no-raw.json": each(lambda *row: {"id": 0, "paragraphs": [spacy_paragraph(*row, raw=False)]}),
    "spacy-docs.jsonl": each(
        lambda t, s, c: {"text": t, "ents": objects(s), "cats": cats(c), "tokens": [{"start": 0}]}
    ),
    "spacy-groups.jsonl": each(lambda t, s, c: {"text": t, "spans": {"sc": objects(s)}, "cats": cats(c)}),
    "spacy-pairs.json": each(pair),
    "spacy-pairs.jsonl": each(pair),
    "spacy-classes.json": {"classes": ["A", "B", "C", "D"], "annotations": [*each(pair), None]},
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_gives_the_same_entities_and_labels(tmp_path, name):
    content = jsonl(EXPORTS[name]) if name.endswith("l") else json.dumps(EXPORTS[name], indent=1)
    assert entities(tmp_path / name, content) == MARKED
    assert labels(tmp_path / name) == list(zip(TEXTS, LABELS, strict=True))
    assert (
        entities(tmp_path / name, format=name.partition(".")[0].partition("-")[0].replace("label", "label-studio"))
        == MARKED
    )


@pytest.mark.parametrize(
    "record",
    [
        lambda text, value: {"id": 1, "data": text, "label": value},
        lambda text, value: {"id": 1, "text": text, "label": value, "Comments": []},
        lambda text, value: {"id": 1, "text": text, "meta": {}, "annotation_approver": None, "labels": value},
    ],
)
def test_each_release_of_doccano_is_read(tmp_path, record):
    assert entities(tmp_path / "a.jsonl", jsonl(each(lambda t, s, c: record(t, s)))) == MARKED
    assert labels(tmp_path / "a.jsonl", jsonl(each(lambda t, s, c: record(t, [c])))) == list(
        zip(TEXTS, LABELS, strict=True)
    )


def test_a_text_with_several_labels_makes_lists_of_all(tmp_path):
    content = "id,text,label,Comments\n1,One text here,a#b,[]\n2,Another text here,C#,[]\n"
    assert [value for _, value in labels(tmp_path / "a.csv", content)] == [["a", "b"], ["C#"]]


def test_a_folder_may_have_a_file_for_each_task(tmp_path):
    for number, task in enumerate(each(label_studio)):
        (tmp_path / f"{number}.json").write_text(json.dumps(task))
    assert entities(tmp_path) == MARKED


def test_rows_that_nobody_accepted_are_counted_by_reason(tmp_path):
    answers = ["accept", "reject", "Reject", "ignore", "maybe"]
    rows = [{"text": f"Text {n} is here.", "label": "a", "answer": answer} for n, answer in enumerate(answers)]
    (tmp_path / "a.jsonl").write_text(jsonl(rows))
    tasks = [
        label_studio(*ROWS[0]),
        label_studio(*ROWS[1]) | {"annotations": []},
        {"data": {"report": TEXTS[2]}, "annotations": [{"was_cancelled": True, "result": []}]},
    ]
    (tmp_path / "b.json").write_text(json.dumps(tasks))
    found = mlx_mlm.inspect(tmp_path, task="classify")
    assert found.examples == 2
    assert {reason.split()[-1]: count for reason, count in found.skipped.items()} == {
        "rejected": 2,
        "ignored": 1,
        "ignore": 1,
        "annotation": 1,
        "cancelled": 1,
    }
    assert [value for _, value in labels(tmp_path / "a.jsonl", label_field="answer")] == answers


def test_annotators_who_differ_need_a_choice(tmp_path):
    def task(text, *chosen, truth=None):
        given = [
            {"completed_by": n, "result": result(text, label=c), "ground_truth": n == truth}
            for n, c in enumerate(chosen)
        ]
        return {"data": {"text": text}, "annotations": given}

    path = tmp_path / "a.json"
    path.write_text(json.dumps([task(TEXTS[0], *"aab"), task(TEXTS[1], *"ab"), task(TEXTS[2], *"ca", truth=0)]))
    with pytest.raises(MlxMlmError, match=r"line 1: the 3 annotations .*\(by 0, 1, 2\) differ.*--annotator majority"):
        labels(path)
    for annotator, expected in {"majority": "ac", "latest": "bbc", "1": "aba", "2": "b"}.items():
        assert "".join(value for _, value in labels(path, annotator=annotator)) == expected
    with pytest.raises(MlxMlmError, match=r'no annotator "7". Its annotators are 0, 1, 2'):
        labels(path, annotator="7")
    rows = [
        {"text": TEXTS[0], "_task_hash": 5, "_annotator_id": who, "accept": [c], "answer": "accept"}
        for who, c in zip("xyz", "abb", strict=True)
    ]
    assert labels(tmp_path / "b.jsonl", jsonl(rows), annotator="majority") == [(TEXTS[0], "b")]


def test_one_of_several_questions_must_be_chosen(tmp_path):
    results = result(TEXTS[0], label="a") + result(TEXTS[0], label="glad", name="sentiment")
    content = json.dumps([{"data": {"text": TEXTS[0]}, "annotations": [{"result": results}]}])
    with pytest.raises(MlxMlmError, match=r"labels under topic, sentiment.*--label-field topic"):
        labels(tmp_path / "a.json", content)
    assert labels(tmp_path / "a.json", label_field="sentiment", text_field="data.text") == [(TEXTS[0], "glad")]


def test_a_marked_answer_is_read_for_questions(tmp_path):
    task = {"data": {"text": TEXTS[1], "question": "Where?"}, "annotations": [{"result": result(*ROWS[1][:2])}]}
    (item,) = items_of("qa", tmp_path / "a.json", json.dumps([task]))
    assert (item.texts, item.value) == (("Where?", TEXTS[1]), (("Rome",), (21, 25)))


def test_a_malformed_export_is_named_with_its_line(tmp_path):
    with pytest.raises(MlxMlmError, match=r"line 2: .* is not a record as Label Studio exports them"):
        labels(tmp_path / "a.jsonl", jsonl([label_studio(*ROWS[0]), {"data": {}, "annotations": [3]}]))


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("counted", ["\n", "\r\n"])
def test_brat_is_read_whichever_line_ends_its_offsets_count(tmp_path, line_end, counted, caplog):
    text = "Note\n\nZoë van\nDam has left and right arms in New York."
    (tmp_path / "a.txt").write_bytes(text.replace("\n", line_end).encode())
    marked = [("PER", "Zoë van", "Dam"), ("PART", "left", "arms"), ("LOC", "New York"), ("LOC", "York")]
    lines = ["R1\tNear Arg1:T0 Arg2:T2", "#1\tAnnotatorNotes T0\tsure"]
    for number, (kind, *parts) in enumerate(marked):
        spans = spans_in(text.replace("\n", counted), [(part, kind) for part in parts])
        lines.append(f"T{number}\t{kind} {';'.join(f'{a} {b}' for a, b, _ in spans)}\t{' '.join(parts)}")
    (tmp_path / "a.ann").write_bytes(line_end.join(lines).encode())
    for name, content in {"b.txt": "No entities.", "b.ann": "", "c.txt": "Not read.", "annotation.conf": "[x]"}.items():
        (tmp_path / name).write_text(content)
    expected = [(f"Zoë van{line_end}Dam", "PER"), ("left and right arms", "PART"), ("New York", "LOC"), ("York", "LOC")]
    assert entities(tmp_path) == entities(tmp_path / "*.ann") == [expected, []]
    assert entities(tmp_path / "a.txt") == [expected]
    assert [len(span.parts) for span in items_of("ner", tmp_path)[0].value.entities] == [0, 2, 0, 0]
    for note in ("no .ann file", "discontinuous entities", "overlap a longer one"):
        assert note in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.ann": "T1\tX 0 3\tOne"}, r"a.ann .* text is missing. Add .*a.txt"),
        ({"a.ann": "T1\tX 0 3\tOne\nT2\tX 4 7\tsix", "a.txt": "One two"}, 'a.ann, line 2: .* is "two", not "six"'),
        ({"a.ann": "T1\tX zero 3\tOne", "a.txt": "One two"}, "a.ann, line 1: .* is not a line of brat"),
        ({"a.txt": "1|t|One\n1|a|two\n2\t0\t3\tOne\tX"}, "a.txt, line 3: .* is not a line of PubTator"),
    ],
)
def test_a_mistake_in_standoff_annotations_is_named(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(MlxMlmError, match=message):
        entities(tmp_path)


def test_pubtator_counts_through_the_title_and_the_abstract(tmp_path):
    first = '\n7|t|Gout | pain.\n7|a|In "mild" gout.\n7\t0\t4\tGout\tDisease\tD1\n'
    first += "7\t16\t27\t mild  gout\tDisease\n7\tCID\tD1\tD2\n"
    found = entities(tmp_path / "a.txt", first + "\n8|t|Nothing.\n8|a|\n")
    assert found == [[("Gout", "Disease"), ('"mild" gout', "Disease")], []]


@pytest.mark.parametrize(("delimiter", "name"), [(",", "entities"), ("\t", "label")])
def test_a_table_of_spans_may_have_texts_of_many_lines(tmp_path, delimiter, name):
    texts = [f"Note O\n\n1 O\n2 O\n{text}" for text in TEXTS]
    rows = [(n, text, spans_in(text, MARKED[n])) for n, text in enumerate(texts)]
    csv.writer(content := io.StringIO(), delimiter=delimiter).writerows([("id", "text", name), *rows])
    assert entities(tmp_path / "a.csv", content.getvalue()) == MARKED


COUNTS = {
    "utf-16": lambda text: len(text.encode("utf-16-le")) // 2,
    "bytes": lambda text: len(text.encode()),
    "crlf": lambda text: len(text.replace("\n", "\r\n")),
    "utf-16,crlf": lambda text: len(text.replace("\n", "\r\n").encode("utf-16-le")) // 2,
    "from-1": lambda text: len(text) + 1,
}


@pytest.mark.parametrize("inclusive", [False, True])
@pytest.mark.parametrize("way", COUNTS)
def test_offsets_that_count_something_else_are_converted(tmp_path, way, inclusive, caplog):
    records = []
    for start in ("", "🎉 ", "Hé\n\n🎉🎉🎉 ", "A\n"):
        for text, marked in zip((start + text for text in TEXTS), MARKED, strict=True):
            count = COUNTS[way]
            spans = [[count(text[:a]), count(text[:b]) - inclusive, kind] for a, b, kind in spans_in(text, marked)]
            records.append({"text": text, "entities": spans})
    assert entities(tmp_path / "a.jsonl", jsonl(records)) == MARKED * 4
    assert "converted offsets that" in caplog.text
    assert entities(tmp_path / "a.jsonl", offsets=way + ",inclusive" * inclusive) == MARKED * 4


def test_offsets_that_cut_words_for_no_known_reason_stop_the_reading(tmp_path):
    records = [
        {"text": text, "entities": [[a - 4, b - 2, kind] for a, b, kind in spans[-1:]]} for text, spans, _ in ROWS[:2]
    ]
    with pytest.raises(MlxMlmError, match=r"line 1: .* inside a word.* 4 of 4 rows.*trimming.*--offsets characters"):
        entities(tmp_path / "a.jsonl", jsonl(records * 2))
    assert entities(tmp_path / "a.jsonl", offsets="characters")[0] == [("eft Par", "LOC")]


@pytest.mark.parametrize(
    ("text", "part"), [("Take 50mg now", "50"), ("나는 서울에 간다", "서울"), ("🎉 To Rome now", "Rome ")]
)
def test_offsets_that_fit_their_text_are_left_alone(tmp_path, text, part):
    records = [{"text": text, "entities": spans_in(text, [(part, "X")])}] * 5
    assert entities(tmp_path / "a.jsonl", jsonl(records)) == [[(part.strip(), "X")]] * 5
