import json
import os
import pkgutil
import re
import subprocess
import sys
from importlib import metadata

import pytest

import pipeline
from pipeline.cli.plan_text import plan_text
from pipeline.fleet.plan import PlannedStage
from pipeline.reports.views.headlines import work_done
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


def test_importing_the_package_loads_no_other_library():
    script = "import sys; before = set(sys.modules); import pipeline; print(*set(sys.modules) - before)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [name for name in loaded if name.partition(".")[0] not in sys.stdlib_module_names] == ["pipeline"]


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
from pipeline.cli.commands import app
for arguments in {commands!r}:
    app(arguments, standalone_mode=False)
print(sorted({HEAVY} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("\n[]\n")


@pytest.mark.slow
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
    assert re.match(r"new: \d+ stages to run.*\n  fetch, .*export.*\(new\)", text)
    assert text.splitlines()[2:-1] == ["  publish what passes of cpu/fp32", "Up to date: old"]
    everything = command("plan", fleet.save(), "--all").stdout
    assert "run     export" in everything and "cached  export" in everything
    stages = json.loads(command("plan", fleet.save(), "--json", "--only", "old").stdout)["stages"]
    assert {(stage["model"], stage["action"]) for stage in stages} == {("old", "cached"), ("old", "skip")}


def test_work_that_models_share_is_planned_once_and_is_cached_only_after_a_run(fleet, in_process):
    for name in "ab":
        fleet.onnx_model(name)
    plan = fleet.plan()
    flow = ["fetch", "samples", "export", "validate", "publish"]
    assert list(dict.fromkeys(stage.stage for stage in plan.stages if stage.stage in flow)) == flow
    assert {stage.action for stage in plan.stages} == {"run", "skip"}
    assert len([stage for stage in plan.to_run if stage.reason.startswith("validation data")]) == 1
    assert "shared" in plan_text(plan) and "cached" not in plan_text(plan, everything=True)
    assert re.fullmatch(r"Stages: \d+ ran, \d+ shared\.", work_done(fleet.run()))
    assert not [stage for stage in fleet.plan().stages if stage.is_shared or stage.action == "run"]


def test_shared_work_is_always_put_down_to_the_first_model_however_many_there_are(fleet):
    model = fleet.onnx_model("net")
    fleet.models = {number: {**model, "name": f"net-{number:02}"} for number in reversed(range(40))}
    plan = fleet.plan()
    assert {stage.model for stage in plan.to_run if stage.stage != "publish"} == {"net-00"}
    assert plan == fleet.plan()


def test_a_plan_gives_a_models_first_reasons_its_graphs_and_each_problem_once():
    def stage(name, reason, graph=None, action="run"):
        return PlannedStage("clip", None, None, name, action, reason, graph)

    stages = [
        stage("fetch", "source: its files changed"),
        *(stage("export", "the checkpoint changed", graph) for graph in ("text", "image")),
        stage("samples", "unchanged", "image", "cached"),
        stage("samples", "the data changed", "text"),
        stage("rewrite", "the graph changed", "text"),
        stage("validate", "the engine changed"),
    ]
    problems = dict.fromkeys(("gone/cpu/fp32", "gone/cpu/int8"), "failed: No \x1b file.\nLook.")
    assert plan_text(pipeline.Plan(stages, problems)).splitlines() == [
        "clip: 6 stages to run, 1 cached",
        "  fetch (source: its files changed)",
        "  export (the checkpoint changed)",
        "  text samples (the data changed)",
        "  then text rewrite, validate",
        "gone: 0 stages to run",
        r"  cpu/fp32, cpu/int8 will end as failed: No \x1b file.",
        "    Look.",
        "In all, 6 stages to run, 1 cached. --all lists every stage.",
    ]


@pytest.mark.parametrize("name", ["check", "plan", "run", "doctor"])
def test_a_misspelt_pass_is_refused_with_the_right_name(fleet, name):
    fleet.onnx_model("net", skip_passes=["fuse_atention"])
    with pytest.raises(pipeline.ZooError, match=r"zoo\.yaml:\d+.*fuse_attention"):
        command(name, fleet.save())


def test_the_version_is_that_of_the_package():
    assert command("--version").stdout == f"convert-fleet {metadata.version('convert-fleet')}\n"


@pytest.mark.parametrize("name", ["report", "diff", "verify"])
def test_a_zoo_in_place_of_its_output_is_explained(fleet, name):
    with pytest.raises(pipeline.UsageError, match=r"zoo\.yaml is a file.*its `output:` names"):
        command(name, fleet.save())


@pytest.mark.slow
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


def test_no_submodule_has_a_public_name_since_importing_it_would_take_that_name():
    assert {module.name for module in pkgutil.iter_modules(pipeline.__path__)}.isdisjoint(pipeline.__all__)
