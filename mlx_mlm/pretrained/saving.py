"""Write a model as a folder: in Hugging Face's layout, in the MLX layout, or as adapters for PEFT."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import replacing, write_text
from mlx_mlm.common.outputs import checked_folder, expanded, is_same
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.ops.matrices import dense
from mlx_mlm.pretrained.arrays import DTYPES, read_bits
from mlx_mlm.pretrained.companion_files import copy_companions, with_sentence_files
from mlx_mlm.pretrained.config_files import CONFIG, GENERATION_CONFIG, config_json
from mlx_mlm.pretrained.cross_encoder import cross_encoder_files
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import ENCODER, MASKED_LM, SEQUENCE, TOKEN, Bare
from mlx_mlm.pretrained.generation_kind import for_saving
from mlx_mlm.pretrained.loading import Pretrained, load_for, named_parameters
from mlx_mlm.pretrained.matrices import make_plain, quantization_of, quantize_model
from mlx_mlm.pretrained.model_folder import rewriting_model, writing_model
from mlx_mlm.pretrained.model_names import local_name, located
from mlx_mlm.pretrained.sentence_files import dense_place, recipe_files, replace_files
from mlx_mlm.pretrained.settings import ConvertSettings
from mlx_mlm.pretrained.tensor_names import BIAS, as_written
from mlx_mlm.pretrained.text_files import to_json
from mlx_mlm.pretrained.tokenizer_files import TOKENIZER, TOKENIZER_CONFIG, tokenizer_config_json
from mlx_mlm.pretrained.weight_files import (
    CARRIED,
    HEAD_KEY,
    ITEM_SIZES,
    LAYOUT_KEY,
    LAYOUT_VERSION,
    LORA_SCALE_KEY,
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    PREFIX_KEY,
    WEIGHTS,
    Stored,
    safetensors_header,
)

MODEL_FILES = (WEIGHTS, TOKENIZER, TOKENIZER_CONFIG, CONFIG)

# A function is called only when its tensor is written, to save memory. A stored tensor is copied bit for bit.
Tensor = mx.array | Callable[[], mx.array] | Stored
BASE = "base"
_TASK_TYPES = {SEQUENCE: "SEQ_CLS", TOKEN: "TOKEN_CLS"}  # PEFT has none for masked language models


def save(
    pretrained: Pretrained, folder: Path, *, layout: str = "hf", dtype: str | None = None, merge: bool = True
) -> None:
    """Write the model's current parameters, in ``dtype`` or as they are, with its other files and what it carries.

    The ``layout`` "mlx" holds quantised matrices and adapters as they are. "hf" holds floats. Its adapters are
    merged in if ``merge``, and left out otherwise. Each file is replaced atomically.
    config.json comes last, so a new folder that has it is complete.
    """
    ConvertSettings(to=layout, dtype=dtype)
    config, model = pretrained.config, pretrained.model
    tensors, metadata = _hf_layout(pretrained, merge) if layout == "hf" else _mlx_layout(pretrained)
    codes = {_described(tensor, None)[0] for tensor in tensors.values()}
    present = {str(DTYPES[code]).rpartition(".")[2] for code in codes & DTYPES.keys()} - {"uint32"}
    # transformers 5 casts every tensor to the config's dtype, so mixed dtypes are declared as float32.
    stored = dtype or (present.pop() if len(present) == 1 else "float32")
    keys = config_json(config, pretrained.config_keys, stored, pretrained.task) | dict(pretrained.carried.keys)
    keys = for_saving(keys, pretrained.task)  # A carried class is the one that a causal model was read as.
    if layout == "mlx" and (quantization := quantization_of(model)):
        keys["quantization"] = quantization

    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / WEIGHTS) as temporary:
        write_tensors(temporary, tensors, metadata, getattr(mx, dtype) if dtype else None)
    write_text(folder / TOKENIZER, pretrained.tokenizer.backend.to_str())
    write_text(folder / TOKENIZER_CONFIG, to_json(tokenizer_config_json(pretrained.tokenizer, config)))
    for name, text in cross_encoder_files(pretrained).items():
        write_text(folder / name, text)
    replace_files(folder, pretrained.carried.files)
    if pretrained.generation_config is not None:
        replace_files(folder, {GENERATION_CONFIG: pretrained.generation_config})
    if "dense" in model:
        _save_dense(pretrained, folder, getattr(mx, dtype) if dtype else None)
    write_text(folder / CONFIG, to_json(keys))


def _save_dense(pretrained: Pretrained, folder: Path, dtype: mx.Dtype | None) -> None:
    """In either layout, Dense modules have folders of their own, which the recipe's files name."""
    assert pretrained.recipe
    replace_files(folder, recipe_files(pretrained.recipe, pretrained.config.hidden_size))
    for index, module in enumerate(pretrained.model.dense):
        with replacing(folder / dense_place(index) / WEIGHTS) as temporary:
            write_tensors(temporary, dict(tree_flatten(module.parameters())), {"format": "pt"}, dtype)


