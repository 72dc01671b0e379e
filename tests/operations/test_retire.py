import shutil

import pytest

from pipeline.core.errors import UsageError
from pipeline.runtime.current import RetiredError
from pipeline.store import open_store
from tests.support.fleet import ran, statuses
from tests.support.releases import towers
from tests.support.reports import command
from tests.support.service import marked
from tests.support.triton import served, ship, tree


def retire(output, *flags, model="net"):
    return command("retire", output, model, *flags).stdout


def test_nothing_serves_it_no_run_brings_it_back_and_undoing_restores_it_after_gc(service):
    fleet, out = service.fleet, service.out
    fleet.onnx_model("other", precisions=["fp32"])
    service.night(0)
    service.night(1)
    pointers = {file: file.read_bytes() for file in out.glob("models/net/*/*/current.json")}
    retire(out, "--reason", "replaced")
    assert "retired already" in retire(out) and "replaced" in (out / "models/net/retired.json").read_text()
    assert fleet.current("net/cpu/int8")["release"] is None
    for attempt in (
        service.serves,
        lambda: service.serves("cpu/fp32"),
        lambda: command("verify", out / "models/net/cpu"),
        lambda: command("rollback", out, "net"),
    ):
        with pytest.raises(RetiredError, match="--undo"):
            attempt()
    assert command("verify", out).exit_code == 0

    fleet.onnx_model("net", 2, precisions=["fp32", "fp16", "int8"])
    assert "net (retired)" in command("plan", fleet.save()).stdout
    report = fleet.run(force=True)
    assert report.ok and list(statuses(report)) == ["other/cpu/fp32"] and "retired: net" in report.warnings[0]
    assert "retired: net" in command("run", fleet.save(), "--only", "net").stdout
    command("gc", out, "--keep", 2)

    retire(out, "--undo")
    assert "not retired" in retire(out, "--undo")
    assert pointers == {file: file.read_bytes() for file in out.glob("models/net/*/*/current.json")}
    assert service.serves() == ("int8", 1) and "left the zoo" not in command("status", out).stdout
    report = service.night(1)
    assert marked(report) == ["fp32", "int8"] and "quantize" not in ran(report)
    command("rollback", out, "net")
    assert service.serves() == ("int8", 0)


def test_a_run_that_was_under_way_publishes_nothing_of_it(service, in_process):
    service.night(0, ["fp32"])
    in_process.before = lambda job: job.stage.name == "publish" and retire(service.out)
    service.night(1)
    for precision in ("fp32", "int8"):
        with pytest.raises(RetiredError):
            service.serves(f"cpu/{precision}")


def test_an_unknown_model_is_refused_and_a_damaged_record_holds_runs_off(service):
    service.night(0, ["fp32"])
    for name in ("nte", "..", "net/cpu"):
        with pytest.raises(UsageError, match="has no release of"):
            retire(service.out, model=name)
    retire(service.out)
    (service.out / "models/net/retired.json").write_text("{")
    (row,) = service.fleet.run().variants
    assert row.status == "failed" and "retired.json is damaged" in row.error
    retire(service.out, "--undo")
    assert service.fleet.run().ok


@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_triton_follows_the_recommendation_and_a_retirement(service, tmp_path, place, request):
    uri = (
        str(tmp_path / "served")
        if place == "folder"
        else f"s3://{request.getfixturevalue('minio').new_bucket()}"
    )
    repository, out = open_store(uri), service.out

    def follows(row):
        result = ship(out, uri, target="cpu", precision="recommended")
        assert result.exit_code == 0 and f"{row.precision} is recommended" in result.stdout
        assert served(repository)[0] == {"model.onnx": (out / row.release / "model.onnx").read_bytes()}

    service.fleet.onnx_model("net-2", precisions=["fp32"])
    follows(service.night(0).variants[2])
    service.speedup = 0.5
    fp32 = service.night(1).variants[1]
    follows(fp32)
    edited = repository.read("net/config.pbtxt") + b"dynamic_batching {}\n"
    repository.write("net/config.pbtxt", edited)
    retire(out)
    service.fleet.run()
    assert "1 removed" in ship(out, uri, target="cpu", precision="recommended").stdout
    assert repository.folders() == ["net-2"] and repository.read("net.config.pbtxt.retired") == edited
    assert "skipped      net: it is retired" in ship(out, uri, target="cpu", precision="recommended").stdout
    retire(out, "--undo")
    follows(fp32)


def test_triton_removes_every_graph_and_nothing_of_anothers(publish, out, tmp_path):
    publish(towers(), name="clip")
    publish()
    ship(out, repository := tmp_path / "served")
    shutil.copytree(repository / "net/1", repository / "net/notes")
    before = tree(repository / "net")
    for model in ("clip", "net"):
        retire(out, model=model)
    result = ship(out, repository)
    assert result.exit_code == 1 and "retired, and still served" in result.stdout
    assert open_store(repository).folders() == ["net"] and tree(repository / "net") == before
    assert not list(repository.glob("*.retired"))


def test_triton_removes_a_retired_model_whichever_precision_it_serves(publish, out, tmp_path):
    publish()
    publish(precision="fp16")
    ship(out, repository := tmp_path / "served", precision="fp16")
    retire(out)
    assert "1 removed" in ship(out, repository).stdout and not tree(repository)


def test_triton_says_when_nothing_is_recommended(publish, out, tmp_path):
    publish()
    with pytest.raises(UsageError, match="recommends no variant for target t"):
        ship(out, tmp_path / "served", precision="recommended")
