"""Writing a scheme into a graph as symmetric Q/DQ, which is what compilers take."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from pipeline.conversion.graph.edit import add_constant, insert_after, insert_before
from pipeline.conversion.graph.names import FreshNames
from pipeline.conversion.graph.queries import constant, name_of, only_consumer, operand
from pipeline.conversion.precision.layers import Layer, find_layers
from pipeline.conversion.precision.quantize.scheme import LayerScheme, Scheme
from pipeline.core.errors import ModelError

FLOAT = ir.DataType.FLOAT


class QdqWriter:
    """Inputs of layers and skip inputs of residuals are quantized. Outputs and biases are left to fuse."""

    def __init__(self, model: ir.Model, scheme: Scheme) -> None:
        opset, needed = model.opset_imports[""], scheme.format.min_opset
        if opset < needed:
            raise ModelError(
                f"{scheme.format.name} needs ONNX opset {needed}, and the graph has opset {opset}",
                "Export the model with a newer opset.",
            )
        self.model = model
        self.fresh = FreshNames(model)
        self.scheme = scheme
        self.layers = [layer for layer in find_layers(model.graph) if layer.name in scheme.layers]
        assert len(self.layers) == len(scheme.layers), "a pass renamed a layer after calibration"
        # Equal requests get one node or constant: the builder merges layers that share a quantized input.
        self._made: dict[tuple, ir.Value] = {}

    def write(self) -> None:
        residuals = {layer: layer.residual() for layer in self.layers}
        for layer in self.layers:
            self.quantize_layer(layer, self.scheme.layers[layer.name])
        for layer, residual in residuals.items():
            scale = self.scheme.layers[layer.name].skip_scale
            if residual and scale is not None:
                add, index = residual
                add.replace_input_with(index, self.round_trip(add, operand(add, index), scale))
        self.finish()

    def finish(self) -> None:
        self.model.graph.sort()
        common.RemoveUnusedNodesPass()(self.model)

    def store(self, name: str, array: np.ndarray) -> ir.Value:
        return add_constant(self.model.graph, self.fresh(name), array)

    def dequantized(self, layer: Layer, inputs: list[ir.Value], axis: int) -> ir.Value:
        """The axis is always written out: TensorRT's default differs from ONNX's."""
        name = self.fresh.like(inputs[0], "DequantizeLinear")
        return insert_before(layer.node, "DequantizeLinear", inputs, name, FLOAT, axis=axis)

    def quantize_layer(self, layer: Layer, numbers: LayerScheme) -> None:
        if numbers.correction is not None:
            self.add_to_bias(layer, numbers.correction)
        x = self.quantized_input(layer, self.smoothed(layer, numbers), numbers)
        weight = self.dequantized_weight(layer, numbers)
        layer.node.replace_input_with(0, x)
        layer.node.replace_input_with(1, weight)

    def quantized_input(self, layer: Layer, x: ir.Value, numbers: LayerScheme) -> ir.Value:
        assert numbers.input_scale is not None
        return self.round_trip(layer.node, x, numbers.input_scale)

    def smoothed(self, layer: Layer, numbers: LayerScheme) -> ir.Value:
        x = layer.input
        for op, vector in (("Add", numbers.offset), ("Mul", numbers.multiplier)):
            if vector is not None:
                key = (op, x, layer.channel_axis, vector.tobytes())
                if key not in self._made:
                    factors = self.store(f"{layer.name}/smoothing", layer.along_input(vector))
                    self._made[key] = insert_before(
                        layer.node, op, [x, factors], self.fresh.like(x, op), FLOAT
                    )
                x = self._made[key]
        return x

    def round_trip(
        self, reader: ir.Node, x: ir.Value, scale: np.ndarray, zero_point: np.ndarray | None = None
    ) -> ir.Value:
        zero_point = np.zeros((), self.scheme.format.dtype.numpy()) if zero_point is None else zero_point
        key = ("round trip", x, float(scale), float(zero_point))
        if key not in self._made:
            parameters = self.parameters(name_of(x), scale, zero_point)
            for op, dtype in (("QuantizeLinear", parameters[1].dtype), ("DequantizeLinear", FLOAT)):
                x = insert_before(reader, op, [x, *parameters], self.fresh.like(x, op), dtype)
            self._made[key] = x
        return self._made[key]

    def dequantized_weight(self, layer: Layer, numbers: LayerScheme) -> ir.Value:
        name = name_of(layer.weight)
        key = ("weight", layer.weight, layer.weight_axis, numbers.weight_scale.tobytes())
        known = self._made.get(key)
        stored = numbers.weight.reshape(layer.weight_shape)  # a 1D convolution may have become a 2D one
        if known is None or constant(known).tobytes() != stored.tobytes():  # type: ignore[union-attr]
            self._made[key] = self.store(f"{name}/quantized", stored)
        zeros = np.zeros(numbers.weight_scale.shape, stored.dtype)
        inputs = [self._made[key], *self.parameters(name, numbers.weight_scale, zeros)]
        return self.dequantized(layer, inputs, layer.weight_axis or 0)

    def parameters(self, name: str, scale: np.ndarray, zero_point: np.ndarray) -> list[ir.Value]:
        return [
            self.store(f"{name}/scale", np.asarray(scale, np.float32)),
            self.store(f"{name}/zero_point", zero_point),
        ]

    def add_to_bias(self, layer: Layer, amount: np.ndarray) -> None:
        """Into the bias that the layer has, where that is a constant."""
        node, index, factor = layer.node, 2, layer.node.attributes.get_float("beta", 1.0)
        if layer.op == "MatMul" and (add := only_consumer(layer.output)) and add.op_type == "Add":
            node, index = add, int(add.inputs[0] is layer.output)
        elif layer.op != "MatMul" and (len(node.inputs) < 3 or node.inputs[2] is None):
            node.resize_inputs(3)
            node.replace_input_with(2, self.store(f"{layer.name}/bias", np.zeros_like(amount)))
        bias = constant(node.inputs[index]) if index < len(node.inputs) else None
        if bias is not None and factor and bias.size in (1, amount.size) and bias.shape[-1:] == amount.shape:
            node.replace_input_with(index, self.store(f"{layer.name}/bias", bias + amount / factor))
            if node is not layer.node:  # the product alone is no longer what the float graph has by this name
                layer.output.name = self.fresh.like(layer.output, "uncorrected")
        else:
            shift = self.store(f"{layer.name}/correction", layer.along_output(amount))
            insert_after(layer.output, "Add", [shift], self.fresh, FLOAT)
