"""What each format's reader gives. All files are in one folder, which is extracted once."""

import base64
import gzip
import logging
import random

import pytest

from mlx_mlm.data.files import Notes
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.passages import read_passages
from mlx_mlm.data.sources import open_source
from tests.data.helpers import empty_cache
from tests.support.documents import (
    PICTURE,
    archive,
    docx,
    epub,
    line,
    lines,
    mail,
    paragraph,
    pdf,
    pptx,
    run,
    shape,
)

NOISE = random.Random(0).randbytes(3000)
ENCODED = base64.encodebytes(NOISE).decode()
LEFT = ["The left column opens the story of", "a ship that sailed from the harbour", "at dawn and was seen again by"]
RIGHT = ["nobody until the following spring,", "when it came back with a cargo of", "tea and a new captain."]
TITLE = line("A title that is wide enough to cross both of the columns below", 72, 730, 15)
COLUMNS = ["A title that is wide enough to cross both of the columns below", " ".join(LEFT + RIGHT)]
RAGGED = [
    "We moved home when summer came, and many weeks went",
    "by. It is a small flat, but we all like our life there in",
    "Paris.",
]
BODIES = ["Rain fell on the first day.", "Snow came on the second.", "Then the sun returned."]


def report_page(number, *body):
    margins = [line("Annual report of the ward", 72, 750, 9), line(f"Page {number} of 3", 280, 40, 9)]
    return [*margins, *body]


def row(*cells):
    return f"<w:tr>{''.join(f'<w:tc>{cell}</w:tc>' for cell in cells)}</w:tr>"


TEXT_BOX = f"<w:txbxContent>{paragraph('In a box.')}</w:txbxContent>"
MESSAGE = mail(
    "Réunion", "See you at the well-\nknown café,\nat ten.\n\nBye\n> Are you coming?\n", "<p>See you</p>", NOISE
)
MESSAGE_TEXTS = ["Réunion", "See you at the well-known café, at ten.", "Bye", "Are you coming?"]
SEPARATOR = b"From ward@example.org Mon Jan  5 10:00:00 2026\n"

