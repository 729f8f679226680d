"""Small documents of each format, written byte by byte with no library of the product."""

import io
import zipfile
from email.message import EmailMessage

WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" xmlns:mc="urn:compatibility"'
SLIDES = (
    'xmlns:p="http://schemas.openxmlformats.org/presentationml/2006/main" '
    'xmlns:a="http://schemas.openxmlformats.org/drawingml/2006/main" '
    'xmlns:r="http://schemas.openxmlformats.org/officeDocument/2006/relationships"'
)
PICTURE = b"q 500 0 0 700 50 50 cm BI /W 2 /H 1 /BPC 8 /CS /G ID \x20\x80 EI Q"


def line(text, x, y, size=11):
    """PDF operators that show ``text``. The bytes 1 and 3 are the ligatures fi and ffl."""
    escaped = text.encode("cp1252").replace(b"(", rb"\(").replace(b")", rb"\)")
    return b"BT /F %g Tf %g %g Td (%s) Tj ET" % (size, x, y, escaped)


def lines(texts, x=72, y=700, size=11):
    return [line(text, x, y - 1.25 * size * number, size) for number, text in enumerate(texts) if text]


def pdf(pages, *, encrypted=False):
    """Each page is a list of operators."""
    kids = b" ".join(b"%d 0 R" % (4 + 2 * number) for number in range(len(pages)))
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[%s]/Count %d>>" % (kids, len(pages)),
        b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica"
        b"/Encoding<</BaseEncoding/WinAnsiEncoding/Differences[1/fi 3/ffl]>>>>",
    ]
    for page in pages:
        content = b"\n".join(page)
        objects.append(
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Resources<</Font<</F 3 0 R>>>>/Contents %d 0 R>>"
            % (len(objects) + 2)
        )
        objects.append(b"<</Length %d>>\nstream\n%s\nendstream" % (len(content), content))
    data, table = b"%PDF-1.4\n", b"0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    lock = b"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<%s>/U<%s>>>" % (b"ab" * 32, b"cd" * 32) if encrypted else b""
    trailer = b"trailer\n<</Size %d/Root 1 0 R%s>>\nstartxref\n%d\n%%%%EOF\n" % (len(objects) + 1, lock, len(data))
    return data + b"xref\n0 %d\n" % (len(objects) + 1) + table + trailer


def archive(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in members.items():
            zipped.writestr(name, content)
    return data.getvalue()


def links(*targets):
    """An Office part's relationships, from pairs of a kind and a target."""
    each = (
        f'<Relationship Id="r{number}" Type="http://schemas.openxmlformats.org/x/{kind}" Target="{target}"/>'
        for number, (kind, target) in enumerate(targets)
    )
    return f"<Relationships>{''.join(each)}</Relationships>"


def run(text):
    return f"<w:r><w:t>{text}</w:t></w:r>"


def paragraph(text):
    return f"<w:p>{run(text)}</w:p>"


def docx(body, prologue="", **parts):
    """``parts`` are such as ``header`` and ``footnotes``."""
    return archive(
        {
            "_rels/.rels": links(("officeDocument", "word/document.xml")),
            "word/document.xml": f"{prologue}<w:document {WORD}><w:body>{body}</w:body></w:document>",
            "word/_rels/document.xml.rels": links(*((kind, f"{kind}.xml") for kind in parts)),
            **{f"word/{kind}.xml": f"<w:{kind} {WORD}>{content}</w:{kind}>" for kind, content in parts.items()},
        }
    )


def shape(text, placeholder="body"):
    properties = f'<p:nvSpPr><p:nvPr><p:ph type="{placeholder}"/></p:nvPr></p:nvSpPr>'
    return f"<p:sp>{properties}<p:txBody><a:p><a:r><a:t>{text}</a:t></a:r></a:p></p:txBody></p:sp>"


def pptx(slides, notes=""):
    """The slides' files are numbered against the order of the show. The first slide has the ``notes``."""
    names = [f"slide{len(slides) - number}.xml" for number in range(len(slides))]
    order = "".join(f'<p:sldId id="{256 + number}" r:id="r{number}"/>' for number in range(len(slides)))
    return archive(
        {
            "_rels/.rels": links(("officeDocument", "ppt/presentation.xml")),
            "ppt/presentation.xml": f"<p:presentation {SLIDES}><p:sldIdLst>{order}</p:sldIdLst></p:presentation>",
            "ppt/_rels/presentation.xml.rels": links(*(("slide", f"slides/{name}") for name in names)),
            f"ppt/slides/_rels/{names[0]}.rels": links(("notesSlide", "../notes.xml")),
            "ppt/notes.xml": f"<p:notes {SLIDES}>{notes}</p:notes>",
            **{
                f"ppt/slides/{name}": f"<p:sld {SLIDES}><p:spTree>{shapes}</p:spTree></p:sld>"
                for name, shapes in zip(names, slides, strict=True)
            },
        }
    )


def epub(chapters, encrypted=None):
    """The chapters' files are numbered against the reading order. ``encrypted`` is the name of a member."""
    numbers = range(len(chapters), 0, -1)
    items = "".join(f'<item id="c{number}" href="part%20{number}.xhtml"/>' for number in sorted(numbers))
    spine = "".join(f'<itemref idref="c{number}"/>' for number in numbers)
    page = '<?xml version="1.0" encoding="utf-8"?><html><head><title/></head><body>{}</body></html>'
    members = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container><rootfile full-path="book/list.opf"/></container>',
        "book/list.opf": f'<package><manifest><item id="toc" href="toc.xhtml" properties="nav"/>{items}</manifest>'
        f'<spine><itemref idref="toc"/>{spine}</spine></package>',
        "book/toc.xhtml": page.format("<p>Contents</p>"),
        **{f"book/part {number}.xhtml": page.format(body) for number, body in zip(numbers, chapters, strict=True)},
    }
    if encrypted:
        members["META-INF/encryption.xml"] = f'<encryption><CipherReference URI="{encrypted}"/></encryption>'
    return archive(members)


def mail(subject, text=None, html=None, attachment=None, **content):
    message = EmailMessage()
    message["From"], message["Subject"] = "ward@example.org", subject
    if text:
        message.set_content(text, **content)
    if html:
        (message.add_alternative if text else message.set_content)(html, subtype="html", **content)
    if attachment:
        message.add_attachment(attachment, "application", "octet-stream", filename="scan.bin")
    return message.as_bytes()
