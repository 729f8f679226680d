import pytest

from tests.data.helpers import KINDS, make_tokenizer


@pytest.fixture(autouse=True)
def stores(tmp_path, monkeypatch):
    """An empty token store for each test."""
    monkeypatch.setenv("MLX_MLM_CACHE", str(tmp_path / ".cache"))
    return tmp_path / ".cache" / "tokens"


@pytest.fixture(params=KINDS)
def any_tokenizer(request):
    return make_tokenizer(request.param)


@pytest.fixture
def tokenizer():
    """Byte-level, so that decoding gives the text back exactly."""
    return make_tokenizer("bpe")
