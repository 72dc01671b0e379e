"""An LSTM in 8 bits. ONNX Runtime has no such kernel for a GRU or a plain RNN."""

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.edit import set_constant
from pipeline.conversion.graph.passes.attention.fusion import DOMAIN
from pipeline.conversion.graph.queries import constant
from pipeline.conversion.precision.quantize.formats import INT8
from pipeline.conversion.precision.quantize.pairs import limit_pairs, paired_scale
from pipeline.core.backends import TRAITS

_INPUTS_OF_AN_LSTM = 8


def quantize_lstm(node: ir.Node) -> None:
    """Its kernel finds the scales of the input and of each step's state by itself."""
    limit = TRAITS["onnxruntime"].kernels.pair_limit
    assert limit and node.graph is not None
    node.resize_inputs(_INPUTS_OF_AN_LSTM + 4)
    for index in (1, 2):
        stored = constant(node.inputs[index])
        assert stored is not None
        weight = stored[..., None]  # a direction is like a group
        scale = paired_scale(weight, INT8, limit)
        steps = INT8.snap(weight / scale)
        limit_pairs(steps, limit)
        name, first = f"{node.name}/weight{index}", _INPUTS_OF_AN_LSTM + 2 * (index - 1)
        set_constant(node, index, steps[..., 0].swapaxes(1, 2).astype(np.int8, order="C"), name)
        set_constant(node, first, scale[..., 0, 0], f"{name}/scale")
        set_constant(node, first + 1, np.zeros(scale.shape[:2], np.int8), f"{name}/zero_point")
    node.attributes.pop("layout", None)  # it runs only the default
    node.op_type, node.domain = "DynamicQuantizeLSTM", DOMAIN
    node.graph.opset_imports.setdefault(DOMAIN, 1)
