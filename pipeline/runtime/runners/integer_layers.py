"""Computing a graph's int8 layers as an engine does: exact sums of integers, which are then scaled.

That is also several times faster than dequantizing both operands and multiplying floats.
"""

from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np
import onnx_ir as ir

from pipeline.core.errors import ModelError
from pipeline.runtime.runners.onnxruntime import Session

_OFFSET = 128  # the zero point of an operand that is held as uint8
_MOST_TERMS = (1 << 17) - 1  # a sum of more products may not fit in an int32


@dataclass(frozen=True)
class _Layer:
    quantize: ir.Node  # of its input
    weight: np.ndarray  # as the integer operator takes it
    scale: np.ndarray  # of the sums


def sum_in_integers(model: ir.Model) -> None:
    """Layers of any other form, such as fp8 or a grouped convolution, stay as they are."""
    for node in list(model.graph):
        if layer := _integer_layer(node):
            tape = ir.tape.Tape()
            may_be_signed = _mixed_signs_are_exact(is_convolution=node.op_type == "Conv")
            sums = _sums(tape, node.op_type, dict(node.attributes), layer, may_be_signed)
            result = tape.op("Mul", [_cast(tape, sums), _constant(tape, layer.scale)])
            if bias := next(iter(node.inputs[2:]), None):
                bias = _cast(tape, bias)
                if node.op_type == "Conv":
                    bias = tape.op("Reshape", [bias, _constant(tape, np.array([-1, *layer.scale.shape[1:]]))])
                result = tape.op("Add", [result, bias])
            _replace(model.graph, node, tape, result)


def look_up_before_dequantizing(model: ir.Model) -> None:
    """Of a table with a scale for each row, only the rows that are read need to become floats."""
    for node in list(model.graph):
        is_lookup = (node.domain, node.op_type) == ("", "Gather") and not node.attributes.get_int("axis", 0)
        table = _symmetric(node.inputs[0], "DequantizeLinear") if is_lookup else None
        if table is None or node.outputs[0].dtype is None or (steps := _array(table.inputs[0])) is None:
            continue
        if _scale(table).shape == steps.shape[:1] and table.attributes.get_int("axis", 1) == 0:
            tape = ir.tape.Tape()
            scales = _constant(tape, _scale(table).reshape(-1, *[1] * (steps.ndim - 1)))
            rows, scales = (tape.op("Gather", [each, node.inputs[1]]) for each in (table.inputs[0], scales))
            _replace(model.graph, node, tape, tape.op("Mul", [_cast(tape, rows), scales]))


def _replace(graph: ir.Graph, node: ir.Node, tape: ir.tape.Tape, result: ir.Value) -> None:
    """With what is on the tape, whose fp32 result takes the name and the type of the node's."""
    output = node.outputs[0]
    assert output.dtype is not None
    result = _cast(tape, result, output.dtype)
    ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, [output], [result])
    for index, value in enumerate(tape.initializers):
        value.name = f"{result.name}/operand_{index}"
        graph.register_initializer(value)


def _integer_layer(node: ir.Node) -> _Layer | None:
    if node.domain or node.op_type not in ("Conv", "MatMul", "Gemm") or node.outputs[0].dtype is None:
        return None
    usual = {"group": 1, "transA": 0, "alpha": 1, "beta": 1}
    if any(each.value != usual.get(name, each.value) for name, each in node.attributes.items()):
        return None
    of_input, of_weight = (_symmetric(value, "DequantizeLinear") for value in node.inputs[:2])
    if not (of_input and of_weight and (quantize := _symmetric(of_input.inputs[0], "QuantizeLinear"))):
        return None
    weight, input_scale, weight_scale = _array(of_weight.inputs[0]), _scale(of_input), _scale(of_weight)
    if weight is None or not weight.size or input_scale.size != 1 or _scale(quantize).size != 1:
        return None
    if node.op_type != "Conv" and weight.ndim != 2:
        return None
    is_transposed = bool(node.attributes.get_int("transB", 0))
    axis = 0 if node.op_type == "Conv" or is_transposed else 1  # of the output channels
    if weight_scale.size > 1 and of_weight.attributes.get_int("axis", 1) % weight.ndim != axis:
        return None
    if weight.size // weight.shape[axis] > _MOST_TERMS:
        return None
    scale = (input_scale.reshape(()) * weight_scale).reshape(-1, *[1] * (weight.ndim - 2))
    return _Layer(quantize, weight.T if is_transposed else weight, scale)


