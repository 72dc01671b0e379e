import pytest

from tests.support.outputs import Outputs, run_three_nights


@pytest.fixture(scope="session")
def nights(tmp_path_factory):
    return run_three_nights(tmp_path_factory.mktemp("nights"))


@pytest.fixture
def outputs(nights, tmp_path):
    return Outputs(nights, tmp_path)
