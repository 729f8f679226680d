"""SetFit (Tunstall et al. 2022): pairs of examples train the encoder, and a logistic regression is fitted on it.

The regression is written into the model's own classifier, so the result needs no code of SetFit's.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.labelled.examples import Examples, Labelled, Taken
from mlx_mlm.inference.evaluate import evaluation_batches
from mlx_mlm.inference.forward import in_numpy
from mlx_mlm.models.config import BertConfig, ModernBertConfig, MPNetConfig
from mlx_mlm.objectives.base import Batch, Draw, Joint, Objective, Pass
from mlx_mlm.objectives.pooling import unit
from mlx_mlm.ops import device
from mlx_mlm.ops.linear import linear
from mlx_mlm.pretrained.families.base import SEQUENCE
from mlx_mlm.pretrained.loading import Pretrained, head_of
from mlx_mlm.pretrained.new_models import layer_subset
from mlx_mlm.pretrained.sentence_files import SentenceFiles
from mlx_mlm.tasks.classify import reading
from mlx_mlm.tasks.classify.task import Arrays, Classify, ManyLabels, Scoring, sigmoid
from mlx_mlm.tasks.teaching import softmax

MAX_EXAMPLES = 10_000
INVERSE_PENALTY = 10.0  # scikit-learn's C, for centred features whose mean squared length is 1
_ITERATIONS = 400
_DENSE_SPREAD = 0.5  # of the dense layer's outputs, so that tanh is nearly linear
_MEAN_GAIN = 8.0  # It is applied twice, so that the mean outweighs the first token's own state 64 times.


def with_mean_pooling(pretrained: Pretrained, dropout: float | None) -> Pretrained:
    """Make the classifier read the mean of the states, as most embedders do, in a way that transformers loads.

    BERT's classifier reads the first token, so a layer is added whose attention is uniform and whose MLP is zero.
    That cannot be done if layers are shared, or if every layer's attention has MPNet's bias for distance.
    """
    config = pretrained.config
    if isinstance(config, ModernBertConfig):
        classifier = pretrained.model.classifier
        classifier.config = dataclasses.replace(classifier.config, pooling="mean")
        pretrained.config_keys["classifier_pooling"] = "mean"
    if not isinstance(config, BertConfig) or isinstance(config, MPNetConfig) or config.num_hidden_groups:
        return pretrained
    depth, width = config.num_hidden_layers, config.hidden_size
    pretrained = layer_subset(pretrained, [*range(depth), depth - 1], dropout)
    layer = pretrained.model.layers[-1].apply(mx.zeros_like)
    layer.value.weight, layer.attention_out.weight = (_MEAN_GAIN * mx.eye(width) for _ in range(2))
    layer.attention_norm.weight, layer.mlp_norm.weight = mx.ones(width), mx.ones(width)
    mx.eval(layer.parameters())
    return pretrained


def pair_loss(vectors: mx.array, classes: mx.array) -> mx.array:
    """The squared error of every pair's cosine, against 1 if the two share a class and 0 if not.

    Pairs of each kind count equally in all, as when SetFit draws them. A row of ``classes`` below 0 is padding.
    """
    real = (classes[:, 0] >= 0).astype(mx.float32)
    pairs = real[:, None] * real * (1 - mx.eye(len(real)))
    labelled = mx.maximum(classes, 0)
    unlabelled = (labelled.sum(axis=1) == 0).astype(mx.float32)
    same = mx.minimum(linear(labelled, labelled) + unlabelled[:, None] * unlabelled, 1)
    errors = mx.square(linear(vectors, vectors) - same)
    means = [(errors * kind).sum() / mx.maximum(kind.sum(), 1) for kind in (pairs * same, pairs * (1 - same))]
    return (means[0] + means[1]) / 2 * real.sum()


def logistic_regression(
    features: np.ndarray, targets: np.ndarray, *, multi_label: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The weights (classes, width) and biases, by Nesterov's accelerated gradient descent."""
    mean = features.mean(axis=0)
    scale = max(float(np.sqrt(np.square(features - mean).sum(axis=1).mean())), 1e-12)
    inputs = (features - mean) / scale
    # A column for the bias, no longer than the others, so that one step size suits all.
    spread = max(float(np.linalg.norm(inputs, 2)), 1.0)
    constant = spread / np.sqrt(len(inputs))
    inputs = np.column_stack([inputs, np.full(len(inputs), constant)])
    penalty = np.append(np.full(len(mean), 1 / INVERSE_PENALTY), 0)
    rate = 1 / (spread**2 / 2 + 1 / INVERSE_PENALTY)
    weights = ahead = np.zeros((targets.shape[1], inputs.shape[1]))
    for step in range(_ITERATIONS):
        errors = (sigmoid if multi_label else softmax)(inputs @ ahead.T) - targets
        moved = ahead - rate * (errors.T @ inputs + penalty * ahead)
        weights, ahead = moved, moved + step / (step + 3) * (moved - weights)
    matrix = weights[:, :-1] / scale
    return matrix, constant * weights[:, -1] - matrix @ mean


