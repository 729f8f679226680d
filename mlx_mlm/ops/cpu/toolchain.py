"""Building a shared library on first use, into a cache that several processes may share."""

import hashlib
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from mlx_mlm.common.files import cache_folder, locked, replacing


class BuildError(Exception):
    pass


class CompileError(BuildError):
    pass


def find_compiler(variable: str, names: Sequence[str]) -> list[str] | None:
    """The command in an environment variable such as CXX, or else the first of ``names`` on the path."""
    import shutil

    commands = [shlex.split(os.environ[variable])] if os.environ.get(variable) else [[name] for name in names]
    return next((command for command in commands if shutil.which(command[0])), None)


def compile_with(command: Sequence[str | Path]) -> None:
    import subprocess

    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        raise CompileError(next((line for line in lines if "error" in line), lines[-1]).strip())


def cached_library(name: str, key: Sequence[str], build: Callable[[Path], None]) -> Path:
    """The library that ``build`` writes to the path it is given, built only if there is none for this ``key``."""
    digest = hashlib.sha256("\0".join(key).encode()).hexdigest()[:20]
    path = cache_folder("native") / f"{name}-{digest}.so"
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with locked(path.with_suffix(".lock")):
                if not path.exists():
                    _build_once(path, build)
        except OSError as error:
            raise BuildError(f"{path.parent}: {error.strerror}; set MLX_MLM_CACHE to a writable folder") from None
    return path


def _build_once(path: Path, build: Callable[[Path], None]) -> None:
    """A compile error is saved in the cache. Otherwise every command would spend seconds on the same failed build."""
    failure = path.with_suffix(".failed")
    if failure.exists():
        raise BuildError(failure.read_text())
    try:
        with replacing(path) as temporary:
            build(temporary)
    except CompileError as error:
        failure.write_text(f"{error} (`mlx-mlm doctor` tries again)")
        raise


def forget_failures() -> None:
    for failure in cache_folder("native").glob("*.failed"):
        failure.unlink(missing_ok=True)
