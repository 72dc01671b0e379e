from dataclasses import replace

import pytest

import pipeline
from pipeline.conversion.release.standing import Published, Standing
from pipeline.conversion.release.steps import ThisRun
from pipeline.core.errors import ModelError, UsageError
from pipeline.fleet.published import InService
from pipeline.fleet.recommending import recommend
from pipeline.runtime.current import Current
from pipeline.runtime.manifest import Provenance, read_manifest
from pipeline.runtime.recommendation import Recommendation, read_recommendation
from pipeline.runtime.sealed import DamagedError
from pipeline.store.folder import FolderStore
from tests.support.fleet import rtx, statuses
from tests.support.reports import command, variant
from tests.support.service import STRICT, marked


def break_int8(in_process):
    def before(job):
        if job.stage.name == "time" or getattr(job.stage, "folder", "").count("/int8/"):
            raise ModelError("The worker was lost")

    in_process.before = before


def test_the_fastest_is_marked_loaded_and_verified_and_noise_does_not_move_it(service):
    service.speedup = 1.15
    assert marked(service.night()) == ["int8"] and service.serves() == ("int8", 0)
    rows = pipeline.read_report(service.out).to_pylist()
    assert [(row["recommended"], row["recommended_reason"]) for row in rows] == [
        (False, None),
        (True, service.recommendation()["reason"]),
    ]
    verified = command("verify", service.out / "models/net/cpu")
    assert verified.exit_code == 0 and "int8: It is the recommended variant. The fastest" in verified.stdout
    service.speedup = 0.88
    assert marked(service.night(1)) == ["int8"] and service.serves() == ("int8", 1)
    service.speedup = 0.5
    assert marked(service.night(2)) == ["fp32"] and service.serves() == ("fp32", 2)


def test_a_quiet_night_neither_reads_nor_writes_it(service, monkeypatch):
    service.night()
    touched = []
    for name in ("read", "write"):
        method = getattr(FolderStore, name)
        monkeypatch.setattr(FolderStore, name, lambda s, p, *a, m=method: touched.append(p) or m(s, p, *a))
    assert marked(service.fleet.run()) == ["int8"]
    assert [path for path in touched if "models/" in path] == ["cache/models/net.json"]


def test_it_follows_the_new_checkpoint_past_a_variant_that_is_rejected_or_has_left(service):
    service.night()
    report = service.night(1, tolerance=STRICT)
    assert statuses(report)["net/cpu/int8"] == "rejected"
    assert marked(report) == ["fp32"] and service.serves() == ("fp32", 1)
    assert marked(service.night(1)) == ["int8"]
    assert marked(service.night(1, ["fp32"])) == ["fp32"] and service.serves() == ("fp32", 1)


def test_a_row_names_the_checkpoint_of_its_release_as_status_does(service):
    first = service.night(0, ["fp32"]).variants[0].checkpoint
    passed, rejected = service.night(1, tolerance=STRICT).variants
    assert passed.checkpoint == rejected.checkpoint != first
    command("rollback", service.out, "net")
    assert service.fleet.run().variants[0].checkpoint == first
    assert first.startswith("net.onnx ") and first in command("status", service.out).stdout


def test_a_new_variant_does_not_take_over_callers_whom_it_would_break(service):
    service.night(0, ["fp32"])
    report = service.night(1, ["int8"], output="z")
    assert not marked(report) and service.serves() == ("fp32", 0)
    assert "would break the callers of fp32: output y is gone" in report.variants[0].warnings[-1]
    assert marked(service.fleet.run(accept_breaking=True)) == ["int8"]


def test_a_failure_moves_it_only_if_the_checkpoint_is_new(service, in_process):
    service.night()
    before = service.recommendation()
    break_int8(in_process)
    report = service.fleet.run(force=True)
    assert statuses(report) == {"net/cpu/fp32": "validated", "net/cpu/int8": "failed"}
    assert service.recommendation() == before and not marked(report)
    assert "net/cpu/int8: This run made no release of it" in command("report", service.out).stdout
    assert marked(service.night(1)) == ["fp32"] and service.serves() == ("fp32", 1)


def test_with_nothing_fit_to_deploy_it_stays_and_says_so(service):
    assert not marked(service.night(0, ["int8"], tolerance=STRICT))
    with pytest.raises(UsageError, match="once a run has recommended"):
        service.serves()
    service.night(0, ["int8"])
    assert not marked(service.night(0, ["int8"], tolerance=STRICT))
    assert service.serves() == ("int8", 0) and "No variant is fit" in service.recommendation()["reason"]


def test_only_and_another_zoo_leave_it_alone(service):
    fleet = service.fleet
    fleet.onnx_model("other", precisions=["fp32"])
    service.night()
    before = service.recommendation()
    fleet.onnx_model("net", precisions=["fp32"])
    fleet.run(only=["other"])
    assert not marked(pipeline.run(fleet.save("another.yaml"), only=["net"]))
    assert service.recommendation() == before


def test_a_damaged_file_is_refused_and_the_next_run_mends_it(service):
    service.night()
    file = service.out / "models/net/cpu/recommended.json"
    file.write_text(file.read_text().replace('"precision": "int8"', '"precision": "fp32"'))
    with pytest.raises(DamagedError, match=r"recommended\.json is damaged.*next run"):
        service.serves()
    assert command("verify", service.out).exit_code == 1
    service.fleet.run()
    assert service.serves() == ("int8", 0)


def test_where_nothing_ran_it_is_the_smallest(service):
    service.fleet.zoo["targets"] = {"ada": rtx("sm89")}
    report = service.night(0, ["fp32", "fp16"])
    assert set(statuses(report).values()) == {"built"}
    (chosen,) = (row for row in report.variants if row.recommended)
    assert chosen.artifact_bytes < 1.1 * min(row.artifact_bytes for row in report.variants)
    assert "has run" in chosen.recommended_reason


@pytest.mark.parametrize("other", ["built", "unschedulable"])
def test_a_gpu_that_is_away_does_not_cost_the_engine_that_has_run(publish, other):
    standings = {}
    for precision, is_new in (("fp32", other == "built"), ("fp16", False)):
        manifest = read_manifest(publish.store, folder := publish(precision=precision))
        manifest = replace(
            manifest,
            source=Provenance("new" if is_new else "old", {}),
            graphs={"model": replace(manifest.graphs["model"], latency_ms=None if is_new else 1.0)},
        )
        current = Current(folder[-64:], "built" if is_new else "validated", "")
        standings[manifest.variant] = Standing(current, manifest)
    found = InService(Published(standings, []), {"t": Recommendation("fp16", "", zoo="zoo.yaml")}, set())
    rows = [variant("net", "t", "fp32", other), variant("net", "t", "fp16", "unschedulable")]
    recommend(rows, found, ThisRun("1", publish.store, overlaps=True), "zoo.yaml")
    assert read_recommendation(publish.store, "net", "t").precision == "fp16"
    assert not any(row.recommended for row in rows)
