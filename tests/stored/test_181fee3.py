"""What convert-fleet 181fee3 stored still opens whole.

`181fee3.tar.xz` is a folder in which that commit ran these commands. Its `out/cache` is left out, since the
cache is private. The clock of its run ids was set back, so that they are older than any run of a test.

    cp first.onnx net.onnx && convert-fleet run zoo.yaml     # one MatMul of 16 by 16, in fp32 and int8
    cp second.onnx net.onnx && convert-fleet run zoo.yaml    # other weights; they are still in net.onnx
    convert-fleet rollback out net --target cpu --precision int8
    convert-fleet triton out --target cpu --precision fp32 --to triton
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pyarrow.feather
import pytest

import pipeline
from pipeline.runtime.manifest import Manifest
from tests.support.reports import command
from tests.support.triton import ship, tree

X = np.random.default_rng(0).normal(size=(3, 16)).astype(np.float32)


@pytest.fixture
def old(tmp_path):
    with tarfile.open(Path(__file__).with_name("181fee3.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def assert_serves(old, precision, source):
    (weights,) = map(onnx.numpy_helper.to_array, onnx.load(old / source).graph.initializer)
    with pipeline.load(old / "out/models/net/cpu" / precision) as model:
        np.testing.assert_allclose(
            model({"x": X})["y"], X @ weights, atol=1e-4 if precision == "fp32" else 0.5
        )


def is_within(part, whole):
    if not isinstance(part, dict):
        return part == whole
    return all(key in whole and is_within(value, whole[key]) for key, value in part.items())


def test_its_releases_load_and_verify(old):
    assert_serves(old, "fp32", "net.onnx")
    assert_serves(old, "int8", "first.onnx")
    result = command("verify", old / "out")
    assert result.exit_code == 0 and result.stdout.endswith("2 passed, 2 digests only.\n")


def test_every_key_of_its_manifests_is_read(old):
    files = list(old.rglob("manifest.json"))
    for file in files:
        manifest, stored = Manifest.from_bytes(file.read_bytes(), ""), json.loads(file.read_bytes())
        again = json.loads(manifest.to_bytes())
        assert is_within(stored | {"checksum": again["checksum"]}, again)
        assert again["metrics"] == stored["metrics"] and not manifest.graphs["model"].metrics.has_signal
    assert len(files) == 4


def test_every_column_of_its_reports_is_read(old):
    runs = sorted(file.parent for file in old.glob("out/runs/*/run.json"))
    for run in runs:
        stored = pyarrow.feather.read_table(run / "variants.arrow")
        read = pipeline.read_report(old / "out", run.name)
        assert read.select(stored.column_names).to_pylist() == stored.to_pylist()
    assert pipeline.read_history(old / "out")["run_id"].to_pylist() == [
        r.name for r in runs for _ in range(2)
    ]
    assert "2 validated" in command("report", old / "out").stdout
    compared = command("diff", old / "out").stdout
    assert all(run.name in compared for run in runs)


def test_it_rolls_back_and_forth(old):
    variant = ("net", "--target", "cpu", "--precision")
    assert command("rollback", old / "out", *variant, "fp32").exit_code == 0
    assert_serves(old, "fp32", "first.onnx")
    (left,) = json.loads((old / "out/models/net/cpu/int8/current.json").read_text())["previous"]
    assert command("rollback", old / "out", *variant, "int8", "--release", left).exit_code == 0
    assert_serves(old, "int8", "net.onnx")


def test_its_triton_repository_is_known_and_needs_no_new_version(old):
    before = tree(old / "triton")
    assert "net: version 1" in ship(old / "out", old / "triton", target="cpu").stdout
    assert tree(old / "triton") == before
    assert ship(old / "out", old / "new", target="cpu").exit_code == 0
    for name in ("net/config.pbtxt", "net/1/model.onnx"):
        assert (old / "new" / name).read_bytes() == before[name]


def test_a_new_run_keeps_its_rollback_and_gc_then_removes_only_what_is_old(old, in_process):
    rolled_back = json.loads((old / "out/models/net/cpu/int8/current.json").read_text())["release"]
    assert "until a run records its rollback" in command("gc", old / "out", "--keep", 1).stdout
    assert len(list(old.glob("out/models/net/cpu/int8/*/manifest.json"))) == 2

    fp32, int8 = pipeline.run(old / "zoo.yaml").variants
    assert fp32.status == int8.status == "validated" and int8.release.endswith(rolled_back)
    assert "did not write it" not in command("gc", old / "out", "--keep", 1).stdout
    assert len(list(old.rglob("manifest.json"))) == 2 and len(list(old.rglob("run.json"))) == 1
    assert command("verify", old / "out").exit_code == 0
    assert_serves(old, "fp32", "net.onnx")
    assert_serves(old, "int8", "first.onnx")

    shutil.copy(old / "first.onnx", old / "net.onnx")
    assert pipeline.run(old / "zoo.yaml").ok
    assert_serves(old, "fp32", "first.onnx")


def test_it_is_promoted_without_the_checkpoint_that_it_rolled_back(old):
    before = tree(old / "out")
    variants = json.loads(command("status", old / "out", "--json").stdout)["variants"]
    assert [(each["withdrawn"], each["rolled_back"]) for each in variants] == [(True, False), (False, True)]
    assert "1 held back, 1 promoted" in command("promote", old / "out", old / "production").stdout
    assert tree(old / "out") == before
    assert [file.parent.name for file in old.glob("production/models/**/current.json")] == ["int8"]
    assert command("verify", old / "production").exit_code == 0
