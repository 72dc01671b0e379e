import pytest


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def publish(stages, out):
    from tests.support.releases import Publisher

    return Publisher(stages, out)
