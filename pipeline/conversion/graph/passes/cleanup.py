"""From an exporter's output, or a user's ONNX file, to the one float graph that every variant starts from."""

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import version_converter

from pipeline.conversion.graph import names
from pipeline.conversion.graph.passes.attention.canonical import simplify_attention
from pipeline.conversion.graph.passes.batch_norm import fold_batch_norm
from pipeline.conversion.graph.passes.folding import fold_constants, fold_weight_transposes
from pipeline.conversion.graph.passes.framework import Counts, Pass, run_passes, tidy
from pipeline.conversion.graph.passes.indexing import serialize_scatters, slice_splits
from pipeline.conversion.graph.passes.quantized.encoding import refuse_other_types
from pipeline.conversion.graph.passes.quantized.weights import store_quantized_weights
from pipeline.conversion.graph.passes.simplify import drop_neutral_arithmetic, merge_duplicates, simplify

# The first opset with fp8 Q/DQ. Every TensorRT 10 reads it.
MIN_OPSET = 19
_MIN_IR_VERSION = 10  # the first with metadata on nodes


def upgrade_opset(model: ir.Model) -> int:
    return raise_opset(model, MIN_OPSET)


def raise_opset(model: ir.Model, least: int) -> int:
    before = model.opset_imports.get("", least)
    if before >= least:
        return 0
    # ONNX's converter keeps the names of nodes, and not their metadata.
    modules = {node.name: dict(node.metadata_props) for node in model.graph.all_nodes()}
    version_converter.convert_version(model, least, fallback=True)
    for node in model.graph.all_nodes():
        node.metadata_props.update(modules.get(node.name, {}))
    return int(model.opset_imports[""] != before)


# Folding and simplifying each make work for the other.
CLEANUP_PASSES: tuple[Pass, ...] = (
    upgrade_opset,
    slice_splits,
    fold_weight_transposes,
    fold_constants,
    simplify,
    store_quantized_weights,
    fold_constants,
    fold_weight_transposes,
    store_quantized_weights,
    fold_batch_norm,
    simplify_attention,
    merge_duplicates,
    simplify,
    fold_constants,
    drop_neutral_arithmetic,
    serialize_scatters,
)


def clean_up(model: ir.Model, skip: Collection[str] = ()) -> Counts:
    normalize(model)
    counts = run_passes(model, CLEANUP_PASSES, skip)
    finish(model)
    refuse_other_types(model)
    return counts


def normalize(model: ir.Model) -> None:
    """Bring any valid graph to the form that the passes expect. This changes no arithmetic."""
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
    if model.functions:
        common.InlinePass()(model)
    common.RemoveInitializersFromInputsPass()(model)
    model.graph.sort()
    if not names.has_exporter_scopes(model):
        _forget_declared_shapes(model)
    names.record_modules(model)
    tidy(model)


def finish(model: ir.Model) -> None:
    """Give every tensor a type and a shape where ONNX can infer them, and every node its final name."""
    common.OutputFixPass()(model)
    common.RemoveUnusedOpsetsPass()(model)
    tidy(model)
    outputs = (value for node in model.graph.all_nodes() for value in node.outputs)
    if any(value.type is None or value.shape is None for value in outputs):
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    names.record_modules(model)
    names.name_nodes(model)


def _forget_declared_shapes(model: ir.Model) -> None:
    """Folding trusts them, and a file whose inputs were made dynamic by hand still has the old ones."""
    for node in model.graph:
        if node.domain == "":
            for value in node.outputs:
                if not value.is_graph_output():
                    value.shape = None
