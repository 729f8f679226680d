"""The small text files of a checkpoint, and other files whose encoding must never be guessed."""

import codecs
import json
from pathlib import Path
from typing import Any

from mlx_mlm.common.errors import MlxMlmError

MAX_BYTES = 256 * 2**20  # the largest tokenizers in use take about 35 MB
GET_AGAIN = "Download or copy the checkpoint again."


def refuse_pointer(path: Path, start: bytes) -> None:
    """Recognise the stub that git leaves in place of a large file."""
    if start.startswith(b"version https://git-lfs"):
        raise MlxMlmError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def decode(data: bytes, place: object) -> str:
    """Decode strictly as UTF-8, or as a byte-order mark says. A wrong guess would change tokens with no warning."""
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise MlxMlmError(f"{place}, line {line}, is not valid UTF-8. Save it as UTF-8.") from None
    if "\0" in text:
        raise MlxMlmError(f"{place} holds zero bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def split_lines(text: str) -> list[str]:
    """Lines without their ends. ``str.splitlines`` would also split at characters that are tokens, such as U+2028."""
    return [line.rstrip("\r") for line in text.split("\n" if "\n" in text else "\r")]


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise MlxMlmError(f"{path} is over {MAX_BYTES >> 20} MB, far more than a file of its kind holds. {GET_AGAIN}")
    data = path.read_bytes()
    refuse_pointer(path, data)
    return data


def read_text(path: Path) -> str:
    return decode(read_bytes(path), path)


def read_object(path: Path) -> dict[str, Any]:
    """A file that holds one JSON object."""
    return parse_object(read_bytes(path), path)


def parse_object(data: bytes, path: Path) -> dict[str, Any]:
    """The same for the ``data`` that was read from it."""
    try:
        value = json.loads(decode(data, path))
    except (ValueError, RecursionError) as error:
        raise MlxMlmError(f"{path} is not valid JSON: {error}. Correct it, or get the checkpoint again.") from None
    if not isinstance(value, dict):
        raise MlxMlmError(f"{path} must hold one JSON object, in braces. Correct it, or get the checkpoint again.")
    return value


def to_json(value: dict[str, Any]) -> str:
    return json.dumps(value, indent=2, sort_keys=True) + "\n"
