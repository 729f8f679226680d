"""Readers of e-mail: one message (.eml, or Apple Mail's .emlx) and mailboxes."""

import codecs
import email
import email.policy
import io
import itertools
import re
from collections.abc import Iterator
from email.message import Message
from typing import BinaryIO, cast

from mlx_mlm.data.extraction.base import (
    ATTACHMENTS,
    DAMAGED,
    ENCRYPTED,
    MAX_DEPTH,
    TOO_DEEP,
    Input,
    Paragraph,
    Unreadable,
)
from mlx_mlm.data.extraction.web import html_paragraphs

_SEPARATOR = re.compile(r"(\xef\xbb\xbf)?From (\S* .*\d:\d\d|\S*\s*$)")
_HEADER = re.compile(r"[\w-]+:")
_EMLX_LENGTH = re.compile(rb"(\d{1,12}) *\r?\n")
_QUOTE_MARKS = re.compile(r"^(?:> ?)+")
_ENCRYPTED_TYPES = ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime")
# Files and signatures that are written into the text itself.
_ENCODED_STARTS = re.compile(r"begin [0-7]{3} \S|-----BEGIN (?!PGP SIGNED)[A-Z ]+-----")
_ENCODED_ENDS = re.compile(r"end\s*$|-----END [A-Z ]+-----")
_RULE_OR_IMAGE = re.compile(r"^[-_=*~ ]{2,}$|\[cid:[^\]\s]*\]|^-----BEGIN PGP SIGNED MESSAGE-----$|^Hash: SHA\d+$")


def read_message(source: Input) -> Iterator[Paragraph]:
    data = source.stream.read().removeprefix(codecs.BOM_UTF8).lstrip()
    if length := _EMLX_LENGTH.match(data):  # Apple Mail puts the length first, and its own settings after the message.
        data = data[length.end() : length.end() + int(length[1])]
    return map(Paragraph, _message(data, source))


def read_mailbox(source: Input) -> Iterator[Paragraph]:
    """One message at a time. A message that cannot be read is counted, and the rest are still read."""
    refusal = None
    found = False
    for number, data in enumerate(_messages(source.stream), 1):
        try:
            texts = _message(data, source)
        except Unreadable as error:
            refusal = error
            source.notes[f"skipped messages that are {error.cause.partition('. ')[0]}"] += 1
            continue
        found = True
        yield from (Paragraph(text, f"message {number}") for text in texts)
    if refusal and not found:
        raise refusal


def _messages(stream: BinaryIO) -> Iterator[bytes]:
    """The standard library's reader would also cut a message at a sentence that begins with "From"."""
    text = io.TextIOWrapper(stream, "latin-1")  # This keeps every byte, and accepts every kind of line end.
    lines: list[str] = []
    for line, after in itertools.pairwise(itertools.chain(text, [""])):
        if _SEPARATOR.match(line) and _HEADER.match(after):
            if lines:
                yield "".join(lines).encode("latin-1")
            lines = []
        elif lines or line.strip():
            lines.append(line[1:] if line.startswith(">From ") else line)
    if lines:
        yield "".join(lines).encode("latin-1")


def _message(data: bytes, source: Input) -> list[str]:
    try:
        message = email.message_from_bytes(data)
    except RecursionError:
        raise Unreadable(TOO_DEEP) from None
    if not message.keys():
        raise Unreadable(DAMAGED, "it has no header of an e-mail")
    return _subject(message, source) + _body(message, source, 1)


def _subject(message: Message, source: Input) -> list[str]:
    for name, value in message.raw_items():
        if name.lower() == "subject":
            text = value if value.isascii() else source.decode(value.encode("ascii", "surrogateescape"))
            return [str(email.policy.default.header_factory("subject", " ".join(text.split())))]
    return []


def _body(part: Message, source: Input, depth: int) -> list[str]:
    """The paragraphs that a mail program would show. Of a text and its HTML copy, only one is read."""
    if depth > MAX_DEPTH:
        raise Unreadable(TOO_DEEP)
    kind = part.get_content_type()
    if kind in _ENCRYPTED_TYPES:
        raise Unreadable(ENCRYPTED)
    if part.is_multipart():
        children = cast(list[Message], part.get_payload())
        if kind == "message/rfc822":
            return [text for child in children for text in _subject(child, source) + _body(child, source, depth + 1)]
        if kind.startswith("message/"):  # such as a report of delivery
            return []
        if kind == "multipart/related":  # The other parts are the images and styles of the first.
            children = [child for child in children if child.get_content_maintype() in ("text", "multipart")][:1]
        bodies = [_body(child, source, depth + 1) for child in children]
        if kind == "multipart/alternative":
            # The plain text comes first, but may be only a line that says to view the HTML.
            sizes = [sum(map(len, body)) for body in bodies]
            return next((body for body, size in zip(bodies, sizes, strict=True) if 2 * size >= max(sizes)), [])
        return [text for body in bodies for text in body]
    if kind.startswith("multipart/"):
        # Its boundary never occurs. An archive that removes attachments leaves such a message, with only its text.
        if re.search(r"(?im)^(content-type:|--\S{8})", str(part.get_payload())):
            raise Unreadable(DAMAGED, "the boundary between its parts is missing")
        kind = "text/plain"
    is_attached = part.get_content_disposition() == "attachment" or (depth > 1 and part.get_filename())
    if is_attached or kind not in ("text/plain", "text/html"):
        source.notes[ATTACHMENTS] += 1
        return []
    text = _decoded(part, source)
    if kind == "text/html":
        return html_paragraphs(text)
    if text.lstrip().startswith("-----BEGIN PGP MESSAGE-----"):
        raise Unreadable(ENCRYPTED)
    if re.match(r"(?i)\s*<(!doctype html|html[\s>])", text):
        return html_paragraphs(text)
    return _plain_paragraphs(text, part)


def _decoded(part: Message, source: Input) -> str:
    data = cast(bytes, part.get_payload(decode=True))
    encoding = part.get_content_charset("ascii")
    try:
        # Mail programs that say Latin-1 write Windows-1252.
        return data.decode("cp1252" if encoding == "iso-8859-1" else encoding)
    except (LookupError, ValueError):  # The message names no encoding, or the wrong one.
        return source.decode(data)


def _plain_paragraphs(text: str, part: Message) -> list[str]:
    """A paragraph ends at a blank line, and where a quotation starts or ends."""
    flowed = str(part.get_param("format", "")).lower() == "flowed"
    deletes_space = str(part.get_param("delsp", "")).lower() == "yes"
    pieces: list[str] = []
    level = 0
    encoded_from = None
    for raw in re.split(r"\r\n?|\n", text):
        line = _QUOTE_MARKS.sub("", raw)
        its_level = raw.count(">", 0, len(raw) - len(line))
        if its_level != level:
            pieces.append("\n\n")
            level = its_level
        if _ENCODED_STARTS.match(line):
            encoded_from = len(pieces)
        elif encoded_from is not None and _ENCODED_ENDS.match(line):
            pieces[encoded_from:] = ["\n\n"]
            encoded_from = None
            continue
        line = _RULE_OR_IMAGE.sub("", line)
        if flowed and line.endswith(" "):
            pieces.append(line[:-1] if deletes_space else line)
        else:
            pieces.append(line + "\n")
    # Mail programs never divide a word, so a hyphen at the end of a line is part of the word.
    return re.split(r"\n\s*\n", re.sub(r"(?<=[^\W\d_]-)\n(?=[^\W\d_])", "", "".join(pieces)))
