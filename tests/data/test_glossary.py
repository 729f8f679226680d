import pytest

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.glossary import read_glossary

TERMS = ("Ménière's disease", "ataxia", "type 2 diabetes")
LINES = "\n".join(TERMS) + "\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("g.txt", LINES.encode("utf-16")),
        ("g.txt", LINES.replace("\n", "\r\n").encode("cp1252")),
        ("g.txt", "\ufeff# Mine\n\ntype  2\xa0diabetes\t\nataxia,\n ataxia\nMe\u0301nie\u0300re's disease"),
        ("g.md", "## Terms\n- type 2 diabetes\n* ataxia\n3. Ménière's disease\n"),
        ("g.md", "```text\n**type 2 diabetes**\n<b>ataxia</b>&nbsp;\n\x1b[32mMénière's disease\x1b[0m\n```\n"),
        ("g.csv", "sep=,\n" + LINES),
        ("g.txt", "Term\n" + LINES),
        ("g.csv", 'ataxia,\n"type 2 diabetes",\nMénière\'s disease,\n'),
        ("g.csv", "My glossary\n\nid;Term;Meaning\n" + "".join(f"{n};{t};An illness.\n" for n, t in enumerate(TERMS))),
        ("g.json", '["ataxia", "type 2 diabetes", {"term": "Ménière\'s disease"}]'),
    ],
)
def test_a_glossary_reads_the_same_however_it_was_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert read_glossary(tmp_path / name) == TERMS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("g.txt", None, "no glossary file"),
        ("g.txt", "\n# nothing\n", "holds no terms"),
        ("g.txt", "ataxia\n" + "word " * 50, "line 2: a term must be valid text of up to 200"),
        ("g.csv", "name,meaning\nataxia,An illness.\n", "line 1: this line has several columns"),
        ("g.csv", 'ataxia\n"type 2\ndiabetes"\n', "line 2: a quote does not close"),
        ("g.json", '[{"name": "ataxia"}]', 'there is no "term"'),
        ("g.json", '[{"term": 5}]', "must be text"),
    ],
)
def test_what_is_no_glossary_is_refused(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_text(content)
    with pytest.raises(MlxMlmError, match=message):
        read_glossary(tmp_path / name)
