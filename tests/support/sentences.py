"""Folders that sentence-transformers makes, and the vectors that it gives."""

import numpy as np

from mlx_mlm.inference.embed import embed
from tests.support.corpus import lines

TEXTS = [*lines(6), "It", "The Cat sat in PARIS."]


def make_embedder(encoder, folder, pooling="mean", *after, include_prompt=True, length=24, **model):
    """``after`` names the modules that follow the pooling. A dict is the arguments of a Dense module."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    kinds = {"Normalize": modules.Normalize, "Dense": lambda: modules.Dense(32, 8)}
    parts = [modules.Transformer(str(encoder), max_seq_length=length), modules.Pooling(32, pooling, include_prompt)]
    parts += [modules.Dense(**each) if isinstance(each, dict) else kinds[each]() for each in after]
    made = SentenceTransformer(modules=parts, device="cpu", **model)
    made.save(str(folder), create_model_card=False)
    return folder


def their_vectors(model, texts=TEXTS, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(model), device="cpu").encode(texts, **options)


def assert_same_vectors(model, texts=TEXTS, **options):
    ours = embed(texts, model=model, **options)
    np.testing.assert_allclose(ours, their_vectors(model, texts, **options), atol=2e-5, rtol=1e-4)
    return ours
