"""Fixtures import what they need when used, so that `pytest -m gpu` works with few packages installed."""

import gc
import os
import secrets
import socket
from contextlib import suppress

import pytest

# Nothing under test may look for a cloud, send telemetry, or use the developer's own cluster or account.
for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_", "CONVERT_FLEET_"))]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    RAY_AUTH_MODE="token",
    RAY_AUTH_TOKEN=secrets.token_hex(32),
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
)

# There is a process for each core. With PyTorch loaded, each full collection takes half a second.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
gc.set_threshold(100_000)

with suppress(ImportError):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
    )
    settings.load_profile("seeded")


@pytest.fixture
def stages(tmp_path):
    from tests.support.stages import LocalStages

    return LocalStages(tmp_path)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """A real S3 server, which this process and its children use from then on."""
    from tests.support.minio import Minio

    with Minio(tmp_path_factory.mktemp("minio")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture(scope="session")
def ray_cluster(minio):
    """A head with two CPUs, token auth and the job server. Its workers can reach `minio`."""
    from tests.support.ray_cluster import RayCluster

    with RayCluster() as cluster:
        yield cluster


@pytest.fixture
def in_process(tmp_path, monkeypatch):
    """Makes `pipeline.run` run its stages in this process."""
    from tests.support.fleet import InProcess

    executor = InProcess(tmp_path / "node")
    monkeypatch.setattr("pipeline.fleet.run.RayExecutor", executor)
    return executor


@pytest.fixture
def fleet(tmp_path):
    from tests.support.fleet import Fleet

    return Fleet(tmp_path / "fleet")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on this machine, which is the only one that the client can then reach."""
    from huggingface_hub import constants

    from tests.support.hub import Hub

    def loopback_only(host, *arguments, look_up=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    with Hub() as hub:
        hub.files = {"config.json": b"{}", "model.safetensors": b"weights"}
        hub.home = tmp_path / "hf"
        monkeypatch.delenv("HF_TOKEN", raising=False)
        for name, value in {
            "ENDPOINT": hub.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(hub.home / "hub"),
            "HF_ASSETS_CACHE": str(hub.home / "assets"),
            "HF_TOKEN_PATH": str(hub.home / "token"),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield hub


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def publish(stages, out):
    from tests.support.releases import Publisher

    return Publisher(stages, out)


@pytest.fixture
def service(fleet, in_process, monkeypatch):
    from pipeline.conversion.speed import time_stage
    from pipeline.conversion.validate import validate_stage
    from tests.support.service import Service

    service = Service(fleet)
    monkeypatch.setattr(time_stage, "latencies_ms", lambda *_: (1.0, service.speedup))
    monkeypatch.setattr(validate_stage, "latencies_ms", lambda *_, **__: [1.0])
    return service
