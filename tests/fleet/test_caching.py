"""What runs again after each kind of change, and that `plan` says so beforehand."""

import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.fleet import CPU, ran, rtx, statuses
from tests.support.reading import with_data

pytestmark = pytest.mark.usefixtures("in_process")


def planned(fleet):
    return {(stage.model, stage.target, stage.stage): stage.reason for stage in fleet.plan().to_run}


def files_of(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*")}


def test_only_what_a_change_touches_runs_again(fleet):
    fleet.zoo["targets"] = {"cpu": CPU, "ada": rtx("sm89")}
    model = fleet.torch_model("net", precisions=["fp32", "int8"])
    fleet.onnx_model("other")
    assert planned(fleet)["net", None, "export"] == "new" and not fleet.out.exists()
    first = fleet.run()
    assert statuses(first)["net/ada/int8"] == "built" and statuses(first)["net/cpu/int8"] == "validated"
    assert first.ok and ran(first)["calibrate"] == 1 and ran(first)["build"] == 3

    before = files_of(fleet.out)
    assert planned(fleet) == {} and files_of(fleet.out) == before
    second = fleet.run()
    assert not ran(second) and second.variants == first.variants

    fleet.zoo["targets"]["ampere"] = rtx("sm80", builder={"optimization_level": 1})
    assert planned(fleet)["net", "ampere", "build"] == "new"
    report = fleet.run()
    assert {row.target for row in report.stages if row.outcome == "ran"} == {"ampere"}
    assert ran(report)["build"] == 3

    fleet.onnx_model("other", seed=1)
    assert {name for name, _, _ in planned(fleet)} == {"other"}
    assert planned(fleet)["other", None, "fetch"] == "source: its files changed"
    assert planned(fleet)["other", None, "rewrite"] == "an earlier stage runs"
    assert {row.model for row in fleet.run().stages if row.outcome == "ran"} == {"other"}

    release = fleet.current("net/cpu/fp32")["release"]
    model["tolerance"] = {"fp32": {"max_relative_error": 0.005}}
    assert planned(fleet) == {}
    assert not ran(fleet.run()) and fleet.current("net/cpu/fp32")["release"] == release

    (fleet.folder / "layers.py").write_text("from torch import tanh as activation\n")
    assert "code" in planned(fleet)["net", None, "export"]
    assert ran(fleet.run())["export"] == 1 and fleet.current("net/cpu/fp32")["release"] != release


def test_names_paths_and_times_are_in_no_key(fleet):
    model = fleet.onnx_model("net")
    fleet.run()
    os.utime(fleet.folder / "net.onnx", (1, 1))
    assert planned(fleet) == {
        ("net", None, "fetch"): "source: its files were saved again or moved, with the same content"
    }
    shutil.copy(fleet.folder / "validation.npz", fleet.folder / "holdout.npz")
    model["name"] = "renamed"
    assert set(ran(fleet.run())) == {"fetch", "publish"}


def test_equal_models_share_their_stages(fleet):
    fleet.onnx_model("a")
    fleet.models["b"] = {**fleet.models["a"], "name": "b"}
    report = fleet.run()
    assert report.ok and ran(report)["validate"] == 1 and ran(report)["publish"] == 2


def test_force_runs_everything_once_and_publishes_anew(fleet):
    fleet.onnx_model("net", precisions=["fp32", "int8"])
    first, forced = fleet.run(), fleet.run(force=True)
    assert ran(forced) == ran(first)
    assert forced.variants[0].release != first.variants[0].release


def test_deleting_the_cache_costs_only_time(fleet):
    fleet.zoo["targets"] = {"ada": rtx("sm89")}
    fleet.onnx_model("net", precisions=["fp16", "int8"])
    first = fleet.run()
    shutil.rmtree(fleet.out / "cache")
    second = fleet.run()
    assert ran(second)["build"] == 2
    assert [row.release for row in second.variants] == [row.release for row in first.variants]


@pytest.mark.parametrize(
    "damage", [lambda file: file.unlink(), lambda file: file.write_bytes(file.read_bytes()[::-1])]
)
def test_damaged_blobs_are_noticed_and_made_again(fleet, damage):
    fleet.onnx_model("net", precisions=["fp32", "int8"])
    fleet.run()
    for blob in (fleet.out / "cache/blobs").glob("*/*"):
        damage(blob)
    fleet.zoo["targets"]["ada"] = rtx("sm89")
    report = fleet.run()
    assert [row.error for row in report.variants] == [None] * 4 and ran(report)["lower"] >= 2
    assert not ran(fleet.run())


def test_damaged_records_are_made_again(fleet):
    fleet.onnx_model("net")
    first = fleet.run()
    for record in (fleet.out / "cache").rglob("*.json"):
        record.write_text(
            record.read_text().replace('"size":', '"size":1', 1).replace('"wall_s":', '"wall_s":1')
        )
    second = fleet.run()
    assert second.ok and ran(second) == ran(first) - Counter(publish=1)


def test_a_release_that_lost_a_file_is_published_again(fleet):
    fleet.onnx_model("net")
    (fleet.out / fleet.run().variants[0].release / "model.onnx").unlink()
    report = fleet.run()
    assert ran(report) == {"publish": 1} and (fleet.out / report.variants[0].release / "model.onnx").exists()


def test_an_unchanged_zoo_loads_neither_torch_nor_ray(fleet):
    fleet.torch_model("net")
    with_data(
        fleet,
        "import idna\nreturn os.getenv('FLEET_NUMBER', len(open(place).read()))",
        "reads",
        place=__file__,
    )
    fleet.run()
    script = f"""
import sys, pipeline
assert not pipeline.plan({str(fleet.save())!r}).to_run
assert pipeline.run({str(fleet.save())!r}).ok
print(sorted({{"torch", "ray", "onnx", "onnxruntime"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_code_that_knows_its_own_folder_is_not_exported_again_on_another_node(fleet, in_process):
    with (fleet.folder / "nets.py").open("a") as code:
        code.write("import os, pathlib\nHERE = os.path.dirname(__file__)\n")
        code.write("ABOVE = pathlib.Path(__file__).resolve().parents[1]\n")
    fleet.torch_model("net")
    assert ran(fleet.run())["export"] == 1
    fleet.torch_model("net", seed=1)
    in_process.folder /= "elsewhere"
    stages = ran(fleet.run())
    assert (stages["export"], stages["bind"]) == (0, 1)
