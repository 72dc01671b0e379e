"""A variant that has passed, as the release that it would be."""

from pipeline.conversion.attempt import Attempt, Made, Order
from pipeline.conversion.release.holding import float_graph
from pipeline.conversion.release.inputs import library_versions
from pipeline.core.layout import release_path
from pipeline.runtime.manifest import FileDigest, GraphRecord, Hardware, Manifest, Provenance
from pipeline.store.artifact import Artifact


def parts_of(attempt: Attempt) -> tuple[tuple[str, str, Artifact], ...]:
    """The release's files, each lot with its graph and its prefix among that graph's files."""
    return tuple(
        (name, prefix, files) for name, made in attempt.graphs.items() for prefix, files in made.parts
    )


def draft_manifest(order: Order, attempt: Attempt, run_id: str) -> Manifest | None:
    """None in a plan, while any stage that it rests on has yet to run."""
    prepared, parts = attempt.prepared, parts_of(attempt)
    graphs = {name: record for name, made in attempt.graphs.items() if (record := _record(made))}
    whole, streamed = attempt.task or attempt.streamed, attempt.streamed and attempt.streamed.info
    together = whole and whole.info
    if not (prepared and prepared.task and prepared.source.info) or (whole and not together):
        return None
    if len(graphs) < len(attempt.graphs) or any(files.pending for *_, files in parts):
        return None
    if prepared.examined and not attempt.score:
        return None
    source = prepared.source.artifact
    return Manifest(
        **order.variant._asdict(),
        backend=order.target.backend,
        status="validated" if attempt.validated_on else "built",
        run_id=run_id,
        files={
            release_path(name, prefix + path): FileDigest(blob.sha256, blob.size)
            for name, prefix, artifact in parts
            for path, blob in artifact.files.items()
        },
        source=Provenance(
            source.digest,
            {path: blob.sha256 for path, blob in source.files.items()},
            prepared.source.info.commit,
            float_graph(prepared),
            next(iter(prepared.graphs.values())).opened.base_commit,
        ),
        versions=library_versions(),
        hardware=Hardware(order.target.gpu, order.compute_capability),
        tolerance=order.limits(generates=bool(prepared.recorded)),
        validation_data=attempt.validation_data,
        validated_on=attempt.validated_on,
        task=prepared.task,
        graphs=graphs,
        task_metrics=together.metrics if together else None,
        tokens_per_second=streamed.tokens_per_second if streamed else None,
        quality=attempt.score,
    )


def _record(made: Made) -> GraphRecord | None:
    signature, rewritten, measured = made.prepared.declared, made.prepared.rewritten.info, made.measured
    lowered, built = made.lowered and made.lowered.info, made.built and made.built.info
    if not (signature and rewritten and measured and lowered and built):
        return None
    return GraphRecord(
        built_for=built.built_for,
        signature=signature,
        passes=rewritten.passes | lowered.passes,
        metrics=measured.metrics,
        latency_ms=measured.latency_ms,
        quantized_share=lowered.quantized_share,
        calibration_samples=lowered.calibration_samples,
    )
