"""Models that are not loaded from a checkpoint: one with random weights, or one made of some layers of another."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.pretrained.families.base import MASKED_LM
from mlx_mlm.pretrained.loading import Pretrained, named_parameters
from mlx_mlm.pretrained.matrices import make_plain
from mlx_mlm.pretrained.tasks import build, with_labels
from mlx_mlm.pretrained.tokenizer import Tokenizer


def fresh(
    config: EncoderConfig,
    tokenizer: Tokenizer,
    *,
    name: str,
    seed: int,
    dropout: float | None = None,
    config_keys: Mapping[str, Any] | None = None,
    files: Sequence[Path] = (),
    task: str = MASKED_LM,
    labels: Sequence[str] = (),
) -> Pretrained:
    """A model with random weights. ``config`` must fit ``tokenizer``, and ``files`` are the files of both."""
    keys = with_labels(config_keys or {}, labels)
    model = build(config, task, keys, dropout)
    model.initialize(seed)
    mx.eval(model.parameters())
    # Where these are left out, transformers assumes the ids of the family's original vocabulary.
    first, last = (ids[0] if ids else None for ids in (tokenizer.prefix, tokenizer.suffix))
    ends = {"bos_token_id": first, "cls_token_id": first, "eos_token_id": last, "sep_token_id": last}
    pretrained = Pretrained(
        model=model,
        tokenizer=tokenizer,
        config=config,
        name=name,
        folder=Path(),
        files=tuple(files),
        config_keys=keys | ends,
        task=task,
    )
    # No file holds these weights, so the fingerprint hashes what determines them.
    recipe = json.dumps([dataclasses.asdict(config), tokenizer.fingerprint, seed], sort_keys=True)
    pretrained.fingerprint = hashlib.sha256(recipe.encode()).hexdigest()
    return pretrained


def spread(count: int, depth: int) -> list[int]:
    """``count`` evenly spaced layers out of ``depth``, first and last included. Six of twelve gives DistilBERT's."""
    return [round(index * (depth - 1) / max(1, count - 1)) for index in range(count)]


def config_of_layers(config: EncoderConfig, chosen: Sequence[int]) -> EncoderConfig:
    """``config`` with only the chosen layers. Each keeps its kind of attention."""
    changes: dict[str, Any] = {"num_hidden_layers": len(chosen)}
    if kinds := getattr(config, "layer_types", None):
        changes["layer_types"] = tuple(kinds[index] for index in chosen)
    if groups := getattr(config, "num_hidden_groups", 0):
        # A config can only share layers in equal runs. If the chosen layers do not form such runs, none is shared.
        owners = [index * groups // config.num_hidden_layers for index in chosen]
        kept = sorted(set(owners))
        even = owners == [kept[place * len(kept) // len(chosen)] for place in range(len(chosen))]
        changes["num_hidden_groups"] = len(kept) if even else len(chosen)
    return dataclasses.replace(config, **changes)


def layer_subset(source: Pretrained, chosen: Sequence[int], dropout: float | None = None) -> Pretrained:
    """``source`` with only the ``chosen`` layers, numbered in order of use. It calls ``make_plain(source)``."""
    make_plain(source.model)
    config = config_of_layers(source.config, chosen)
    model, stack = build(config, source.task, source.config_keys, dropout), source.model.stack()
    rest = [item for item in named_parameters(source.model).items() if not item[0].startswith("layers.")]
    model.update(tree_unflatten(rest))
    for layer, index in zip(model.stack(), chosen, strict=True):
        if dict(tree_flatten(layer.parameters())).keys() != dict(tree_flatten(stack[index].parameters())).keys():
            raise MlxMlmError(
                f"The first layer of a {config.model_type} differs from the others, so layer {index} cannot take "
                "its place. Begin --student-layers with 0."
            )
        layer.update(stack[index].parameters())
    return dataclasses.replace(source, model=model, config=config)
