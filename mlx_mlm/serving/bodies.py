"""The fields of a request's JSON, checked; and the bodies of errors, as each API's clients expect them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from mlx_mlm.serving.settings import LimitOptions

MAX_TEXT_CHARACTERS = 200_000
_KINDS = {bool: "true or false", int: "a whole number", str: "a string", list: "a list", dict: "an object"}
# The error_type of text-embeddings-inference, and the type and code of OpenAI, by status.
_OTHER_ERROR = ("Validation", "invalid_request_error", None)
_ERRORS = {
    401: ("Validation", "invalid_request_error", "invalid_api_key"),
    424: ("Backend", "invalid_request_error", None),
    429: ("Overloaded", "rate_limit_error", "rate_limit_exceeded"),
    500: ("Backend", "server_error", None),
    503: ("Unhealthy", "server_error", None),
}


class Refusal(Exception):
    """An answer other than 200. ``field`` is the request's field that is at fault."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        self.status, self.message, self.field = status, message, field

    def body(self, *, for_openai: bool) -> dict[str, Any]:
        error_type, kind, code = _ERRORS.get(self.status, _OTHER_ERROR)
        if for_openai:
            return {"error": {"message": self.message, "type": kind, "param": self.field, "code": code}}
        return {"error": self.message, "error_type": error_type}


class Truncation(NamedTuple):
    """Whether a text that is too long may be cut, and on which side. None is the tokenizer's own side."""

    allowed: bool
    side: str | None


class Body:
    """Options are at the top level, as in text-embeddings-inference, or in "parameters", as in huggingface_hub.

    Fields that are not known are ignored, since clients send their own.
    """

    def __init__(self, data: bytes, limits: LimitOptions) -> None:
        try:
            fields = orjson.loads(data)
        except orjson.JSONDecodeError as error:
            raise Refusal(400, f"The body is not valid JSON in UTF-8: {error}.") from None
        if not isinstance(fields, dict):
            raise Refusal(422, "The body must be a JSON object.")
        self.fields: dict[str, Any] = fields
        self.size, self._limits = len(data), limits
        self.has_parameters = "parameters" in fields
        if self.has_parameters:
            self.fields = self.get("parameters", dict, {}) | fields

    def get(self, name: str, kind: type, default: Any = None) -> Any:
        value = self.fields.get(name)
        if value is not None and type(value) is not kind:
            raise Refusal(422, f'"{name}" must be {_KINDS[kind]}.', name)
        return default if value is None else value

    def count(self, name: str, most: int, default: int) -> int:
        value: int = self.get(name, int, default)
        if not 1 <= value <= most:
            raise Refusal(422, f'"{name}" must be from 1 to {most:,}.', name)
        return value

    def choice(self, name: str, choices: Sequence[str]) -> str | None:
        value: str | None = self.get(name, str)
        if value is not None and value.lower() not in choices:
            raise Refusal(422, f'"{name}" must be one of {", ".join(choices)}.', name)
        return value and value.lower()

    def truncation(self) -> Truncation:
        allowed = self.get("truncate", bool, self._limits.auto_truncate)
        return Truncation(allowed, self.choice("truncation_direction", ("left", "right")))

    def listed(self, name: str, value: Any) -> list[Any]:
        """The inputs in ``value``, the field ``name``, which is one or a list."""
        if value is None:
            raise Refusal(422, f'The body needs the field "{name}".', name)
        inputs = value if isinstance(value, list) else [value]
        if not inputs:
            raise Refusal(400, f'"{name}" is empty. Send at least one text.', name)
        if len(inputs) > (most := self._limits.max_texts):
            raise Refusal(413, f'"{name}" has {len(inputs):,} inputs, and the limit is {most:,} (--max-texts).', name)
        return inputs

    def texts(self, name: str, value: Any) -> list[str]:
        return [checked_text(name, each) for each in self.listed(name, value)]

    def check_repeated(self, text: str, times: int) -> None:
        """A query is read again with each passage, so it counts towards the body's limit each time."""
        if self.size + len(text) * (times - 1) > self._limits.max_body_bytes:
            message = f"With the query once for each text, this is over {self._limits.max_body_bytes:,} bytes."
            raise Refusal(413, f"{message} Send fewer texts, or a shorter query.")


def checked_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise Refusal(422, f'"{name}" must hold text.', name)
    if len(value) > MAX_TEXT_CHARACTERS:
        raise Refusal(413, f'A text in "{name}" has over {MAX_TEXT_CHARACTERS:,} characters. Split it.', name)
    if not value:
        raise Refusal(400, f'A text in "{name}" is empty. Leave it out.', name)
    return value
