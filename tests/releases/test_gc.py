import os
import signal

import pytest

from pipeline.errors import UsageError
from pipeline.releases.gc import collect
from pipeline.store import open_store
from tests.support.fleet import ran, rtx
from tests.support.reports import command

pytestmark = pytest.mark.usefixtures("in_process")


def nights(fleet, count):
    reports = []
    for seed in range(count):
        fleet.onnx_model("net", seed)
        reports.append(fleet.run())
    return reports


def left(output):
    store = open_store(output)
    releases = {f"models/net/cpu/fp32/{name}" for name in store.folders("models/net/cpu/fp32")}
    return releases, store.folders("runs")


@pytest.mark.parametrize("on_s3", [False, True])
def test_the_old_goes_and_what_is_kept_still_serves(fleet, request, on_s3):
    if on_s3:
        fleet.zoo["output"] = f"s3://{request.getfixturevalue('minio').new_bucket()}/out"
    output, reports = fleet.zoo["output"], nights(fleet, 3)
    everything = list(open_store(output).list())
    assert "Would remove 1 releases, 1 runs" in command("gc", output, "--keep", "2", "--dry-run").stdout
    assert list(open_store(output).list()) == everything

    assert collect(output, 2).cache
    kept = reports[1:]
    assert left(output) == (
        {report.variants[0].release for report in kept},
        [report.run_id for report in kept],
    )
    assert command("verify", output).exit_code == 0 and not collect(output, 2).entries
    fleet.zoo["targets"]["ada"] = rtx("sm89")
    assert not {"export", "rewrite", "reference", "samples"} & set(ran(fleet.run()))


def test_the_current_release_stays_though_it_is_the_oldest(fleet):
    oldest = nights(fleet, 3)[0].variants[0].release
    command("rollback", fleet.out, "net", "--target", "cpu", "--precision", "fp32", "--release", oldest[-64:])
    collect(str(fleet.out), 1)
    assert left(fleet.out)[0] == {oldest}


def test_it_is_safe_at_every_step_of_a_running_job(fleet, in_process):
    nights(fleet, 1)
    execute = in_process.execute

    async def collect_after(job, on_start):
        outcome = await execute(job, on_start)
        collect(str(fleet.out), 1)  # after `publish`, the release is whole and not yet current
        return outcome

    in_process.execute = collect_after
    fleet.onnx_model("net", seed=1)
    report = fleet.run()
    assert report.ok and not any(row.outcome == "failed" for row in report.stages)
    assert command("verify", fleet.out).exit_code == 0


def test_what_a_killed_run_left_goes_once_its_mark_is_old(fleet):
    nights(fleet, 1)
    store, half_written = open_store(fleet.out), f"models/net/cpu/fp32/{'0' * 64}"
    store.write(f"{half_written}/model.onnx", b"half")
    store.write("runs/20200101T000000.000Z-0000/running", b"")
    assert not collect(str(fleet.out), 1).releases
    os.utime(fleet.out / "runs/20200101T000000.000Z-0000/running", (1, 1))
    assert list(collect(str(fleet.out), 1).releases) == [half_written]


def test_a_folder_that_is_no_output_is_left_alone(tmp_path):
    with pytest.raises(UsageError, match="has no runs"):
        collect(str(tmp_path), 1)


def test_what_an_interrupted_run_made_is_left_for_the_next(fleet, in_process):
    nights(fleet, 1)
    fleet.onnx_model("net", seed=1)
    in_process.before = lambda job: job.stage.name == "validate" and signal.raise_signal(signal.SIGINT)
    assert fleet.run().interrupted
    in_process.before = lambda job: None
    collect(str(fleet.out), 1)
    assert not {"export", "reference", "lower"} & set(ran(fleet.run()))
