import pytest

from tests.support.inference import Jobs


@pytest.fixture(scope="session")
def jobs(tiny_modernbert, tmp_path_factory):
    return Jobs(tiny_modernbert, tmp_path_factory.mktemp("jobs"))
