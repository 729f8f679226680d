"""The files that sentence-transformers keeps beside a model. The classes that they name are never imported."""

import contextlib
import functools
import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import replacing
from mlx_mlm.models.config import DenseConfig
from mlx_mlm.pretrained.config_files import CONFIG
from mlx_mlm.pretrained.families.base import BadValue, checked
from mlx_mlm.pretrained.hub import HubUnavailable, side_file
from mlx_mlm.pretrained.settings import POOLINGS, Recipe
from mlx_mlm.pretrained.text_files import GET_AGAIN, read_bytes, read_object, read_text, to_json
from mlx_mlm.pretrained.tokenizer_files import MODULES, TOKENIZER_CONFIG

log = logging.getLogger(__name__)

ENCODER_FILE, MODEL_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
_OLD_ENCODER_FILES = tuple(
    f"sentence_{family}_config.json"
    for family in ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_WITHOUT_WEIGHTS = ("Transformer", "Pooling", "Normalize")  # in a folder of their own
_DENSE_ACTIVATIONS = {  # by torch's class
    "activation.Tanh": "tanh",
    "linear.Identity": "identity",
    "activation.Sigmoid": "sigmoid",
    "activation.ReLU": "relu",
    "activation.GELU": "gelu",
    "activation.SiLU": "silu",
}
_MAX_MODULES = 32
CROSS_ENCODER = "CrossEncoder"  # a model_type in MODEL_FILE


def _encoder_values(task: str, output: str, feature: str) -> dict[str, Any]:
    """The keys of the encoder module of which only one value is supported, with that value."""
    unset = ("processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path")
    modalities = {"text": {"method": "forward", "method_output_name": output}}
    return {"transformer_task": task, "modality_config": modalities, "module_output_name": feature} | dict.fromkeys(
        unset
    )


_EMBEDDER = _encoder_values("feature-extraction", "last_hidden_state", "token_embeddings")
_SCORER = _encoder_values("sequence-classification", "logits", "scores")
_ON_THE_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
# Keys of the encoder module that hold arguments for transformers, and the arguments that change no result here.
_ARGUMENTS = ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs")
_HARMLESS = ("trust_remote_code", "attn_implementation", "add_pooling_layer", "torch_dtype", "dtype", "use_fast")


class SentenceFiles:
    """The sentence-transformers files of the model ``name`` in ``folder``. Each is downloaded when needed."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder

    def find(self, file: str) -> Path | None:
        try:
            return side_file(self.name, self.folder, file)
        except HubUnavailable as error:
            # Most models have none, so with no network a cache without it counts as complete.
            if file.endswith(f"_Normalize/{CONFIG}") and not error.answered:
                return None
            raise

    @functools.cached_property
    def modules(self) -> list[tuple[str, str]]:
        """The class name and the folder of each module. A plain encoder has none."""
        try:
            path = self.find(MODULES)
        except HubUnavailable as error:
            if error.answered:
                raise
            log.warning("%s For now it is read without the settings of sentence-transformers, if it has any.", error)
            return []
        if path is None:
            return []
        try:
            found = [(each["type"], each["path"]) for each in json.loads(read_text(path))]
            names = all(isinstance(kind, str) and re.fullmatch(r"(\w[\w.-]{0,99})?", place) for kind, place in found)
        except (ValueError, RecursionError, KeyError, TypeError):
            names = False
        if not names or not 0 < len(found) <= _MAX_MODULES:
            raise MlxMlmError(f"{path} must list modules, each with a type and the name of a folder. {GET_AGAIN}")
        return [(re.sub(r"^sentence_transformers\.(\w+\.)*", "", kind), place) for kind, place in found]

    @property
    def dense_places(self) -> list[str]:
        return [place for kind, place in self.modules if kind == "Dense"]

    def _keys(self, *files: str) -> dict[str, Any]:
        """The keys of the first of these files that has any."""
        return next(filter(None, (read_object(path) for file in files if (path := self.find(file)))), {})

    def _encoder_keys(self, limit: int) -> dict[str, Any]:
        """The encoder module's config. Newer releases keep the maximum length in the tokenizer's config."""
        keys = self._keys(ENCODER_FILE, *_OLD_ENCODER_FILES)
        if keys.get("max_seq_length") is None:
            tokenizer = self._keys(TOKENIZER_CONFIG)
            own = tokenizer.get("model_max_length", tokenizer.get("max_len"))
            keys["max_seq_length"] = int(own) if isinstance(own, int | float) and 1 <= own < limit else limit
        return keys

    def recipe(self, limit: int) -> Recipe | None:
        """The recipe for a model that reads at most ``limit`` tokens, or None for a plain encoder."""
        if not self.modules:
            return None
        kinds, places = zip(*self.modules, strict=True)
        normalized = kinds[-1] == "Normalize"
        if kinds != _kinds(len(self.dense_places), normalized) or places[0] or "" in self.dense_places:
            shown = ", ".join(ascii(kind[:80])[1:-1] for kind in kinds)
            raise MlxMlmError(
                f"{self.name} has the modules {shown}. Only a Transformer in the model's own folder, then Pooling, "
                "then any Dense modules, then Normalize or nothing, can be run. Choose another --model, or use "
                "sentence-transformers."
            )
        if not (pooling := self._keys(f"{places[1]}/{CONFIG}".lstrip("/"))):
            raise MlxMlmError(f"{self.name} lacks {places[1]}/{CONFIG}, which says how it pools. {GET_AGAIN}")
        encoder, model = self._encoder_keys(limit), self._keys(MODEL_FILE)
        normalize = self._keys(f"{places[-1]}/{CONFIG}") if normalized and places[-1] else {}
        with self._explaining():
            _check_values(normalize, _ON_THE_VECTOR)
            _check_values(model, {"model_type": "SentenceTransformer"})
            return Recipe(
                pooling=_modes(pooling),
                include_prompt=checked("include_prompt", pooling.get("include_prompt", True), bool),
                dense=[_dense(self._keys(f"{place}/{CONFIG}"), place) for place in self.dense_places],
                normalize=normalized,
                truncate_dim=model.get("truncate_dim") and checked("truncate_dim", model["truncate_dim"], int),
                similarity_fn_name=str(model.get("similarity_fn_name") or "cosine"),
                **_text_settings(encoder, _EMBEDDER, limit),
                **_prompts(model),
            )

    def cross_encoder(self, limit: int) -> tuple[Recipe, Any] | None:
        """How a ``CrossEncoder`` prepares its texts, and the name of its activation. None for any other model."""
        model = self._keys(MODEL_FILE) if self.modules else {}
        if model.get("model_type") != CROSS_ENCODER:
            return None
        with self._explaining():
            if self.modules != [("Transformer", "")]:
                raise BadValue(
                    MODULES, [kind for kind, _ in self.modules], "one Transformer, in the model's own folder"
                )
            recipe = Recipe(**_text_settings(self._encoder_keys(limit), _SCORER, limit), **_prompts(model))
        return recipe, model.get("activation_fn")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except BadValue as error:
            raise MlxMlmError(
                f"In the sentence-transformers files of {self.name}, {error}. Correct it, or choose another --model."
            ) from None

    def contents(self, limit: int) -> dict[str, bytes]:
        """The files that a copy of the model needs, by name. This works for any modules."""
        if not self.modules:
            return {}
        names = [MODEL_FILE, MODULES]
        for kind, place in self.modules:
            wanted = (CONFIG, *(() if kind in _WITHOUT_WEIGHTS else _MODULE_WEIGHTS))
            names += [f"{place}/{name}" for name in wanted if place]
        found = {name: read_bytes(path) for name in names if (path := self.find(name))}
        return found | {ENCODER_FILE: to_json(self._encoder_keys(limit)).encode()}


def _kinds(dense: int, normalize: bool) -> tuple[str, ...]:
    return ("Transformer", "Pooling", *["Dense"] * dense, *(["Normalize"] if normalize else []))


def _dense(keys: Mapping[str, Any], place: str) -> DenseConfig:
    _check_values(keys, _ON_THE_VECTOR)
    named = keys.get("activation_function", "torch.nn.Tanh")
    classes = {f"torch.nn.modules.{path}": name for path, name in _DENSE_ACTIVATIONS.items()}
    classes |= {f"torch.nn.{path.partition('.')[2]}": name for path, name in _DENSE_ACTIVATIONS.items()}
    if not isinstance(named, str) or named not in classes:
        known = ", ".join(path.partition(".")[2] for path in _DENSE_ACTIVATIONS)
        raise BadValue(f"activation_function of {place}", named, f"one of torch's {known}")
    return DenseConfig(
        in_features=checked(f"in_features of {place}", keys.get("in_features"), int),
        out_features=checked(f"out_features of {place}", keys.get("out_features"), int),
        bias=checked(f"bias of {place}", keys.get("bias", True), bool),
        activation=classes[named],
        use_residual=checked(f"use_residual of {place}", keys.get("use_residual", False), bool),
    )


def _dense_keys(config: DenseConfig) -> dict[str, Any]:
    path = next(path for path, name in _DENSE_ACTIVATIONS.items() if name == config.activation)
    keys = {"in_features": config.in_features, "out_features": config.out_features, "bias": config.bias}
    # Releases before 5.7 refuse use_residual, even if it is false.
    residual = {"use_residual": True} if config.use_residual else {}
    return {**keys, "activation_function": f"torch.nn.modules.{path}", **residual}


def dense_place(index: int) -> str:
    """The folder that :func:`recipe_files` gives a Dense module."""
    return f"{2 + index}_Dense"


def _check_values(keys: Mapping[str, Any], supported: Mapping[str, Any]) -> None:
    for key, only in supported.items():
        if keys.get(key) and keys[key] != only:
            raise BadValue(key, keys[key], json.dumps(only))


def _text_settings(encoder: Mapping[str, Any], supported: Mapping[str, Any], limit: int) -> dict[str, Any]:
    """The fields of a recipe that come from the encoder module's config."""
    _check_values(encoder, supported)
    for key in _ARGUMENTS:
        arguments = encoder.get(key) or {}
        if not isinstance(arguments, dict) or arguments.keys() - set(_HARMLESS):
            raise BadValue(key, arguments, "null")
    return {
        "max_seq_length": max(4, min(limit, checked("max_seq_length", encoder["max_seq_length"], int))),
        "lower_case": checked("do_lower_case", encoder.get("do_lower_case") or False, bool),
    }


def _modes(keys: dict[str, Any]) -> list[str]:
    older = [mode for mode, key in POOLINGS.items() if checked(key, keys.get(key) or False, bool)]
    named = keys.get("pooling_mode") or older or "mean"
    modes = named if isinstance(named, list) else [named]
    if len(modes) > len(POOLINGS) or not all(isinstance(mode, str) and mode in POOLINGS for mode in modes):
        raise BadValue("pooling_mode", named, f"one or more of {', '.join(POOLINGS)}")
    return modes


def _prompts(keys: dict[str, Any]) -> dict[str, Any]:
    prompts, default = keys.get("prompts") or {}, keys.get("default_prompt_name")
    texts = prompts.values() if isinstance(prompts, dict) else [0]
    if not all(isinstance(text, str | None) and not re.search("[\ud800-\udfff]", text or "") for text in texts):
        raise BadValue("prompts", prompts, "an object of texts")
    if default is not None and default not in list(prompts):
        raise BadValue("default_prompt_name", default, "the name of one of the prompts")
    return {"prompts": {name: text or "" for name, text in prompts.items()}, "default_prompt_name": default}


def recipe_files(recipe: Recipe, hidden_size: int) -> dict[str, bytes]:
    """The files for ``recipe``, in the older format, which every release reads. Dense modules' weights are not here."""
    pooling: dict[str, Any] = {"word_embedding_dimension": hidden_size}
    if recipe.pooling == [mode for mode in POOLINGS if mode in recipe.pooling]:
        pooling |= {key: mode in recipe.pooling for mode, key in POOLINGS.items()}
    else:
        pooling["pooling_mode"] = recipe.pooling
    if not recipe.include_prompt:
        pooling["include_prompt"] = False
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(_kinds(len(recipe.dense), recipe.normalize))
    ]
    model = {key: getattr(recipe, key) for key in ("prompts", "default_prompt_name", "similarity_fn_name")}
    texts = {
        f"1_Pooling/{CONFIG}": to_json(pooling),
        **{f"{dense_place(n)}/{CONFIG}": to_json(_dense_keys(each)) for n, each in enumerate(recipe.dense)},
        ENCODER_FILE: to_json({"max_seq_length": recipe.max_seq_length, "do_lower_case": recipe.lower_case}),
        MODEL_FILE: to_json(model | ({"truncate_dim": recipe.truncate_dim} if recipe.truncate_dim else {})),
        MODULES: json.dumps(modules, indent=2) + "\n",
    }
    return {name: text.encode() for name, text in texts.items()}


def replace_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write ``contents``, whose names are relative to ``folder``."""
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as temporary:
            temporary.write_bytes(data)
