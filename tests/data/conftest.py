import pytest

from tests.data.helpers import KINDS, empty_cache, make_tokenizer


@pytest.fixture(autouse=True)
def stores(tmp_path_factory):
    """An empty token store for each test."""
    with empty_cache(tmp_path_factory) as root:
        yield root / "tokens"


@pytest.fixture(params=KINDS)
def any_tokenizer(request):
    return make_tokenizer(request.param)


@pytest.fixture
def tokenizer():
    """Byte-level, so that decoding gives the text back exactly."""
    return make_tokenizer("bpe")
