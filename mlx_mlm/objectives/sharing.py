"""Tables of embeddings that ELECTRA's two models have in common."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx
import mlx.nn as nn

from mlx_mlm.models.layers import Embedding, MaskedLM
from mlx_mlm.ops.gather import gather


def common_tables(discriminator: MaskedLM, generator: MaskedLM) -> dict[str, tuple[Embedding, Embedding]]:
    """The tables whose rows mean the same to both, by name. Empty unless that of the tokens is among them."""
    models = (discriminator, generator)
    aligned = len({getattr(model.config, "first_position", 0) for model in models}) == 1
    pairs = {
        name: (discriminator.embeddings[name], generator.embeddings[name])
        for name in ("tokens", "types", *["positions"] * aligned)
        if all(name in model.embeddings for model in models)
    }
    pairs = {name: pair for name, pair in pairs.items() if pair[0].matrix.shape == pair[1].matrix.shape}
    return pairs if "tokens" in pairs else {}


class Pairing(nn.Module):
    """The ``generator``, which owns the common tables; and if they are disentangled, the discriminator's differences.

    The discriminator's own copies then lie frozen and unread, until :meth:`write_back` brings them up to date.
    ``sharing`` is "shared", "disentangled" or "none". Tables that are to be shared must be equal already.
    """

    def __init__(self, discriminator: MaskedLM, generator: MaskedLM, sharing: str) -> None:
        super().__init__()
        self.generator = generator
        self.differences: dict[str, mx.array] = {}
        lent = []
        for name, (ours, theirs) in ({} if sharing == "none" else common_tables(discriminator, generator)).items():
            if not ours.trainable_parameters():  # Neither model changes it, so there is nothing to lend.
                theirs.freeze()
                continue
            ours.freeze()
            lent.append(name)
            if sharing == "disentangled":
                self.differences[name] = ours.weight - theirs.weight
        self.lent = frozenset(lent)
        mx.eval(self.differences)

    def _look_up(self, name: str, ids: mx.array) -> mx.array:
        table = self.generator.embeddings[name]
        if name not in self.differences:
            return table(ids)
        return gather(mx.stop_gradient(table.weight), ids) + gather(self.differences[name], ids)

    @contextmanager
    def lending(self, discriminator: MaskedLM) -> Iterator[None]:
        """While this lasts, the discriminator reads the common tables."""
        embeddings = discriminator.embeddings
        own = {name: embeddings[name] for name in self.lent}
        try:
            for name in own:
                embeddings[name] = functools.partial(self._look_up, name)
            yield
        finally:
            for name, table in own.items():
                embeddings[name] = table

    def write_back(self, discriminator: MaskedLM) -> None:
        for name in self.lent:
            weight = self.generator.embeddings[name].weight
            weight = weight + self.differences[name] if name in self.differences else weight
            discriminator.embeddings[name].weight = weight
            mx.eval(weight)
