"""The passes that suit one kind of backend, on either side of the change of precision."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from pipeline.convert.graph.passes import cleanup
from pipeline.convert.graph.passes.attention.bias import fold_attention_bias
from pipeline.convert.graph.passes.attention.fusion import fuse_attention
from pipeline.convert.graph.passes.convolutions import (
    cancel_unit_axes,
    lower_conv1d,
    pin_kernel_shapes,
    refuse_dynamic_channels,
)
from pipeline.convert.graph.passes.framework import Counts, Pass, run_passes, step_through
from pipeline.convert.graph.passes.quantized.activations import make_activations_symmetric
from pipeline.convert.graph.passes.quantized.weights import (
    make_weights_symmetric,
    make_weights_unsigned,
    restore_float_biases,
)
from pipeline.convert.graph.passes.transposed_convolutions import spread_dilated_kernels
from pipeline.core.variants import Dialect, Precision


def before_precision(
    model: ir.Model, dialect: Dialect, precision: Precision, skip: Collection[str] = ()
) -> Counts:
    """Rewrite the cleaned graph for the backend. `names.original_name` finds a tensor's statistics."""
    if dialect != "onnxruntime":
        refuse_dynamic_channels(model)
    return run_passes(model, _passes_before(dialect, precision), skip)


def after_precision(
    model: ir.Model, dialect: Dialect, precision: Precision, skip: Collection[str] = ()
) -> Counts:
    """The last step before a graph is saved. It also names the nodes that were added since the clean-up."""
    counts = run_passes(model, _passes_after(dialect), skip)
    cleanup.finish(model)
    return counts


def replay(
    exported: ir.Model, dialect: Dialect, precision: Precision, skip: Collection[str] = ()
) -> Iterator[str]:
    """Redo every pass on the exporter's graph, in place and without changing its precision.

    Stops after each pass that changed something, with its name, so that the caller can run the graph.
    """
    cleanup.normalize(exported)
    passes = (*cleanup.CLEANUP_PASSES, *_passes_before(dialect, precision), *_passes_after(dialect))
    for name, count in step_through(exported, passes, skip):
        if count:
            yield name


def _passes_before(dialect: Dialect, precision: Precision) -> list[Pass]:
    if dialect == "onnxruntime":
        # In 8 bits the integer MatMul adds its bias for nothing, and the operator has no bf16 form.
        bias = [fold_attention_bias] if precision in ("fp32", "fp16") else []
        return [make_weights_unsigned, fuse_attention, *bias]
    symmetric: list[Pass] = [restore_float_biases, make_weights_symmetric, make_activations_symmetric]
    convolutions = [pin_kernel_shapes, lower_conv1d, cancel_unit_axes] if dialect == "tensorrt" else []
    return [*symmetric, *convolutions]


def _passes_after(dialect: Dialect) -> list[Pass]:
    """Those that change the shape of a weight, which has been calibrated as it was."""
    return [spread_dilated_kernels] if dialect == "tensorrt" else []
