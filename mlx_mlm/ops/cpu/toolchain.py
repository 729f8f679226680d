"""Building a shared library on first use, into a cache that several processes may share."""

import atexit
import hashlib
import os
import re
import shlex
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

from mlx_mlm.common import cache
from mlx_mlm.common.files import cache_folder, checksum, locked, replacing, write_text

# A compiler that was stopped, or ran out of room, may succeed the next time.
_NOT_THE_CODE = "signal terminated|terminated with signal|due to signal|No space left|quota exceeded|out of memory"


class BuildError(Exception):
    pass


class CompileError(BuildError):
    """The compiler rejected the code, so the same build would fail again."""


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
        message = next((line for line in lines if "error" in line), lines[-1]).strip()
        if not 0 < done.returncode < 128 or re.search(_NOT_THE_CODE, done.stderr):
            raise BuildError(message)
        raise CompileError(message)


def cached_library(name: str, key: Sequence[str], build: Callable[[Path], None]) -> Path:
    """The library that ``build`` writes to the path it is given, unless the cache has a sound one for ``key``."""
    digest = hashlib.sha256("\0".join(key).encode()).hexdigest()[:20]
    path = cache_folder("native") / f"{name}-{digest}.so"
    try:
        if not _hold_if_sound(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with locked(path.with_suffix(".lock")):
                if not _hold_if_sound(path):
                    _build_once(path, build)
                    _hold_if_sound(path)
    except OSError as error:
        raise BuildError(f"{path.parent}: {error.strerror}; set MLX_MLM_CACHE to a writable folder") from None
    return path


def _hold_if_sound(path: Path) -> bool:
    """Whether the library is as it was built. Loading one that is cut short would end the process with SIGBUS."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return False
    cache.hold(file)
    try:
        sound = path.with_suffix(".crc32").read_bytes() == b"%d" % checksum(path)
    except FileNotFoundError:  # The first release kept no checksum.
        sound = _is_whole_elf(file.read())
    if not sound:
        file.close()
        return False
    atexit.register(file.close)  # Until then, the library is not evicted.
    cache.touch(path)
    return True


def _is_whole_elf(content: bytes) -> bool:
    """A 64-bit ELF file ends with its table of sections, whose place and size are in the header."""
    if len(content) < 64 or not content.startswith(b"\x7fELF"):
        return False
    start, entry_size, entries = struct.unpack_from("<Q10xHH", content, 40)
    return start + entry_size * entries == len(content)


def _build_once(path: Path, build: Callable[[Path], None]) -> None:
    """A compile error is saved in the cache. Otherwise every command would spend seconds on the same failed build."""
    failure = path.with_suffix(".failed")
    if known := cache.read_checked(failure):
        raise BuildError(known["error"])
    try:
        with replacing(path) as temporary:
            build(temporary)
            write_text(path.with_suffix(".crc32"), str(checksum(temporary)))
    except CompileError as error:
        cache.write_checked(failure, {"error": f"{error} (`mlx-mlm doctor` tries again)"})
        raise


def forget_failures() -> None:
    for failure in cache_folder("native").glob("*.failed"):
        if re.fullmatch(cache.CACHES["native"], failure.name):
            failure.unlink(missing_ok=True)
