"""What becomes current, and what never does."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import onnx
import pytest
from onnx import numpy_helper

import pipeline
from pipeline.conversion.precision.lower_stage import Lower
from pipeline.core.errors import StoreError, UnschedulableError
from pipeline.runtime.current import read_current
from pipeline.scheduler.execution import Execution, failure_of
from pipeline.store import open_store
from tests.support.fleet import CPU, Fleet, ran, rtx, statuses, weights
from tests.support.gpu import stand_in
from tests.support.releases import flip
from tests.support.reports import command

pytestmark = pytest.mark.usefixtures("in_process")


def releases(fleet, variant):
    return sorted(file.parent.name for file in (fleet.out / "models" / variant).glob("*/manifest.json"))


def test_a_release_is_named_by_its_manifest_which_names_every_file(fleet):
    fleet.zoo["targets"] = {"ada": rtx("sm89")}
    fleet.onnx_model("net", precisions=["fp16"])
    (row,) = fleet.run().variants
    assert (row.status, row.validated_on, row.latency_ms) == ("built", None, None)
    folder = fleet.out / row.release
    assert hashlib.sha256((folder / "manifest.json").read_bytes()).hexdigest() == folder.name
    assert fleet.current("net/ada/fp16")["release"] == folder.name
    files = {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}
    listed = json.loads(files.pop("manifest.json").read_text())["files"]
    assert {"model.plan", "model.onnx"} <= listed.keys()
    assert {path: entry["sha256"] for path, entry in listed.items()} == {
        path: hashlib.sha256(file.read_bytes()).hexdigest() for path, file in files.items()
    }
    assert row.artifact_bytes == files["model.plan"].stat().st_size
    assert not any(
        str(fleet.folder).encode() in file.read_bytes()
        for file in [*files.values(), folder / "manifest.json"]
    )


def test_a_corrupted_graph_is_rejected_and_not_published(fleet, monkeypatch):
    fleet.zoo["targets"] = {"cpu": CPU, "ada": rtx("sm89")}
    fleet.torch_model("net")
    fleet.run()
    before = {
        variant: (fleet.current(variant), releases(fleet, variant))
        for variant in ("net/cpu/fp32", "net/ada/fp32")
    }
    lower = Lower.run

    def lower_and_corrupt(stage, workspace):
        info = lower(stage, workspace)
        model = onnx.load(workspace.out / "model.onnx")
        for tensor in model.graph.initializer:
            if list(tensor.dims) == [32, 32]:
                tensor.CopyFrom(
                    numpy_helper.from_array(numpy_helper.to_array(tensor)[::-1].copy(), tensor.name)
                )
        onnx.save(model, workspace.out / "model.onnx")
        return info

    monkeypatch.setattr(Lower, "run", lower_and_corrupt)
    fleet.torch_model("net", seed=1)
    fleet.onnx_model("unharmed", targets=["cpu"])
    report = fleet.run()
    assert statuses(report) == {
        "net/cpu/fp32": "rejected",
        "net/ada/fp32": "rejected",
        "unharmed/cpu/fp32": "validated",
    }
    assert report.exit_code == 1 and not ran(report)["build"]
    for row in report.variants[:2]:
        assert row.release is None and row.cosine < 0.9 and "min_cosine" in row.error
        assert (fleet.current(str(row.variant)), releases(fleet, str(row.variant))) == before[
            str(row.variant)
        ]


def test_each_kind_of_failure_is_a_row_and_the_rest_go_on(fleet):
    fleet.onnx_model("good")
    fleet.onnx_model("missing")["source"] = "nowhere.onnx"
    fleet.onnx_model("no-data", precisions=["int8"], data={})
    fleet.models["stars"] = {**fleet.models["good"], "name": "m-{match}", "source": "none/*.onnx"}
    fleet.torch_model("typo")["architecture"] = {"factory": "nets.py:Nett"}
    rows = {row.model: row for row in fleet.run().variants}
    assert rows.pop("good").status == "validated" and {row.status for row in rows.values()} == {"failed"}
    assert rows["missing"].failed_stage == "fetch" and "nowhere.onnx does not exist" in rows["missing"].error
    assert "needs calibration data" in rows["no-data"].error
    assert "Nothing matches" in rows["m-{match}"].error
    assert f"{fleet.folder}/nets.py has no function or class named Nett" in rows["typo"].error
    assert pipeline.read_report(fleet.out).num_rows == 5


def test_an_engine_that_never_ran_does_not_replace_one_that_did(fleet, in_process, monkeypatch):
    fleet.zoo["targets"] = {"ada": rtx("sm89")}
    fleet.onnx_model("net")
    stand_in(monkeypatch)
    in_process.has_gpu = True
    assert statuses(fleet.run()) == {"net/ada/fp32": "validated"}
    current = fleet.current("net/ada/fp32")
    in_process.has_gpu = False
    assert statuses(fleet.run()) == {"net/ada/fp32": "validated"}
    fleet.onnx_model("net", seed=1)
    assert statuses(fleet.run()) == {"net/ada/fp32": "unschedulable"}
    assert fleet.current("net/ada/fp32") == current


@pytest.mark.parametrize("already_current", [False, True])
def test_an_older_run_does_not_replace_a_newer_ones_release(fleet, in_process, tmp_path, already_current):
    fleet.onnx_model("net")
    newer, reports = Fleet(tmp_path / "newer"), []
    newer.onnx_model("net", seed=1)
    if already_current:
        newer.run(output=fleet.out)

    def let_a_newer_run_overtake(job):
        if job.stage.name == "publish":
            in_process.before = lambda job: None
            with ThreadPoolExecutor(1) as thread:
                reports.append(thread.submit(newer.run, output=fleet.out).result())

    in_process.before = let_a_newer_run_overtake
    older = fleet.run()
    assert older.ok and reports[0].ok and "A later run" in older.variants[0].warnings[-1]
    assert reports[0].variants[0].release.endswith(fleet.current("net/cpu/fp32")["release"])
    assert pipeline.read_report(fleet.out)["run_id"].to_pylist() == [reports[0].run_id]


@pytest.mark.parametrize("stage", ["fetch", "export"])
def test_a_source_replaced_in_mid_run_is_never_mixed(fleet, in_process, minio, stage):
    bucket = minio.new_bucket()

    def upload(seed):
        fleet.onnx_model("net", seed)["source"] = f"s3://{bucket}/net.onnx"
        minio.client.upload_file(str(fleet.folder / "net.onnx"), bucket, "net.onnx")

    def replace_once(job):
        if job.stage.name == stage:
            in_process.before = lambda job: None
            upload(seed=1)

    upload(seed=0)
    in_process.before = replace_once
    (row,) = fleet.run().variants
    x = weights(5, 4, 32)
    assert pipeline.load(fleet.out / row.release)({"x": x})["y"] == pytest.approx(
        x @ weights(1, 32, 16), abs=1e-4
    )


def test_a_star_makes_a_model_of_each_match_and_only_selects_among_them(fleet):
    for seed, name in enumerate(["de", "en", "fr"]):
        model = fleet.onnx_model(name, seed)
    fleet.models = {"all": {**model, "name": "net-{match}", "source": "*.onnx"}}
    assert list(statuses(fleet.run(only=["*-de", "net-f?"]))) == ["net-de/cpu/fp32", "net-fr/cpu/fp32"]
    with pytest.raises(pipeline.UsageError, match="matches no model"):
        fleet.run(only="net-es")
    fleet.models["twin"] = {**model, "name": "net-en"}
    rows = fleet.run().variants
    assert [row.status for row in rows] == ["validated", "failed", "validated", "failed"]
    assert "both be published as 'net-en'" in rows[1].error


def test_an_unusable_output_is_refused_before_any_work(fleet, in_process, minio):
    fleet.onnx_model("net")
    in_process.before = lambda job: pytest.fail("work was started")
    with pytest.raises(pipeline.UsageError, match="bucket does not exist"):
        fleet.run(output="s3://no-such-bucket/out")
    with pytest.raises(pipeline.UsageError, match="cannot be written"):
        fleet.run(output=fleet.folder / "nets.py" / "out")


@pytest.mark.parametrize("name", ["model.onnx", "manifest.json", "../current.json"])
def test_a_run_mends_a_published_file_that_was_written_to(fleet, name):
    fleet.onnx_model("net")
    flip(fleet.out / fleet.run().variants[0].release / name, -20)
    assert command("verify", fleet.out).exit_code == 1
    (row,) = fleet.run().variants
    assert read_current(open_store(fleet.out), row.variant).release == row.release[-64:]
    assert command("verify", fleet.out / row.release).exit_code == 0


def test_a_shared_stage_that_fails_for_one_targets_sake_is_tried_for_the_other(fleet, in_process):
    fleet.zoo["targets"] = {"strict": rtx("sm89", require="validated"), "lax": rtx("sm89")}
    fleet.onnx_model("net")
    execute = in_process.execute

    async def without_a_gpu(job, on_start):
        return (
            Execution(failure_of(UnschedulableError("no GPU"))) if job.pin else await execute(job, on_start)
        )

    in_process.execute = without_a_gpu
    assert statuses(fleet.run()) == {"net/strict/fp32": "unschedulable", "net/lax/fp32": "built"}


def test_a_report_that_cannot_be_saved_is_exit_1_with_a_summary(fleet, monkeypatch, capsys):
    def full(*_):
        raise StoreError("No space left on device")

    fleet.onnx_model("net")
    monkeypatch.setattr("pipeline.fleet.run.record_run", full)
    report = fleet.run()
    assert report.exit_code == 1 and report.variants[0].ok and "not saved" in capsys.readouterr().err


def test_the_largest_models_start_first_and_few_at_a_time(fleet, in_process, monkeypatch):
    monkeypatch.setattr("pipeline.fleet.conversion._MIN_WINDOW", 1)
    monkeypatch.setattr("pipeline.fleet.conversion._MODELS_PER_PROCESSOR", 1)
    for seed, name in enumerate(["small", "large"]):
        fleet.onnx_model(name, seed)
    model = onnx.load(fleet.folder / "large.onnx")
    model.doc_string = "x" * 1000
    onnx.save(model, fleet.folder / "large.onnx")
    assert [name for name, _ in groupby(row.model for row in fleet.run().stages)] == ["large", "small"]
