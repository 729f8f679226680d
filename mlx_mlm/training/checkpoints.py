"""Checkpoints. Each is written atomically, and verified with checksums before it is loaded."""

import dataclasses
import errno
import json
import logging
import re
import shutil
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import (
    PARTIAL,
    check_version,
    checksum,
    is_finder_file,
    is_temporary_name,
    remove_folder,
    sync,
    write_text,
)
from mlx_mlm.common.macos import download
from mlx_mlm.objectives.base import Objective
from mlx_mlm.ops import device
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.saving import write_tensors
from mlx_mlm.training.adapters import SNAPSHOT_FILES, save_snapshot
from mlx_mlm.training.optimizers import Arrays

logger = logging.getLogger(__name__)

INITIAL_LOSS_SCALE = 2.0**16


@dataclass
class State:
    """What a checkpoint holds beside the weights and the optimizer's moments. Randomness needs no state.

    These names are part of the checkpoint format: a field may be added, with a default, but none renamed or removed.
    """

    step: int = 0
    updates: int = 0  # steps that were not skipped
    failures: int = 0  # consecutive skipped steps
    rows: int = 0  # rows trained on, over all epochs
    tokens: int = 0
    seconds: float = 0.0  # spent on steps
    elapsed: float = 0.0  # seconds in total; --time limits this
    progress: float = 0.0  # from 0 to 1
    stride: float = 1e-3  # the progress that the next step is expected to make
    length: str | None = None  # the run's length as a flag, such as "--time 45m"
    loss_scale: float = INITIAL_LOSS_SCALE  # for float16 only
    steady_steps: int = 0  # since the loss scale last changed
    bfloat16_from: int | None = None  # the first step in bfloat16, of a run in which float16 overflowed
    paths: dict[str, str] = field(default_factory=dict)  # "metal" or "reference", for each op and shape class
    recent_loss: float | None = None  # a moving mean of the training loss
    lowest_loss: float | None = None  # of that mean
    default_rate: float | None = None  # the peak learning rate that the run would have had with no --learning-rate
    rate_factor: float = 1.0  # on the learning rate; it falls each time that the run diverges
    in_first_phase: bool = False  # whether the latest step was; see Objective.first_phase

    before: dict[str, float] | None = None  # the first evaluation
    latest: dict[str, float] | None = None
    latest_step: int = 0
    latest_tokens: int = 0
    latest_progress: float = 0.0
    best: dict[str, float] | None = None  # of the evaluations after training began
    best_step: int = 0
    stale: int = 0  # evaluations since the best
    evaluation_seconds: float = 0.0
    save_seconds: float = 0.0
    general: dict[str, Any] | None = None  # the starting model's sums on general text, and that text's fingerprint
    general_seconds: float = 0.0


FORMAT_VERSION = 1
OPTIMIZER, EXTRAS, MANIFEST = "optimizer.safetensors", "objective.safetensors", "state.json"
_COMPLETE_NAME = re.compile(r"step-([0-9]{7}|[1-9][0-9]{7,})")
_PARTIAL_NAME = re.compile(rf"\.step-\d+{re.escape(PARTIAL)}")


class Checkpoint(NamedTuple):
    """``folder`` is also a model that any command can load."""

    folder: Path
    state: State

    def optimizer_state(self) -> Arrays:
        return self._arrays(OPTIMIZER)

    def restore_extras(self, objective: Objective) -> None:
        """Load the objective's ``extras``, the parameters that are trained but are not part of the model."""
        if objective.extras is not None:
            objective.extras.update(tree_unflatten(self._arrays(EXTRAS)))

    def _arrays(self, name: str) -> Arrays:
        arrays = mx.load(str(self.folder / name))
        mx.eval(arrays)  # Loading is lazy, and this file will be deleted.
        assert isinstance(arrays, dict)
        return arrays


def _state_checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


