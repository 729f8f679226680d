"""Files to texts."""

import json
from collections.abc import Callable, Iterator, Sequence

from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.readers.files import File, Notes


def read_texts(
    files: Sequence[File], options: ReadOptions, notes: Notes, advance: Callable[[float], None]
) -> Iterator[str]:
    """The documents of each file in turn."""
    for file in files:
        with file.path.open(encoding=options.encoding or "utf-8-sig") as lines:
            for line in filter(None, map(str.strip, lines)):
                yield json.loads(line)[options.text_field or "text"] if line.startswith('{"') else line
        advance(file.stat().st_size)
