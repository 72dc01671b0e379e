"""Turning a float32 graph into an fp16 or bf16 one. Its inputs and outputs keep their types."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from pipeline.conversion.graph.edit import add_constant, insert_after, insert_before
from pipeline.conversion.graph.names import FreshNames
from pipeline.conversion.graph.queries import constant_tensor, is_float, name_of
from pipeline.conversion.precision.calibrate.statistics import Ranges
from pipeline.conversion.precision.narrow.mask_constants import CLAMPED, find_masks
from pipeline.conversion.precision.narrow.wide_nodes import WideNodes
from pipeline.runtime.graph.operators import BF16_OPSET, LATE_IN_BF16, accepts


class Narrowed(NamedTuple):
    reasons: dict[str, str]  # why a node stays in fp32, by its name
    parts: list[tuple[list[str], list[str]]]  # the rest, in sets that share a type: first outputs, and nodes


def narrow(
    model: ir.Model,
    dtype: ir.DataType,
    ranges: Ranges,
    keep_float: Collection[str],
    spared: Mapping[str, str],
) -> Narrowed:
    """Convert in place, but for the nodes that `spared` gives a reason for, by their first outputs."""
    masks = find_masks(model.graph)
    wide_nodes = WideNodes(model, dtype, ranges, masks, keep_float, spared)
    wide = wide_nodes.reasons
    parts = [
        ([name_of(node.outputs[0]) for node in nodes], [name_of(node) for node in nodes])
        for nodes in wide_nodes.narrow_parts(model.graph)
    ]
    converter = _Converter(model, dtype, {value for mask in masks if mask.vanishes for value in mask.values})
    for node in list(model.graph):
        if node not in wide and node.op_type != "Constant":
            converter.convert(node)
    converter.finish()
    if dtype == ir.DataType.BFLOAT16 and any(
        n.op_type in LATE_IN_BF16 and n not in wide for n in model.graph
    ):
        _raise_opset(model)
    return Narrowed({name_of(node): reason for node, reason in wide.items()}, parts)


def _raise_opset(model: ir.Model) -> None:
    from onnxscript import version_converter  # slow to import, and seldom needed

    if model.opset_imports[""] < BF16_OPSET:
        version_converter.convert_version(model, BF16_OPSET)


class _Converter:
    """Gives each converted node narrow inputs, and a cast back to fp32 for whoever still wants that."""

    def __init__(self, model: ir.Model, dtype: ir.DataType, masked: set[ir.Value]) -> None:
        self._model = model
        self._fresh = FreshNames(model)
        self._opset = model.opset_imports[""]
        self._dtype = dtype
        self._masked = masked
        self._narrow: dict[ir.Value, ir.Value] = {}

    def convert(self, node: ir.Node) -> None:
        allowed, _ = accepts(node, self._opset, self._dtype)
        for index, value in enumerate(node.inputs):
            # The region of a Resize shares no type with the image, and is in pixels.
            if (
                value is not None
                and is_float(value)
                and allowed[index]
                and (node.op_type, index) != ("Resize", 1)
            ):
                node.replace_input_with(index, self._narrowed(value, node))
        if any(is_float(value) for value in node.outputs):
            self._retype_attributes(node)
        for value in filter(is_float, node.outputs):
            value.type = ir.TensorType(self._dtype)  # values may share one type object
            self._narrow[self._cast_back(value)] = value

    def finish(self) -> None:
        common.RemoveUnusedNodesPass()(self._model)
        # Where no cast back was needed, the tensor gets its own name again.
        for wide, value in self._narrow.items():
            cast = wide.producer()
            if cast is not None and cast.graph is None and value.producer() is not None:
                value.name = wide.name

    def _cast_back(self, value: ir.Value) -> ir.Value:
        return insert_after(value, "Cast", [], self._fresh, ir.DataType.FLOAT, to=ir.DataType.FLOAT.value)

    def _narrowed(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        if value in self._narrow:
            return self._narrow[value]
        dtype, tensor = self._dtype, constant_tensor(value)
        if tensor is None:
            name = self._fresh.like(value, "Cast")
            narrowed = insert_before(reader, "Cast", [value], name, dtype, to=dtype.value)
        else:
            # It is computed as the graph is saved, so that one weight is in memory at a time.
            rounded = partial(self._rounded, tensor, value in self._masked)
            lazy = ir.LazyTensor(rounded, dtype, ir.Shape(tensor.shape.numpy()))
            narrowed = add_constant(reader, self._fresh(f"{value.name}/{dtype.short_name()}"), lazy)
        self._narrow[value] = narrowed
        return narrowed

    def _retype_attributes(self, node: ir.Node) -> None:
        if node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", self._dtype.value)
        elif node.op_type == "ConstantOfShape":
            fill = node.attributes.get_tensor("value", ir.tensor(np.zeros(1, np.float32)))
            rounded = self._rounded(fill, node.outputs[0] in self._masked)
            node.attributes["value"] = ir.AttrTensor("value", rounded)
        elif "output_dtype" in node.attributes:
            node.attributes["output_dtype"] = ir.AttrInt64("output_dtype", self._dtype.value)

    def _rounded(self, tensor: ir.TensorProtocol, is_mask: bool) -> ir.Tensor:
        array = tensor.numpy()
        if is_mask:
            # -inf stays: PyTorch's attention gives zeros for a row that is all -inf, and so does the graph.
            floor = CLAMPED if self._dtype == ir.DataType.FLOAT16 else -(2.0**126)
            array = np.where(np.isinf(array), array, np.maximum(array, floor))
        if array.size == 1:  # an epsilon must not become zero
            smallest = np.float32(ml_dtypes.finfo(self._dtype.numpy()).smallest_subnormal)
            array = np.sign(array) * np.maximum(np.abs(array), smallest)
        return ir.Tensor(np.asarray(array).astype(self._dtype.numpy(), order="C"), self._dtype)
