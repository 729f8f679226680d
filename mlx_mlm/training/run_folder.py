"""The output folder of a run: its lock, its records, and the removal of an earlier run's files."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import LOCK, PARTIAL, is_finder_file, locked, replacing, sync, write_text
from mlx_mlm.pretrained.tokenizer_files import OLD_SIDE_FILES
from mlx_mlm.training.adapters import RESULT_FILES
from mlx_mlm.training.checkpoints import Checkpoints, check_version

FORMAT_VERSION = 1
RECORD, METRICS, CARD, REPORT = "run.json", "metrics.jsonl", "README.md", "report.html"
RUN_FILES = (*reversed(RESULT_FILES), CARD, REPORT, METRICS, RECORD)
CLEARING = "clearing"  # in the record while files of an earlier run may still be in the folder

Record = dict[str, Any]


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    def check(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise MlxMlmError(f"{self.path} is a file. --output names a folder.")

    def in_use(self) -> MlxMlmError:
        return MlxMlmError(f"Another run is using {self.path}. Stop it, or choose another --output.")

    @contextmanager
    def locked_for_run(self) -> Iterator[None]:
        """Lock the folder against other runs. If it was created here and is still empty at the end, remove it."""
        made = not self.path.exists()
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(self.path / LOCK, wait=False))
            except BlockingIOError:
                raise self.in_use() from None
            except OSError as error:
                raise MlxMlmError(
                    f"{self.path} cannot be written: {error.strerror}. Choose another --output."
                ) from None
            try:
                yield
            finally:
                if not (self.path / RECORD).exists():
                    with suppress(OSError):
                        (self.path / LOCK).unlink()
                        if made:
                            self.path.rmdir()

    def is_empty(self) -> bool:
        names = (path.name for path in self.path.iterdir()) if self.path.is_dir() else ()
        return all(name == LOCK or is_finder_file(name) or (name.startswith(".") and PARTIAL in name) for name in names)

    def read_record(self) -> Record | None:
        path = self.path / RECORD
        try:
            record = json.loads(path.read_bytes())
            check_version(path, record, FORMAT_VERSION)
            if not all(isinstance(record[key], dict) for key in ("settings", "fingerprints")):
                raise TypeError
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError, RecursionError):
            raise MlxMlmError(
                f"{path} is damaged, or is not the record of a run. To start again, use --overwrite."
            ) from None
        return record

    def write_record(self, record: Record) -> None:
        write_text(self.path / RECORD, json.dumps({**record, "format_version": FORMAT_VERSION}, indent=2) + "\n")

    def protect(self, being_read: Iterable[Path]) -> None:
        """Raise an error if writing this folder would destroy any of these files."""
        # Compare inodes and not names, because of links and of file systems that ignore case.
        ours = {_identity(self.path / name) for name in RUN_FILES} | {_identity(self.checkpoints.folder.resolve())}
        ours.discard(None)
        for path in being_read if ours else ():
            if not ours.isdisjoint(map(_identity, (path, path.resolve(), *path.resolve().parents))):
                raise MlxMlmError(f"This run reads {path}, and would replace it. Choose another --output.")

    def refuse_conflicting_files(self) -> None:
        """Refuse a folder with files that a run would replace or that would change its model. They are not removed."""
        if (self.path / CARD).exists() and not (self.path / RECORD).exists():
            raise MlxMlmError(
                f"{self.path / CARD} was not written by a run, and a run would replace it. "
                "Move it away, or choose another --output."
            )
        if stale := [name for name in OLD_SIDE_FILES if (self.path / name).exists()]:
            raise MlxMlmError(
                f"{self.path} holds {' and '.join(stale)} of another model, which transformers would apply to this "
                "one. Move that away, or choose another --output."
            )

    def start(self, record: Record) -> None:
        """Remove what an earlier run wrote, and nothing else.

        The new record is written first. If the process is killed, the folder holds either the earlier run or this one.
        """
        self.write_record(record | {CLEARING: True})
        for step in self.checkpoints.steps():
            self.checkpoints.remove(step)
        if self.checkpoints.folder.is_dir():
            sync(self.checkpoints.folder)
        for name in RUN_FILES:
            if name != RECORD:
                (self.path / name).unlink(missing_ok=True)
        sync(self.path)

    def read_metrics(self) -> Iterator[Record]:
        """Every complete line. The last one can be incomplete if the process was killed."""
        with suppress(FileNotFoundError), (self.path / METRICS).open("rb") as lines:
            for line in lines:
                with suppress(ValueError):
                    if isinstance(entry := json.loads(line), dict) and isinstance(entry.get("step"), int):
                        yield entry

    def rewind(self, step: int, evaluated_step: int) -> None:
        """Remove the checkpoints and metrics after ``step``, because those steps will be repeated."""
        self.checkpoints.remove_partial()
        for later in self.checkpoints.steps():
            if later > step:
                self.checkpoints.remove(later)
        with replacing(self.path / METRICS) as temporary, temporary.open("w") as kept:
            for entry in self.read_metrics():
                if entry["step"] <= (evaluated_step if "eval_loss" in entry else step):
                    kept.write(json.dumps(entry) + "\n")

    def add_metrics(self, entry: Record) -> None:
        plain = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in entry.items()}
        with (self.path / METRICS).open("a") as lines:
            lines.write(json.dumps(plain) + "\n")

    def sync_metrics(self) -> None:
        sync(self.path / METRICS)


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
