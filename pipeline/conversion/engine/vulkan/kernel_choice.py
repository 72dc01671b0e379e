"""Each ONNX operator that the backend has, as steps of a program."""

from collections.abc import Callable
from functools import reduce
from typing import Unpack

import numpy as np
import onnx

from pipeline.conversion.engine.vulkan.graph_facts import GraphFacts, UnsupportedError, attributes
from pipeline.runtime.runners.vulkan.elementwise import FORMULAS
from pipeline.runtime.runners.vulkan.program import Step, StepOptions
from pipeline.runtime.runners.vulkan.row_kernels import ROW_KERNELS
from pipeline.runtime.runners.vulkan.tiling import PackedWeights

# The attributes that are a formula's p and q, with ONNX's defaults.
_NUMBERS = {
    "Celu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Selu": {"alpha": 1.6732632, "gamma": 1.050701},
    "Swish": {"alpha": 1.0},
}


class Translation:
    """The steps for one node. Each method returns the name of the tensor that is the node's first output."""

    def __init__(
        self, source: GraphFacts, node: onnx.NodeProto, layer: str, weights: dict[str, PackedWeights]
    ) -> None:
        self.source, self.node, self.layer, self.weights = source, node, layer, weights
        self.attributes = attributes(node)
        self.x = node.input[0]
        self.steps: list[Step] = []

    def emit(self, op: str, *inputs: str | np.ndarray | float, **options: Unpack[StepOptions]) -> str:
        """An input that is not a name becomes a constant."""
        output = f"{self.node.output[0]}#{len(self.steps)}"
        names = [item if isinstance(item, str) else f"{output}#{index}" for index, item in enumerate(inputs)]
        for name, item in zip(names, inputs, strict=True):
            if not isinstance(item, str):
                self.source.constants[name] = np.asarray(item, np.float32)
        self.steps.append(Step(op, names, output, self.layer, options))
        return output

    def optional(self, index: int) -> str:
        return self.node.input[index] if index < len(self.node.input) else ""

    def axis(self, default: int) -> int:
        return self.attributes.get("axis", default) % len(self.source.shape(self.x))

    def formula(self) -> str:
        op = self.node.op_type
        if self.attributes.get("approximate") == b"tanh":
            op = "GeluTanh"
        numbers = [self.attributes.get(name, default) for name, default in _NUMBERS.get(op, {}).items()]
        return self.emit(op, *self.node.input, numbers=numbers)

    def chain(self) -> str:
        op = "Add" if self.node.op_type == "Sum" else self.node.op_type
        return reduce(lambda left, right: self.emit(op, left, right), self.node.input)

    def clip(self) -> str:
        largest = float(np.finfo(np.float32).max)
        return self.emit("Clip", self.x, self.optional(1) or -largest, self.optional(2) or largest)

    def quantize(self) -> str:
        dtype = self.source.dtype(self.node.output[0])
        if dtype not in ("int8", "uint8"):
            raise UnsupportedError(dtype)
        numbers: list[float] = [int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)]
        return self.emit("QuantizeLinear", self.x, *self.source.encoding(self.node), numbers=numbers)

    def dequantize(self) -> str:
        return self.emit("DequantizeLinear", self.x, *self.source.encoding(self.node))

    def same(self) -> str:
        """A cast is free as long as it loses nothing, since the device holds every type as float32."""
        dtype = self.source.dtype(self.node.output[0])
        if dtype not in ("float32", self.source.dtype(self.x)):
            raise UnsupportedError(f"a cast to {dtype}")
        if self.optional(2) and self.source.constant(self.optional(2), "a training mode"):
            raise UnsupportedError("training mode")
        return self.x

    def view(self) -> str:
        """From the inferred shape, so that the nodes which compute it at run time are not needed."""
        shape = self.source.shape(self.node.output[0])
        is_expand = self.node.op_type == "Expand"
        if shape.count(-1) > (0 if is_expand else 1):
            raise UnsupportedError("sizes that are neither fixed nor an input's")
        return self.emit("Expand" if is_expand else "View", self.x, shape=shape)

    def concat(self) -> str:
        return self.emit("Concat", *self.node.input, axis=self.axis(0))

    def softmax(self) -> str:
        return self.emit(self.node.op_type, self.x, axes=[self.axis(-1), self.axis(-1) + 1])

    def reduction(self) -> str:
        rank = len(self.source.shape(self.x))
        given = self.source.constant(self.optional(1), "an axis") if self.optional(1) else None
        axes = sorted(
            int(axis) % rank for axis in self.attributes.get("axes", () if given is None else given)
        )
        if not axes and self.attributes.get("noop_with_empty_axes"):
            raise UnsupportedError("no axes")
        start, stop = (axes[0], axes[-1] + 1) if axes else (0, rank)
        if axes and len(axes) != stop - start:
            raise UnsupportedError("axes that are not next to each other")
        keepdims = self.attributes.get("keepdims", 1)
        return self.emit(self.node.op_type, self.x, axes=[start, stop], keepdims=keepdims)

    def layer_norm(self) -> str:
        axes = [self.axis(-1), len(self.source.shape(self.x))]
        normal = self.emit("Normalize", self.x, axes=axes, epsilon=self.attributes.get("epsilon", 1e-5))
        return self.emit("MulAdd", normal, self.node.input[1], self.optional(2) or 0.0)

    def batch_norm(self) -> str:
        """One that could not be folded into a layer is still a factor and an offset for each channel."""
        if self.attributes.get("training_mode"):
            raise UnsupportedError("training mode")
        shape = [-1] + [1] * (len(self.source.shape(self.x)) - 2)
        gain, offset, mean, variance = (
            self.source.constant(name, "a parameter").reshape(shape) for name in self.node.input[1:]
        )
        factor = gain / np.sqrt(variance + self.attributes.get("epsilon", 1e-5))
        return self.emit("MulAdd", self.emit("Sub", self.x, mean), factor, offset)

    def linear(self) -> str:
        if self.attributes.get("transA"):
            raise UnsupportedError("transA")
        weight = self.source.constant(self.node.input[1], "a second operand")
        if weight.ndim > 3:
            raise UnsupportedError("a weight of more than 3 dims")
        addend, beta = self.optional(2), self.attributes.get("beta", 1.0)
        bias = np.float32(beta) * self.source.constants[addend] if addend in self.source.constants else None
        # Layers that share their weights get the same name, and so one copy.
        name = " ".join([*self.node.input[1:], *(f"{key}={value}" for key, value in self.attributes.items())])
        if name not in self.weights:
            self.weights[name] = self._packed(weight, bias)

        y = self.emit("Linear", self.x, weights=name)
        if weight.ndim == 1:  # it was packed as one column, whose axis the result does not have
            rank = len(self.source.shape(self.x))
            y = self.emit("ReduceSum", y, axes=[rank - 1, rank], keepdims=0)
        return self.emit("MulAdd", addend, beta, y) if addend and bias is None else y

    def _packed(self, weight: np.ndarray, bias: np.ndarray | None) -> PackedWeights:
        alpha, transposed = self.attributes.get("alpha", 1.0), self.attributes.get("transB")
        if weight.ndim == 1:
            return PackedWeights.of(weight[:, None])
        if (quantized := self.source.quantized.get(self.node.input[1])) is not None:
            quantized = quantized.transposed() if transposed else quantized
            by_column = quantized.scale.size == quantized.scale.shape[-1]
            if by_column and quantized.values.dtype in (np.int8, np.uint8):
                shift = 128 if quantized.values.dtype == np.uint8 else 0
                values = (quantized.values.astype(np.int16) - shift).astype(np.int8)
                zero_point = quantized.zero_point.ravel().astype(np.int32) - shift
                return PackedWeights.of(values, bias, alpha * quantized.scale.ravel(), zero_point)
        return PackedWeights.of(weight.T if transposed else weight, bias, alpha)


Method = Callable[[Translation], str]

# These take any type that the device can hold.
_CONVERTING: dict[str, Method] = {
    **dict.fromkeys(("Cast", "Dropout", "Identity"), Translation.same),
    **dict.fromkeys(("Expand", "Flatten", "Reshape", "Squeeze", "Unsqueeze"), Translation.view),
    "Concat": Translation.concat,
    "DequantizeLinear": Translation.dequantize,
    "Where": Translation.formula,
}
OPERATORS: dict[str, Method] = {
    **{op: Translation.formula for op in FORMULAS if op not in ("GeluTanh", "MulAdd")},
    **{op: Translation.reduction for op in ROW_KERNELS if op.startswith("Reduce")},
    **dict.fromkeys(("Max", "Min", "Sum"), Translation.chain),
    **dict.fromkeys(("Gemm", "MatMul"), Translation.linear),
    **dict.fromkeys(("LogSoftmax", "Softmax"), Translation.softmax),
    "BatchNormalization": Translation.batch_norm,
    "Clip": Translation.clip,
    "LayerNormalization": Translation.layer_norm,
    "QuantizeLinear": Translation.quantize,
    **_CONVERTING,
}
NEEDS_FLOAT = OPERATORS.keys() - _CONVERTING.keys()