def _write_manifest(folder: Path, state: State, checksums: dict[str, int]) -> None:
    values = dataclasses.asdict(state)
    manifest = {
        "format_version": FORMAT_VERSION,
        "state": values,
        "state_crc32": _state_checksum(values),
        "files_crc32": checksums,
    }
    write_text(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")


class Checkpoints:
    """The ``checkpoints`` folder of a run. Only entries that are named like checkpoints are ever removed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:07}"

    def steps(self) -> list[int]:
        """Newest first."""
        found = (_COMPLETE_NAME.fullmatch(path.name) for path in self.folder.glob("step-*") if path.is_dir())
        return sorted((int(match[1]) for match in found if match), reverse=True)

    def write(self, pretrained: Pretrained, objective: Objective, optimizer: Arrays, state: State, keep: int) -> None:
        """Add a checkpoint, then remove old ones. Keep the ``keep`` latest, and the best step that each records."""
        final = self.path(state.step)
        if final.exists():  # The same weights, now with an evaluation.
            _write_manifest(final, state, self._read_manifest(state.step)[1])
        else:
            self._add(final, pretrained, objective, optimizer, state)
        latest = self.steps()[:keep]
        wanted = {*latest, *(self._best_known_at(step) for step in latest)}
        for step in set(self.steps()) - wanted:
            self.remove(step)

    def _add(self, final: Path, pretrained: Pretrained, objective: Objective, optimizer: Arrays, state: State) -> None:
        partial = _partial_path(final)
        try:
            self.folder.mkdir(exist_ok=True)
            self.remove_partial()
            partial.mkdir()
            objective.write_back_weights()
            save_snapshot(pretrained, partial)
            if objective.extras is not None:
                write_tensors(
                    partial / EXTRAS, dict(tree_flatten(objective.extras.parameters())), {"format": "mlx"}, None
                )
            write_tensors(partial / OPTIMIZER, optimizer, {"format": "mlx"}, None)
            device.check_work()
            files = sorted(path for path in partial.rglob("*") if path.is_file() and not is_finder_file(path.name))
            with ThreadPoolExecutor(2) as pool:  # They read the files back while this thread waits for the disk.
                checksums = pool.map(checksum, files)
                for path in files:
                    sync(path)
            names = (path.relative_to(partial).as_posix() for path in files)
            _write_manifest(partial, state, dict(zip(names, checksums, strict=True)))
            partial.rename(final)
            sync(self.folder)
            sync(self.folder.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _best_known_at(self, step: int) -> int | None:
        try:
            return self._read_manifest(step)[0].best_step
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return None

    def _read_manifest(self, step: int) -> tuple[State, dict[str, int]]:
        path = self.path(step) / MANIFEST
        manifest = json.loads(path.read_bytes())
        check_version(path, manifest, FORMAT_VERSION)
        if manifest["state_crc32"] != _state_checksum(manifest["state"]) or manifest["state"]["step"] != step:
            raise ValueError(f"{MANIFEST} has changed")
        # Release 0.1.0 also listed Finder's files. They can change, and a copy may not have them.
        checksums = {name: value for name, value in dict(manifest["files_crc32"]).items() if not is_finder_file(name)}
        return State(**manifest["state"]), checksums

    def verified(self, step: int) -> Checkpoint | None:
        """The checkpoint of ``step``. If it is damaged, warn and return None."""
        folder = self.path(step)
        download(folder.rglob("*"), str(folder))
        try:
            state, checksums = self._read_manifest(step)
            for name, known in checksums.items():
                if Path(name).is_absolute() or ".." in Path(name).parts or checksum(folder / name) != known:
                    raise ValueError(f"{name} has changed")
        except FileNotFoundError as error:
            cause = f"{Path(error.filename).name} is missing"
        except OSError as error:
            if error.errno != errno.EIO:  # Other errors, such as permissions, do not mean that it is damaged.
                raise
            cause = "the disk cannot read it"
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            cause = str(error) if type(error) is ValueError else f"{MANIFEST} cannot be read"
        else:
            return Checkpoint(folder, state)
        logger.warning("The checkpoint %s is damaged: %s.", folder, cause)
        return None

    def newest(self) -> Checkpoint | None:
        """The newest undamaged checkpoint, or None if there are none at all."""
        for step in self.steps():
            if checkpoint := self.verified(step):
                return checkpoint
        if self.steps():
            raise MlxMlmError(f"Every checkpoint in {self.folder} is damaged. To start again, use --overwrite.")
        return None

    def remove(self, step: int) -> None:
        """Rename first, so that a partly removed checkpoint never looks complete."""
        self.remove_partial()
        self._keep_other_files(step)
        self.path(step).rename(_partial_path(self.path(step)))
        self.remove_partial()

    def _keep_other_files(self, step: int) -> None:
        """Move what the user has put in a checkpoint to a folder beside it."""
        folder = self.path(step)
        if folder.is_symlink():  # Only the link is removed.
            return
        ours = {*SNAPSHOT_FILES, OPTIMIZER, EXTRAS, MANIFEST}
        with suppress(MlxMlmError, OSError, ValueError, KeyError, TypeError, RecursionError):
            ours |= self._read_manifest(step)[1].keys()
        files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
        others = [
            file
            for file in files
            if not (file.as_posix() in ours or is_finder_file(file.name) or is_temporary_name(file.name))
        ]
        if others:
            kept = Path(tempfile.mkdtemp(prefix=f"kept-from-{folder.name}-", dir=self.folder))
            for file in others:
                (kept / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / file).rename(kept / file)
            logger.warning("The checkpoint %s is being removed. Your own files in it are now in %s.", folder, kept)

    def remove_partial(self) -> None:
        """Remove what a killed process left."""
        for path in self.folder.glob(".step-*"):
            if _PARTIAL_NAME.fullmatch(path.name):
                if path.is_symlink():
                    path.unlink()
                else:
                    remove_folder(path)


def _partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")