def _without_dense(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("dense.")}


def _mlx_layout(pretrained: Pretrained) -> tuple[dict[str, Tensor], dict[str, str]]:
    tensors = _without_dense(named_parameters(pretrained.model))
    tensors |= {CARRIED + name: tensor for name, tensor in pretrained.carried.tensors.items()}
    metadata = {"format": "mlx", LAYOUT_KEY: str(LAYOUT_VERSION), HEAD_KEY: pretrained.task}
    if pretrained.carried.prefixed:
        metadata[PREFIX_KEY] = FAMILIES[pretrained.config.model_type].prefix
    if scales := {adapter.scale for adapter in pretrained.model.adapters().values()}:
        (metadata[LORA_SCALE_KEY],) = map(repr, scales)  # all adapters share one scale
    return tensors, metadata


def _hf_layout(pretrained: Pretrained, merge: bool) -> tuple[dict[str, Tensor], dict[str, str]]:
    family, carried = FAMILIES[pretrained.config.model_type], pretrained.carried
    task = MASKED_LM if pretrained.task == ENCODER else pretrained.task
    tensors: dict[str, Tensor] = dict(carried.tensors)
    tensors |= {family.hf_name(name, task): tensor for name, tensor in _floats(pretrained.model, merge).items()}
    if family.bias_alias and family.hf_name(BIAS) in tensors and not pretrained.config.tie_word_embeddings:
        # transformers 5 unties the bias with the matrix, and would fill a missing decoder bias with zeros.
        tensors[family.bias_alias] = tensors[family.hf_name(BIAS)]
    tensors = {name: _joined([tensors[part] for part in parts]) for name, parts in as_written(tensors, family).items()}
    for name in list(tensors):
        if bare := family.bare_named(in_file := name.removesuffix(".weight")):
            tensors[in_file] = functools.partial(
                _as_bare, tensors.pop(name), bare, pretrained.config.num_attention_heads
            )
    if pretrained.task == ENCODER and not carried.prefixed:
        tensors = {name.removeprefix(family.prefix): tensor for name, tensor in tensors.items()}
    return tensors, {"format": "pt"}


def _joined(parts: list[Any]) -> Tensor:
    """One tensor with the rows of all."""
    if len(parts) == 1:
        return parts[0]
    return lambda: mx.concatenate([part if isinstance(part, mx.array) else part() for part in parts])


def _as_bare(tensor: Any, bare: Bare, heads: int) -> mx.array:
    array = tensor if isinstance(tensor, mx.array) else tensor()
    array = array.T if bare.transposed else array
    return mx.contiguous(array).reshape(*array.shape[:-1], heads if bare.by_head else 1, -1)


def _floats(model: MaskedLM, merge: bool) -> dict[str, Tensor]:
    """The model's parameters, dequantised and without separate adapters."""
    tensors: dict[str, Tensor] = dict(named_parameters(model))
    for name, module in model.matrices().items():
        for part in ("scales", "biases", "lora_a", "lora_b"):
            tensors.pop(f"{name}.{part}", None)
        unadapted = functools.partial(dense, module.matrix, module.matrix.dtype)
        tensors[f"{name}.weight"] = module.merged if merge else unadapted
    return _without_dense(tensors)


def _described(tensor: Tensor, dtype: mx.Dtype | None) -> tuple[str, tuple[int, ...]]:
    """The dtype that a tensor is written in, under safetensors' name, and its shape."""
    if isinstance(tensor, Stored):
        return tensor.dtype, tensor.shape
    array = tensor if isinstance(tensor, mx.array) else tensor()
    kind = array.dtype if array.dtype == mx.uint32 else dtype or array.dtype
    return next(code for code, value in DTYPES.items() if value == kind), array.shape


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], dtype: mx.Dtype | None
) -> None:
    """One tensor at a time, straight from MLX's buffers. ``dtype`` is for the floats."""
    described = {name: _described(tensor, dtype) for name, tensor in tensors.items()}
    # The widest first, so that every tensor is aligned.
    ordered = sorted(tensors, key=lambda name: (-ITEM_SIZES[described[name][0]], name))
    with path.open("wb") as file:
        file.write(safetensors_header({name: described[name] for name in ordered}, metadata))
        for name in ordered:
            tensor = tensors[name]
            if isinstance(tensor, Stored):
                file.write(read_bits(tensor).tobytes())
                continue
            array = tensor if isinstance(tensor, mx.array) else tensor()
            written = array.astype(DTYPES[described[name][0]])
            if written.dtype != array.dtype and mx.any(mx.isinf(written)) and not mx.any(mx.isinf(array)):
                raise MlxMlmError(f"{name} holds values too large for 16 bits. Choose --dtype bfloat16 or float32.")
            data = (written if written.ndim else written[None]).view(mx.uint8)
            mx.eval(data)  # A GPU's error cannot be caught while NumPy is reading an array.
            file.write(np.ascontiguousarray(data).data)


