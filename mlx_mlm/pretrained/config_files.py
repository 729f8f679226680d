"""config.json: read as transformers 4 or 5 wrote it, and written so that both read the same model."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.config import ClassifierConfig, EncoderConfig
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import MASKED_LM, BadValue, checked, class_named
from mlx_mlm.pretrained.generation_kind import for_saving, from_causal_bert, with_valid_kind
from mlx_mlm.pretrained.text_files import read_object

log = logging.getLogger(__name__)

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
C = TypeVar("C", EncoderConfig, ClassifierConfig)

# Options that change what a model computes and are not implemented. Each must be absent, null, false or empty.
_UNSUPPORTED = (
    *("is_decoder", "is_causal", "add_cross_attention", "pruned_heads", "quantization_config", "rope_scaling"),
    "configuration_files",  # other configs, of which transformers picks one by its version
)
# Keys that describe the run that wrote the file, and would be wrong in a file that we write.
_NOT_SAVED = (
    *("_name_or_path", "transformers_version", "_attn_implementation_autoset"),
    *("auto_map", "quantization", "tokenizer_class", "transformers_weights"),
)


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except BadValue as error:
        raise MlxMlmError(f"{path}: {error}. Correct it, or choose another checkpoint.") from None


def read_keys(path: Path) -> dict[str, Any]:
    """The keys of a config.json as transformers spells them, whatever code it was published with."""
    source = read_object(path)
    for name, family in FAMILIES.items():
        if source.get("model_type") in (name, family.published_type or name):
            with _explaining(path):
                return family.respell(source)
    return source


def read_config(path: Path) -> tuple[EncoderConfig, dict[str, Any]]:
    """The config, and the file's own keys, which :func:`config_json` writes back."""
    source = from_causal_bert(read_keys(path))
    model_type = source.get("model_type")
    if model_type is None:
        # Early checkpoints name their class only.
        kind = class_named(source)
        stems = {family.architecture.partition("For")[0]: name for name, family in FAMILIES.items()}
        model_type = stems.get(kind.split("For")[0].removesuffix("Model"))
    if model_type is None:
        raise MlxMlmError(f'{path} has no "model_type". Add it: one of {", ".join(FAMILIES)}.')
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise MlxMlmError(
            f"{path}: models of type {model_type!r} are not supported. Choose one of type {', '.join(FAMILIES)}."
        )
    with _explaining(path):
        # One that has no model_type has not been respelled yet.
        source = source if source.get("model_type") else FAMILIES[model_type].respell(source)
        return _parse(model_type, source), with_valid_kind(source, str(path.parent))


def _parse(model_type: str, source: Mapping[str, Any]) -> EncoderConfig:
    family = FAMILIES[model_type]
    for key in _UNSUPPORTED:
        if source.get(key):
            raise BadValue(key, source[key], "absent, since that option is not supported")
    if source.get("transformers_weights") not in (None, "model.safetensors", "model.safetensors.index.json"):
        raise BadValue(
            "transformers_weights",
            source["transformers_weights"],
            "absent, with that file renamed to model.safetensors",
        )
    if source.get("auto_map"):
        log.warning("config.json names custom code (auto_map). It is not run: the model is read as %s.", model_type)
    values: dict[str, Any] = {"model_type": model_type, **family.fixed, **family.read(source)}
    for field in dataclasses.fields(family.config):
        if field.name in values:
            continue
        key = family.keys.get(field.name, field.name)
        value = source.get(field.name, source.get(key))
        if value is None:
            value = family.defaults.get(field.name, field.default)
        values[field.name] = checked(key, value, field.type)
    config = family.resolve(family.config(**values))

    heads = config.num_attention_heads
    if family.splits_width and config.hidden_size % heads:
        key = family.keys.get("num_attention_heads", "num_attention_heads")
        raise BadValue(key, heads, f"a number that splits the width {config.hidden_size} into equal heads")
    if config.pad_token_id >= config.vocab_size:
        raise BadValue("pad_token_id", config.pad_token_id, f"below vocab_size, {config.vocab_size}")
    if config.max_length < 3:
        raise BadValue("max_position_embeddings", config.max_position_embeddings, "enough for three tokens")
    return config


def with_dropout(config: C, rate: float | None) -> C:
    """``config`` with every dropout rate set to ``rate``. None changes nothing."""
    rates: dict[str, Any] = {field.name: rate for field in dataclasses.fields(config) if "dropout" in field.name}
    return config if rate is None else dataclasses.replace(config, **rates)


def config_json(config: EncoderConfig, source: Mapping[str, Any], dtype: str, task: str = MASKED_LM) -> dict[str, Any]:
    """The keys to write: ``config`` as transformers 4 and 5 spell it, and the keys of ``source`` that we ignore."""
    family = FAMILIES[config.model_type]
    keys = {key: value for key, value in source.items() if key not in (*_NOT_SAVED, *family.keys)}
    for name, value in dataclasses.asdict(config).items():
        if name not in family.fixed:
            keys[family.keys.get(name, name)] = value
    keys |= {"architectures": [family.head(task).architecture], "dtype": dtype, "torch_dtype": dtype}
    family.write(config, keys)
    return for_saving(keys, task)
