"""The exception that users are meant to see."""


class MlxMlmError(Exception):
    """A problem that the user can fix. The message says where it is, what caused it and what to do."""


class ReadError(MlxMlmError):
    """A problem that was found while the files of ``--data`` were read. ``mlx-mlm inspect`` shows more about it."""
