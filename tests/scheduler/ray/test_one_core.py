"""The driver keeps to one core only while there is nothing to do."""

import os
import sys
from contextlib import suppress

import psutil
import pytest

from pipeline.fleet import conversion as converting
from tests.support.fleet import ran

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has affinity")

TELLING = """
import os, trouble
def samples():
    print("cores", len(os.sched_getaffinity(0)))
    return trouble.samples()
"""


def test_look_ups_get_one_core_and_stages_and_the_caller_all(fleet, monkeypatch):
    cores, seen = os.sched_getaffinity(0), []
    monkeypatch.setattr("pipeline.fleet.run._WORTH_ONE_CORE", 1)
    (fleet.folder / "telling.py").write_text(TELLING)
    fleet.onnx_model("net", data={"validation": {"factory": "telling.py:samples"}})
    [log] = [row.log for row in fleet.run().stages if row.stage == "samples"]
    assert f"cores {len(cores)}" in next(fleet.out.glob(f"runs/*/{log}")).read_text()

    prepare = converting.prepare
    monkeypatch.setattr(converting, "prepare", lambda *a: seen.append(os.sched_getaffinity(0)) or prepare(*a))
    assert not ran(fleet.run()) and list(map(len, seen)) == [1]
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            assert os.sched_getaffinity(thread.id) == cores
