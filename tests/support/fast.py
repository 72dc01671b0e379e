"""The plugin of `make test-fast`. It skips a test that reaches for Ray, MinIO, a browser or a download."""

import pytest

_SLOW_FIXTURES = {"browser", "minio", "ray_cluster"}
_SLOW_MARKERS = {"hub", "slow"}
_SLOW_CALLS = (
    "pipeline.scheduler.ray.executor.RayExecutor.__init__",
    "pipeline.scheduler.ray.private_ray.PrivateRay.__init__",
    "tests.support.fleet.Fleet.start",
    "tests.support.minio.Minio.__init__",
)


def skip(*_, **__):
    pytest.skip("only in `make test`")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if _SLOW_FIXTURES & set(item.fixturenames) or _SLOW_MARKERS & {mark.name for mark in item.iter_markers()}:
        skip()


@pytest.fixture(autouse=True, scope="session")
def skip_at_slow_calls():
    with pytest.MonkeyPatch.context() as patch:
        for name in _SLOW_CALLS:
            patch.setattr(name, skip)
        yield
