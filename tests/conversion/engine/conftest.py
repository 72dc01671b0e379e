import pytest

from pipeline.runtime.runners.registry import get_backend


@pytest.fixture(scope="session")
def rtx():
    return get_backend("tensorrt-rtx")
