"""Real processes that crash, hang, freeze and die."""

import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import pipeline
from pipeline.reports.run_files import read_run
from pipeline.runtime.golden_cases import read_case
from pipeline.scheduler.cache import blob_path
from pipeline.scheduler.ray.private_ray import usable_cpus
from pipeline.store import open_store
from pipeline.store.artifact import file_sha256
from tests.support.fleet import InProcess, ran, rtx, statuses, wait_until
from tests.support.ray_cluster import stop
from tests.support.reports import command
from tests.support.system import is_alive, require


def stage_of(report, model, stage="samples"):
    (row,) = [row for row in report.stages if (row.model, row.stage) == (model, stage)]
    return row


def test_a_models_crash_is_its_own(ray_cluster, minio, fleet):
    causes = {
        "segfault": "crashed with SIGSEGV",
        "hard_exit": "exited with status 3",
        "hang_in_native_code": "timed out after 15 s",
        "eat_memory": "passed its memory limit of 0.5 GiB",
    }
    for name in causes:
        fleet.troubled_model(name, name)
    fleet.models["hang_in_native_code"]["timeout"] = 15
    fleet.models["eat_memory"]["resources"] = {"memory": "512MiB"}
    fleet.troubled_model("kill_the_worker", "kill_the_worker")
    fleet.onnx_model("innocent")
    report = fleet.run(address=ray_cluster.address)
    rows = {row.model: row for row in report.variants}
    for name, cause in causes.items():
        assert (rows[name].status, rows[name].failed_stage) == ("failed", "samples") and cause in rows[
            name
        ].error
        assert stage_of(report, name).attempts == 1
    logs = {
        name: (fleet.out / rows[name].error.rpartition("Log: ")[2]).read_text()
        for name in ("segfault", "hang_in_native_code")
    }
    assert all(f"in {name}" in log for name, log in logs.items())
    assert "last words <AWS_SECRET_ACCESS_KEY>" in logs["segfault"]
    assert stage_of(report, "kill_the_worker").attempts == 3 and "3 attempts" in rows["kill_the_worker"].error
    assert rows["innocent"].status == "validated"
    assert all(row.attempts <= 1 for row in report.stages if row.model == "innocent")


def test_the_timeout_covers_publishing_on_a_private_ray(fleet):
    model = fleet.onnx_model("net")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.fleet.run.RayExecutor", InProcess(fleet.folder / "node"))
        assert fleet.run().ok
    (graph,) = fleet.out.glob("models/net/cpu/fp32/*/model.onnx")
    blob = fleet.out / blob_path(file_sha256(graph))
    shutil.rmtree(fleet.out / "models")
    blob.unlink()
    os.mkfifo(blob)  # reading it never ends, as on a disk that hangs
    model["timeout"] = 3
    (row,) = fleet.run().variants
    assert row.failed_stage == "publish" and "timed out after 3 s" in row.error
    assert fleet.current("net/cpu/fp32") is None


def test_a_builders_crash_fails_only_its_variant(ray_cluster, fleet):
    require(shutil.which("cc"), "needs a C compiler, to make a plugin that crashes")
    code = "__attribute__((constructor)) void crash(void) { *(volatile int *)0 = 0; }"
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", fleet.folder / "crash.so"]
    subprocess.run(compiler, input=code, text=True, check=True)
    fleet.zoo["targets"] = {"crashing": rtx("sm89", builder={"plugins": ["crash.so"]}), "sound": rtx("sm89")}
    fleet.onnx_model("net")
    report = fleet.run(address=ray_cluster.address)
    assert statuses(report) == {"net/crashing/fp32": "failed", "net/sound/fp32": "built"}
    assert report.variants[0].failed_stage == "build" and "SIGSEGV" in report.variants[0].error


@pytest.mark.parametrize("fate", ["freezes", "dies"])
def test_a_lost_worker_or_node_costs_only_another_attempt(ray_cluster, fleet, monkeypatch, fate):
    """Only the extra nodes have the three CPUs that the model asks for."""
    monkeypatch.setenv("CONVERT_FLEET_FROZEN_AFTER_S", "5")
    gate = fleet.held_model("net", resources={"cpus": 3})
    with ray_cluster.node(cpus=3) as one, ray_cluster.node(cpus=3) as other, ThreadPoolExecutor(1) as thread:
        running = thread.submit(fleet.run, address=ray_cluster.address)
        try:
            stage = gate.waiting()
            lost, survivor = (one, other) if one.process in stage.parents() else (other, one)
            if fate == "dies":
                stop(lost.process)
            else:
                for process in lost.process.children(recursive=True):
                    process.suspend()
            stage = gate.waiting(2)
            assert survivor.process in stage.parents()
            stop(lost.process)
            stage.parent().parent().kill()  # the worker, above its fork server
            assert survivor.process in gate.waiting(3).parents()
        finally:
            gate.open()
        report = running.result()
    assert report.ok and stage_of(report, "net").attempts == 3


