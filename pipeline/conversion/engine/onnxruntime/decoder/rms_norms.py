"""Replacing a decoder's residual sum and RMS norm, eight small nodes, by one."""

import numpy as np
import onnx_ir as ir

from pipeline.conversion.engine.onnxruntime.decoder.interface import decoder_inputs
from pipeline.conversion.graph.dims import dims_of
from pipeline.conversion.graph.edit import bypass
from pipeline.conversion.graph.passes.attention.fusion import DOMAIN
from pipeline.conversion.graph.queries import (
    constant,
    is_float,
    is_op,
    nodes_of,
    only_consumer,
    operand,
    producer,
    scalar,
)


def fuse_rms_norms(model: ir.Model) -> int:
    if not decoder_inputs(model):
        return 0
    count = 0
    for reciprocal in nodes_of(model, "Reciprocal"):
        scaled, found = only_consumer(reciprocal.outputs[0]), _root_mean_square(operand(reciprocal))
        if found is None or scaled is None or not is_op(scaled, "Mul") or scaled.inputs[0] is not found[0]:
            continue
        if _fuse_with_sum(scaled, *found):
            model.opset_imports.setdefault(DOMAIN, 1)
        else:
            # The operator for a norm alone is in no opset. ONNX Runtime finds this spelling as it loads.
            scaled.op_type = "Div"
            scaled.replace_input_with(1, operand(reciprocal))
        count += 1
    return count


def _root_mean_square(value: ir.Value) -> tuple[ir.Value, float] | None:
    """For sqrt(mean(x ** 2) + epsilon) along the last axis: x and epsilon."""
    root = producer(value, "Sqrt")
    add = root and producer(root.inputs[0], "Add")
    mean = add and producer(add.inputs[0], "ReduceMean")
    power = mean and producer(mean.inputs[0], "Pow")
    if not add or not mean or not power or len(mean.inputs) != 2 or not is_float(value):
        return None
    epsilon, keeps_axis = scalar(add.inputs[1]), mean.attributes.get_int("keepdims", 1)
    is_match = scalar(power.inputs[1]) == 2 and scalar(mean.inputs[1]) == -1 and keeps_axis
    return (operand(power), epsilon) if is_match and epsilon is not None else None


def _fuse_with_sum(scaled: ir.Node, x: ir.Value, epsilon: float) -> bool:
    add, weighted, dims = producer(x, "Add"), only_consumer(scaled.outputs[0]), dims_of(x) or []
    if not add or not weighted or not is_op(weighted, "Mul") or len(dims) != 3:
        return False
    weight = operand(weighted, int(weighted.inputs[0] is scaled.outputs[0]))
    is_stored = np.shape(constant(weight)) == (dims[2],)  # type: ignore[arg-type]
    if not is_stored or any(dims_of(operand(add, index)) != dims for index in (0, 1)):
        return False
    node = ir.node(
        "SkipSimplifiedLayerNormalization",
        [*add.inputs, weight],
        {"epsilon": epsilon},
        domain=DOMAIN,
        num_outputs=4,
        metadata_props=dict(weighted.metadata_props),
    )
    add.prepend(node)
    normed, mean, spread, summed = node.outputs
    mean.name = spread.name = ""
    for old, new in ((weighted, normed), (add, summed)):
        new.name, new.type, new.shape = old.outputs[0].name, x.type, x.shape
        bypass(old, new)
    return True
