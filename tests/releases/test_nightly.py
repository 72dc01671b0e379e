"""The life of a release over several real runs. Stages run in this process, which saves starting Ray."""

import json

import numpy as np
import onnx
import pytest

import pipeline
from pipeline.stages.execution import Outcome, execute
from pipeline.store.node_cache import NodeCache
from pipeline.tensors.golden_cases import read_case
from tests.support.backend_graphs import normal
from tests.support.gpu import stand_in
from tests.support.releases import linear
from tests.support.reports import command
from tests.support.system import require

ZOO = """
output: out
targets: {t: TARGET}
models:
  - name: net
    source: net.onnx
    dims: {batch: {min: 1, opt: 4, max: 8}}
    data: {calibration: data.npz, validation: data.npz}
"""
DATA = normal(64, 32)


@pytest.fixture
def night(tmp_path, monkeypatch):
    """Runs the zoo on a checkpoint. Setting `night.has_gpu` gives the cluster a GPU."""

    class InProcess:
        gpu_seconds_held = 0.0

        def __init__(self, zoo, cache, *_):
            self.cache, self.node_cache = cache, NodeCache(tmp_path / "node", 2**40)

        async def start(self):
            return 1

        async def execute(self, job, on_start):
            return Outcome(execute(job.stage, job.key, self.cache, self.node_cache, 1))

        async def has(self, pin):
            return run.has_gpu

        def close(self):
            pass

    def run(seed=0, target="{backend: onnxruntime}", more=""):
        onnx.save(linear(seed), tmp_path / "net.onnx")
        (tmp_path / "zoo.yaml").write_text(ZOO.replace("TARGET", target) + f"    {more}\n")
        report = pipeline.run(tmp_path / "zoo.yaml")
        assert report.ok, [row.error for row in report.variants]
        return report

    run.has_gpu = False
    np.savez(tmp_path / "data.npz", x=DATA)
    monkeypatch.setattr("pipeline.cluster.run.RayExecutor", InProcess)
    return run


def stages_that_ran(report):
    return {row.stage for row in report.stages if row.outcome == "ran"} - {"fetch"}


@pytest.mark.parametrize("golden", ["validation", "synthetic"])
def test_a_run_publishes_releases_that_verify(night, out, golden):
    options = f"golden: {golden}\n    precisions: [fp32, fp16, int8]"
    report = night(more=options)
    assert command("verify", out, "--strict").stdout.endswith("3 passed.\n")
    assert (out / "runs" / report.run_id / "report.html").exists()
    for row in report.variants:
        for name, batch in {"min": 1, "opt": 4, "max": 8}.items():
            case = read_case(out / row.release / f"golden/{name}.json")
            assert len(case.inputs["x"]) == batch
            assert np.isin(case.inputs["x"], DATA).mean() == (golden == "validation")
            np.testing.assert_allclose(case.outputs["y"], case.inputs["x"] @ normal(32, 16), atol=1e-4)
    assert stages_that_ran(night(more=options)) == set()


def test_a_rollback_holds_until_the_inputs_change(night, out):
    first, second = night(0).variants[0].release, night(1).variants[0].release
    assert "(changed: source)" in command("diff", out).stdout
    command("rollback", out, "net", "--target", "t", "--precision", "fp32")
    held = night(1).variants[0]
    assert held.release == first and any("Rolled back" in text for text in held.warnings)
    assert command("verify", out).exit_code == 0
    third = night(2).variants[0].release
    current = json.loads((out / "models/net/t/fp32/current.json").read_text())
    assert third not in (first, second) and third.endswith(current["release"]) and not current["rolled_back"]


def test_a_gpu_that_comes_later_validates_the_same_release_without_a_build(night, out, monkeypatch):
    target = "{backend: tensorrt-rtx, gpu: sm89}"
    built = night(target=target).variants[0]
    stand_in(monkeypatch)
    night.has_gpu = True
    later = night(target=target)
    assert (built.status, later.variants[0].status) == ("built", "validated")
    assert later.variants[0].release == built.release and stages_that_ran(later) == {"validate"}
    assert command("verify", out, "--strict").exit_code == 0


def test_a_vulkan_release_verifies_and_loads(night, out):
    from pipeline.backends.vulkan.device import vulkan_adapters

    require(vulkan_adapters(), "a Vulkan adapter is needed (apt install mesa-vulkan-drivers libvulkan1)")
    report = night(target="{backend: vulkan}")
    assert command("verify", out, "--strict").stdout.endswith("1 passed.\n")
    with pipeline.load(out / report.variants[0].release, strict=True) as model:
        assert model.runs_on == report.variants[0].validated_on
        np.testing.assert_allclose(model({"x": DATA[:3]})["y"], DATA[:3] @ normal(32, 16), atol=1e-4)
