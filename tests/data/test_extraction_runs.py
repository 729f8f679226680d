"""Documents in commands: the worker processes, the cache, the missing extra, and what is never fetched."""

import base64
import json
import random
import socket
import stat
import subprocess
import sys

import pytest

from mlx_mlm import MlxMlmError
from mlx_mlm.data.corpus import load_documents
from mlx_mlm.data.extraction import pool
from mlx_mlm.data.files import Notes
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import read_texts
from mlx_mlm.data.sources import open_source
from tests.data.helpers import sentences, texts_of, write
from tests.support.documents import docx, lines, mail, paragraph, pdf


@pytest.fixture(autouse=True)
def _one_worker(monkeypatch):
    monkeypatch.setattr(pool, "cores", lambda: 1)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "d").mkdir()
    return tmp_path / "d"


def read(path, **options):
    notes = Notes()
    with open_source(str(path)) as source:
        texts = list(read_texts(source.files, ReadOptions(**options), notes))
        notes.show(source.files, source.name)
    return texts


def test_without_the_extra_documents_wait_and_are_read_once_it_is_installed(folder, tokenizer, caplog, monkeypatch):
    (folder / "a.pdf").write_bytes(pdf([lines(["the cat"])]))
    (folder / "b.eml").write_bytes(mail("the dog", attachment=bytes(5000)))
    write(folder / "c.html", ["<p>a mat</p>"])
    write(folder / "d.txt", ["ran home"])
    with monkeypatch.context() as patch:
        for library in ("lxml", "pypdfium2", "striprtf"):
            patch.setitem(sys.modules, library, None)
        assert texts_of(load_documents([str(folder)], tokenizer, ReadOptions()), tokenizer) == ["ran home"]
        [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
        assert "3 files" in warning and warning.endswith("pip install 'mlx-mlm[documents]'")
        with pytest.raises(MlxMlmError, match=r"a\.pdf .* pip install 'mlx-mlm\[documents\]'"):
            read(folder / "a.pdf")
        assert read(folder / "c.html", format="text") == ["<p>a mat</p>"]
    documents = load_documents([str(folder)], tokenizer, ReadOptions())
    assert texts_of(documents, tokenizer) == ["the cat", "the dog", "a mat", "ran home"]


def test_text_is_cached_by_content_privately_and_made_again_if_damaged(folder, stores, monkeypatch):
    write(folder / "a.xml", ["<p>one</p>"])
    write(folder / "b.xml", ["<p>two</p>"])
    assert read(folder) == ["one", "two"]
    cache = stores.parent / "documents"
    entries = sorted(cache.glob("*.gz"))
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache, *entries)] == [0o700, 0o600, 0o600]

    (folder / "a.xml").rename(folder / "c.xml")
    with monkeypatch.context() as patch:
        patch.delattr(subprocess, "Popen")
        assert read(folder) == ["two", "one"]

    for entry in entries:
        data = bytearray(entry.read_bytes())
        data[-12] ^= 1
        entry.write_bytes(data)
    write(folder / "b.xml", ["<p>six</p>"])
    assert read(folder) == ["six", "one"]


FAULTY_LIBRARY = """
import os, time
def remove_pict_groups(text): return text
def rtf_to_text(text, *_):
    print("noise")
    if "crash" in text: os.abort()
    while "hang" in text: pass
    if "grow" in text:
        held = b"x" * 60_000_000
        time.sleep(30)
    return "fine"
"""


def test_a_file_that_crashes_hangs_or_exhausts_its_library_is_skipped(folder, stores, tmp_path, monkeypatch, caplog):
    write(tmp_path / "library/striprtf/__init__.py", [])
    write(tmp_path / "library/striprtf/striprtf.py", [FAULTY_LIBRARY])
    monkeypatch.syspath_prepend(tmp_path / "library")
    monkeypatch.setattr(pool, "SECONDS", 0.5)
    monkeypatch.setattr(pool, "MEMORY", 30_000_000)
    for name in ("crash", "grow", "hang", "sound"):
        write(folder / f"{name}.rtf", [rf"{{\rtf1 {name}}}"])
    assert read(folder) == ["fine"]
    for name, cause in (("crash", "crashed"), ("grow", "too much memory"), ("hang", "too slow")):
        assert any(f"{name}.rtf" in message and cause in message for message in caplog.messages)
    assert len(list((stores.parent / "documents").glob("[!.]*"))) == 1


