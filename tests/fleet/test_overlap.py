"""Calibration does not wait for the reference outputs."""

import asyncio

import pytest

from pipeline.scheduler.execution import Execution, Failure
from tests.support.fleet import ran, rtx, statuses


@pytest.fixture
def failing(in_process, monkeypatch):
    """The names of the stages that are to fail. `reference` ends only after `calibrate` has."""
    names, execute, calibrated = set(), in_process.execute, asyncio.Event()

    async def in_that_order(job, on_start):
        name = job.stage.name
        if name == "reference":
            await asyncio.wait_for(calibrated.wait(), 60)
        if name == "calibrate":
            calibrated.set()
        return Execution(Failure("error", "no")) if name in names else await execute(job, on_start)

    monkeypatch.setattr(in_process, "execute", in_that_order)
    return names


def test_a_model_is_calibrated_once_while_its_reference_runs(fleet, failing):
    fleet.onnx_model("net", precisions=["fp16", "int8"])
    report = fleet.run()
    assert report.ok and ran(report)["calibrate"] == 1
    assert [row.stage for row in report.stages].count("calibrate") == 1
    assert not ran(fleet.run())


@pytest.mark.parametrize(
    ("names", "blamed"),
    [(["calibrate"], [None, "calibrate"]), (["calibrate", "reference"], ["reference", "reference"])],
)
def test_an_early_calibration_does_not_change_which_stage_is_blamed(fleet, failing, names, blamed):
    failing.update(names)
    fleet.onnx_model("net", precisions=["fp32", "int8"])
    report = fleet.run()
    assert list(statuses(report)) == ["net/cpu/fp32", "net/cpu/int8"]
    assert [row.failed_stage for row in report.variants] == blamed


@pytest.mark.parametrize("keys", [{"precisions": ["fp32", "fp8"]}, {"precisions": ["int8"], "data": {}}])
def test_a_variant_that_is_refused_is_not_calibrated_for(fleet, in_process, keys):
    fleet.zoo["targets"] = {"ampere": rtx("sm86")}
    fleet.onnx_model("net", **keys)
    assert not ran(fleet.run()).keys() & {"calibrate", "ranges"}
    assert not ran(fleet.run())