class Pairs(Joint):
    """``scoring`` makes the batches, and evaluates the classifier, which is fitted to ``examples`` each time."""

    def __init__(self, scoring: Scoring, examples: Examples) -> None:
        super().__init__(scoring.encoder)
        self.scoring, self.examples = scoring, examples
        self.weights, self.selection_metrics = scoring.weights, scoring.selection_metrics
        self.encoder.classifier.freeze()

    def batch(self, rows: Taken, draw: Draw | None) -> Batch:
        return self.scoring.batch(rows, draw)

    def passes(self, arrays: Arrays) -> list[Pass]:
        return self.scoring.passes(arrays)

    def _vectors(self, arrays: Arrays) -> mx.array:
        return arrays.pooled.vectors(self.encoder).astype(mx.float32)

    def features(self, arrays: Arrays) -> tuple[mx.array, mx.array]:
        return unit(self._vectors(arrays)), mx.where(arrays.weights[:, None] > 0, arrays.targets, -1)

    def joint_sums(self, values: mx.array, labels: mx.array) -> dict[str, mx.array]:
        return {"examples": pair_loss(values, labels)}

    def write_back_weights(self) -> None:
        """Fit the classifier. Its dense layer only centres and scales, and its last layer is the regression."""
        examples, classifier = self.examples, self.encoder.classifier
        size = max(1, round(device.efficient_tokens() / (examples.mean_to_peak_tokens * examples.length)))
        found, wanted = [], []
        for (arrays, expected), *_ in evaluation_batches(self, examples, size, slice(None)):
            found.append(in_numpy(self.forward(self._vectors, arrays))[: len(expected)])
            wanted.append(in_numpy(arrays.targets)[: len(expected)])
        vectors = np.nan_to_num(np.concatenate(found), posinf=0.0, neginf=0.0)  # The loss reports an overflow.
        if "dense" in classifier:
            mean = vectors.mean(axis=0)
            scale = _DENSE_SPREAD / max(float((vectors - mean).std()), 1e-3)
            classifier.dense.weight = scale * mx.eye(len(mean))
            if "bias" in classifier.dense:
                classifier.dense.bias = mx.array(-scale * mean)
        features = in_numpy(classifier.features(mx.array(vectors))).astype(np.float64)
        multi_label = isinstance(self.scoring, ManyLabels)
        matrix, bias = logistic_regression(features, np.concatenate(wanted), multi_label=multi_label)
        classifier.out.weight, classifier.out.bias = (mx.array(each.astype(np.float32)) for each in (matrix, bias))

    def tally(self, batches: Iterable[Batch]) -> Any:
        self.write_back_weights()
        return self.scoring.tally(batches)

    def evaluation(self, tallies: Sequence[Any]) -> dict[str, float]:
        return self.scoring.evaluation(tallies)


class FewShot(Classify):
    wording = Classify.wording._replace(name="few-shot fine-tuning as a classifier (SetFit)")

    def starting_model(self) -> Pretrained:
        if self.problem == reading.REGRESSION:
            raise MlxMlmError("These labels are amounts. Use `mlx-mlm finetune classify`, or --problem single-label.")
        if len(self.items.train) > MAX_EXAMPLES:
            raise MlxMlmError(f"Over {MAX_EXAMPLES:,} examples are not few. Use `mlx-mlm finetune classify`.")
        pretrained = super().starting_model()
        recipe = SentenceFiles(pretrained.name, pretrained.folder).recipe(pretrained.config.max_length)
        if head_of(self.settings.origin) == SEQUENCE or (recipe and recipe.pooling == ["cls"]):
            return pretrained
        return with_mean_pooling(pretrained, self.settings.dropout)

    def objective(self, pretrained: Pretrained, data: Labelled) -> Objective:
        scoring = super().objective(pretrained, data)
        assert isinstance(scoring, Scoring)
        return Pairs(scoring, data.train) if self.items.train else scoring  # ``eval`` fits nothing.

    def describe(self) -> str:
        return f"comparing pairs, then {super().describe()}"
