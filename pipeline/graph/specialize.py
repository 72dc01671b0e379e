"""The passes that suit one kind of backend, on either side of the change of precision."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from pipeline.graph import cleanup
from pipeline.graph.passes import Counts, Pass, run_passes, step_through
from pipeline.variants import Dialect, Precision


def before_precision(
    model: ir.Model, dialect: Dialect, precision: Precision, skip: Collection[str] = ()
) -> Counts:
    """Rewrite the cleaned graph for the backend. `names.original_name` finds a tensor's statistics."""
    return run_passes(model, _passes_before(dialect, precision), skip)


def after_precision(
    model: ir.Model, dialect: Dialect, precision: Precision, skip: Collection[str] = ()
) -> Counts:
    """The last step before a graph is saved. It also names the nodes that were added since the clean-up."""
    counts = run_passes(model, _passes_after(dialect, precision), skip)
    cleanup.finish(model)
    return counts


def replay(
    exported: ir.Model, dialect: Dialect, precision: Precision, skip: Collection[str] = ()
) -> Iterator[str]:
    """Redo every pass on the exporter's graph, in place and without changing its precision.

    Stops after each pass that changed something, with its name, so that the caller can run the graph.
    """
    cleanup.normalize(exported)
    passes = (
        *cleanup.CLEANUP_PASSES,
        *_passes_before(dialect, precision),
        *_passes_after(dialect, precision),
    )
    for name, count in step_through(exported, passes, skip):
        if count:
            yield name


def _passes_before(dialect: Dialect, precision: Precision) -> list[Pass]:
    return []


def _passes_after(dialect: Dialect, precision: Precision) -> list[Pass]:
    return []
