"""Workers that change under a zoo that does not. The builder is real, and only its version is made up."""

import json
import os
import platform
import time

import pytest
import tensorrt_rtx

from pipeline.conversion.release import servers
from tests.support.fleet import ran, rtx
from tests.support.gpu import stand_in
from tests.support.reports import command

INSTALLED = tensorrt_rtx.__version__
CHANGE = f"it needed tensorrt-rtx {INSTALLED} and needs 1.99.0"


@pytest.fixture
def cluster(fleet, in_process, monkeypatch):
    """One whose GPU has been scaled down since it made a release."""
    stand_in(monkeypatch)
    in_process.is_cluster = True
    fleet.zoo["targets"] = {"t": rtx("sm89", require="validated")}
    fleet.onnx_model("net")
    assert fleet.run().ok
    return in_process


def let_a_week_pass(fleet):
    for record in (fleet.out / "cache/results").rglob("*.json"):
        os.utime(record, (time.time() - 7.1 * 86400,) * 2)


def test_a_quiet_night_asks_only_a_worker_that_is_there_or_overdue(fleet, cluster):
    assert not ran(fleet.run())
    let_a_week_pass(fleet)
    assert not fleet.plan().to_run
    assert ran(fleet.run()) == {"probe": 1} and not ran(fleet.run())
    cluster.has_gpu = True
    assert ran(fleet.run()) == {"probe": 1}
    cluster.is_cluster = False
    let_a_week_pass(fleet)
    assert not ran(fleet.run())


def test_an_upgrade_is_held_back_until_it_is_accepted(fleet, cluster, monkeypatch):
    before = fleet.current("net/t/fp32")
    monkeypatch.setattr(tensorrt_rtx, "__version__", "1.99.0")
    let_a_week_pass(fleet)
    (row,) = fleet.run().variants
    assert (row.status, row.deployed_error, fleet.current("net/t/fp32")) == ("rejected", None, before)
    assert CHANGE in row.error and CHANGE in fleet.plan().problems["net/t/fp32"]
    assert CHANGE in " ".join(command("diff", fleet.out).stdout.split())
    accepted = fleet.run(accept_breaking=True)
    assert ran(accepted) == {"publish": 1} and CHANGE in accepted.variants[0].warnings[-1]
    assert fleet.run().ok


def test_a_version_that_the_target_asks_for_is_published(fleet, cluster, monkeypatch):
    monkeypatch.setattr(tensorrt_rtx, "__version__", "1.99.0")
    cluster.has_gpu = True
    fleet.zoo["targets"]["t"]["version"] = "1"
    assert not fleet.run().ok
    fleet.zoo["targets"]["t"]["version"] = "1.99"
    (row,) = fleet.run().variants
    assert row.ok and CHANGE in row.warnings[-1]


def test_a_new_version_does_not_ask_for_another_platform(fleet, cluster, monkeypatch):
    monkeypatch.setattr(tensorrt_rtx, "__version__", "1.99.0")
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    fleet.zoo["targets"]["t"]["version"] = "1.99"
    (row,) = fleet.run().variants
    assert row.status == "rejected" and "needs linux-riscv64" in row.error and CHANGE not in row.error


def test_a_shared_engine_is_released_anew_for_the_targets_new_gpu(fleet, in_process):
    fleet.onnx_model("net")
    for gpu in (86, 89):
        fleet.zoo["targets"] = {"t": rtx(f"sm{gpu}")}
        report = fleet.run()
        manifest = json.loads((fleet.out / report.variants[0].release / "manifest.json").read_text())
        assert manifest["built_for"]["compute_capability"] == gpu
    assert "build" not in ran(report) and "needed sm86 and needs sm89" in report.variants[0].warnings[-1]


def test_an_upgrade_that_a_new_model_meets_is_seen_by_the_others(fleet, cluster, monkeypatch):
    monkeypatch.setattr(tensorrt_rtx, "__version__", "1.99.0")
    fleet.onnx_model("new", 1)
    assert fleet.run(only=["new"]).ok
    assert CHANGE in fleet.run(only=["net"]).variants[0].error


L4 = {"version": "10.3.0", "platform": "linux-x86_64", "gpu": "L4", "compute_capability": 89}
L4 |= {"version_compatible": False, "hardware_compatible": None}
LATER, AMPERE = {"version_compatible": True}, {"hardware_compatible": "ampere_plus"}
ADA, H100 = {"hardware_compatible": "same_compute_capability"}, {"gpu": "H100", "compute_capability": 90}


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ({}, {"version": "10.3.0.post1"}, None),
        ({}, LATER | {"version": "10.1.0"}, None),
        (LATER, LATER | {"version": "10.4.0"}, "tensorrt 10.3.0 or later and needs 10.4.0 or later"),
        (LATER, {}, "tensorrt 10.3.0 or later and needs 10.3.0"),
        ({}, {"platform": "linux-aarch64"}, "linux-x86_64 and needs linux-aarch64"),
        ({}, {"gpu": "L40S"}, "L4 and needs L40S"),
        ({}, ADA | {"gpu": "L40S"}, None),
        (ADA, AMPERE | H100, None),
        (ADA, ADA | H100, "sm89 and needs sm90"),
        (AMPERE, ADA, "sm80 or newer and needs sm89"),
    ],
)
def test_what_a_server_would_have_to_change(old, new, says):
    found = [
        *servers.software_changes("tensorrt", L4 | old, L4 | new),
        *servers.gpu_changes(L4 | old, L4 | new),
    ]
    assert found == ([f"it needed {says}"] if says else [])
