"""The layers of a graph that have weights, and how their operands are laid out."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.names import layer_name
from pipeline.conversion.graph.queries import constant_tensor, input_of, name_of, only_consumer, operand
from pipeline.runtime.graph.operators import CONVOLUTIONS

_PRODUCTS = ("Gemm", "MatMul", "Einsum")
_RECURRENT = ("LSTM", "GRU", "RNN")
_RESHAPERS = ("Transpose", "Squeeze", "Unsqueeze", "Reshape", "Flatten")
_WEIGHT_CARRIERS = ("Transpose", "Identity", "Cast", "Unsqueeze", "QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True, eq=False)
class Layer:
    """A node that multiplies its first input by weights."""

    node: ir.Node

    @property
    def name(self) -> str:
        """The node's name, which statistics and schemes know the layer by."""
        return name_of(self.node)

    @property
    def path(self) -> str:
        return layer_name(self.node)

    @property
    def op(self) -> str:
        return self.node.op_type

    @property
    def input(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def weight(self) -> ir.Value:
        return operand(self.node, 1)

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def is_convolution(self) -> bool:
        return self.op in CONVOLUTIONS

    @property
    def is_plain_product(self) -> bool:
        """Whether it is `x @ weight`, plus at most a constant for each output channel."""
        attributes, bias = self.node.attributes, input_of(self.node, 2)
        is_scaled = any(attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta"))
        width = self.output.shape[-1] if self.output.shape else None
        has_plain_bias = bias is None or (
            constant_tensor(bias) is not None and list(bias.shape or ()) == [width]
        )
        return self.op in ("MatMul", "Gemm") and self.channel_axis == -1 and not is_scaled and has_plain_bias

    @property
    def is_stored_lstm(self) -> bool:
        """Whether it is an LSTM whose weights are float32 constants."""
        stored = map(constant_tensor, self.node.inputs[1:3])
        return self.op == "LSTM" and all(w is not None and w.dtype == ir.DataType.FLOAT for w in stored)

    @property
    def quantized_type(self) -> ir.DataType | None:
        """The type of its weights, if both they and its input come out of a DequantizeLinear.

        A layer may also have become an operator that reads 8-bit weights as they are.
        """
        if self.weight.dtype == ir.DataType.INT8:
            return self.weight.dtype
        return _dequantized_type(self.input) and _dequantized_type(self.weight)

    @property
    def stored_type(self) -> ir.DataType | None:
        """The type of its weights before any DequantizeLinear."""
        return _dequantized_type(self.weight) or self.weight.dtype

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def channel_axis(self) -> int:
        """The axis of the input that is summed over."""
        if self.is_convolution:
            return 1
        return 0 if self.node.attributes.get_int("transA", 0) else -1

    @property
    def weight_axis(self) -> int | None:
        """The axis of the weight that has a scale for each index: the output channels."""
        if self.op == "ConvTranspose":
            return None  # TensorRT's sources disagree on its axis, and one scale is right for all of them
        is_transposed = self.node.attributes.get_int("transB", 0)
        return 0 if self.op == "Conv" or is_transposed else 1

    @cached_property
    def weight_shape(self) -> tuple[int, ...]:
        tensor, permutation = _stored(self.weight)
        assert tensor is not None
        return tuple(tensor.shape.numpy()[axis] for axis in permutation)

    @property
    def channels(self) -> tuple[int, int]:
        """The numbers of input and output channels."""
        first, second = self.weight_shape[:2]
        if self.op == "ConvTranspose":
            return first, second * self.groups
        return (second * self.groups, first) if self.weight_axis == 0 else (first, second)

    def read_weight(self) -> np.ndarray:
        tensor, permutation = _stored(self.weight)
        assert tensor is not None
        return tensor.numpy().transpose(permutation)

    def along_input(self, vector: np.ndarray) -> np.ndarray:
        """A value for each input channel, shaped to broadcast against the input."""
        return vector[:, None] if self.channel_axis == 0 else self.along_output(vector)

    def along_output(self, vector: np.ndarray) -> np.ndarray:
        return vector.reshape(-1, *[1] * (len(self.weight_shape) - 2))

    def along_weight(self, scale: np.ndarray) -> np.ndarray:
        """The weight's scales, shaped to broadcast against it."""
        return scale.reshape(
            [-1 if axis == self.weight_axis else 1 for axis in range(len(self.weight_shape))]
        )

    def grouped(self, weight: np.ndarray) -> np.ndarray:
        """A view of a weight as [group, output channel, input channel, kernel position]."""
        if not self.is_convolution:
            return (weight if self.weight_axis == 0 else weight.T)[None, :, :, None]
        view = weight.reshape(self.groups, len(weight) // self.groups, weight.shape[1], -1)
        return view if self.op == "Conv" else view.swapaxes(1, 2)

    def ungrouped(self, view: np.ndarray) -> np.ndarray:
        if not self.is_convolution:
            return view[0, :, :, 0] if self.weight_axis == 0 else view[0, :, :, 0].T
        return (view if self.op == "Conv" else view.swapaxes(1, 2)).reshape(self.weight_shape)

    def obstacle(self) -> str | None:
        """Why the layer has no quantized form."""
        if self.op in (*_RECURRENT, "Einsum"):
            return f"{self.op} has no quantized form"
        if self.op == "MatMul" and not _has_constant_origin(self.weight):
            return "its weights are the left operand"
        tensor, _ = _stored(self.weight)
        if tensor is None:
            return "its weights are computed at run time"
        if tensor.dtype != ir.DataType.FLOAT:
            return f"its weights are {tensor.dtype.numpy()}, not float32"
        if self.op == "MatMul" and len(tensor.shape) != 2:
            return "its weights are not one matrix"
        if not tensor.size or constant_tensor(self.input) is not None:
            return "it does not depend on the inputs"
        return None

    def multiply_accumulates(self, shapes: Mapping[str, Sequence[int]]) -> int:
        """The work of one call, given the shapes of the node's inputs and outputs by name."""
        if self.op == "Einsum":
            operands = [shapes[name_of(value)] for value in self.node.inputs if value is not None]
            return _einsum_work(self.node.attributes.get_string("equation", ""), operands)
        x, w = shapes[name_of(self.input)], shapes[name_of(self.weight)]
        if self.op in _RECURRENT:
            recurrence = shapes[name_of(operand(self.node, 2))]
            return math.prod(x[:-1]) * (math.prod(w) + math.prod(recurrence))
        if self.op == "ConvTranspose":
            return math.prod(x) * math.prod(w[1:])
        depth = math.prod(w[1:]) if self.op == "Conv" else x[self.channel_axis]
        return math.prod(shapes[name_of(self.output)]) * depth

    def residual(self) -> tuple[ir.Node, int] | None:
        """The Add that joins a convolution to a skip connection, and the position of the skip input."""
        add = only_consumer(self.output) if self.op == "Conv" else None
        if add is None or add.op_type != "Add":
            return None
        index = 1 if add.inputs[0] is self.output else 0
        skip = operand(add, index)
        if skip is self.output or _has_constant_origin(skip) or broadcasts(skip, self.output):
            return None
        # Where two convolutions meet, only the first fuses with the Add.
        other = skip.producer()
        if other is not None and other.op_type == "Conv" and only_consumer(skip) is add and index == 0:
            return None
        return add, index


def find_layers(graph: Iterable[ir.Node]) -> list[Layer]:
    """In the order they run. A product of two activations, as in attention, is not a layer."""
    return [Layer(node) for node in graph if _has_weights(node)]


def _has_weights(node: ir.Node) -> bool:
    if node.domain or node.op_type not in CONVOLUTIONS + _PRODUCTS + _RECURRENT:
        return False
    if node.op_type == "Einsum" and len(node.inputs) != 2:
        return False
    return node.op_type not in _PRODUCTS or any(_has_constant_origin(operand(node, i)) for i in (0, 1))


def _einsum_work(equation: str, shapes: Sequence[Sequence[int]]) -> int:
    """The product of the sizes of all its indices."""
    sizes: dict[str, int] = {}
    for term, shape in zip(equation.replace(" ", "").partition("->")[0].split(","), shapes, strict=True):
        before, _, after = term.partition("...")
        unnamed = [f"...{axis}" for axis in range(len(shape) - len(before) - len(after))]
        for index, size in zip([*before, *unnamed, *after], shape, strict=True):
            sizes[index] = max(sizes.get(index, 0), size)
    return math.prod(sizes.values())


def _has_constant_origin(value: ir.Value) -> bool:
    while (node := value.producer()) and node.op_type in _WEIGHT_CARRIERS:
        value = operand(node, 0)
    return constant_tensor(value) is not None


def _dequantized_type(value: ir.Value) -> ir.DataType | None:
    while (node := value.producer()) and node.op_type in _RESHAPERS:
        value = operand(node, 0)
    return operand(node, 0).dtype if node is not None and node.op_type == "DequantizeLinear" else None


def _stored(value: ir.Value) -> tuple[ir.TensorProtocol | None, tuple[int, ...]]:
    """The constant behind a weight and the order of its axes: tied weights arrive through a Transpose."""
    node = value.producer()
    if node is not None and node.op_type in ("Transpose", "Identity"):
        tensor, order = _stored(operand(node, 0))
        if node.op_type == "Identity" or tensor is None:
            return tensor, order
        permutation = node.attributes.get_ints("perm")
        return tensor, tuple(order[axis] for axis in permutation) if permutation else order[::-1]
    tensor = constant_tensor(value)
    return tensor, () if tensor is None else tuple(range(len(tensor.shape)))


def broadcasts(value: ir.Value, other: ir.Value) -> bool:
    if value.shape is None or other.shape is None:
        return False
    return len(value.shape) != len(other.shape) or any(
        (a == 1) != (b == 1) for a, b in zip(value.shape, other.shape, strict=True)
    )
