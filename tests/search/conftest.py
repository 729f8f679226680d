import pytest

from tests.support.sentences import make_embedder


@pytest.fixture(scope="session")
def embedder(tiny_bert, tmp_path_factory):
    """It does not normalise, and its queries and documents have different prompts."""
    prompts = {"query": "we eat ", "document": "this is "}
    return make_embedder(tiny_bert, tmp_path_factory.mktemp("embedder"), length=48, prompts=prompts)
