import bz2
import csv
import gzip
import io
import json
import lzma
import random
import textwrap
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data import fields, files, formats, records
from mlx_mlm.data.files import File, Notes
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import read_texts
from tests.data.helpers import seeded, sentences

TEXTS = ["Le café est chaud, dit-il; c’est vrai.", 'She said "no more" and left.', "Señor Müller paid €5 for it."]


def table(texts, delimiter=",", name="text"):
    out = io.StringIO()
    rows = [["id", name, "label"], *([number, text, "x"] for number, text in enumerate(texts))]
    csv.writer(out, delimiter=delimiter).writerows(rows)
    return out.getvalue().replace("\r\n", "\n")


def json_lines(texts):
    return "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in texts)


FORMATS = {
    "a.txt": lambda texts: "\n".join(texts) + "\n",
    "a.md": lambda texts: "\n\n".join(texts),
    "a.jsonl": json_lines,
    "json.txt": json_lines,
    "a.json": lambda texts: json.dumps([{"Text": text} for text in texts], indent=1, ensure_ascii=False),
    "strings.json": json.dumps,
    "wrapped.json": lambda texts: json.dumps({"version": 1, "data": [{"text": text} for text in texts]}),
    "columns.json": lambda texts: json.dumps({"id": [1] * len(texts), "text": texts}),
    "a.csv": table,
    "semicolons.csv": lambda texts: table(texts, ";", " TEXT "),
    "a.tsv": lambda texts: table(texts, "\t"),
}
SAVED = {
    "clean": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cp1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "no-break spaces": lambda text: text.replace("e s", "e\xa0s").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        files, notes = [File(tmp_path / name, name)], Notes()
        texts = list(read_texts(files, ReadOptions(**options), notes))
        notes.show(files, name)
        return texts

    return read


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, way):
    suffix = {"gzip": ".gz", "bzip2": ".bz2", "xz": ".xz"}.get(way, "")
    for name, written in FORMATS.items():
        assert read(name + suffix, SAVED[way](written(TEXTS))) == TEXTS, name


def awkward(letters):
    return st.lists(st.text(letters, max_size=30).map("a{}z".format), min_size=1, max_size=12)


@seeded
@given(texts=awkward("ab ,;|\t\"'\\{}[]é漢😀\n\u2028\u2029\x85\x0b\x0c"), block=st.integers(40, 90))
def test_records_lose_and_invent_nothing_wherever_blocks_end(read, monkeypatch, texts, block):
    monkeypatch.setattr(files, "BLOCK_BYTES", block)
    for name in FORMATS.keys() - {"a.txt", "a.md"}:
        for way in ("crlf", "utf-16"):
            assert read(name, SAVED[way](FORMATS[name](texts))) == texts, name


@seeded
@given(texts=awkward('ab ,\t"é漢😀\u2028\u2029\x85\x0b\x0c\x1c'), block=st.integers(4, 40))
def test_only_real_line_ends_split_text(read, monkeypatch, texts, block):
    monkeypatch.setattr(files, "BLOCK_BYTES", block)
    for way in ("clean", "crlf", "cr", "utf-16"):
        assert read("a.txt", SAVED[way]("\n".join(texts)), split_by="line") == texts


@pytest.mark.parametrize("width", [40, 72, 120])
def test_hard_wrapped_text_is_read_by_paragraph(read, width):
    paragraphs = [" ".join(sentences(8, tag)) for tag in "abcdef"]
    wrapped = "\n\n".join(textwrap.fill(paragraph, width, subsequent_indent="  ") for paragraph in paragraphs)
    assert read("a.txt", wrapped) == paragraphs
    assert len(read("a.txt", wrapped, split_by="line")) == wrapped.count("\n") - 4
    assert read("a.txt", wrapped, split_by="file") == [wrapped]


