"""What a backend states about the graphs that it takes."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from pipeline.conversion.engine.obstacles import Obstacle
from pipeline.conversion.graph.passes import cleanup
from pipeline.conversion.graph.passes.convolutions import refuse_dynamic_channels
from pipeline.conversion.graph.passes.framework import Counts, Pass, run_passes, step_through
from pipeline.conversion.graph.passes.quantized.activations import make_activations_symmetric
from pipeline.conversion.graph.passes.quantized.weights import make_weights_symmetric, restore_float_biases
from pipeline.conversion.precision.calibrate.statistics import Ranges
from pipeline.conversion.precision.layers import Layer
from pipeline.conversion.precision.quantize.qdq import QdqWriter
from pipeline.conversion.precision.quantize.scheme import Scheme
from pipeline.core.precisions import PRECISIONS, Numerics
from pipeline.core.variants import Precision


class Extra(NamedTuple):
    """Rounding that a backend adds to a scheme, for speed. It is given up if it costs the tolerance."""

    name: str
    warning_without: str = ""  # for one without which the graph is no faster than in float


class Dialect:
    """As it stands, that of a compiler which takes symmetric Q/DQ. A backend overrides what differs."""

    # Those that change the shape of a weight, which has been calibrated as it was, or that read its type.
    passes_after: tuple[Pass, ...] = ()
    # Where only the weights are quantized: whether those in 8 bits repeat their scales block by block.
    int8_in_blocks = False

    def passes_before(self, numerics: Numerics) -> list[Pass]:
        return [restore_float_biases, make_weights_symmetric, make_activations_symmetric]

    def refuse(self, model: ir.Model) -> None:
        """Raise a ModelError for a cleaned graph that no pass can put into this dialect."""
        refuse_dynamic_channels(model)

    def write_scheme(
        self, model: ir.Model, scheme: Scheme, ranges: Ranges, without: Collection[Extra]
    ) -> list[Extra]:
        """Returns the extras that it wrote, with the least useful first."""
        QdqWriter(model, scheme).write()
        return []

    def type_beside_scheme(self, model: ir.Model) -> ir.DataType | None:
        """The narrow type of what lies between quantized layers, or None to leave that in fp32."""
        return None

    def wide_nodes(self, layers: Collection[Layer]) -> dict[str, str]:
        """Why a node has to stay in fp32 for this backend's sake, by the name of its first output."""
        return {}

    def lint(self, folder: Path) -> list[Obstacle]:
        """What is known to stop the saved graph from being built."""
        return []

    def before_precision(self, model: ir.Model, precision: Precision, skip: Collection[str] = ()) -> Counts:
        """Rewrite the cleaned graph for the backend. `names.original_name` finds a tensor's statistics."""
        self.refuse(model)
        return run_passes(model, self.passes_before(PRECISIONS[precision]), skip)

    def after_precision(self, model: ir.Model, skip: Collection[str] = ()) -> Counts:
        """The last step before a graph is saved. It also names the nodes added since the clean-up."""
        counts = run_passes(model, self.passes_after, skip)
        cleanup.finish(model)
        return counts

    def every_pass(self, precision: Precision) -> tuple[Pass, ...]:
        return *cleanup.CLEANUP_PASSES, *self.passes_before(PRECISIONS[precision]), *self.passes_after

    def replay(self, exported: ir.Model, precision: Precision, skip: Collection[str] = ()) -> Iterator[str]:
        """Redo every pass on the exporter's graph, in place and without changing its precision.

        Stops after each pass that changed something, with its name, so that the caller can run the graph.
        """
        cleanup.normalize(exported)
        return (name for name, count in step_through(exported, self.every_pass(precision), skip) if count)
