import json
from dataclasses import replace

import msgspec
import pytest

from pipeline.core.errors import FleetError, NotFoundError
from pipeline.runtime.manifest import Manifest, as_proven, read_manifest, write_validation
from pipeline.runtime.sealed import DamagedError, seal, unseal
from tests.support.releases import linear, towers
from tests.support.reports import command

MODELS = pytest.mark.parametrize(("model", "version"), [(linear, 1), (towers, 2)])


def stored(folder):
    return json.loads((folder / "manifest.json").read_text())


def test_a_release_of_one_graph_has_the_keys_of_format_1(publish, out):
    keys = """format_version model target precision backend status run_id files source versions hardware
    built_for signature passes tolerance metrics validation_data validated_on latency_ms
    quantized_share calibration_samples checksum"""
    assert stored(out / publish()).keys() == set(keys.split())


@MODELS
def test_a_manifest_is_the_same_after_a_file_or_a_cache_record(publish, out, model, version):
    release = publish(model())
    manifest = read_manifest(publish.store, release)
    assert stored(out / release)["format_version"] == version
    assert manifest.to_bytes() == (out / release / "manifest.json").read_bytes()
    assert msgspec.convert(msgspec.to_builtins(manifest), Manifest) == manifest


def test_what_is_too_new_is_refused_and_not_taken_for_damage(publish, out):
    data = (out / publish(towers()) / "manifest.json").read_bytes()
    with pytest.raises(FleetError, match=r"format version 2.*Upgrade"):
        unseal(data, "as a reader of format 1 does")
    for change in ({"format_version": 3}, {"task": {"name": "generation"}}):
        with pytest.raises(FleetError, match="Upgrade") as caught:
            Manifest.from_bytes(seal(unseal(data, "", newest=2) | change), "manifest.json")
        assert not isinstance(caught.value, DamagedError)


@MODELS
def test_a_later_proof_gives_each_graph_its_new_figures(publish, out, model, version):
    folder = publish(model())
    release, built = folder[-64:], replace(read_manifest(publish.store, folder), status="built")
    with pytest.raises(NotFoundError):
        as_proven(publish.store, release, built)
    graphs = {name: replace(graph, latency_ms=len(name)) for name, graph in built.graphs.items()}
    measured = replace(built, status="validated", validated_on="an L4", graphs=graphs)

    write_validation(publish.store, release, replace(measured, run_id="later"))

    assert as_proven(publish.store, release, built) == measured
    (proof,) = out.rglob("validations/*.json")
    content = json.loads(proof.read_text())
    assert (content["format_version"], "metrics" in content) == (version, version == 1)
    assert command("verify", out).exit_code == 0
    proof.rename(proof.with_stem("0" * 64))
    with pytest.raises(DamagedError, match="another release"):
        as_proven(publish.store, "0" * 64, built)
