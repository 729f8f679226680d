"""Files whose content macOS has moved to iCloud, or to another cloud drive, to save space."""

import logging
from collections.abc import Iterable
from pathlib import Path

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted, format_size

logger = logging.getLogger(__name__)

SF_DATALESS = 0x40000000  # of sys/stat.h. Python names it only from 3.13.


def is_evicted(path: Path) -> bool:
    try:
        return bool(getattr(path.stat(), "st_flags", 0) & SF_DATALESS)
    except OSError:  # Whoever opens the file will report this.
        return False


def download(paths: Iterable[Path], name: str) -> None:
    """Fetch any of ``paths`` that is evicted, and say so, since the wait can be long. Messages call them ``name``."""
    evicted = [path for path in paths if is_evicted(path)]
    if not evicted:
        return
    size = format_size(sum(path.stat().st_size for path in evicted))
    logger.info("%s: downloading %s (%s) from iCloud.", name, counted(len(evicted), "file"), size)
    for path in evicted:
        try:
            with path.open("rb") as file:
                file.read(1)  # macOS fetches the file before it answers.
        except OSError as error:
            raise not_downloaded(str(path), error) from None


def not_downloaded(name: str, error: OSError) -> MlxMlmError:
    return MlxMlmError(
        f"{name} is in iCloud or another cloud drive, and could not be downloaded: {error.strerror}. "
        "Check the network, or choose Download Now for it in the Finder."
    )
