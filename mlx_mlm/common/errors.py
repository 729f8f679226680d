"""The exception that users are meant to see."""

from mlx_mlm.common.terminal import escaped


class MlxMlmError(Exception):
    """A problem that the user can fix. The message says where it is, what caused it and what to do."""

    def __str__(self) -> str:
        return escaped(super().__str__())


class ReadError(MlxMlmError):
    """A problem that was found while the files of ``--data`` were read. ``mlx-mlm inspect`` shows more about it."""
