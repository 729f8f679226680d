import csv
import gzip
import io
import random
import re

import numpy as np
import pytest
from seqeval.metrics.sequence_labeling import get_entities

from mlx_mlm import MlxMlmError
from mlx_mlm.data.tagged.tags import spans_of
from mlx_mlm.pretrained.tokenizer_files import read_tokenizer
from mlx_mlm.tasks.ner.examples import training_bounds, training_words
from mlx_mlm.tasks.ner.preprocessing import TaggerPreprocessing
from mlx_mlm.tasks.ner.windows import Encoded, windows
from mlx_mlm.tasks.ner.words import Splitter
from tests.support.annotated import items_of, jsonl

WORDS = [["Zoë", "van", "Dam", "Paris", ",", '"', "#", "5"], ["#", "Rome", "Oslo", "O", "I"]]
SPANS = [[(0, 3, "PER"), (3, 4, "LOC")], [(1, 2, "LOC"), (2, 3, "LOC")]]
SCHEMES = {
    "IOB2": ["B-PER I-PER I-PER B-LOC O O O O", "O B-LOC B-LOC O O"],
    "IOB1": ["I-PER I-PER I-PER I-LOC O O O O", "O I-LOC B-LOC O O"],
    "BIOES": ["B-PER I-PER E-PER S-LOC O O O O", "O S-LOC S-LOC O O"],
    "BILOU": ["B-PER I-PER L-PER U-LOC O O O O", "O U-LOC U-LOC O O"],
}
TAGS = [tags.split() for tags in SCHEMES["IOB2"]]
NAMES = ["O", "B-PER", "I-PER", "B-LOC"]
NUMBERS = [[NAMES.index(tag) for tag in tags] for tags in TAGS]
EXPECTED = list(zip(WORDS, SPANS, strict=True))


def read(path, content=None, names=(), **options):
    """Each example's words, and its entities as spans of those."""
    found = []
    for item in items_of("ner", path, content, tag_names=",".join(names) or None, **options):
        starts = training_bounds(item)[:, 0]
        spans = [(*starts.searchsorted(span[:2]).tolist(), span.type) for span in item.value.entities]
        found.append((list(training_words(item)), spans))
    return found


def conll(row="{word}\t{tag}", tags=TAGS, between="\n\n"):
    return between.join(
        "\n".join(row.format(n=n, word=word, tag=tag) for n, (word, tag) in enumerate(zip(*each, strict=True), 1))
        for each in zip(WORDS, tags, strict=True)
    )


