import pytest

from tests.support.checkpoints import copy


@pytest.fixture
def bert(tiny_bert, tmp_path):
    """A copy that a test may change."""
    return copy(tiny_bert, tmp_path / "bert")


@pytest.fixture
def modernbert(tiny_modernbert, tmp_path):
    return copy(tiny_modernbert, tmp_path / "modernbert")
