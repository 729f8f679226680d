"""A shallower model made of some of another's layers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from mlx.utils import tree_flatten, tree_unflatten

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.pretrained.loading import Pretrained, named_parameters
from mlx_mlm.pretrained.quantization import make_plain
from mlx_mlm.pretrained.tasks import build


def spread(count: int, depth: int) -> list[int]:
    """``count`` of ``depth`` layers, evenly from the first to the last. Six of twelve are those of DistilBERT."""
    return [round(index * (depth - 1) / max(1, count - 1)) for index in range(count)]


def config_of_layers(config: EncoderConfig, chosen: Sequence[int]) -> EncoderConfig:
    """``config`` with only those layers, each of the kind that it was."""
    changes: dict[str, Any] = {"num_hidden_layers": len(chosen)}
    if kinds := getattr(config, "layer_types", None):
        changes["layer_types"] = tuple(kinds[index] for index in chosen)
    if groups := getattr(config, "num_hidden_groups", 0):
        # A config can only share layers in equal runs. Where the chosen ones do not fall so, each gets a copy.
        owners = [index * groups // config.num_hidden_layers for index in chosen]
        kept = sorted(set(owners))
        even = owners == [kept[place * len(kept) // len(chosen)] for place in range(len(chosen))]
        changes["num_hidden_groups"] = len(kept) if even else len(chosen)
    return dataclasses.replace(config, **changes)


def layer_subset(source: Pretrained, chosen: Sequence[int], dropout: float | None = None) -> Pretrained:
    """``source`` with only the ``chosen`` layers, counted as they are applied. ``source`` is made plain."""
    make_plain(source.model)
    config = config_of_layers(source.config, chosen)
    model, stack = build(config, source.task, source.config_keys, dropout), source.model.stack()
    rest = [item for item in named_parameters(source.model).items() if not item[0].startswith("layers.")]
    model.update(tree_unflatten(rest))
    for layer, index in zip(model.stack(), chosen, strict=True):
        if dict(tree_flatten(layer.parameters())).keys() != dict(tree_flatten(stack[index].parameters())).keys():
            raise MlxMlmError(
                f"The first layer of a {config.model_type} is built unlike the others, so layer {index} cannot take "
                "its place. Begin --student-layers with 0."
            )
        layer.update(stack[index].parameters())
    return dataclasses.replace(source, model=model, config=config)
