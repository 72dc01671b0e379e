"""Real nodes with logical GPUs, and the real builder. Only the probe and running an engine are stood in."""

from contextlib import ExitStack
from itertools import pairwise

import pytest

import pipeline
from pipeline.core.hardware import CAPABILITY_LABEL, PRODUCT_LABEL
from tests.support.fleet import CPU, ran, rtx, statuses

NODES = {
    "sm80": {"gpu": "NVIDIA A100-SXM4-40GB:80", "labels": {CAPABILITY_LABEL: "sm80"}},
    "sm89": {
        "gpu": "NVIDIA L4:89",
        "labels": {PRODUCT_LABEL: "L4", CAPABILITY_LABEL: "sm89", "pool": "blue"},
    },
    "mislabelled": {"gpu": "Tesla T4:75", "labels": {PRODUCT_LABEL: "A10G"}},
}


@pytest.fixture(scope="module")
def nodes(ray_cluster):
    with ExitStack() as stack:
        yield {name: stack.enter_context(ray_cluster.node(**node)) for name, node in NODES.items()}


def test_each_build_runs_on_its_hardware_and_the_rest_do_not_wait_for_what_is_missing(
    ray_cluster, nodes, fleet
):
    fleet.zoo["targets"] = {
        "ampere": rtx("sm80"),
        "ada": rtx("sm89"),
        "by-product": rtx("L4", builder={"optimization_level": 1}),
        "by-label": rtx("sm89", labels={"pool": "blue"}, builder={"optimization_level": 2}),
        "blackwell": rtx("sm120"),
        "h100": {"backend": "tensorrt", "gpu": "H100", "wait": 2},
        "a10g": rtx("A10G", require="validated", wait=0),
        "cpu": CPU,
    }
    fleet.onnx_model("net", precisions=["fp16"])
    fleet.onnx_model("other", seed=1, precisions=["int8"], targets=["ampere", "ada"])
    report = fleet.run(address=ray_cluster.address)
    rows = {row.target: row for row in report.variants if row.model == "net"}
    assert {target: row.status for target, row in rows.items()} == {
        **dict.fromkeys(["ampere", "ada", "by-product", "by-label", "cpu"], "validated"),
        "blackwell": "built",
        "h100": "unschedulable",
        "a10g": "unschedulable",
    }, [row.error for row in report.variants]
    assert statuses(report)["other/ampere/int8"] == "validated" and report.exit_code == 1

    expected = {"ampere": "sm80", "ada": "sm89", "by-product": "sm89", "by-label": "sm89"}
    on_gpus = [row for row in report.stages if row.outcome == "ran" and row.gpu_s]
    # Ampere, ada and blackwell share theirs. Each of the four is timed against an fp32 engine.
    assert ran(report)["build"] == 2 * 4
    assert {row.target for row in on_gpus if row.stage == "build"} > {"by-product", "by-label"}
    for row in on_gpus:
        assert nodes[expected[row.target]].id.startswith(row.node.rpartition(":")[2])
    for node in {row.node for row in on_gpus}:
        turns = sorted((row.started_at, row.started_at + row.wall_s) for row in on_gpus if row.node == node)
        assert all(before[1] <= after[0] + 0.01 for before, after in pairwise(turns))
    assert report.gpu_seconds_held >= report.gpu_seconds_used > 0

    assert "A100" in rows["ampere"].validated_on and rows["ada"].latency_ms > 0
    assert rows["blackwell"].validated_on is None
    assert all(seen in rows["h100"].error for seen in ("H100", "after 2 s", "1 sm80 GPU", "1 L4 sm89 GPU"))
    assert (
        "its GPU is Tesla T4 (stand-in) (sm75)" in rows["a10g"].error
        and fleet.current("net/a10g/fp16") is None
    )


def test_a_local_output_that_the_nodes_cannot_see_is_refused_at_the_start(ray_cluster, fleet, monkeypatch):
    fleet.onnx_model("net")
    monkeypatch.chdir(fleet.folder)
    with pytest.raises(pipeline.UsageError, match="these nodes cannot see"):
        # Each process has its own working directory, as each machine has its own disk.
        fleet.run(address=ray_cluster.address, output="/proc/self/cwd/out")
    assert not (fleet.out / "cache").exists()
