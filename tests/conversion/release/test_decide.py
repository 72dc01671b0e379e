"""What a candidate means for the current release."""

from dataclasses import replace

import pytest

from pipeline.conversion.release.decide import Decision, decide
from pipeline.conversion.release.standing import Standing
from pipeline.core.signature import DimRange, Signature, TensorSpec
from pipeline.core.tolerance import Limits
from pipeline.runtime.current import Current
from pipeline.runtime.judging.figures import Metrics
from pipeline.runtime.manifest import FileDigest, GraphRecord, Manifest, Provenance


def manifest(*, graph="g", engine="e", source="s", builder="1", status="validated", most=8):
    """Of two graphs, of which only the second ever changes."""
    metrics = Metrics(samples=1, outputs={}, shapes={})
    signature = Signature((TensorSpec("x", "float32", ("batch",)),), ({"batch": DimRange(1, 1, most)},))
    record = GraphRecord(signature=signature, built_for={}, metrics=metrics)
    files = {
        "text/model.onnx": "t",
        "text/model.plan": "u",
        "image/model.onnx": graph,
        "image/model.plan": engine,
    }
    return Manifest(
        model="m",
        target="t",
        precision="fp32",
        backend="tensorrt-rtx",
        status=status,
        run_id="1",
        files={path: FileDigest(sha256, 1) for path, sha256 in files.items()},
        source=Provenance(source, {}),
        tolerance=Limits(min_cosine=0.9, max_relative_error=0.1, min_decisive_agreement=0.9),
        graphs={"text": record, "image": replace(record, built_for={"version": builder})},
    )


def standing(status="validated", **keys):
    return Standing(Current("release", status, "inputs"), manifest(status=status), **keys)


@pytest.mark.parametrize(
    ("current", "changes", "inputs", "expected"),
    [
        ("validated", {}, "inputs", Decision.KEEP),
        ("validated", {"engine": "built again"}, "inputs", Decision.KEEP),
        ("validated", {"status": "built"}, "inputs", Decision.KEEP),
        ("validated", {}, "other data", Decision.RENEW),
        ("validated", {"most": 64}, "other dims", Decision.PUBLISH),
        ("validated", {"most": 4}, "inputs", Decision.PUBLISH),
        ("built", {}, "inputs", Decision.RENEW),
        ("built", {"engine": "built again"}, "inputs", Decision.PUBLISH),
        ("validated", {"graph": "other"}, "inputs", Decision.PUBLISH),
        ("validated", {"builder": "2", "engine": "newer"}, "inputs", Decision.PUBLISH),
        ("validated", {"source": "saved again"}, "other source", Decision.PUBLISH),
        ("validated", {"graph": "other", "status": "built"}, "other source", Decision.REFUSE),
    ],
)
def test_the_decision(current, changes, inputs, expected):
    assert decide(manifest(**changes), inputs, standing(current)) is expected


def test_a_release_that_is_absent_damaged_or_indiscreet_is_replaced():
    indiscreet = replace(standing(), manifest=replace(manifest(), shows_args=True))
    for current in (None, standing(is_whole=False), indiscreet):
        assert decide(manifest(), "inputs", current) is Decision.PUBLISH


def test_force_publishes_but_never_what_was_only_built_over_what_was_validated():
    assert decide(manifest(), "inputs", standing(), force=True) is Decision.PUBLISH
    assert decide(manifest(status="built"), "inputs", standing(), force=True) is Decision.REFUSE
