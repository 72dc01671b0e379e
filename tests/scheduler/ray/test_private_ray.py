"""A private Ray is safe whatever its driver's environment holds."""

import ipaddress
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from pipeline.core.errors import UsageError
from pipeline.scheduler.ray.connection import Connection
from tests.support.fleet import wait_until
from tests.support.system import is_alive


def test_it_listens_on_loopback_has_a_token_and_ends_with_a_killed_driver(fleet, monkeypatch):
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
        monkeypatch.delenv(name)
    gate = fleet.held_model("held")
    driver = fleet.start()
    try:
        gate.waiting()
        started, hosts = driver.children(recursive=True), set()
        (gcs,) = [process for process in started if process.name() == "gcs_server"]
        settings = gcs.environ()
        for process in (driver, *started):
            with suppress(psutil.NoSuchProcess):
                hosts |= {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
    finally:
        driver.kill()
        driver.wait()
    assert hosts and all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)
    assert settings["RAY_AUTH_MODE"] == "token" and len(settings["RAY_AUTH_TOKEN"]) == 64
    wait_until(lambda: not any(map(is_alive, started)) and not Path(settings["HOME"]).exists(), timeout=20)


def test_a_program_whose_ray_is_set_up_for_the_network_is_told_what_to_do(monkeypatch):
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "another address")
    with closing(Connection(None)) as connection, pytest.raises(UsageError, match="imported Ray before"):
        connection.open()


def test_a_module_in_the_working_directory_that_would_hide_ours_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pipeline.py").touch()
    with closing(Connection(None)) as connection, pytest.raises(UsageError, match=r"import .*/pipeline\.py"):
        connection.open()
