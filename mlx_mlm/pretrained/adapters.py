"""LoRA adapters: putting new ones on a model, and making room for those of a checkpoint."""

import math
from collections.abc import Collection

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.layers import Linear, MaskedLM
from mlx_mlm.ops.frozen_linear import LowRank
from mlx_mlm.pretrained.stored import damaged
from mlx_mlm.pretrained.weight_files import LORA_SCALE_KEY, Listing

_CROSS_ATTENTION = ("cross_query", "cross_key", "cross_value", "cross_out")
_GROUPS = {
    "attention": ("query", "key", "value", "qkv", "attention_out", *_CROSS_ATTENTION),
    "mlp": ("mlp_in", "mlp_gate", "mlp_up", "mlp_out"),
    "head": ("dense",),
}


def targeted(model: MaskedLM, targets: Collection[str], first_layer: int) -> list[Linear]:
    """The linear layers that ``targets`` name, singly or in groups, from encoder layer ``first_layer`` up."""
    decoding = model.get("decoder_layers", [])
    parts = [*model.layers[first_layer:], *decoding, model.get("head", {})]
    own = [name for name, module in (decoding or model.layers)[0].items() if isinstance(module, Linear)]
    for target in targets:
        if target not in (*_GROUPS, *own):
            raise MlxMlmError(
                f"--lora-targets cannot be {target!r} for this model. Choose from {', '.join([*_GROUPS, *own])}."
            )
    names = sorted({name for target in targets for name in _GROUPS.get(target, [target])})
    return [part[name] for part in parts for name in names if name in part]


def add_adapters(layers: list[Linear], rank: int, alpha: float, seed: int) -> None:
    """Adapters that change nothing yet, drawn as PEFT draws them."""
    random = np.random.default_rng([seed, 0x6C6F7261])
    for layer in layers:
        outputs, inputs = layer.matrix.shape
        a = random.uniform(-1, 1, (rank, inputs)) / math.sqrt(inputs)
        layer.set_adapter(LowRank(mx.array(a.astype(np.float32)), mx.zeros((outputs, rank)), alpha / rank))
    mx.eval([layer.parameters() for layer in layers])


def expect_adapters(model: MaskedLM, listing: Listing) -> None:
    """Give a new model the parameters of the adapters that the file holds."""
    for name, module in model.matrices().items():
        a = listing.tensors.get(f"{name}.lora_a")
        if a is None or not isinstance(module, Linear):
            continue
        try:
            scale = float(str(listing.lora_scale))
        except ValueError:
            scale = math.nan
        if not math.isfinite(scale):
            raise damaged(a.path, f"it has adapters, but no number for {LORA_SCALE_KEY}")
        if len(a.shape) != 2 or not 0 < a.shape[0] <= model.config.hidden_size:
            raise damaged(a.path, f"the adapter of {name!r} has the shape {a.shape}")
        (outputs, inputs), rank = module.matrix.shape, a.shape[0]
        module.set_adapter(LowRank(mx.zeros((rank, inputs)), mx.zeros((outputs, rank)), scale))
