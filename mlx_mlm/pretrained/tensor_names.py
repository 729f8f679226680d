"""Give a checkpoint's tensors the names that transformers uses today, whatever wrote the file."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.families.base import ENCODER, MASKED_LM, Bare, Family, Keys
from mlx_mlm.pretrained.weight_files import CARRIED, HEAD_KEY, ITEM_SIZES, PREFIX_KEY, Listing, Stored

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


def _parts(name: str, family: Family) -> tuple[str, str, str, str]:
    """A tensor's prefix if it has one, its module with {} for the layer's number, that number, and the last name."""
    prefix = family.prefix if name.startswith(family.prefix) else ""
    module, _, leaf = name.removeprefix(prefix).rpartition(".")
    layer = re.search(r"(?<=\.)\d+(?=\.)", module)
    if layer is None:
        return prefix, module, "", leaf
    return prefix, f"{module[: layer.start()]}{{}}{module[layer.end() :]}", layer[0], leaf


def _with_own_prefix(name: str, family: Family) -> str:
    published = family.published_prefix
    return family.prefix + name.removeprefix(published) if published and name.startswith(published) else name


def _joined_axes(tensor: Stored, bare: Bare) -> Stored | None:
    """A bare tensor in our shape. None if it cannot be seen that way, or has our shape already."""
    shape = tensor.shape
    strides = tensor.strides or tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    if len(shape) < 2 or (shape[-2] > 1 and strides[-2] != shape[-1] * strides[-1]):
        return None
    shape, strides = (*shape[:-2], shape[-2] * shape[-1]), (*strides[:-2], strides[-1])
    step = -1 if bare.transposed else 1
    return tensor._replace(shape=shape[::step], strides=strides[::step], key=None)


def as_loaded(name: str, tensor: Stored, family: Family) -> Iterator[tuple[str, Stored]]:
    """A file's tensor as transformers holds it once loaded: with the prefix, and in parts if the file joins several."""
    name = _with_own_prefix(name, family)
    if (bare := family.bare_named(name)) and (joined := _joined_axes(tensor, bare)):
        yield with_prefix(name + bare.suffix, family), joined
        return
    prefix, module, layer, leaf = _parts(name, family)
    names = [with_prefix(f"{prefix}{part.format(layer)}.{leaf}", family) for part in family.in_files.get(module, ())]
    if len(names) == 1:
        yield names[0], tensor
        return
    if not names or not tensor.shape or tensor.shape[0] % len(names):  # Parts that it cannot give are reported missing.
        yield with_prefix(name, family), tensor
        return
    rows, *rest = tensor.shape
    rows //= len(names)
    row_bytes = ITEM_SIZES[tensor.dtype] * (tensor.strides[0] if tensor.strides else math.prod(rest))
    for index, part in enumerate(names):
        yield part, tensor._replace(offset=tensor.offset + index * rows * row_bytes, shape=(rows, *rest), key=None)


def as_written(names: Iterable[str], family: Family) -> dict[str, list[str]]:
    """The reverse of :func:`as_loaded`: each name in a file, with the tensors whose rows it joins."""
    joined = {part: module for module, parts in family.in_files.items() for part in parts}
    written = {}
    for name in names:
        prefix, module, layer, leaf = _parts(name, family)
        if module in joined:
            parts = [f"{prefix}{part.format(layer)}.{leaf}" for part in family.in_files[joined[module]]]
            written[f"{prefix}{joined[module].format(layer)}.{leaf}"] = parts
        else:
            written[name] = [name]
    return written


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
    loaded = (item for key, original in originals.items() for item in as_loaded(original, listing.tensors[key], family))
    for name, tensor in loaded:
        start = next((start for start in spellings if name.startswith(start)), None)
        if (name.startswith(family.unused) and not start) or (name.endswith(_BUFFERS) and family.is_in_encoder(name)):
            continue
        if start:
            if (replacement := spellings[start]) is None:
                unread.add(name)
            else:
                name = replacement + name.removeprefix(start)
        for old, new in _OLD_NORMS.items():
            if name.endswith(old) and name not in unread:
                name = name.removesuffix(old) + new
        if tensors.setdefault(name, tensor) != tensor:
            raise MlxMlmError(f"{path} holds {name!r} twice, under two spellings. Remove one.")
    same_names = all(key == original for key, original in originals.items())
    # transformers may misread the config of a checkpoint that was published with code of its own.
    portable = not (listing.mlx_layout or family.published_prefix) and same_names and not any(spellings.values())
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
    names = {key: _with_own_prefix(_INNER_WRAPPERS.sub("", key), family) for key in tensors}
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