@pytest.mark.parametrize(
    "lines",
    [
        sentences(200),
        [line.rstrip(".") for line in sentences(200)],
        [f"the patient number {n} was given a dose of the usual medicine" for n in range(200)],
        ["[1] A reference, in brackets.", "{not json}"],
        ['["Hello," he said.]', "Text, and more"],
    ],
)
def test_other_text_is_read_by_line(read, lines):
    assert read("a.txt", "\n".join(lines)) == lines


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "Export of May,,\nby: me\n\nid,Text,n\n1,cat,2\n,,\nid,Text,n\n2,dog,3,\n", ["cat", "dog"]),
        ("a.csv", "Notes\n\nid;body\n1;the cat, it sat\n2;a dog, it ran\n", ["the cat, it sat", "a dog, it ran"]),
        ("a.csv", "sep=|\nid|text\n1|a,b;c\n", ["a,b;c"]),
        ("a.csv", ',text\n0, "a, b" \n1,"c\nd"\n', ["a, b", "c\nd"]),
        ("a.csv", 'text\na, b\n"c, d"\n"e" f\n', ["a, b", "c, d", '"e" f']),
        ("a.csv", "id,kind,body\n1,text,the cat sat\n2,text,a dog ran\n", ["the cat sat", "a dog ran"]),
        (
            "a.csv",
            "what a film,pos\nnot my thing,neg\nsee it twice,pos\n",
            ["what a film", "not my thing", "see it twice"],
        ),
        ("a.csv", "The cat sat down.\nIt was, I think, tired.\n", ["The cat sat down.", "It was, I think, tired."]),
        ("a.tsv", 'id\ttext\n1\t"Hi," he said\n2\t"open\n3\tshut"\n', ['"Hi," he said', '"open', 'shut"']),
        ("a.csv", table(["x" * 200_000 + ","]), ["x" * 200_000 + ","]),
        ("a.jsonl", '// dump\n{"id": "a", "doc": {"body": "the cat sat"}}\n', ["the cat sat"]),
        ("a.jsonl", '{"text": "a"}\n\ufeff{"TEXT": 42}\n{"text": ["b", "c"]}', ["a", "42", "b c"]),
        ("a.jsonl", '{"text": "\\u001b[32ma\\u0000b \\ud83d"}', ["a b \ufffd"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_untidy_records_give_their_text(read, name, content, expected):
    assert read(name, content) == expected


def test_the_text_field_is_a_name_a_path_or_a_number(read):
    assert read("a.csv", "text,Long Body\na,b\n", text_field="long_body") == ["b"]
    assert read("a.csv", "One is here.,Two is here.,2.5\n", text_field="2") == ["Two is here."]
    assert read("a.jsonl", '{"text": "a", "b": {"c": "d"}}', text_field="b.c") == ["d"]


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.csv", "id,text\n1,cat\n", {"format": "text"}, ["id,text", "1,cat"]),
        ("a.json", "{a\n", {"format": "text"}, ["{a"]),
        ("a.txt", "id,body\n1,cat\n", {"format": "csv"}, ["cat"]),
        ("a.txt", '"cat"\n"dog"\n', {"format": "jsonl"}, ["cat", "dog"]),
        ("a.csv", "1\ta, b\n2\tc, d\n", {"format": "tsv"}, ["a, b", "c, d"]),
        ("a.txt", "id^text\n1^a,b\n", {"delimiter": "^"}, ["a,b"]),
        ("a.csv", "It is, I think.\nIt was, I know.\n", {"delimiter": "none"}, ["It is, I think.", "It was, I know."]),
        ("a.csv", "text\nkettle\n", {"header": False}, ["text", "kettle"]),
        ("a.csv", "What did you think of it?\nfine\n", {"header": True}, ["fine"]),
    ],
)
def test_flags_override_what_would_be_detected(read, name, content, options, expected):
    assert read(name, content, **options) == expected


@pytest.mark.parametrize("options", [{"delimiter": "::"}, {"delimiter": '"'}, {"format": "json", "header": True}])
def test_table_flags_that_cannot_work_are_refused(options):
    with pytest.raises(MlxMlmError, match="--delimiter"):
        ReadOptions(**options)


def test_skipped_rows_are_counted_with_their_lines(read, caplog):
    assert read("a.csv", 'Title\nid,text\n1,"a\nb"\n2,\n3\n') == ["a\nb"]
    assert "above the header: 1 (line 1)" in caplog.text
    assert "no text: 2 (line 5, line 6)" in caplog.text


