"""What is counted: the product's own models, objectives and step, on made-up tokens and weights without values."""

import functools
import importlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import mlx.core as mx
import numpy as np
import tokenizers
from mlx.utils import tree_map

from mlx_mlm.data.hashing import mix
from mlx_mlm.models.bert import Bert
from mlx_mlm.models.classifier import Classifier
from mlx_mlm.models.config import BertConfig, ClassifierConfig, ModernBertConfig
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.models.modernbert import ModernBert
from mlx_mlm.objectives.base import Batch, Draw, Objective
from mlx_mlm.objectives.mlm import MaskedLanguageModelling
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.training.cluster import Cluster

from .graph import Arrays, given
from .pretending import first_evaluation


def _imported(name: str, *modules: str) -> Any:
    """``name`` from the first of these modules that has it. Older commits can be counted too, and they differ."""
    for module in modules:
        with suppress(ModuleNotFoundError, AttributeError):
            return getattr(importlib.import_module(f"mlx_mlm.{module}"), name)
    raise ImportError(f"{name} is in none of {', '.join(modules)}.")


Example = _imported("Example", "data.labelled.examples")
Examples = _imported("Examples", "data.labelled.examples")
OneLabel = _imported("OneLabel", "tasks.classify.task", "objectives.classification")
Piece = _imported("Piece", "data.labelled.examples", "data.labelled.pieces")
Rows = _imported("Rows", "data.packing", "data.rows")
State = _imported("State", "training.checkpoints", "training.state")
StepBatch = _imported("StepBatch", "training.step", "training.batches")
Stepper = _imported("Stepper", "training.step")
TrainSettings = _imported("TrainSettings", "tasks.train_settings", "training.settings")

DOCUMENTS = (220, 150, 100, 42)  # the lengths in a row of 512; a longer row has them in proportion
MASK_RATES = {"modernbert": 0.3, "bert": 0.15}
CLASSIFIERS = {
    "modernbert": ClassifierConfig(pooling="mean", activation="gelu", dense_bias=False, norm_eps=1e-5, norm_bias=False),
    "bert": ClassifierConfig(activation="tanh", dropout=0.1),
}
WORD = 2  # the id of every token


def _base_model(family: str) -> MaskedLM:
    if family == "bert":
        return Bert(
            BertConfig(
                model_type="bert",
                vocab_size=30522,
                hidden_size=768,
                num_hidden_layers=12,
                num_attention_heads=12,
                intermediate_size=3072,
                max_position_embeddings=512,
            )
        )
    return ModernBert(
        ModernBertConfig(
            model_type="modernbert",
            vocab_size=50368,
            hidden_size=768,
            num_hidden_layers=22,
            num_attention_heads=12,
            intermediate_size=1152,
            max_position_embeddings=8192,
            layer_types=tuple("sliding_attention" if layer % 3 else "full_attention" for layer in range(22)),
        )
    )


def _model(family: str, dtype: mx.Dtype, *, classes: int = 0) -> MaskedLM:
    model = _base_model(family)
    if classes:
        del model["head"]
        model.classifier = Classifier(CLASSIFIERS[family], model.config.hidden_size, classes, 0.02)
    model.update(tree_map(given, model.parameters()))
    model.compute_in(dtype)
    return model


def _tokenizer() -> Tokenizer:
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "[MASK]": 1, "word": WORD}, "[PAD]"))
    return Tokenizer(backend, {"pad_token": "[PAD]", "mask_token": "[MASK]"})


def _packed_rows(count: int, length: int) -> Rows:
    row = np.repeat(np.arange(len(DOCUMENTS), dtype=np.int32), np.array(DOCUMENTS) * (length // sum(DOCUMENTS)))
    keys = mix(0, np.arange(count * length).reshape(count, length))
    return Rows(np.full((count, length), WORD, np.int32), np.tile(row, (count, 1)), keys)


def _first_draw(count: int) -> Draw:
    return Draw(0, np.zeros((count, 1), int))


def _stepper(objective: Objective) -> Stepper:
    """The Stepper of older commits takes no precision."""
    arguments: list[Any] = [objective, TrainSettings(data=("unread.txt",), dtype="bfloat16"), Cluster()]
    if "precision" in inspect.signature(Stepper).parameters:
        precision = _imported("Precision", "training.step", "training.precision")
        arguments.append(precision("bfloat16", [objective.model], State()))
    return Stepper(*arguments)


def _gradients(objective: Objective, batch: Batch, count: int) -> Arrays:
    """The forward and backward pass, and the gradient's length. The optimizer's update is not included."""
    stepper = _stepper(objective)
    return first_evaluation(lambda: stepper.gradients(StepBatch([batch], batch.counts, batch.tokens, count)))


def masked_lm_step(family: str, count: int, length: int) -> Arrays:
    objective = MaskedLanguageModelling(_model(family, mx.bfloat16), _tokenizer(), rate=MASK_RATES[family])
    return _gradients(objective, objective.batch(_packed_rows(count, length), _first_draw(count)), count)


def classifier_step(family: str) -> Arrays:
    """32 texts of 128 tokens, from 1,000 of which one has 512."""
    examples = [Example((Piece(np.full(length, WORD, np.int32)),), 0) for length in [128] * 999 + [512]]
    objective = OneLabel(_model(family, mx.bfloat16, classes=2))
    taken = Examples(examples, _tokenizer()).take(np.arange(32))
    return _gradients(objective, objective.batch(taken, _first_draw(32)), 32)


def inference(family: str, dtype: mx.Dtype, *, compiled: bool) -> Arrays:
    """The encoder's states for all tokens of 16 packed rows of 512."""
    model, rows = _model(family, dtype), _packed_rows(16, 512)
    forward = mx.compile(lambda inputs: model(inputs)) if compiled else model
    return [forward(Inputs.of(rows.ids, rows.documents))]


WORKLOADS: dict[str, Callable[[], Arrays]] = {
    "modernbert": functools.partial(masked_lm_step, "modernbert", 16, 512),
    "bert": functools.partial(masked_lm_step, "bert", 16, 512),
    "modernbert-2048": functools.partial(masked_lm_step, "modernbert", 4, 2048),
    "modernbert-finetune": functools.partial(classifier_step, "modernbert"),
    "bert-finetune": functools.partial(classifier_step, "bert"),
    "modernbert-inference": functools.partial(inference, "modernbert", mx.float32, compiled=False),
    "bert-inference": functools.partial(inference, "bert", mx.float32, compiled=False),
    "modernbert-inference-compiled-16": functools.partial(inference, "modernbert", mx.bfloat16, compiled=True),
    "bert-inference-compiled-16": functools.partial(inference, "bert", mx.bfloat16, compiled=True),
}