def test_no_entity_or_link_is_fetched(folder, tmp_path):
    secret = write(tmp_path / "secret.txt", ["SECRET"])
    definitions = write(tmp_path / "outside.dtd", ['<!ENTITY far "SECRET">'])
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/x"
        entities = f'<!ENTITY near SYSTEM "file://{secret}"><!ENTITY web SYSTEM "{address}">'
        write(folder / "a.xml", [f'<!DOCTYPE p SYSTEM "{definitions}" [{entities}]><p>a&near;&web;&far;</p>'])
        write(
            folder / "b.xml",
            [f'<!DOCTYPE p SYSTEM "{address}" [<!ENTITY % d SYSTEM "{definitions}">%d;]><p>b&far;</p>'],
        )
        (folder / "c.docx").write_bytes(docx(paragraph("c&near;&web;"), f"<!DOCTYPE d [{entities}]>"))
        write(folder / "d.html", [f'<p>d<img src="{address}"><iframe src="file://{secret}"></iframe>'])
        include = f'<include xmlns="http://www.w3.org/2001/XInclude" parse="text" href="{secret}"/>'
        write(folder / "e.xml", [f"<p>e{include}</p>"])
        assert read(folder) == list("abcde")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_script_with_no_main_guard_runs_once_and_no_module_of_the_working_folder_is_imported(folder, tmp_path):
    for name in "ab":
        write(folder / f"{name}.html", [f"<p>{name}"])
    write(tmp_path / "json.py", ["raise SystemExit('imported')"])
    script = [
        "from mlx_mlm.data import files, options, records, sources",
        "with sources.open_source('d') as source:",
        "    print(list(records.read_texts(source.files, options.ReadOptions(), files.Notes())))",
    ]
    command = [sys.executable, write(tmp_path / "scripts/read.py", script)]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout == "['a', 'b']\n"


RANDOM = random.Random(0)
NUMBERS = [[round(RANDOM.uniform(0, 99), 3) for _ in range(8)] for _ in range(300)]
NOT_LANGUAGE = [
    ("base64 or hex", base64.encodebytes(RANDOM.randbytes(9000)).decode()),
    ("base64 or hex", RANDOM.randbytes(6000).hex()),
    ("base64 or hex", RANDOM.randbytes(4000).hex(" ")),
    ("code", "function(e,t){var n=e.length;for(;n--;)if(t[n]===e[n])return!0;return null};" * 150),
    ("code", "x " + json.dumps([{"id": n, "tags": ["a"], "at": {"x": n}} for n in range(400)], separators=(",", ":"))),
    ("markup", 'x <div class="row"><span id="a">Tea</span><a href="/b">more</a></div>\n' * 200),
    ("tables of numbers", "\n".join("  ".join(map(str, row)) for row in NUMBERS)),
]
LANGUAGE = [
    "患者于2021年3月入院，主诉胸痛3天，血压140/90，既往有高血压病史十余年。\n",
    "ผู้ป่วยมีอาการไข้สูง39องศาและไอติดต่อกันเป็นเวลา3วันก่อนมาโรงพยาบาล",
    "BP 128/76, HR 72, T 36.8; Na 139, K 4.1, Cl 102, HCO3 24 (22-28), Cr=0.9; WBC 7.2 [**2101-10-20**] 14:30\n",
    "The rate fell (OR=0.52; 95% CI 0.31-0.88; p<0.001; n=1,204) in rs12345678 carriers.\n",
    "the <unk> of <unk> , <unk> and <unk> @-@ <unk>\n",
    "Die Rindfleischetikettierungsüberwachungsaufgabenübertragung ist erledigt.\n",
]


@pytest.mark.parametrize(("kind", "text"), NOT_LANGUAGE, ids=[kind for kind, _ in NOT_LANGUAGE])
def test_a_large_share_that_is_not_language_gets_a_warning(folder, caplog, kind, text):
    prose = "\n".join(sentences(300))
    write(folder / "a.txt", [prose])
    write(folder / "b.txt", [text])
    read(folder, format="text")
    [warning] = [message for message in caplog.messages if "not language" in message]
    assert f"({kind})" in warning and "b.txt" in warning and "a.txt" not in warning
    share = int(warning.partition("about ")[2].partition("%")[0])
    assert share == pytest.approx(100 * len(text) / (len(text) + len(prose)), abs=4)


@pytest.mark.parametrize("text", LANGUAGE, ids=range(len(LANGUAGE)))
def test_language_gets_no_such_warning(folder, caplog, text):
    write(folder / "a.txt", [text * 200])
    assert read(folder, format="text") and "not language" not in caplog.text
