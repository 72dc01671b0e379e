"""The store puts runs in order, whatever a driver's clock says."""

import signal
import time
from dataclasses import replace

import pytest

import pipeline
from pipeline.core.variants import Variant
from pipeline.operations.gc import collect
from pipeline.operations.rollback.variant import roll_back
from pipeline.runtime.current import current_path, read_current
from pipeline.runtime.run_ids import new_rollback_id, new_run_id, time_in
from pipeline.store import open_store
from tests.support.fleet import ran

NET = Variant("net", "cpu", "fp32")
FUTURE = "20990101T000000.000Z-abcd"


@pytest.mark.parametrize("on_s3", [False, True])
def test_ids_hold_the_stores_time_and_sort_as_they_were_given_out(tmp_path, request, monkeypatch, on_s3):
    store = open_store(f"s3://{request.getfixturevalue('minio').new_bucket()}/out" if on_s3 else tmp_path)
    store.write("runs/99999999T999999.999Z-0000/mine", b"")
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 86400)
    ids = []
    for _ in range(10):
        ids += [new_rollback_id(store), new_run_id(store)]
        store.write(f"runs/{ids[-1]}/running", b"")
    assert ids == sorted(set(ids))
    assert time_in(ids[-1]).timestamp() <= store.stat(f"runs/{ids[-1]}/running").modified + 1
    assert time_in(ids[0]).timestamp() >= store.stat("runs/99999999T999999.999Z-0000/mine").modified - 1


def test_runs_and_rollbacks_follow_a_run_that_is_dated_in_the_future(fleet, in_process, monkeypatch):
    fleet.onnx_model("net")
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.fleet.run.new_run_id", lambda store: FUTURE)
        first = fleet.run()
    fleet.onnx_model("net", seed=1)
    second = fleet.run()
    assert second.variants[0].release.endswith(fleet.current("net/cpu/fp32")["release"])
    assert pipeline.read_report(fleet.out)["run_id"].to_pylist() == [second.run_id]
    assert pipeline.read_history(fleet.out)["run_id"].to_pylist() == [FUTURE, second.run_id]
    assert first.variants[0].release.endswith(roll_back(open_store(fleet.out), NET)[1].release)
    fleet.onnx_model("net", seed=2)
    assert fleet.run().variants[0].release.endswith(fleet.current("net/cpu/fp32")["release"])


def test_a_pointer_that_is_dated_in_the_future_keeps_no_release_out(fleet, in_process):
    fleet.onnx_model("net")
    fleet.run()
    store = open_store(fleet.out)
    store.write(current_path(NET), replace(read_current(store, NET), run_id=FUTURE).to_bytes())
    fleet.onnx_model("net", seed=1)
    assert fleet.run().run_id == read_current(store, NET).run_id


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_gc_with_a_fast_clock_spares_an_unfinished_run_with_a_future_id(
    fleet, in_process, monkeypatch, is_interrupted
):
    fleet.onnx_model("net")
    monkeypatch.setattr("pipeline.fleet.run.new_run_id", lambda store: FUTURE)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 86400)
    fleet.out.mkdir()
    removed = []

    def before(job):
        if job.stage.name == "validate":
            removed.extend(collect(str(fleet.out), 1).entries)
            if is_interrupted:
                signal.raise_signal(signal.SIGINT)

    in_process.before = before
    assert fleet.run().interrupted == is_interrupted and not removed
    monkeypatch.setattr("pipeline.fleet.run.new_run_id", new_run_id)
    in_process.before = lambda job: None
    collect(str(fleet.out), 1)
    assert "export" not in ran(fleet.run())