READ = {
    "report.pdf": (
        pdf(
            [
                report_page(
                    1,
                    *lines(
                        [
                            "The long-term plan was \x01nally agreed, although it had ba\x03ed the whole depart-",
                            "ment for a year. Nobody on the board had expected that the costs of the long-",
                            "term care of patients would rise so quickly, in the wake of the spread of COVID-",
                            "19 in the region.",
                            "",
                            "A second paragraph begins near the foot of this page, and it has far more to",
                            "say than there is room for, so that the rest of the sentence must be printed on",
                        ]
                    ),
                    line("1 A footnote in small type.", 72, 110, 8),
                ),
                report_page(2, *lines(["the next page."])),
                report_page(3, *lines(["The end."])),
            ]
        ),
        [
            "The long-term plan was finally agreed, although it had baffled the whole department for a year. Nobody on "
            "the board had expected that the costs of the long-term care of patients would rise so quickly, in the "
            "wake of the spread of COVID-19 in the region.",
            "A second paragraph begins near the foot of this page, and it has far more to say than there is room for, "
            "so that the rest of the sentence must be printed on the next page.",
            "1 A footnote in small type.",
            "The end.",
        ],
    ),
    "columns.pdf": (pdf([[TITLE, *lines(LEFT), *lines(RIGHT, 270)]]), COLUMNS),
    "columns-backwards.pdf": (pdf([[*lines(RIGHT, 270), *lines(LEFT), TITLE]]), COLUMNS),
    "columns-by-row.pdf": (
        pdf([[TITLE, *(each for pair in zip(lines(LEFT), lines(RIGHT, 270), strict=True) for each in pair)]]),
        COLUMNS,
    ),
    "sideways.pdf": (pdf([[b"0 1 -1 0 792 0 cm", *lines([*LEFT, *RIGHT], y=500)]]), COLUMNS[1:]),
    "table.pdf": (
        pdf([[line(*cell) for cell in [("Na", 72, 700), ("140", 200, 700), ("K", 72, 686), ("4.1", 200, 686)]]]),
        ["Na 140", "K 4.1"],
    ),
    "printout.pdf": (
        pdf([lines(["Ward report", body, f"Page {number} of 3"]) for number, body in enumerate(BODIES, 1)]),
        BODIES,
    ),
    "compounds.pdf": (
        pdf([lines(["It is a well-", "known cure for self-", "ish moods."])]),
        ["It is a well-known cure for selfish moods."],
    ),
    "ragged.pdf": (pdf([lines(RAGGED)]), [" ".join(RAGGED)]),
    "one-line.pdf": (pdf([[line("Approved.", 72, 760), line("1", 300, 40)]]), ["Approved."]),
    "numbered.pdf": (
        pdf([[line(f"Patient {n} went home today.", 72, 720), line(f"- {n + 6} -", 300, 60)] for n in (1, 2, 3)]),
        [f"Patient {n} went home today." for n in (1, 2, 3)],
    ),
    "same-pages.pdf": (pdf([report_page(n, *lines(BODIES[:1])) for n in (1, 2, 3)]), BODIES[:1] * 3),
    "high.pdf": (
        pdf([[line(f"This is page {n} of my story.", 72, 760)] for n in (1, 2)]),
        ["This is page 1 of my story.", "This is page 2 of my story."],
    ),
    "high-copies.pdf": (pdf([lines([*LEFT[:2], "at dawn."], y=760)] * 2), [" ".join([*LEFT[:2], "at dawn."])] * 2),
    "high-single.pdf": (pdf([[line("No remarks", 72, 760)]] * 2), ["No remarks"] * 2),
    "headings.pdf": (
        pdf([[line(f"Chapter {n}", 72, 720, 18), *lines([body], y=680)] for n, body in enumerate(BODIES, 1)]),
        [text for n, body in enumerate(BODIES, 1) for text in (f"Chapter {n}", body)],
    ),
    "sections.pdf": (
        pdf([[line(b[:4], 72, 720), line(str(n), 520, 720), *lines([b], y=680)] for n, b in enumerate(BODIES, 1211)]),
        BODIES,
    ),
    "tagged.pdf": (
        pdf(
            [
                [
                    b"/Artifact<</Type/Pagination/Subtype/Header>>BDC",
                    line("Letterhead", 72, 750),
                    b"EMC",
                    *lines(BODIES[:1]),
                ]
            ]
        ),
        BODIES[:1],
    ),
    "watermark.pdf": (
        pdf([[*lines([body]), b".7 .7 -.7 .7 200 300 cm", line("DRAFT", 0, 0, 40)] for body in BODIES]),
        BODIES,
    ),
    "half-scanned.pdf": (pdf([[PICTURE], lines(BODIES[:1])]), BODIES[:1]),
    "packed.pdf.gz": (gzip.compress(pdf([lines(BODIES[:1])])), BODIES[:1]),
    "pdf-with-no-suffix": (pdf([lines(BODIES[1:2])]), BODIES[1:2]),
    "letter.docx": (
        docx(
            f"<w:p>{run('The dose is ')}<w:del><w:r><w:delText>ten</w:delText></w:r></w:del><w:ins>{run('fi')}</w:ins>"
            f"{run('ve')}<w:r><w:rPr><w:vanish/></w:rPr><w:t>hidden</w:t></w:r><w:moveFrom>{run('moved')}</w:moveFrom>"
            f"<w:r><mc:AlternateContent><mc:Choice>{TEXT_BOX}</mc:Choice><mc:Fallback>{TEXT_BOX}</mc:Fallback>"
            f"</mc:AlternateContent><w:instrText>PAGE</w:instrText><w:br/></w:r>\n  {run('a day.')}</w:p>"
            f"<w:tbl>{row(paragraph('Drug'), paragraph('Dose'))}{row(paragraph('One.') + paragraph('Two.'))}</w:tbl>",
            header=paragraph("Letterhead"),
            footer=paragraph("Page 1"),
            footnotes=paragraph("With food."),
        ),
        ["The dose is five a day.", "Drug Dose", "One.", "Two.", "In a box.", "With food."],
    ),
    "renamed.doc": (docx(paragraph("Really a docx.")), ["Really a docx."]),
    "talk.pptx": (
        pptx([shape("Body") + shape("Title", "title") + shape("1", "sldNum"), shape("Last")], shape("Say this")),
        ["Title", "Body", "Say this", "Last"],
    ),
    "essay.odt": (
        archive({"content.xml": "<d><body><p>A<s/>b<note><note-body><p>C</p></note-body></note>.</p></body></d>"}),
        ["A b.", "C"],
    ),
    "page.html": (
        "<!doctype html><title>Site</title><style>p{}</style><header><a href=/>Home</a> Welcome</header><nav>Go</nav>"
        "<div class=sidebar>Popular</div><ul><li><a href=a>About</a><li><a href=b>Contact</a></ul>"
        "<article><header><h1>Tea</h1></header><p>Caf&eacute; au <b>l</b>ait<sup><a href=#1>[1]</a></sup> is\n good."
        f"<script>alert(1)</script><p hidden>No<p>中文\n换行"
        f"<img src='data:image/png;base64,{ENCODED}'><pre>{ENCODED}</pre>"
        "<table><tr><td>a<td>b</table></article><footer>Copyright</footer>",
        ["Tea", "Café au lait is good.", "中文换行", "a b"],
    ),
    "wrapped.html": (
        "<div class=menu><p>Soup of the day, with bread.<br><br>Fish.</div></html><p>After the end.",
        ["Soup of the day, with bread.", "Fish.", "After the end."],
    ),
    "russian.htm": ('<meta charset="windows-1251"><p>Привет, мир'.encode("cp1251"), ["Привет, мир"]),
    "late-accent.html": (f"<script>{'a = 1; ' * 40000}</script><p>Déjà vu à Orléans", ["Déjà vu à Orléans"]),
    "utf16.html": ("<p>Grüße aus Köln".encode("utf-16"), ["Grüße aus Köln"]),
    "page.php": ("<!DOCTYPE html><p>Known by its start.", ["Known by its start."]),
    "paper.nxml": (
        '<!DOCTYPE article SYSTEM "JATS.dtd"><article><front><journal-meta><issn>X</issn></journal-meta><article-meta>'
        "<title-group><article-title>On <italic>E. coli</italic></article-title></title-group><aff>Institute</aff>"
        '<abstract><p>It grows&nbsp;fast [<xref ref-type="bibr">1</xref>,<xref ref-type="bibr">2</xref>].</p>'
        "</abstract></article-meta></front><body><sec><label>1.</label><title>Methods</title>"
        '<p><xref ref-type="bibr">Lee (2001)</xref> used H<sub>2</sub>O<inline-formula><tex-math>\\usepackage{x}'
        "</tex-math></inline-formula>.</p></sec></body><back><ref-list><ref>Lee</ref></ref-list></back></article>",
        ["On E. coli", "It grows fast.", "Methods", "Lee (2001) used H2O."],
    ),
    "pubmed.xml": (
        "<PubmedArticleSet><PubmedArticle><PMID>1</PMID><Country>Peru</Country><ArticleTitle>A <i>b</i></ArticleTitle>"
        "<Abstract><AbstractText>First.</AbstractText><AbstractText>Second.</AbstractText></Abstract>"
        "</PubmedArticle></PubmedArticleSet>",
        ["A b", "First.", "Second."],
    ),
    "records.xml": (
        '\n<?xml version="1.0" encoding="latin1"?><!DOCTYPE a [<!ENTITY who "Zoé">]><a><r><id>17</id>'
        f"<n>Ask &who; <em>to</em>day</n><file>{ENCODED}</file><d><![CDATA[<p>One</p><p>Two</p>]]></d></r></a>".encode(
            "latin1"
        ),
        ["Ask Zoé today", "One", "Two"],
    ),
    "many.xml": (
        "<a>" + "".join(f"<r {'pad' * 300}='1'><t>Record {n}</t></r>\n" for n in range(2500)) + "</a>",
        [f"Record {n}" for n in range(2500)],
    ),
    "book.epub": (
        epub(['<p>Once up<span epub:type="pagebreak">12</span>on a time.</p>', "<p>Après.</p>"], "book/font.otf"),
        ["Once upon a time.", "Après."],
    ),
    "memo.rtf": (
        r"{\rtf1\ansi\ansicpg1251{\fonttbl{\f0 Arial;}}{\header Top}\'c4\'e0{\deleted  no}{\footnote Below.} "
        r'{\field{\*\fldinst{HYPERLINK "http://example.org"}}{\fldrslt{\ul here}}}\line \u-10179?\u-8704?\par '
        r"a\cell b\cell\row{\pict " + NOISE.hex() + "}}",
        ["Да here 😀", "a b", "Below."],
    ),
    "rich.doc": (r"{\rtf1 Really RTF.}", ["Really RTF."]),
    "message.eml": (MESSAGE, MESSAGE_TEXTS),
    "windows.eml": (MESSAGE.replace(b"\n", b"\r\n"), MESSAGE_TEXTS),
    "apple.emlx": (b"%d  \n%s<plist><key>flags</key></plist>" % (len(MESSAGE), MESSAGE), MESSAGE_TEXTS),
    "maildir-17": (MESSAGE, MESSAGE_TEXTS),
    "html-only.eml": (
        mail("Hi", html="<style>a{}</style><p>Žluťoučký kůň", charset="cp1250", cte="base64"),
        ["Hi", "Žluťoučký kůň"],
    ),
    "latin9.eml": (mail("Hi", "Cœur à 5 €", charset="iso-8859-15"), ["Hi", "Cœur à 5 €"]),
    "pasted.eml": (
        mail("Hi", f"Before.\n\n{ENCODED}\nbegin 644 a.gif\nM1TE&.#EA\n`\nend\nAfter.\n"),
        ["Hi", "Before.", "After."],
    ),
    "log.eml": (mail("Hi", "\x1b[32mPassed\x1b[0m"), ["Hi", "Passed"]),
    "classic.mbox": (
        (SEPARATOR + mail("Hi", "From 9 to 10:30\nwe meet.")).replace(b"\n", b"\r"),
        ["Hi", "From 9 to 10:30 we meet."],
    ),
    "inbox.mbox": (
        SEPARATOR + MESSAGE + b"\n" + SEPARATOR + mail("Two", "Hello.\n\nFrom here on, all is well.\n"),
        [*MESSAGE_TEXTS, "Two", "Hello.", "From here on, all is well."],
    ),
}

