"""Convolutions in the form that TensorRT has kernels for: two spatial axes or three, and static channels."""

import onnx_ir as ir

from pipeline.conversion.graph.dims import constant_size, dims_of, input_dims_in
from pipeline.conversion.graph.edit import add_constant, add_ints, bypass, insert_before, take_over
from pipeline.conversion.graph.names import LAYOUT_MARK, layer_name
from pipeline.conversion.graph.queries import constant, input_of, is_op, nodes_of, operand, producer, scalar
from pipeline.core.errors import ModelError
from pipeline.runtime.graph.operators import CONVOLUTIONS, QUANTIZERS

_WINDOWED = (*CONVOLUTIONS, "MaxPool", "AveragePool")
# With a trailing unit axis on their first input, these give their old result with that axis.
_UNARY = (
    "Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Gelu", "Mish", "Softplus", "Clip", "Erf", "Tanh", "Sigmoid",
    "HardSigmoid", "HardSwish", "Abs", "Neg", "Identity", "BatchNormalization", "InstanceNormalization",
    "MaxPool", "AveragePool", "GlobalAveragePool", "Pad", *QUANTIZERS,
)  # fmt: skip
_VARIADIC = ("Add", "Sub", "Mul", "Div", "PRelu", "Max", "Min", "Concat")
# What each of a window's attributes has for the unit axis.
_UNIT_WINDOW = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0, "output_shape": 1}
_UNIT_AXIS = 3
_WIDE = f"{LAYOUT_MARK}2d"


def drop_stand_in_biases(model: ir.Model) -> None:
    """The exporter gives zeros to a convolution that has no bias, for Conv3d in a shape that cannot run."""
    for node in nodes_of(model, *CONVOLUTIONS):
        expand = producer(input_of(node, 2), "Expand")
        cast = expand and producer(expand.inputs[0], "CastLike")
        if cast and scalar(cast.inputs[0]) == 0:
            node.resize_inputs(2)


def refuse_dynamic_channels(model: ir.Model) -> None:
    for node in nodes_of(model, *CONVOLUTIONS):
        channels = [*(dims_of(operand(node)) or [])[1:2], *(dims_of(operand(node, 1)) or [])[:2]]
        varying = [dim for dim in channels if constant_size(dim) is None]
        if names := [name for dim in varying for name in input_dims_in(dim, model)]:
            raise ModelError(
                f"The channels of the convolution {layer_name(node)} depend on the dynamic dim {names[0]}, "
                "and an engine needs to know them when it is built",
                "Give that axis a fixed size under `inputs`.",
            )


def pin_channels(model: ir.Model) -> int:
    """Spell out a number of channels that a reshape has left as a formula."""
    count = 0
    for node in nodes_of(model, *CONVOLUTIONS):
        source, channels = operand(node), (dims_of(operand(node)) or [None, None])[1]
        if source.shape and isinstance(channels, str) and (size := constant_size(channels)):
            target = add_ints(node, 0, size, *[0] * (len(source.shape) - 2))
            pinned = insert_before(node, "Reshape", [source, target], f"{source.name}{LAYOUT_MARK}pinned")
            pinned.shape = ir.Shape([source.shape[0], size, *source.shape[2:]])
            node.replace_input_with(0, pinned)
            count += 1
    return count


def pin_kernel_shapes(model: ir.Model) -> int:
    """Spell out the shape of a weight that is computed: the builder cannot tell that `x[..., :3]` has 3."""
    count = 0
    for node in nodes_of(model, *CONVOLUTIONS):
        weight = operand(node, 1)
        sizes = [size for size in dims_of(weight) or () if isinstance(size, int)]
        is_computed = weight.producer() is not None and not producer(weight, "Constant", *QUANTIZERS)
        if is_computed and sizes and sizes == dims_of(weight):
            name = f"{weight.name}{LAYOUT_MARK}pinned"
            pinned = insert_before(node, "Reshape", [weight, add_ints(node, *sizes)], name)
            pinned.shape = weight.shape
            node.replace_input_with(1, pinned)
            count += 1
    return count


def lower_conv1d(model: ir.Model) -> int:
    """Give the input and weight of each 1D convolution a trailing unit axis, and take it off the result."""
    count = 0
    for node in nodes_of(model, *CONVOLUTIONS):
        if any(len(operand(node, index).shape or ()) == 3 for index in (0, 1)):
            _widen_node(node, (0, 1))
            count += 1
    if count:
        model.graph.sort()
    return count


