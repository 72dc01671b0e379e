"""Storing a table and the layer that is tied to it once."""

import onnx_ir as ir

from pipeline.conversion.graph.edit import insert_before, take_over
from pipeline.conversion.graph.queries import constant, is_lookup, is_op, operand, producer, same_values


def share_tied_weights(model: ir.Model) -> int:
    """A weight that repeats an embedding table, as it is or transposed, is read from that table."""
    looked_up = (operand(node) for node in model.graph if is_lookup(node))
    stored = (operand(node) if (node := producer(v, "DequantizeLinear")) else v for v in looked_up)
    count = 0
    for table in dict.fromkeys(stored):
        shape = list(table.shape or ())
        if not table.is_initializer() or len(shape) != 2 or not table.uses():
            continue
        for weight in list(model.graph.initializers.values()):
            is_used_here = weight.uses() and all(node.graph is model.graph for node in weight.consumers())
            if weight is not table and is_used_here and list(weight.shape or ()) in (shape, shape[::-1]):
                count += _share(table, weight)
    model.graph.sort()
    return count


def _share(table: ir.Value, weight: ir.Value) -> bool:
    rows, array = constant(table), constant(weight)
    if rows is None or array is None or weight.is_graph_output():
        return False
    if same_values(rows, array):
        weight.replace_all_uses_with(table)
        return True
    if not same_values(rows, array.T):
        return False
    for node, index in list(weight.uses()):
        flipped = insert_before(node, "Transpose", [table], f"{table.name}.T", perm=(1, 0))
        flipped.shape = weight.shape
        node.replace_input_with(index, flipped)
        if is_op(node, "DequantizeLinear") and index == 0:  # TensorRT takes an 8-bit constant nowhere else
            result = node.outputs[0]
            node.replace_input_with(0, table)
            node.attributes["axis"] = ir.AttrInt64("axis", 1 - node.attributes.get_int("axis", 1) % 2)
            flipped.type, result.shape = result.type, table.shape
            take_over(flipped, result, f"{table.name}/dequantized")
    return True
