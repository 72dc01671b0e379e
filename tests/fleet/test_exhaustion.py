"""What a user is told when memory or a disk runs out, or would."""

import errno
import os

import numpy as np
import pytest

from pipeline.conversion.data.samples_stage import Samples
from pipeline.core.errors import StoreError
from pipeline.store.folder import explained


def test_an_input_of_an_absurd_size_is_refused_before_any_is_made(fleet, in_process):
    dims = {"batch": [1, 2, 100_000], "width": [32, 32, 100_000]}
    fleet.onnx_model("net", inputs={"x": ["batch", "width"]}, dims=dims)
    report = fleet.run()
    assert "x is [100000, 100000]" in report.variants[0].error and "Lower `max`" in report.variants[0].error
    assert report.variants[0].failed_stage == "describe"


def test_memory_that_runs_out_has_a_remedy(fleet, in_process, monkeypatch):
    monkeypatch.setattr(Samples, "run", lambda *_: np.empty(2**60, np.uint8))
    fleet.onnx_model("net")
    error = fleet.run().variants[0].error
    assert error.startswith("The memory ran out: Unable to allocate 1.00 EiB") and "Lower `max`" in error


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize(
    ("file", "remedy"),
    [
        ("tmp/out/cache/blobs/a", "gc"),
        ("tmp/cache/a", "TMPDIR"),
        ("node/a", "CONVERT_FLEET_NODE_CACHE"),
        ("triton/models/a", None),
    ],
)
def test_a_full_disk_gets_the_remedy_that_frees_it(tmp_path, monkeypatch, code, file, remedy):
    (tmp_path / "tmp/out/runs").mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("CONVERT_FLEET_NODE_CACHE", str(tmp_path / "node"))
    with pytest.raises(StoreError) as error, explained(tmp_path / file):
        raise OSError(code, os.strerror(code))
    named = [word for word in ("gc", "TMPDIR", "CONVERT_FLEET_NODE_CACHE") if word in error.value.remedy]
    assert named == ([remedy] if remedy else [])
