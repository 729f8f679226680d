"""What a checkpoint holds beside the model that we run, and that is written back with it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlx_mlm.pretrained.matching import Matching
from mlx_mlm.pretrained.model_names import is_folder
from mlx_mlm.pretrained.weight_files import FLOATS, Stored


@dataclass(frozen=True, kw_only=True)
class Carried:
    # Under transformers' names, with the family's prefix. Those that are not floats stay in their files until saved.
    tensors: Mapping[str, mx.array | Stored] = field(default_factory=dict)
    keys: Mapping[str, Any] = field(default_factory=dict)  # of config.json, in place of those that we would write
    files: Mapping[str, bytes] = field(default_factory=dict)  # those of sentence-transformers, by their relative names
    prefixed: bool = False  # An encoder is written with the family's prefix, as it is under a head.


def pooler_of(matching: Matching, used: Collection[str], *, mapped: bool) -> Carried:
    """The pooler, unless it is among the ``used`` tensors. transformers' bare encoder needs it."""
    names = [name for name in matching.tensors.keys() - used if matching.family.is_pooler(name)]
    return Carried(tensors=_read(matching, names, mapped=mapped))


def rest_of(matching: Matching, used: Collection[str]) -> Carried:
    """Every tensor but the ``used`` ones, and the keys that name the class which they belong to."""
    stored, names = matching.stored, matching.tensors.keys() - used
    # auto_map names files of code. Those of a folder are copied, and those on the Hub are not downloaded.
    kept = ("architectures", "auto_map") if is_folder(stored.name) else ("architectures",)
    keys = {key: stored.keys[key] for key in kept if stored.keys.get(key)}
    if not stored.has_head and not all(map(stored.family.is_in_encoder, matching.tensors)):
        keys.setdefault("architectures", None)  # The class of this head is not known for sure.
    return Carried(tensors=_read(matching, names, mapped=False), keys=keys, prefixed=stored.named.prefixed)


def _read(matching: Matching, names: Collection[str], *, mapped: bool) -> dict[str, mx.array | Stored]:
    stored = {name: matching.tensors[name] for name in names}
    floats = {name: name for name, tensor in stored.items() if tensor.dtype in FLOATS}
    return {**stored, **matching.read(floats, mapped=mapped)}
