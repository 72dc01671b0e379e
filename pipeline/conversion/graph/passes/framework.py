"""Running small named rewrites in order, counting what each did."""

from collections.abc import Callable, Collection, Iterable, Iterator

import onnx_ir as ir
from onnx_ir.passes import common

from pipeline.core.errors import FleetError, ModelError

# A pass edits the graph in place and returns how many places it changed. Its function's name is its name.
Pass = Callable[[ir.Model], int]
Counts = dict[str, int]


def step_through(model: ir.Model, passes: Iterable[Pass], skip: Collection[str]) -> Iterator[tuple[str, int]]:
    """Apply the passes, stopping after each with its name and count. The graph can be run at every stop."""
    for rewrite in passes:
        name = rewrite.__name__
        if name in skip:
            continue
        try:
            count = rewrite(model)
            if count:
                tidy(model)
        except FleetError:
            raise
        except Exception as error:
            raise ModelError(
                f"The graph pass {name} failed: {type(error).__name__}: {error}",
                f"Add `skip_passes: [{name}]` to the model to convert it without this pass.",
            ) from error
        yield name, count


def run_passes(model: ir.Model, passes: Iterable[Pass], skip: Collection[str] = ()) -> Counts:
    counts: Counts = {}
    for name, count in step_through(model, passes, skip):
        counts[name] = counts.get(name, 0) + count
    return counts


def tidy(model: ir.Model) -> None:
    """Drop what nothing reads, and make names unique."""
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
