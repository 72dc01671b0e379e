"""What a run times, and what it reports of that."""

import shutil

import pytest

import pipeline
from pipeline.conversion.engine import builders
from pipeline.core.errors import ModelError, UnschedulableError
from tests.support.clip import add_clip
from tests.support.fleet import ran, rtx
from tests.support.gpu import stand_in

pytestmark = pytest.mark.usefixtures("in_process")
NO_GAIN = "fp16 is neither clearly faster nor clearly smaller than fp32"


@pytest.fixture
def timings(monkeypatch):
    """Each `time` stage takes the first of these: the variant's milliseconds and fp32's, or an error."""
    queue = []

    def take(*_):
        if isinstance(timing := queue.pop(0), Exception):
            raise timing
        return timing

    monkeypatch.setattr("pipeline.conversion.speed.time_stage.latencies_ms", take)
    return queue


def planned(fleet):
    return [(stage.precision, stage.stage) for stage in fleet.plan().to_run]


def test_a_variant_gets_a_speedup_though_fp32_is_not_listed(fleet):
    model = fleet.onnx_model("net", precisions=["int8"])
    assert {("fp32", "lower"), ("int8", "time")} <= set(planned(fleet))
    first = fleet.run()
    [speedup] = pipeline.read_report(fleet.out)["speedup"].to_pylist()
    assert speedup > 0 and fleet.current("net/cpu/fp32") is None
    assert f"{speedup:.2f}x" in (fleet.out / "runs" / first.run_id / "report.html").read_text()

    assert not planned(fleet)
    second = fleet.run()
    assert not ran(second) and second.variants == first.variants

    model["precisions"] = ["fp32", "int8"]
    both = fleet.run()
    assert not {"lower", "time"} & ran(both).keys()
    assert {row.precision: row.speedup for row in both.variants} == {"fp32": 1, "int8": speedup}


def test_another_timing_makes_no_new_release(fleet, timings):
    fleet.onnx_model("net", precisions=["int8"])
    timings += [(1, 3), (2, 3)]
    [first] = fleet.run().variants
    shutil.rmtree(fleet.out / "cache")
    [second] = fleet.run().variants
    assert (first.speedup, second.speedup) == (3, 1.5) and second.release == first.release


def test_the_graphs_of_a_model_count_together(fleet, timings):
    add_clip(fleet, precisions=["fp16"])
    timings += [(1, 10), (4, 5)]
    assert fleet.run().variants[0].speedup == 3


def test_a_rejected_variant_is_not_timed(fleet):
    fleet.onnx_model("net", precisions=["fp16"], tolerance={"fp16": {"max_relative_error": 1e-9}})
    report = fleet.run()
    assert (report.variants[0].status, report.variants[0].speedup) == ("rejected", None)
    assert not [row for row in report.stages if row.precision == "fp32" or row.stage == "time"]


def test_an_fp32_engine_is_built_only_once_there_is_a_gpu_to_run_it(fleet, in_process, monkeypatch):
    fleet.zoo["targets"] = {"ada": rtx("sm89")}
    fleet.onnx_model("net", precisions=["fp16"])
    built = fleet.run()
    assert built.variants[0].speedup is None and (ran(built)["build"], ran(built)["time"]) == (1, 0)

    stand_in(monkeypatch)
    in_process.has_gpu = True
    timed = fleet.run()
    assert timed.variants[0].speedup > 0 and (ran(timed)["build"], ran(timed)["time"]) == (1, 1)

    in_process.has_gpu = False
    assert not planned(fleet)
    later = fleet.run()
    assert not ran(later) and later.variants == timed.variants


def test_an_unbuildable_fp32_fails_nothing_and_is_not_tried_every_night(fleet, in_process, monkeypatch):
    def refuse(*_):
        raise ModelError("It does not fit")

    def break_the_fp32(job):
        if job.stage.name == "validate":
            patch.setattr(builders, "build", refuse)

    fleet.zoo["targets"] = {"ada": rtx("sm89")}
    model = fleet.onnx_model("net", precisions=["fp16"])
    stand_in(monkeypatch)
    in_process.has_gpu, in_process.before = True, break_the_fp32
    with monkeypatch.context() as patch:
        first = fleet.run()
        [row] = first.variants
        assert (row.status, row.speedup) == ("validated", None) and "It does not fit" in row.warnings[0]
        assert not planned(fleet)
        second = fleet.run()
        assert second.variants == first.variants
        assert {row.outcome for row in second.stages} == {"cached", "skipped"}

    model["timeout"] = "2h"
    [row] = fleet.run().variants
    assert row.speedup > 0 and "It does not fit" not in str(row.warnings)


def test_a_timing_that_found_no_hardware_is_tried_again(fleet, timings):
    fleet.onnx_model("net", precisions=["int8"])
    timings += [UnschedulableError("The node has gone"), (1, 2)]
    rows = [fleet.run().variants[0] for _ in range(2)]
    assert [(row.status, row.speedup) for row in rows] == [("validated", None), ("validated", 2)]


@pytest.mark.parametrize(("fp32_ms", "is_warned"), [(1.04, True), (1.5, False)])
def test_a_precision_that_gains_nothing_is_warned_of_every_night(fleet, timings, fp32_ms, is_warned):
    fleet.onnx_model("net", width=1, precisions=["fp16"])  # its casts take more room than its weights save
    timings.append((1, fp32_ms))
    first, second = fleet.run(), fleet.run()
    assert (NO_GAIN in str(first.variants[0].warnings)) == is_warned and second.variants == first.variants
