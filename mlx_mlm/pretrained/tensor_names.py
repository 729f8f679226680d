"""Give a checkpoint's tensors the names that transformers uses today, whatever wrote the file."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.families.base import ENCODER, MASKED_LM, Family, Keys
from mlx_mlm.pretrained.weight_files import CARRIED, HEAD_KEY, PREFIX_KEY, Listing, Stored

EMBEDDING, DECODER, BIAS = "embeddings.tokens.weight", "head.decoder.weight", "head.bias"
_BUFFERS = (".position_ids", ".token_type_ids", ".inv_freq")
_OLD_NORMS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
# torch.compile, FSDP and activation checkpointing add these, at any depth.
_INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


class Named(NamedTuple):
    tensors: dict[str, Stored]  # The encoder's have the family's prefix.
    unread: frozenset[str]  # those that the family knows and no task reads
    prefixed: bool  # The encoder's had the prefix in the layout "hf".
    portable: bool  # transformers finds the same tensors in the file.


def first_names(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - 4} more" if len(ordered) > 4 else ""
    return ", ".join(repr(name[:120]) for name in ordered[:4]) + more


def with_prefix(name: str, family: Family) -> str:
    return family.prefix + name if name.startswith(family.roots) else name


def named_tensors(listing: Listing, family: Family, keys: Keys) -> Named:
    path = listing.files[0]
    if listing.mlx_layout:
        task = str(listing.metadata.get(HEAD_KEY) or family.task_named(keys))
        originals = {name: _from_mlx(name, family, task) for name in listing.tensors}
        prefixed = PREFIX_KEY in listing.metadata
    else:
        originals = _unwrapped(listing.tensors, family, path)
        prefixed = family.hf_name(EMBEDDING) in originals.values()
    spellings = family.renamed_tensors(keys, originals.values())
    tensors: dict[str, Stored] = {}
    unread = set()
    for key, original in originals.items():
        name = with_prefix(original, family)
        if name.startswith(family.unused) or (name.endswith(_BUFFERS) and family.is_in_encoder(name)):
            continue
        if start := next((start for start in spellings if name.startswith(start)), None):
            if (replacement := spellings[start]) is None:
                unread.add(name)
            else:
                name = replacement + name.removeprefix(start)
        for old, new in _OLD_NORMS.items():
            if name.endswith(old) and name not in unread:
                name = name.removesuffix(old) + new
        if tensors.setdefault(name, listing.tensors[key]) != listing.tensors[key]:
            raise MlxMlmError(f"{path} holds {name!r} twice, under two spellings. Remove one.")
    same_names = all(key == original for key, original in originals.items())
    portable = not listing.mlx_layout and same_names and not any(spellings.values())
    return Named(tensors, frozenset(unread), prefixed, portable)


def _from_mlx(name: str, family: Family, task: str) -> str:
    """transformers' name for a tensor of the MLX layout. One that has none counts as part of the encoder."""
    if name.startswith(CARRIED):
        return name.removeprefix(CARRIED)
    try:
        return family.hf_name(name, task if name.startswith("classifier.") else MASKED_LM)
    except (KeyError, ValueError):
        return (family.prefix or family.roots[0]) + name


def _unwrapped(tensors: Mapping[str, Stored], family: Family, path: Path) -> dict[str, str]:
    """Each name without what a wrapper put before it, such as DataParallel's ``module.`` or Lightning's ``model.``.

    The token embeddings show where the model is. Tensors outside the wrapped model keep the rest of their names.
    """
    names = {key: _INNER_WRAPPERS.sub("", key) for key in tensors}
    table = family.hf_name(EMBEDDING, ENCODER)
    wrappers = {
        f".{name}".removesuffix(table).removesuffix(f".{family.prefix}").strip(".")
        for name in names.values()
        if f".{name}".endswith(f".{table}")
    }
    if not wrappers or "" in wrappers:
        return names
    if len(wrappers) > 1:
        raise MlxMlmError(
            f"{path} holds several models, under {first_names(wrappers)}. "
            "Save the state_dict() of the one that you want alone."
        )
    parts = wrappers.pop().split(".")
    pattern = re.compile("".join(rf"(?:{re.escape(part)}\." for part in parts[:16]) + ")?" * len(parts[:16]))
    return {key: pattern.sub("", name, count=1) for key, name in names.items()}