def _symmetric(value: ir.Value | None, op: str) -> ir.Node | None:
    """The value's producer, if that is this operator for int8, with a constant scale and no offset."""
    node = value.producer() if value else None
    if node is None or (node.domain, node.op_type, len(node.inputs)) != ("", op, 3):
        return None
    scale, zero_point = map(_array, node.inputs[1:])
    if scale is None or scale.ndim > 1 or zero_point is None or zero_point.dtype != np.int8:
        return None
    # A builder need not fuse a layer, so an operand that may overflow its own type is left to do so.
    fits = (_scale(node) <= float(ml_dtypes.finfo(scale.dtype).max) / _OFFSET).all()
    return node if fits and not zero_point.any() and not node.attributes.get_int("block_size", 0) else None


def _sums(
    tape: ir.tape.Tape, op: str, attributes: dict[str, ir.Attr], layer: _Layer, may_be_signed: bool
) -> ir.Value:
    """The fast kernels take one signed operand: a convolution's input, or a matrix product's weight."""
    input_zero, weight_zero = (
        _constant(tape, np.array(0, np.int8) if may_be_signed and is_it else np.array(_OFFSET, np.uint8))
        for is_it in (op == "Conv", op != "Conv")
    )
    x = tape.op("QuantizeLinear", [*layer.quantize.inputs[:2], input_zero])
    x.dtype = input_zero.dtype  # type: ignore[assignment]
    is_signed = weight_zero.dtype == ir.DataType.INT8
    weight = _constant(tape, layer.weight if is_signed else layer.weight.view(np.uint8) ^ _OFFSET)
    operands = [x, weight, input_zero, weight_zero]
    return (
        tape.op("ConvInteger", operands, attributes) if op == "Conv" else tape.op("MatMulInteger", operands)
    )


@cache
def _mixed_signs_are_exact(*, is_convolution: bool) -> bool:
    """On x86 without VNNI, uint8 times int8 adds pairs of products in 16 bits, which saturate."""
    terms, tape = 64, ir.tape.Tape()
    shape = (terms, terms, 1, 1) if is_convolution else (terms, terms)
    x = ir.val("x", ir.DataType.FLOAT, shape)
    quantize = ir.node("QuantizeLinear", [x, _constant(tape, np.array(1, np.float32))])
    layer = _Layer(quantize, np.full(shape, 127, np.int8), np.ones(1))
    sums = _sums(tape, "Conv" if is_convolution else "MatMul", {}, layer, may_be_signed=True)
    for index, value in enumerate(tape.initializers):
        value.name = f"operand_{index}"
    graph = ir.Graph(
        [x], [sums], nodes=tape.nodes, initializers=tape.initializers, opset_imports={"": 20}, name="probe"
    )
    try:
        session = Session(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())
    except ModelError:  # this version has no such kernel
        return False
    [found] = session({"x": np.full(shape, 127, np.float32)}).values()
    return bool((found == terms * 127 * 127).all())


def _array(value: ir.Value | None) -> np.ndarray | None:
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return None if tensor is None else tensor.numpy()


def _scale(node: ir.Node) -> np.ndarray:
    return np.asarray(_array(node.inputs[1]), np.float32)


def _constant(tape: ir.tape.Tape, array: np.ndarray) -> ir.Value:
    return tape.initializer(ir.tensor(array), "unnamed")


def _cast(tape: ir.tape.Tape, value: ir.Value, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
    cast = tape.op("Cast", [value], {"to": dtype.value})
    cast.dtype = dtype
    return cast
