"""``export``: write a model in another runtime's format, run it there, and keep it only if it agrees with ours."""

import logging
import os
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mlx_mlm import keywords
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.outputs import checked_file, checked_folder, writing_file, writing_folder
from mlx_mlm.common.settings import PathLike
from mlx_mlm.data.sources import check_sources
from mlx_mlm.exporting import FORMATS, ExportSettings, described
from mlx_mlm.exporting.base import Format, NotChecked, Written
from mlx_mlm.exporting.check import Check, read_check_texts, samples_of
from mlx_mlm.exporting.graph import require_description
from mlx_mlm.exporting.source import Source
from mlx_mlm.keywords import Unpack
from mlx_mlm.ops import device
from mlx_mlm.pretrained.generation_kind import refuse_causal
from mlx_mlm.pretrained.loading import config_of

log = logging.getLogger(__name__)

FOLDER_KIND = "model export"


@dataclass(frozen=True)
class ExportedFile:
    """A file that holds the whole model. Its ``agreement`` and ``error`` are None if it could not be run."""

    path: Path
    bytes: int
    agreement: float | None = None
    error: float | None = None  # the largest of any text, relative to the size of the outputs


@dataclass(frozen=True)
class Exported:
    """``agreement`` is the lowest of the ``files``, and ``measure`` says what it is."""

    path: Path
    bytes: int  # of all that was written
    checked: bool
    agreement: float | None
    measure: str | None
    texts: int  # how many the check ran
    reason: str | None  # why it was not checked
    files: list[ExportedFile]
    usage: str  # a few lines of code that call the export


def export(model: PathLike, dest: PathLike, **options: Unpack[keywords.Export]) -> Exported:
    """Write ``model``, a Hub id or a folder, to ``dest`` in the format ``to``, and check it in that format's runtime.

    The options are the flags of ``mlx-mlm export``, with underscores. An export that disagrees is not kept.
    """
    settings = ExportSettings.build(options)
    kind, name = _format_named(settings.format_for(dest)), settings.locate(os.fspath(model))
    if settings.data:
        check_sources(settings.data)
    with _writing(kind, dest, name, settings) as (path, place), device.working_memory():
        config, keys = config_of(name)
        require_description(config, name)
        refuse_causal(keys, name, "be exported")
        kind.require_family(config, name)
        target = kind(Source.load(name), settings)
        inputs = read_check_texts(target.source, settings, target.max_texts)
        samples = samples_of(target.source, inputs, target.max_length)
        check = Check(target.source, samples)
        log.info("Writing %s, and checking it.", path)
        files, measure, reason = [], None, None
        for written in target.write(place):
            final, size = path / written.path.relative_to(place), _size(written.path)
            try:
                agreement, measure, error = check.compare(target.run(written.path, samples))
            except NotChecked as why:
                files.append(ExportedFile(final, size))
                reason = str(why)
                continue
            if not error <= written.tolerance:
                raise _disagreement(
                    name, settings, written, f"{described(measure, agreement)}, relative error {error:.2g}"
                )
            files.append(ExportedFile(final, size, agreement, error))
        lowest = None if reason else min(file.agreement or 0.0 for file in files)
        texts = 0 if reason else len(samples)
        return Exported(path, _size(place), not reason, lowest, measure, texts, reason, files, target.usage(path))


def _format_named(name: str) -> type[Format]:
    try:
        return pkgutil.resolve_name(FORMATS[name])
    except ModuleNotFoundError as error:
        raise MlxMlmError(f"--to {name} needs {error.name}. Install it with: pip install 'mlx-mlm[{name}]'") from None


@contextmanager
def _writing(kind: type[Format], dest: PathLike, model: str, settings: ExportSettings) -> Iterator[tuple[Path, Path]]:
    """Yield DEST, and the empty file or folder that becomes it if no error is raised."""
    if not kind.is_file:
        folder = checked_folder(dest)
        with writing_folder(folder, FOLDER_KIND, overwrite=settings.overwrite, reads=[model, *settings.data]) as place:
            yield folder, place
        return
    path = checked_file(dest, reads=settings.data, is_ours=kind.is_ours, flag="DEST")
    if path.exists() and not settings.overwrite:
        raise MlxMlmError(f"{dest} exists. Choose another file, or replace it with --overwrite.")
    with writing_file(path) as file:
        yield Path(dest).expanduser(), Path(file.name)


def _size(path: Path) -> int:
    """Of a folder or a file. A file's weights may lie beside it, under its name with a suffix."""
    paths = (
        path.rglob("*")
        if path.is_dir()
        else (each for each in path.parent.iterdir() if each.name.startswith(path.name))
    )
    return sum(each.stat().st_size for each in paths if each.is_file())


def _disagreement(name: str, settings: ExportSettings, written: Written, found: str) -> MlxMlmError:
    advice = "Try it without --quantize." if settings.quantize else "Try another format, and report this as a bug."
    return MlxMlmError(
        f"The export disagrees with {name} ({found}, where {written.tolerance:g} is allowed), so it was not kept. "
        + advice
    )
