"""Finding attention masks: huge negative constants whose only use is to vanish in a Softmax."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.queries import constant_tensor
from pipeline.runtime.graph.operators import MOVERS

# Far from fp16's limit, so that adding a score stays finite, and coarse enough there (steps of 32) to
# swallow the score as float32's minimum does: a fully padded row still attends evenly.
CLAMPED = -49152.0
SWALLOWED = 16  # scores below this
LARGEST_MASK_VALUE = -1e4
_CARRIERS = MOVERS | {"Add", "Mul", "Where", "Cast", "Max", "Min", "Trilu"}
_ENDS = {"Softmax", "Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual", "IsInf", "Shape", "Size"}


@dataclass
class AttentionMask:
    values: set[ir.Value] = field(default_factory=set)  # the constant and the tensors that it gets into
    nodes: set[ir.Node] = field(default_factory=set)  # those that read or make them
    vanishes: bool = True  # if not, its size may matter, and it cannot be clamped


def find_masks(graph: ir.Graph) -> list[AttentionMask]:
    """By structure, since calibration data need not have any padding."""
    sources = [value for value in graph.initializers.values() if _is_mask(constant_tensor(value))]
    for node in graph:
        fill = node.attributes.get("value") if node.op_type in ("Constant", "ConstantOfShape") else None
        if fill is not None and _is_mask(fill.as_tensor()):
            sources.append(node.outputs[0])
    return [_follow(source) for source in sources]


def _is_mask(tensor: ir.TensorProtocol | None) -> bool:
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or not tensor.size:
        return False
    return bool(np.min(tensor.numpy()) <= LARGEST_MASK_VALUE)


def _follow(source: ir.Value) -> AttentionMask:
    mask, waiting = AttentionMask(), [source]
    if producer := source.producer():
        mask.nodes.add(producer)
    while waiting:
        value = waiting.pop()
        mask.vanishes &= not value.is_graph_output()
        mask.values.add(value)
        for node, index in value.uses():
            if node.op_type in _CARRIERS:
                waiting += [] if node in mask.nodes else node.outputs
            elif node.op_type not in _ENDS and (node.op_type, index) != ("Attention", 3):
                mask.vanishes = False
            mask.nodes.add(node)
    mask.vanishes &= any(node.op_type in ("Softmax", "Attention") for node in mask.nodes)
    return mask
