"""From trained activation ranges, which may be asymmetric, to the symmetric int8 that TensorRT takes."""

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.edit import add_constant, bypass, insert_before
from pipeline.conversion.graph.names import LAYOUT_MARK
from pipeline.conversion.graph.passes.quantized.encoding import (
    DEQUANTIZE,
    QUANTIZE,
    WEIGHTED,
    Encoding,
    refusal,
)
from pipeline.conversion.graph.queries import (
    constant,
    input_of,
    is_op,
    nodes_of,
    only_consumer,
    operand,
    producer,
    scalar,
)

# Their results are among the values of their first input.
_MOVERS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather",
           "MaxPool")  # fmt: skip

Range = tuple[float, float]


def make_activations_symmetric(model: ir.Model) -> int:
    """Cover each trained range with a symmetric one, and clamp where that reaches further than it did."""
    converted: dict[ir.Node, Range] = {}  # each DQ, and the trained range of its result
    quantizers = list(nodes_of(model, QUANTIZE))
    for node in quantizers:
        converted |= _convert(node, converted)
    others = [n for n in nodes_of(model, DEQUANTIZE) if n not in converted and constant(n.inputs[0]) is None]
    for node in others:
        _dequantize_by_arithmetic(node)
    return len(quantizers) + len(others)


def _convert(quantize: ir.Node, converted: dict[ir.Node, Range]) -> dict[ir.Node, Range]:
    encoding = _per_tensor_encoding(quantize)
    low, high = (bound - int(encoding.zero_point) for bound in _take_integer_limits(quantize, encoding))
    # How many trained steps make one new step. A range that int8 holds as it is keeps its scale.
    stretch = 1.0 if low >= -128 and high <= 127 else max(-low, high) / 127
    trained = (low * float(encoding.scale), high * float(encoding.scale))
    # PyTorch stores every result in 8 bits, and an engine need not: coarser steps there would only add error.
    stays_float = stretch > 1 and _is_only_a_result(quantize)
    known_low, known_high = _known_range(operand(quantize), converted)
    # In new steps, int8 saturates at -128 and 127 by itself.
    needs_floor = (stays_float or round(low / stretch) > -128) and known_low < trained[0]
    needs_ceiling = (stays_float or round(high / stretch) < 127) and known_high > trained[1]
    if needs_floor or needs_ceiling:
        _clamp(quantize, trained, encoding.scale.dtype, only_at_zero=low == 0 and not needs_ceiling)
    if stays_float:
        for dequantize in quantize.successors():
            bypass(dequantize, operand(quantize))
        return {}
    ranges = {}
    for node in (quantize, *_retype_and_find_ends(quantize.outputs[0])):
        own = _per_tensor_encoding(node)
        if own.zero_point != encoding.zero_point:
            raise refusal(node, "is dequantized with another zero point than it was quantized with")
        Encoding((own.scale * stretch).astype(own.scale.dtype), np.zeros((), np.int8), 0).write(node)
        if node is not quantize:
            ranges[node] = (low * float(own.scale), high * float(own.scale))
    return ranges


def _is_only_a_result(quantize: ir.Node) -> bool:
    """Whether it rounds the result of a layer for nothing but sums and the graph's outputs to read."""
    source = operand(quantize)
    while node := producer(source, "Relu", "Clip"):
        source = operand(node)
    ends = quantize.successors()
    return (
        producer(source, *WEIGHTED) is not None
        and not quantize.outputs[0].is_graph_output()
        and all(is_op(end, DEQUANTIZE) and _numbers(end) == _numbers(quantize) for end in ends)
        and all(is_op(reader, "Add") for end in ends for reader in end.successors())
    )


def _numbers(node: ir.Node) -> tuple[float, int]:
    encoding = _per_tensor_encoding(node)
    return float(encoding.scale), int(encoding.zero_point)


