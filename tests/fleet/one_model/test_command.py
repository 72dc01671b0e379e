"""`convert` of a file, and what it does to an output that others use too."""

import shutil

import pytest

import pipeline
from pipeline import convert
from pipeline.core.errors import UsageError
from pipeline.operations.gc import collect
from pipeline.reports.past_runs import PastRuns
from pipeline.store import open_store
from tests.support.fleet import ran, weights
from tests.support.reports import command
from tests.support.zoos import printed_zoo


@pytest.fixture(autouse=True)
def in_the_fleets_folder(fleet, in_process, monkeypatch):
    monkeypatch.chdir(fleet.folder)


def test_the_zoo_that_it_prints_has_no_work_left(fleet):
    fleet.torch_model("net")
    flags = (
        "--architecture nets.py:Net --input x=batch,32 --target cpu --precision int8 --data calibration.npz"
    )
    done = command("convert", "net.safetensors", *flags.split(), "--output", "results")
    assert done.exit_code == 0, done.output

    (fleet.folder / "printed.yaml").write_text(printed_zoo(done.stdout))
    (converted,) = pipeline.read_report("results").to_pylist()
    report = pipeline.run("printed.yaml")
    assert not ran(report)
    assert [(row.model, row.precision, row.release) for row in report.variants] == [
        ("net", "int8", converted["release"])
    ]
    assert converted["validation_data"] == "held-out calibration"


def test_what_goes_wrong_in_a_stage_is_told_in_flags(fleet):
    fleet.onnx_model("graph")
    done = command("convert", "graph.onnx", "--precision", "fp32,int8")
    assert done.exit_code == 1 and fleet.current("graph/cpu/fp32")
    assert "Add `--data ...`" in done.stderr and "under `--data ...`" in done.stdout
    assert "calibration:" not in done.output
    assert "`--data ...`" in pipeline.read_report("out")["error"].drop_null()[0].as_py()


def test_a_zoos_models_are_left_alone(fleet):
    fleet.onnx_model("other", seed=1)
    fleet.onnx_model("nightly")
    del fleet.models["other"]
    (row,) = fleet.run().variants
    before = fleet.current("nightly/cpu/fp32")

    for name in ("nightly", "Nightly"):
        with pytest.raises(
            UsageError, match=r"from .*zoo\.yaml. Give another `--name` or another `--output`"
        ):
            command("convert", "other.onnx", "--name", name)
    for _ in range(2):
        assert command("convert", "other.onnx").exit_code == 0
    collect(str(fleet.out), keep=1)

    assert "removed" not in command("diff", fleet.out, *PastRuns(open_store(fleet.out)).ids).output
    assert fleet.current("nightly/cpu/fp32") == before
    assert not ran(fleet.run())
    collect(str(fleet.out), keep=1)
    command("triton", fleet.out, "--target", "cpu", "--precision", "fp32", "--to", "repository")
    assert {path.parent.name for path in fleet.folder.glob("repository/*/config.pbtxt")} == {
        row.model,
        "other",
    }


def test_a_model_that_no_run_of_the_output_made_is_left_alone(fleet):
    fleet.onnx_model("net")
    fleet.run()
    shutil.copytree(fleet.out / "models", "production/models")
    with pytest.raises(UsageError, match="already has another model named net"):
        command("convert", "net.onnx", "--output", "production")
    assert [path.name for path in (fleet.folder / "production").iterdir()] == ["models"]


def test_a_model_is_a_zoos_once_that_has_run(fleet):
    fleet.onnx_model("net")
    command("convert", "net.onnx")
    shutil.rmtree(fleet.out / "runs")  # as if it had been killed before its report
    assert command("convert", "net.onnx").exit_code == 0
    fleet.run()
    with pytest.raises(UsageError, match="run its zoo"):
        command("convert", "net.onnx")


def test_a_retired_model_stays_retired(fleet):
    fleet.onnx_model("net")
    command("convert", "net.onnx")
    command("retire", "out", "net")
    with pytest.raises(UsageError, match="net is retired"):
        command("convert", "net.onnx")


def test_labels_in_memory_score_the_model(fleet):
    fleet.onnx_model("net")
    x = weights(5, 100, 32)
    labels = (x @ weights(0, 32, 16)).argmax(1)
    labels[:25] = (labels[:25] + 1) % 16
    (row,) = convert("net.onnx", validation_data=x, labels=labels, max_drop=0.01).variants
    assert (row.task_metric, row.task_score, row.task_samples, row.recommended) == (
        "accuracy",
        0.75,
        100,
        True,
    )
    assert row.limits["task_drop"] == 0.01
