"""T5's decoder a token at a time, for a search over what it could write about one text."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.t5 import T5
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.layout import Facing


class Writer:
    """``encoded`` holds the encoder's states. The decoder's keys and values are kept from one call to the next."""

    def __init__(self, model: T5, encoded: mx.array) -> None:
        self.model, self._source = model, np.zeros((1, len(encoded)), int)
        self._memories = [layer.remember(encoded) for layer in model.decoder_layers]
        self._starts: dict[tuple[int, ...], int] = {}  # of each run of the last call, among the keys and values
        self._past = [mx.zeros((0, 2 * model.config.attention_width), model.dtype)] * len(model.decoder_layers)

    def features(self, runs: Sequence[tuple[int, ...]]) -> mx.array:
        """(runs, width), which predict the token after each run. One that extends a run of the last call is cheap."""
        model, sizes = self.model, np.array([len(run) + 1 for run in runs])
        places = np.arange(sizes.max())
        real = places < sizes[:, None]
        ids = np.zeros(real.shape, int)
        ids[real] = [token for run in runs for token in (model.config.start_id, *run)]
        starts = np.array([self._starts.get(run[:-1], -1) if run else -1 for run in runs])
        known = (starts[:, None] >= 0) & (places < sizes[:, None] - 1)
        new = real & ~known
        numbers = new.cumsum().reshape(new.shape) - 1
        # Where each token's key and value lie, among the old ones followed by the new. Padding repeats another's.
        origins = np.where(known, starts[:, None] + places, len(self._past[0]) + np.maximum(numbers, 0))
        index = mx.array(origins.reshape(-1).astype(np.int32))
        inputs = Inputs.of(ids, real.astype(int) - 1, new)
        facing = Facing.of(np.zeros((1, new.sum()), int), self._source)

        x = model.embeddings.tokens(mx.array(ids[new].astype(np.int32)))
        bias = model.embeddings.bias(len(places), causal=True)
        for depth, layer in enumerate(model.decoder_layers):
            queries, *pair = layer.project(x)
            self._past[depth] = gather(mx.concatenate([self._past[depth], mx.concatenate(pair, axis=1)]), index)
            x = layer.attend(x, [queries, self._past[depth]], bias, inputs)
            x = layer.feed(layer.consult(x, self._memories[depth], facing, None), None)
        self._starts = {run: row * len(places) for row, run in enumerate(runs)}
        last = numbers[np.arange(len(runs)), sizes - 1]
        return model.head(gather(x, mx.array(last.astype(np.int32)))).astype(model.dtype)
