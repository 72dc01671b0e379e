"""One TensorRT-RTX engine for the targets that can share it."""

import json

import pytest

from pipeline.conversion.engine import builders
from pipeline.core.errors import ModelError
from tests.support.fleet import ran, rtx, statuses


@pytest.fixture
def asked(monkeypatch, in_process):
    """The GPUs of each call of the real builder."""
    asked, build = [], builders.build

    def noting(backend, request):
        asked.append((request.compute_capability, *request.also_for))
        return build(backend, request)

    monkeypatch.setattr(builders, "build", noting)
    return asked


def built_for(fleet, variant):
    [manifest] = (fleet.out / "models" / variant).rglob("manifest.json")
    return json.loads(manifest.read_text())["built_for"]["compute_capability"]


def test_a_further_gpu_needs_no_build_and_each_release_names_its_own(fleet, asked):
    fleet.zoo["targets"] = {"ampere": rtx("sm86"), "ada": rtx("L4")}
    fleet.onnx_model("net", precisions=["fp16"])
    fleet.run()
    fleet.zoo["targets"]["blackwell"] = rtx("sm120")
    report = fleet.run()
    assert asked == [(80, 86, 89, 120, 121)] and ran(report)["publish"] == 1
    assert [built_for(fleet, f"net/{name}/fp16") for name in fleet.zoo["targets"]] == [86, 89, 120]


@pytest.mark.parametrize(
    ("gpu", "precision", "gpus"), [("sm75", "fp16", (75,)), ("sm120", "fp8", (89, 120, 121))]
)
def test_gpus_that_would_hold_the_engine_back_are_left_out(fleet, asked, gpu, precision, gpus):
    fleet.zoo["targets"] = {"card": rtx(gpu)}
    fleet.onnx_model("net", precisions=[precision])
    assert fleet.run().ok and asked == [gpus]


def test_a_graph_that_is_refused_for_several_gpus_is_built_for_each_and_only_once(fleet, asked, monkeypatch):
    build = builders.build

    def only_for_ada(backend, request):
        if request.compute_capability != 89:
            raise ModelError("No tactic")
        return build(backend, request)

    monkeypatch.setattr(builders, "build", only_for_ada)
    fleet.zoo["targets"] = {"ampere": rtx("sm86"), "ada": rtx("sm89")}
    fleet.onnx_model("net", precisions=["fp16"])
    assert statuses(fleet.run()) == {"net/ampere/fp16": "failed", "net/ada/fp16": "built"}
    assert asked == [(89,)] and not ran(fleet.run())