def test_a_worker_with_other_library_versions_writes_nothing(ray_cluster, fleet, tmp_path):
    (tmp_path / "site/onnx-0.1.dist-info").mkdir(parents=True)
    (tmp_path / "site/onnx-0.1.dist-info/METADATA").write_text("Name: onnx\nVersion: 0.1\n")
    fleet.onnx_model("net", resources={"cpus": 3})
    with ray_cluster.node(cpus=3, env={"PYTHONPATH": str(tmp_path / "site")}):
        report = fleet.run(address=ray_cluster.address)
    assert "onnx 0.1 where the driver has" in report.variants[0].error
    assert report.variants[0].failed_stage in {stage.stage for stage in fleet.plan().to_run}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_is_recorded_and_leaves_nothing_running(ray_cluster, fleet, number):
    gate = fleet.held_model("held")
    fleet.onnx_model("quick")
    driver = fleet.start(*(["--address", ray_cluster.address] if number == signal.SIGTERM else []))
    stage = gate.waiting()
    wait_until(lambda: "validated quick" in (fleet.folder / "driver.log").read_text())
    started = [stage, *stage.parents()[:2], *driver.children(recursive=True)]
    driver.send_signal(number)
    assert driver.wait(3) == 1  # `ray job stop` sends SIGKILL after that long
    report = read_run(open_store(fleet.out))
    assert report.interrupted and [row.status for row in report.variants] == ["failed", "validated"]
    wait_until(lambda: not any(map(is_alive, started)), timeout=10)


def test_a_killed_driver_leaves_whole_releases_and_its_finished_stages(fleet, request):
    fleet.onnx_model("net", precisions=["fp32", "fp16", "int8"])
    driver = fleet.start()
    wait_until(lambda: any(fleet.out.glob("models/net/cpu/*/*/model.onnx")))  # in mid-publish
    started = driver.children(recursive=True)
    driver.kill()
    driver.wait()
    wait_until(lambda: not any(map(is_alive, started)), timeout=20)
    log = (fleet.folder / "driver.log").read_text().splitlines()
    finished = {
        tuple(line.split()[2:4]) for line in log if line.split()[1] == "ran" and "publish" not in line
    }

    request.getfixturevalue("in_process")
    report = fleet.run()
    assert report.ok and ("net", "export") in finished
    assert not finished & {(row.subject, row.stage) for row in report.stages if row.outcome == "ran"}
    assert command("verify", fleet.out).exit_code == 0


def test_two_runs_on_one_bucket_both_finish(ray_cluster, minio, fleet):
    fleet.zoo["output"] = output = f"s3://{minio.new_bucket()}/out"
    gate = fleet.held_model("net", precisions=["fp32", "fp16"])
    drivers = []
    for count in (1, 2):
        drivers.append(fleet.start("--address", ray_cluster.address))
        gate.waiting(count)
    gate.open()
    assert [driver.wait(200) for driver in drivers] == [0, 0], (fleet.folder / "driver.log").read_text()
    assert command("verify", output).exit_code == 0 and pipeline.read_history(output).num_rows == 4
    for row in pipeline.read_report(output).to_pylist():
        assert row["release"][-64:].encode() in open_store(output).read(f"{row['release'][:-64]}current.json")
    # The factory may have seen its gate shut, and it is open now.
    assert set(ran(fleet.run(address=ray_cluster.address))) <= {"samples"}
    assert not ran(fleet.run(address=ray_cluster.address))


def test_one_models_patch_of_a_library_does_not_reach_the_next(fleet):
    (fleet.folder / "patcher.py").write_text(
        "import numpy\nfrom trouble import samples\nnumpy.ones = numpy.zeros\n"
    )
    (fleet.folder / "victim.py").write_text(
        "import numpy\nsamples = lambda: [{'x': numpy.ones(32, 'float32')}] * 8\n"
    )
    for name in ("patcher", "victim"):
        fleet.onnx_model(
            name,
            data={"validation": {"factory": f"{name}.py:samples"}},
            golden="validation",
            resources={"cpus": usable_cpus()},
        )
    assert fleet.start().wait(200) == 0  # each takes every CPU, so one worker serves both in turn
    release = pipeline.read_report(fleet.out)["release"][1].as_py()
    assert read_case(fleet.out / release / "golden/opt.json").inputs["x"].all()
