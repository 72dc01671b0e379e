import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pipeline.conversion.engine.build_stage import Build
from pipeline.conversion.engine.probe_stage import Probe
from pipeline.conversion.validate import validate_stage
from pipeline.conversion.validate.check_stage import Evidence
from pipeline.conversion.validate.validate_stage import Validate
from pipeline.core.batches import Batch, write_batches
from pipeline.core.errors import FleetError, ModelError, StaleInputError
from pipeline.runtime.judging.verdict import headline
from pipeline.runtime.runners.onnxruntime import OnnxRuntime, Session
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Builder
from tests.support.backend_graphs import dense, dense_reference, graph, normal, request_for
from tests.support.gpu import stand_in


@pytest.fixture
def build_of(stages, tmp_path):
    def build_of(model):
        request = request_for(model, tmp_path / "graph")
        (tmp_path / "signature").mkdir()
        request.signature.save(tmp_path / "signature")
        probe = stages.call(Probe("tensorrt-rtx", "sm89")).artifact
        return Build("tensorrt-rtx", stages.add(request.out), stages.add(tmp_path / "signature"), probe, 89)

    return build_of


@pytest.fixture
def evidence(stages, tmp_path):
    for part in ("validation", "shapes"):
        x = normal(4, 32)
        write_batches(tmp_path / "inputs" / part, [Batch("opt", {"x": x}, 4, 4)])
        write_batches(tmp_path / "reference" / part, [Batch("opt", {"y": dense_reference(x)}, 4, 4)])
    return Evidence(stages.add(tmp_path / "inputs"), stages.add(tmp_path / "reference"))


def test_a_pinned_version_matches_whole_parts_only(stages, rtx):
    version = rtx.probe()["version"]
    for pinned in (version, version.partition(".")[0]):
        assert stages.call(Probe("tensorrt-rtx", pinned_version=pinned)).info["version"] == version
    with pytest.raises(FleetError, match=f"the worker has {version}"):
        stages.call(Probe("tensorrt-rtx", pinned_version=version[:-1]))


def test_an_rtx_probe_is_the_same_with_and_without_a_gpu(stages, monkeypatch):
    on_cpu = stages.call(Probe("tensorrt-rtx", "sm89"))
    stand_in(monkeypatch)
    assert stages.call(Probe("tensorrt-rtx", "L4")).artifact.digest == on_cpu.artifact.digest


def test_an_engine_is_built_and_then_run_where_there_is_a_gpu(stages, build_of, evidence, monkeypatch):
    build = build_of(dense())
    built = stages.call(build)
    assert list(built.artifact.files) == ["model.plan"]
    assert built.info.built_for["compute_capability"] == 89

    stand_in(monkeypatch)
    info = stages.call(Validate("tensorrt-rtx", built.artifact, build.graph, build.signature, evidence)).info
    assert info.validated_on.endswith("on NVIDIA L4 (stand-in)")
    assert headline(info.metrics).relative_error < 1e-5
    assert info.latency_ms > 0


def test_onnxruntime_validates_the_graph_itself_and_again_after_an_upgrade(stages, build_of, evidence):
    build = build_of(dense())
    validate = Validate("onnxruntime", Artifact(), build.graph, build.signature, evidence)
    version = validate.library_versions()["onnxruntime"]
    assert stages.call(validate).info.validated_on == f"onnxruntime {version} on CPU"


def test_a_worker_that_differs_from_the_probe_builds_nothing(stages, build_of, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/probe.json").write_text('{"version": "0.1"}')
    build = replace(build_of(dense()), probe=stages.add(tmp_path / "old"))
    with pytest.raises(StaleInputError, match=r"planned for version 0\.1") as error:
        stages.call(build)
    assert error.value.digest == build.probe.digest


def test_an_error_has_the_module_path_from_the_graphs_metadata(stages, build_of):
    model = graph('g (float[batch, 3, 3] x) => (float[batch] y) { ["head.volume/Det"] y = Det(x) }')
    model.graph.node[0].name = "node_7"
    with pytest.raises(ModelError, match=r"'node_7' in module 'head\.volume'"):
        stages.call(build_of(model))


def test_plugins_are_keyed_by_content_and_travel_with_the_engine(stages, build_of, tmp_path):
    (tmp_path / "libs").mkdir()
    (tmp_path / "libs/libmine.so").write_bytes(next(Path(np.fft.__file__).parent.glob("*.so")).read_bytes())
    plain = build_of(dense())
    here, there = (
        replace(
            plain, builder=Builder.model_construct(plugins=(path,)), plugins=stages.add(tmp_path / "libs")
        )
        for path in ("/a/libmine.so", "/b/libmine.so")
    )
    assert here.key_parts() == there.key_parts() != plain.key_parts()
    assert sorted(stages.call(here).artifact.files) == ["model.plan", "plugins/libmine.so"]


def test_the_stand_in_replaces_the_probe_of_a_new_process():
    folder = Path(__file__).parents[2] / "support" / "gpu_stand_in"
    environment = os.environ | {"PYTHONPATH": str(folder), "STAND_IN_GPU": "NVIDIA A100:80"}
    script = "from pipeline.core import hardware; print(hardware.probe_device())"
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed == "NVIDIA A100 (stand-in) (sm80)\n"


def test_a_cpu_is_timed_on_one_thread_however_many_the_stage_has(stages, build_of, evidence, monkeypatch):
    def open_noting_threads(self, folder, threads):
        session = Session(folder, threads)
        session.threads = threads
        return session

    monkeypatch.setattr(OnnxRuntime, "open", open_noting_threads)
    monkeypatch.setattr(validate_stage, "latencies_ms", lambda runners, *_, **__: [runners[0].threads])
    build, stages.threads = build_of(dense()), 2
    validate = Validate("onnxruntime", Artifact(), build.graph, build.signature, evidence)
    assert stages.call(validate).info.latency_ms == 1
