import json
import os
import subprocess
import sys

import pytest

import pipeline
from tests.support.fleet import COMMAND, rtx
from tests.support.minio import free_port
from tests.support.ray_cluster import REPOSITORY
from tests.support.reports import command

HEAVY = "{'torch', 'ray', 'onnx', 'onnxruntime', 'transformers'}"


def cli(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)


def test_every_exported_name_exists():
    assert {"load_zoo", "plan", "run", "read_report", "load", "GoldenTensor", "PackedLinear"} <= set(
        pipeline.__all__
    )
    assert all(callable(getattr(pipeline, name)) for name in pipeline.__all__)


def test_the_light_commands_load_no_heavy_library(fleet, in_process):
    fleet.onnx_model("net")
    fleet.run()
    commands = [
        ["--help"],
        ["check", str(fleet.save())],
        ["plan", str(fleet.save())],
        ["report", str(fleet.out)],
    ]
    script = f"""
import sys
from pipeline.cli import app
for arguments in {commands!r}:
    app(arguments, standalone_mode=False)
print(sorted({HEAVY} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("\n[]\n")


def test_a_bad_zoo_flag_or_cluster_is_exit_2_with_no_traceback(fleet):
    fleet.onnx_model("net")
    good = fleet.save("good.yaml")
    fleet.models["net"]["precision"] = "fp16"
    for arguments, message in [
        ([fleet.save()], "zoo.yaml:"),
        ([good, "--output", "gs://bucket"], "neither a folder nor an S3 location"),
        ([good, "--address", f"127.0.0.1:{free_port()}"], "Cannot join the Ray cluster"),
        ([good, "--only", "nothing"], "matches no model"),
    ]:
        done = cli("run", *arguments)
        assert (
            (done.returncode, done.stdout) == (2, "")
            and message in done.stderr
            and "Traceback" not in done.stderr
        )
    assert not [file for file in fleet.out.rglob("*") if file.is_file()]


def test_plan_says_what_would_run_as_text_and_as_json(fleet, in_process):
    fleet.onnx_model("old")
    fleet.run()
    fleet.onnx_model("new", seed=1)
    text = command("plan", fleet.save()).stdout
    assert "old: all cached" in text and "run     export" in text
    stages = json.loads(command("plan", fleet.save(), "--json", "--only", "old").stdout)["stages"]
    assert {(stage["model"], stage["action"]) for stage in stages} == {("old", "cached"), ("old", "skip")}


def test_doctor_tells_what_cannot_work(fleet):
    fleet.onnx_model("net")
    fleet.zoo["targets"]["ada"] = rtx("sm89")
    no_drivers = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), str(fleet.folder / "none.json"))
    no_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **no_drivers}
    healthy = cli("doctor", fleet.save(), env=no_gpu)
    assert "no Vulkan adapter" in healthy.stdout
    assert healthy.returncode == 0 and "engines are built on a CPU and not run" in healthy.stdout
    fleet.zoo["targets"]["ada"]["require"] = "validated"
    fleet.models["net"]["source"] = "gone.onnx"
    problems = [
        line
        for line in cli("doctor", fleet.save(), env=no_gpu).stdout.splitlines()
        if line.startswith("problem")
    ]
    assert len(problems) == 2 and "gone.onnx does not exist" in problems[0] and "unschedulable" in problems[1]


@pytest.mark.parametrize(
    ("arguments", "variable", "zoo"), [([], None, "configs/demo.yaml"), ([], "a", "a"), (["b"], "a", "b")]
)
def test_the_job_script_finds_its_zoo(fleet, arguments, variable, zoo):
    fleet.onnx_model("net")
    for name in "ab":
        fleet.save(name)
    environment = {**os.environ, **({"CONVERT_FLEET_ZOO": variable} if variable else {})}
    script = [
        sys.executable,
        REPOSITORY / "jobs/convert_fleet.py",
        "--only",
        "none",
        "--output",
        "out",
        *arguments,
    ]
    done = subprocess.run(script, cwd=fleet.folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 2 and f"/{zoo}. " in done.stderr.splitlines()[-1]
    assert ("warning: no zoo is named" in done.stderr) == (variable is None)
