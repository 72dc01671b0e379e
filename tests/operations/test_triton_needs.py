"""What `triton` says of the server that its plans need."""

from dataclasses import replace

import pytest

from pipeline.operations.triton.needs import Needs, conflicts, needs_of, one_server
from pipeline.runtime.manifest import FileDigest, read_manifest
from tests.support.releases import linear
from tests.support.triton import ship

L4 = Needs("10.9.0.34", "linux-x86_64", gpu="NVIDIA L4", compute_capability=89)
LATER = replace(L4, version="10.13.3.9")
COMPATIBLE = replace(L4, version_compatible=True)
AMPERE_PLUS = replace(L4, gpu=None, compute_capability=80, or_newer_gpu=True)
FLAG = ", started with --backend-config=tensorrt,version-compatible=true"


@pytest.mark.parametrize(
    ("one", "other", "server"),
    [
        (L4, replace(L4, version="10.9.0.34.post1"), "TensorRT 10.9.0.34 on NVIDIA L4"),
        (COMPATIBLE, LATER, f"TensorRT 10.13.3.9 on NVIDIA L4{FLAG}"),
        (COMPATIBLE, L4, f"TensorRT 10.9.0.34 on NVIDIA L4{FLAG}"),
        (COMPATIBLE, COMPATIBLE, f"TensorRT 10.9.0.34 or a later 10.x on NVIDIA L4{FLAG}"),
        (AMPERE_PLUS, L4, "TensorRT 10.9.0.34 on NVIDIA L4"),
        (AMPERE_PLUS, replace(AMPERE_PLUS, or_newer_gpu=False), "TensorRT 10.9.0.34 on sm80"),
        (AMPERE_PLUS, AMPERE_PLUS, "TensorRT 10.9.0.34 on sm80 or newer"),
        (
            replace(L4, plugins={"a.so": "1"}),
            replace(L4, plugins={"a.so": "1", "b.so": "2"}),
            "TensorRT 10.9.0.34 on NVIDIA L4, started with "
            "'--backend-config=tensorrt,plugins=PLUGINS/a.so;PLUGINS/b.so'",
        ),
    ],
)
def test_the_server_that_loads_both(one, other, server):
    assert one_server({"a": one, "b": other}) == server


@pytest.mark.parametrize(
    ("one", "other", "cause"),
    [
        (L4, LATER, "TensorRT 10.9.0.34 for a; TensorRT 10.13.3.9 for b"),
        (L4, replace(LATER, version_compatible=True), "10.13.3.9 or a later 10.x for b"),
        (COMPATIBLE, replace(L4, version="11.0.0.1"), "TensorRT 11.0.0.1 for b"),
        (L4, replace(L4, gpu="NVIDIA L40S"), "NVIDIA L4 for a; NVIDIA L40S for b"),
        (AMPERE_PLUS, replace(L4, gpu="Tesla T4", compute_capability=75), "sm80 or newer for a"),
        (L4, replace(L4, platform="linux-aarch64"), "linux-aarch64 for b"),
        (replace(L4, plugins={"a.so": "1"}), replace(L4, plugins={"a.so": "2"}), "a.so of SHA-256 2 for b"),
    ],
)
def test_plans_that_no_one_server_loads(one, other, cause):
    (found,) = conflicts({"a": one, "b": other})
    assert cause in found and one_server({"a": one, "b": other}) is None


def built_with(version, **more):
    return {"backend": "tensorrt", "says": tuple({"version": version, "gpu": "NVIDIA L4", **more}.items())}


def test_the_needs_are_those_of_the_manifest(publish):
    options = built_with("10.9.0.34", hardware_compatible="ampere_plus", platform="linux-x86_64")
    manifest = read_manifest(publish.store, publish(**options))
    manifest.files["plugins/a.so"] = FileDigest("1", 1)
    (graph,) = manifest.graphs
    assert needs_of(manifest, graph) == replace(AMPERE_PLUS, plugins={"a.so": "1"})


def test_an_upgrade_of_the_workers_alone_is_noticed(publish, out, tmp_path):
    publish(name="a", **built_with("10.9.0.34"))
    publish(name="b", precision="fp16", **built_with("10.9.0.34", version_compatible=True))
    repository = tmp_path / "repository"
    assert "a: version 1; needs TensorRT 10.9.0.34 on NVIDIA L4\n" in ship(out, repository).stdout
    said = ship(out, repository, precision="fp16").stdout
    assert f"need a Triton with TensorRT 10.9.0.34 on NVIDIA L4{FLAG}" in said and "warning" not in said

    publish(linear(1), name="a", **built_with("11.0.0.1"))
    said = ship(out, repository).stdout
    assert "a: The version before needed TensorRT 10.9.0.34 on NVIDIA L4." in said
    for each in (said, ship(out, repository).stdout):
        assert "NO ONE TRITON CAN LOAD" in each and "need a Triton with" not in each
        assert "TensorRT 11.0.0.1 for a; TensorRT 10.9.0.34 or a later 10.x for b" in each
