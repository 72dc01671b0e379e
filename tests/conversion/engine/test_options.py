import pytest

from tests.support.fleet import ran, rtx


@pytest.mark.parametrize(
    ("backend", "gpu", "precision", "level", "says"),
    [
        ("tensorrt", "L4", "fp8", "ampere_plus", "fp8 needs sm89"),
        ("tensorrt", "T4", "fp16", "ampere_plus", "this target is sm75"),
        ("tensorrt-rtx", "L4", "fp16", "same_compute_capability", "has neither"),
    ],
)
def test_a_promise_that_no_engine_can_keep_is_refused_before_any_work(
    fleet, in_process, backend, gpu, precision, level, says
):
    fleet.zoo["targets"] = {"t": {"backend": backend, "gpu": gpu, "builder": {"hardware_compatible": level}}}
    fleet.onnx_model("net", precisions=[precision])
    report = fleet.run()
    assert says in report.variants[0].error and not ran(report)


@pytest.mark.parametrize(
    ("precision", "level"), [("bf16", "ampere_plus"), ("fp8", "same_compute_capability")]
)
def test_other_promises_stand(fleet, precision, level):
    fleet.zoo["targets"] = {
        "t": {"backend": "tensorrt", "gpu": "L4", "builder": {"hardware_compatible": level}}
    }
    fleet.onnx_model("net", precisions=[precision])
    assert not fleet.plan().problems


def test_one_plugin_library_does_not_replace_another_of_its_name(fleet, in_process):
    paths = [fleet.folder / team / "libplugins.so" for team in ("vision", "speech")]
    for path in paths:
        path.parent.mkdir()
        path.write_text(path.parent.name)
    fleet.zoo["targets"] = {"t": rtx("sm89", builder={"plugins": list(map(str, paths))})}
    fleet.onnx_model("net")
    assert "two libraries named libplugins.so" in fleet.run().variants[0].error
