"""Change a model's matrices in place: quantise them, add LoRA adapters, or make them plain floats again."""

import logging
import math
from collections.abc import Collection
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.layers import Linear, MaskedLM, MatrixModule
from mlx_mlm.ops.frozen_linear import LowRank
from mlx_mlm.ops.matrices import BITS, GROUP_SIZES, Quantized, dense, quantize
from mlx_mlm.pretrained.weight_files import LORA_SCALE_KEY, Listing, damaged

log = logging.getLogger(__name__)

# The tables of positions and types, a classifier and the head's dense layer are small, so they stay floats.
_LAYERS = ("layers.", "decoder_layers.")
_QUANTIZED = (*_LAYERS, "embeddings.tokens", "head.decoder")
_CROSS_ATTENTION = ("cross_query", "cross_key", "cross_value", "cross_out")
_GROUPS = {
    "attention": ("query", "key", "value", "qkv", "attention_out", *_CROSS_ATTENTION),
    "mlp": ("mlp_in", "mlp_gate", "mlp_up", "mlp_out"),
    "head": ("dense",),
}


def quantization_of(model: MaskedLM) -> dict[str, Any] | None:
    """How the model is quantised, in the form of MLX's config files."""
    for module in model.matrices().values():
        if isinstance(matrix := module.matrix, Quantized):
            return {"bits": matrix.bits, "group_size": matrix.group_size, "mode": "affine"}
    return None


def quantize_model(model: MaskedLM, bits: int, *, head: bool = True) -> None:
    """A matrix stays in floats if the group size does not divide its rows. ``head=False`` skips the head."""
    width = model.config.hidden_size
    if width % 32:
        raise _too_narrow(model)
    if present := quantization_of(model):
        if present["bits"] == bits:
            return
        log.warning("The model is in %d bits already, and keeps that error. Use the original.", present["bits"])
    group_size = 32 if width % 64 else 64
    for name, module in model.matrices().items():
        wanted = name.startswith(_QUANTIZED) and (head or not name.startswith("head."))
        if wanted and module.matrix.shape[1] % group_size == 0:
            _set_quantized(name, module, dense(module.matrix, module.matrix.dtype), bits, group_size)


def use_integer_products(model: MaskedLM) -> None:
    """Put the layers' matrices in 8 bits, with any adapters merged, and let their inputs be rounded too.

    A matrix of 4 bits stays as it is, and so does one whose width is no multiple of 32.
    """
    group_size = 32 if model.config.hidden_size % 64 else 64
    for name, module in model.matrices().items():
        if not isinstance(module, Linear) or not name.startswith(_LAYERS) or module.bits == 4:
            continue
        if (width := module.matrix.shape[1]) % 32:
            continue
        if module.bits is None or module.adapter is not None:
            _set_quantized(name, module, module.merged(), 8, 32 if width % 64 else group_size)
            module.set_adapter(None)
        # The kernels read float32, and would otherwise cast these in every pass.
        module.update({key: module[key].astype(mx.float32) for key in ("scales", "biases", "bias") if key in module})
        mx.eval(module.parameters())
        module.integers = True
    if not any(module.bits for module in model.matrices().values()):
        raise _too_narrow(model)


def _too_narrow(model: MaskedLM) -> MlxMlmError:
    width = model.config.hidden_size
    return MlxMlmError(f"--quantize needs a width that is a multiple of 32, and this model's is {width}. Omit it.")


def _set_quantized(name: str, module: MatrixModule, values: mx.array, bits: int, group_size: int) -> None:
    if not mx.isfinite(values.astype(mx.float32).sum()):  # quantising would hide it
        raise MlxMlmError(f"{name} holds NaN or infinity, so the weights are damaged. Choose another model.")
    module.set_matrix(quantize(values, bits, group_size))
    mx.eval(module.parameters())


def make_plain(model: MaskedLM) -> None:
    """Dequantise the model and merge its adapters, which leaves every matrix trainable."""
    for module in model.matrices().values():
        module.set_matrix(module.merged())
        if isinstance(module, Linear):
            module.set_adapter(None)
        mx.eval(module.weight)


def expect_quantized(model: MaskedLM, listing: Listing) -> None:
    """Prepare a new model for the file's quantised matrices. Their shapes give the bits and the group size."""
    for name, module in model.matrices().items():
        words, scales = (listing.tensors.get(f"{name}.{part}") for part in ("weight", "scales"))
        if words is None or scales is None:
            continue
        rows, columns = module.weight.shape
        bits = [bits for bits in BITS if words.shape[1:] == (columns * bits / 32,)]
        sizes = [size for size in GROUP_SIZES if scales.shape[1:] == (columns / size,)]
        if not bits or not sizes:
            raise damaged(words.path, f"{name!r} is not {columns} columns of 4 or 8 bits in groups of 32, 64 or 128")
        groups = mx.zeros((rows, scales.shape[1]))
        module.set_matrix(Quantized(mx.zeros((rows, words.shape[1]), mx.uint32), groups, groups, bits[0]))


def targeted(model: MaskedLM, targets: Collection[str], first_layer: int) -> list[Linear]:
    """The linear layers that ``targets`` name, singly or in groups, from encoder layer ``first_layer`` up."""
    decoder_layers = model.get("decoder_layers", [])
    parts = [*model.layers[first_layer:], *decoder_layers, model.get("head", {})]
    parts += [mlp for part in parts for mlp in part.get("mlps", ())]  # A layer may have more MLPs than its own.
    own = [name for name, module in (decoder_layers or model.layers)[0].items() if isinstance(module, Linear)]
    for target in targets:
        if target not in (*_GROUPS, *own):
            raise MlxMlmError(
                f"--lora-targets cannot be {target!r} for this model. Choose from {', '.join([*_GROUPS, *own])}."
            )
    names = sorted({name for target in targets for name in _GROUPS.get(target, [target])})
    return [part[name] for part in parts for name in names if name in part]


def add_adapters(layers: list[Linear], rank: int, alpha: float, seed: int) -> None:
    """Add adapters that are initialised as in PEFT, so that they do not change the output yet."""
    random = np.random.default_rng([seed, 0x6C6F7261])
    for layer in layers:
        outputs, inputs = layer.matrix.shape
        a = random.uniform(-1, 1, (rank, inputs)) / math.sqrt(inputs)
        layer.set_adapter(LowRank(mx.array(a.astype(np.float32)), mx.zeros((outputs, rank)), alpha / rank))
    mx.eval([layer.parameters() for layer in layers])


def expect_adapters(model: MaskedLM, listing: Listing) -> None:
    """Prepare a new model for the adapters in the file."""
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