def cancel_unit_axes(model: ir.Model) -> int:
    """Keep the unit axis from one lowered convolution to the next, through whatever can carry it."""
    count = 0
    for node in nodes_of(model, "Unsqueeze", *_UNARY, *_VARIADIC):
        if node.op_type == "Unsqueeze":
            if _adds_unit_axis(node) and (wide := _before_squeeze(operand(node))):
                bypass(node, wide)
                count += 1
        elif positions := _carried_inputs(node):
            _widen_node(node, positions)
            count += 1
    if count:
        model.graph.sort()
    return count


def _carried_inputs(node: ir.Node) -> tuple[int, ...]:
    """The inputs to widen, if the node follows a lowered convolution and needs no new Unsqueeze."""
    positions = tuple(range(len(node.inputs))) if node.op_type in _VARIADIC else (0,)
    values = [operand(node, position) for position in positions]
    if not any(map(_before_squeeze, values)) or any(extra.uses() for extra in node.outputs[1:]):
        return ()
    if node.op_type == "Pad" and (constant(node.inputs[1]) is None or input_of(node, 3)):
        return ()
    for value in values:
        array = constant(value)
        if not (
            _before_squeeze(value) or _unsqueezed(value, node) or (array is not None and array.ndim <= 3)
        ):
            return ()
    return positions


def _widen_node(node: ir.Node, positions: tuple[int, ...]) -> ir.Value:
    """Let the node work with the unit axis, and return its result. Its readers get a Squeeze of that."""
    wide_inputs = {position: _widened(operand(node, position), node) for position in positions}
    for position, value in wide_inputs.items():
        node.replace_input_with(position, value)
    _widen_attributes(node)
    node.resize_outputs(1)
    wide = node.outputs[0]
    narrow = insert_before(node, "Squeeze", [wide, add_ints(node, _UNIT_AXIS)], "")
    narrow.type, narrow.shape, wide.shape = wide.type, wide.shape, _with_unit_axis(wide.shape)
    take_over(narrow, wide, f"{wide.name}{_WIDE}")
    return wide


def _widened(value: ir.Value, reader: ir.Node) -> ir.Value:
    if (array := constant(value)) is not None:
        return add_constant(reader, f"{value.name}{_WIDE}", array[..., None]) if array.ndim else value
    # A layer runs in 8 bits only if nothing stands between it and its DequantizeLinear.
    if quantizer := producer(value, *QUANTIZERS):
        return _widen_node(quantizer, (0,))
    if (wide := _before_squeeze(value)) and (not is_op(reader, *CONVOLUTIONS) or producer(wide, *QUANTIZERS)):
        return wide
    if wide := _unsqueezed(value, reader):
        return wide
    wide = insert_before(reader, "Unsqueeze", [value, add_ints(reader, _UNIT_AXIS)], f"{value.name}{_WIDE}")
    wide.shape = _with_unit_axis(value.shape)
    return wide


def _widen_attributes(node: ir.Node) -> None:
    attributes = node.attributes
    if node.op_type in _WINDOWED:
        for name, unit in _UNIT_WINDOW.items():
            if sizes := attributes.get_ints(name):
                attributes[name] = ir.AttrInt64s(name, [sizes[-1], unit])
        if pads := attributes.get_ints("pads"):
            attributes["pads"] = ir.AttrInt64s("pads", [pads[0], 0, pads[1], 0])
    elif node.op_type == "Pad" and (amounts := constant(node.inputs[1])) is not None:
        node.replace_input_with(1, add_ints(node, *amounts[:3], 0, *amounts[3:], 0))
    elif (axis := attributes.get_int("axis", 0)) < 0:
        attributes["axis"] = ir.AttrInt64("axis", axis + 3)


def _with_unit_axis(shape: ir.Shape | None) -> ir.Shape | None:
    return None if shape is None else ir.Shape([*shape, 1])


def _before_squeeze(value: ir.Value) -> ir.Value | None:
    squeeze = producer(value, "Squeeze")
    return operand(squeeze) if squeeze and _is_wide(operand(squeeze)) else None


def _unsqueezed(value: ir.Value, reader: ir.Node) -> ir.Value | None:
    nodes = (node for node in value.consumers() if node.graph is reader.graph and _adds_unit_axis(node))
    return next((node.outputs[0] for node in nodes), None)


def _adds_unit_axis(node: ir.Node) -> bool:
    return is_op(node, "Unsqueeze") and _is_wide(node.outputs[0])


def _is_wide(value: ir.Value) -> bool:
    return _WIDE in (value.name or "")
