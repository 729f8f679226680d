"""Where reading stops. Each limit is far above real use, and keeps a wrong file from exhausting memory or disk."""

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.readers.files import File

RECORD_CHARACTERS = 250_000_000
NESTING = 100
# Prose shrinks about five times. Small files are exempt: they can do no harm.
EXPANSION = 200
EXPANSION_EXEMPT_BYTES = 64_000_000


def too_long(file: File, line: int) -> MlxMlmError:
    return file.error(
        line, f"this record is longer than the limit of {RECORD_CHARACTERS:,} characters. Divide it into smaller ones."
    )


def check_expansion(file: File, stored: int, expanded: int) -> None:
    if expanded > max(EXPANSION_EXEMPT_BYTES, EXPANSION * stored):
        raise MlxMlmError(
            f"{file.name} expands to more than {EXPANSION} times its size, which is the limit. "
            "If it really is text, unpack it first."
        )
