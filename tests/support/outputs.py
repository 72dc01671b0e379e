"""A staging output that real runs filled, night by night, and a production output to promote it to."""

import dataclasses
import shutil

import pytest

from pipeline.core.scores import TaskScore
from pipeline.core.variants import Variant
from pipeline.runtime.current import Current, current_path, read_current
from pipeline.runtime.manifest import read_manifest, release_id
from pipeline.runtime.run_ids import new_run_id
from pipeline.store import open_store
from tests.support.fleet import Fleet, InProcess
from tests.support.reports import command

FP32, INT8 = Variant("net", "cpu", "fp32"), Variant("net", "cpu", "int8")


def run_three_nights(folder):
    """Copies of the output after each night. `net` has a new checkpoint every time."""
    fleet, copies = Fleet(folder / "fleet"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.fleet.run.RayExecutor", InProcess(folder / "node"))
        for night in range(3):
            fleet.onnx_model("net", night, precisions=["fp32", "int8"])
            assert fleet.run().ok
            without_cache = shutil.ignore_patterns("cache", "report.html")
            copies.append(shutil.copytree(fleet.out, folder / str(night), ignore=without_cache))
    return copies


class Outputs:
    def __init__(self, nights, folder):
        self.nights, self.staging, self.production = nights, folder / "staging", folder / "production"
        self.night(0)

    def night(self, number):
        """Staging's releases and pointers become that night's. Its withdrawals stay."""
        shutil.copytree(self.nights[number], self.staging, dirs_exist_ok=True)

    def release(self, night, variant=FP32):
        return current(self.nights[night], variant)

    def promote(self, *flags, exit_code=0):
        result = command("promote", self.staging, self.production, *flags)
        assert result.exit_code == exit_code, result.stdout
        return result.stdout

    def promote_nights(self, *numbers):
        for number in numbers:
            self.night(number)
            self.promote()

    def serves(self, variant=FP32):
        """The night whose release production serves."""
        return [current(night, variant) for night in self.nights].index(current(self.production, variant))


def current(output, variant=FP32):
    pointer = read_current(open_store(output), variant)
    return pointer and pointer.release


def roll_back(output, *variants):
    if not variants:
        assert command("rollback", output, "net").exit_code == 0
    for model, target, precision in variants:
        assert command("rollback", output, model, "--target", target, "--precision", precision).exit_code == 0


def reissue(output, variant=FP32, *, graph=None, **changes):
    """Publishes the current release's files again, with other keys in the manifest or its graph's record."""
    store = open_store(output)
    before = read_current(store, variant)
    folder = f"{variant.folder}/{before.release}"
    manifest = read_manifest(store, folder)
    graphs = {name: dataclasses.replace(each, **graph or {}) for name, each in manifest.graphs.items()}
    manifest = dataclasses.replace(manifest, graphs=graphs, run_id=new_run_id(store), **changes)
    release = release_id(manifest.to_bytes())
    copy = shutil.copytree(output / folder, output / manifest.variant.folder / release)
    (copy / "manifest.json").write_bytes(manifest.to_bytes())
    pointer = Current(release, manifest.status, before.inputs, manifest.run_id)
    store.write(
        current_path(manifest.variant), pointer.after(read_current(store, manifest.variant)).to_bytes()
    )
    return manifest


def scored(score, metric="accuracy", higher_is_better=True, basis="the holdout"):
    drop = {"drop": 0, "drop_low": 0, "drop_high": 0, "is_conclusive": True}
    samples = {"samples": 500, "samples_available": 500, "scored_on": None, "basis": basis}
    return TaskScore(
        metric=metric,
        higher_is_better=higher_is_better,
        score=score,
        reference_score=score,
        **drop,
        **samples,
    )


def stamps(output):
    """What tells whether anything under `models/` was written."""
    return {entry.path: entry.version for entry in open_store(output).list("models")}
