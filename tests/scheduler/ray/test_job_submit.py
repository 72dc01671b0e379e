"""The nightly job as it is deployed: checkpoints in S3, `ray job submit`, and a head with token auth."""

import io
import json
import os
import shutil
import subprocess

import pyarrow.feather
import pytest

from pipeline.reports.run_files import read_run
from pipeline.store import open_store
from tests.support.fleet import CPU, rtx, wait_until
from tests.support.ray_cluster import BIN, REPOSITORY
from tests.support.system import is_alive


def ray_job(cluster, *arguments, **env):
    environment = {**os.environ, **cluster.env, "RAY_API_SERVER_ADDRESS": cluster.dashboard, **env}
    command = [BIN / "ray", "job", *arguments]
    return subprocess.run(
        command, cwd=REPOSITORY, env=environment, capture_output=True, text=True, timeout=400
    )


@pytest.fixture
def bucket(fleet, minio):
    name = minio.new_bucket()
    for seed, team in enumerate(("search", "ads")):
        model = fleet.torch_model(team, seed)
        minio.client.upload_file(
            str(fleet.folder / model["source"]), name, f"checkpoints/{team}/model.safetensors"
        )
    for part in ("calibration", "validation"):
        minio.client.upload_file(str(fleet.folder / f"{part}.npz"), name, f"data/{part}.npz")
        model["data"][part] = f"s3://{name}/data/{part}.npz"
    model["architecture"] = {"factory": f"{fleet.folder}/nets.py:Net"}
    source = f"s3://{name}/checkpoints/*/model.safetensors"
    fleet.models = {"all": {**model, "name": "net-{match}", "source": source, "precisions": ["fp16", "int8"]}}
    fleet.zoo = {"output": f"s3://{name}/converted", "targets": {"ada": rtx("sm89"), "cpu": CPU}}
    return name


def test_the_job_as_typed_and_with_a_working_dir(ray_cluster, minio, fleet, bucket):
    def read(path):
        return minio.client.get_object(Bucket=bucket, Key=f"converted/{path}")["Body"].read()

    def latest(table):
        run_id = json.loads(read("runs/latest.json"))["run_id"]
        return pyarrow.feather.read_table(io.BytesIO(read(f"runs/{run_id}/{table}.arrow"))).to_pylist()

    shutil.copy(fleet.save(), ray_cluster.default_zoo)
    job = ray_job(ray_cluster, "submit", "jobs/convert_fleet.py")
    assert job.returncode == 0, job.stdout + job.stderr
    assert "4 validated, 4 built" in job.stdout and "\x1b[2K" not in job.stdout
    assert minio.env["AWS_SECRET_ACCESS_KEY"] not in job.stdout
    for row in latest("variants"):
        current = json.loads(read(f"models/{row['model']}/{row['target']}/{row['precision']}/current.json"))
        assert row["release"].endswith(current["release"]) and row["cosine"] > 0.99
        if row["target"] == "ada":
            engine = read(f"{row['release']}/model.plan")
            assert engine.startswith(b"vtrt") and len(engine) == row["artifact_bytes"]
    assert sum(row["stage"] == "build" and row["outcome"] == "ran" for row in latest("stages")) == 4

    fleet.zoo["targets"]["ampere"] = rtx("sm80")
    zoo = str(fleet.save())
    job = ray_job(
        ray_cluster, "submit", "--working-dir", ".", "--", "jobs/convert_fleet.py", zoo, "--only", "net-ads"
    )
    assert job.returncode == 0, job.stdout + job.stderr
    assert {(row["model"], row["status"]) for row in latest("variants") if row["target"] == "ampere"} == {
        ("net-ads", "built")
    }
    ran = {(row["target"], row["stage"]) for row in latest("stages") if row["outcome"] == "ran"}
    # On a cluster, every run asks the workers which builder they have.
    assert {target for target, _ in ran - {("ada", "probe")}} == {"ampere"}


def test_a_relative_output_under_a_working_dir_is_refused(ray_cluster, fleet):
    fleet.onnx_model("net")
    job = ray_job(
        ray_cluster,
        "submit",
        "--working-dir",
        ".",
        "--",
        "jobs/convert_fleet.py",
        fleet.save(),
        "--output",
        "out",
    )
    assert job.returncode != 0 and "which Ray deletes" in job.stdout


def test_the_head_refuses_another_token(ray_cluster):
    job = ray_job(ray_cluster, "submit", "jobs/convert_fleet.py", RAY_AUTH_TOKEN="0" * 64)
    assert job.returncode != 0 and "token" in (job.stdout + job.stderr).lower()


def test_a_stopped_job_is_recorded_as_interrupted(ray_cluster, fleet):
    gate = fleet.held_model("held")
    job_id = ["--submission-id", "to-be-stopped"]
    submitted = ray_job(
        ray_cluster, "submit", *job_id, "--no-wait", "--", "jobs/convert_fleet.py", fleet.save()
    )
    assert submitted.returncode == 0, submitted.stderr
    stage = gate.waiting()
    assert ray_job(ray_cluster, "stop", "to-be-stopped").returncode == 0
    assert read_run(open_store(fleet.out)).interrupted
    wait_until(lambda: not is_alive(stage), timeout=10)
