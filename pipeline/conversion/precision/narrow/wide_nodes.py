"""Which nodes stay in fp32 when the rest of a graph becomes fp16 or bf16, and why."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.names import original_name
from pipeline.conversion.graph.queries import constant, is_float, name_of, operand
from pipeline.conversion.precision.calibrate.statistics import Ranges
from pipeline.conversion.precision.narrow.box_arithmetic import box_arithmetic
from pipeline.conversion.precision.narrow.mask_constants import SWALLOWED, AttentionMask
from pipeline.conversion.precision.quantize.placement import KEPT_BY_USER, is_kept_float
from pipeline.core.precisions import precision_of
from pipeline.runtime.graph.operators import MOVERS, QUANTIZERS, accepts, has_subgraphs, is_standard

# Data that calibration did not see may reach further than data that it saw.
HEADROOM = 4
# These square or sum on the way, in the type of their input, or take their type from an attribute.
_ALWAYS_WIDE = {
    "Bernoulli", "CumSum", "DFT", "EyeLike", "GlobalLpPool", "LpNormalization", "LpPool",
    "MeanVarianceNormalization", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike",
    "Range", "ReduceL2", "ReduceSumSquare", "RoiAlign", "STFT",
}  # fmt: skip
_FLOORS = ("Add", "Clip", "Max", "Where")  # where a tiny constant is an epsilon
_ARITHMETIC = MOVERS | {
    "Abs", "Add", "Cast", "Ceil", "Clip", "Div", "Floor", "Log", "Max", "Min", "Mod", "Mul", "Neg", "Round",
    "Sub", "Where",
}  # fmt: skip
_LARGEST_NARROW_ANGLE = 8


class WideNodes:
    """`reasons` has every node that stays in fp32."""

    def __init__(
        self,
        model: ir.Model,
        dtype: ir.DataType,
        ranges: Ranges,
        masks: Sequence[AttentionMask],
        keep_float: Collection[str],
        spared: Mapping[str, str],
    ) -> None:
        self._opset = model.opset_imports[""]
        self._dtype = dtype
        self._name = precision_of(dtype.name)
        self._limits = ml_dtypes.finfo(dtype.numpy())
        self._ranges = ranges
        self._masked = {value for mask in masks if mask.vanishes for value in mask.values}
        padded = (m for m in masks if any(original_name(v) in ranges.fully_masked for v in m.values))
        self._fully_masked = {value for mask in padded for value in mask.values}
        self.reasons: dict[ir.Node, str] = {}
        for node in model.graph:
            if is_kept_float(node, keep_float):
                self.reasons[node] = KEPT_BY_USER
            elif reason := self._type_reason(node) or next(self._range_reasons(node), None):
                self.reasons[node] = reason
        for node in box_arithmetic(model.graph):
            self.reasons.setdefault(node, "it works with boxes, which need their precision")
        for node in model.graph:
            if self._needs_exact_input(node):
                self._widen_arithmetic_before(node)
            if node.op_type == "GRU" and dtype == ir.DataType.BFLOAT16:
                self._widen_last_step_before(node)
            if reason := spared.get(name_of(node.outputs[0])):
                self.reasons.setdefault(node, reason)
        self._groups = [*(mask.nodes for mask in masks), *_quantized_groups(model.graph)]
        self._widen_together(self._groups)

    def narrow_parts(self, graph: ir.Graph) -> list[list[ir.Node]]:
        """The other nodes that touch floats, in order. Those of one list have to share their type."""
        together = {node: {node} for node in graph}
        for group in self._groups:
            merged = set().union(*(together[node] for node in group if node in together))
            together.update(dict.fromkeys(merged, merged))
        parts: dict[int, list[ir.Node]] = {}
        for node in graph:
            touches_floats = node.op_type != "Constant" and any(map(is_float, (*node.inputs, *node.outputs)))
            if touches_floats and node not in self.reasons:
                parts.setdefault(id(together[node]), []).append(node)
        return list(parts.values())

    def _type_reason(self, node: ir.Node) -> str | None:
        if not is_standard(node, self._opset) or has_subgraphs(node) or node.op_type in _ALWAYS_WIDE:
            return f"{node.op_type} runs in fp32"
        if node.op_type.startswith("Scatter") and node.attributes.get_string("reduction", "none") != "none":
            return f"{node.op_type} accumulates in fp32"
        values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
        if not all(isinstance(value.type, ir.TensorType) for value in values):
            return "the type of one of its tensors is not known"
        inputs, outputs = accepts(node, self._opset, self._dtype)
        floats = [ok for value, ok in zip(node.inputs, inputs, strict=True) if is_float(value)]
        refused = [not ok for value, ok in zip(node.outputs, outputs, strict=True) if is_float(value)]
        if any(refused) or (floats and not floats[0]):
            return f"{node.op_type} has no {self._name} form in opset {self._opset}"
        return None

    def _range_reasons(self, node: ir.Node) -> Iterator[str]:
        if self._dtype == ir.DataType.FLOAT16 and self._shows_through_mask(node):
            yield "on a fully padded row, its scores would show through a mask that fp16 holds"
        if self._dtype == ir.DataType.FLOAT16 and self._adds_masks(node):
            yield "on a fully padded row, the sum of its two masks would be -inf in fp16"
        if node.op_type in QUANTIZERS:
            scale = constant(node.inputs[1])
            if scale is None or not (scale.astype(self._dtype.numpy()) == scale).all():
                yield f"{self._name} cannot hold its scale"
        for value in (*node.inputs, *node.outputs):
            if value is None or not is_float(value) or (peak := self._peak(value)) is None:
                continue
            is_constant = constant(value) is not None
            if peak * (1 if is_constant else HEADROOM) > float(self._limits.max):
                yield f"its values reach {peak:.6g}, and {self._name} ends at {float(self._limits.max):.6g}"
            elif 0 < peak < float(self._limits.smallest_normal):
                if not (is_constant and node.op_type in _FLOORS + QUANTIZERS):
                    yield f"its values stay under {peak:.3g}, where {self._name} loses them"
            elif _is_cast_of_integers(node) and peak > 2 ** (self._limits.nmant + 1):
                yield f"it counts to {peak:.0f}, past the whole numbers that {self._name} holds"

    def _shows_through_mask(self, node: ir.Node) -> bool:
        if node.op_type != "Add" or original_name(node.outputs[0]) not in self._ranges.fully_masked:
            return False
        return any((self._peak(operand(node, index)) or 0) >= SWALLOWED for index in (0, 1))

    def _adds_masks(self, node: ir.Node) -> bool:
        return node.op_type == "Add" and self._fully_masked.issuperset(node.inputs)

    def _peak(self, value: ir.Value) -> float | None:
        """The largest magnitude that has to survive. A mask's does not."""
        array = constant(value)
        if array is not None and array.size:
            low, high = float(array.min()), float(array.max())
            if not np.isfinite(high - low):  # infinity is the same in every type
                finite = array[np.isfinite(array)]
                low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
        elif (bounds := self._ranges.bounds.get(original_name(value))) is not None:
            low, high = bounds
        else:
            return None
        return max(high, 1.0) if value in self._masked else max(-low, high)

    def _needs_exact_input(self, node: ir.Node) -> bool:
        """Sizes and indices that are worked out in floats, and large angles, as in rotary embeddings."""
        if node.op_type in ("Sin", "Cos"):
            return (self._peak(operand(node, 0)) or 0) > _LARGEST_NARROW_ANGLE
        if node.op_type == "Cast":
            target = node.outputs[0].dtype
            return is_float(node.inputs[0]) and target is not None and target.is_integer()
        return node.op_type in ("Resize", "Range")

    def _widen_arithmetic_before(self, node: ir.Node) -> None:
        reason = f"{node.op_type} needs its input exact"
        is_angle = node.op_type in ("Sin", "Cos")
        if node.op_type != "Resize":
            self.reasons.setdefault(node, reason)
        waiting, seen = list(node.inputs[1:] if node.op_type == "Resize" else node.inputs), set()
        while waiting:
            value = waiting.pop()
            producer = value.producer() if value is not None and is_float(value) else None
            if producer is None or producer in seen:
                continue
            seen.add(producer)
            if producer.op_type in _ARITHMETIC or (is_angle and producer.op_type in ("MatMul", "Einsum")):
                self.reasons.setdefault(producer, reason)
                waiting += producer.inputs

    def _widen_last_step_before(self, node: ir.Node) -> None:
        """TensorRT-RTX's compiler fails on a GRU whose sequence comes straight from a cast."""
        waiting, seen = [node.inputs[0]], set()
        while waiting:
            value = waiting.pop()
            producer = value.producer() if value is not None and is_float(value) else None
            if producer is not None and producer not in seen:
                seen.add(producer)
                self.reasons.setdefault(producer, "it feeds a GRU, which runs in fp32")
                waiting += producer.inputs if producer.op_type in MOVERS else ()

    def _widen_together(self, groups: list[set[ir.Node]]) -> None:
        while mixed := [g for g in groups if 0 < len(g & self.reasons.keys()) < len(g)]:
            for group in mixed:
                reason = min(self.reasons[node] for node in group & self.reasons.keys())
                self.reasons.update(dict.fromkeys(group - self.reasons.keys(), reason))


def _is_cast_of_integers(node: ir.Node) -> bool:
    source = operand(node, 0).dtype if node.op_type == "Cast" else None
    return source is not None and source.is_integer()


def _quantized_groups(graph: ir.Graph) -> Iterator[set[ir.Node]]:
    """A cast between Q, DQ and the layer would keep the builder from fusing them."""
    return ({node, *node.successors()} for node in graph if node.op_type in QUANTIZERS)
