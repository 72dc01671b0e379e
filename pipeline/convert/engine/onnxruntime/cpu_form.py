"""Writing a scheme into a graph as the Q/DQ that ONNX Runtime turns into integer kernels."""

import numpy as np
import onnx_ir as ir

from pipeline.convert.graph.edit import insert_after
from pipeline.convert.graph.names import original_name
from pipeline.convert.graph.queries import constant, is_op, name_of, only_consumer, operand
from pipeline.convert.precision.calibrate.statistics import Ranges
from pipeline.convert.precision.layers import Layer, find_layers
from pipeline.convert.precision.quantize.formats import coarsened
from pipeline.convert.precision.quantize.qdq import FLOAT, QdqWriter
from pipeline.convert.precision.quantize.scheme import LayerScheme, Scheme

ScaleAndZero = tuple[np.ndarray, np.ndarray]


class CpuWriter(QdqWriter):
    """The same layers, weights and clips as for TensorRT, with what the CPU's kernels need besides.

    Activations are uint8, and a convolution has an int32 bias and a quantized output. Weights are uint8
    too: on x86 without VNNI, the kernels for int8 weights saturate and give wrong results.
    """

    def __init__(self, model: ir.Model, scheme: Scheme, ranges: Ranges, extra_rounding: bool) -> None:
        """Without `extra_rounding`, a convolution whose output the scheme leaves in float runs in float."""
        super().__init__(model, scheme)
        self.rounds_extra = False
        self._extra_rounding = extra_rounding
        self._ranges = ranges
        self._encodings: dict[ir.Value, ScaleAndZero] = {}  # of the tensors that are quantized already

    def write(self) -> None:
        for value, encoding in self._convolution_outputs().items():
            self._quantize_in_place(value, encoding)
        for layer in self.layers:
            self.quantize_layer(layer, self.scheme.layers[layer.name])
        self.finish()

    def quantize_layer(self, layer: Layer, numbers: LayerScheme) -> None:
        if numbers.correction is not None:
            self.add_to_bias(layer, numbers.correction)
        x = self.smoothed(layer, numbers)
        encoding = self._encodings.get(x) or self._clipped(x, numbers.input_scale, numbers.offset is not None)
        if x not in self._encodings:
            x = self.round_trip(layer.node, x, *encoding)
        weight = self.dequantized_weight(layer, numbers, numbers.weight.view(np.uint8) ^ np.uint8(128), 128)
        layer.node.replace_input_with(0, x)
        layer.node.replace_input_with(1, weight)
        if layer.op in ("Conv", "Gemm") and len(layer.node.inputs) > 2:
            self._quantize_bias(layer, encoding[0] * numbers.weight_scale)

    def _quantize_bias(self, layer: Layer, scale: np.ndarray) -> None:
        bias = constant(layer.node.inputs[2])
        if bias is None or bias.shape != scale.shape:
            return
        with np.errstate(all="ignore"):
            steps = np.rint(bias.astype(np.float64) / scale)
        if not (np.abs(steps) < 2**30).all():
            # Left on the layer as floats, ONNX Runtime would make int32 of it all the same, and overflow.
            shift = layer.along_output(bias * np.float32(layer.node.attributes.get_float("beta", 1.0)))
            insert_after(layer.output, "Add", [self.store(f"{layer.name}/bias", shift)], self.fresh, FLOAT)
            layer.node.resize_inputs(2)
            return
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
            layer.node: numbers.input_scale
            for layer in self.layers
            if (numbers := self.scheme.layers[layer.name]).multiplier is None
        }
        # These were smoothed or left in float because their input does not fit 8 bits as it is.
        delicate = {layer.node for layer in find_layers(self.model.graph)} - plain.keys()
        encodings = {}
        for value in values:
            readers = value.consumers()
            is_known = original_name(value) in self._ranges.bounds
            if (
                not value.producer()
                or value.is_graph_output()
                or not is_known
                or delicate.intersection(readers)
            ):
                continue
            scale = next((plain[node] for node in readers if node in plain), None)
            is_extra = scale is None or any(node not in plain and node not in adds for node in readers)
            if self._extra_rounding or not is_extra:
                encodings[value] = self._whole_range(value) if scale is None else self._clipped(value, scale)
                self.rounds_extra |= is_extra
        return encodings

    def _quantize_in_place(self, value: ir.Value, encoding: ScaleAndZero) -> None:
        parameters = self.parameters(name_of(value), *encoding)
        quantized = insert_after(value, "QuantizeLinear", parameters, self.fresh, ir.DataType.UINT8)
        self._encodings[insert_after(quantized, "DequantizeLinear", parameters, self.fresh, FLOAT)] = encoding

    def _clipped(
        self, value: ir.Value, symmetric_scale: np.ndarray, is_shifted: bool = False
    ) -> ScaleAndZero:
        low, _ = self._ranges.bounds.get(original_name(value), (-1, 1))
        if low >= 0 and not is_shifted:
            return symmetric_scale / np.float32(2), np.array(0, np.uint8)
        return symmetric_scale, np.array(128, np.uint8)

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
        scale = np.float32((high - low) / 255 or 1)
        return np.array(scale), np.array(np.rint(-low / scale), np.uint8)


def _activated(value: ir.Value) -> ir.Value:
    """Past a ReLU or ReLU6, which the saturation of the quantized output does for nothing."""
    node = only_consumer(value)
    return node.outputs[0] if node and node.op_type in ("Relu", "Clip") and node.inputs[0] is value else value
