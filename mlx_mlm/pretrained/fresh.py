"""A model with newly drawn weights, in the shape of a loaded one."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.pretrained.families.base import MASKED_LM
from mlx_mlm.pretrained.loading import Pretrained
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
    """``config`` must fit ``tokenizer``. ``files`` are those that either was read from; the rest is as in ``load``."""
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
    # No file holds these weights, so the digest is of what decides them.
    recipe = json.dumps([dataclasses.asdict(config), tokenizer.fingerprint, seed], sort_keys=True)
    pretrained.fingerprint = hashlib.sha256(recipe.encode()).hexdigest()
    return pretrained
