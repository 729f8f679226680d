"""How a tagger's training data looked, kept in its config.json so that new text is shown to it in the same way."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.labelled.words import Splitter

_KEY = "mlx_mlm_tagger"


class Habits(NamedTuple):
    splitter: Splitter
    window: int  # in tokens

    def as_keys(self) -> dict[str, Any]:
        joins, exceptions = sorted(self.splitter.joins), sorted(self.splitter.exceptions)
        return {_KEY: {"joins": joins, "exceptions": exceptions, "window": self.window}}

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any], name: str) -> "Habits | None":
        """None for a model that was fine-tuned elsewhere."""
        match keys.get(_KEY):
            case None:
                return None
            case {"joins": list(joins), "exceptions": list(exceptions), "window": int(window)}:
                if window > 0 and all(isinstance(each, str) for each in (*joins, *exceptions)):
                    return cls(Splitter(joins, exceptions), window)
        raise MlxMlmError(f'"{_KEY}" is damaged in the config.json of {name}. Get the file again, or remove that key.')