def _per_tensor_encoding(node: ir.Node) -> Encoding:
    encoding = Encoding.of(node)
    if encoding is None:
        raise refusal(node, "computes its scales at run time, and an engine needs constants")
    if encoding.scale.ndim:
        raise refusal(node, "has an activation with a scale for each channel, and an engine takes only one")
    if not 0 < encoding.scale < np.inf:
        raise refusal(node, f"has the scale {encoding.scale}")
    return encoding


def _take_integer_limits(quantize: ir.Node, encoding: Encoding) -> tuple[int, int]:
    """The stored type's limits, or those of a Clip on the integers, which is removed."""
    limits = np.iinfo(encoding.zero_point.dtype)
    clip = only_consumer(quantize.outputs[0])
    if clip is None or not is_op(clip, "Clip"):
        return limits.min, limits.max
    low = scalar(clip.inputs[1]) if input_of(clip, 1) else limits.min
    high = scalar(clip.inputs[2]) if input_of(clip, 2) else limits.max
    if low is None or high is None:
        raise refusal(clip, "clamps quantized integers to limits that are computed at run time")
    bypass(clip, quantize.outputs[0])
    return int(low), int(high)


def _retype_and_find_ends(value: ir.Value) -> list[ir.Node]:
    """Mark the stored integers as int8 wherever they are moved to, and return the DQs that read them."""
    source = value.producer()
    assert source is not None
    if value.is_graph_output():
        raise refusal(source, "returns quantized integers, whose meaning would change with the zero point")
    ends = []
    for reader, position in value.uses():
        if is_op(reader, DEQUANTIZE) and position == 0:
            ends.append(reader)
        elif is_op(reader, *_MOVERS) and position == 0:
            moved = reader.outputs if reader.op_type == "Split" else reader.outputs[:1]
            ends += [end for output in moved for end in _retype_and_find_ends(output)]
        elif not is_op(reader, "Shape"):
            raise refusal(
                reader, f"runs {reader.op_type} on quantized integers, and an engine takes only Q/DQ"
            )
    value.type = ir.TensorType(ir.DataType.INT8)
    return ends


def _known_range(value: ir.Value, converted: dict[ir.Node, Range]) -> Range:
    """What the trained graph guarantees of a tensor, so that no clamp is added which would do nothing."""
    while node := producer(value, *_MOVERS, "GlobalAveragePool"):
        value = operand(node)
    if producer(value, "Relu", "Sigmoid", "Softmax"):
        return 0, np.inf
    if (node := producer(value, "Clip")) and (low := scalar(input_of(node, 1))) is not None:
        high = scalar(input_of(node, 2))
        return low, np.inf if high is None else high
    node = producer(value, DEQUANTIZE)
    return (node and converted.get(node)) or (-np.inf, np.inf)


def _clamp(quantize: ir.Node, trained: Range, dtype: np.dtype, only_at_zero: bool) -> None:
    x = operand(quantize)
    name = f"{x.name}{LAYOUT_MARK}clamped"
    if only_at_zero:
        clamped = insert_before(quantize, "Relu", [x], name)
    else:
        limits = [add_constant(quantize, f"{x.name}/limit", np.array(limit, dtype)) for limit in trained]
        clamped = insert_before(quantize, "Clip", [x, *limits], name)
    clamped.shape = x.shape
    quantize.replace_input_with(0, clamped)


def _dequantize_by_arithmetic(node: ir.Node) -> None:
    """For integers that no Q made, such as an input of uint8 pixels."""
    encoding, name = _per_tensor_encoding(node), f"{node.outputs[0].name}{LAYOUT_MARK}"
    scale = add_constant(node, f"{name}scale", encoding.scale)
    zero_point = add_constant(node, f"{name}zero_point", encoding.zero_point.astype(encoding.scale.dtype))
    stored = insert_before(node, "Cast", [operand(node)], f"{name}stored", to=int(scale.dtype or 0))
    stored.type = scale.type
    steps = insert_before(node, "Sub", [stored, zero_point], f"{name}steps")
    bypass(node, insert_before(node, "Mul", [steps, scale], f"{name}real"))
