"""What a private Ray leaves out, and the children that it forks."""

import os
import socket
import sys
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

import pipeline
from pipeline.convert.checkpoint.describe_stage import Describe
from pipeline.scheduler.ray.fork_server import ForkedChild
from pipeline.scheduler.ray.preloading import modules_for
from pipeline.scheduler.ray.private_ray import is_alive
from pipeline.store.artifact import Artifact, Blob
from tests.support.fleet import statuses, wait_until

DRAWING = """
import random, numpy.random, torch
from pipeline.scheduler.ray import child
child.main = lambda *_: print(random.random(), numpy.random.rand(), torch.rand((), dtype=float).item())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="children are forked only on Linux")
def test_forked_children_fail_like_any_other_and_the_server_may_die(fleet):
    for name in ("segfault", "hard_exit", "kill_the_worker"):
        fleet.troubled_model(name, name)
    fleet.onnx_model("innocent")
    report = fleet.run()
    errors = {row.model: row.error for row in report.variants}
    assert "crashed with SIGSEGV" in errors["segfault"] and "exited with status 3" in errors["hard_exit"]
    assert "3 attempts" in errors["kill_the_worker"] and statuses(report)["innocent/cpu/fp32"] == "validated"
    assert "in segfault" in (fleet.out / errors["segfault"].rpartition("Log: ")[2]).read_text()

    fleet.models.clear()
    gate = fleet.held_model("held")
    driver = fleet.start()
    try:
        stage = gate.waiting()
        assert (
            "fork_server" in " ".join(stage.cmdline())
            and "pipeline.convert.graph.passes.cleanup" in stage.cmdline()
        )
        running = str([process.as_dict(["cmdline"]) for process in driver.children(recursive=True)])
        assert "raylet" in running and "monitor.py" not in running and "dashboard.py" not in running
        stage.parent().parent().kill()
        stage.kill()
        assert "fork_server" not in " ".join(gate.waiting(2).cmdline())
    finally:
        gate.open()
    assert driver.wait() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="children are forked only on Linux")
def test_children_draw_their_own_numbers_and_the_server_ends_with_its_parent(tmp_path):
    (tmp_path / "drawing.py").write_text(DRAWING)
    address = str(tmp_path / "fork")
    start = "import sys; from pipeline.scheduler.ray.private_head import _start_fork_server as start;"
    start += f"start({address!r}, ('drawing',)); print(flush=True); sys.stdin.read()"
    path = os.pathsep.join([str(tmp_path), str(Path(pipeline.__file__).parents[1])])
    with psutil.Popen(
        [sys.executable, "-c", start], env=os.environ | {"PYTHONPATH": path}, stdin=PIPE, stdout=PIPE
    ) as head:
        head.stdout.readline()
        (server,) = head.children()
        with (tmp_path / "draws").open("ab") as log, socket.socket() as unused:
            assert [ForkedChild(address, unused, log).wait() for _ in range(2)] == [0, 0]
    wait_until(lambda: not is_alive(server), timeout=30)
    assert len(set((tmp_path / "draws").read_text().split())) == 6


@pytest.mark.parametrize(
    ("files", "libraries"),
    [
        (["model.onnx"], []),
        (["model.pt"], ["loading"]),
        (["config.json"], ["loading", "timm"]),
        (["config.json", "tokenizer.json"], ["loading", "transformers"]),
    ],
)
def test_only_the_libraries_that_a_source_needs_are_imported_ahead(files, libraries):
    modules = " ".join(modules_for(Describe(source=Artifact(dict.fromkeys(files, Blob("", 0))))))
    assert [name for name in ("loading", "timm", "transformers") if name in modules] == libraries
