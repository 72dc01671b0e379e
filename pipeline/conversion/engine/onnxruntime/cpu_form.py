"""Writing a scheme into a graph as the Q/DQ that ONNX Runtime turns into integer kernels."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from pipeline.conversion.engine.dialect import Extra
from pipeline.conversion.engine.onnxruntime.integer_kernels import LARGEST_BIAS, unsigned_encoding
from pipeline.conversion.engine.onnxruntime.integer_scores import blocks_to_quantize, quantize_scores
from pipeline.conversion.engine.onnxruntime.recurrent import quantize_lstm
from pipeline.conversion.graph.edit import insert_after, insert_before, set_constant
from pipeline.conversion.graph.names import original_name
from pipeline.conversion.graph.passes.quantized.weights import store_unsigned
from pipeline.conversion.graph.queries import constant, is_op, name_of, only_consumer, operand
from pipeline.conversion.precision.calibrate.statistics import Ranges
from pipeline.conversion.precision.layers import Layer, find_layers
from pipeline.conversion.precision.quantize.formats import coarsened
from pipeline.conversion.precision.quantize.pairs import is_paired
from pipeline.conversion.precision.quantize.qdq import FLOAT, QdqWriter
from pipeline.conversion.precision.quantize.scheme import LayerScheme, Scheme

ScaleAndZero = tuple[np.ndarray, np.ndarray]

SCORES = Extra("attention scores")
OUTPUTS = Extra(
    "convolution outputs",
    "Some convolutions have int8 weights and run in float, no faster than in fp32: "
    "ONNX Runtime's integer kernel rounds their outputs, which would miss the tolerance.",
)


class CpuWriter(QdqWriter):
    """Activations are uint8, and paired weights int8. A convolution has an int32 bias and a uint8 output."""

    def __init__(self, model: ir.Model, scheme: Scheme, ranges: Ranges, without: Collection[Extra]) -> None:
        super().__init__(model, scheme)
        self.extras: list[Extra] = []
        self._without = without
        self._ranges = ranges
        self._measured: dict[ir.Value, ir.Value] = {}  # tensors that take their scale from each call
        self._encodings: dict[ir.Value, ScaleAndZero] = {}  # of the tensors that are quantized already

    def write(self) -> None:
        blocks = [] if SCORES in self._without else blocks_to_quantize(self.model, self.layers, self._ranges)
        for block in blocks:
            quantize_scores(block, self._ranges, self.fresh)
        self.extras += [SCORES] if blocks else []
        for value, encoding in self._convolution_outputs().items():
            self._quantize_in_place(value, encoding)
        for layer in self.layers:
            self.quantize_layer(layer, self.scheme.layers[layer.name])
        for node in self.model.graph:
            if node.name in self.scheme.recurrent:
                quantize_lstm(node)
        self.finish()

    def quantize_layer(self, layer: Layer, numbers: LayerScheme) -> None:
        takes_float_bias = layer.op not in ("Conv", "Gemm") or layer.is_plain_product
        may_saturate = not is_paired(layer)
        super().quantize_layer(layer, numbers)
        if not takes_float_bias and len(layer.node.inputs) > 2:
            self._quantize_bias(layer, numbers)
        if may_saturate and (weight := layer.weight.producer()):
            store_unsigned(weight)

    def quantized_input(self, layer: Layer, x: ir.Value, numbers: LayerScheme) -> ir.Value:
        if numbers.input_scale is None:
            self._measured[x] = self._measured.get(x) or self._scaled_by_each_call(layer.node, x)
            return self._measured[x]
        if x not in self._encodings:
            x = self.round_trip(layer.node, x, *_unsigned(numbers))
            self._encodings[x] = _unsigned(numbers)
        return x

    def _scaled_by_each_call(self, reader: ir.Node, x: ir.Value) -> ir.Value:
        types = {"steps": ir.DataType.UINT8, "scale": FLOAT, "zero_point": ir.DataType.UINT8}
        outputs = [ir.val(self.fresh.like(x, part), dtype) for part, dtype in types.items()]
        outputs[0].shape = x.shape
        reader.prepend(ir.node("DynamicQuantizeLinear", [x], outputs=outputs))
        return insert_before(reader, "DequantizeLinear", outputs, self.fresh.like(x, "rounded"), FLOAT)

    def _quantize_bias(self, layer: Layer, numbers: LayerScheme) -> None:
        bias, weight = constant(layer.node.inputs[2]), layer.weight.producer()
        if bias is None or weight is None or bias.shape != numbers.weight_scale.shape:
            return
        unit = self._encodings[layer.input][0].astype(np.float64) * numbers.weight_scale
        # A dead channel's tiny weights give a step in which its bias overflows. They can spare the digits.
        stretch = 2 ** np.ceil(np.log2(np.maximum(np.abs(bias) / unit / LARGEST_BIAS, 1)))
        if stretch.max() > 1:
            old = np.asarray(constant(weight.inputs[0]))
            along = stretch.reshape(-1, *[1] * (old.ndim - 1)) if layer.weight_axis == 0 else stretch
            set_constant(weight, 0, np.rint(old / along).astype(np.int8), f"{layer.name}/quantized")
            set_constant(
                weight, 1, (numbers.weight_scale * stretch).astype(np.float32), f"{layer.name}/scale"
            )
        scale = (unit * stretch).astype(np.float32)
        steps = np.rint(bias / (unit * stretch))
        stored = self.store(f"{layer.name}/bias/quantized", steps.astype(np.int32))
        parameters = self.parameters(f"{layer.name}/bias", scale, np.zeros(scale.shape, np.int32))
        layer.node.replace_input_with(2, self.dequantized(layer, [stored, *parameters], axis=0))

    def _convolution_outputs(self) -> dict[ir.Value, ScaleAndZero]:
        """Each convolution's result after its activation, and the tensors around its residual Add."""
        values, adds = [], set()
        for layer in self.layers:
            if layer.op == "Conv":
                values.append(_activated(layer.output))
                if residual := layer.residual():
                    values += [operand(*residual), _activated(residual[0].outputs[0])]
                    adds.add(residual[0])
        plain = {
            layer.node: _unsigned(numbers)
            for layer in self.layers
            if (numbers := self.scheme.layers[layer.name]).multiplier is None and numbers.input_scale
        }
        # These were smoothed or left in float because their input does not fit 8 bits as it is.
        delicate = {layer.node for layer in find_layers(self.model.graph)} - plain.keys()
        encodings = {}
        for value in values:
            pooled = _pooled(value)
            readers = pooled.consumers()
            is_known = original_name(value) in self._ranges.bounds
            if (
                not value.producer()
                or value.is_graph_output()
                or not is_known
                or delicate.intersection(readers)
            ):
                continue
            wanted = next((plain[node] for node in readers if node in plain), None)
            is_extra = wanted is None or any(node not in plain and node not in adds for node in readers)
            if OUTPUTS not in self._without or not is_extra:
                encodings[value] = wanted or self._whole_range(value)
                encodings[pooled] = encodings[value]
                self.extras += [OUTPUTS] if is_extra and OUTPUTS not in self.extras else []
        return encodings

    def _quantize_in_place(self, value: ir.Value, encoding: ScaleAndZero) -> None:
        parameters = self.parameters(name_of(value), *encoding)
        quantized = insert_after(value, "QuantizeLinear", parameters, self.fresh, ir.DataType.UINT8)
        self._encodings[insert_after(quantized, "DequantizeLinear", parameters, self.fresh, FLOAT)] = encoding

    def _least_that_matters(self, value: ir.Value) -> float:
        """Before an Add and a ReLU, whatever the other operand cannot lift above zero is all the same."""
        add = only_consumer(value)
        if add is None or not is_op(add, "Add") or not is_op(only_consumer(add.outputs[0]), "Relu"):
            return -np.inf
        other = operand(add, int(add.inputs[0] is value))
        return -float(coarsened(self._ranges.bounds.get(original_name(other), (0, np.inf))[1]))

    def _whole_range(self, value: ir.Value) -> ScaleAndZero:
        low, high = coarsened(np.array(self._ranges.bounds[original_name(value)]))
        low, high = min(max(low, self._least_that_matters(value)), 0), max(high, 0)
        scale, zero = unsigned_encoding(low, high)
        return np.array(scale), np.array(zero)


def _unsigned(numbers: LayerScheme) -> ScaleAndZero:
    assert numbers.input_scale is not None and numbers.input_zero is not None
    return numbers.input_scale, np.asarray(numbers.input_zero + 128, np.uint8)


def _pooled(value: ir.Value) -> ir.Value:
    """Past a MaxPool, which stays in integers only if its result has the scale of its input."""
    node = only_consumer(value)
    is_pool = node and is_op(node, "MaxPool") and len(node.outputs) == 1
    return node.outputs[0] if node and is_pool and not node.outputs[0].is_graph_output() else value


def _activated(value: ir.Value) -> ir.Value:
    """Past a ReLU or ReLU6, which the saturation of the quantized output does for nothing."""
    node = only_consumer(value)
    return node.outputs[0] if node and node.op_type in ("Relu", "Clip") and node.inputs[0] is value else value
