"""Where an output may lie, and what a run says of a pattern's lost matches."""

import pytest

import pipeline
from pipeline import load_zoo
from pipeline.reports.notify import webhook_payload
from pipeline.zoo.safe_output import require_safe_output
from tests.support.reports import command


@pytest.fixture
def zoo_with(fleet):
    for folder in ("data/nested", "store", "other"):
        (fleet.folder / folder).mkdir(parents=True)
    (fleet.folder / "alias").symlink_to("other")
    (fleet.folder / "data/nested/link").symlink_to("../../store")

    def load(output, source):
        fleet.zoo["output"] = output
        fleet.onnx_model("net").update(source=source, name="net-{match}" if "*" in source else "net")
        return load_zoo(fleet.save())

    return load


@pytest.mark.parametrize(
    ("output", "source"),
    [
        ("other", "other"),
        ("other/out", "other"),
        ("alias/out", "other"),
        ("other/out", "alias"),
        ("store/out", "data"),
        ("store/out", "d*/"),
        ("out", "out/models/net/cpu/fp32/0/model.onnx"),
        ("out", "*/"),
        ("out", "*/*"),
        ("out", "out/models/*/cpu/"),
        ("s3://bucket/nets/out", "s3://bucket/nets/"),
        ("s3://bucket/nets/out/", "s3://bucket/nets/*/"),
        ("s3://bucket", "s3://bucket/models/net.onnx"),
    ],
)
def test_an_output_that_would_be_read_back_is_refused(zoo_with, output, source):
    with pytest.raises(pipeline.UsageError, match=r"overlaps .* the source of net"):
        require_safe_output(zoo_with(output, source))


@pytest.mark.parametrize(
    ("output", "source"),
    [
        ("out", "*.onnx"),
        ("out", "*/model.onnx"),
        ("out", "*/*/model.onnx"),
        (".", "net.onnx"),
        ("other-out", "other"),
        ("other/.out", "other"),
        ("s3://bucket/converted", "s3://bucket/checkpoints/*/"),
        ("s3://bucket/nets/out", "s3://another/nets"),
    ],
)
def test_ordinary_layouts_are_accepted(zoo_with, output, source):
    assert require_safe_output(zoo_with(output, source)) is None


@pytest.mark.parametrize("call", [pipeline.run, pipeline.plan])
@pytest.mark.parametrize(
    ("output", "said"),
    [
        ("data/out", "the validation data of net"),
        ("session/runtime_resources/working_dir_files/_ray_pkg_1/out", "Ray deletes"),
    ],
)
def test_it_is_refused_before_anything_is_written(fleet, in_process, call, output, said):
    fleet.onnx_model("net", data={"validation": "data"})
    with pytest.raises(pipeline.UsageError, match=said):
        call(fleet.save(), output=fleet.folder / output)
    assert not (fleet.folder / output).exists()


def test_a_star_that_loses_matches_names_the_models_that_vanished(fleet, in_process):
    for name in ("de", "en", "fr"):
        model = fleet.onnx_model(name)
    fleet.models = {"all": {**model, "name": "net-{match}", "source": "*.onnx"}}
    assert not fleet.run().warnings and not fleet.run(only="net-de").warnings
    for name in ("en", "fr"):
        (fleet.folder / f"{name}.onnx").unlink()
    report = fleet.run()
    said = f"2 models of the last run vanished from {fleet.folder}/*.onnx: net-en, net-fr."
    assert said in "".join(command("report", fleet.out).stdout.splitlines()[:2])
    assert said in webhook_payload(report)["text"]
    assert said in (fleet.out / "runs" / report.run_id / "report.html").read_text()
    assert not fleet.run().warnings


def test_zoos_that_share_an_output_and_move_with_each_job_are_told_apart(fleet, in_process):
    for name in ("a-1", "a-2", "b-1"):
        model = fleet.onnx_model(name)

    def submit(team, job):
        source = f"{fleet.folder}/{team}-*.onnx"
        fleet.models = {team: {**model, "name": f"{{match}}{team}", "source": source, "data": {}}}
        (fleet.folder / job).mkdir()
        return pipeline.run(fleet.save(f"{job}/zoo.yaml")).warnings

    assert not submit("a", "first") and not submit("b", "second")
    (fleet.folder / "a-2.onnx").unlink()
    assert "a-*.onnx: 2a." in submit("a", "third")[0]
