"""Write a model and its tokenizer as a folder."""

from collections.abc import Mapping
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import replacing, write_text
from mlx_mlm.pretrained.arrays import DTYPES
from mlx_mlm.pretrained.config_files import CONFIG, config_json
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.loading import Pretrained, named_parameters
from mlx_mlm.pretrained.matching import BIAS
from mlx_mlm.pretrained.safetensors_files import safetensors_header
from mlx_mlm.pretrained.settings import ConvertSettings
from mlx_mlm.pretrained.text_files import to_json
from mlx_mlm.pretrained.tokenizer_files import TOKENIZER, TOKENIZER_CONFIG, tokenizer_config_json
from mlx_mlm.pretrained.weight_files import LAYOUT_KEY, LAYOUT_VERSION, WEIGHTS

MODEL_FILES = (WEIGHTS, TOKENIZER, TOKENIZER_CONFIG, CONFIG)


def save(pretrained: Pretrained, folder: Path, *, layout: str = "hf", dtype: str | None = None) -> None:
    """Write the model's present parameters, in ``dtype`` or as they are, with its config and tokenizer.

    ``layout`` is "hf" or "mlx". Each file is replaced atomically.
    config.json comes last, so a new folder that has it is complete.
    """
    ConvertSettings(to=layout, dtype=dtype)
    config, tensors = pretrained.config, named_parameters(pretrained.model)
    metadata = {"format": "mlx", LAYOUT_KEY: str(LAYOUT_VERSION)}
    if layout == "hf":
        family = FAMILIES[config.model_type]
        metadata = {"format": "pt"}
        tensors = {family.hf_name(name): array for name, array in tensors.items()}
        if family.bias_alias and not config.tie_word_embeddings:
            # transformers 5 unties the bias with the matrix, and would start the one that it applies at zero.
            tensors[family.bias_alias] = tensors[family.hf_name(BIAS)]
    present = {str(array.dtype).rpartition(".")[2] for array in tensors.values()}
    # transformers 5 casts every tensor to the config's dtype, so mixed ones name the dtype that holds them all.
    keys = config_json(config, pretrained.config_keys, dtype or (present.pop() if len(present) == 1 else "float32"))

    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / WEIGHTS) as temporary:
        write_tensors(temporary, tensors, metadata, getattr(mx, dtype) if dtype else None)
    write_text(folder / TOKENIZER, pretrained.tokenizer.backend.to_str())
    write_text(folder / TOKENIZER_CONFIG, to_json(tokenizer_config_json(pretrained.tokenizer, config)))
    write_text(folder / CONFIG, to_json(keys))


def write_tensors(
    path: Path, tensors: Mapping[str, mx.array], metadata: Mapping[str, str], dtype: mx.Dtype | None
) -> None:
    """One tensor at a time, straight from MLX's buffers."""
    codes = {value: code for code, value in DTYPES.items()}
    # The widest first, so that every tensor is aligned.
    ordered = dict(sorted(tensors.items(), key=lambda item: (-(dtype or item[1].dtype).size, item[0])))
    described = {name: (codes[dtype or array.dtype], array.shape) for name, array in ordered.items()}
    with path.open("wb") as file:
        file.write(safetensors_header(described, metadata))
        for name, array in ordered.items():
            written = array.astype(dtype or array.dtype)
            if written.dtype != array.dtype and mx.any(mx.isinf(written)) and not mx.any(mx.isinf(array)):
                raise MlxMlmError(f"{name} holds values too large for 16 bits. Choose --dtype bfloat16 or float32.")
            file.write(np.ascontiguousarray(written.view(mx.uint8)).data)
