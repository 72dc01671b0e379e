"""A release that nothing replaces is judged again."""

import json

import numpy as np
import pytest

from pipeline.reports.notify import prometheus_text, webhook_payload
from pipeline.runtime.sealed import seal, unseal
from tests.support.fleet import CPU, ran, rtx, weights
from tests.support.reports import command
from tests.support.triton import ship

pytestmark = pytest.mark.usefixtures("in_process")
IMPOSSIBLE = {"fp16": {"max_relative_error": 1e-9, "search": False}}


@pytest.mark.parametrize("target", [CPU, rtx("sm89")])
def test_it_is_measured_on_todays_data_when_its_successor_fails(fleet, target):
    fleet.zoo["targets"] = {"t": target}
    model = fleet.onnx_model("net", precisions=["int8"])
    deployed = fleet.run().variants[0].release[-64:]
    model["data"] = {"validation": "validation.npz"}
    (row,) = fleet.run().variants
    assert (row.failed_stage, row.deployed_error) == ("lower", None)

    np.savez(fleet.folder / "validation.npz", x=weights(101, 32, 32) * 50)  # far past its scales
    report = fleet.run()
    said = f"Release {deployed[:12]} misses the tolerance on today's data: output y"
    assert report.variants[0].deployed_error.startswith(said) and "still deployed" in report.variants[0].error
    summary = command("report", fleet.out).stdout
    assert summary.startswith(f"DEPLOYED AND NO LONGER PASSES: net/t/int8\n  {said}")
    page = (fleet.out / "runs" / report.run_id / "report.html").read_text()
    assert "1 deployed release no longer passes" in page.partition("</header>")[0]
    payload = webhook_payload(report)
    assert said in payload["text"] and payload["deployed"][0]["variant"] == "net/t/int8"
    assert b"convert_fleet_deployed_failing 1.0" in prometheus_text(report)
    assert command("diff", fleet.out).exit_code == 1
    again = fleet.run()
    assert not ran(again) and again.deployed_failing


def test_one_of_another_source_is_judged_by_its_own_figures(fleet):
    model = fleet.onnx_model("net", precisions=["fp16"])
    fleet.run()
    model["tolerance"] = IMPOSSIBLE
    assert fleet.run().variants[0].deployed_error
    model["source"] = "nowhere.onnx"
    assert "by the figures in its manifest" in fleet.run().variants[0].deployed_error
    del model["tolerance"]
    (row,) = fleet.run().variants
    assert (row.status, row.deployed_error) == ("failed", None) and "still deployed" not in row.error


def test_one_that_a_rollback_keeps_fails_the_run_once_it_no_longer_passes(fleet):
    for seed in range(2):
        model = fleet.onnx_model("net", seed, precisions=["fp16"])
        fleet.run()
    command("rollback", fleet.out, "net", "--target", "cpu", "--precision", "fp16")
    assert fleet.run().ok
    model["tolerance"] = IMPOSSIBLE
    report = fleet.run()
    assert report.exit_code == 1 and report.deployed_failing


def test_one_that_the_rollback_of_another_variant_holds_is_measured_on_todays_data(fleet):
    for seed in range(2):
        fleet.onnx_model("net", seed, precisions=["fp32", "int8"])
        fleet.run()
    command("rollback", fleet.out, "net", "--target", "cpu", "--precision", "fp32")
    np.savez(fleet.folder / "validation.npz", x=weights(101, 32, 32) * 50)
    (row,) = fleet.run().deployed_failing
    assert row.precision == "int8" and "on today's data" in row.deployed_error


def test_triton_adds_none_to_a_repository_and_names_those_that_it_serves(fleet, tmp_path):
    model = fleet.onnx_model("net", precisions=["fp16"])
    fleet.run()
    variant = {"target": "cpu", "precision": "fp16"}
    ship(fleet.out, tmp_path / "serving", **variant)
    model["tolerance"] = IMPOSSIBLE
    fleet.run()
    assert "NO LONGER PASSES" in ship(fleet.out, tmp_path / "serving", **variant).stdout
    assert ship(fleet.out, tmp_path / "new", **variant).exit_code == 1 and not (tmp_path / "new/net").exists()
    del model["tolerance"]
    fleet.run()
    assert ship(fleet.out, tmp_path / "new", **variant).exit_code == 0


def publish_without_the_signal(fleet, **changes):
    file = fleet.out / fleet.run().variants[0].release / "manifest.json"
    manifest = unseal(file.read_bytes(), "") | changes
    manifest["metrics"] = json.loads(
        json.dumps(manifest["metrics"]),
        object_hook=lambda figures: {name: value for name, value in figures.items() if "signal" not in name},
    )
    file.write_bytes(seal(manifest))
    (fleet.out / "cache/models/net.json").unlink()


def test_one_that_only_ran_on_noise_is_named_even_if_its_source_is_gone(fleet):
    model = fleet.onnx_model("net", precisions=["fp16"])
    publish_without_the_signal(fleet, validation_data="random")
    model["source"] = "nowhere.onnx"
    assert "only ever run on made-up inputs" in fleet.run().variants[0].deployed_error


def test_a_figure_that_it_was_published_without_is_sought_in_its_golden_samples(fleet):
    model = fleet.onnx_model("net", precisions=["fp16"], golden="validation")
    publish_without_the_signal(fleet)
    model["source"] = "nowhere.onnx"
    (row,) = fleet.run().variants
    assert row.deployed_error is None and "never measured" in row.warnings[0]
    model.update(tolerance={"fp16": {"max_signal_error": 1e-6}}, golden="synthetic")
    (row,) = fleet.run().variants
    assert "on its own golden samples: output y has signal error" in row.deployed_error
    assert "hold samples of the model's data" in row.warnings[0]
