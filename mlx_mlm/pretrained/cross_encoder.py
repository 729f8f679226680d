"""What sentence-transformers' ``CrossEncoder`` adds to a classifier: a length, a prompt and an activation.

When a model is loaded, the length and the lower-casing move into its tokenizer, and the activation into its
config.json, where the library also finds them. Only prompts need the library's own files in what we write.
"""

import dataclasses
import json
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.families.base import Keys
from mlx_mlm.pretrained.sentence_files import CROSS_ENCODER, ENCODER_FILE, MODEL_FILE, MODULES, SentenceFiles
from mlx_mlm.pretrained.text_files import to_json

if TYPE_CHECKING:
    from mlx_mlm.pretrained.loading import Pretrained

log = logging.getLogger(__name__)

_KEY, _OLD_KEY = "sentence_transformers", "sbert_ce_default_activation_function"  # in config.json
# By the name of torch's class. None of them changes the order of passages.
_ACTIVATIONS: dict[str, Callable[[float], Any]] = {
    "Identity": lambda logit: logit,
    "Sigmoid": lambda logit: np.exp(-np.logaddexp(0, -logit)),
    "LogSigmoid": lambda logit: -np.logaddexp(0, -logit),
    "Tanh": np.tanh,
    "ReLU": lambda logit: max(0.0, logit),
    "Softplus": lambda logit: np.logaddexp(0, logit),
    "Softsign": lambda logit: logit / (1 + abs(logit)),
}


def follow_cross_encoder(pretrained: "Pretrained") -> None:
    """Apply the files of a ``CrossEncoder`` to a newly loaded classifier, if it has them."""
    found = SentenceFiles(pretrained.name, pretrained.folder).cross_encoder(pretrained.config.max_length)
    if found is None:
        return
    recipe, activation = found
    tokenizer = pretrained.tokenizer.lower_casing() if recipe.lower_case else pretrained.tokenizer
    pretrained.tokenizer = tokenizer.with_max_length(recipe.max_seq_length)
    pretrained.prompts = dataclasses.replace(recipe, max_seq_length=None, lower_case=False)
    if _is_usable(activation, pretrained.name):
        keys = {key: value for key, value in pretrained.config_keys.items() if key != _OLD_KEY}
        pretrained.config_keys = keys | {_KEY: _own_keys(keys) | {"activation_fn": activation}}


def _own_keys(keys: Keys) -> dict[str, Any]:
    return keys[_KEY] if isinstance(keys.get(_KEY), dict) else {}


def _is_usable(activation: Any, model: str) -> bool:
    """sentence-transformers passes over a function from outside torch, unless it is told to trust the model's code."""
    if activation is not None and not str(activation).startswith("torch."):
        log.warning("%s names code of its own as its activation_fn, %r. It is not run.", model, str(activation)[:80])
        return False
    return activation is not None


def score_function(pretrained: "Pretrained") -> Callable[[float], Any]:
    """From a reranker's logit to its score. The function that the model names is never imported."""
    keys = pretrained.config_keys
    named = _own_keys(keys).get("activation_fn", keys.get(_OLD_KEY))
    if not _is_usable(named, pretrained.name):
        return _ACTIVATIONS["Identity" if keys.get("problem_type") == "regression" else "Sigmoid"]
    function = _ACTIVATIONS.get(str(named).rpartition(".")[2])
    if function is None:
        raise MlxMlmError(
            f"The activation_fn of {pretrained.name} is {str(named)[:80]!r}, which is not supported. "
            f"Change it to torch.nn.Sigmoid, or another of {', '.join(_ACTIVATIONS)}."
        )
    return function


def cross_encoder_files(pretrained: "Pretrained") -> dict[str, str]:
    """The files that keep a classifier's prompts, by name. There are none if it has no prompts."""
    recipe = pretrained.prompts
    if not any(recipe.prompts.values()):
        return {}
    module = {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    model = {"model_type": CROSS_ENCODER, "prompts": recipe.prompts, "default_prompt_name": recipe.default_prompt_name}
    return {
        ENCODER_FILE: to_json({"transformer_task": "sequence-classification"}),
        MODEL_FILE: to_json(model),
        MODULES: json.dumps([module], indent=2) + "\n",
    }
