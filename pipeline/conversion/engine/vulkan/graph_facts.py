"""What is known of an ONNX graph before it runs: its constants, and each tensor's type and shape."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from pipeline.core.errors import ModelError
from pipeline.runtime.runners.vulkan.program import Dim, Port

_MIN_OPSET = 13  # before it Softmax and Clip meant something else
_SHAPE_LIKE = 64  # shape inference reads constants of up to this many values


class UnsupportedError(Exception):
    """Why a node has no kernel. Empty where the operator has none at all."""


@dataclass(frozen=True)
class Quantized:
    """A constant behind DequantizeLinear. All three arrays have the same number of dims."""

    values: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray

    def transposed(self, order: list[int] | None = None) -> "Quantized":
        return Quantized(*(array.transpose(order) for array in (self.values, self.scale, self.zero_point)))

    def dequantized(self) -> np.ndarray:
        return (self.values.astype(np.float32) - self.zero_point.astype(np.float32)) * self.scale


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}


def is_standard(node: onnx.NodeProto) -> bool:
    return node.domain in ("", "ai.onnx")


class GraphFacts:
    """`nodes` are those left to run, once all that depends only on constants has been computed."""

    def __init__(self, path: Path) -> None:
        model = onnx.load(path, load_external_data=False)
        self._opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
        if self._opset < _MIN_OPSET:
            raise ModelError(
                f"The vulkan backend needs ONNX opset {_MIN_OPSET} or newer, and the graph has {self._opset}",
                "Export the model with a newer opset.",
            )
        self.constants = {tensor.name: _values(tensor, path.parent) for tensor in model.graph.initializer}
        self.quantized: dict[str, Quantized] = {}
        input_names = [value.name for value in model.graph.input if value.name not in self.constants]

        graph = _with_shapes(model)
        self._types = {v.name: v.type.tensor_type for v in (*graph.value_info, *graph.output, *graph.input)}
        self._input_dims = {dim.dim_param for name in input_names for dim in self._types[name].shape.dim}
        self._input_dims.discard("")
        self.nodes = [node for node in graph.node if not self._fold(node)]
        self.inputs = [self._port(name) for name in input_names]
        self.outputs = [self._port(value.name) for value in graph.output]

    def dtype(self, name: str) -> str:
        if name in self.constants:
            return self.constants[name].dtype.name
        if name not in self._types or not self._types[name].elem_type:
            return "an unknown type"
        return onnx.helper.tensor_dtype_to_np_dtype(self._types[name].elem_type).name

    def shape(self, name: str) -> list[Dim]:
        if name in self.constants:
            return list(self.constants[name].shape)
        if not self._has_shape(name):
            raise UnsupportedError("a shape that ONNX cannot infer")
        return [
            dim.dim_param if dim.dim_param in self._input_dims else dim.dim_value or -1
            for dim in self._types[name].shape.dim
        ]

    def constant(self, name: str, role: str) -> np.ndarray:
        if name not in self.constants:
            raise UnsupportedError(f"{role} that is not a constant")
        return self.constants[name]

    def encoding(self, node: onnx.NodeProto) -> tuple[np.ndarray, np.ndarray]:
        """The scale and zero point of a Q or DQ node, shaped to broadcast against its input."""
        if attributes(node).get("block_size"):
            raise UnsupportedError("scales by block")
        scale = self.constant(node.input[1], "a scale")
        has_zero_point = len(node.input) > 2 and node.input[2]
        zero_point = self.constant(node.input[2], "a zero point") if has_zero_point else np.zeros(scale.shape)
        if scale.size == 1:
            return scale.reshape(()), zero_point.reshape(())
        shape = [1] * len(self.shape(node.input[0]))
        shape[attributes(node).get("axis", 1)] = -1
        return scale.reshape(shape), zero_point.reshape(shape)

    def _has_shape(self, name: str) -> bool:
        return name in self._types and self._types[name].HasField("shape")

    def _port(self, name: str) -> Port:
        return Port(name, self.dtype(name), self.shape(name) if self._has_shape(name) else [])

    def _fold(self, node: onnx.NodeProto) -> bool:
        names = [name for name in node.input if name]
        is_pure = is_standard(node) and not node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
        has_body = any(item.type == onnx.AttributeProto.GRAPH for item in node.attribute)
        if not is_pure or has_body or not all(name in self.constants for name in names):
            return False
        if node.op_type == "DequantizeLinear" and not attributes(node).get("block_size"):
            values = self.constants[names[0]]
            scale, zero_point = (np.array(array, ndmin=values.ndim) for array in self.encoding(node))
            self.quantized[node.output[0]] = Quantized(values, scale, zero_point)
        elif node.op_type == "Transpose" and names[0] in self.quantized:
            self.quantized[node.output[0]] = self.quantized[names[0]].transposed(attributes(node).get("perm"))

        if node.output[0] in self.quantized:
            results: Any = [self.quantized[node.output[0]].dequantized()]
        else:
            evaluator = ReferenceEvaluator(node, opsets={"": self._opset})
            results = evaluator.run(None, {name: self.constants[name] for name in names})
        self.constants.update(zip(node.output, map(np.asarray, results), strict=True))
        return True


def _values(tensor: onnx.TensorProto, folder: Path) -> np.ndarray:
    if not onnx.external_data_helper.uses_external_data(tensor):
        return onnx.numpy_helper.to_array(tensor)
    # ONNX's own reader refuses the hard links of a node's cache.
    where = onnx.external_data_helper.ExternalDataInfo(tensor)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return np.memmap(folder / Path(where.location).name, dtype, "r", where.offset or 0, tuple(tensor.dims))


def _with_shapes(model: onnx.ModelProto) -> onnx.GraphProto:
    """Inference copies the model twice, so the weights become inputs first."""
    graph, declared = model.graph, {value.name for value in model.graph.input}
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        if np.prod(tensor.dims) > _SHAPE_LIKE:
            if tensor.name not in declared:
                graph.input.append(
                    onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                )
            del graph.initializer[index]
    return onnx.shape_inference.infer_shapes(model, data_prop=True).graph
