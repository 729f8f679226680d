"""config.json: read as transformers 4 or 5 wrote it, and written so that both read the same model."""

import dataclasses
import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.config import ACTIVATIONS, BertConfig, EncoderConfig, ModernBertConfig
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.text_files import read_object

log = logging.getLogger(__name__)

CONFIG = "config.json"
MAX_LAYERS = 1000
MAX_SIZE = 100_000_000

_FULL, _SLIDING = "full_attention", "sliding_attention"
_THETAS = {_FULL: "global_rope_theta", _SLIDING: "local_rope_theta"}
_MAY_BE_ZERO = ("pad_token_id", "type_vocab_size", "initializer_range")
# Options that change what a model computes and are not implemented. Each must be absent, null, false or empty.
_UNSUPPORTED = ("is_decoder", "add_cross_attention", "pruned_heads", "quantization_config", "rope_scaling")
# Keys that describe the run that wrote the file, and would mislead in ours.
_NOT_CARRIED = (
    *("_name_or_path", "transformers_version", "_attn_implementation_autoset"),
    *("sliding_window", "auto_map", "quantization"),
)


class _BadValue(Exception):
    def __init__(self, key: str, value: Any, wanted: str) -> None:
        super().__init__(f"{key} is {json.dumps(value)[:80]}, but must be {wanted}")


def read_config(path: Path) -> tuple[EncoderConfig, dict[str, Any]]:
    """The config, and the file's own keys, which :func:`config_json` carries over."""
    source = read_object(path)
    model_type = source.get("model_type")
    if model_type is None:
        # Early checkpoints name their class only.
        named = source.get("architectures")
        kind = str(named[0]) if isinstance(named, list) and named else ""
        stems = {family.architecture.removesuffix("ForMaskedLM"): name for name, family in FAMILIES.items()}
        model_type = stems.get(kind.split("For")[0].removesuffix("Model"))
    if model_type is None:
        raise MlxMlmError(f'{path} has no "model_type". Add it: one of {", ".join(FAMILIES)}.')
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise MlxMlmError(
            f"{path}: models of type {model_type!r} are not supported. Choose one of type {', '.join(FAMILIES)}."
        )
    try:
        return _parse(model_type, source), source
    except _BadValue as error:
        raise MlxMlmError(f"{path}: {error}. Correct it, or choose another checkpoint.") from None


def _parse(model_type: str, source: Mapping[str, Any]) -> EncoderConfig:
    family = FAMILIES[model_type]
    for key in _UNSUPPORTED:
        if source.get(key):
            raise _BadValue(key, source[key], "absent, since that option is not supported")
    if source.get("auto_map"):
        log.warning("config.json names code of its own (auto_map). It is not run: the model is read as %s.", model_type)
    modern = family.config is ModernBertConfig
    if modern:
        source = {**source, **_thetas(source)}
    elif source.get("position_embedding_type") not in (None, "absolute"):
        raise _BadValue("position_embedding_type", source["position_embedding_type"], '"absolute"')

    values: dict[str, Any] = {"model_type": model_type, **family.fixed}
    for field in dataclasses.fields(family.config):
        if field.name in values or field.name == "layer_types":
            continue
        key = family.keys.get(field.name, field.name)
        value = source.get(field.name, source.get(key))
        if value is None:
            value = family.defaults.get(field.name, field.default)
        values[field.name] = _checked(key, value, field.type, MAX_LAYERS if "layers" in key else MAX_SIZE)
    if family.head_follows_activation:
        values["head_act"] = values["hidden_act"]
    if modern:
        values["layer_types"] = _layer_types(source, values["num_hidden_layers"])
    config = family.config(**values)

    heads = config.num_attention_heads
    if config.hidden_size % (2 * heads if modern else heads):
        parts = "equal heads of even width" if modern else "equal heads"
        key = family.keys.get("num_attention_heads", "num_attention_heads")
        raise _BadValue(key, heads, f"a number that splits the width {config.hidden_size} into {parts}")
    if config.pad_token_id >= config.vocab_size:
        raise _BadValue("pad_token_id", config.pad_token_id, f"below vocab_size, {config.vocab_size}")
    if config.max_length < 3:
        raise _BadValue("max_position_embeddings", config.max_position_embeddings, "enough for three tokens")
    if isinstance(config, BertConfig) and "type_vocab_size" not in family.fixed and not config.type_vocab_size:
        raise _BadValue("type_vocab_size", 0, "at least 1")
    return config