LAUGHS = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
OLD = b"\xd0\xcf\x11\xe0" + bytes(600)
SKIPPED = {
    "scan.pdf": (pdf([[PICTURE, line("1", 300, 40)]]), "scanned"),
    "locked.pdf": (pdf([lines(BODIES)], encrypted=True), "encrypted"),
    "locked.docx": (OLD + "EncryptedPackage".encode("utf-16-le"), "encrypted"),
    "locked.epub": (epub(["<p>x</p>"], "book/part%201.xhtml"), "encrypted"),
    "locked.eml": (mail("Hi", "-----BEGIN PGP MESSAGE-----\n\nhQEMA\n"), "encrypted"),
    "cut.pdf": (pdf([lines(BODIES)])[:200], "damaged"),
    "cut.docx": (docx(paragraph("x"))[:-40], "damaged"),
    "cut.xml": ("<a><p>Some text</p><p>and", "damaged"),
    "cut.rtf": (r"{\rtf1 Some text", "damaged"),
    "cut.xml.gz": (gzip.compress(b"<a>Some text</a>")[:-12], "damaged"),
    "noise.html": (NOISE, "damaged"),
    "noise.eml": (NOISE, "damaged"),
    "old.doc": (OLD, "Save it as .docx"),
    "old.msg": (OLD, "as .eml"),
    "essay.pages": (archive({"Index/Document.iwa": "x"}), "Export it as Word"),
    "bomb.docx": (docx(" " * 65_000_000), "200 times"),
    "laughs.xml": (f'<!DOCTYPE a [<!ENTITY e0 "ha">{LAUGHS}]><a>&e10;</a>', "entities expand"),
    "deep.xml": ("<a>" * 600 + "x" + "</a>" * 600, "500 levels"),
    "deeper.xml": ("<a>" * 9000 + "x" + "</a>" * 9000, "500 levels"),
    "deep.html": ("<div>" * 9000 + "x", "500 levels"),
    "deep.rtf": (r"{\rtf1 " + "{" * 600 + "x" + "}" * 601, "500 levels"),
    "deep.eml": ("Content-Type: message/rfc822\n\n" * 5000 + "x", "500 levels"),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """A function from reading options to the folder's passages by file, its notes and its files."""
    folder = tmp_path_factory.mktemp("documents")
    for name, (content, _) in (READ | SKIPPED).items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    results = {}

    def read(split_by="auto"):
        if split_by not in results:
            passages, notes = {}, Notes()
            with empty_cache(tmp_path_factory), open_source(str(folder)) as source:
                for passage in read_passages(source.files, ReadOptions(split_by=split_by), notes):
                    passages.setdefault(passage.file.path.name, []).append(passage)
            results[split_by] = passages, notes, source.files
        return results[split_by]

    return read


@pytest.mark.parametrize("name", READ)
def test_a_document_gives_its_prose_and_nothing_else(read, name):
    assert [passage.text for passage in read()[0].get(name, [])] == READ[name][1]


@pytest.mark.parametrize("name", SKIPPED)
def test_a_file_that_cannot_be_read_is_named_with_its_cause(read, name, caplog):
    passages, notes, files = read()
    notes.show(files, "folder")
    [warning] = [message for message in caplog.messages if f"/{name}," in message or f"/{name})" in message]
    assert SKIPPED[name][1] in warning and name not in passages


def test_skipped_files_and_pages_are_counted(read, caplog):
    _, notes, files = read()
    with caplog.at_level(logging.WARNING):
        notes.show(files, "folder")
    assert "encrypted: 4 files" in caplog.text
    assert "half-scanned.pdf: skipped pages that are scanned" in caplog.text


def test_a_passage_knows_its_file_and_place(read):
    passages = read()[0]
    assert [passage.place for passage in passages["report.pdf"]] == ["page 1"] * 3 + ["page 3"]
    assert [passage.number for passage in passages["report.pdf"]] == [1, 2, 3, 4]
    assert passages["talk.pptx"][-1].source.endswith("talk.pptx, slide 2")
    assert passages["book.epub"][-1].place == "chapter 2"
    assert passages["inbox.mbox"][-1].place == "message 2"
    assert passages["letter.docx"][0].source.endswith("letter.docx")


@pytest.mark.parametrize(
    ("split_by", "name", "expected"),
    [
        ("line", "memo.rtf", ["Да here", "😀", "a", "b", "Below."]),
        ("file", "book.epub", ["Once upon a time.\n\nAprès."]),
        ("file", "inbox.mbox", [..., "Two\n\nHello.\n\nFrom here on, all is well."]),
    ],
)
def test_split_by_chooses_what_a_document_is(read, split_by, name, expected):
    texts = [passage.text for passage in read(split_by)[0][name]]
    assert len(texts) == len(expected)
    assert all(wanted in (..., text) for text, wanted in zip(texts, expected, strict=True))
