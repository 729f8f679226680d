"""Write a model and its tokenizer as a folder."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import replacing, write_text
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.ops.matrices import dense
from mlx_mlm.pretrained.arrays import DTYPES
from mlx_mlm.pretrained.config_files import CONFIG, config_json
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.loading import Pretrained, named_parameters
from mlx_mlm.pretrained.matching import BIAS
from mlx_mlm.pretrained.quantization import quantization_of
from mlx_mlm.pretrained.safetensors_files import safetensors_header
from mlx_mlm.pretrained.settings import ConvertSettings
from mlx_mlm.pretrained.text_files import to_json
from mlx_mlm.pretrained.tokenizer_files import TOKENIZER, TOKENIZER_CONFIG, tokenizer_config_json
from mlx_mlm.pretrained.weight_files import LAYOUT_KEY, LAYOUT_VERSION, LORA_SCALE_KEY, WEIGHTS

MODEL_FILES = (WEIGHTS, TOKENIZER, TOKENIZER_CONFIG, CONFIG)

Tensor = mx.array | Callable[[], mx.array]  # a function's result is computed when its turn comes, and then let go


def save(
    pretrained: Pretrained, folder: Path, *, layout: str = "hf", dtype: str | None = None, merge: bool = True
) -> None:
    """Write the model's present parameters, in ``dtype`` or as they are, with its config and tokenizer.

    The ``layout`` "mlx" holds quantised matrices and adapters as they are. "hf" holds floats, with the adapters
    merged in, or without ``merge`` left out. Each file is replaced atomically.
    config.json comes last, so a new folder that has it is complete.
    """
    ConvertSettings(to=layout, dtype=dtype)
    config, model = pretrained.config, pretrained.model
    tensors: dict[str, Tensor] = dict(named_parameters(model))
    metadata = {"format": "mlx", LAYOUT_KEY: str(LAYOUT_VERSION)}
    if scales := {adapter.scale for adapter in model.adapters().values()}:
        (metadata[LORA_SCALE_KEY],) = map(repr, scales)  # one for them all
    if layout == "hf":
        family = FAMILIES[config.model_type]
        metadata = {"format": "pt"}
        tensors = {family.hf_name(name, pretrained.task): tensor for name, tensor in _floats(model, merge).items()}
        if family.bias_alias and "head" in model and not config.tie_word_embeddings:
            # transformers 5 unties the bias with the matrix, and would start the one that it applies at zero.
            tensors[family.bias_alias] = tensors[family.hf_name(BIAS)]
    present = {str(_array(tensor).dtype).rpartition(".")[2] for tensor in tensors.values()} - {"uint32"}
    # transformers 5 casts every tensor to the config's dtype, so mixed ones name the dtype that holds them all.
    stored = dtype or (present.pop() if len(present) == 1 else "float32")
    keys = config_json(config, pretrained.config_keys, stored, pretrained.task)
    if layout == "mlx" and (quantization := quantization_of(model)):
        keys["quantization"] = quantization

    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / WEIGHTS) as temporary:
        write_tensors(temporary, tensors, metadata, getattr(mx, dtype) if dtype else None)
    write_text(folder / TOKENIZER, pretrained.tokenizer.backend.to_str())
    write_text(folder / TOKENIZER_CONFIG, to_json(tokenizer_config_json(pretrained.tokenizer, config)))
    write_text(folder / CONFIG, to_json(keys))


def _floats(model: MaskedLM, merge: bool) -> dict[str, Tensor]:
    """The parameters of the plain model."""
    tensors: dict[str, Tensor] = dict(named_parameters(model))
    for name, module in model.matrices().items():
        for part in ("scales", "biases", "lora_a", "lora_b"):
            tensors.pop(f"{name}.{part}", None)
        unadapted = functools.partial(dense, module.matrix, module.matrix.dtype)
        tensors[f"{name}.weight"] = module.merged if merge else unadapted
    return tensors


def _array(tensor: Tensor) -> mx.array:
    return tensor if isinstance(tensor, mx.array) else tensor()


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], dtype: mx.Dtype | None
) -> None:
    """One tensor at a time, straight from MLX's buffers. ``dtype`` is for the floats."""
    codes = {value: code for code, value in DTYPES.items()}
    kinds = {name: _array(tensor).dtype for name, tensor in tensors.items()}
    kinds = {name: kind if kind == mx.uint32 else dtype or kind for name, kind in kinds.items()}
    # The widest first, so that every tensor is aligned.
    ordered = sorted(tensors, key=lambda name: (-kinds[name].size, name))
    described = {name: (codes[kinds[name]], _array(tensors[name]).shape) for name in ordered}
    with path.open("wb") as file:
        file.write(safetensors_header(described, metadata))
        for name in ordered:
            array = _array(tensors[name])
            written = array.astype(kinds[name])
            if written.dtype != array.dtype and mx.any(mx.isinf(written)) and not mx.any(mx.isinf(array)):
                raise MlxMlmError(f"{name} holds values too large for 16 bits. Choose --dtype bfloat16 or float32.")
            file.write(np.ascontiguousarray(written.view(mx.uint8)).data)