def table(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


ROWS = [row for each in zip(WORDS, TAGS, strict=True) for row in [*zip(*each, strict=True), ("", "")]]
FORMS = {
    "tabs.tsv": conll(),
    "spaces.txt": conll("{word}   {tag} ", between="\n \n\n"),
    "conll-2003.txt": "-DOCSTART- -X- -X- O\n\n" + conll("{word} NN B-NP {tag}", between="\n-DOCSTART- -X- -X- O\n"),
    "remarks.conll": "# id = 1\n# remark\n" + conll(between="\n\n# text = Rome\tOslo\n"),
    "numbered.tsv": conll("{n}\t{word}\t_\t{tag}\t-"),
    "tag-first.bio": conll("{tag}\t{word}"),
    "header.tsv": "My corpus\n\ntoken\tlabel\n" + conll(),
    "windows.txt": conll().replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16.txt": conll().encode("utf-16"),
    "decomposed.txt": conll().replace("ë", "e\u0308"),
    "packed.conll.gz": gzip.compress(conll().encode()),
    "spreadsheet.tsv": table(ROWS, delimiter="\t"),
    "spreadsheet.csv": table(ROWS),
    "sentence-numbers.csv": table(
        [("Sentence #", "Word", "Tag")]
        + [("" if i else f"Sentence: {n}", word, TAGS[n][i]) for n in (0, 1) for i, word in enumerate(WORDS[n])]
    ),
    "lists.csv": table([("id", "tokens", "tags"), *zip((1, 2), WORDS, TAGS, strict=True)]),
    "records.jsonl": jsonl({"tokens": w, "pos_tags": w, "ner_tags": t} for w, t in zip(WORDS, TAGS, strict=True)),
    "strings.txt": jsonl({"text": " ".join(w), "labels": " ".join(t)} for w, t in zip(WORDS, TAGS, strict=True)),
    "underscores.txt": conll().replace("-", "_"),
    "lower-case.txt": conll().replace("\tB-", "\tb-").replace("\tI-", "\ti-").replace("\tO", "\to"),
    "type-first.txt": re.sub(r"([BI])-(\w+)", r"\2-\1", conll()),
    "zero.txt": conll().replace("\tO", "\t0"),
    "chunks-last.txt": conll("{word} {tag} I-NP"),
    "empty-layer.tsv": conll("{n}\t{word}\t{tag}\tO"),
    "spaced-tags.csv": table(
        [("text", "labels"), *((" ".join(w), " ".join(t)) for w, t in zip(WORDS, TAGS, strict=True))]
    ),
    "misc.conllu": conll("{n}\t{word}" + "\t_" * 7 + "\tSpaceAfter=No|NE={tag}").replace("|NE=O", ""),
    "eleven-columns.txt": conll("{n}\t{word}" + "\t_" * 8 + "\t{tag}"),
    "plus.conllup": "# global.columns = ID MY:NE FORM\n" + conll("{n}\t{tag}\t{word}").replace("\tO\t", "\t*\t"),
    **{f"{name}.txt": conll(tags=[each.split() for each in tags]) for name, tags in SCHEMES.items()},
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_file_gives_the_same_sentences(tmp_path, name):
    assert read(tmp_path / name, FORMS[name]) == EXPECTED


def test_columns_can_be_chosen(tmp_path):
    assert read(tmp_path / "a.txt", conll("x {tag} {word} O"), label_field="2", text_field="3") == EXPECTED


def test_a_table_with_a_word_in_each_row_keeps_its_sentences(tmp_path):
    assert read(tmp_path / "a.csv", table([("word", "tag"), *ROWS]), delimiter=",") == EXPECTED
    assert read(tmp_path / "b.csv", FORMS["sentence-numbers.csv"], format="csv") == EXPECTED


@pytest.mark.parametrize("name", ["a.tsv", "a.jsonl"])
def test_bare_types_are_the_io_scheme(tmp_path, name):
    tags = [["PER", "PER", "PER", "E-MAIL", "O", "O", "O", "O"], ["LOC", "LOC", "ORG", "O", "O"]]
    records = ({"tokens": w, "tags": t} for w, t in zip(WORDS, tags, strict=True))
    found = read(tmp_path / name, conll(tags=tags) if name == "a.tsv" else jsonl(records))
    assert [spans for _, spans in found] == [[(0, 3, "PER"), (3, 4, "E-MAIL")], [(0, 2, "LOC"), (2, 3, "ORG")]]


@pytest.mark.parametrize("row", ["{word} -X- _ {tag}", "{word} {tag}", "{word} {tag} {n}"])
def test_a_type_may_have_spaces_in_a_file_without_tabs(tmp_path, row):
    found = read(tmp_path / "a.conll", conll(row).replace("PER", "Name of person"))
    assert found == [(WORDS[0], [(0, 3, "Name of person"), (3, 4, "LOC")]), EXPECTED[1]]


def test_two_layers_of_tags_are_told_apart_or_refused(tmp_path, caplog):
    nested = conll("{n}\t{word}\t{tag}\tO").replace("Dam\tI-PER\tO", "Dam\tI-PER\tB-LOC")
    assert read(tmp_path / "a.tsv", nested) == EXPECTED
    assert "left out the nested entities of column 4" in caplog.text
    unrelated = conll("{word}\t{tag}\tO").replace("5\tO\tO", "5\tO\tB-NUM")
    with pytest.raises(MlxMlmError, match=r"columns 2 \(LOC, PER\) and 3 \(NUM\).*--label-field 2"):
        read(tmp_path / "a.tsv", unrelated)
    assert read(tmp_path / "a.tsv", label_field="2") == EXPECTED


def test_conllu_gives_the_words_that_the_text_has(tmp_path):
    rows = ["1-2 Ann's _", "1 Ann B-PER", "2 's O", "2.1 went O", "3-4 del _", "3 de O", "4 el B-LOC", "5 Paso I-LOC"]
    rows += ["6-7 du B-ORG", "6 de _", "7 le _"]
    cells = [row.split() for row in rows]
    content = "".join(f"{n}\t{word}" + "\t_" * 7 + f"\tname={tag}|Other=B-X\n" for n, word, tag in cells)
    with pytest.raises(MlxMlmError, match=r"columns name .* and Other"):
        read(tmp_path / "a.conllu", "# text = Ann's del Paso du\n" + content)
    expected = (["Ann", "'s", "del", "Paso", "du"], [(0, 1, "PER"), (2, 4, "LOC"), (4, 5, "ORG")])
    assert read(tmp_path / "a.conllu", label_field="name") == [expected]
    with pytest.raises(MlxMlmError, match="is CoNLL-U with no tags of entities"):
        read(tmp_path / "a.conllu", re.sub("name=.*", "_", content))


def test_numbers_are_tags_where_they_have_names(tmp_path):
    datasets = pytest.importorskip("datasets")
    made = datasets.Dataset.from_dict({"tokens": WORDS, "ner_tags": NUMBERS})
    made = made.cast_column("ner_tags", datasets.Sequence(datasets.ClassLabel(names=NAMES)))
    made.to_parquet(tmp_path / "a.parquet")
    made.save_to_disk(tmp_path / "saved")
    made.to_json(tmp_path / "a.jsonl")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "saved") == EXPECTED
    assert read(tmp_path / "a.jsonl", names=NAMES) == EXPECTED
    assert read(tmp_path / "a.txt", conll("{n} {word} {tag}", NUMBERS), names=NAMES) == EXPECTED
    with pytest.raises(MlxMlmError, match=r"line 1: the tag 1 is a number.*--tag-names"):
        read(tmp_path / "a.jsonl")
    with pytest.raises(MlxMlmError, match="line 4: the tag 3 has no name"):
        read(tmp_path / "a.txt", names=NAMES[:3])


@pytest.mark.parametrize(
    "marked",
    [
        lambda a, b, kind: [a, b, kind],
        lambda a, b, kind: {"start": a, "end": b, "label": kind},
        lambda a, b, kind: {"start_offset": a, "end_offset": b, "labels": [kind]},
    ],
)
def test_spans_count_every_character_of_their_text(tmp_path, marked):
    text = "\ufeff  Zoe\u0308\xa0Dam \r\n(Paris)-based, antiRome"
    spans = [(text.index(part), text.index(part) + len(part), kind) for part, kind in [("Paris", "L"), ("Rome", "L")]]
    spans.append((3, 12, "P"))
    records = [{"text": "None.", "entities": []}, {"text": text, "entities": [marked(*span) for span in spans]}]
    words = ["Zoë", "Dam", "(", "Paris", ")", "-", "based", ",", "anti", "Rome"]
    expected = [(["None", "."], []), (words, [(0, 2, "P"), (3, 4, "L"), (9, 10, "L")])]
    assert read(tmp_path / "a.jsonl", jsonl(records)) == expected


def test_words_of_spaces_are_left_out_of_their_entities(tmp_path):
    record = {"tokens": ["\n", "\u200b", "New", " ", "York"], "tags": ["O", "B-L", "I-L", "I-L", "I-L"]}
    assert read(tmp_path / "a.jsonl", jsonl([record])) == [(["New", "York"], [(0, 2, "L")])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (conll().replace("I-PER", "I_PER"), 'line 2: "I_PER" is not a tag'),
        (conll().replace("I-PER", "I-"), 'line 2: "I-" is not a tag'),
        (conll().replace("#\tO\n5", "#\tX\n5"), 'line 7: "X" is not a tag'),
        (conll().replace("Dam\tI-PER", "Dam"), "line 3: this line has 1 column where the others have 2"),
        (conll("{word} {tag}").replace("Dam", "Da m"), "line 3: this line has 3 columns .*needs tabs"),
        ("Plain words.\nNo tags at all.\n", "has no column of tags"),
        (jsonl([{"tokens": ["a"], "tags": ["O"]}, {"tokens": ["a", "b"], "tags": ["O"]}]), "line 2: .* 2 words and 1"),
        (jsonl([{"tokens": ["a"], "tags": [None]}]), "line 1: a tag is missing"),
        (jsonl([{"tokens": ["a"], "kinds": ["O"]}]), "no column of tags or entities.*tokens, kinds"),
        (jsonl([{"text": "a b", "spans": [[2, 4, "X"]]}]), "line 1: the entity from 2 to 4 is not a part"),
        (jsonl([{"text": "a b", "spans": [[1, 2, "X"]]}]), "line 1: .* no visible text"),
        (jsonl([{"text": "a b", "spans": [[0, 1]]}]), r"line 1: found \[0, 1\] where an entity should be"),
        (jsonl([{"text": "a b", "spans": [{"start": 0, "end": 1, "type": "X", "text": "b"}]}]), 'is "a", not "b"'),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(MlxMlmError, match=message):
        read(tmp_path / "a.txt", content)


def test_any_run_of_tags_has_the_entities_that_seqeval_finds():
    rng = random.Random(0)
    for _ in range(200):
        kinds = ["O"] * rng.randint(1, 9) + [f"{p}-{t}" for p in rng.choice(["BI", "BIES"]) for t in ("A", "B-C")]
        tags = rng.choices(kinds, k=rng.randint(1, 25))
        assert [(span.type, span.start, span.end - 1) for span in spans_of(tags)] == get_entities(tags)


def test_windows_answer_for_every_word_once_with_context_on_both_sides(tiny_bert):
    tokenizer, rng = read_tokenizer(tiny_bert, "bert")[0], random.Random(0)
    for _ in range(300):
        length, size = rng.randint(3, 60), rng.randint(1, 200)
        firsts = np.array(sorted({0, *rng.sample(range(size), rng.randint(0, size))}))
        found = list(windows(tokenizer, Encoded(np.arange(size, dtype=np.int32), firsts), length))
        assert [each for piece, _, places in found for each in piece.ids[places]] == firsts.tolist()
        margin = (length - 2) // 8
        for piece, words, places in found:
            assert piece.ids[places].tolist() == firsts[words].tolist()
            assert len(piece.ids) == min(length, size + 2)
            assert piece.ids[1] <= max(0, firsts[words][0] - margin)
            assert piece.ids[-2] >= min(size - 1, firsts[words][-1] + margin)


TREEBANK = """Mr. Li of the U.S. does n't like X-rays , he said .
It 's O'Hara 's 1,000 or 3.5 ( in all ) ... no .
He said ' no ' , and left - for AT&T in 1999 , 2000 or so ."""
TEXT = "Mr. O'Neil's U.K. co-op (2,500.75) isn't 'far', B&Q said,no... no."


@pytest.mark.parametrize(
    ("corpus", "text", "words"),
    [
        (TREEBANK, TEXT, "Mr. O'Neil 's U.K. co-op ( 2,500.75 ) is n't ' far ' , B&Q said , no ... no ."),
        ("X - linked ( A - T ) in 3 . 5 % .", "Y-linked (B-T), 2.5%.", "Y - linked ( B - T ) , 2 . 5 % ."),
        ("Ask @ann, or #help, now.", "Tell @bob, #soon.", "Tell @bob, #soon."),
        ("l' eau d' aujourd'hui", "l'homme d'aujourd'hui", "l' homme d' aujourd'hui"),
        ("北京 大学", "去北京ab\u200bनमस्ते", "去 北 京 ab नमस्ते"),
    ],
)
def test_running_text_is_cut_as_the_training_data_was(corpus, text, words):
    splitter = Splitter.learned([line.split() for line in corpus.splitlines()])
    assert [text[start:end] for start, end in splitter(text)] == words.split()


def test_running_text_is_read_by_sentences_only_if_the_training_data_was():
    sentences = [
        "A heading",
        'He saw p.R12H in J. Smith of St. Louis, and said "No. it is E. coli."',
        "Was it one of those (in Rome)?",
        '"It was," said he. Yes.',
    ]
    text = sentences[0] + "\r\n \r\n" + "\n".join(sentences[1:])
    single = [line.split() for line in ["We all went to St . Paul for a day .", *["It was a day ."] * 4]]
    assert [
        text[words[0][0] : words[-1][1]] for words in TaggerPreprocessing.learned(single, 64).cut(text)
    ] == sentences
    assert len(TaggerPreprocessing.learned([words * 2 for words in single], 64).cut(text)) == 1
