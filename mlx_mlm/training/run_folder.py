"""The output folder of a run: its lock, its records, and the removal of an earlier run's files."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import (
    MANIFEST,
    check_version,
    is_temporary_name,
    replacing,
    sync,
    temporary_prefix,
    write_text,
)
from mlx_mlm.common.outputs import check_kind, checked_folder, expanded, is_empty, locked_folder, staging_folder
from mlx_mlm.common.ownership import CARD, RUN, OwnFiles
from mlx_mlm.pretrained.model_folder import refuse_side_files
from mlx_mlm.pretrained.saving import MODEL_FILES
from mlx_mlm.pretrained.weight_files import PEFT_CONFIG, PEFT_WEIGHTS
from mlx_mlm.training.adapters import ADAPTER
from mlx_mlm.training.checkpoints import Checkpoints

FORMAT_VERSION = 1
RECORD, METRICS, REPORT = "run.json", "metrics.jsonl", "report.html"
CLEARING = "clearing"  # in the record while files of an earlier run may still be in the folder

Record = dict[str, Any]


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = expanded(path)

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    def check(self) -> None:
        self.path = checked_folder(self.path)

    @contextmanager
    def locked_for_run(self) -> Iterator[None]:
        """Lock the folder against other commands, and remove the temporary files of a run that was killed."""
        with locked_folder(self.path):
            prefixes = tuple(temporary_prefix(Path(name)) for name in (RECORD, METRICS, REPORT, MANIFEST))
            for path in self.path.glob(".*"):
                if is_temporary_name(path.name) and path.name.startswith(prefixes):
                    path.unlink()
            yield

    def is_empty(self) -> bool:
        return is_empty(self.path)

    def read_record(self) -> Record | None:
        path = self.path / RECORD
        try:
            record = json.loads(path.read_bytes())
            check_version(path, record, FORMAT_VERSION)
            if not all(isinstance(record[key], dict) for key in ("settings", "fingerprints")):
                raise TypeError
            if record.get("command", "train") == "train" and "deduplicate" not in record["settings"]:
                # The run began in a release that did not look for copies, and must keep its documents.
                record["settings"]["deduplicate"] = False
                record.setdefault("method", {})["near_copies"] = False
            if str(record.get("command")).startswith("finetune"):
                # A run that began before there were checks of its data is not stopped by them.
                record["settings"].setdefault("data_checks", False)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError, RecursionError):
            if OwnFiles(self.path).kind != RUN:  # It is the user's own file.
                return None
            raise MlxMlmError(f"{path} is damaged. To start again, use --overwrite.") from None
        return record

    def write_record(self, record: Record) -> None:
        write_text(self.path / RECORD, json.dumps({**record, "format_version": FORMAT_VERSION}, indent=2) + "\n")

    def protect(self, being_read: Iterable[Path]) -> None:
        """Raise an error if writing this folder would destroy any of these files."""
        # Compare inodes and not names, because of links and of file systems that ignore case.
        names = (*OwnFiles(self.path).names, *MODEL_FILES, CARD, REPORT, METRICS, RECORD)
        ours = {_identity(self.path / name) for name in names} | {_identity(self.checkpoints.folder.resolve())}
        ours.discard(None)
        for path in being_read if ours else ():
            if not ours.isdisjoint(map(_identity, (path, path.resolve(), *path.resolve().parents))):
                raise MlxMlmError(f"This run reads {path}, and would replace it. Choose another --output.")

    def check_is_run(self) -> None:
        """Refuse a folder that is neither empty nor that of a run."""
        check_kind(OwnFiles(self.path), RUN)

    def refuse_conflicting_files(self, *, new: bool, adapter: bool) -> None:
        """Refuse now, and not after training, if the result would replace a user's file or be changed by one."""
        own = OwnFiles(self.path)
        own.refuse_others(MODEL_FILES)
        if adapter:
            own.refuse_others(f"{ADAPTER}/{name}" for name in (PEFT_WEIGHTS, PEFT_CONFIG))
        if new:
            refuse_side_files(own)

    def start(self, record: Record) -> None:
        """Remove what an earlier run wrote, and nothing else.

        The new record is written first. If the process is killed, the folder holds either the earlier run or this one.
        """
        own = OwnFiles(self.path)
        self.write_record(record | {CLEARING: True})
        for step in self.checkpoints.steps():
            self.checkpoints.remove(step)
        if self.checkpoints.folder.is_dir():
            sync(self.checkpoints.folder)
        for name in (REPORT, METRICS):
            (self.path / name).unlink(missing_ok=True)
        own.clear(RUN)

    @contextmanager
    def writing_result(self) -> Iterator[Path]:
        """Yield an empty folder to fill. Its files then take the place of any earlier result."""
        with staging_folder(self.path) as staging:
            yield staging
            OwnFiles(self.path).replace_with(staging, RUN)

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
