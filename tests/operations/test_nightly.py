"""The life of a release over several real runs."""

import numpy as np
import pytest

import pipeline
from pipeline.runtime.golden_cases import read_case
from tests.support.fleet import CPU, ran, rtx, weights
from tests.support.gpu import stand_in
from tests.support.releases import flip
from tests.support.reports import command
from tests.support.system import require

DATA, WEIGHT = weights(101, 32, 32), weights(0, 32, 16)  # the fleet's validation set, and its first model


@pytest.fixture
def night(fleet, in_process):
    """Runs a zoo of one model, whose checkpoint is made from the seed."""

    def run(seed=0, target=CPU, **keys):
        fleet.zoo["targets"] = {"t": target}
        fleet.onnx_model("net", seed, **keys)
        report = fleet.run()
        assert report.ok, [row.error for row in report.variants]
        return report

    return run


@pytest.fixture
def out(fleet):
    return fleet.out


def stages_that_ran(report):
    return ran(report).keys() - {"fetch"}


@pytest.mark.parametrize("golden", ["validation", "synthetic"])
def test_a_run_publishes_releases_that_verify(night, out, golden):
    options = {"golden": golden, "precisions": ["fp32", "fp16", "int8"]}
    report = night(**options)
    assert command("verify", out, "--strict").stdout.endswith("3 passed.\n")
    assert (out / "runs" / report.run_id / "report.html").exists()
    for row in report.variants:
        for name, batch in {"min": 1, "opt": 4, "max": 8}.items():
            case = read_case(out / row.release / f"golden/{name}.json")
            assert len(case.inputs["x"]) == batch
            assert np.isin(case.inputs["x"], DATA).mean() == (golden == "validation")
            np.testing.assert_allclose(case.outputs["y"], case.inputs["x"] @ WEIGHT, atol=1e-4)
    assert stages_that_ran(night(**options)) == set()


def test_a_rollback_holds_until_the_checkpoint_changes(night, out, fleet):
    first, second = night(0).variants[0].release, night(1).variants[0].release
    assert "(changed: source)" in command("diff", out).stdout
    command("rollback", out, "net", "--target", "t", "--precision", "fp32")
    held = night(1).variants[0]
    assert held.release == first and any("Rolled back" in text for text in held.warnings)
    assert command("verify", out).exit_code == 0
    flip(record := out / "models/net/withdrawn.json")
    assert [str(record) in command("verify", path).stdout for path in (out, record.parent)] == [True, True]
    flip(record)
    third = night(2).variants[0].release
    current = fleet.current("net/t/fp32")
    assert third not in (first, second) and third.endswith(current["release"]) and not current["rolled_back"]


def test_a_gpu_that_comes_later_validates_the_same_release_without_a_build(
    night, out, in_process, monkeypatch
):
    built = night(target=rtx("sm89")).variants[0]
    stand_in(monkeypatch)
    in_process.has_gpu = True
    later = night(target=rtx("sm89"))
    assert (built.status, later.variants[0].status) == ("built", "validated")
    assert later.variants[0].release == built.release and stages_that_ran(later) == {"validate"}
    assert command("verify", out, "--strict").exit_code == 0


def test_a_vulkan_release_verifies_and_loads(night, out):
    from pipeline.runtime.runners.vulkan.device import vulkan_adapters

    require(vulkan_adapters(), "a Vulkan adapter is needed (apt install mesa-vulkan-drivers libvulkan1)")
    report = night(target={"backend": "vulkan"})
    assert command("verify", out, "--strict").stdout.endswith("1 passed.\n")
    with pipeline.load(out / report.variants[0].release, strict=True) as model:
        assert model.runs_on == report.variants[0].validated_on
        np.testing.assert_allclose(model({"x": DATA[:3]})["y"], DATA[:3] @ WEIGHT, atol=1e-4)
        with pytest.raises(pipeline.FleetError, match="validated for batch 1 to 8"):
            model({"x": DATA[:9]})