@pytest.mark.parametrize(("encoding", "announced"), [("cp1252", True), ("utf-8", False)])
@pytest.mark.parametrize("plain_lines", [40_000, 100_000], ids=["late in the first block", "in a later block"])
def test_the_encoding_is_detected_late_in_a_file(read, caplog, encoding, announced, plain_lines):
    content = ("some plain words\n" * plain_lines + "\n".join(TEXTS)).encode(encoding)
    assert read("a.txt", content, split_by="line")[plain_lines:] == TEXTS
    assert ("Windows-1252" in caplog.text) == announced


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, мир", "cp1251"),
        ("日本語の文章です", "shift-jis"),
        ("un café très chaud", "mac-roman"),
        ("Bugün hava çok güzel, dışarı çıkıp yürüyüş yapacağız.", "cp1254"),
        ("Včera večer jsme šli do města a koupili čerstvý chléb a tři housky.", "cp1250"),
    ],
)
def test_another_encoding_is_detected_and_printed_and_the_option_overrides(read, caplog, text, encoding):
    content = f"plain\n{text}\n".encode(encoding)
    assert read("a.txt", content, encoding=encoding) == ["plain", text]
    assert "--encoding" not in caplog.text
    assert read("a.txt", content) == ["plain", text]
    assert "--encoding overrides" in caplog.text
    with pytest.raises(MlxMlmError, match=r"a\.txt, line 2: .*--encoding"):
        read("a.txt", content, encoding="utf-8")


@pytest.mark.parametrize("text", ["BMI rose.", "BMI rose in Zürich.", "MZ twins differ."])
def test_text_that_starts_like_an_image_or_a_program_is_text(read, text):
    assert read("a.txt", text) == [text]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "né\nok\n".encode() + b"caf\xe9\n", "line 3: this is not UTF-8"),
        ("a.txt", random.Random(0).randbytes(5000), "binary"),
        ("a.txt", bytes(5000), "binary"),
        ("a.zip", b"PK\x03\x04...", "Office document"),
        ("a.docx", b"PK\x03\x04...", "damaged or cut short"),
        ("a.txt.gz", gzip.compress(b"cat\n" * 99, mtime=0)[:-9], "cut short"),
        ("a.parquet", b"cat", "not Parquet"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n', "line 3: .*not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "cut short"),
        ("a.jsonl", '{"text": "a"}\n{"text": {"b": 1}}', "line 2: found an object"),
        ("a.jsonl", '{"text": "a", "b": ' + "[" * 100 + "]" * 100 + "}", "limit of 100 levels"),
        ("a.json", "[" * 200_000, "limit of 100 levels"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3: this row has 3 cells"),
        ("a.csv", "one, two, three;four\nfive, six, seven;eight\n", "separated by ',' or ';'.* --delimiter"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: a quoted cell"),
        ("a.csv", "id,title,body\n1,on a mat,the cat sat on it\n", "are id, title, body. .* --text-field body"),
        ("a.jsonl", '{"\\u001b[2J": "a b c", "b": "a b c"}', r"are \\x1b\[2J, b"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_refused_with_place_and_cause(read, name, content, message):
    with pytest.raises(MlxMlmError, match=f"^{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.jsonl", "a.json", "a.csv"])
def test_the_record_limit_is_on_one_record_not_on_the_file(read, monkeypatch, name):
    monkeypatch.setattr(files, "BLOCK_BYTES", 64)
    for module in (fields, files, formats, records):
        monkeypatch.setattr(module, "RECORD_CHARACTERS", 500)
    assert len(read(name, FORMATS[name](["x" * 400] * 9))) == 9
    with pytest.raises(MlxMlmError, match="limit of 500 characters"):
        read(name, FORMATS[name](["x" * 900]))


def test_a_file_that_expands_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(files, "EXPANSION_EXEMPT_BYTES", 1000)
    assert len(read("a.gz", gzip.compress("\n".join(sentences(500)).encode()))) == 500
    with pytest.raises(MlxMlmError, match="more than 200 times"):
        read("a.gz", gzip.compress(b"cat\n" * 500_000))


def test_parquet_and_arrow_are_read_in_order(read, tmp_path):
    import pyarrow.feather
    import pyarrow.parquet

    columns = pyarrow.table({"id": range(601), "body": [*sentences(600), None]})
    pyarrow.parquet.write_table(columns, tmp_path / "p", row_group_size=250)
    pyarrow.feather.write_feather(columns, tmp_path / "f")
    for name, source in (("a.parquet", "p"), ("unnamed", "p"), ("a.arrow", "f")):
        assert read(name, (tmp_path / source).read_bytes()) == sentences(600)


@pytest.mark.parametrize("name", ["utf-9", "rot13"])
def test_an_unknown_encoding_is_refused_before_anything_is_read(name):
    with pytest.raises(MlxMlmError, match="--encoding cannot be"):
        ReadOptions(encoding=name)