def fits_peft(pretrained: Pretrained) -> bool:
    """PEFT adapts layers, so it cannot hold an adapter of a bare tensor."""
    family = FAMILIES[pretrained.config.model_type]
    names = (family.hf_name(f"{name}.weight", pretrained.task) for name in pretrained.model.adapters())
    return not any(family.bare_named(name.removesuffix(".weight")) for name in names)


def save_peft(pretrained: Pretrained, folder: Path, base: str) -> None:
    """``base`` is the Hub id or folder from which transformers gets the model under the adapters."""
    family, adapters = FAMILIES[pretrained.config.model_type], pretrained.model.adapters()
    task = pretrained.task
    modules = {family.hf_name(f"{name}.weight", task).removesuffix(".weight"): item for name, item in adapters.items()}
    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": factor
        for module, adapter in modules.items()
        for letter, factor in (("A", adapter.a), ("B", adapter.b))
    }
    if task in _TASK_TYPES:  # PEFT reads modules of such names from the adapter, and not from its base.
        named = ((family.hf_name(name, task), value) for name, value in named_parameters(pretrained.model).items())
        tensors |= {f"base_model.model.{name}": value for name, value in named if "classifier." in name}
    first = next(iter(adapters.values()))
    rank = first.a.shape[0]
    alpha = round(first.scale * rank, 12)
    named_as = {"model_type": pretrained.config.model_type, "architectures": [family.head(task).architecture]}
    (architecture,) = for_saving(pretrained.config_keys | named_as, task)["architectures"]
    config = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES.get(task),
        "auto_mapping": {"base_model_class": architecture, "parent_library": "transformers"},
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(modules),
        "inference_mode": True,
    }
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / PEFT_WEIGHTS) as temporary:
        write_tensors(temporary, tensors, {"format": "pt"}, None)
    write_text(folder / PEFT_CONFIG, to_json(config))


def convert(
    source: str | os.PathLike[str],
    dest: str | os.PathLike[str] | None = None,
    *,
    to: str = ConvertSettings.to,
    dtype: str | None = ConvertSettings.dtype,
    quantize: int | None = ConvertSettings.quantize,
    overwrite: bool = ConvertSettings.overwrite,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Path:
    """Write ``source``, a Hub id or a folder in either layout, to the folder ``dest``, which is returned.

    ``to`` is "mlx" or "hf". By default the folder is ``weights/NAME-TO``, followed by any ``dtype`` and bits.
    ``quantize`` is 4 or 8; "hf" dequantises. LoRA adapters are merged. Heads that mlx-mlm does not run are kept,
    and so are the other files of the model's folder.
    """
    settings = ConvertSettings(to=to, dtype=dtype, quantize=quantize, overwrite=overwrite)
    source = located(source, revision, subfolder)
    if dest is None:
        name = Path(source).resolve().name if Path(source).is_dir() else local_name(os.fspath(source))
        bits = f"{settings.quantize}bit" if settings.quantize else None
        dest = Path("weights", "-".join(filter(None, [name, settings.to, settings.dtype, bits])))
    folder = checked_folder(dest)
    in_place = is_same(folder, expanded(source))
    if not in_place:
        writing = writing_model(folder, overwrite=settings.overwrite, models=[source])
    elif settings.quantize:
        raise MlxMlmError(f"Quantising cannot be undone, so it does not replace {folder}. Give another folder.")
    elif (folder / PEFT_CONFIG).exists():
        raise MlxMlmError(f"{folder} has a PEFT adapter, which would be applied twice. Give another folder.")
    else:
        writing = rewriting_model(folder, overwrite=settings.overwrite)
    with writing as staging:
        pretrained = _converted(source, settings)
        if in_place:  # The tokenizer's files stay as they are, and so must the key that says how to read them.
            named = {key: value for key, value in pretrained.config_keys.items() if key == "tokenizer_class"}
            pretrained.carried = replace(pretrained.carried, keys={**pretrained.carried.keys, **named})
        save(pretrained, staging, layout=settings.to, dtype=settings.dtype)
        if not in_place:
            copy_companions(pretrained, staging)
    return folder


def _converted(source: str | os.PathLike[str], settings: ConvertSettings) -> Pretrained:
    pretrained = with_sentence_files(load_for(source, None, whole=True))
    if pretrained.model.adapters():
        make_plain(pretrained.model)
    if settings.quantize:
        quantize_model(pretrained.model, settings.quantize)
    return pretrained
