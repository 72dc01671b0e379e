"""Runs and commands whose bucket is reached only through the zoo's `buckets`."""

import asyncio
import json

import pytest

import pipeline
from pipeline.cli import main
from pipeline.core.errors import StoreError
from pipeline.store import open_store, outage
from tests.support.flaky_proxy import FlakyProxy


@pytest.fixture
def lab(minio, fleet, in_process):
    with FlakyProxy(minio.port) as proxy:
        bucket = minio.new_bucket()
        proxy.output, proxy.buckets = f"s3://{bucket}/out", {bucket: {"endpoint": proxy.endpoint}}
        fleet.zoo |= {"output": proxy.output, "buckets": proxy.buckets}
        yield proxy


def test_a_run_whose_output_is_gone_gives_up_once_and_says_so(lab, fleet, in_process, naps, monkeypatch):
    async def lose_the_store(job, on_start):
        lab.faults = ["reset"] * 1000
        await asyncio.Event().wait()  # as a long stage would, this one asks nothing of the store

    monkeypatch.setattr(in_process, "execute", lose_the_store)
    monkeypatch.setattr("pipeline.reports.running.REFRESH_S", 0.05)
    monkeypatch.setattr("pipeline.reports.notify.RETRY_PAUSES_S", (0, 0))
    for seed in range(20):
        fleet.onnx_model(f"net{seed}", seed)
    with FlakyProxy(None) as webhook:
        webhook.faults = ["503", "200"]
        fleet.zoo["notify"] = {"webhook": webhook.endpoint}
        report = fleet.run()
    (cause,) = {row.error for row in report.variants}
    assert "could not be reached for 90 s" in cause and len(report.variants) == 20
    assert report.interrupted and report.exit_code == 1 and sum(naps) < 3 * outage.PATIENCE_S
    refused, told = map(json.loads, webhook.bodies)
    assert refused == told
    assert cause in told["text"] and {problem["error"] for problem in told["problems"]} == {cause}


def test_a_download_that_fails_is_no_damage_to_the_release(lab, fleet, naps):
    fleet.onnx_model("net")
    (row,) = fleet.run().variants
    lab.spoils = lambda request: request.endswith("/model.onnx")
    for fault, said in (("403 AccessDenied", "denied.*Check the credentials"), ("cut", "Check the network")):
        lab.faults = [fault] * 100
        with pytest.raises(StoreError, match=said):
            pipeline.load(f"{lab.output}/{row.variant.folder}", buckets=lab.buckets)


def test_what_takes_no_zoo_can_be_given_its_buckets(lab, fleet, monkeypatch):
    for seed in range(2):
        fleet.onnx_model("net", seed)
        (row,) = fleet.run().variants
    output, variant = lab.output, ["--target", row.target, "--precision", row.precision]
    with FlakyProxy(None) as default:
        default.faults = ["403"] * 100
        monkeypatch.setenv("AWS_ENDPOINT_URL", default.endpoint)
        for command in (
            ["report", output, "--format", "csv"],
            ["report", output, "--format", "csv", "--history"],
            ["diff", output, "--latency", "1e9", "--error", "1e9", "--signal", "1e9"],
            ["verify", output],
            ["triton", output, *variant, "--to", f"{output}-served"],
            ["rollback", output, "net", *variant],
            ["reinstate", output, "net"],
            ["gc", output, "--keep", "1"],
        ):
            with pytest.raises(SystemExit) as ended:
                main([*command, "--zoo", str(fleet.save())])
            assert ended.value.code == 0, command
        with pipeline.load(f"{output}/{row.variant.folder}", buckets=lab.buckets) as model:
            assert model.manifest.variant == row.variant
    assert not default.requests and list(open_store(f"{output}-served", lab.buckets).list())