def _checked(key: str, value: Any, kind: Any, largest: int = MAX_SIZE) -> Any:
    if kind is str:
        if value not in ACTIVATIONS:
            raise _BadValue(key, value, f"one of {', '.join(ACTIVATIONS)}")
        return value
    if kind is bool:
        if not isinstance(value, bool):
            raise _BadValue(key, value, "true or false")
        return value
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        raise _BadValue(key, value, "a number")
    if kind is int:
        least = 0 if key in _MAY_BE_ZERO else 1
        if value != math.floor(value) or not least <= value <= largest:
            raise _BadValue(key, value, f"a whole number from {least} to {largest:,}")
    elif "dropout" in key:
        if not 0 <= value < 1:
            raise _BadValue(key, value, "at least 0 and less than 1")
    elif value < 0 or (value == 0 and key not in _MAY_BE_ZERO):
        raise _BadValue(key, value, "more than 0")
    return kind(value)


def _thetas(source: Mapping[str, Any]) -> dict[str, Any]:
    """ModernBERT's two rotary bases. For each, the key of transformers 5 wins over that of 4."""
    parameters = source.get("rope_parameters") or {}
    if not isinstance(parameters, dict) or not all(
        kind in _THETAS and isinstance(entry, dict | None) for kind, entry in parameters.items()
    ):
        raise _BadValue("rope_parameters", parameters, f"an object with an object each for {_FULL} and {_SLIDING}")
    thetas: dict[str, Any] = {}
    for kind, old_key in _THETAS.items():
        entry = parameters.get(kind) or {}
        for key, plain in (("rope_type", "default"), ("type", "default"), ("partial_rotary_factor", 1.0)):
            if entry.get(key) not in (None, plain):
                raise _BadValue(f"rope_parameters.{kind}.{key}", entry[key], json.dumps(plain))
        theta = entry.get("rope_theta", source.get(old_key, getattr(ModernBertConfig, old_key)))
        # A null local base means the global one.
        thetas[old_key] = thetas.get(_THETAS[_FULL]) if theta is None else theta
        if thetas[old_key] is None:
            raise _BadValue(old_key, None, "a number")
    return thetas


def _pattern(every: int, layers: int) -> tuple[str, ...]:
    return tuple(_SLIDING if index % every else _FULL for index in range(layers))


def _layer_types(source: Mapping[str, Any], layers: int) -> tuple[str, ...]:
    listed = source.get("layer_types")
    if listed is None:
        key = "global_attn_every_n_layers"
        return _pattern(_checked(key, source.get(key, 3), int), layers)
    if not isinstance(listed, list) or len(listed) != layers or any(kind not in (_FULL, _SLIDING) for kind in listed):
        raise _BadValue("layer_types", listed, f"a list with {_FULL} or {_SLIDING} for each of {layers} layers")
    return tuple(listed)


def with_dropout(config: EncoderConfig, rate: float) -> EncoderConfig:
    rates: dict[str, Any] = {field.name: rate for field in dataclasses.fields(config) if "dropout" in field.name}
    return dataclasses.replace(config, **rates)


def config_json(config: EncoderConfig, source: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """The keys to write: ``config`` in both releases' spellings, over those of ``source`` that are not ours to know."""
    family = FAMILIES[config.model_type]
    keys = {key: value for key, value in source.items() if key not in (*_NOT_CARRIED, *family.keys)}
    for name, value in dataclasses.asdict(config).items():
        if name not in family.fixed:
            keys[family.keys.get(name, name)] = value
    keys |= {"architectures": [family.architecture], "dtype": dtype, "torch_dtype": dtype}
    if isinstance(config, ModernBertConfig):
        keys["rope_parameters"] = {
            kind: {"rope_type": "default", "rope_theta": getattr(config, key)} for kind, key in _THETAS.items()
        }
        keys["classifier_dropout"] = keys.get("classifier_dropout") or 0.0  # transformers 5 refuses null
        layers = config.num_hidden_layers
        every = next((n for n in range(1, layers + 1) if _pattern(n, layers) == config.layer_types), None)
        if every is None:
            keys.pop("global_attn_every_n_layers", None)
            log.warning(
                "transformers 4 cannot express this model's layer_types and would compute another model. "
                "Load it with transformers 5."
            )
        else:
            keys["global_attn_every_n_layers"] = every
    return keys
