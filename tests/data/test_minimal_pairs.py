import gzip
import json
import zipfile

import pytest

from mlx_mlm import MlxMlmError
from mlx_mlm.data.minimal_pairs import read_pairs

# Short enough to pass for a header, and with a comma in each text.
PAIRS = [("Yes, cats sleep", "Yes, cats sleeps"), ("Zoë left.", "Zoë leave.")]
TABS = "Yes, cats sleep\tYes, cats sleeps\nZoë left.\tZoë leave.\n"
COMMAS = '"Yes, cats sleep","Yes, cats sleeps"\nZoë left.,Zoë leave.\n'
BLIMP = "".join(
    json.dumps({"sentence_bad": bad, "sentence_good": good, "field": "syntax", "UID": "agreement", "pairID": "0"})
    + "\n"
    for good, bad in PAIRS
)
FORMS = {
    "tabs.tsv": TABS,
    "tabs.txt": TABS,
    "commas.csv": COMMAS,
    "no-suffix": COMMAS,
    "semicolons.csv": TABS.replace("\t", ";"),
    "declared.csv": "sep=;\n" + TABS.replace("\t", ";"),
    "windows.csv": ("\ufeff" + COMMAS.replace("\n", "\r\n\r\n")),
    "trailing.csv": COMMAS.replace("\n", ",,\n"),
    "utf-16.txt": TABS.encode("utf-16"),
    "cp1252.tsv": TABS.encode("cp1252"),
    "any-header.tsv": "sentence1\tsentence2\n" + TABS,
    "spaced-header.csv": "Sentence A,Sentence B\n" + COMMAS,
    "titled.csv": "My pairs\n\ngood,bad\n" + COMMAS,
    "reordered.tsv": "id\tBad\tGood\n" + "".join(f"{n}\t{bad}\t{good}\n" for n, (good, bad) in enumerate(PAIRS)),
    "worse-first.tsv": "Ungrammatical sentence\tGrammatical sentence\n" + "".join(f"{b}\t{a}\n" for a, b in PAIRS),
    "rated.csv": "good_text,bad_text,good,bad\n" + COMMAS.replace("\n", ",5,1\n"),
    "fenced.csv": f"```csv\n{COMMAS}```\n",
    "fenced-header.csv": f"```csv\ngood,bad\n{COMMAS}```\n",
    "coloured.tsv": TABS.replace("Zoë ", "\x1b[32mZoe\u0308\x1b[0m\xa0"),
    "blimp.jsonl": BLIMP,
    "blimp.jsonl.gz": gzip.compress(BLIMP.encode()),
    "lists.json": json.dumps(PAIRS),
    "two-keys.json": json.dumps([{"x": good, "y": bad} for good, bad in PAIRS]),
}


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [str(folder / name)]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_pairs(tmp_path, name):
    assert [pair[:2] for pair in read_pairs(written(tmp_path, name, FORMS[name]))] == PAIRS


@pytest.mark.parametrize("rows", [["cats\tcat"], ["cats\tcat", "dogs\tdog"], ["Go.\tGoes.", "It is.\tIt are."]])
def test_a_first_row_of_single_words_can_be_a_pair(tmp_path, rows):
    found = read_pairs(written(tmp_path, "words.tsv", "\n".join(rows)))
    assert ["\t".join(pair[:2]) for pair in found] == rows


def test_crows_pairs_keeps_its_direction_and_bias_type(tmp_path):
    content = (
        ",sent_more,sent_less,stereo_antistereo,bias_type,annotations\n"
        '0,"He said, ""no"".","She said, ""no"".",stereo,gender,"[[\'gender\'], []]"\n'
        '1,"The old\nwon.",The young won.,antistereo,age,[]\n'
    )
    (path,) = written(tmp_path, "crows.csv", content)
    assert read_pairs([path]) == [
        ('He said, "no".', 'She said, "no".', f"{path}, line 2", "gender", False),
        ("The old\nwon.", "The young won.", f"{path}, line 3", "age", True),
    ]


def test_a_zip_reads_like_its_folder(tmp_path):
    members = {"data/b.jsonl": BLIMP.replace("agreement", "island"), "data/a.jsonl": BLIMP, "data/.DS_Store": "\0\1"}
    with zipfile.ZipFile(tmp_path / "BLiMP.zip", "w") as archive:
        for name, content in (members | {"__MACOSX/data/._a.jsonl": "\0\5\26"}).items():
            archive.writestr(name, content)
        archive.extractall(tmp_path)
    for source in ("BLiMP.zip", "data"):
        found = [(*pair[:2], pair.group) for pair in read_pairs([str(tmp_path / source)])]
        assert found == [(*pair, group) for group in ("agreement", "island") for pair in PAIRS]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "", "no pairs in"),
        ("a.jsonl", "", "no pairs in"),
        ("a.csv", "good,bad\n", "no pairs in"),
        ("a.tsv", TABS + "Alone.\n", "line 3: one of the two texts is missing"),
        ("a.txt", "One text.\nAnother.\n", "line 1: one of the two texts is missing"),
        ("a.csv", COMMAS + "No, sir.,No sir.\n", "line 3: this row has 3 cells"),
        ("a.csv", "id,x,y\n1,It is.,It are.\n", "good and bad"),
        ("a.jsonl", BLIMP + '{"sentence_good": "x", "sentence_bad": null}', "line 3: one of the two"),
        ("a.jsonl", '{"id": 1, "x": "a", "y": "b"}', r"columns \(id, x, y\)"),
        ("a.json", '["a", "b"]', "line 1: this is not a pair"),
        ("a.zip", "PK", "Cannot unpack"),
    ],
    ids=range(11),
)
def test_a_fault_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(MlxMlmError, match=message):
        read_pairs(written(tmp_path, name, content))
